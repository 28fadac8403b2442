//! `cargo xtask guest`: runs tests or any command on other kernels and architectures, in qemu.

mod cross;
mod image;
mod overlay;
mod qemu;
pub mod soak;
mod system;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use heaptrace_tests::workspace;

use self::cross::{Builder, Compilers};
use self::image::Image;
use self::overlay::{Overlay, quote};
pub use self::system::Arch;
use self::system::{Release, System};
use crate::setup::{self, Job};
use crate::shell::note;
use crate::test;

#[derive(clap::Subcommand)]
pub enum Task {
    /// Run a command, with heaptrace on its PATH
    Run(RunArgs),
    /// Run end-to-end tests
    Test(TestArgs),
    /// Run the tests that xtask/guests.txt lists
    Ci,
}

#[derive(Parser)]
struct Machine {
    /// The architectures to boot, with commas between
    #[arg(long, value_delimiter = ',', default_value = "x86_64")]
    arch: Vec<Arch>,
    /// The Debian releases to boot, with commas between
    #[arg(long, value_delimiter = ',', default_value = "bookworm")]
    debian: Vec<Release>,
    /// A kernel image to boot in place of Debian's, with virtio and 9p built in
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// One more Debian package to unpack in the guest, with its dependencies
    #[arg(long = "package", value_name = "NAME")]
    packages: Vec<String>,
    /// A directory that the guest can read and write as /share
    #[arg(long, value_name = "DIR")]
    share: Option<PathBuf>,
    /// The guest's memory
    #[arg(long, default_value = "2G")]
    memory: String,
    /// End a guest that runs longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 1200)]
    timeout: u64,
}

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    machine: Machine,
    /// A file or directory to copy into the guest's working directory
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Do not build heaptrace
    #[arg(long)]
    no_heaptrace: bool,
    /// A command of the guest, or the path of a program or script here, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub struct TestArgs {
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Parser)]
struct Selection {
    /// Modules of tests/tests [default: all]
    modules: Vec<String>,
    /// Arguments for the test binary: names to run, `--skip NAME`, `--nocapture`
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(task: Task) -> Result<()> {
    setup::install(&[Job::Guest])?;
    let failures = match task {
        Task::Run(args) => command(&args)?,
        Task::Test(args) => tests(&args.machine, &[args.selection], "")?,
        Task::Ci => {
            let boots = plan()?.into_iter().map(|(machine, selections)| tests(&machine, &selections, ""));
            boots.collect::<Result<Vec<_>>>()?.concat()
        }
    };
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Fetches and builds what the machines of guests.txt need, in their order.
pub fn prepare() -> Result<()> {
    for (machine, _) in plan()? {
        for &arch in &machine.arch {
            for &release in &machine.debian {
                Image::prepare(System { arch, release }, &machine.packages)?;
            }
            Compilers::new(arch)?;
            let builder = Builder::new(arch)?;
            builder.heaptrace()?;
            builder.tests()?;
        }
    }
    Ok(())
}

fn plan() -> Result<Vec<(Machine, Vec<Selection>)>> {
    let mut boots = Vec::new();
    for line in include_str!("../../guests.txt").lines() {
        let words = ["guests.txt"].into_iter().chain(line.split_whitespace());
        if line.starts_with("--") {
            boots.push((Machine::try_parse_from(words)?, Vec::new()));
        } else if !line.is_empty() && !line.trim_start().starts_with('#') {
            let (_, selections) = boots.last_mut().context("guests.txt must start with a machine")?;
            selections.push(Selection::try_parse_from(words)?);
        }
    }
    Ok(boots)
}

fn command(args: &RunArgs) -> Result<Vec<String>> {
    boot_each(&args.machine, |arch, overlay| {
        if !args.no_heaptrace {
            let builder = Builder::new(arch)?;
            builder.install(&builder.heaptrace()?, &overlay.payload("heaptrace"))?;
        }
        for file in &args.files {
            overlay.add(file)?;
        }
        let mut words = args.command.clone();
        if words[0].contains('/') {
            words[0] = format!("./{}", overlay.add(Path::new(&words[0]))?);
        }
        Ok(quote(&words))
    })
}

/// `prelude` is a shell command that runs before them.
fn tests(machine: &Machine, selections: &[Selection], prelude: &str) -> Result<Vec<String>> {
    // A guest of the host's architecture borrows the host's compilers and libraries.
    setup::install(&[Job::Test])?;
    let script = format!("{prelude}\n{}", script(selections)?);
    boot_each(machine, |arch, overlay| {
        let builder = Builder::new(arch)?;
        builder.install(&builder.heaptrace()?, &overlay.payload("heaptrace"))?;
        builder.install(&builder.tests()?, &overlay.payload("end_to_end"))?;
        overlay.add(&workspace().join(test::SELECT))?;
        Ok(script.clone())
    })
}

fn script(selections: &[Selection]) -> Result<String> {
    let mut script = String::from("failed=0\n");
    for Selection { modules, arguments } in selections {
        let (modules, arguments) = (test::module_list(modules)?, quote(arguments));
        let options = "--color=never --include-ignored --skip host_only";
        script += &format!("sh select.sh '{modules}' end_to_end {options} {arguments} || failed=1\n");
    }
    Ok(script + "exit $failed")
}

/// Boots every system asked for, and returns a line for each that failed. `prepare` fills the
/// overlay for an architecture and returns the script to run.
fn boot_each(machine: &Machine, prepare: impl Fn(Arch, &Overlay) -> Result<String>) -> Result<Vec<String>> {
    if let Some(share) = machine.share.as_ref().filter(|share| !share.is_dir()) {
        bail!("--share {} is not a directory", share.display());
    }
    let mut failures = Vec::new();
    for &arch in &machine.arch {
        let overlay = Overlay::new()?;
        overlay.set_job(&prepare(arch, &overlay)?)?;
        let compilers = Compilers::new(arch)?;
        for &release in &machine.debian {
            let (system, start) = (System { arch, release }, Instant::now());
            note(format!("Booting {system}"));
            match qemu::boot(system, machine, overlay.path(), &|compiler| compilers.command(compiler)) {
                Ok(0) => note(format!("{system}: passed in {:.0?}", start.elapsed())),
                Ok(status) => failures.push(format!("{system}: exit status {status}")),
                Err(error) => failures.push(format!("{system}: {error:#}")),
            }
        }
    }
    Ok(failures)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_plan_for_ci_names_modules_that_exist() {
        for (_, selections) in super::plan().unwrap() {
            super::script(&selections).unwrap();
        }
    }
}
