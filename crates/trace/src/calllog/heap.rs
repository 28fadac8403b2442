//! The blocks of one process, live and freed: it gives each call its sizes and the running totals.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::probe::Function;

use super::entry::{Effect, LiveBytes, Mark};
use crate::ledger::{self, OldBlock};

/// At least this many freed addresses are remembered, and at most twice as many.
const FREED_REMEMBERED: usize = 900_000;

#[derive(Clone, Copy, Default)]
struct Block {
    size: u64,
    usable: u64,
    site: u32,
}

/// A block that was freed, and whose address has not been handed out since.
#[derive(Clone, Copy)]
pub struct Freed {
    /// Its size and site, if it was seen allocated.
    pub allocated: Option<(u64, u32)>,
    pub site: u32,
}

#[derive(Default)]
pub struct Heap {
    pub live: LiveBytes,
    /// `None` when every size is recorded.
    sizes: Option<RangeInclusive<u64>>,
    blocks: ledger::Heap<Block>,
    /// The newer and the older half.
    freed: [HashMap<u64, Freed>; 2],
}

impl Heap {
    pub fn new(sizes: Option<RangeInclusive<u64>>) -> Self {
        Self { sizes, ..Self::default() }
    }

    /// After a loss, any of them may have been handed out again.
    pub fn forget_freed(&mut self) {
        self.freed = Default::default();
    }

    /// `None` if the event makes no line. A double free comes with the first one.
    pub fn apply(&mut self, call: &Call, site: u32) -> Option<(Effect, Option<Freed>)> {
        let (header, is_free) = (call.header, call.header.kind == kind::FREE);
        let old = match self.blocks.give_up(call, |evicted| self.live.subtract(evicted)) {
            _ if header.kind == kind::SET_ASIDE => return None,
            OldBlock::Unknown { .. }
                if is_free && (header.flags & flag::REPEATED != 0 || self.sizes.is_some()) =>
            {
                return None;
            }
            // The probes set aside only blocks that they follow.
            OldBlock::None if call.old_address != 0 => OldBlock::Unknown { reused: true },
            old => old,
        };
        let address = if is_free { call.address } else { call.old_address };
        let (mut mark, mut old_size, mut removed, mut first_free) = (None, 0, 0, None);
        match old {
            OldBlock::None => {}
            OldBlock::Kept(block) => old_size = block.size,
            OldBlock::Freed(block) | OldBlock::Evicted(block) => {
                (old_size, removed) = (block.size, block.size);
                if matches!(old, OldBlock::Freed(_)) {
                    self.live.subtract(block);
                }
                self.remember(address, Freed { allocated: Some((block.size, block.site)), site });
            }
            OldBlock::Unknown { reused } => {
                first_free =
                    self.freed.iter().find_map(|half| half.get(&address)).copied().filter(|_| !reused);
                mark = Some(if first_free.is_some() { Mark::DoubleFree } else { Mark::Foreign });
                if first_free.is_none() && header.kind != kind::FAILED {
                    self.remember(address, Freed { allocated: None, site });
                }
            }
        }
        if let Some(sizes) = &self.sizes {
            let was_followed = !matches!(old, OldBlock::None | OldBlock::Unknown { .. });
            if header.kind != kind::ALLOC && !was_followed && !sizes.contains(&call.size) {
                return None;
            }
        }
        let added = if header.kind == kind::ALLOC { call.size } else { 0 };
        if header.kind == kind::ALLOC {
            self.insert(call.address, Block { size: call.size, usable: call.usable.max(call.size), site });
        } else if header.kind == kind::RELEASED && call.address != 0 {
            mark = Some(Mark::Filtered);
        }
        let effect = Effect {
            function: Function::from_byte(header.function)?,
            mark,
            address: call.address,
            size: if header.kind == kind::FREE { old_size } else { call.size },
            old_address: call.old_address,
            old_size,
            count: call.count,
            change: added.wrapping_sub(removed) as i64,
            live: self.live,
        };
        Some((effect, first_free))
    }

    fn insert(&mut self, address: u64, block: Block) {
        self.freed.iter_mut().filter(|half| !half.is_empty()).for_each(|half| _ = half.remove(&address));
        self.live.add(block);
        if let Some((evicted, _)) = self.blocks.insert(address, block) {
            self.live.subtract(evicted);
        }
    }

    fn remember(&mut self, address: u64, freed: Freed) {
        // Under a filter, blocks are handed out unseen. During a resize, another thread may have got the address.
        if self.sizes.is_some() || self.blocks.contains(address) {
            return;
        }
        if self.freed[0].len() >= FREED_REMEMBERED {
            self.freed[1] = std::mem::take(&mut self.freed[0]);
        }
        self.freed[0].entry(address).or_insert(freed);
    }
}

impl LiveBytes {
    fn add(&mut self, block: Block) {
        self.requested = self.requested.wrapping_add(block.size);
        self.usable = self.usable.wrapping_add(block.usable);
    }

    fn subtract(&mut self, block: Block) {
        self.requested = self.requested.wrapping_sub(block.size);
        self.usable = self.usable.wrapping_sub(block.usable);
    }
}
