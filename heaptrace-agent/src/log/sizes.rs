//! The sizes of the live blocks, in memory of the library's own.

use crate::linux;

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub requested: u64,
    pub usable: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Zero if the slot is empty. The complement is no pointer to the block.
    complement: usize,
    size: Size,
}

/// Open addressing, with linear probing.
pub struct Sizes {
    slots: &'static mut [Slot],
    count: usize,
}

impl Sizes {
    pub const fn new() -> Self {
        Self { slots: &mut [], count: 0 }
    }

    fn home(&self, complement: usize) -> usize {
        (heaptrace_common::mix(0, complement as u64) >> 20) as usize & (self.slots.len() - 1)
    }

    fn place(&self, complement: usize) -> usize {
        let mut at = self.home(complement);
        while ![0, complement].contains(&self.slots[at].complement) {
            at = (at + 1) & (self.slots.len() - 1);
        }
        at
    }

    /// With no memory to grow into, the block's free will be marked as that of an unknown one.
    pub fn insert(&mut self, block: usize, size: Size) {
        if 2 * self.count >= self.slots.len() && self.grow().is_none() {
            return;
        }
        let at = self.place(!block);
        self.count += usize::from(self.slots[at].complement == 0);
        self.slots[at] = Slot { complement: !block, size };
    }

    fn grow(&mut self) -> Option<()> {
        let length = (2 * self.slots.len()).max(1 << 10);
        let memory = linux::allocate(length * size_of::<Slot>())?;
        // SAFETY: the memory is new, and zeros are empty slots.
        let old = core::mem::replace(&mut self.slots, unsafe {
            core::slice::from_raw_parts_mut(memory as _, length)
        });
        for slot in old.iter().filter(|slot| slot.complement != 0) {
            self.slots[self.place(slot.complement)] = *slot;
        }
        if !old.is_empty() {
            // SAFETY: this was the only reference to it.
            unsafe { linux::unmap(old.as_ptr().addr(), size_of_val(old)) };
        }
        Some(())
    }

    pub fn remove(&mut self, block: usize) -> Option<Size> {
        let mask = self.slots.len().checked_sub(1)?;
        let mut hole = self.place(!block);
        let size = (self.slots[hole].complement != 0).then_some(self.slots[hole].size)?;
        self.count -= 1;
        let mut next = (hole + 1) & mask;
        while self.slots[next].complement != 0 {
            if next.wrapping_sub(self.home(self.slots[next].complement)) & mask
                >= next.wrapping_sub(hole) & mask
            {
                (self.slots[hole], hole) = (self.slots[next], next);
            }
            next = (next + 1) & mask;
        }
        self.slots[hole].complement = 0;
        Some(size)
    }
}
