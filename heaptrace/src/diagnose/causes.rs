//! The code behind each kind of growth.

use heaptrace_profile::{Baseline, Cause, GroupBy, Kind, Profile, Selection, Site, Trend};
use heaptrace_report::summary;

const MOST: usize = 3;
const CALLERS_SHOWN: usize = 3;

/// A cause, with what its site's history says.
pub struct Found {
    pub cause: Cause,
    pub trend: Option<String>,
    pub is_growing: bool,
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
        let outward = site
            .frames
            .iter()
            .skip(site.caller + 1)
            .filter(|frame| frame.function.is_some() && !frame.is_machinery());
        let mut callers: Vec<String> =
            outward.take(CALLERS_SHOWN).map(|frame| summary::caller(Some(frame))).collect();
        callers.truncate(
            callers
                .iter()
                .position(|name| name.starts_with("main ") || name.starts_with("main+"))
                .map_or(CALLERS_SHOWN, |at| at + 1),
        );
        callers.retain(|name| {
            !["__libc_start", "_start", "start_thread", "__clone", "clone"]
                .iter()
                .any(|start| name.starts_with(start))
        });
        Found {
            cause: Cause {
                kind,
                bytes: site.totals.live_bytes.unwrap_or(0),
                caller: summary::origin(&site),
                first_touch: profile.first_touch,
                processes: site.by_process.len().max(1) as u64,
                callers,
            },
            trend: site.trend.map(|trend| summary::trend_of(&site, trend)),
            is_growing: matches!(site.trend, Some(Trend::Growing { .. })),
        }
    });
    (found.collect(), all)
}
