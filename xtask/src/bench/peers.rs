//! The other tracers. Each run ends with proof that the peer saw the workload.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::{Process, program_source};

use super::workload::{LOOP_DEPTH, Target, Workload};
use crate::cache;
use crate::debian::Archive;
use crate::shell::Run;

/// bcc's memleak, which like `--track-free` follows every allocation and free.
pub fn memleak(workload: Workload, work: impl FnOnce(&mut Target) -> Result<f64>) -> Result<f64> {
    let headers = kernel_headers()?;
    let mut target = workload.start()?;
    let mut command = Command::new("/usr/bin/python3");
    command.env("BCC_KERNEL_SOURCE", headers).arg(program_source("bench/paced_memleak.py"));
    command.args(["--pid", &target.process.pid().to_string(), "--older", "0", "--top", "1000"]);
    let mut memleak = Process::spawn(command.arg("--obj").arg(&target.libc))?;
    memleak.stdout.wait_for("waiting").with_context(|| memleak.stderr.text())?;
    let time = work(&mut target)?;
    memleak.send("report")?;
    memleak.stdout.wait_for("waiting").with_context(|| memleak.stderr.text())?;
    let report = memleak.stdout.text();
    ensure!(report.contains(" allocations from stack"), "memleak saw no allocation:\n{report}");
    if let Workload::Loop { frame_pointers, .. } = workload {
        let whole =
            |stack: &str| stack.contains("churn+") && stack.matches("level").count() == LOOP_DEPTH - 1;
        ensure!(report.contains("churn+"), "memleak missed the loop's leak:\n{report}");
        ensure!(!frame_pointers || report.split("from stack").any(whole), "memleak cut the stack:\n{report}");
    }
    Ok(time)
}

/// bpftrace, counting `malloc` calls by stack. It follows no frees.
pub fn bpftrace(workload: Workload, work: impl FnOnce(&mut Target) -> Result<f64>) -> Result<f64> {
    let mut target = workload.start()?;
    // It prints nothing of a probe's until all of its probes are attached.
    let script = format!(
        r#"uprobe:{}:malloc {{ @[ustack] = count(); }} interval:ms:200 {{ printf("attached\n"); }}"#,
        target.libc.display()
    );
    let pid = target.process.pid().to_string();
    let mut bpftrace =
        Process::spawn(Command::new("bpftrace").args(["-B", "line", "-p", &pid, "-e", &script]))?;
    bpftrace.stdout.wait_for("attached").with_context(|| bpftrace.stderr.text())?;
    let time = work(&mut target)?;
    bpftrace.signal(libc::SIGINT)?;
    let report = bpftrace.finish()?.success()?.stdout;
    let counts = report.lines().filter_map(|line| line.rsplit_once("]: ")?.1.parse::<u64>().ok());
    saw_all("bpftrace", counts.sum(), target.operations)?;
    Ok(time)
}

/// heaptrack, which has to start the program in order to preload its library.
pub fn heaptrack(workload: Workload, work: impl FnOnce(&mut Target) -> Result<f64>) -> Result<f64> {
    let launcher = |scratch: &Path| vec!["heaptrack".into(), "--output".into(), scratch.join("recording")];
    let mut target = workload.start_under(launcher)?;
    let time = work(&mut target)?;
    let operations = target.operations;
    let summary = target.end()?.stderr;
    let count =
        summary.lines().find_map(|line| line.trim().strip_prefix("allocations:")?.trim().parse().ok());
    saw_all(
        "heaptrack",
        count.with_context(|| format!("heaptrack gave no summary:\n{summary}"))?,
        operations,
    )?;
    Ok(time)
}

fn saw_all(peer: &str, allocations: u64, operations: u64) -> Result<()> {
    ensure!(allocations >= operations, "{peer} saw {allocations} allocations in {operations} operations");
    Ok(())
}

/// bcc compiles against kernel headers. memleak needs only `pt_regs` of them, so Debian's serve for
/// any running kernel.
fn kernel_headers() -> Result<PathBuf> {
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let directory = cache::once("kernel-headers", &architecture, |directory| {
        let archive = Archive::open("bookworm", &architecture)?;
        let specific = archive.dependencies(&format!("linux-headers-{architecture}"))?.pop();
        let specific = specific.context("no package of kernel headers")?;
        let common = format!("{}common", specific.trim_end_matches(architecture.as_str()));
        archive.unpack(&[&common, &specific], &[], directory)?;
        for package in [common, specific] {
            let tree = directory.join("usr/src").join(package).join(".");
            Command::new("cp")
                .args(["-al", "--remove-destination"])
                .arg(tree)
                .arg(directory.join("merged"))
                .run()?;
        }
        Ok(())
    })?;
    Ok(directory.join("merged"))
}
