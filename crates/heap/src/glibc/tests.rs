//! Heaps made of plain bytes, in every layout and both byte orders, whole and damaged at random.

use std::fs::File;

use heaptrace_os::memory::{Cpu, Machine, Memory, Thread};
use heaptrace_os::process::maps::Mapping;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::headers::{Expected, Headers};
use super::layout::{BINS, Head, IS_MMAPPED, Layout, PREV_INUSE};
use super::params::Form;
use super::{Blocks, Heap, State};
use crate::Progress;
use crate::allocator::Allocator;
use crate::bitmap::Marks;
use crate::reader::Reader;

const DATA: u64 = 0x10_0000;
const ARENA: u64 = DATA + 0x400;
const MMAPPED: u64 = DATA + 0x2000;
const HEAP: u64 = DATA + 0x4000;
const END: u64 = DATA + 0x9000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    Kept,
    Binned,
    Fast,
}

struct Fake {
    layout: Layout,
    bytes: Vec<u8>,
    mappings: Vec<Mapping>,
    /// The addresses that were written, which are the ones worth damaging.
    fields: Vec<u64>,
    chunks: Vec<(u64, u64, Use)>,
}

impl Fake {
    fn put(&mut self, address: u64, size: u64, value: u64) {
        let (at, size) = ((address - DATA) as usize, size as usize);
        self.bytes[at..at + size].copy_from_slice(&value.to_le_bytes()[..size]);
        if self.layout.machine.big_endian {
            self.bytes[at..at + size].reverse();
        }
        self.fields.push(address);
    }

    fn set(&mut self, address: u64, value: u64) {
        self.put(address, self.layout.word(), value);
    }

    fn new(layout: Layout, form: Form, masked: bool, plan: &[(u64, Use)]) -> Self {
        let data = Mapping { writable: true, inode: 1, path: "/lib/libc.so.6".into(), ..Mapping::default() };
        let anonymous = Mapping { start: MMAPPED, end: END, writable: true, ..Mapping::default() };
        let mappings = vec![Mapping { start: DATA, end: MMAPPED, ..data }, anonymous];
        let mut fake =
            Self { layout, bytes: vec![0; (END - DATA) as usize], mappings, fields: vec![], chunks: vec![] };
        let (w, header) = (layout.word(), layout.header());
        for bin in 1..=BINS {
            let links = ARENA + layout.bin_at(bin);
            fake.set(links, links - header);
            fake.set(links + w, links - header);
        }
        fake.fields.truncate(4);

        let unsorted = ARENA + layout.bin_at(1) - header;
        let (mut at, mut last, mut flag) = (layout.first_chunk(HEAP), unsorted, PREV_INUSE);
        for &(units, wish) in plan.iter().chain(&[(0, Use::Kept)]) {
            let size = layout.min_chunk() + units * layout.align;
            let fast_bin = size / header - 2;
            let used_as = match wish {
                Use::Fast if fast_bin < layout.fast_bins() => Use::Fast,
                Use::Binned if flag == PREV_INUSE => Use::Binned,
                _ => Use::Kept,
            };
            fake.set(at + w, size | flag);
            if used_as == Use::Fast {
                let head = ARENA + layout.fast_bins_at() + fast_bin * w;
                fake.set(
                    at + header,
                    fake.word(head).unwrap() ^ if masked { (at + header) >> 12 } else { 0 },
                );
                fake.set(head, at);
            } else if used_as == Use::Binned {
                for (link, to) in [
                    (last + header, at),
                    (at + header, unsorted),
                    (at + header + w, last),
                    (unsorted + header + w, at),
                ] {
                    fake.set(link, to);
                }
                last = at;
            }
            fake.chunks.push((at, size, used_as));
            (at, flag) = (at + size, u64::from(used_as != Use::Binned));
        }
        fake.set(at + w, (END - at) | PREV_INUSE);
        fake.set(ARENA + layout.top_at(), at);
        fake.set(ARENA + layout.next_at(), ARENA);
        fake.set(ARENA + layout.system_mem_at(), END - HEAP);
        fake.put(ARENA + 4, 4, 0);

        let chunk = layout.first_chunk(MMAPPED);
        fake.set(chunk, chunk - MMAPPED);
        fake.set(chunk + w, (HEAP - chunk - if form == Form::From43 { header } else { 0 }) | IS_MMAPPED);
        fake.write_params(DATA + 0x100, HEAP, form, plan.len() as u64 % 3, plan.len() as u64 % 2);
        fake
    }

    fn write_params(&mut self, mut at: u64, sbrk_base: u64, form: Form, arena_max: u64, tuned: u64) {
        let w = self.layout.word();
        let mut fields = vec![(w, 262_144), (w, 131_072), (w, 196_608), (w, 8), (w, arena_max)];
        fields.extend(match form {
            Form::Until23 | Form::From24 => vec![],
            Form::From35 => vec![(w, 0), (w, 0), (4, 0)],
            Form::From43 => vec![(4, 3), (w, 0), (w, 0), (4, 0)],
        });
        fields.extend([(4, 1), (4, 65536), (4, 1), (4, tuned), (w, HEAP - MMAPPED), (w, HEAP - MMAPPED)]);
        fields.extend((form == Form::Until23).then_some((w, 0)));
        for (size, value) in fields.into_iter().chain([(w, sbrk_base)]) {
            at = at.next_multiple_of(size);
            self.put(at, size, value);
            at += size;
        }
    }
}

impl Memory for Fake {
    fn machine(&self) -> Machine {
        self.layout.machine
    }

    fn pid(&self) -> Option<u32> {
        None
    }

    fn command(&self) -> String {
        String::new()
    }

    fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    fn threads(&self) -> &[Thread] {
        &[]
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let rest = usize::try_from(address.wrapping_sub(DATA))
            .ok()
            .and_then(|at| self.bytes.get(at..))
            .unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        length
    }

    fn open(&self, _: &Mapping) -> std::io::Result<File> {
        Err(std::io::ErrorKind::NotFound.into())
    }
}

fn kinds() -> Vec<(Layout, Form, bool)> {
    let mut kinds = Vec::new();
    for (cpu, word_size, big_endian) in [
        (Cpu::X86_64, 8, false),
        (Cpu::X86, 4, false),
        (Cpu::Arm, 4, false),
        (Cpu::Other, 8, true),
        (Cpu::Other, 4, true),
    ] {
        for layout in Layout::candidates(Machine { cpu, word_size, big_endian, page_size: 4096 }) {
            for &form in Form::candidates(layout.head) {
                kinds.push((layout, form, layout.head != Head::Until26));
                kinds.extend(
                    (layout.head == Head::From27 && form == Form::From24).then_some((layout, form, false)),
                );
            }
        }
    }
    kinds
}

#[test]
fn numbers_that_happen_to_point_into_the_heap_are_not_taken_for_mp() {
    for (layout, form, masked) in kinds() {
        let mut fake = Fake::new(layout, form, masked, &[(100, Use::Kept)]);
        fake.write_params(DATA + 0x200, HEAP + 0x100, form, 0, 1);
        assert_eq!(super::statistics::of_core(&fake, None).unwrap().found.mp, DATA + 0x100);
    }
}

fn heaps() -> impl Strategy<Value = ((Layout, Form, bool), Vec<(u64, Use)>)> {
    let chunk = (0..12u64, prop::sample::select(vec![Use::Kept, Use::Binned, Use::Fast]));
    (prop::sample::select(kinds()), prop::collection::vec(chunk, 0..60))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_sound_heap_is_read_exactly(((layout, form, masked), plan) in heaps()) {
        let fake = Fake::new(layout, form, masked, &plan);
        let sum = |kind| fake.chunks.iter().filter(|chunk| chunk.2 == kind).fold((0, 0), |(n, sum), chunk| (n + 1, sum + chunk.1));
        let statistics = super::statistics::of_core(&fake, None).unwrap();
        let info = &statistics.mallinfo;
        prop_assert_eq!((info.smblks, info.fsmblks), sum(Use::Fast));
        prop_assert_eq!((info.ordblks - 1, info.fordblks - info.fsmblks - info.keepcost), sum(Use::Binned));
        prop_assert_eq!((info.hblks, statistics.total_bytes), (1, END - MMAPPED));
        prop_assert_eq!((statistics.trim_threshold, statistics.mmap_threshold), (262_144, 196_608));

        let heap = Heap::read(&fake).unwrap();
        let mut walked = Vec::new();
        prop_assert!(heap.walk(&fake, |chunk| walked.push(chunk)).is_empty() && heap.warnings.is_empty());
        prop_assert!(walked[0].mmapped && walked.pop().unwrap().state == State::Free);
        let state = |kind| match kind { Use::Kept => State::InUse, Use::Binned => State::Free, Use::Fast => State::Cached };
        let expected = fake.chunks.iter().map(|&(at, size, kind)| (at + layout.header(), size - layout.word(), state(kind)));
        prop_assert_eq!(walked[1..].iter().map(|c| (c.address, c.size, c.state)).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_heap_ends_with_an_answer(
        ((layout, form, masked), plan) in heaps(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..4, any::<u64>()), 1..5),
    ) {
        let mut fake = Fake::new(layout, form, masked, &plan);
        for (field, how, noise) in damage {
            let address = *field.get(&fake.fields);
            let other_chunk = fake.chunks[noise as usize % fake.chunks.len()].0;
            let flipped = fake.word(address).unwrap() ^ (1 << (noise % 64));
            fake.set(address, [noise, other_chunk, flipped, u64::MAX - noise % 64][how as usize]);
        }
        if let Ok(statistics) = super::statistics::of_core(&fake, None) {
            prop_assert!(statistics.avail_bytes <= statistics.total_bytes);
            let report = heaptrace_report::arenas::Report::new(statistics, heaptrace_profile::Access::Granted);
            report.write_json(&mut std::io::sink()).unwrap();
        }
        if let Ok(heap) = Heap::read(&fake) {
            let mut end = 0;
            heap.walk(&fake, |chunk| {
                assert!(chunk.address >= end, "{chunk:x?} overlaps the chunk before it");
                end = chunk.address + chunk.size;
            });
        }
    }

    /// The header of a block that is freed after the walk can become any data.
    #[test]
    fn blocks_that_were_not_reached_never_overlap_or_leave_the_heap(
        ((layout, form, masked), plan) in heaps(),
        (freed, size) in (any::<prop::sample::Index>(), prop_oneof![0..0x400u64, 0..1u64 << 30]),
    ) {
        let mut fake = Fake::new(layout, form, masked, &plan);
        let mut blocks = Blocks::read(&fake, &Progress::default()).unwrap();
        let kept = fake.chunks.iter().filter(|chunk| chunk.2 == Use::Kept).count();
        fake.set(freed.get(&fake.chunks).0 + layout.word(), (size & !15) | PREV_INUSE);
        let (mut reader, mut found) = (Reader::new(&fake, true).unwrap(), Vec::new());
        for batch in 0..blocks.batches() {
            let mut starts = Vec::new();
            blocks.unmarked(&mut reader, batch, &mut Marks::default(), &mut starts);
            found.extend(starts.into_iter().filter_map(|start| blocks.find(&mut reader, start)));
        }
        prop_assert!(found.len() >= kept, "only the mmapped block may be added, and the freed one left out");
        prop_assert!(found.windows(2).all(|pair| pair[0].end <= pair[1].start), "{found:x?}");
        prop_assert!(found.iter().all(|block| block.end <= END), "{found:x?}");
    }

    /// Whatever the trial walk met, each header is the one that memory holds now.
    #[test]
    fn expected_headers_are_the_real_ones(
        ((layout, form, masked), plan) in heaps(),
        guesses in prop::collection::vec((DATA - 0x1000..END + 0x1000).prop_map(|at| at & !7), 0..200),
    ) {
        let fake = Fake::new(layout, form, masked, &plan);
        let chunks = || fake.chunks.iter().map(|chunk| chunk.0);
        let mut expected = Expected::new(chunks().step_by(2).chain(guesses.iter().copied()));
        Expected::read_all(&fake, [&mut expected].into_iter());
let mut headers = Headers::expecting(&fake, Some(&expected));
        for at in chunks().chain(guesses) {
            let real = [1, 2, 3].map(|index| fake.word(at + index * layout.word()));
            prop_assert_eq!(headers.get(at), real.iter().all(Option::is_some).then(|| real.map(Option::unwrap)));
        }
    }
}
