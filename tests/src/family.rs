//! The counts of several processes that share one output (`programs/family.c`).

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::counted::Counts;
use crate::profile::Profile;
use crate::{Process, patience};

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

    /// Each process has exactly its own sites, with whole stacks, besides what libc needs for a thread.
    pub fn check(&self, profile: &Profile) -> Result<()> {
        ensure!(profile.lost_events == 0, "events were lost: {profile}");
        for (pid, counts) in &self.0 {
            let is_libcs =
                |names: &[String]| names.iter().take(8).any(|name| name.contains("_dl_allocate_tls"));
            let sites = || profile.sites.iter().filter(|site| site.pid == *pid && !is_libcs(&site.functions));
            counts.check_sites(sites()).with_context(|| format!("pid {pid} in {profile}"))?;
            ensure!(sites().all(|site| site.complete), "pid {pid} has an incomplete stack: {profile}");
        }
        Ok(())
    }
}
