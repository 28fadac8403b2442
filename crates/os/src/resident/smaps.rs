//! Gives each resident page of a process its kind.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use foldhash::HashSet;
use heaptrace_profile::reading::{Area, Backing, Split};
use heaptrace_profile::{Heap, Kind};

use crate::memory::pages::{self, Pagemap, Usage};
use crate::memory::pthread::descriptor;
use crate::memory::{LiveProcess, Memory};
use crate::process::maps::Mapping;
use crate::procfs::Proc;

/// Sorted ranges, and how many bytes come before each.
#[derive(Default)]
pub struct Runs(Vec<(Range<u64>, u64)>);

impl Runs {
    fn below(&self, address: u64) -> u64 {
        let last = self.0[..self.0.partition_point(|(run, _)| run.start < address)].last();
        last.map_or(0, |(run, before)| before + run.end.min(address) - run.start)
    }

    pub fn within(&self, range: Range<u64>) -> u64 {
        self.below(range.end).saturating_sub(self.below(range.start))
    }
}

/// All that is resident of what malloc has `owned` counts as in use, and those pages are given too. Without the `live`
/// process, malloc's pages and all stacks but the main one count as mapped.
pub fn split(
    pid: u32,
    live: Option<&LiveProcess>,
    owned: Vec<Range<u64>>,
    deadline: Instant,
) -> io::Result<(Split, Runs)> {
    let proc = Proc::live(pid).ok_or(io::ErrorKind::NotFound)?;
    let (usages, pagemap) = (pages::usage_under(&proc)?, live.map(Pagemap::open).transpose()?);
    let (in_tmpfs, anchors) = (tmpfs_devices(&proc), live.map(stack_anchors).unwrap_or_default());
    let code = usages.iter().map(|it| &it.mapping).filter(|it| it.executable);
    let code: HashSet<_> = code.map(|it| (it.device, it.inode)).collect();
    let (mut split, mut runs, mut guard_end) = (Split::default(), Runs::default(), None);
    for usage in &usages {
        let Usage { mapping, resident, anonymous, .. } = usage;
        let present = |range| pagemap.as_ref().map_or(Ok(Vec::new()), |it| it.present(range, !usage.shared));
        let is_guarded = guard_end == Some(mapping.start);
        guard_end = (!mapping.readable && mapping.inode == 0).then_some(mapping.end);
        let first = owned.partition_point(|region| region.end <= mapping.start);
        for region in owned[first..].iter().take_while(|region| region.start < mapping.end) {
            for run in present(region.start.max(mapping.start)..region.end.min(mapping.end))? {
                runs.0.push((run.clone(), runs.below(run.start)));
            }
        }
        let mallocs = runs.within(mapping.start..mapping.end).min(*resident);
        let rest = resident - mallocs;

        let (inherited, share) = anonymous_sharing(usage);
        split.inherited_bytes += inherited;
        split.reclaimable_bytes += usage.reclaimable;
        split.swapped_bytes += usage.swapped;
        let (major, minor) = mapping.device;
        let is_in_tmpfs = is_memfd(&mapping.path) || in_tmpfs.contains(&format!("{major}:{minor}"));
        let area = |kind, backing, bytes: u64| Area {
            kind,
            backing,
            name: mapping.path.to_string_lossy().into_owned(),
            start: mapping.start,
            end: mapping.end,
            bytes,
            share: match backing {
                Backing::File => usage.proportional.saturating_sub(share),
                _ => (bytes as f64 * share as f64 / (*anonymous).max(1) as f64) as u64,
            },
            is_locked: usage.is_locked,
            is_in_tmpfs,
        };
        if mapping.inode == 0 {
            let mut top = stack_top(mapping, &anchors);
            let may_be_ended = top.is_none() && is_guarded && rest > 0 && usage.swapped == 0;
            let in_time = live.filter(|_| may_be_ended && Instant::now() < deadline);
            if in_time.and_then(|live| descriptor(live, mapping)).is_some() {
                (top, split.ended_stacks) = (Some(mapping.end), split.ended_stacks + 1);
            }
            let mut others = rest;
            if let Some(end) = top {
                let pages = (end < mapping.end).then(|| present(mapping.start..end)).transpose()?;
                let stack = pages.map_or(rest, |it| rest.min(it.iter().map(|run| run.end - run.start).sum()));
                split.add(Area { end, ..area(Kind::Stacks, Backing::Stack, stack) });
                others -= stack;
            }
            let start = top.unwrap_or(mapping.start);
            split.add(Area { start, ..area(Kind::Mapped, Backing::Anonymous, others) });
        } else {
            let is_code = code.contains(&(mapping.device, mapping.inode));
            let (of_file, of_copies) = file_kinds(mapping, is_code, is_in_tmpfs);
            let copied = rest.min(*anonymous);
            if copied > 0 {
                split.add(area(of_copies, Backing::Anonymous, copied));
            }
            split.add(area(of_file, Backing::File, rest - copied));
        }
        if mallocs > 0 {
            split.add(area(Kind::InUse, Backing::Anonymous, mallocs));
        }
    }
    Ok((Split { owned, ..split }, runs))
}

/// The kind of a mapped file's own pages, and that of the copies which writes have made.
fn file_kinds(mapping: &Mapping, is_code: bool, is_in_tmpfs: bool) -> (Kind, Kind) {
    if Heap::is_file(&mapping.path) {
        (Kind::RuntimeHeap, Kind::RuntimeHeap)
    } else if mapping.is_shared_memory() || (mapping.shared && is_in_tmpfs) {
        (Kind::Shared, Kind::Shared)
    } else if mapping.path == Path::new("/dev/zero") {
        (Kind::Files, Kind::Mapped)
    } else {
        (Kind::Files, if is_code { Kind::Files } else { Kind::CopyOnWrite })
    }
}

/// Of a mapping's anonymous pages: those that another process has too, and this one's share of them all.
fn anonymous_sharing(usage: &Usage) -> (u64, u64) {
    // A file's own pages are clean, or the mapping has no others.
    if usage.resident <= usage.anonymous {
        return ((usage.shared_clean + usage.shared_dirty).min(usage.anonymous), usage.proportional);
    }
    let inherited = usage.shared_dirty.min(usage.anonymous);
    (inherited, usage.anonymous - inherited / 2)
}

/// An address in the stack of each thread but the main one: glibc keeps a thread's record at the top.
fn stack_anchors(live: &LiveProcess) -> Vec<u64> {
    let others = live.threads().iter().filter(|thread| Some(thread.tid) != live.pid());
    let mut anchors: Vec<u64> =
        others.filter_map(|thread| thread.robust_list.or(thread.stack_pointer)).collect();
    anchors.sort_unstable();
    anchors
}

/// On older kernels a thread's stack merges with an anonymous mapping above it.
fn stack_top(mapping: &Mapping, anchors: &[u64]) -> Option<u64> {
    let page = rustix::param::page_size() as u64;
    match anchors[..anchors.partition_point(|anchor| *anchor < mapping.end)].last() {
        Some(top) if *top >= mapping.start => Some((top + page).next_multiple_of(page).min(mapping.end)),
        _ => (mapping.path == Path::new("[stack]")).then_some(mapping.end),
    }
}

pub(crate) fn is_memfd(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
}

fn tmpfs_devices(proc: &Proc) -> HashSet<String> {
    let in_memory = proc.mounts().into_iter().filter(|mount| mount.fs_type == "tmpfs");
    in_memory.map(|mount| mount.majmin).collect()
}
