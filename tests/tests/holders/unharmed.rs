//! What a reading must not do to its target, or to a limit that they share.

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::ready;
use heaptrace_tests::{Program, heaptrace, heaptrace_path, require_guest, run};

use super::*;

const MIB: u64 = 1 << 20;

/// The times that it has been woken, and the sizes of its memory and of its page tables.
fn state(process: &Process) -> Result<Vec<String>> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid()))?;
    let wanted =
        |line: &&str| ["voluntary", "Rss", "VmPTE", "VmSwap"].iter().any(|name| line.starts_with(name));
    Ok(status.lines().filter(wanted).map(String::from).collect())
}

#[test]
fn host_only_nothing_is_stopped_and_no_page_is_brought_in() -> Result<()> {
    let process = python_code(
        "import time\nspare = bytes(1 << 30)\nkept = bytes(9 << 20) + b'.'\nprint('ready'); time.sleep(999)",
    )?;
    wait_until("the program to sleep", || {
        Ok(std::fs::read_to_string(format!("/proc/{}/wchan", process.pid()))?.ne("0").then_some(()))
    })?;
    let before = state(&process)?;
    let report = census(&process, &[])?;
    assert_eq!(state(&process)?, before);
    assert!(holders(&report)[0]["path"] == "__main__.kept", "{}", summary(&report));
    Ok(())
}

#[test]
fn host_only_it_takes_under_64_mib_and_3_percent_of_the_heap() -> Result<()> {
    let native = ready(Program::c("big_heap.c").flags(["-O2"]).command()?.args(["shuffled", "4000000"]))?;
    let python = python_code("kept = {n: (n, str(n)) for n in range(1_500_000)}\nprint('ready'); input()")?;
    for process in [native, python] {
        // The kernel would count the size of all these tests for a child of theirs, so a small parent stands between.
        let parent = "import resource, subprocess, sys\nsubprocess.run(sys.argv[1:], check=True)\n\
                      print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10, file=sys.stderr)";
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-c", parent]).arg(heaptrace_path()?).args(["objects", "--format=json", "-p"]);
        let read = run(command.arg(process.pid().to_string()))?.success()?;
        let peak: u64 = read.stderr.lines().last().context("no peak")?.parse()?;
        let heap = read.json()?["reading"]["heap_bytes"].as_u64().context("no size")?;
        assert!(heap > 200 * MIB && peak < 64 * MIB + heap / 100 * 3, "{peak} for {heap}");
    }
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn what_is_in_swap_stays_there_and_the_answer_says_so() -> Result<()> {
    require_guest()?;
    let shell = |script: &str| run(Command::new("sh").args(["-ec", script]))?.success();
    shell("modprobe zram; echo 256M >/sys/block/zram0/disksize; mkswap /dev/zram0; swapon /dev/zram0")?;
    let (process, _) = start_idle(&mut Program::cxx("holders.cpp").flags(["-g", "-O2"]).command()?)?;
    let (pid, maps) = (process.pid(), std::fs::read_to_string(format!("/proc/{}/maps", process.pid()))?);
    let heap = maps
        .lines()
        .find(|line| line.ends_with("[heap]"))
        .and_then(|line| line.split(' ').next()?.split_once('-'))
        .context("no heap")?;
    let (start, end) = (usize::from_str_radix(heap.0, 16)?, usize::from_str_radix(heap.1, 16)?);
    let half = libc::iovec { iov_base: start as *mut _, iov_len: ((end - start) / 2) & !0xffff };
    // SAFETY: the calls only read `half`, whose address is in the other process.
    let advised = unsafe {
        libc::syscall(
            libc::SYS_process_madvise,
            libc::syscall(libc::SYS_pidfd_open, pid, 0),
            &raw const half,
            1,
            libc::MADV_PAGEOUT,
            0,
        )
    };
    let swapped = process.memory("VmSwap")?;
    ensure!(advised > 0 && swapped > 4 * MIB, "only {swapped} bytes went to swap");
    let text = objects(&process, &[])?;
    assert_answer(&text.stdout, &["is in swap", "which could change this"]);
    assert!(!text.stderr.contains("Stopping"), "{}", text.stderr);
    run(heaptrace()?.args(["why", "--duration=0.2", &pid.to_string()]))?.success()?;
    assert_eq!(process.memory("VmSwap")?, swapped);
    drop(process);
    shell("swapoff /dev/zram0").map(drop)
}
