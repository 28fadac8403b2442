//! Native leaks under a JVM and Node.js, with the frames that their JIT maps name.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, program, ready};
use heaptrace_tests::profile::{Profile, Site, Totals};
use heaptrace_tests::{Process, program_source, run};

/// Traces from `ready` to `done`. `before_report` may have the target write its map.
fn watch(mut target: Process, before_report: impl FnOnce(u32) -> Result<()>) -> Result<Profile> {
    let trace = Attach::Best.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    before_report(target.pid())?;
    let finished = trace.stop();
    let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", target.pid()));
    target.finish()?.success()?;
    Profile::of(finished?)
}

/// Of the blocks of this size, so many were made and so many are live, all under these callers in this order.
#[track_caller]
fn assert_leak(profile: &Profile, size: u64, (count, live): (u64, u64), callers: &[&str]) {
    let sites: Vec<&Site> =
        profile.sites.iter().filter(|site| [site.min_size, site.max_size] == [size; 2]).collect();
    let expected =
        Totals { count, bytes: count * size, live_count: Some(live), live_bytes: Some(live * size) };
    assert_eq!(sites.iter().map(|site| site.totals).sum::<Totals>(), expected, "{profile}");
    for site in sites {
        let mut frames = site.functions.iter();
        assert!(callers.iter().all(|caller| frames.any(|name| name.contains(caller))), "{callers:?}: {site}");
    }
}

fn java(flags: &[&str], before_report: impl FnOnce(u32) -> Result<()>) -> Result<Profile> {
    let classes = tempfile::tempdir()?;
    run(Command::new("javac").arg("-d").arg(classes.path()).arg(program_source("Leaks.java")))?.success()?;
    let library = program("jni_leak.c").flags(["-shared", "-fPIC"]).build()?;
    let mut command = Command::new("java");
    watch(ready(command.args(flags).arg("-cp").arg(classes.path()).arg("Leaks").arg(library))?, before_report)
}

#[test]
fn host_only_a_jvm_with_no_flags_has_its_native_frames() -> Result<()> {
    let profile = java(&[], |_| Ok(()))?;
    assert_leak(&profile, 70_001, (400, 300), &["make_frame", "Java_Leaks_decode"]);
    assert_leak(&profile, 70_008, (400, 300), &["os::malloc", "Unsafe_AllocateMemory0"]);
    Ok(())
}

#[test]
fn host_only_java_frames_are_named_from_the_jvms_map() -> Result<()> {
    // Compiled at once and never inlined, so that each method has a frame and a line in the map.
    let flags = ["-XX:+PreserveFramePointer", "-Xbatch", "-XX:-Inline", "-XX:TieredStopAtLevel=1"];
    let profile = java(&flags, |pid| {
        run(Command::new("jcmd").arg(pid.to_string()).arg("Compiler.perfmap"))?.success().map(drop)
    })?;
    let outer = ["Leaks.serve", "Interpreter", "JavaCalls::call_helper", "JavaMain"];
    let jni = ["make_frame", "Java_Leaks_decode", "Leaks.decode", "Leaks.throughJni"];
    assert_leak(&profile, 70_001, (400, 300), &[&jni[..], &outer].concat());
    let direct = ["Unsafe_AllocateMemory0", "Unsafe.allocateMemory", "Leaks.throughUnsafe"];
    assert_leak(&profile, 70_008, (400, 300), &[&direct[..], &outer].concat());
    Ok(())
}

#[test]
fn host_only_javascript_frames_are_named_from_nodes_map() -> Result<()> {
    let script = "
const fs = require('fs'), kept = [];
function cacheReply() { kept.push(Buffer.alloc(70001)); }
function handleRequests() { for (let i = 0; i < 200; i++) cacheReply(); }
fs.writeSync(1, 'ready\\n');
fs.readSync(0, Buffer.alloc(1));
handleRequests();
fs.writeSync(1, 'done\\n');
fs.readSync(0, Buffer.alloc(1));";
    let directory = tempfile::tempdir()?;
    let mut command = Command::new("node");
    command
        .args(["--perf-basic-prof", "--interpreted-frames-native-stack", "-e", script])
        .current_dir(&directory);
    let profile = watch(ready(&mut command)?, |_| Ok(()))?;
    assert_leak(
        &profile,
        70_001,
        (200, 200),
        &["ArrayBuffer", "cacheReply", "handleRequests", "node::Start"],
    );
    Ok(())
}
