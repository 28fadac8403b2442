//! The check finds what is lost, and only that, wherever the last pointer was.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::{Process, Program, run};

use super::Job;
use super::host_only_witnesses::number_after;

fn built(flags: &[&'static str]) -> Result<String> {
    Ok(Program::c("last_pointers.c")
        .flags(["-g"])
        .flags(flags.iter().copied())
        .build()?
        .display()
        .to_string())
}

/// The bytes and the blocks that are lost, which the probes and the preloaded library must agree on.
fn lost(command: &[&str]) -> Result<[u64; 2]> {
    let job = Job::new()?;
    let check = |source: &str| -> Result<[u64; 2]> {
        let traced = job.trace(&format!("{source} --check-leaks --max-leaked 0 -o all.json"), command)?;
        let totals = &job.json("all.json")?["totals"];
        let figure = |name: &str| totals[name].as_u64().context("nothing was checked");
        traced.exited_with(if figure("unreachable_count")? > 0 { 3 } else { 0 })?;
        Ok([figure("unreachable_bytes")?, figure("unreachable_count")?])
    };
    let found = check("")?;
    assert_eq!(check("--preload")?, found, "{command:?}");
    Ok(found)
}

fn each_place(mut judge: impl FnMut(&[&str], [u64; 2]) -> Result<()>) -> Result<()> {
    let (program, plug_in) = (built(&[])?, built(&["-DLIBRARY", "-shared", "-fPIC"])?);
    let places = [("threads", [15_000, 4]), ("empty", [0, 1]), ("exit", [5000, 1]), ("held", [0, 0])];
    places.into_iter().try_for_each(|(place, expected)| judge(&[&program, place, &plug_in], expected))
}

#[test]
fn ended_threads_and_dead_frames_hold_nothing() -> Result<()> {
    each_place(|command, expected| lost(command).map(|found| assert_eq!(found, expected, "{command:?}")))?;
    for place in ["_exit", "main"] {
        assert_eq!(lost(&[&built(&[])?, place])?, [5000, 1], "{place}");
    }
    Ok(())
}

#[test]
fn host_only_valgrind_finds_the_same() -> Result<()> {
    each_place(|command, expected| {
        let said = run(Command::new("valgrind").arg("--leak-check=summary").args(command))?.stderr;
        let line = said.lines().find(|line| line.contains("definitely lost")).context(said.clone())?;
        assert_eq!(
            [number_after(line, "lost: ")?, number_after(line, " in ")?],
            expected,
            "{command:?}: {said}"
        );
        Ok(())
    })
}

#[test]
fn a_block_that_only_the_kernel_points_to_is_no_leak() -> Result<()> {
    let program = built(&[])?;
    assert_eq!(lost(&[&program, "kernel"])?, [0, 0]);

    let mut target = Process::spawn(Command::new(program).args(["kernel", "wait"]))?;
    target.stdout.wait_for("ready")?;
    let census = Job::new()?.run(&format!("objects -p {} --max-pause 1m --format json", target.pid()))?;
    let census = census.success()?.json()?;
    assert!(
        census["totals"]["unreachable_count"] == 0 && census.to_string().contains("with the kernel"),
        "{census}"
    );
    Ok(())
}

#[test]
fn host_only_a_destroyed_heap_takes_its_blocks_with_it() -> Result<()> {
    let program = Program::c("mimalloc_heaps.c").flags(["-g", "-lmimalloc"]).build()?.display().to_string();
    assert_eq!(lost(&[&program])?, [0, 0]);
    let job = Job::new()?;
    for source in ["", "--preload"] {
        let options = format!("{source} --check-leaks --max-leaked 2999 --max-size 500 -o all.json");
        let said = job.trace(&options, &[&program, "forget"])?.exited_with(1)?.stderr;
        assert!(said.contains("(3,000 bytes) more could not be checked"), "{said}");
        let profile = job.json("all.json")?;
        assert!(profile["totals"]["live_bytes"] == 3000 && profile["peak"]["bytes"] == 8000, "{profile}");
    }
    Ok(())
}
