//! The pools in which CPython keeps its blocks of up to 512 bytes. They are known by their headers (`Objects/obmalloc.c`).

use std::ops::Range;

use heaptrace_os::memory::Memory;

use crate::allocator::Allocator;
use crate::bitmap::{Bitmap, Marks};
use crate::reader::Reader;

const HEADER: u64 = 48;
const ALIGNMENT: u64 = 16;
const CLASSES: u32 = 32;
const AT_ONCE: usize = 1024;

pub(super) struct Pools {
    size: u64,
    /// In order.
    all: Vec<Pool>,
    /// By number, those whose free blocks are in `free`.
    examined: Bitmap,
    free: Marks,
}

#[derive(Clone, Copy)]
struct Pool {
    address: u64,
    block_size: u16,
    used: u16,
}

/// The fields of a header that matter.
struct Header {
    used: u32,
    first_free: u64,
    block_size: u64,
    /// The blocks from here on have never been given out.
    next_offset: u64,
}

impl Header {
    fn parse(bytes: [u8; HEADER as usize], pool_size: u64) -> Option<Self> {
        let [used, _, low, high, .., class, next_offset, last_offset]: [u32; 12] = bytemuck::cast(bytes);
        let (block_size, next_offset) = ((u64::from(class) + 1) * ALIGNMENT, u64::from(next_offset));
        let is_pool = class < CLASSES
            && u64::from(last_offset) + block_size == pool_size
            && (HEADER..=pool_size).contains(&next_offset);
        let first_free = u64::from(high) << 32 | u64::from(low);
        is_pool.then_some(Self { used, first_free, block_size, next_offset })
    }
}

impl Pools {
    /// `others` is the memory of the other allocators, in order.
    pub fn find(memory: &dyn Memory, minor: u8, others: &[Range<u64>]) -> Self {
        let size: u64 = if minor >= 10 { 16 << 10 } else { 4 << 10 };
        let is_others = |at: &u64| {
            others.get(others.partition_point(|it| it.end <= *at)).is_some_and(|it| it.start <= *at)
        };
        let mappings = memory.mappings().iter().filter(|it| it.writable && it.inode == 0 && !it.shared);
        let runs = mappings.flat_map(|mapping| memory.touched(mapping.range()));
        let places =
            runs.flat_map(|run| run.start.div_ceil(size)..run.end.div_ceil(size)).map(|number| number * size);
        let (mut places, mut all) = (places.filter(|at| !is_others(at)), Vec::new());
        loop {
            let pieces = Vec::from_iter(places.by_ref().take(AT_ONCE).map(|at| (at, HEADER as usize)));
            let (mut headers, mut done) = (vec![[0; HEADER as usize]; pieces.len()], 0);
            while done < pieces.len() {
                done += memory.read_pieces(&pieces[done..], headers[done..].as_flattened_mut()) + 1;
            }
            for (&(address, _), header) in pieces.iter().zip(headers) {
                let pool =
                    |it: Header| Pool { address, block_size: it.block_size as u16, used: it.used as u16 };
                all.extend(Header::parse(header, size).map(pool));
            }
            if pieces.len() < AT_ONCE {
                return Self { size, all, examined: Bitmap::default(), free: Marks::default() };
            }
        }
    }

    /// Reads a pool's header, and its list of free blocks if that is not known yet.
    fn examine(&mut self, reader: &mut Reader, pool: u64) -> Option<Header> {
        let header = Header::parse(reader.array(pool)?, self.size)?;
        let mut next = if self.examined.insert(pool / self.size) { header.first_free } else { 0 };
        while (pool + HEADER..pool + self.size).contains(&next) && self.free.insert(next) {
            next = reader.word(next)?;
        }
        (header.used > 0).then_some(header)
    }
}

impl Allocator for Pools {
    fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        let pool = address - address % self.size;
        self.all.binary_search_by_key(&pool, |it| it.address).ok()?;
        let Header { block_size, next_offset, .. } = self.examine(reader, pool)?;
        let start = address - (address - pool).checked_sub(HEADER)? % block_size;
        (start < pool + next_offset && !self.free.contains(start)).then_some(start..start + block_size)
    }

    fn owned(&self) -> Vec<Range<u64>> {
        let mut owned: Vec<Range<u64>> = Vec::new();
        for Pool { address, .. } in &self.all {
            match owned.last_mut().filter(|last| last.end == *address) {
                Some(last) => last.end += self.size,
                None => owned.push(*address..address + self.size),
            }
        }
        owned
    }

    fn batches(&self) -> usize {
        self.all.len()
    }

    fn unmarked(&mut self, reader: &mut Reader, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>) {
        let Pool { address, block_size, used } = self.all[batch];
        let blocks =
            |size: u64, end: u64| (address + HEADER..address + end + 1 - size).step_by(size as usize);
        // Most pools have been reached in full, and need not be read again.
        if blocks(block_size.into(), self.size).filter(|block| marks.contains(*block)).count() < used.into()
            && let Some(Header { block_size, next_offset, .. }) = self.examine(reader, address)
        {
            starts.extend(
                blocks(block_size, next_offset).filter(|it| !marks.contains(*it) && !self.free.contains(*it)),
            );
        }
    }
}
