//! `cargo xtask soak`: runs the soak test for long, on each kernel.

use anyhow::{Result, ensure};

use super::{Machine, Selection};
use crate::setup::{self, Job};
use crate::shell::note;

#[derive(clap::Args)]
#[command(mut_arg("debian", |arg| arg.default_value("bookworm,trixie,trixie-backports")))]
#[command(mut_arg("timeout", |arg| arg.help("End a guest that runs this much longer than --minutes")))]
pub struct Args {
    /// How long to go on in each guest, at the least: every mode must also have worked once
    #[arg(long, default_value_t = 20)]
    minutes: u64,
    /// The seed of the random choices [default: the time]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    machine: Machine,
}

pub fn run(Args { minutes, seed, mut machine }: Args) -> Result<()> {
    setup::install(&[Job::Guest])?;
    let seed = seed.unwrap_or(std::time::UNIX_EPOCH.elapsed()?.as_secs());
    note(format!("Soaking with --seed {seed}"));
    machine.timeout += 60 * minutes;
    let soak = Selection { modules: vec!["soak".into()], arguments: vec!["--nocapture".into()] };
    let failures =
        super::tests(&machine, &[soak], &format!("export SOAK_MINUTES={minutes} SOAK_SEED={seed}"))?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
