//! `cargo xtask pythons`: runs the tests of Python's frames on conda-forge's builds of other versions.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, note, say};
use crate::{cache, test};

const VERSIONS: [&str; 5] = ["3.9", "3.10", "3.12", "3.13", "3.14"];

#[derive(clap::Args)]
pub struct Args {
    /// The versions to try [default: all]
    #[arg(value_parser = VERSIONS)]
    versions: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut failed = Vec::new();
    for version in VERSIONS
        .into_iter()
        .filter(|it| args.versions.is_empty() || args.versions.iter().any(|chosen| chosen == it))
    {
        let directory = cache::once(&format!("python-{version}"), version, |directory| {
            let mut create = Command::new("micromamba");
            create.args(["create", "--quiet", "--yes", "--channel=conda-forge", "--prefix"]);
            create.arg(directory.join("conda")).arg(format!("python={version}"));
            create.run().context("conda-forge's builds of Python need micromamba on the PATH")
        })?;
        note(format!("== Python {version}"));
        let python = directory.join("conda/bin/python3").display().to_string();
        let arguments = ["--quiet", "--skip=debians"].map(String::from);
        let outcome = test::end_to_end(&["python".into()], &arguments, &[("HEAPTRACE_TEST_PYTHON", &python)]);
        say(format!("Python {version}: {}", if outcome.is_ok() { "passed" } else { "FAILED" }));
        failed.extend(outcome.is_err().then_some(version));
    }
    ensure!(failed.is_empty(), "the tests failed on Python {}", failed.join(", "));
    Ok(())
}
