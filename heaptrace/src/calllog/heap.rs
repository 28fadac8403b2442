//! The blocks of one process, live and freed: it gives each call its sizes and the running totals.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::probe::Function;

use super::entry::{Effect, Live, Mark};

/// At least this many freed addresses are remembered, and at most twice as many.
const FREED_REMEMBERED: usize = 900_000;

#[derive(Clone, Copy)]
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

/// What was at an address that a call gave up.
#[derive(Clone, Copy)]
enum Taken {
    Live(Block),
    Freed(Freed),
    Unknown,
}

#[derive(Default)]
pub struct Heap {
    pub live: Live,
    /// `None` when every size is recorded.
    sizes: Option<RangeInclusive<u64>>,
    blocks: HashMap<u64, Block>,
    /// By thread: the block that `realloc` has in hand. It is live, but its address is no longer its own.
    resizing: HashMap<u32, (u64, Taken)>,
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
        let (header, before) = (call.header, self.live.requested);
        let (address, taken) = match header.kind {
            kind::SET_ASIDE => {
                let taken = self.take(call.address);
                // One left over means that the end of the last resize was lost. Most succeed.
                if let Some((_, Taken::Live(block))) = self.resizing.insert(header.tid, (call.address, taken))
                {
                    self.subtract(block);
                }
                return None;
            }
            kind::FREE => match self.take(call.address) {
                taken @ Taken::Live(_) => (call.address, Some(taken)),
                _ if header.flags & flag::REPEATED != 0 || self.sizes.is_some() => return None,
                taken => (call.address, Some(taken)),
            },
            _ if call.old_address == 0 => (0, None),
            _ => {
                let held = (header.flags & flag::SETTLES != 0).then(|| self.resizing.remove(&header.tid));
                (call.old_address, Some(held.flatten().map_or(Taken::Unknown, |(_, taken)| taken)))
            }
        };
        let (mut mark, mut old_size, mut first_free) = (None, 0, None);
        match taken {
            Some(Taken::Live(block)) if header.kind == kind::FAILED => {
                old_size = block.size;
                self.subtract(block);
                self.insert(address, block);
            }
            Some(Taken::Live(block)) => {
                old_size = block.size;
                self.subtract(block);
                self.remember(address, Freed { allocated: Some((block.size, block.site)), site });
            }
            Some(Taken::Freed(freed)) => (mark, first_free) = (Some(Mark::DoubleFree), Some(freed)),
            Some(Taken::Unknown) if header.kind == kind::FAILED => mark = Some(Mark::Foreign),
            Some(Taken::Unknown) => {
                mark = Some(Mark::Foreign);
                self.remember(address, Freed { allocated: None, site });
            }
            None => {}
        }
        if let Some(sizes) = &self.sizes {
            let was_followed = matches!(taken, Some(Taken::Live(_)));
            if header.kind != kind::ALLOC && !was_followed && !sizes.contains(&call.size) {
                return None;
            }
        }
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
            change: self.live.requested.wrapping_sub(before) as i64,
            live: self.live,
        };
        Some((effect, first_free))
    }

    fn take(&mut self, address: u64) -> Taken {
        match self.blocks.remove(&address) {
            Some(block) => Taken::Live(block),
            None => self
                .freed
                .iter()
                .find_map(|half| half.get(&address))
                .map_or(Taken::Unknown, |it| Taken::Freed(*it)),
        }
    }

    fn insert(&mut self, address: u64, block: Block) {
        self.freed.iter_mut().filter(|half| !half.is_empty()).for_each(|half| _ = half.remove(&address));
        self.live.requested = self.live.requested.wrapping_add(block.size);
        self.live.usable = self.live.usable.wrapping_add(block.usable);
        // Its free was lost.
        if let Some(replaced) = self.blocks.insert(address, block) {
            self.subtract(replaced);
        }
    }

    fn subtract(&mut self, block: Block) {
        self.live.requested = self.live.requested.wrapping_sub(block.size);
        self.live.usable = self.live.usable.wrapping_sub(block.usable);
    }

    fn remember(&mut self, address: u64, freed: Freed) {
        // Under a filter, blocks are handed out unseen. During a resize, another thread may have got the address.
        if self.sizes.is_some() || self.blocks.contains_key(&address) {
            return;
        }
        if self.freed[0].len() >= FREED_REMEMBERED {
            self.freed[1] = std::mem::take(&mut self.freed[0]);
        }
        self.freed[0].entry(address).or_insert(freed);
    }
}
