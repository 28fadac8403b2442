//! What Python's frames and its small objects cost, beside memray.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::fast::{Pairs, under_gate, window};
use super::traced::Mode;
use super::workload::{Target, Workload};
use super::{Bench, row, verdict};
use crate::cache;
use crate::shell::Run;

const FRAMES: usize = 30;

/// The workload with Python's own allocator, which the benchmarks of `malloc` switch off.
fn start(workload: Workload, memray: Option<(&Path, &[&str])>) -> Result<Target> {
    workload.start_with_python(|scratch| {
        let mut words: Vec<PathBuf> = vec!["PYTHONMALLOC=pymalloc".into()];
        match memray {
            Some((python, options)) => {
                words.extend([python, "-m".as_ref()].map(PathBuf::from));
                words.extend(
                    ["memray", "run", "--quiet", "--aggregate"].iter().chain(options).map(PathBuf::from),
                );
                words.extend(["-o".into(), scratch.join("recording")]);
            }
            None => words.push("/usr/bin/python3".into()),
        }
        words
    })
}

fn install_memray() -> Result<PathBuf> {
    let directory = cache::once("memray", "1", |directory| {
        Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(directory).run()?;
        Command::new(directory.join("bin/pip")).args(["install", "--quiet", "memray"]).run()
    })?;
    Ok(directory.join("bin/python3"))
}

pub fn run(bench: &Bench) -> Result<()> {
    let memray = install_memray()?;
    let mut deep = start(Workload::DeepPython, None)?;
    let frames = Pairs::measure(
        &Bench { binary: bench.binary.clone(), rounds: bench.rounds.div_ceil(2), ..*bench },
        |with_frames| {
            let mut heaptrace = bench.heaptrace();
            heaptrace.envs((!with_frames).then_some(("HEAPTRACE_NO_PYTHON", "1")));
            let trace = Mode::Exact.attach_with(heaptrace, &deep)?;
            // The probes take a moment to trust a code object.
            deep.warm_up(std::time::Duration::from_millis(500))?;
            let (time, profile) = (window(bench, &mut deep)?, trace.stop()?.success()?.json()?);
            let busiest = profile["sites"]
                .as_array()
                .into_iter()
                .flatten()
                .max_by_key(|site| site["alloc_count"].as_u64());
            let seen = busiest.map_or(0, |site| site["frames"].to_string().matches("[python]").count());
            ensure!(
                profile["lost"]["events"] == 0 && seen == FRAMES * usize::from(with_frames),
                "a stack has {seen} Python frames"
            );
            Ok(time)
        },
    )?;
    let label = format!("{FRAMES} Python frames, added to an exact pair");
    verdict(&label, frames.describe(), "under 50%", frames.percent().median() < 50.0);

    let pools = under_gate(bench, start(Workload::Python, None)?)?;
    verdict("--fast with small objects", pools.describe(), "under 15%", pools.percent().median() < 15.0);
    for (label, workload, options) in [
        ("memray, on the same", Workload::Python, &[][..]),
        ("memray with small objects", Workload::Python, &["--trace-python-allocators"]),
        ("memray, on the pair under 30 frames", Workload::DeepPython, &[]),
    ] {
        let times = bench.compare(&[None, Some((memray.as_path(), options))], |memray| {
            let mut target = start(workload, *memray)?;
            let time = window(bench, &mut target)?;
            target.end().map(|_| time)
        })?;
        let (plain, traced) = (times[0].median(), times[1].median());
        row(label, format!("x{:.2}; {:.0} ns added to {plain:.0}", traced / plain, traced - plain));
    }
    Ok(())
}
