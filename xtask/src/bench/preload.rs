//! What the preloaded library costs, beside heaptrack.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use heaptrace_tests::run;

use super::fast::{self, Pairs, window};
use super::traced::Mode;
use super::workload::{Target, Workload};
use super::{Bench, Samples, peers, row, verdict};
use crate::setup::{self, Job};
use crate::shell::{Run, say};

#[derive(Clone, Copy)]
enum Tool {
    None,
    Preload,
    Heaptrack,
}

/// Both tools start the program. Gives the nanoseconds that each adds to an operation, ours first.
fn exact(bench: &Bench, workload: Workload) -> Result<[f64; 2]> {
    // Their queues fill first, and heaptrack reads symbols.
    let work = |target: &mut Target| {
        target.warm_up(Duration::from_secs(1))?;
        target.work(Duration::from_millis(bench.size(1000, 100)))
    };
    let times = bench.compare(&[Tool::None, Tool::Preload, Tool::Heaptrack], |tool| match tool {
        Tool::None => work(&mut workload.start()?),
        Tool::Heaptrack => peers::heaptrack(workload, work),
        Tool::Preload => {
            let report = tempfile::Builder::new().suffix(".json").tempfile()?;
            let words = ["--preload", "--track-free", "-o"].map(PathBuf::from);
            let launcher =
                [&[bench.binary.clone()][..], &words, &[report.path().into(), "--".into()]].concat();
            let mut target = workload.start_under(|_| launcher)?;
            let (time, operations) = (work(&mut target)?, target.operations);
            target.end()?;
            Mode::Exact.check(&serde_json::from_slice(&std::fs::read(report)?)?, workload, operations)?;
            Ok(time)
        }
    })?;
    let [plain, ours, theirs] = [0, 1, 2].map(|index| Samples::median(&times[index]));
    for (tool, time) in [("--preload, exact", ours), ("heaptrack", theirs)] {
        row(tool, format!("x{:.2}; {:.0} ns added to {plain:.0}", time / plain, time - plain));
    }
    Ok([ours - plain, theirs - plain])
}

/// Nearly every stack of such a script is new, which is the worst case. Both tools' reports are timed too.
fn start_up(bench: &Bench) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let python = "/usr/bin/python3 -c 'import numpy'";
    let scripts = [
        ("untraced", python.to_owned()),
        ("--preload, exact", format!(r#""$0" --preload --track-free -- {python}"#)),
        ("heaptrack", format!("heaptrack --output recording {python} && heaptrack_print recording.*")),
    ];
    let times = bench.compare(&scripts, |(_, script)| {
        let mut shell = Command::new("sh");
        shell.current_dir(&scratch).env("PYTHONMALLOC", "malloc").args(["-c", script]).arg(&bench.binary);
        Ok(run(&mut shell)?.success()?.elapsed.as_secs_f64())
    })?;
    scripts.iter().zip(times).for_each(|((tool, _), seconds)| row(tool, format!("{seconds:.2} s")));
    Ok(())
}

fn waiting(bench: &Bench, workload: Workload) -> Result<Target> {
    let library = bench.heaptrace().arg("library").read()?;
    workload
        .start_under(|scratch| vec![format!("LD_PRELOAD={library}:{}/libc.so.6", scratch.display()).into()])
}

/// The other windows are those of a second process, which has no library.
fn while_waiting(bench: &Bench, workload: Workload) -> Result<Pairs> {
    let mut targets = [workload.start()?, waiting(bench, workload)?];
    let pairs = Pairs::measure(bench, |has_library| window(bench, &mut targets[usize::from(has_library)]))?;
    targets.into_iter().try_for_each(|target| target.end().map(drop)).map(|()| pairs)
}

pub fn run_exact(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let threads = std::thread::available_parallelism()?.get();
    for (workload, heading, least) in [
        (Workload::PLAIN_LOOP, "the loop on one thread, for a pair", 4.0),
        (Workload::Loop { frame_pointers: false, threads }, "the loop on every core", 4.0),
        (Workload::Python, "python3 with PYTHONMALLOC=malloc, for a batch of records", 2.0),
        (Workload::Redis, "redis-server, for a SET pipelined 16 deep", 2.0),
    ] {
        say(format!(" {heading}"));
        let [ours, theirs] = exact(bench, workload)?;
        let lead = theirs / ours;
        verdict(
            "heaptrack's added time over ours",
            format!("{lead:.2}"),
            &format!("over {least}"),
            lead > least,
        );
    }
    say(" python3 that only imports numpy, from its start to the end of the report");
    start_up(bench)
}

pub fn run_light(bench: &Bench) -> Result<()> {
    setup::install(&[Job::Test, Job::Bench])?;
    let idle = while_waiting(bench, Workload::PLAIN_LOOP)?;
    verdict(
        "the library, waiting, on the loop",
        idle.describe(),
        "under 25%",
        idle.percent().median() < 25.0,
    );
    for (workload, name) in
        [(Workload::PLAIN_LOOP, "the loop"), (Workload::Redis, "redis-server"), (Workload::Python, "python3")]
    {
        say(format!(" {name}"));
        row(
            "the library, sampling, over waiting",
            fast::in_turns(bench, Mode::Library, waiting(bench, workload)?)?.describe(),
        );
        row("--fast", fast::under_gate(bench, workload.start()?)?.describe());
    }
    Ok(())
}
