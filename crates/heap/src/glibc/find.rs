//! Finds `main_arena` and `mp_` by their structure, with no symbols and no version number.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, bail, ensure};
use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;
use heaptrace_profile::arenas::own_statistics;

use super::arena::{self, Fields};
use super::layout::{BINS, FLAGS, Head, Layout, PREV_INUSE};
use super::params::{Form, MOST_BYTES, Params};

/// How far `mp_` can be from `main_arena`. One source file defines both.
const NEARBY: u64 = 8 << 10;
/// How much data is searched when no file is named like libc.
const MOST_SEARCHED: u64 = 256 << 20;

/// Parts of file names, and the allocators that they stand for.
const OTHER_ALLOCATORS: [(&str, &str); 10] = [
    ("ld-musl", "musl's malloc"),
    ("libc.musl", "musl's malloc"),
    ("jemalloc", "jemalloc"),
    ("tcmalloc", "tcmalloc"),
    ("mimalloc", "mimalloc"),
    ("snmalloc", "snmalloc"),
    ("hardened_malloc", "hardened_malloc"),
    ("libc_malloc_debug", "the separate heap of libc_malloc_debug"),
    ("libasan", "AddressSanitizer's allocator"),
    ("vgpreload", "valgrind's allocator"),
];

/// Where one copy of glibc keeps its allocator.
#[derive(Clone, Debug)]
pub(super) struct Allocator {
    pub layout: Layout,
    pub form: Form,
    pub main_arena: u64,
    pub params_at: u64,
    /// The mapping that holds both.
    pub data: Mapping,
    pub notes: Vec<String>,
    /// Whether the first sound list was masked. It tells how to read a broken one.
    pub seen_masked: OnceLock<bool>,
}

impl Allocator {
    /// `params_offset` is where the user says that `mp_` is, from the start of its file's mappings.
    pub fn find(memory: &dyn Memory, params_offset: Option<u64>) -> Result<Self> {
        let mut found = Vec::new();
        let mut refusal = None;
        for data in places(memory) {
            for (layout, main_arena) in main_arenas(memory, data) {
                match Self::complete(memory, data, layout, main_arena, params_offset) {
                    Ok(allocator) => found.push(allocator),
                    Err(error) => refusal = Some(error),
                }
            }
        }
        let copies = found.len();
        let Some(mut allocator) = found.into_iter().max_by_key(|allocator| allocator.taken(memory)) else {
            return Err(explain(memory, refusal));
        };
        if copies > 1 {
            let note =
                format!("The process has {copies} copies of glibc's malloc; only the largest is shown.");
            allocator.notes.push(note);
        }
        if let Some(other) = other_allocator(memory.mappings()) {
            ensure!(allocator.taken(memory) > 0, not_glibc(other));
            allocator.notes.push(format!("{other} is loaded too; its memory counts as outside malloc."));
        }
        Ok(allocator)
    }

    pub fn params(&self, memory: &dyn Memory) -> Result<Params> {
        Params::read(memory, &self.layout, self.form, self.params_at)
            .ok_or_else(|| anyhow!("malloc's parameters at {:#x} are corrupt or gone", self.params_at))
    }

    /// The releases of glibc that have this layout.
    pub fn releases(&self) -> &'static str {
        match (self.layout.head, self.form) {
            (Head::Until26, Form::Until23) => "2.17 to 2.23",
            (Head::Until26, _) => "2.24 to 2.26",
            (Head::From27, Form::From24) => "2.27 to 2.34",
            (Head::From27, _) => "2.35 to 2.42",
            (Head::From43, _) => "2.43 and later",
        }
    }

    /// Whether the links of fast bins and tcaches are masked. That began in 2.32, within the span
    /// of one layout, so there each list has to tell.
    pub fn masks(&self) -> &'static [bool] {
        match (self.layout.head, self.form) {
            (Head::Until26, _) => &[false],
            (_, Form::From24) => &[true, false],
            _ => &[true],
        }
    }

    /// The bytes of the main arena and of mmapped chunks.
    fn taken(&self, memory: &dyn Memory) -> u64 {
        let arena = memory.word(self.main_arena + self.layout.system_mem_at()).unwrap_or(0);
        arena.saturating_add(self.params(memory).map_or(0, |params| params.mmapped_bytes))
    }

    fn complete(
        memory: &dyn Memory,
        data: &Mapping,
        mut layout: Layout,
        main_arena: u64,
        params_offset: Option<u64>,
    ) -> Result<Self> {
        // This word is either a count of threads or the arena's size.
        let after_links = memory.word(main_arena + layout.next_at() + 2 * layout.word());
        layout.counts_threads = layout.head != Head::Until26 || after_links < Some(32 << 10);
        let arena = Fields::read(memory, &layout, main_arena).map_err(anyhow::Error::msg)?;

        let near = main_arena.saturating_sub(NEARBY).max(data.start)..(main_arena + NEARBY).min(data.end);
        let mut found = find_params(memory, &layout, &arena, near);
        if let Some(offset) = params_offset {
            let base = memory
                .mappings()
                .iter()
                .rfind(|m| m.start <= data.start && m.path == data.path && m.offset == 0);
            let given = base.and_then(|base| base.start.checked_add(offset));
            found.retain(|(address, _)| Some(*address) == given);
            ensure!(
                !found.is_empty(),
                "mp_ is not at offset {offset:#x} of {}; leave out -P",
                describe(data)
            );
        }
        // Forms that agree on the address agree on every figure.
        found.dedup_by_key(|(address, _)| *address);
        let [(params_at, form)] = found[..] else {
            bail!(
                "unknown layout of glibc's malloc in {}: main_arena is at {main_arena:#x}, but {} places near it \
                 look like mp_; the heap may be corrupt, or this glibc is not one from 2.17 to 2.44",
                describe(data),
                found.len()
            );
        };
        let (notes, seen_masked) = Default::default();
        Ok(Self { layout, form, main_arena, params_at, data: data.clone(), notes, seen_masked })
    }
}

/// A core may list no files, and its mappings then have no names.
fn describe(mapping: &Mapping) -> String {
    match mapping.path.as_os_str().is_empty() {
        true => format!("the unnamed mapping at {:#x}", mapping.start),
        false => mapping.path.display().to_string(),
    }
}

fn file_name(mapping: &Mapping) -> std::borrow::Cow<'_, str> {
    mapping.path.file_name().unwrap_or_default().to_string_lossy()
}

fn is_libc(mapping: &Mapping) -> bool {
    let name = file_name(mapping);
    name.starts_with("libc.so.6") || name.starts_with("libc-2.")
}

/// The data of libc, or else of every file: a static program has malloc in its own.
fn places(memory: &dyn Memory) -> Vec<&Mapping> {
    let files_are_known = memory.mappings().iter().any(|mapping| mapping.inode != 0);
    let is_data =
        |m: &&Mapping| m.writable && !m.shared && m.end < 1 << 60 && (m.inode != 0 || !files_are_known);
    let mut places: Vec<&Mapping> = memory.mappings().iter().filter(is_data).collect();
    if places.iter().any(|mapping| is_libc(mapping)) {
        // A static program maps libc when it looks up a name, and still uses its own malloc.
        let program = memory.mappings().iter().find(|mapping| mapping.inode != 0).map(|first| &first.path);
        places.retain(|m| is_libc(m) || (Some(&m.path) == program && m.end - m.start <= 1 << 20));
    }
    places.retain(|mapping| !mapping.path.starts_with("/dev") || mapping.path.starts_with("/dev/shm"));
    places.sort_by_key(|mapping| mapping.end - mapping.start);
    let mut searched = 0;
    places.retain(|mapping| {
        searched = (mapping.end - mapping.start).saturating_add(searched);
        searched <= MOST_SEARCHED
    });
    places
}

/// Takes each word for an arena's `next`. Before it must come the last bin, which is always empty and
/// so points at itself, or only zeros if malloc has not run. The ring of arenas then leads back to
/// the arena's start, and the distance tells the layout.
fn main_arenas(memory: &dyn Memory, data: &Mapping) -> Vec<(Layout, u64)> {
    let mut bytes = vec![0; (data.end - data.start) as usize];
    let length = memory.read(data.start, &mut bytes);
    let (bytes, machine) = (&bytes[..length], memory.machine());
    let word = |address: u64| machine.word(bytes.get(address.checked_sub(data.start)? as usize..)?);
    let layouts = Layout::candidates(machine);
    let mut found = Vec::new();
    for (index, next) in machine.words(bytes).enumerate().filter(|(_, next)| *next >= 4096) {
        let at = data.start + (index * machine.word_size) as u64;
        let mut fits = Vec::new();
        for layout in &layouts {
            let Some(base) = at.checked_sub(layout.next_at()).filter(|base| *base >= data.start) else {
                continue;
            };
            let last_bin = base + layout.bin_at(BINS);
            let empty = Some(last_bin - layout.header());
            if word(last_bin) == empty && word(last_bin + layout.word()) == empty {
                let (ring, fault) = arena::ring(memory, layout, base);
                if fault.is_none() || ring.len() > 1 {
                    fits.push((fault.is_none(), *layout, base));
                }
            } else if next == base && (base..at).step_by(machine.word_size).all(|a| word(a) == Some(0)) {
                fits.push((true, *layout, base));
            }
        }
        // A broken ring still shows the layout, if only one fits its start.
        if fits.len() > 1 {
            fits.retain(|(closed, ..)| *closed);
        }
        found.extend(fits.into_iter().map(|(_, layout, base)| (layout, base)));
    }
    found
}

/// The places in `near` that keep the rules of `mp_`, and whose `sbrk_base` suits the arena.
fn find_params(memory: &dyn Memory, layout: &Layout, arena: &Fields, near: Range<u64>) -> Vec<(u64, Form)> {
    let mut bytes = vec![0; (near.end - near.start) as usize + MOST_BYTES];
    let length = memory.read(near.start, &mut bytes);
    let mut found = Vec::new();
    for offset in (0..length).step_by(layout.machine.word_size) {
        for &form in Form::candidates(layout.head) {
            let Some(params) = Params::parse(&bytes[offset..length], layout, form) else { continue };
            let address = near.start + offset as u64;
            let in_arena = (arena.address..arena.address + layout.arena_size()).contains(&address);
            if !in_arena && suits(memory, layout, arena, &params) {
                found.push((address, form, params));
            }
        }
    }
    if found.len() > 1 {
        let spans_arena =
            |base: u64| arena.top().wrapping_sub(base) < arena.system_mem() || !arena.is_contiguous();
        // With no heap to point at, only the defaults tell `mp_` from other small numbers.
        let unused = arena.system_mem() == 0;
        found.retain(
            |(.., params)| if unused { params.top_pad == 128 << 10 } else { spans_arena(params.sbrk_base) },
        );
    }
    // In a large 32-bit heap other numbers, such as the sizes of the processor's caches, look like addresses in it.
    if found.iter().any(|(.., params)| starts_with_chunk(memory, layout, arena, params)) {
        found.retain(|(.., params)| starts_with_chunk(memory, layout, arena, params));
    }
    found.into_iter().map(|(address, form, _)| (address, form)).collect()
}

/// `sbrk_base` is where the arena's first chunk is. Either of two signs will do, as one may be overwritten.
fn suits(memory: &dyn Memory, layout: &Layout, arena: &Fields, params: &Params) -> bool {
    if arena.system_mem() == 0 {
        return params.sbrk_base == 0 && params.trim_threshold | params.mmap_threshold >= 4096;
    }
    let holds_top = arena.is_contiguous() && arena.top().wrapping_sub(params.sbrk_base) < arena.system_mem();
    memory.mapping_at(params.sbrk_base).is_some_and(|heap| heap.writable)
        && (holds_top || starts_with_chunk(memory, layout, arena, params))
}

fn starts_with_chunk(memory: &dyn Memory, layout: &Layout, arena: &Fields, params: &Params) -> bool {
    memory.word(layout.first_chunk(params.sbrk_base) + layout.word()).is_some_and(|size| {
        size & FLAGS == PREV_INUSE && (layout.min_chunk()..=arena.system_mem()).contains(&(size - 1))
    })
}

pub fn other_allocator<'a>(mappings: impl IntoIterator<Item = &'a Mapping>) -> Option<&'static str> {
    mappings.into_iter().filter(|mapping| mapping.inode != 0).find_map(|mapping| {
        let name = file_name(mapping);
        let is_musl = name == "libc.so" && mapping.path.to_string_lossy().contains("musl");
        let named = OTHER_ALLOCATORS.iter().find(|(part, _)| name.contains(part) && name.contains(".so"));
        named.map(|(_, allocator)| *allocator).or(is_musl.then_some("musl's malloc"))
    })
}

fn not_glibc(allocator: &str) -> String {
    let read = if allocator == "jemalloc" {
        "; `objects` needs glibc's, and `arenas` reads jemalloc only in a running process that has used version 5.1 to \
         5.4, without hpa:true"
    } else {
        ""
    };
    let own = own_statistics(allocator)
        .map(|how| format!("; its own statistics come from {how}"))
        .unwrap_or_default();
    format!(
        "the process uses {allocator}, not glibc's malloc, so it has no arenas to read; a trace \
         (heaptrace -p PID --track-free) does not need them{read}{own}"
    )
}

/// Why there is no allocator. `refusal` is what was wrong with one that was found in part.
fn explain(memory: &dyn Memory, refusal: Option<anyhow::Error>) -> anyhow::Error {
    const TRUNCATED: &str = "the core is truncated, and malloc's arenas are not in what is left; get a whole \
                             core, or try `heaptrace objects`, which can read a part of a heap";
    const LEFT_OUT: &str = "the core leaves out the data in which malloc's arenas would be; write it again \
                            with bit 0 of /proc/PID/coredump_filter set";
    const NO_LIBC: &str = "found no glibc malloc: the process has no libc.so.6, and no arena of a known layout in \
                           its own data; it may be linked statically with musl or another allocator, or be \
                           written in Go, whose heap `heaptrace why` reads";
    let is_truncated = memory.cut(0..u64::MAX) > 0;
    let data = places(memory);
    let libc = data.iter().find(|mapping| is_libc(mapping));
    let is_missing = |mapping: &&Mapping| memory.absent(mapping.start..mapping.end) > 0;
    let lacks_data = libc.map_or(data.is_empty() || data.iter().any(is_missing), is_missing);
    let error = match (refusal, other_allocator(memory.mappings()), libc) {
        (Some(refusal), ..) if is_truncated => {
            return refusal.context("the core is truncated, which may be the cause of this");
        }
        (Some(refusal), ..) => return refusal,
        (_, Some(other), _) => not_glibc(other),
        // With no libc to look in, the arenas may have been anywhere.
        _ if is_truncated && (lacks_data || libc.is_none()) => TRUNCATED.into(),
        _ if lacks_data && memory.absent(0..u64::MAX) > 0 => LEFT_OUT.into(),
        (.., Some(libc)) if memory.word(libc.end - 8).is_none() => format!(
            "the data of {} at {:#x} cannot be read, and the arenas start there",
            libc.path.display(),
            libc.start
        ),
        (.., Some(libc)) => format!(
            "unknown layout of glibc's malloc in {}: nothing in its data looks like main_arena; it may be \
             overwritten, or this glibc is not one from 2.17 to 2.44",
            libc.path.display()
        ),
        _ => NO_LIBC.into(),
    };
    anyhow!(error)
}
