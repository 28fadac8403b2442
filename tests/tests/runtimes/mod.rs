//! The frames of Java, JavaScript and Go, with each runtime's own stack trace as the witness.

mod host_only_go;
mod host_only_node;
mod java;

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{Attach, ready};
use heaptrace_tests::profile::{Profile, Site};
use heaptrace_tests::user::User;
use heaptrace_tests::{Daemon, Finished, Process, Trace, heaptrace, run};
use serde_json::{Value, json};

const GATE: [&str; 3] = ["--fast", "--sample-bytes", "0"];

const TRACES: [&[&str]; 2] = [&["--track-free"], &["--track-free", "--growth"]];

/// By the size of their blocks.
type Counts = BTreeMap<u64, Value>;

fn work(command: &mut Command, start: impl FnOnce(&Process) -> Result<Trace>) -> Result<(Counts, Finished)> {
    let mut target = ready(command)?;
    let trace = start(&target)?;
    target.send("")?;
    let counts = serde_json::from_str(&target.stdout.line()?)?;
    let finished = trace.stop()?;
    target.finish()?.success()?;
    Ok((counts, finished))
}

fn watch(command: &mut Command, args: &[&str]) -> Result<(Counts, Profile)> {
    let (counts, finished) =
        work(command, |target| Attach::Best.trace(target, &[&["--track-free"], args].concat()))?;
    Ok((counts, Profile::of(finished)?))
}

/// The second line of the text report, and the frame that allocated blocks of this size as that would name it.
fn answer(command: &mut Command, args: &[&str], size: u64) -> Result<(String, String)> {
    let (counts, finished) = work(command, |target| {
        Trace::start(heaptrace()?.args(["--track-free", "-p", &target.pid().to_string()]).args(args))
    })?;
    let [function, file, line] = [0, 1, 2].map(|part| &counts[&size]["frames"][0][part]);
    let file = file.as_str().and_then(|path| path.rsplit('/').next()).context("no file")?;
    let report = finished.success()?.stdout;
    let answer = report.lines().nth(1).context("no answer")?;
    Ok((answer.into(), format!("{} at {file}:{line}", function.as_str().context("no function")?)))
}

/// The command keeps 100 MB in its runtime's `heap`, and each way of looking at it must say so.
fn fills(
    mut command: impl FnMut() -> Result<Command>,
    traces: &[&[&str]],
    heap: &str,
    tool: &str,
) -> Result<()> {
    for args in traces {
        let start = |target: &Process| Trace::attach(target.pid(), args);
        let report = work(&mut command()?, start)?.1.success()?.stdout;
        let answer = report.lines().nth(1).unwrap_or_default();
        ensure!(answer.contains(&format!("mostly in {heap}")) && answer.contains(tool), "{report}");
        ensure!(!report.contains("heaptrace arenas") && !report.contains("Internal statistics"), "{report}");
    }
    let (_, profile) = watch(&mut command()?, &[])?;
    let figures = profile.json["runtime_heaps"].as_array().context("no heaps")?;
    let largest = figures.iter().filter_map(|heap| heap["end_bytes"].as_u64()).max();
    let outside = profile.json["resident"][0]["end"]["bytes"].as_u64();
    ensure!(Some(100_000_000) < largest && largest < outside, "{profile}");

    let mut target = ready(&mut command()?)?;
    target.send("")?;
    target.stdout.line()?;
    let report = run(heaptrace()?.args(["arenas", "-p", &target.pid().to_string()]))?.success()?.stdout;
    ensure!(
        report.contains(&format!("is in {heap}")) && report.contains(tool) && !report.contains("--growth"),
        "{report}"
    );
    Ok(())
}

/// The first thing that `arenas` advises once the command has done its work.
fn first_step(command: &mut Command) -> Result<(Process, String)> {
    let mut target = ready(command)?;
    target.send("")?;
    target.stdout.line()?;
    let reading = run(heaptrace()?.args(["arenas", "--format=json", "-p", &target.pid().to_string()]))?;
    let step = reading.success()?.json()?["verdict"]["next_steps"][0].as_str().context("no step")?.into();
    Ok((target, step))
}

#[test]
fn host_only_pythons_arenas_are_named() -> Result<()> {
    let script = "print('ready'); input(); kept = [bytes(400) for _ in range(250_000)]; print({}); __import__('sys').stdin.read()";
    let python = || {
        let mut python = Command::new("/usr/bin/python3");
        python.args(["-uc", script]);
        Ok(python)
    };
    fills(python, &TRACES, "Python's arenas", "--fast")
}

/// A function that the witness gives no name may have any.
fn is_same(seen: &Value, own: &Value) -> bool {
    seen[1] == own[1] && seen[2] == own[2] && (own[0].is_null() || seen[0] == own[0])
}

/// Code that dies before heaptrace has read it gets no name. So with `CATCH_UP` a program waits for heaptrace before
/// each collection that it asks for, and often enough between them.
fn watch_in_step(command: &mut Command, args: &[&str]) -> Result<(Counts, Profile)> {
    watch_as(&User::new(0)?, command, args)
}

fn watch_with_no_probes(command: &mut Command) -> Result<(Counts, Profile)> {
    watch_as(&User::with_only_ptrace()?, command, &GATE)
}

fn watch_as(user: &User, command: &mut Command, args: &[&str]) -> Result<(Counts, Profile)> {
    let mut target = ready(command.env("CATCH_UP", "1"))?;
    let daemon = Daemon::on(user, target.pid(), &[&["--track-free"], args].concat())?;
    let counts = loop {
        target.send("")?;
        match target.stdout.line()?.as_str() {
            "waiting" => daemon.catch_up()?,
            counts => break serde_json::from_str(counts)?,
        }
    };
    let profile = daemon.profile()?;
    drop(daemon);
    target.finish()?.success().map(|_| (counts, profile))
}

/// Nearly all the blocks of each size have the program's own stack, and none has another. `is_its` picks the sites
/// that are the program's doing, and `is_shown` the frames that its traces have.
fn check(
    (counts, profile): &(Counts, Profile),
    is_its: fn(&Site) -> bool,
    is_shown: fn(&Value) -> bool,
) -> Result<()> {
    ensure!(!counts.is_empty() && profile.lost_events == 0, "{profile}");
    for (size, entry) in counts {
        let (own, count) =
            (entry["frames"].as_array().context("no frames")?, entry["count"].as_u64().context("no count")?);
        let (mut all, mut named, mut others) = (0, 0, String::new());
        for site in
            profile.sites.iter().filter(|site| [site.min_size, site.max_size] == [*size; 2] && is_its(site))
        {
            let frames = site.frames().iter().filter(|frame| is_shown(frame));
            let seen: Vec<_> =
                frames.map(|frame| json!([frame["function"], frame["file"], frame["line"]])).collect();
            let outer = &seen[seen.len().saturating_sub(own.len())..];
            all += site.totals.count;
            if site.complete
                && outer.len() == own.len()
                && outer.iter().zip(own).all(|(seen, own)| is_same(seen, own))
            {
                named += site.totals.count;
                continue;
            }
            let shown = format!("{size}:\n  own {}\ntraced {}\n{site}\n", entry["frames"], json!(seen));
            ensure!(
                !site.complete || seen.iter().any(|frame| frame[0].is_null()),
                "wrong frames for {shown}"
            );
            others += &shown;
        }
        ensure!(
            all == count && named * 100 >= count * 99,
            "of {count} blocks of {size}, {all} were seen and {named} named; {}\n{others}",
            json!([profile.json["notes"], profile.json["lost"]])
        );
    }
    Ok(())
}
