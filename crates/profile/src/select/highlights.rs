//! The few callers that stand out in a trace's history, wherever they rank.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::group::PeakStack;
use crate::history::Exited;
use crate::{Frame, Merged, Site, Trend};

const SHOWN: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Highlights {
    /// By bytes a second.
    pub growing: Vec<Highlight>,
    /// The same, of processes that have exited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub grew: Vec<Highlight>,
    /// By bytes live at the peak.
    pub peak: Vec<Highlight>,
    /// By blocks freed at once.
    pub temporary: Vec<Highlight>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Highlight {
    pub pid: u32,
    pub caller: Option<Arc<Frame>>,
    pub value: f64,
}

impl Highlights {
    pub(super) fn of(sites: &[Site]) -> Self {
        Self {
            growing: top(sites, |site| match site.trend {
                Some(Trend::Growing { bytes_per_second }) => bytes_per_second,
                _ => 0.0,
            }),
            grew: top(sites, |site| match site.trend {
                Some(Trend::Grew { bytes_per_second }) => bytes_per_second,
                _ => 0.0,
            }),
            peak: top(sites, |site| site.bytes_at_peak as f64),
            temporary: top(sites, |site| site.temporary_count as f64),
        }
    }

    /// Earlier releases saved the callers of processes that had exited as `growing`.
    pub(super) fn set_apart(&mut self, exited: &Exited) {
        self.grew.extend(self.growing.extract_if(.., |highlight| exited.has(highlight.pid)));
    }
}

/// The sites that held most at the peak. `stacks` has, for each site, its stack that held most then.
pub(super) fn peak_sites(sites: &[Site], stacks: &[Option<PeakStack>]) -> Vec<Site> {
    let mut held: Vec<_> =
        sites.iter().zip(stacks).filter_map(|(site, stack)| Some((site, (*stack)?))).collect();
    held.sort_unstable_by_key(|(site, _)| (Reverse(site.bytes_at_peak), site.pid, &site.frames));
    let with_stack = |(site, PeakStack { site: stack, caller, call_percent }): (&Site, PeakStack)| Site {
        frames: stack.frames.clone(),
        caller,
        merged: site.merged.map(|merged| Merged { call_percent, ..merged }),
        complete: stack.complete,
        incomplete: stack.incomplete,
        ..site.clone()
    };
    held.into_iter().take(SHOWN).map(with_stack).collect()
}

fn top(sites: &[Site], value: impl Fn(&Site) -> f64) -> Vec<Highlight> {
    let mut callers = HashMap::default();
    for site in sites.iter().filter(|site| value(site) > 0.0) {
        let key = (site.pid, site.caller_frame().map(|frame| frame.place()));
        let new = || Highlight { pid: site.pid, caller: site.frames.get(site.caller).cloned(), value: 0.0 };
        callers.entry(key).or_insert_with(new).value += value(site);
    }
    let mut callers: Vec<Highlight> = callers.into_values().collect();
    callers.sort_by(|a, b| {
        b.value.total_cmp(&a.value).then_with(|| (a.pid, &a.caller).cmp(&(b.pid, &b.caller)))
    });
    callers.truncate(SHOWN);
    callers
}
