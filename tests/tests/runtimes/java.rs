use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::profile::Site;
use heaptrace_tests::{Compiler, Program, Trace, heaptrace, run, runtime};
use serde_json::Value;

use super::{GATE, answer, check, fills, first_step, watch_in_step, watch_with_no_probes};

const JCMD: &str = "/usr/lib/jvm/default-java/bin/jcmd";

fn java(flags: &[&str], scenario: &str, rounds: u32) -> Result<Command> {
    let library = program("jni_leak.c").flags(["-g", "-shared", "-fPIC"]).build()?;
    let mut command = runtime("/usr/lib/jvm/default-java/bin/java");
    command.args(flags).arg("-cp").arg(Program::new(Compiler::Javac, "Leaks.java").build()?).arg("Leaks");
    command.arg(library).args([scenario, &rounds.to_string()]);
    Ok(command)
}

fn is_leak(site: &Site) -> bool {
    let entries: &[&str] = if site.max_size == 112 {
        &["Java_java_util_zip_Inflater_init"]
    } else {
        &["Java_Leaks_decode", "Unsafe.allocateMemory0"]
    };
    // The JVM allocates for itself when it links a method.
    let natives = site.frames().iter().take_while(|frame| frame["module"] != "[java]").count();
    site.functions.iter().take(natives + 1).any(|name| entries.iter().any(|entry| name.ends_with(entry)))
}

/// Java's own traces leave out stubs and generated classes, which have no file, and one method of `Thread`.
fn is_shown(frame: &Value) -> bool {
    let is_hidden = frame["file"].is_null() || frame["function"] == "java.lang.Thread.runWith";
    frame["module"] == "[java]" && (frame["function"].is_null() || !is_hidden)
}

fn named(flags: &[&str], scenario: &str, rounds: u32, args: &[&str]) -> Result<()> {
    check(&watch_in_step(&mut java(flags, scenario, rounds)?, args)?, is_leak, is_shown)
}

/// An emulator can afford only a few rounds, so these are compiled early.
#[test]
fn interpreted_compiled_and_inlined_methods() -> Result<()> {
    let early =
        ["-Xbatch", "-XX:CompileOnly=Leaks::*", "-XX:CompileThresholdScaling=0.02", "-XX:+UseSerialGC"];
    named(&early, "leaks", 1000, &GATE)
}

#[test]
fn host_only_a_jvm_with_no_flags() -> Result<()> {
    named(&[], "leaks", 40_000, &[])
}

#[test]
fn host_only_so_it_is_through_a_gate() -> Result<()> {
    named(&[], "leaks", 10_000, &GATE)
}

#[test]
fn host_only_and_with_no_probes() -> Result<()> {
    check(&watch_with_no_probes(&mut java(&[], "leaks", 10_000)?)?, is_leak, is_shown)
}

#[test]
fn host_only_code_at_the_address_of_unloaded_code_has_its_own_name() -> Result<()> {
    named(&["-Xint"], "plugins", 8, &[])?;
    named(&["-Xbatch", "-XX:TieredStopAtLevel=1"], "plugins", 8, &[])
}

#[test]
fn host_only_the_answer_has_the_line_and_its_call() -> Result<()> {
    for args in [&[][..], &["--fast"]] {
        let (answer, line) = answer(&mut java(&[], "inflaters", 10_000)?, args, 112)?;
        ensure!(
            answer.contains(&format!("{line}, calling java.util.zip.Inflater.<init>")),
            "{line}: {answer}"
        );
    }
    let (answer, line) =
        answer(&mut java(&[], "leaks", 2000)?, &["--min-size", "1032", "--max-size", "1064"], 1032)?;
    ensure!(answer.contains(&format!("{line}, calling Leaks.decode (jni_leak.c:5)")), "{line}: {answer}");
    Ok(())
}

#[test]
fn host_only_growth_of_the_java_heap_is_named() -> Result<()> {
    fills(|| java(&[], "arrays", 100_000), &super::TRACES, "the Java heap", "heaptrace why -p")
}

#[test]
fn host_only_a_heap_that_zgc_maps_three_times_counts_once() -> Result<()> {
    let mut target = ready(&mut java(
        &["-XX:+UnlockExperimentalVMOptions", "-XX:+UseZGC", "-Xms16m", "-Xmx400m"],
        "arrays",
        100_000,
    )?)?;
    let pid = target.pid().to_string();
    // The kernel's proportional size has each page once.
    let proportional = || {
        let sums = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
        let line = sums.lines().find_map(|line| line.strip_prefix("Pss_Shmem:")).unwrap_or_default();
        anyhow::Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? << 10)
    };
    let trace = Trace::start(heaptrace()?.args(["why", "--format=json", "-p", &pid]))?;
    target.send("")?;
    target.stdout.line()?;
    // Each collection goes through another view.
    for _ in 0..2 {
        run(runtime(JCMD).args([&pid, "GC.run"]))?.success()?;
    }
    let why = trace.stop()?.success()?.json()?;
    let arenas = run(heaptrace()?.args(["arenas", "--format=json", "-p", &pid]))?.success()?.json()?;
    let (end, truth) = (&why["memory"]["end"], proportional()?);
    let heaps = why["runtime_heaps"].as_array().into_iter().flatten().filter(|it| it["heap"] != "java");
    let others: u64 = heaps.filter_map(|it| it["end_bytes"].as_u64()).sum();
    for heap in
        [end["runtime_heap"].as_u64().map(|all| all - others), arenas["runtime_heaps"]["java"].as_u64()]
    {
        ensure!(heap.is_some_and(|it| it.abs_diff(truth) < truth / 16), "{heap:?} is not {truth}: {end}");
    }
    ensure!(end["shared"].as_u64() < Some(1 << 20) && why["verdict"]["kind"] == "runtime_heap", "{end}");
    ensure!(arenas["resident"]["file_bytes"].as_u64() < Some(truth + (64 << 20)), "{arenas:#}");
    Ok(())
}

#[test]
fn host_only_the_advised_commands_work() -> Result<()> {
    let (target, step) = first_step(&mut java(&[], "arrays", 100_000)?)?;
    let words = step.split_once(": heaptrace ").context(step.clone())?.1.split(' ');
    let answer = run(heaptrace()?.args(words).arg("--duration=0.2"))?.success()?.stdout;
    ensure!(answer.contains("is held by Leaks."), "{answer}");
    for (command, word) in [("VM.classloader_stats", "ClassLoader"), ("Compiler.codecache", "used=")] {
        let said = run(runtime(JCMD).args([&target.pid().to_string(), command]))?.success()?.stdout;
        ensure!(said.contains(word), "{said}");
    }
    // A note on an unknown JVM offers this one from JDK 17.
    let jcmd = |command: &str| run(runtime(JCMD).arg(target.pid().to_string()).arg(command));
    if !jcmd("VM.version")?.stdout.contains("JDK 11") {
        let map = format!("/tmp/perf-{}.map", target.pid());
        jcmd("Compiler.perfmap")?.success()?;
        ensure!(std::fs::read_to_string(&map)?.contains("Interpreter"), "{map}");
        std::fs::remove_file(map)?;
    }
    Ok(())
}
