//! Reads the holders of processes for `objects`, `why` and a trace, and of an earlier report for `--base`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use foldhash::HashMap;
use heaptrace_heap::Progress;
use heaptrace_heap::holders::{OutOfTime, Reading, Survey, skipped};
use heaptrace_os::own::available::room;
use heaptrace_os::process::{Status, contents};
use heaptrace_profile::Site;
use heaptrace_profile::goroutines::Goroutines;
use heaptrace_profile::holders::{Amount, Coverage, Holder, Holdings};
use serde::Deserialize;

use crate::reports::input;

/// Of a family, the largest so many are read.
pub const MOST_PROCESSES: usize = 64;
/// For a reading that an answer rests on.
pub const LONGEST: Duration = Duration::from_secs(60);
const REMEDY: &str =
    "save one with `heaptrace why PID -o FILE.json` or `heaptrace objects -p PID -o FILE.json`";

/// The holders that come beside another answer. They are left out where they would cost too much.
#[derive(Default)]
pub struct SideReading {
    survey: Survey,
    /// One reading took longer than it may.
    pub ran_out_of_time: bool,
}

impl SideReading {
    /// Also gives each site the holder that keeps most of its blocks.
    pub fn take_each(
        &mut self,
        pids: &[u32],
        limit: Duration,
        sites: &mut [&mut Site],
        progress: &Progress,
    ) -> Vec<(u32, Holdings)> {
        let size = |pid: &u32| Status::read(*pid).map_or(0, |it| it.sizes.anonymous);
        let mut sizes = Vec::from_iter(pids.iter().map(size));
        sizes.sort_unstable_by_key(|size| std::cmp::Reverse(*size));
        let least = sizes.get(MOST_PROCESSES).map_or(0, |size| size + 1);
        let obstacle = |pid: &u32| match size(pid) {
            size if size < least => Some(anyhow!("only the largest {MOST_PROCESSES} processes are read")),
            size if room() < (16 << 20) + (size / 2).min(48 << 20) + size / 32 => {
                Some(anyhow!("too little memory is left under heaptrace's limit"))
            }
            _ => None,
        };
        let (mut all, mut chosen) = (Vec::new(), Vec::new());
        for pid in pids {
            match obstacle(pid) {
                Some(error) => all.extend(skipped(*pid, &error).map(|it| (*pid, it))),
                None => chosen.push(*pid),
            }
        }
        let blocks = |pid| {
            sites
                .iter()
                .filter(|site| site.pid == pid)
                .flat_map(|site| &site.samples)
                .map(|it| it.start)
                .collect()
        };
        let mut read = Vec::new();
        for (pid, reading) in
            self.survey.of_processes(&chosen, blocks, Some(Instant::now() + limit), progress)
        {
            match reading {
                Ok(reading) => {
                    credit_sites(sites, pid, &reading);
                    read.push((pid, reading.census.holdings));
                }
                Err(error) => {
                    self.ran_out_of_time |= error.is::<OutOfTime>();
                    read.extend(skipped(pid, &error).map(|it| (pid, it)));
                }
            }
        }
        [read, all].concat()
    }
}

fn credit_sites(sites: &mut [&mut Site], pid: u32, reading: &Reading) {
    let found: HashMap<u64, _> =
        reading.blocks.iter().map(|&(start, size, holder)| (start, (size, holder))).collect();
    for site in sites.iter_mut().filter(|site| site.pid == pid) {
        // The others are garbage.
        if site.heap.is_some() {
            site.samples.retain(|block| {
                found.get(&block.start).is_some_and(|(size, _)| *size == block.end - block.start)
            });
        }
        let (mut votes, mut all) = (HashMap::<usize, u64>::default(), 0);
        for block in &site.samples {
            let asked = block.end - block.start;
            // A block of another size has taken the place of one that was freed since the trace.
            let same = found.get(&block.start).filter(|(size, _)| size.abs_diff(asked) <= 64 + asked / 2);
            same.and_then(|(_, holder)| *holder)
                .into_iter()
                .for_each(|it| *votes.entry(it).or_default() += asked);
            all += asked;
        }
        let most = votes
            .into_iter()
            .find(|(_, bytes)| *bytes > all / 2)
            .map(|(at, _)| &reading.census.holdings.holders[at]);
        site.held_by = most.filter(|it| !it.is_unnamed).map(|it| it.path.clone());
    }
}

/// All of another program would pass for growth. A version in the name may differ. Each process has its name and its command.
pub fn check_base(base: &Holdings, processes: &[(String, String)]) -> Result<()> {
    // From version 24 on, Node.js names its first thread.
    let letters = |name: &str| match name.ends_with("MainThread") {
        true => "node".into(),
        false => String::from_iter(name.chars().filter(|it| it.is_alphabetic())),
    };
    let (Coverage { name: saved, command, .. }, Some((name, first))) = (&base.reading, processes.first())
    else {
        return Ok(());
    };
    if processes.iter().all(|(name, _)| letters(name) != letters(saved)) {
        bail!("the base is of `{saved}`, not of `{name}`; {REMEDY}");
    }
    let is_other = |other: &str| script(command).zip(script(other)).is_some_and(|(a, b)| a != b);
    if processes.iter().all(|(_, command)| is_other(command)) {
        bail!("the base is of `{command}`, not of `{first}`; {REMEDY}");
    }
    Ok(())
}

/// The words of a script's file name, less those that may be a version or a hash. `None` if no script is known.
fn script(command: &str) -> Option<Vec<&str>> {
    let (_, file) = command.rsplit_once(' ').filter(|_| !contents::are_shown())?;
    let words = file.rsplit('/').next()?.split(|it: char| !it.is_alphanumeric());
    Some(words.filter(|it| it.chars().all(char::is_alphabetic) && *it != "SNAPSHOT").collect())
}

/// From the JSON of `objects` or of `why`.
pub fn read_base(path: &Path) -> Result<Holdings> {
    #[derive(Deserialize)]
    struct Saved {
        holders: Option<Vec<Holder>>,
        reading: Option<Coverage>,
        #[serde(default)]
        garbage: Amount,
        #[serde(default)]
        unreached: Amount,
        #[serde(default)]
        softly_held: Amount,
        #[serde(default)]
        goroutines: Vec<Goroutines>,
        verdict: Option<Box<Saved>>,
    }
    let read = || {
        let mut saved: Saved =
            serde_json::from_reader(input::open_text(path)?).map_err(|error| match error.is_eof() {
                true => anyhow!("it is empty or truncated; {REMEDY}"),
                false => {
                    anyhow!("it is not the JSON of `why` or `objects` ({:.100}); {REMEDY}", error.to_string())
                }
            })?;
        let Saved { holders, reading, garbage, unreached, softly_held, goroutines, .. } =
            saved.verdict.take().map_or(saved, |verdict| *verdict);
        match holders.zip(reading.filter(|it| it.processes > 0)) {
            Some((holders, reading)) => Ok(Holdings {
                holders,
                garbage,
                unreached,
                softly_held,
                reading,
                goroutines,
                collector: None,
            }),
            None => bail!("it has no holders; {REMEDY}"),
        }
    };
    read().with_context(|| format!("cannot use `{}` as the base", path.display()))
}
