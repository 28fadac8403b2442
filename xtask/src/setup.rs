//! `cargo xtask setup`: installs the Debian packages in `xtask/packages.txt`.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::shell::{Run, note};

/// A section of the package list.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Job {
    Test,
    Guest,
    Lint,
    Bench,
    Package,
}

#[derive(clap::Args)]
pub struct Args {
    /// The jobs to prepare for
    #[arg(default_value = "test")]
    jobs: Vec<Job>,
}

pub fn run(args: Args) -> Result<()> {
    install(&args.jobs)
}

/// Installs what is missing. With nothing missing it needs neither root nor a network.
pub fn install(jobs: &[Job]) -> Result<()> {
    let installed = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
        .read()
        .context("set-up needs Debian; elsewhere install the equivalents of xtask/packages.txt")?;
    let mut missing = packages(include_str!("../packages.txt"), jobs)?;
    missing.retain(|name| !installed.lines().any(|line| line.strip_prefix("installed ") == Some(name)));
    if missing.is_empty() {
        return Ok(());
    }
    note(format!("Installing {}", missing.join(" ")));
    let apt = || {
        let mut apt = as_root("env");
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"]);
        apt.stdout(Stdio::null());
        apt
    };
    // An unrelated source that is down fails the update; the install decides whether that matters.
    if let Err(error) = apt().arg("update").run() {
        note(format!("warning: {error:#}"));
    }
    apt().args(["install", "--yes", "--no-install-recommends", "--no-remove"]).args(missing).run()
}

pub fn is_root() -> bool {
    // SAFETY: `geteuid` takes no arguments and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// A command that runs `program` through sudo, unless this process is root.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

fn packages<'a>(list: &'a str, jobs: &[Job]) -> Result<Vec<&'a str>> {
    let mut wanted = false;
    let mut packages = Vec::new();
    for line in list.lines().map(|line| line.split('#').next().unwrap_or_default().trim()) {
        if let Some(section) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            let job = Job::from_str(section, false).ok();
            wanted = jobs.contains(&job.with_context(|| format!("packages.txt: no job is named {section}"))?);
        } else if wanted && !line.is_empty() {
            packages.push(line);
        }
    }
    Ok(packages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sections_asked_for_are_read() {
        let list = "# all\n[test]\ngcc # a compiler\n\n[bench]\nbpftrace\n[test]\ngdb\n";
        assert_eq!(packages(list, &[Job::Test]).unwrap(), ["gcc", "gdb"]);
        assert!(packages("[tests]\ngcc", &[Job::Test]).is_err());
    }
}
