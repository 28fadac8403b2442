//! `cargo xtask runtimes`: runs the tests of runtimes' frames and heaps on conda-forge's builds of other versions.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{Run, note, say};
use crate::{cache, test};

/// Node.js 18 also stands for the versions whose frames heaptrace does not know.
const PACKAGES: &str = "python=3.9 python=3.12 python=3.14 openjdk=25 nodejs=18 nodejs=26 go=1.26";
/// Too many for CI.
const EVERY_VERSION: &str = "go=1.19 go=1.20 go=1.21 go=1.22 go=1.23 go=1.24 go=1.25 go=1.26 openjdk=11 openjdk=17 \
    openjdk=21 openjdk=25 nodejs=18 nodejs=20 nodejs=22 nodejs=24 nodejs=26 python=3.9 python=3.10 \
    python=3.12 python=3.13 python=3.14";

#[derive(clap::Args)]
pub struct Args {
    /// Each is python, openjdk, nodejs or go, with a version
    #[arg(default_values = PACKAGES.split_whitespace())]
    packages: Vec<String>,
    /// Every version whose heap is read, in place of those
    #[arg(long)]
    every_version: bool,
}

pub fn run(mut args: Args) -> Result<()> {
    if args.every_version {
        args.packages = EVERY_VERSION.split_whitespace().map(Into::into).collect();
    }
    let mut failed = Vec::new();
    for package in &args.packages {
        let (modules, filter) = match package.split_once('=') {
            Some(("python", _)) => ("python holders", "--skip=debians python::"),
            Some(("openjdk", _)) => ("runtimes holders", "--skip=debians java::"),
            Some(("nodejs", _)) => ("runtimes holders", "--skip=debians node::"),
            Some(("go", _)) => ("runtimes holders", "--skip=debians go::"),
            _ => bail!("{package} is not python, openjdk, nodejs or go with a version, as in openjdk=21"),
        };
        let directory = fetch(package)?;
        note(format!("== {package}"));
        let programs = directory.join("conda/bin").display().to_string();
        let arguments = Vec::from_iter(["--quiet"].into_iter().chain(filter.split(' ')).map(String::from));
        let outcome = test::end_to_end(
            &Vec::from_iter(modules.split(' ').map(String::from)),
            &arguments,
            &[("HEAPTRACE_TEST_RUNTIME", &programs)],
        );
        say(format!("{package}: {}", if outcome.is_ok() { "passed" } else { "FAILED" }));
        failed.extend(outcome.is_err().then_some(package.as_str()));
    }
    ensure!(failed.is_empty(), "the tests failed on {}", failed.join(", "));
    Ok(())
}

pub fn prepare() -> Result<()> {
    PACKAGES.split_whitespace().try_for_each(|package| fetch(package).map(drop))
}

fn fetch(package: &str) -> Result<PathBuf> {
    cache::once(&package.replace('=', "-"), package, |directory| {
        let mut create = Command::new("micromamba");
        create.args(["create", "--quiet", "--yes", "--channel=conda-forge", "--prefix"]);
        create.arg(directory.join("conda")).arg(package);
        create.run().context("conda-forge's builds need micromamba on the PATH")
    })
}
