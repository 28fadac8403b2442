//! The split of resident memory and the verdict, with the kernel's own count as the witness.

use std::time::Instant;

use anyhow::Result;
use heaptrace_tests::{Process, patience, wait_until};
use serde_json::Value;

use super::{MIB, Target, assert_contains, number};

#[track_caller]
fn assert_near(actual: u64, expected: u64, reading: &Value) {
    assert!(actual.abs_diff(expected) < MIB, "{actual} is not near {expected}: {reading:#}");
}

fn resident_size(target: &Target) -> Result<u64> {
    let rollup = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", target.0.pid()))?;
    let kib = rollup.lines().find_map(|line| line.strip_prefix("Rss:")?.split_whitespace().next());
    Ok(kib.unwrap().parse::<u64>()? << 10)
}

#[test]
fn the_parts_are_what_the_program_made_them() -> Result<()> {
    // The mapping lies between mmapped chunks, and the untouched block is not resident.
    let mut target =
        Target::new(&["fill 2 2000000", "map 9000000", "fill 1 3000000", "allocate 1 50000000"])?;
    target.obey(&["fill 300 100000", "fill 1 100", "free 2 301", "thread fill 50 100000"])?;
    let reading = target.agreed()?;
    let resident = &reading["resident"];
    let part = |name: &str| number(&resident[format!("{name}_bytes")]);
    assert_eq!(
        ["in_use", "held_free", "file", "stack", "anonymous"].map(part).iter().sum::<u64>(),
        number(&resident["bytes"])
    );
    assert_near(number(&resident["bytes"]), resident_size(&target)?, &reading);
    assert_near(part("in_use"), 27_000_000, &reading);
    assert_near(part("held_free"), 15_000_000, &reading);
    assert_near(part("anonymous"), 9_000_000, &reading);
    assert_near(number(&reading["largest_outside_malloc"][0]["bytes"]), 9_000_000, &reading);
    assert_eq!(reading["verdict"]["part"], "in_use");
    // No probe can load on 32-bit arm, so a trace is not offered there.
    let (pid, has_probes) = (target.0.pid(), cfg!(not(target_arch = "arm")));
    let step = if has_probes {
        format!("heaptrace -p {pid} --track-free")
    } else {
        format!("heaptrace objects -p {pid}")
    };
    assert_contains(&reading["verdict"].to_string(), &step);
    Ok(())
}

#[test]
fn written_pages_of_a_private_file_mapping_are_anonymous() -> Result<()> {
    let mut target = Target::new(&["mix 100 1", "copy-on-write 20000000"])?;
    let reading = target.agreed()?;
    assert_near(number(&reading["resident"]["anonymous_bytes"]), 20_000_000, &reading);
    let files = target.0.memory("RssFile")? + target.0.memory("RssShmem")?;
    assert_near(number(&reading["resident"]["file_bytes"]), files, &reading);
    assert_eq!(reading["verdict"]["part"], "anonymous");
    Ok(())
}

#[test]
fn threads_that_were_never_joined_are_named() -> Result<()> {
    let target = Target::new(&["unjoined 150"])?;
    wait_until("the threads to end", || Ok((target.status("Threads")? == "1").then_some(())))?;
    let reading = target.reading()?;
    assert!(number(&reading["resident"]["stack_bytes"]) > 150 * 16_000, "{reading:#}");
    assert_contains(&reading["verdict"].to_string(), "never joined or detached: 150 have ended");
    Ok(())
}

#[test]
fn a_small_growth_is_not_called_none() -> Result<()> {
    let mut target = Target::new(&["mix 100 1"])?;
    let mut watch = Process::spawn(&mut target.command(&["--interval=50ms"])?)?;
    watch.stdout.wait_for_text("Resident (change)")?;
    target.obey(&["map 100000"])?;
    watch.stdout.wait_for_text(" KiB)")?;
    watch.signal(libc::SIGINT)?;
    assert_contains(&watch.finish()?.success()?.stdout, "too little to judge");
    let short = target.arenas(&["--interval=1h", "--duration=50ms"])?.success()?;
    assert_eq!(short.stdout.matches("Verdict").count(), 2, "{}", short.stdout);
    Ok(())
}

#[test]
fn host_only_a_watch_does_not_compare_two_programs() -> Result<()> {
    let mut target = Target::new(&["mix 100 1"])?;
    let mut watch = Process::spawn(&mut target.command(&["--interval=3s"])?)?;
    watch.stdout.wait_for_text("Verdict")?;
    target.obey(&["exec"])?;
    assert_contains(&watch.finish()?.success()?.stderr, "another program");
    Ok(())
}

#[test]
fn malloc_trim_gives_back_what_was_foretold() -> Result<()> {
    let mut target =
        Target::new(&["mallopt -1 1000000000", "fill 300 60000", "fill 100000 56", "fill 1 2000"])?;
    target.obey(&["free 2 100301", "free 1 100000", "fill 1 2000", "fill 50 100000", "free 1 50"])?;
    let (before, size) = (target.agreed()?, resident_size(&target)?);
    assert_eq!(before["verdict"]["part"], "held_free");
    assert_contains(&before["verdict"].to_string(), "call malloc_trim(0)");
    target.obey(&["trim"])?;
    let after = target.agreed()?;
    assert_near(number(&before["resident"]["trimmable_bytes"]), size - resident_size(&target)?, &before);
    assert_near(number(&after["resident"]["held_free_bytes"]), MIB, &after);
    assert!(number(&after["avail_bytes"]) > 8 * MIB, "{after:#}");
    Ok(())
}

#[test]
fn the_releasable_top_is_what_malloc_trim_takes_off() -> Result<()> {
    let mut target = Target::new(&["mallopt -1 1000000000", "fill 50 100000", "free 1 49"])?;
    let before = target.agreed()?;
    target.obey(&["trim"])?;
    let released = number(&before["total_bytes"]) - number(&target.info()?["arena"]);
    assert!(released > 4_000_000 && before["releasable_top_bytes"] == released, "{released}: {before:#}");
    Ok(())
}

#[test]
fn free_memory_in_many_arenas_suggests_fewer() -> Result<()> {
    let mut target = Target::new(&["mallopt -8 8"])?;
    for _ in 0..4 {
        target.obey(&["thread fill 60 100000", "free 2 60", "free 4 59"])?;
    }
    assert_contains(&target.agreed()?["verdict"].to_string(), "MALLOC_ARENA_MAX=2");
    let mut limited = Target::start(super::program().command()?.env("MALLOC_ARENA_MAX", "2"), &[])?;
    limited.obey(&["thread fill 60 100000"; 4])?;
    assert_eq!(limited.agreed()?["arenas"].as_array().map(Vec::len), Some(2));
    Ok(())
}

#[test]
fn an_interval_names_what_grew() -> Result<()> {
    for (growth, verdict) in [("fill 200 50000", "is in use"), ("map 10000000", "anonymous mappings")] {
        let mut target = Target::new(&["mix 100 1"])?;
        let mut watch = Process::spawn(&mut target.command(&["--interval=50ms"])?)?;
        watch.stdout.wait_for_text("Resident (change)")?;
        target.obey(&[growth])?;
        let grown = |row: &str| row.split_once("(+")?.1.split_once(" MiB)")?.0.parse::<f64>().ok();
        let deadline = Instant::now() + patience();
        while watch.stdout.next_line(deadline)?.is_some_and(|row| grown(&row) < Some(9.0)) {
            assert!(Instant::now() < deadline, "{}", watch.stdout.text());
        }
        watch.signal(libc::SIGINT)?;
        let text = watch.finish()?.success()?.stdout;
        assert_contains(text.split_once("Verdict: Resident memory grew by ").unwrap().1, verdict);
        assert_eq!(
            text.contains("outside malloc: anonymous memory at 0x"),
            growth.starts_with("map"),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn an_interval_ends_with_the_process() -> Result<()> {
    let mut target = Target::new(&["mix 100 1"])?;
    let mut watch = Process::spawn(&mut target.command(&["--interval=10ms"])?)?;
    watch.stdout.wait_for_text("Resident (change)")?;
    target.0.close_stdin();
    assert_contains(&watch.finish()?.success()?.stderr, "The process has exited.");
    assert!(target.0.wait()?.success());
    Ok(())
}
