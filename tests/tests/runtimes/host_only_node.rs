use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::counted::ready;
use heaptrace_tests::{Process, heaptrace, program_source, run, runtime, wait_until};
use serde_json::Value;

use super::{GATE, answer, check, fills, watch, watch_in_step, watch_with_no_probes};

fn node(flags: &[&str], scenario: &str, rounds: u32) -> Command {
    let mut command = runtime("node");
    command
        .arg("--expose-gc")
        .args(flags)
        .arg(program_source("leaks.js"))
        .args([scenario, &rounds.to_string()]);
    command
}

fn is_shown(frame: &Value) -> bool {
    frame["module"] == "[javascript]"
}

/// Any other release is held to what heaptrace promises for an unknown one.
fn if_known(test: impl FnOnce() -> Result<()>) -> Result<()> {
    let version = run(runtime("node").arg("--version"))?.success()?.stdout;
    if ["v20.", "v22.", "v24.", "v26."].iter().any(|known| version.starts_with(known)) {
        test()
    } else {
        by_its_map()
    }
}

fn by_its_map() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = node(&["--perf-basic-prof", "--interpreted-frames-native-stack"], "replies", 200);
    let (_, profile) = watch(command.current_dir(&directory), &["--min-size", "70001"])?;
    let site = &profile.sites[0];
    std::fs::remove_file(format!("/tmp/perf-{}.map", site.pid))?;
    ensure!(
        site.functions.iter().any(|name| name.contains("cacheReply")) && !site.frames().iter().any(is_shown),
        "{site}"
    );
    ensure!(profile.json["notes"].to_string().contains("start it with --perf-basic-prof"), "{profile}");
    Ok(())
}

fn named(flags: &[&str], scenario: &str, rounds: u32, args: &[&str]) -> Result<()> {
    check(&watch_in_step(&mut node(flags, scenario, rounds), args)?, |site| site.max_size > 5000, is_shown)
}

#[test]
fn a_program_with_no_flags() -> Result<()> {
    if_known(|| named(&[], "leaks", 40_000, &[]))
}

#[test]
fn so_it_is_through_a_gate() -> Result<()> {
    if_known(|| named(&[], "leaks", 40_000, &GATE))
}

#[test]
fn and_with_no_probes() -> Result<()> {
    if_known(|| {
        check(&watch_with_no_probes(&mut node(&[], "leaks", 10_000))?, |site| site.max_size > 5000, is_shown)
    })
}

#[test]
fn each_tier_by_itself() -> Result<()> {
    let tiers =
        [&["--jitless"][..], &["--always-sparkplug", "--no-opt"], &["--max-optimized-bytecode-size=0"]];
    if_known(|| tiers.into_iter().try_for_each(|flags| named(flags, "leaks", 4000, &[])))
}

#[test]
fn code_at_the_address_of_collected_code_has_its_own_name() -> Result<()> {
    if_known(|| named(&["--always-sparkplug"], "plugins", 10, &[]).and(named(&[], "plugins", 15, &[])))
}

#[test]
fn code_that_is_thrown_away_keeps_its_lines() -> Result<()> {
    if_known(|| named(&["--allow-natives-syntax"], "deoptimized", 1000, &[]))
}

#[test]
fn the_answer_has_the_line_and_its_call() -> Result<()> {
    if_known(|| {
        for args in [&[][..], &["--fast"]] {
            let (answer, line) = answer(&mut node(&[], "replies", 4000), args, 70_001)?;
            ensure!(answer.contains(&format!("{line}, calling alloc in node:buffer")), "{line}: {answer}");
        }
        Ok(())
    })
}

#[test]
fn growth_of_v8s_heap_is_named() -> Result<()> {
    if_known(|| fills(|| Ok(node(&[], "objects", 100_000)), &super::TRACES, "V8's heap", "heaptrace why -p"))
}

/// A copy of the host's own, less the symbol by which its collector is found.
fn unknown_build(directory: &std::path::Path) -> Result<std::path::PathBuf> {
    let (copy, script) = (
        directory.join("node"),
        r#"sed s/4Heap11MarkCompactEv/4Heap11MarkCompactEx/g /usr/bin/node >"$0"; chmod +x "$0""#,
    );
    run(Command::new("sh").args(["-ec", script]).arg(&copy).env("LC_ALL", "C"))?.success().map(|_| copy)
}

#[test]
fn a_build_that_cannot_be_read_is_told_of_a_snapshot_that_works_and_of_its_port() -> Result<()> {
    let script = "const kept = []; console.log('ready'); process.stdin.on('data', () => { \
                  for (let n = 0; n < 1000; n++) kept.push(new Array(12500).fill(n)); console.log('done') })";
    if_known(|| {
        // The port is fixed, so the program gets a network of its own.
        let (node, mut isolated, copy) = (runtime("node"), Command::new("unshare"), tempfile::tempdir()?);
        isolated.args(["--net", "sh", "-ec", r#"ip link set lo up; exec "$@""#, "sh"]);
        let mut target = ready(isolated.arg(unknown_build(copy.path())?).args(["-e", script]))?;
        target.send("")?;
        target.stdout.line()?;
        let pid = target.pid().to_string();
        let step = run(heaptrace()?.args(["why", "--duration=0.2", &pid]))?.success()?.stdout;
        ensure!(
            step.lines()
                .nth(1)
                .is_some_and(|it| it.contains("holders are not known") && it.contains("stripped")),
            "{step}"
        );
        let parts = [&format!("takeHeapSnapshot() in node inspect -p {pid}"), "port (9229)", "pauses it"];
        ensure!(parts.iter().all(|part| step.contains(part)), "{step}");

        let directory = tempfile::tempdir()?;
        let mut inspect = Command::new("nsenter");
        inspect.args(["--net", "-t", &pid]).arg(node.get_program()).args(["inspect", "-p", &pid]);
        let mut debugger = Process::spawn(inspect.current_dir(&directory))?;
        wait_until("the prompt", || Ok(debugger.stdout.text().contains("debug> ").then_some(())))?;
        debugger.send("takeHeapSnapshot()")?;
        debugger.stdout.wait_for_text("Wrote snapshot")?;
        let listening = std::fs::read_to_string(format!("/proc/{pid}/net/tcp"))?;
        ensure!(listening.contains(&format!("0100007F:{:04X}", 9229)), "{listening}");
        Ok(())
    })
}
