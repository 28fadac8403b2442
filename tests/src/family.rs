//! The counts of several processes that share one output (`programs/family.c`).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::counted::Counts;
use crate::profile::Profile;
use crate::{Process, kernel, patience};

/// By pid.
#[derive(Default)]
pub struct Family(pub BTreeMap<u32, Counts>);

impl Family {
    /// Starts the work, and reads until the output ends or says `end`.
    pub fn after_work(target: &mut Process) -> Result<Self> {
        target.send("")?;
        let mut family = Self::default();
        while let Some(line) =
            target.stdout.next_line(Instant::now() + patience())?.filter(|line| line != "end")
        {
            let pid = line.strip_prefix("pid ").with_context(|| format!("the target said: {line}"))?;
            family.0.entry(pid.parse()?).or_default().sites.extend(Counts::read(target)?.sites);
        }
        Ok(family)
    }

    /// Each process has exactly its own sites, with whole stacks, besides what libc needs for a thread. One that the
    /// report [puts in doubt](in_doubt) may have fewer calls.
    pub fn check(&self, profile: &Profile) -> Result<()> {
        ensure!(profile.lost_events == 0, "events were lost: {profile}");
        let in_doubt = in_doubt(profile)?;
        for (pid, counts) in &self.0 {
            let is_libcs =
                |names: &[String]| names.iter().take(8).any(|name| name.contains("_dl_allocate_tls"));
            let sites = || profile.sites.iter().filter(|site| site.pid == *pid && !is_libcs(&site.functions));
            if in_doubt.contains(pid) {
                let traced: u64 = sites().map(|site| site.totals.count).sum();
                ensure!(traced <= counts.totals().count, "pid {pid} has too many calls: {profile}");
            } else {
                counts.check_sites(sites()).with_context(|| format!("pid {pid} in {profile}"))?;
            }
            ensure!(sites().all(|site| site.complete), "pid {pid} has an incomplete stack: {profile}");
        }
        Ok(())
    }
}

/// The processes that the report says may have lost their probes. Only a kernel that swaps perf events can cause that,
/// and it must count as a gap.
pub fn in_doubt(profile: &Profile) -> Result<BTreeSet<u32>> {
    let mut notes = profile.json["notes"].as_array().into_iter().flatten().filter_map(|note| note.as_str());
    let Some((subject, _)) = notes.find_map(|note| note.split_once(" may have lost ")) else {
        return Ok(BTreeSet::new());
    };
    ensure!(kernel::swaps_perf_events(), "this kernel loses no probes: {profile}");
    ensure!(profile.json["gaps"].to_string().contains("calls_missing"), "the doubt is no gap: {profile}");
    Ok(subject.split([' ', ',']).filter_map(|word| word.parse().ok()).collect())
}
