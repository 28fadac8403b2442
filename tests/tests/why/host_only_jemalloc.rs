//! jemalloc's figures, read from outside, are those that redis gets from `mallctl`.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::{Process, heaptrace, run};

use crate::{GROWTH, MIB, grow, is_near};

#[test]
fn redis_after_mass_deletion_holds_free_memory() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let socket = scratch.path().join("redis");
    let settings = ["--port", "0", "--save", "", "--enable-debug-command", "yes", "--unixsocket"];
    let mut redis =
        Process::spawn(Command::new("redis-server").args(settings).arg(&socket).current_dir(scratch.path()))?;
    let ask = |words: &[&str]| {
        Ok::<_, anyhow::Error>(
            run(Command::new("redis-cli").arg("-s").arg(&socket).args(words))?.success()?.stdout,
        )
    };
    heaptrace_tests::wait_until("redis to answer", || Ok(ask(&["PING"]).ok()))?;
    ask(&["DEBUG", "POPULATE", "300000", "key", "300"])?;
    ask(&["EVAL", "for n = 0, 299999 do if n % 10 > 0 then redis.call('DEL', 'key:' .. n) end end", "0"])?;

    let pid = redis.pid().to_string();
    let why =
        run(heaptrace()?.args(["why", "--duration=0.5", "--format=json", "-p", &pid]))?.success()?.json()?;
    let arenas = run(heaptrace()?.args(["arenas", "--format=json", "-p", &pid]))?.success()?.json()?;
    let info = ask(&["INFO", "memory"])?;
    let figure = |name: &str| {
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
            .context("INFO lacks it")
    };
    let (allocated, active) = (figure("allocator_allocated:")?, figure("allocator_active:")?);
    assert!(is_near(arenas["jemalloc"]["allocated_bytes"].as_u64(), allocated), "{info}\n{arenas:#}");
    assert!(
        active - allocated > 50 * MIB
            && is_near(arenas["jemalloc"]["slab_waste_bytes"].as_u64(), active - allocated),
        "{info}\n{arenas:#}"
    );
    assert_eq!(arenas["verdict"]["part"], "held_free", "{arenas:#}");
    assert!(
        why["verdict"]["kind"] == "held_free"
            && why["verdict"]["next_steps"].to_string().contains("activedefrag"),
        "{why:#}"
    );

    // Freed slabs are dirty pages now.
    ask(&["FLUSHALL"])?;
    let flushed = run(heaptrace()?.args(["arenas", "--format=json", "-p", &pid]))?.success()?.json()?;
    assert!(flushed["used_bytes"].as_u64() < Some(8 * MIB) && redis.is_running()?, "{flushed:#}");
    Ok(())
}

#[test]
fn a_linked_in_jemalloc_is_found_beside_an_array_of_blocks() -> Result<()> {
    let mut target = ready(
        program("grows.c").flags(["-l:libjemalloc_pic.a", "-lm"]).command()?.args(["held_free", "in_use"]),
    )?;
    grow(&mut target)?;
    let arenas = run(heaptrace()?.args(["arenas", "--format=json", "-p", &target.pid().to_string()]))?
        .success()?
        .json()?;
    assert!(is_near(arenas["jemalloc"]["allocated_bytes"].as_u64(), GROWTH + MIB), "{arenas:#}");
    Ok(())
}
