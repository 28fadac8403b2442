//! Core files of test programs, from the kernel and from `gcore`.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{Process, run};

/// Runs a program in `directory` until it prints `ready`, aborts it, and returns the kernel's core.
pub fn kernel_core(program: &Path, arguments: &[&str], directory: &Path) -> Result<PathBuf> {
    let remedy = "no core was written to the program's directory: set kernel.core_pattern to `core`";
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern")?;
    ensure!(pattern.starts_with("core"), remedy);
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -c unlimited && exec "$@""#, "sh"]).arg(program).args(arguments);
    let mut process = Process::spawn(shell.current_dir(directory))?;
    wait_until_idle(&mut process)?;
    process.signal(libc::SIGABRT)?;
    ensure!(process.wait()?.core_dumped(), remedy);
    let mut files = std::fs::read_dir(directory)?.flatten();
    Ok(files.find(|file| file.file_name().as_encoded_bytes().starts_with(b"core")).context(remedy)?.path())
}

/// Waits for the line `ready`, and then until the main thread sleeps.
pub fn wait_until_idle(process: &mut Process) -> Result<()> {
    process.stdout.wait_for("ready")?;
    let status = format!("/proc/{}/status", process.pid());
    crate::wait_until("the program to sleep", || {
        Ok(std::fs::read_to_string(&status)?.contains("State:\tS").then_some(()))
    })
}

/// Has gdb write a core of a process into `directory`.
pub fn gcore(process: &Process, directory: &Path) -> Result<PathBuf> {
    let core = directory.join(format!("gcore.{}", process.pid()));
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-readnever", "-p", &process.pid().to_string(), "-ex"]);
    let said = run(gdb.arg(format!("gcore {}", core.display())))?.success()?;
    ensure!(core.exists(), "gdb wrote no core:\n{}", said.stderr);
    Ok(core)
}
