//! jemalloc's figures, read from outside, are those that a program gets from `mallctl`.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::crates::Built;
use heaptrace_tests::{Process, Program, Trace, heaptrace, run, wait_until};
use serde_json::Value;

use super::{GROWTH, MIB, grow, is_near};

#[test]
fn redis_after_mass_deletion_holds_free_memory() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let socket = scratch.path().join("redis");
    let settings = ["--port", "0", "--save", "", "--enable-debug-command", "yes", "--unixsocket"];
    let mut server = Command::new("redis-server");
    // Dirty pages then stay, however slowly the test runs.
    server.env("MALLOC_CONF", "dirty_decay_ms:-1");
    let mut redis = Process::spawn(server.args(settings).arg(&socket).current_dir(scratch.path()))?;
    let ask = |words: &[&str]| {
        Ok::<_, anyhow::Error>(
            run(Command::new("redis-cli").arg("-s").arg(&socket).args(words))?.success()?.stdout,
        )
    };
    wait_until("redis to answer", || Ok(ask(&["PING"]).ok()))?;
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

    // Only a build with redis's own jemalloc has it, which the advice allows for.
    let answer = ask(&["CONFIG", "SET", "activedefrag", "yes"])?;
    assert!(answer.trim() == "OK" || answer.contains("requires a Redis server compiled with"), "{answer}");

    // Freed slabs are dirty pages now.
    ask(&["EVAL", "for n = 0, 299999, 10 do redis.call('DEL', 'key:' .. n) end", "0"])?;
    let (advice, before) =
        (self::arenas(&redis)?["verdict"]["next_steps"].to_string(), redis.memory("RssAnon")?);
    for command in ["MEMORY PURGE", "CONFIG SET jemalloc-bg-thread yes"] {
        let answer = ask(&Vec::from_iter(command.split(' ')))?;
        assert!(advice.contains(command) && answer.trim() == "OK", "{answer}: {advice}");
    }
    assert!(redis.memory("RssAnon")? < before / 2, "{before}");

    ask(&["FLUSHALL"])?;
    let flushed = self::arenas(&redis)?;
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

fn debians() -> Program {
    program("jemalloc_heap.c").flags(["-DPREFIX=", "-l:libjemalloc_pic.a", "-lm"])
}

fn from_crate(built: &Built) -> Result<Program> {
    let archive = built.directory("jemalloc")?.join("lib/libjemalloc_pic.a");
    Ok(program("jemalloc_heap.c").flags(["-DPREFIX=_rjem_", "-s"]).flags([archive]).flags(["-lm"]))
}

fn with_57_bits() -> Result<Program> {
    let variables = [("CFLAGS", "-O0 -g0"), ("JEMALLOC_SYS_WITH_LG_VADDR", "57")];
    from_crate(&Built::new("jemalloc_57_bits", "", &variables)?)
}

/// Gives jemalloc's own figures.
fn obey(target: &mut Process, word: &str) -> Result<Value> {
    target.send(word)?;
    Ok(serde_json::from_str(&target.stdout.line()?)?)
}

fn arenas(target: &Process) -> Result<Value> {
    run(heaptrace()?.args(["arenas", "--format=json", "-p", &target.pid().to_string()]))?.success()?.json()
}

/// With `why`'s verdict on the growth.
fn filled(command: &mut Command) -> Result<(Process, Value, Value)> {
    let mut target = ready(command)?;
    let trace = Trace::start(heaptrace()?.args(["why", "--format=json", "-p", &target.pid().to_string()]))?;
    let own = obey(&mut target, "fill")?;
    let verdict = trace.stop()?.success()?.json()?["verdict"].take();
    Ok((target, own, verdict))
}

#[test]
fn each_release_and_width_of_address_agrees_with_its_own_figures() -> Result<()> {
    let newest = from_crate(&Built::global_allocator("jemalloc")?)?;
    for (program, settings, witness) in [
        (debians(), "", "allocated"),
        (with_57_bits()?, "", "allocated"),
        (with_57_bits()?, "cache_oblivious:false", "allocated"),
        (with_57_bits()?, "disable_large_size_classes:false", "allocated"),
        (newest, "", "usable"),
    ] {
        let (mut target, own, verdict) = filled(program.command()?.env("_RJEM_MALLOC_CONF", settings))?;
        let (full, truth) = (arenas(&target)?, own[witness].as_u64().context("no figure")?);
        let seen = full["jemalloc"]["allocated_bytes"].as_u64().unwrap_or(0);
        assert!(seen.abs_diff(truth) < truth / 100, "{settings}: {own}\n{full:#}");
        assert!(verdict["kind"] == "in_use" && full["verdict"]["part"] == "in_use", "{verdict:#}\n{full:#}");
        assert!(verdict["summary"].to_string().contains("heap memory in use"), "{verdict:#}");
        obey(&mut target, "free")?;
        assert_eq!(arenas(&target)?["verdict"]["part"], "held_free");
    }
    Ok(())
}

#[test]
fn a_heap_that_cannot_be_read_is_said_to_be_jemallocs() -> Result<()> {
    let (target, _, verdict) =
        filled(with_57_bits()?.command()?.env("_RJEM_MALLOC_CONF", "hpa:true,hpa_slab_max_alloc:131072"))?;
    assert!(verdict["summary"].to_string().contains("the heap of jemalloc, in use or free"), "{verdict:#}");
    let reading = arenas(&target)?;
    assert!(
        reading["verdict"]["summary"].to_string().contains("a jemalloc that heaptrace cannot"),
        "{reading:#}"
    );
    Ok(())
}

/// Frees the large blocks with these settings.
fn freed(program: &Program, variable: &str, settings: &str) -> Result<Process> {
    let mut target = ready(program.command()?.env(variable, settings))?;
    obey(&mut target, "fill").and_then(|_| obey(&mut target, "free"))?;
    Ok(target)
}

/// The first `NAME=value` of the advice.
fn advised(reading: &Value) -> Option<(String, String)> {
    let step = reading["verdict"]["next_steps"][0].as_str()?;
    let (name, value) = step.trim_end_matches('.').split(' ').find_map(|word| word.split_once('='))?;
    Some((name.into(), value.into()))
}

#[test]
fn the_advice_gives_free_pages_back_whatever_the_builds_prefix() -> Result<()> {
    let is_small = |target: &Process| Ok((target.memory("RssAnon")? < 20 * MIB).then_some(()));
    for (program, variable) in [(debians(), "MALLOC_CONF"), (with_57_bits()?, "_RJEM_MALLOC_CONF")] {
        let mut idle = freed(&program, variable, "dirty_decay_ms:-1")?;
        let reading = arenas(&idle)?;
        assert!(reading["verdict"].to_string().contains("arena.4096.purge") && is_small(&idle)?.is_none());
        obey(&mut idle, "purge")?;
        is_small(&idle)?.context("the purge gave nothing back")?;

        let (name, setting) = advised(&reading).with_context(|| format!("{reading:#}"))?;
        let mut purging = freed(&program, &name, &format!("dirty_decay_ms:100,{setting}"))?;
        wait_until("the background thread's purge", || is_small(&purging))?;
        assert_eq!(obey(&mut purging, "stay")?["background_thread"], 1);

        let lazy = "dirty_decay_ms:1,muzzy_decay_ms:-1";
        let mut muzzy = freed(&program, variable, lazy)?;
        let (name, setting) = wait_until("advice on muzzy pages", || {
            obey(&mut muzzy, "decay")?;
            Ok(advised(&arenas(&muzzy)?).filter(|(_, setting)| setting.starts_with("muzzy")))
        })?;
        assert_eq!(arenas(&muzzy)?["verdict"]["part"], "held_free");
        let mut prompt = freed(&program, &name, &format!("{lazy},{setting}"))?;
        wait_until("the pages to go", || obey(&mut prompt, "decay").and_then(|_| is_small(&prompt)))?;
    }
    Ok(())
}
