//! `cargo xtask test`: installs what tests need, and runs all of them that run on the host.

use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::workspace;

use crate::cargo::{cargo, release_binary};
use crate::setup::{self, Job, as_root, is_root};
use crate::shell::{Run, note};

#[derive(clap::Args)]
pub struct Args {
    /// Run only these files of tests/tests, without `.rs`
    files: Vec<String>,
    /// Install nothing, as on a system that is not Debian
    #[arg(long)]
    no_setup: bool,
    /// Arguments for each test binary: names to run, `--skip NAME`, `--nocapture`
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    if !args.no_setup {
        setup::install(&[Job::Test])?;
    }
    let mut failed = Vec::new();
    if args.files.is_empty() {
        let mut unit = cargo("test");
        unit.args(["--no-fail-fast", "--release"]);
        // The dependencies are those of the release binary, which saves building them twice.
        for package in ["heaptrace", "heaptrace-common"] {
            unit.args(["--package", package]);
            for setting in ["debug-assertions=true", "overflow-checks=true", "opt-level=0"] {
                unit.arg("--config").arg(format!("profile.release.package.{package}.{setting}"));
            }
        }
        let mut tools = cargo("test");
        tools.args(["--no-fail-fast", "--package=xtask"]);
        for mut command in [unit, tools] {
            failed.extend(command.arg("--").args(&args.arguments).run().err());
        }
    }
    failed.extend(end_to_end(&args.files, &args.arguments, &[]).err());
    for error in &failed {
        note(format!("failed: {error:#}"));
    }
    ensure!(failed.is_empty(), "some tests failed");
    Ok(())
}

/// Runs files of tests/tests as root, or all of them, with these further variables.
pub fn end_to_end(files: &[String], arguments: &[String], variables: &[(&str, &str)]) -> Result<()> {
    let binary = release_binary()?;
    let mut tests = cargo("test");
    tests.env("HEAPTRACE_BIN", &binary).args(["--no-fail-fast", "--package=heaptrace-tests"]);
    tests.args(files.iter().map(|file| format!("--test={file}"))).envs(variables.iter().copied());
    if is_root() {
        return tests.arg("--").args(arguments).run();
    }

    // cargo builds as the user, and only the test binaries run as root. They get the user's Rust,
    // and none of the variables from which heaptrace would learn whom to run commands as.
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).read()?;
    let path = format!("PATH={sysroot}/bin:{}:/usr/sbin:/sbin", std::env::var("PATH")?);
    let binary = format!("HEAPTRACE_BIN={}", binary.display());
    let runner = ["sudo", "env", "-u", "SUDO_UID", "-u", "SUDO_GID", "-u", "SUDO_USER", &path, &binary];
    let mut runner = runner.map(String::from).to_vec();
    runner.extend(variables.iter().map(|(name, value)| format!("{name}={value}")));
    tests.arg("--config").arg(format!("target.'cfg(unix)'.runner={}", serde_json::json!(runner)));
    let outcome = tests.arg("--").args(arguments).run();
    let programs = workspace().join("target/test-programs");
    if programs.exists() {
        as_root("chown").args(["--recursive", "--reference"]).arg(workspace()).arg(programs).run()?;
    }
    outcome
}
