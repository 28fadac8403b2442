//! The code behind each kind of growth.

use heaptrace_profile::units::bytes;
use heaptrace_profile::unread_runtimes::UnreadRuntime;
use heaptrace_profile::{
    Baseline, Cause, GroupBy, Heap, Kind, Note, Profile, Selection, Severity, Site, Trend,
};

use super::Evidence;
use super::screen::author;
use crate::words;

const MOST: usize = 3;
const CALLERS_SHOWN: usize = 3;
/// The frames with which every thread starts.
const STARTS: [&str; 6] = ["runtime.goexit", "__libc_start", "_start", "start_thread", "__clone", "clone"];

/// A cause, with what its site's history says.
pub struct Found {
    pub cause: Cause,
    trend: Option<String>,
    pub is_growing: bool,
    /// The caller is its function.
    pub runtime: Option<&'static UnreadRuntime>,
}

impl Found {
    /// The end of a sentence on `amount` bytes.
    pub fn by(&self, amount: u64) -> String {
        let own = self.cause.bytes;
        let part = if own < amount / 10 * 9 { format!("; {} of that was", bytes(own)) } else { ",".into() };
        // The first line has the rate.
        let trend = self.trend.as_ref().filter(|_| !self.is_growing).map(|trend| format!(" ({trend})"));
        format!("{part} {}{}", author(&self.cause), trend.unwrap_or_default())
    }
}

impl Evidence<'_> {
    pub(super) fn causes(&self, kind: Kind, amount: u64) -> Vec<Found> {
        // Its pages are first touched by whichever line needs the next span.
        if self.is_collected_heap(kind) {
            return Vec::new();
        }
        let counts = |site: &Site| self.end.contains_key(&site.pid);
        // With `--fast`, the blocks include Python's small objects.
        let is_pools = kind == Kind::RuntimeHeap && self.heap() == Some(Heap::Python);
        if let Some(blocks) = self.blocks.filter(|it| {
            (kind == Kind::InUse || (is_pools && it.method.capture.sampling.is_some()))
                && it.method.lost.events == 0
        }) {
            let (found, all) = of(blocks, kind, counts);
            let overhead = blocks.totals.live_count.unwrap_or(0) * 16;
            // A process with no patch has no sites, and takes nothing from the others'.
            let spoils =
                |note: &Note| note.severity() == Severity::Wrong && !matches!(note, Note::NotPatched { .. });
            if all + overhead >= amount / 2 && !blocks.notes.iter().any(spoils) {
                return found;
            }
        }
        // A page of malloc's may be in use or free, and goes to the kind that grew more.
        let most = |kinds: &[Kind]| kinds.iter().copied().max_by_key(|kind| self.memory.growth_of(*kind));
        let takes = |site: &Site| match site.kind {
            Some(Kind::InUse) => most(&[Kind::HeldFree, Kind::InUse]),
            None => most(&[Kind::Reclaimable, Kind::HeldFree, Kind::RuntimeHeap, Kind::Mapped, Kind::InUse]),
            other => other,
        };
        self.pages
            .map(|pages| of(pages, kind, |site| counts(site) && takes(site) == Some(kind)).0)
            .unwrap_or_default()
    }
}

/// The largest callers among the `wanted` sites, by resident bytes, and the bytes of all those sites.
pub fn of(profile: &Profile, kind: Kind, wanted: impl Fn(&Site) -> bool) -> (Vec<Found>, u64) {
    let resident = |site: &Site| {
        let mut site = Site { extents: Vec::new(), ..site.clone() };
        site.totals.live_bytes = site.checked.resident_bytes.or(site.totals.live_bytes);
        site
    };
    let sites: Vec<Site> = profile
        .sites
        .iter()
        .filter(|site| site.totals.live_bytes > Some(0) && wanted(site))
        .map(resident)
        .collect();
    let all: u64 = sites.iter().filter_map(|site| site.totals.live_bytes).sum();
    let selection = Selection { group_by: GroupBy::Caller, max_entries: Some(MOST), ..Selection::default() };
    let shown = selection.select_across_processes(&Profile { sites, ..profile.header() }, Baseline::None);
    let found = shown.sites.into_iter().map(|mut site| {
        site.fold_machinery();
        let outward = site.frames.iter().skip(site.caller + 1).filter(|frame| !frame.is_machinery());
        let (mut callers, runtime) = (Vec::new(), words::unread_runtime(&site));
        for (frame, name) in outward
            .filter_map(|it| Some((it, it.function.as_deref()?)))
            .take(if runtime.is_some() { 0 } else { CALLERS_SHOWN })
        {
            if !STARTS.iter().any(|start| name.starts_with(start)) {
                callers.push(words::caller(Some(frame)));
            }
            if ["main", "main.main"].contains(&name) {
                break;
            }
        }
        Found {
            cause: Cause {
                kind,
                bytes: site.totals.live_bytes.unwrap_or(0),
                caller: words::culprit(&site),
                first_touch: profile.method.first_touch,
                is_estimate: site.estimate.is_some(),
                processes: site.by_process.len().max(1) as u64,
                callers,
            },
            runtime,
            trend: site.trend.map(|trend| words::trend_of(&site, trend)),
            is_growing: matches!(site.trend, Some(Trend::Growing { .. })),
        }
    });
    let mut merged = Vec::<Found>::new();
    for found in found {
        match merged.iter_mut().find(|it| it.runtime.is_some() && it.runtime == found.runtime) {
            Some(same) => same.cause.bytes += found.cause.bytes,
            None => merged.push(found),
        }
    }
    merged.sort_by_key(|it| std::cmp::Reverse(it.cause.bytes));
    (merged, all)
}
