//! What a report says under one site.

use heaptrace_profile::units::{bytes, counted};
use heaptrace_profile::{Incomplete, Kind, Metric, Share, Site};

use crate::kinds::Named;
use crate::words::{amount, time};

/// The resident bytes of a site of which much was never touched.
pub(super) fn untouched(site: &Site) -> Option<u64> {
    let live = site.totals.live_bytes?;
    site.checked.resident_bytes.filter(|resident| *resident < live / 2 && live - resident >= 1 << 20)
}

/// What a look into the target found of a site.
pub fn checks(site: &Site) -> Option<String> {
    let mut facts =
        Vec::from_iter(untouched(site).map(|resident| format!("only {} of it is resident", bytes(resident))));
    facts.extend(
        site.kind.filter(|kind| *kind != Kind::InUse).map(|kind| format!("it is {}", kind.meaning())),
    );
    facts.extend(site.held_by.as_ref().map(|path| format!("held by {path}")));
    facts.extend(site.checked.unreachable_count.zip(site.checked.unreachable_bytes).map(|figures| {
        match figures {
            (0, _) => "something still points to every block".into(),
            (blocks, size) => {
                format!("leaked: nothing points to {} in {}", bytes(size), counted(blocks, "block"))
            }
        }
    }));
    (!facts.is_empty()).then(|| facts.join("; "))
}

/// The part of each process, for a site that sums several.
pub fn split(site: &Site, metric: Metric) -> Option<String> {
    const SHOWN: usize = 8;
    let part = |share: &Share| format!("{} in {}", amount(metric, share.totals.get(metric)), share.pid);
    let mut parts: Vec<String> = site.by_process.iter().take(SHOWN).map(part).collect();
    parts.extend(site.by_process.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1)));
    (!parts.is_empty()).then(|| format!("by pid: {}", parts.join(", ")))
}

/// For a site that is not complete.
pub fn why_site_incomplete(site: &Site) -> &'static str {
    site.incomplete_cause().map_or("none was recorded", why_incomplete)
}

pub(super) fn why_incomplete(cause: Incomplete) -> &'static str {
    match cause {
        Incomplete::Depth => "cut at --stack-depth",
        Incomplete::FramePointers => "walked by frame pointers, which can skip a caller",
        Incomplete::Stuck => "stopped at code that could not be unwound",
        Incomplete::Lost => "frames lost to a full buffer",
    }
}

/// The sizes and ages of a site's blocks, and how many samples it rests on.
pub fn blocks(site: &Site) -> Vec<String> {
    let mut facts = vec![match (bytes(site.min_size), bytes(site.max_size)) {
        (min, max) if min == max => format!("{min} each"),
        (min, max) => format!("{min} to {max} each"),
    }];
    facts.extend(site.ages.as_ref().map(|ages| match (time(ages.newest_ms), time(ages.oldest_ms)) {
        (newest, oldest) if newest == oldest => format!("{oldest} old"),
        (newest, oldest) => format!("{newest} to {oldest} old"),
    }));
    facts.extend(site.estimate.map(|estimate| counted(estimate.samples, "sample")));
    facts
}
