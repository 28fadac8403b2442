//! `cargo xtask test`: installs what tests need, and runs all of them that run on the host.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::workspace;

use crate::cargo::{cargo, release_binary};
use crate::setup::{self, Job, as_root, is_root};
use crate::shell::{Run, note};
use crate::unit;

/// The script that runs the tests of some modules.
pub const SELECT: &str = "xtask/src/select.sh";

#[derive(clap::Args)]
pub struct Args {
    /// Run only these modules of tests/tests
    modules: Vec<String>,
    /// Leave out the unit tests
    #[arg(long)]
    no_unit: bool,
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
    if args.modules.is_empty() && !args.no_unit {
        failed.extend(unit::run(&unit::Args { no_run: false, arguments: args.arguments.clone() }).err());
    }
    failed.extend(end_to_end(&args.modules, &args.arguments, &[]).err());
    for error in &failed {
        note(format!("failed: {error:#}"));
    }
    ensure!(failed.is_empty(), "some tests failed");
    Ok(())
}

/// Runs modules of tests/tests as root, or all of them, with these further variables.
pub fn end_to_end(modules: &[String], arguments: &[String], variables: &[(&str, &str)]) -> Result<()> {
    let binary = release_binary()?;
    let mut runner = Vec::new();
    if !is_root() {
        // cargo builds as the user, and only the test binaries run as root. They get the user's Rust,
        // and none of the variables from which heaptrace would learn whom to run commands as.
        let sysroot = Command::new("rustc").args(["--print", "sysroot"]).read()?;
        runner.extend("sudo env -u SUDO_UID -u SUDO_GID -u SUDO_USER".split(' ').map(String::from));
        runner.push(format!("PATH={sysroot}/bin:{}:/usr/sbin:/sbin", std::env::var("PATH")?));
    } else {
        runner.push("env".into());
    }
    runner.push(format!("HEAPTRACE_BIN={}", binary.display()));
    runner.extend(variables.iter().map(|(name, value)| format!("{name}={value}")));
    let mut tests = cargo("test");
    tests.args(["--no-fail-fast", "--package=heaptrace-tests"]);
    if !modules.is_empty() {
        tests.arg("--test=end_to_end");
        runner.extend(["sh".into(), workspace().join(SELECT).display().to_string(), module_list(modules)?]);
    }
    tests.arg("--config").arg(format!("target.'cfg(unix)'.runner={}", serde_json::json!(runner)));
    let outcome = tests.arg("--").args(arguments).run();
    let programs = workspace().join("target/test-programs");
    if !is_root() && programs.exists() {
        as_root("chown").args(["--recursive", "--reference"]).arg(workspace()).arg(programs).run()?;
    }
    outcome
}

/// These modules of tests/tests, or all of them, as [`SELECT`] takes them.
pub fn module_list(modules: &[String]) -> Result<String> {
    let root = fs::read_to_string(workspace().join("tests/tests/main.rs"))?;
    let all: Vec<&str> =
        root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    for module in modules {
        ensure!(all.contains(&module.as_str()), "tests/tests has no module {module}");
    }
    Ok(if modules.is_empty() { all.join(" ") } else { modules.join(" ") })
}
