//! Which blocks of one process are live. The rules of `realloc` are here alone: a trace, a log and the
//! reader of logs each keep their own kind of block in a [`Heap`], and their own sums beside it.
//!
//! A resize gives up its old block somewhere between its start and its end, so the block is set aside at
//! the start. Resizes may nest on a thread, and may end on another. If the address turns up in another
//! call before the end does, the block is gone already, and the resize is *overtaken*. That also
//! clears a block whose end never comes.

use std::collections::BTreeMap;

use foldhash::HashMap;
use heaptrace_common::event::{Call, flag, kind};

use super::blocks::Blocks;

/// Far more than can be under way, so the oldest are those whose end was lost.
const MOST_OVERTAKEN: usize = 1 << 16;

/// What became of the block that a call was given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OldBlock<B> {
    /// The call was given none, or has not ended.
    None,
    /// It was live until this call.
    Freed(B),
    /// This resize freed it, and it was evicted when another call showed that.
    Evicted(B),
    /// The resize failed, so it stays live.
    Kept(B),
    /// It was not seen allocated.
    Unknown {
        /// Another block may have had the address since the call began.
        reused: bool,
    },
}

/// Why a block stopped being live in a call that was not about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eviction {
    /// Its address was handed out again, with no free seen in between.
    MissedFree,
    /// A resize has freed it, whose end is still to come or was lost.
    Resized,
}

#[derive(Clone, Copy)]
struct Resize<B> {
    /// Tells resizes of one address apart: the thread, where that is known.
    tag: u64,
    /// Rises with each resize.
    serial: u64,
    block: Option<B>,
}

#[derive(Default)]
pub struct Heap<B> {
    blocks: Blocks<B>,
    /// By address, which is then not in `blocks`. These blocks are live.
    set_aside: HashMap<u64, Resize<B>>,
    /// By address, tag and serial. These blocks are not live.
    overtaken: BTreeMap<(u64, u64, u64), Option<B>>,
    serial: u64,
}

impl<B: Copy + Default> Heap<B> {
    /// Makes a block live, and gives back the one that was live at its address.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: B) -> Option<(B, Eviction)> {
        match self.blocks.insert(address, block) {
            Some(replaced) => Some((replaced, Eviction::MissedFree)),
            None => self.overtake(address).map(|resized| (resized, Eviction::Resized)),
        }
    }

    /// Applies what a call does to the block that it was given. Its new block is for [`Self::insert`].
    /// `evict` gets any other block that the call shows a resize to have freed.
    #[inline(always)]
    pub fn give_up(&mut self, call: &Call, mut evict: impl FnMut(B)) -> OldBlock<B> {
        match call.header.kind {
            kind::FREE => match self.remove(call.address) {
                Some(block) => OldBlock::Freed(block),
                None => {
                    self.overtake(call.address).map(evict);
                    OldBlock::Unknown { reused: false }
                }
            },
            kind::SET_ASIDE => {
                self.begin_resize(call.address, call.header.tid.into()).map(evict);
                OldBlock::None
            }
            kind::ALLOC | kind::FAILED if call.header.flags & flag::SETTLES == 0 => OldBlock::None,
            kind::ALLOC | kind::FAILED | kind::RELEASED => self.end_resize(call, &mut evict),
            _ => OldBlock::None,
        }
    }

    #[inline]
    pub fn remove(&mut self, address: u64) -> Option<B> {
        self.blocks.remove(address)
    }

    /// For a source that shows only the ends of resizes: takes a block that [`Self::insert`] evicted
    /// for one whose resize was overtaken.
    pub fn presume_resized(&mut self, address: u64, tag: u64, block: B) {
        self.serial += 1;
        self.add_overtaken(address, Resize { tag, serial: self.serial, block: Some(block) });
    }

    /// For the same kind of source: the whole of a resize that succeeded.
    pub fn resize(&mut self, address: u64, tag: u64) -> OldBlock<B> {
        match self.take_overtaken(address, tag..=tag) {
            Some(old) => old,
            None => self.remove(address).map_or(OldBlock::Unknown { reused: false }, OldBlock::Freed),
        }
    }

    /// No resize that was overtaken so far is expected to end.
    pub fn forget_overtaken(&mut self) {
        self.overtaken.clear();
    }

    #[inline(never)]
    fn begin_resize(&mut self, address: u64, tag: u64) -> Option<B> {
        let evicted = self.overtake(address);
        self.serial += 1;
        let block = self.blocks.remove(address);
        self.set_aside.insert(address, Resize { tag, serial: self.serial, block });
        evicted
    }

    #[inline(never)]
    fn end_resize(&mut self, call: &Call, evict: &mut dyn FnMut(B)) -> OldBlock<B> {
        let (tag, failed) = (u64::from(call.header.tid), call.header.kind == kind::FAILED);
        let address = match call.old_address {
            0 => self.keep_only_latest(tag, evict),
            address => address,
        };
        // A resize that failed never let go of its address. Of the others, the thread's own comes first.
        let is_own = self.set_aside.get(&address).is_some_and(|resize| failed || resize.tag == tag);
        if !is_own && let Some(old) = self.take_overtaken(address, tag..=tag) {
            return old;
        }
        if !is_own && let Some(old) = self.take_overtaken(address, 0..=u64::MAX) {
            return old;
        }
        match self.set_aside.remove(&address).map(|resize| resize.block) {
            Some(Some(block)) if failed => {
                self.blocks.insert(address, block);
                OldBlock::Kept(block)
            }
            Some(Some(block)) => OldBlock::Freed(block),
            Some(None) => OldBlock::Unknown { reused: false },
            None => OldBlock::Unknown { reused: true },
        }
    }

    /// An end that names no address is that of the thread's latest resize, whose address this returns, or
    /// zero. Such resizes do not nest, so the ends of the thread's others were lost. Most succeed.
    fn keep_only_latest(&mut self, tag: u64, evict: &mut dyn FnMut(B)) -> u64 {
        let set_aside = self.set_aside.iter().map(|(address, resize)| (*address, resize.tag, resize.serial));
        let own = set_aside.chain(self.overtaken.keys().copied()).filter(|key| key.1 == tag);
        let Some((address, _, latest)) = own.max_by_key(|key| key.2) else { return 0 };
        let older = self.set_aside.extract_if(|_, resize| resize.tag == tag && resize.serial != latest);
        older.filter_map(|(_, resize)| resize.block).for_each(evict);
        self.overtaken.retain(|key, _| key.1 != tag || key.2 == latest);
        address
    }

    /// The address is in use again. Gives back the block that was set aside there.
    #[inline]
    fn overtake(&mut self, address: u64) -> Option<B> {
        if self.set_aside.is_empty() { None } else { self.overtake_if_set_aside(address) }
    }

    #[inline(never)]
    fn overtake_if_set_aside(&mut self, address: u64) -> Option<B> {
        let resize = self.set_aside.remove(&address)?;
        self.add_overtaken(address, resize);
        resize.block
    }

    #[cold]
    fn add_overtaken(&mut self, address: u64, resize: Resize<B>) {
        if self.overtaken.len() >= MOST_OVERTAKEN {
            let mut serials: Vec<u64> = self.overtaken.keys().map(|key| key.2).collect();
            let median = *serials.select_nth_unstable(MOST_OVERTAKEN / 2).1;
            self.overtaken.retain(|key, _| key.2 >= median);
        }
        self.overtaken.insert((address, resize.tag, resize.serial), resize.block);
    }

    fn take_overtaken(&mut self, address: u64, tags: std::ops::RangeInclusive<u64>) -> Option<OldBlock<B>> {
        let mut found = self.overtaken.range((address, *tags.start(), 0)..=(address, *tags.end(), u64::MAX));
        let key = *found.next_back()?.0;
        Some(self.overtaken.remove(&key)?.map_or(OldBlock::Unknown { reused: true }, OldBlock::Evicted))
    }

    /// Whether a block has this address, or is being resized from it.
    pub fn contains(&self, address: u64) -> bool {
        self.blocks.contains(address) || self.set_aside.contains_key(&address)
    }

    /// Every live block.
    pub fn iter(&self) -> impl Iterator<Item = B> {
        let set_aside = self.set_aside.values().filter_map(|resize| resize.block);
        self.blocks.iter().map(|(_, block)| block).chain(set_aside)
    }

    /// The live blocks that are not being resized.
    pub fn table(&self) -> &Blocks<B> {
        &self.blocks
    }
}
