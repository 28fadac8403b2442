//! Puts readings into a profile.

use std::collections::BTreeMap;
use std::fs::File;

use heaptrace_profile::reading::{Reading, Readings, between};
use heaptrace_profile::{Kind, Note, Profile, ResidentChange, Site};

use crate::memory::pages::Pagemap;

/// Adds the change from `start` to `end`, and gives the sites that touched pages their kinds.
pub fn join(profile: &mut Profile, start: &Readings, end: &Readings) {
    for (&pid, new) in end {
        let Some(old) = start.get(&pid) else { continue };
        match old.heaps.as_ref().zip(new.heaps.as_ref()) {
            Some((Ok(old), Ok(new))) => profile.set_heaps(pid, old, new),
            Some(_) => profile.notes.push(Note::HeapsNotMeasured { pid }),
            None => {}
        }
        profile.resident.push(ResidentChange {
            pid,
            start: old.resident(),
            end: new.resident(),
            listed_live_bytes: None,
        });
    }
    profile.memory = (!end.is_empty() && !start.is_empty()).then(|| between(start, end));
    let flags = File::open(crate::procfs::host_file("kpageflags")).ok();
    for sites in profile.sites.chunk_by_mut(|a, b| a.pid == b.pid) {
        let Some(reading) = end.get(&sites[0].pid) else { continue };
        let flags = flags.as_ref().filter(|_| reading.split.reclaimable_bytes > 0);
        let pages = flags.and_then(|flags| Some((Pagemap::of_pid(sites[0].pid)?, flags)));
        let is_reclaimable = |address| {
            pages.as_ref().and_then(|(pagemap, flags)| pagemap.is_reclaimable(address, flags)) == Some(true)
        };
        sites
            .iter_mut()
            .for_each(|site| site.kind = site.kind.or_else(|| commonest_kind(site, reading, is_reclaimable)));
    }
    // A runtime's pages cannot be told from those of other mappings, so all count as the kind that grew more.
    if profile.memory.as_ref().is_some_and(|it| it.growth_of(Kind::RuntimeHeap) > it.growth_of(Kind::Mapped))
    {
        let mapped = profile.sites.iter_mut().filter(|site| site.kind == Some(Kind::Mapped));
        mapped.for_each(|site| site.kind = Some(Kind::RuntimeHeap));
    }
}

/// By a sample of the site's ranges.
fn commonest_kind(site: &Site, reading: &Reading, is_reclaimable: impl Fn(u64) -> bool) -> Option<Kind> {
    const SAMPLES: usize = 64;
    let mut kinds = BTreeMap::<Option<Kind>, u64>::new();
    for range in site.extents.iter().step_by(site.extents.len() / SAMPLES + 1) {
        let middle = range.start.midpoint(range.end);
        let kind = if is_reclaimable(middle) { Some(Kind::Reclaimable) } else { reading.kind_at(middle) };
        *kinds.entry(kind).or_default() += range.end - range.start;
    }
    kinds.into_iter().max_by_key(|(_, bytes)| *bytes)?.0
}
