use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::{program_source, run, runtime};
use serde_json::Value;

use super::{GATE, answer, check, fills, watch};

/// Go's own traces leave out the function that a `go` statement makes.
fn is_shown(frame: &Value) -> bool {
    let name = frame["function"].as_str().unwrap_or_default();
    name.contains('.') && !name.starts_with("main.main.")
}

fn named(flags: &[&str]) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let program = directory.path().join("leaks");
    let mut build = runtime("go");
    build.envs([("CGO_ENABLED", "1"), ("CC", "gcc")]).args(["build", "-o"]).arg(&program);
    run(build.args(flags).arg(program_source("leaks.go")))?.success()?;
    for args in [&[][..], &GATE] {
        check(&watch(&mut Command::new(&program), args)?, |site| site.max_size > 1000, is_shown)?;
    }
    for args in [&[][..], &["--fast"]] {
        let (answer, line) = answer(&mut Command::new(&program), args, 50_001)?;
        ensure!(answer.contains(&format!("{line}, calling C.CString")), "{line}: {answer}");
    }
    let filling = || {
        let mut command = Command::new(&program);
        command.arg("strings");
        Ok(command)
    };
    fills(filling, "Go's heap", "go tool pprof")
}

#[test]
fn an_ordinary_build() -> Result<()> {
    named(&[])
}

#[test]
fn a_stripped_one_that_loads_anywhere() -> Result<()> {
    named(&["-trimpath", "-buildmode=pie", "-ldflags=-s -w"])
}
