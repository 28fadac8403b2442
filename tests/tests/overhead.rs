//! What a trace costs is shown, can be limited, and comes from probes that sit where heaptrace says.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, bail};
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, program, ready, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, both_ways, heaptrace};
use object::{Object, ObjectSymbol};
use serde_json::Value;

both_ways!(passing_the_limit_ends_the_trace, internal_stats_tell_where_each_probe_sits);

fn passing_the_limit_ends_the_trace(attach: Attach) -> Result<()> {
    let mut target = start("exact_threads.c", &["flat-out", "2000000000"])?;
    let trace = attach.trace(&target, &["--track-free", "--max-overhead", "2"])?;
    target.send("")?;
    let profile = Profile::of(trace.finish()?)?;
    assert!(target.is_running()? && patched_libc_offsets(target.pid())?.is_empty());
    assert!(profile.notes("--max-overhead") && profile.totals.count > 0, "{profile}");
    assert!(profile.json["overhead"]["cpu_ms"].as_f64() > Some(0.0), "{profile}");
    let advice = profile.json["overhead"]["advice"].as_str().context(format!("{profile}"))?;
    assert!(advice.contains("--growth") || advice.contains("--sample-bytes"), "{advice}");
    Ok(())
}

#[test]
fn a_quiet_target_stays_under_the_limit() -> Result<()> {
    let mut target = start("exact_lifetimes.c", &["in-first"])?;
    let trace = Attach::Best.trace(&target, &["--max-overhead", "20", "--duration", "2.5"])?;
    let counts = Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.finish()?)?;
    counts.with_live(None).check(&profile)?;
    assert!(profile.json["overhead"]["cpu_ms"].as_f64() > Some(0.0), "{profile}");
    assert!(!profile.notes("--max-overhead") && profile.json["overhead"]["advice"].is_null(), "{profile}");
    assert!(profile.json["capture"]["duration_ms"].as_u64() >= Some(2500), "{profile}");
    Ok(())
}

/// A line reads `free+3 in /lib/libc.so.6: emulated; REASON`. The target's own code is the witness.
fn internal_stats_tell_where_each_probe_sits(attach: Attach) -> Result<()> {
    let target = start("exact_lifetimes.c", &["in-first"])?;
    let trace = attach.trace(&target, &["--track-free", "--internal-stats"])?;
    let width = if cfg!(target_arch = "aarch64") { 4 } else { 1 };
    let patched: BTreeSet<u64> =
        patched_libc_offsets(target.pid())?.iter().map(|at| at - at % width).collect();
    let profile = Profile::of(trace.stop()?)?;

    let lines = profile.json["internal"]["probes"].as_array().context("no probes are listed")?;
    let (mut listed, mut emulated) = (BTreeSet::new(), BTreeSet::new());
    for line in lines.iter().filter_map(Value::as_str).filter(|line| line.contains("libc.so")) {
        let [place, "in", path, how, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("cannot read {line:?}");
        };
        // An exit can be in code that comes before the function.
        let (name, distance) = place.split_at(place.find(['+', '-']).context(line.to_owned())?);
        let libc = std::fs::read(path.trim_end_matches(':'))?;
        let libc = object::File::parse(&*libc)?;
        let symbol =
            libc.dynamic_symbols().find(|symbol| symbol.name() == Ok(name)).context(line.to_owned())?;
        // In libc, the address of code is also its offset in the file.
        assert!(listed.insert(symbol.address().wrapping_add_signed(distance.parse()?)), "twice: {line}");
        let is_entry = line.contains("the first emulated instruction") || line.contains("the entry is");
        emulated.extend((how == "emulated;" && is_entry).then_some(name));
    }
    assert_eq!(listed, patched, "{profile}");
    if cfg!(target_arch = "x86_64") {
        assert!(emulated.contains("malloc") && emulated.contains("free"), "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_a_costly_attach_ends_by_default_and_names_the_ways_on() -> Result<()> {
    // It gets one whole CPU, however busy the machine is.
    let mut command = Command::new("taskset");
    command.args(["1", "nice", "-n", "-20"]).arg(program("exact_threads.c").build()?);
    let mut target = ready(command.args(["flat-out", "2000000000"]))?;
    let pid = target.pid().to_string();
    let mut trace = Process::spawn(heaptrace()?.args([
        "--track-free",
        "--sample-bytes=1M",
        "--format=json",
        "-p",
        &pid,
    ]))?;
    trace.stderr.wait_for("Tracing")?;
    target.send("")?;
    let note = trace.stderr.wait_for_text("ended early")?;
    assert!(note.contains("--fast") && note.contains("--max-overhead 0"), "{note}");
    let profile = Profile::of(trace.finish()?)?;
    assert!(target.is_running()? && patched_libc_offsets(target.pid())?.is_empty());
    assert!(profile.json["capture"]["duration_ms"].as_u64() >= Some(10_000), "{profile}");
    Ok(())
}
