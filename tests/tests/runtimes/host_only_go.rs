use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::counted::Attach;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Program, Trace};
use serde_json::Value;

use super::{answer, check, fills, work};

/// Go's own traces leave out the function that a `go` statement makes.
fn is_shown(frame: &Value) -> bool {
    let name = frame["function"].as_str().unwrap_or_default();
    name.contains('.') && !name.starts_with("main.main.")
}

fn named(flags: &[&str]) -> Result<()> {
    let program = Program::go("leaks.go").flags(flags).build()?;
    for attach in [Attach::Best, Attach::Gate, Attach::Recorder] {
        let (counts, finished) = work(&mut Command::new(&program), |it| attach.trace(it, &["--track-free"]))?;
        check(&(counts, Profile::of(finished)?), |site| site.max_size > 1000, is_shown)?;
    }
    for args in [&[][..], &["--fast"]] {
        let (answer, line) = answer(&mut Command::new(&program), args, 50_001)?;
        ensure!(answer.contains(&format!("{line}, calling C.CString")), "{line}: {answer}");
    }
    let filling = || -> Result<_> {
        let mut command = Command::new(&program);
        command.arg("strings");
        Ok(command)
    };
    let report =
        work(&mut filling()?, |target| Trace::attach(target.pid(), &["--track-free"]))?.1.success()?.stdout;
    ensure!(report.lines().nth(1).is_some_and(|it| it.contains("of it is held by ")), "{report}");
    fills(filling, &[&["--track-free", "--growth"]], "Go's heap", "heaptrace why")
}

#[test]
fn an_ordinary_build() -> Result<()> {
    named(&[])
}

#[test]
fn a_stripped_one_that_loads_anywhere() -> Result<()> {
    named(&["-trimpath", "-buildmode=pie", "-ldflags=-s -w"])
}
