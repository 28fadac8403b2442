//! A copy of the memory that a census reads and that a process can change. Taking it is several times
//! quicker than the census, which can then wait until the process runs again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_os::memory::{Machine, Memory, Thread};
use heaptrace_os::process::maps::Mapping;
use memmap2::{Advice, MmapMut, RemapOptions};

use super::roots::may_hold_pointers;
use crate::work::{Progress, in_parallel, lock};

/// What a thread copies at a time.
const PIECE: u64 = 1 << 20;
/// About how much is copied to measure the speed. It is more than a processor's caches hold.
const SAMPLE: u64 = 256 << 20;

/// The pages to copy, in address order.
#[derive(Default)]
pub(super) struct Pieces(Vec<Piece>);

struct Piece {
    range: Range<u64>,
    /// Where it lies in the copy.
    offset: u64,
}

impl Pieces {
    pub fn of(memory: &dyn Memory) -> Self {
        let mut pieces = Self::default();
        let mappings = memory.mappings().iter().filter(|mapping| may_hold_pointers(mapping));
        for run in mappings.flat_map(|mapping| memory.touched(mapping.start..mapping.end)) {
            for start in run.clone().step_by(PIECE as usize) {
                let range = start..run.end.min(start.saturating_add(PIECE));
                pieces.0.push(Piece { range, offset: pieces.bytes() });
            }
        }
        pieces
    }

    pub fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |last| last.offset + last.length())
    }

    /// From the one that holds `address` on, or else from the next.
    fn from(&self, address: u64) -> &[Piece] {
        &self.0[self.0.partition_point(|piece| piece.range.end <= address)..]
    }
}

impl Piece {
    fn length(&self) -> u64 {
        self.range.end - self.range.start
    }
}

pub(super) struct MemoryCopy {
    bytes: MmapMut,
    pieces: Pieces,
    /// The pages of the pieces that could not be read, in address order.
    unreadable: Vec<Range<u64>>,
}

impl MemoryCopy {
    /// Takes address space only.
    pub fn with_capacity(bytes: u64) -> Result<Self> {
        let bytes = MmapMut::map_anon(bytes.try_into()?)?;
        // Small pages are only slower.
        let _ = bytes.advise(Advice::HugePage);
        Ok(Self { bytes, pieces: Pieces::default(), unreadable: Vec::new() })
    }

    /// Replaces the copy. Doing so again is far quicker, as its pages are then in place.
    pub fn fill(&mut self, source: &dyn Memory, pieces: Pieces, progress: &Progress) -> Result<()> {
        let size = pieces.bytes().try_into()?;
        if size > self.bytes.len() {
            // SAFETY: the mapping is anonymous, so all of it stays backed, and nothing borrows it.
            unsafe { self.bytes.remap(size, RemapOptions::new().may_move(true))? };
        }
        self.pieces = pieces;
        self.copy_every(1, source, progress).map(drop)
    }

    /// How long the last [`MemoryCopy::fill`] would take now, by repeating a part of it. That spoils the copy.
    pub fn time_to_refill(&mut self, source: &dyn Memory, progress: &Progress) -> Result<Duration> {
        let (total, begun) = (self.pieces.bytes(), Instant::now());
        let copied = self.copy_every((total / SAMPLE).max(1) as usize, source, progress)?;
        Ok(begun.elapsed().mul_f64(total as f64 / copied.max(1) as f64))
    }

    /// Copies every `nth` piece, and returns their size.
    fn copy_every(&mut self, nth: usize, source: &dyn Memory, progress: &Progress) -> Result<u64> {
        let mut rest = &mut self.bytes[..];
        let rooms = self.pieces.0.iter().map(|piece| (piece, rest.split_off_mut(..piece.length() as usize)));
        let jobs: Vec<_> = rooms.step_by(nth).map(|(piece, room)| (piece, Mutex::new(room))).collect();
        progress.begin("copying memory", jobs.len() as u64);
        let page = source.machine().page_size;
        let unreadable = in_parallel(jobs.len(), 64, Vec::new, |unreadable, index| {
            let (Piece { range, .. }, room) = &jobs[index];
            let mut room = lock(room);
            let (room, mut at) = (room.as_deref_mut().unwrap_or_default(), range.start);
            while at < range.end {
                let stop = at + source.read(at, &mut room[(at - range.start) as usize..]) as u64;
                at = (stop - stop % page).saturating_add(page).min(range.end);
                unreadable.extend((stop < at).then_some(stop..at));
            }
            progress.advance(1);
            Ok(())
        })?;
        self.unreadable = unreadable.concat();
        self.unreadable.sort_unstable_by_key(|range| range.start);
        Ok(jobs.iter().map(|(piece, _)| piece.length()).sum())
    }

    /// `source` as it was when it was copied. It must still list the mappings and threads that it had then.
    pub fn over<'a>(&'a self, source: &'a dyn Memory) -> impl Memory {
        Overlay { copy: self, source }
    }
}

/// Code, constants and the untouched pages of files still come from the source.
struct Overlay<'a> {
    copy: &'a MemoryCopy,
    source: &'a dyn Memory,
}

impl Overlay<'_> {
    /// Reads within one piece, or up to the next one.
    fn read_part(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let mapping = self.mapping_at(address).filter(|mapping| mapping.readable)?;
        let next = self.copy.pieces.from(address).first();
        let up_to = |end: u64| (end - address).min(buffer.len() as u64) as usize;
        if let Some(Piece { range, offset }) = next.filter(|piece| piece.range.start <= address) {
            let bytes = &self.copy.bytes[(offset + (address - range.start)) as usize..][..up_to(range.end)];
            buffer[..bytes.len()].copy_from_slice(bytes);
            return Some(bytes.len());
        }
        let length = up_to(next.map_or(mapping.end, |piece| piece.range.start.min(mapping.end)));
        if mapping.inode == 0 && may_hold_pointers(mapping) {
            buffer[..length].fill(0);
            return Some(length);
        }
        Some(self.source.read(address, &mut buffer[..length]))
    }
}

impl Memory for Overlay<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let holes = &self.copy.unreadable;
        let hole = holes.get(holes.partition_point(|hole| hole.end <= address));
        let readable = hole.map_or(u64::MAX, |hole| hole.start).saturating_sub(address);
        let (wanted, mut done) = (readable.min(buffer.len() as u64) as usize, 0);
        while done < wanted
            && let Some(length @ 1..) = self.read_part(address + done as u64, &mut buffer[done..wanted])
        {
            done += length;
        }
        done
    }

    fn touched(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let mut add = |part: Range<u64>| match runs.last_mut() {
            Some(run) if run.end == part.start => run.end = part.end,
            _ => runs.extend((!part.is_empty()).then_some(part)),
        };
        let within =
            |part: &Range<u64>, whole: &Range<u64>| part.start.max(whole.start)..part.end.min(whole.end);
        let mappings = self.mappings();
        let mappings = &mappings[mappings.partition_point(|mapping| mapping.end <= range.start)..];
        for mapping in mappings.iter().take_while(|mapping| mapping.start < range.end) {
            let part = within(&range, &(mapping.start..mapping.end));
            if may_hold_pointers(mapping) {
                let pieces = self.copy.pieces.from(part.start).iter().map(|piece| &piece.range);
                pieces.take_while(|piece| piece.start < part.end).for_each(|piece| add(within(piece, &part)));
            } else {
                self.source.touched(part).into_iter().for_each(&mut add);
            }
        }
        runs
    }

    fn machine(&self) -> Machine {
        self.source.machine()
    }

    fn pid(&self) -> Option<u32> {
        self.source.pid()
    }

    fn command(&self) -> String {
        self.source.command()
    }

    fn mappings(&self) -> &[Mapping] {
        self.source.mappings()
    }

    fn threads(&self) -> &[Thread] {
        self.source.threads()
    }

    fn open(&self, mapping: &Mapping) -> io::Result<File> {
        self.source.open(mapping)
    }

    fn root(&self) -> Option<Arc<File>> {
        self.source.root()
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_os::core_file::sample::Sample;
    use heaptrace_os::memory::LiveProcess;
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_copy_reads_as_its_source_did() {
        let filled = |seed: u64| {
            let mut sample = Sample::new(8, false);
            let bytes = |length: u64| (0..length).map(|at| ((at + seed) % 251) as u8 + 1).collect();
            sample.segments =
                vec![(0x1000, bytes(0x2000)), (0x3000, bytes(2 * PIECE + 0x1000)), (3 * PIECE, bytes(64))];
            sample.core()
        };
        let (then, now) = (filled(0), filled(7));
        let mut copy = MemoryCopy::with_capacity(4096).unwrap();
        copy.fill(&then, Pieces::of(&then), &Progress::default()).unwrap();
        let edges = prop::sample::select(vec![0x1000, 0x3000, 0x3000 + PIECE, 0x4000 + 2 * PIECE, 3 * PIECE]);
        proptest!(seeded(200), |(edge in edges, before in 0..100u64, length in 0..20_000usize)| {
            let (mut ours, mut theirs) = (vec![0; length], vec![0; length]);
            prop_assert_eq!(copy.over(&now).read(edge - before, &mut ours), then.read(edge - before, &mut theirs));
            prop_assert_eq!(ours, theirs);
        });
    }

    #[test]
    fn untouched_pages_stay_zeros_and_lost_pages_stay_unreadable() {
        let page = rustix::param::page_size();
        let mut memory = MmapMut::map_anon(4 * page).unwrap();
        let _ = memory.advise(Advice::NoHugePage);
        memory[page..].fill(1);
        let (start, process) =
            (memory.as_ptr().addr() as u64, LiveProcess::open(std::process::id()).unwrap());
        let at = |number: usize| start + (number * page) as u64;
        assert_eq!(process.touched(at(0)..at(4)), vec![at(1)..at(4)]);
        // SAFETY: the page is this test's own, and it is not used again.
        unsafe { libc::mprotect(memory.as_mut_ptr().add(2 * page).cast(), page, libc::PROT_NONE) };
        let mut copy = MemoryCopy::with_capacity(4096).unwrap();
        copy.fill(&process, Pieces(vec![Piece { range: at(1)..at(4), offset: 0 }]), &Progress::default())
            .unwrap();
        memory[..2 * page].fill(2);

        let (copied, mut bytes) = (copy.over(&process), vec![9; 4 * page]);
        assert_eq!(copied.touched(at(0)..at(4)), vec![at(1)..at(4)]);
        assert_eq!(copied.read(at(0), &mut bytes), 2 * page);
        assert_eq!(bytes[..2 * page], [vec![0; page], vec![1; page]].concat());
        assert_eq!((copied.bytes(at(2) + 8, 1), copied.bytes(at(3), 1)), (None, Some(vec![1])));
    }
}
