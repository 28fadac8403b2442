//! `heaptrace doctor` says what works, and how to fix what does not.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::{Finished, Process, Program, heaptrace, heaptrace_path, run};

fn examine(program: Program) -> Result<Finished> {
    let mut target = Process::spawn(&mut program.command()?)?;
    target.stdout.wait_for("ready")?;
    run(heaptrace()?.args(["doctor", "-p", &target.pid().to_string()]))
}

#[test]
fn a_small_program_with_tables_gets_no_warning() -> Result<()> {
    let said = examine(Program::c("signals.c"))?.success()?.stdout;
    assert!(said.contains("glibc in /") && !said.contains("unwind table"), "{said}");
    Ok(())
}

#[test]
fn a_program_without_tables_is_named() -> Result<()> {
    let program =
        Program::c("arenas.c").flags(["-g0", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"]);
    let said = examine(program)?.success()?.stdout;
    assert_eq!(said.matches("has no unwind table").count(), 1, "{said}");
    Ok(())
}

#[test]
fn a_stripped_static_program_is_sent_to_growth() -> Result<()> {
    let said = examine(Program::c("orders.c").flags(["-static", "-s"]))?.exited_with(1)?.stdout;
    assert!(said.contains("--growth"), "{said}");
    Ok(())
}

#[test]
fn with_no_privilege_it_names_the_remedy() -> Result<()> {
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(heaptrace_path()?).arg("doctor");
    let said = run(&mut command)?.exited_with(1)?.stdout;
    assert!(
        said.contains("CAP_BPF") && said.contains("container or service") && !said.contains("sudo"),
        "{said}"
    );
    Ok(())
}
