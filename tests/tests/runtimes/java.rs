use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::counted::program;
use heaptrace_tests::profile::Site;
use heaptrace_tests::{Compiler, Program, runtime};
use serde_json::Value;

use crate::{GATE, answer, check, fills, unless_late, watch};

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
    unless_late(|| check(&watch(&mut java(flags, scenario, rounds)?, args)?, is_leak, is_shown))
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
    fills(|| java(&[], "arrays", 100_000), "the Java heap", "GC.class_histogram")
}
