//! The harness itself, and that a guest offers what tests rely on.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use heaptrace_tests::{Process, Program, Trace, heaptrace, run, wait_until, workspace};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[test]
fn every_compiler_makes_a_program_that_runs() -> Result<()> {
    for program in
        [Program::c("echo.c"), Program::cxx("echo.c"), Program::musl("echo.c"), Program::rust("echo.rs")]
    {
        let mut echo = Process::spawn(&mut program.command()?)?;
        echo.stdout.wait_for("ready")?;
        echo.send("again")?;
        assert_eq!(echo.stdout.line()?, "again");
        assert_eq!(echo.finish()?.success()?.stdout, "ready\nagain\n");
    }
    Ok(())
}

#[test]
fn other_allocators_can_be_linked() -> Result<()> {
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so"] {
        let program = Program::c("echo.c").flags(["-Wl,--no-as-needed", &format!("-l:{library}")]);
        let mut echo = Process::spawn(&mut program.command()?)?;
        echo.stdout.wait_for("ready")?;
        let maps = fs::read_to_string(format!("/proc/{}/maps", echo.pid()))?;
        assert!(maps.contains(library), "{maps}");
    }
    Ok(())
}

#[test]
fn parallel_builds_keep_their_flags_apart() {
    std::thread::scope(|scope| {
        for word in ["one", "two", "one", "two"] {
            scope.spawn(move || {
                let program = Program::c("echo.c").flags([format!("-DGREETING=\"{word}\"")]);
                assert_eq!(run(&mut program.command().unwrap()).unwrap().stdout.trim(), word);
            });
        }
    });
}

#[test]
fn a_compile_error_is_shown() {
    let error = Program::c("echo.c").flags(["-DGREETING=no_such_name"]).build().unwrap_err();
    assert!(format!("{error:#}").contains("undeclared"), "{error:#}");
}

#[test]
fn dropping_a_process_ends_its_descendants() -> Result<()> {
    let mut parent = Process::spawn(&mut shell("sleep 1000 & echo $!; wait"))?;
    let (pid, child) = (parent.pid(), parent.stdout.line()?);
    drop(parent);
    assert!(!Path::new(&format!("/proc/{pid}")).exists());
    wait_until("the grandchild's end", || {
        let stat = fs::read_to_string(format!("/proc/{child}/stat"));
        Ok(stat.ok().is_none_or(|stat| stat.contains(") Z")).then_some(()))
    })
}

#[test]
fn waits_fail_at_their_deadline_and_at_the_end_of_the_stream() -> Result<()> {
    let mut silent = Process::spawn(&mut shell("read line"))?.with_patience(Duration::from_millis(50));
    assert!(format!("{:#}", silent.stdout.line().unwrap_err()).contains("gave up"));
    let error = Trace::start(&mut shell("printf 'no %s' luck >&2")).err().unwrap();
    assert!(format!("{error:#}").contains("no luck"), "{error:#}");
    Ok(())
}

#[test]
fn the_binary_under_test_runs() -> Result<()> {
    assert!(run(heaptrace()?.arg("--version"))?.success()?.stdout.starts_with("heaptrace "));
    Ok(())
}

/// Any other file would never be compiled, and its tests never run.
#[test]
fn every_file_of_tests_is_a_module() -> Result<()> {
    for entry in fs::read_dir(workspace().join("tests/tests"))? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let is_declared = include_str!("main.rs").lines().any(|line| line == format!("mod {name};"));
        assert!(is_declared || name == "main", "add `mod {name};` to tests/tests/main.rs");
    }
    Ok(())
}
