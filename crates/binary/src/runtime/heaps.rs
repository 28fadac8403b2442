//! Measures the resident memory that a process's runtime manages by itself.

use std::ops::Range;

use heaptrace_os::elf::{Module, is_library};
use heaptrace_os::memory::pages::{self, Usage};
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::process::maps::Mapping;
use heaptrace_profile::python::is_interpreter;
use heaptrace_profile::{Heap, Heaps};

use super::go::is_go;
use super::hotspot;
use super::jit::Kind;
use super::peek::Peek;

/// It never stops the process, and finds nothing in one that has no runtime.
pub fn measure(pid: u32) -> Heaps {
    let Ok(live) = LiveProcess::open(pid) else { return Heaps::new() };
    // The kernel walks every page for this.
    let usage = std::cell::LazyCell::new(|| pages::usage(&live).unwrap_or_default());
    let anonymous = || usage.iter().filter(|it| it.mapping.inode == 0 && it.resident > 0);
    let mut heaps = Heaps::new();
    for mapping in live.mappings().iter().filter(|it| it.executable && it.inode != 0) {
        let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
        if is_interpreter(&name) && !heaps.contains_key(&Heap::Python) {
            heaps.insert(Heap::Python, anonymous().map(|it| python_pools(&live, it)).sum());
        }
        let may_be_runtime =
            !is_library(&mapping.path) || name.starts_with("libjvm") || name.starts_with("libnode");
        let open = || Module::new(live.open(mapping).ok()?, mapping.path.clone(), None).ok();
        let Some(module) = may_be_runtime.then(open).flatten() else { continue };
        match Kind::find(&module) {
            Some(Kind::HotSpot) => heaps.extend(of_jvm(pid, &module, mapping, &usage).unwrap_or_default()),
            // Node.js has V8 keep all its pages from children.
            Some(Kind::V8) => {
                heaps.insert(Heap::V8, resident(anonymous().filter(|it| it.is_not_forked)));
            }
            None if is_go(&module) => {
                heaps.insert(Heap::Go, of_go(&usage));
            }
            None => {}
        }
    }
    heaps.retain(|_, bytes| *bytes > 0);
    heaps
}

fn resident<'a>(usage: impl Iterator<Item = &'a Usage>) -> u64 {
    usage.map(|it| it.resident).sum()
}

/// Go's heap grows in aligned steps. So do glibc's arenas, but they reserve no swap. Advice on huge pages cuts it into
/// several mappings.
fn of_go(usage: &[Usage]) -> u64 {
    const STEP: u64 = 4 << 20;
    let may_be = |it: &Usage| it.mapping.inode == 0 && it.mapping.writable && !it.is_unreserved;
    let runs = usage.chunk_by(|a, b| may_be(a) && may_be(b) && a.mapping.end == b.mapping.start);
    let is_aligned =
        |run: &&[Usage]| (run[0].mapping.start | run[run.len() - 1].mapping.end).is_multiple_of(STEP);
    resident(runs.filter(|run| may_be(&run[0])).filter(is_aligned).flatten())
}

fn of_jvm(pid: u32, module: &Module, code: &Mapping, usage: &[Usage]) -> Option<Heaps> {
    // A mapping can begin with the tail of the segment before.
    let half = (code.end - code.start) / 2;
    let shift = (code.start + half).wrapping_sub(module.address_of(code.offset + half)?);
    let areas = hotspot::areas(module, shift, &Peek::open(pid)?)?;
    // The kernel merges neighbours, so a mapping may have more than the range.
    let within = |range: &Range<u64>| {
        let overlap = |it: &Mapping| it.end.min(range.end).saturating_sub(it.start.max(range.start));
        usage.iter().map(|it| it.resident.min(overlap(&it.mapping))).sum::<u64>()
    };
    let in_file = resident(usage.iter().filter(|it| Heap::is_file(&it.mapping.path)));
    // Metaspace fills aligned reservations from their start, so what lies below that in a mapping is a neighbour's.
    let metaspace = |it: &Usage| {
        let first = areas.metadata.range(it.mapping.start..it.mapping.end).next()?;
        Some(it.resident.min(it.mapping.end - it.mapping.start.max(first & !((4 << 20) - 1))))
    };
    Some(Heaps::from([
        (Heap::Java, within(&areas.heap).max(in_file)),
        (Heap::CodeCache, within(&areas.code)),
        (Heap::Metaspace, usage.iter().filter(|it| it.mapping.inode == 0).filter_map(metaspace).sum()),
    ]))
}

/// Python's arenas lie among malloc's large blocks, but each pool in them has a header that fits its size class.
/// In a large mapping only a sample of the places is looked at.
fn python_pools(live: &LiveProcess, usage: &Usage) -> u64 {
    /// Up to 3.9 a pool is a quarter of this.
    const POOL: u64 = 16 << 10;
    const CLASS_AT: u64 = 36;
    const MOST_SAMPLES: u64 = 4096;
    if usage.is_unreserved || !usage.mapping.writable || usage.mapping.path.as_os_str() == "[heap]" {
        return 0;
    }
    // An odd stride does not fall in step with the arenas.
    let stride = (usage.resident / POOL / MOST_SAMPLES) as usize | 1;
    let touched = live.touched(usage.mapping.start..usage.mapping.end).into_iter();
    let pools = touched.flat_map(|run| run.start.div_ceil(POOL)..run.end.div_ceil(POOL)).step_by(stride);
    let pieces: Vec<_> = pools.map(|pool| (pool * POOL + CLASS_AT, size_of::<[u32; 3]>())).collect();
    let mut headers = vec![[0u32; 3]; pieces.len()];
    live.read_pieces(&pieces, bytemuck::cast_slice_mut(&mut headers));
    let is_pool = |[class, _, last_block]: &&[u32; 3]| {
        *class < 32 && [POOL, POOL / 4].contains(&(u64::from(*last_block) + 16 * u64::from(class + 1)))
    };
    ((headers.iter().filter(is_pool).count() * stride) as u64 * POOL).min(usage.resident)
}
