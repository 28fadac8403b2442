//! Objects on V8's heap. The collector may move one at any moment, so each is checked by its type.

use super::layout::{ITEMS, LENGTH, MAP_TYPE};
use crate::runtime::peek::Peek;

/// A pointer to an object is its address plus one.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    memory: &'a Peek<'a>,
    pub pointer: u64,
    pub kind: u16,
}

/// The number in a word that is no pointer.
pub fn small_integer(word: u64) -> Option<i32> {
    (word & 1 == 0).then_some((word >> 32) as i32)
}

impl<'a> Object<'a> {
    pub fn at(pointer: u64, memory: &'a Peek) -> Option<Self> {
        const WEAK: u64 = 2;
        let tagged = |word: &u64| word & 5 == 1;
        let pointer = Some(pointer).filter(tagged)? & !WEAK;
        // While the collector runs, an object that has moved has its new address here, with no tag.
        let (pointer, map) = match memory.word(pointer - 1, 0)? {
            map if tagged(&map) => (pointer, map),
            moved => (moved.checked_add(1).filter(tagged)?, memory.word(moved, 0).filter(tagged)?),
        };
        Some(Self { memory, pointer, kind: memory.get(map - 1, MAP_TYPE)? })
    }

    pub fn of(self, kind: u16) -> Option<Self> {
        (self.kind == kind).then_some(self)
    }

    pub fn word(self, offset: u64) -> Option<u64> {
        self.memory.word(self.pointer - 1, offset)
    }

    pub fn int(self, offset: u64) -> Option<u32> {
        self.memory.get(self.pointer - 1, offset)
    }

    pub fn integer(self, offset: u64) -> Option<i32> {
        small_integer(self.word(offset)?)
    }

    pub fn field(self, offset: u64) -> Option<Self> {
        Self::at(self.word(offset)?, self.memory)
    }

    pub fn length(self) -> Option<u64> {
        self.integer(LENGTH)?.try_into().ok()
    }

    /// The offset of an array's item.
    pub fn item(self, index: u64) -> Option<u64> {
        (index < self.length()?).then(|| ITEMS + 8 * index)
    }

    /// The contents of an array of bytes, which begin at `offset`.
    pub fn bytes(self, offset: u64) -> Option<Vec<u8>> {
        self.memory.bytes((self.pointer - 1).checked_add(offset)?, self.length()?)
    }

    pub fn is_string(self) -> bool {
        self.kind < 128
    }

    /// A string's UTF-16 units.
    pub fn units(self) -> Option<Vec<u16>> {
        const MOST_UNITS: u32 = 64 << 20;
        const CHUNK: u64 = 1 << 20;
        const ONE_BYTE: u16 = 8;
        /// An external string of this kind does not hold the address of its characters.
        const UNCACHED: u16 = 16;
        let length = |string: Self| {
            string.is_string().then(|| string.int(12))?.filter(|it| *it <= MOST_UNITS).map(u64::from)
        };
        let (mut units, mut pending) = (Vec::new(), vec![(self, 0, length(self)?)]);
        // A string is a tree of others, and a tree that is read while it changes may have a loop.
        for _ in 0..1 << 16 {
            let Some((string, from, to)) = pending.pop() else { return Some(units) };
            length(string).filter(|length| to <= *length)?;
            let start = match string.kind & 7 {
                _ if from >= to => continue,
                0 => string.pointer - 1 + 16,
                2 if string.kind & UNCACHED == 0 => string.word(24)?,
                1 => {
                    let first = string.field(16)?;
                    let split = length(first)?;
                    pending.push((string.field(24)?, from.saturating_sub(split), to.saturating_sub(split)));
                    pending.push((first, from, to.min(split)));
                    continue;
                }
                slice @ (3 | 5) => {
                    let offset = if slice == 3 { string.integer(24)?.try_into().ok()? } else { 0 };
                    pending.push((string.field(16)?, from + offset, to + offset));
                    continue;
                }
                _ => return None,
            };
            let width = if string.kind & ONE_BYTE == 0 { 2 } else { 1 };
            for at in (from..to).step_by(CHUNK as usize) {
                let bytes =
                    self.memory.bytes(start.checked_add(at * width)?, (to - at).min(CHUNK) * width)?;
                let unit = |bytes: &[u8]| u16::from_le_bytes([bytes[0], *bytes.get(1).unwrap_or(&0)]);
                units.extend(bytes.chunks(width as usize).map(unit));
            }
        }
        None
    }

    /// Empty for what is no string.
    pub fn text(self) -> Option<String> {
        const MOST_UNITS: usize = 1024;
        let units = if self.is_string() { self.units()? } else { Vec::new() };
        let cut = if units.len() > MOST_UNITS { "…" } else { "" };
        Some(String::from_utf16_lossy(&units[..units.len().min(MOST_UNITS)]) + cut)
    }
}
