//! Reads what gives names: strings, functions, scripts and scopes. None of it is counted here.

use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::FixedState;

use super::build::Build;
use crate::reader::{PAGE, Reader};

pub(super) const LENGTH: u64 = 8;
pub(super) const ITEMS: u64 = 16;
pub(super) const FIRST_NON_STRING: u16 = 128;
const LONGEST_NAME: u64 = 1024;
/// From this many variables on, a scope has their names in a hash table.
const HASHED: u64 = 75;

/// An object, with its instance type.
#[derive(Clone, Copy)]
pub(super) struct Value {
    pub start: u64,
    pub kind: u16,
}

/// The number in a word that is no pointer.
#[inline(always)]
pub(super) fn small_integer(word: u64) -> Option<u64> {
    (word as u32 == 0 && word >> 63 == 0).then_some(word >> 32)
}

impl Value {
    /// An object that the collector has just moved has its new address in place of its map.
    #[inline]
    pub fn at(reader: &mut Reader, word: u64) -> Option<Self> {
        let start = Some(word).filter(|it| it & 5 == 1)? & !3;
        let (start, map) = match reader.long(start, 0)? {
            map if map & 7 == 1 => (start, map),
            moved => (moved, reader.long(moved, 0).filter(|it| it & 7 == 1)?),
        };
        Some(Self { start, kind: reader.short(map - 1, 12)? })
    }

    #[inline]
    pub fn field(self, reader: &mut Reader, offset: u64) -> Option<Self> {
        let word = reader.long(self.start, offset)?;
        Self::at(reader, word)
    }

    #[inline]
    pub fn integer(self, reader: &mut Reader, offset: u64) -> Option<u64> {
        small_integer(reader.long(self.start, offset)?)
    }

    pub fn of(self, kind: u16) -> Option<Self> {
        (self.kind == kind).then_some(self)
    }

    /// Of a string that is in one piece: where its characters are, how many there are, and the bytes of each.
    pub fn characters(mut self, reader: &mut Reader) -> Option<(u64, u64, u64)> {
        const UNCACHED: u16 = 16;
        let (length, mut skipped) = (u64::from(reader.int(self.start, 12)?), 0);
        for _ in 0..4 {
            let width = if self.kind & 8 == 0 { 2 } else { 1 };
            let start = match self.kind & 7 {
                _ if self.kind >= FIRST_NON_STRING => break,
                0 => self.start + 16,
                2 if self.kind & UNCACHED == 0 => reader.long(self.start, 24)?,
                // Its resource has a table of functions, and then the address.
                2 => reader.long(self.start, 16).and_then(|resource| reader.long(resource, 8))?,
                form => {
                    skipped += if form == 3 { self.integer(reader, 24)? } else { 0 };
                    self = self
                        .field(reader, 16)
                        .filter(|it| reader.int(it.start, 12).is_some_and(|its| u64::from(its) >= length))?;
                    continue;
                }
            };
            return Some((start.wrapping_add(skipped * width), length, width));
        }
        None
    }

    /// Calls `each` with the low byte of each character of a string that is in one piece.
    #[inline]
    pub fn each_character(self, reader: &mut Reader, mut each: impl FnMut(u8)) {
        let Some((mut at, length, width)) = self.characters(reader) else { return };
        let end = at.saturating_add(length * width);
        while at < end
            && let Some(bytes) = reader.rest_of_page(at)
        {
            bytes[..bytes.len().min((end - at) as usize)]
                .iter()
                .step_by(width as usize)
                .for_each(|it| each(*it));
            at += PAGE - at % PAGE;
        }
    }

    pub fn text(self, reader: &mut Reader) -> Option<String> {
        self.text_within(reader, 0)
    }

    fn text_within(self, reader: &mut Reader, depth: usize) -> Option<String> {
        let Some((start, length, width)) = self.characters(reader) else {
            let is_pair = self.kind < FIRST_NON_STRING && self.kind & 7 == 1 && depth < 8;
            return [16, 24]
                .into_iter()
                .map(|it| self.field(reader, it).filter(|_| is_pair)?.text_within(reader, depth + 1))
                .collect();
        };
        let bytes = reader.bytes(start, (length.min(LONGEST_NAME) * width) as usize);
        let units = Vec::from_iter(
            bytes.chunks(width as usize).map(|it| u16::from_le_bytes([it[0], *it.get(1).unwrap_or(&0)])),
        );
        Some(String::from_utf16_lossy(&units))
    }
}

/// What V8 knows of a function's or a block's variables.
pub(super) struct Scope {
    info: Value,
    pub count: u64,
    flags: u32,
    first_name: u64,
}

impl Scope {
    pub fn new(build: &Build, reader: &mut Reader, info: Value) -> Option<Self> {
        let flags = reader.long(info.of(build.scope_info)?.start, 8)?;
        // They were a small integer at first, which lies in the upper half.
        let flags = if flags as u32 != 0 { flags as u32 } else { (flags >> 32) as u32 };
        // In later versions a module's has a number before the names.
        let first_name = 8 + 8 * build.scope_first_name;
        let count = info.integer(reader, 24).filter(|it| *it < 1 << 24)?;
        let is_longer = count > 0 && info.integer(reader, first_name).is_some();
        Some(Self { info, count, flags, first_name: first_name + if is_longer { 8 } else { 0 } })
    }

    /// Where the fields begin that follow the variables.
    fn rest(&self) -> u64 {
        self.first_name
            + 8 * (self.count
                + if self.count < HASHED { self.count } else { 1 }
                + u64::from(self.flags >> 10 & 1))
    }

    /// As far as its size is known.
    pub fn bytes(&self) -> u64 {
        self.rest() + 24
    }

    /// Its context has one more slot, for the name of a function expression.
    pub fn has_own_name_in_context(&self) -> bool {
        self.flags >> 12 & 3 == 2
    }

    /// The characters of the script that it covers.
    pub fn span(&self, build: &Build, reader: &mut Reader) -> Option<[u64; 2]> {
        let names = 2 * u64::from(self.flags >> 12 & 3 != 0) + u64::from(self.flags >> 14 & 1);
        let at = if build.has_positions_first() { 32 } else { self.rest() + 8 * names };
        Some([self.info.integer(reader, at)?, self.info.integer(reader, at + 8)?])
    }

    /// In the order of their slots.
    pub fn names(&self, reader: &mut Reader) -> Vec<Option<String>> {
        let name = |reader: &mut Reader, holder: Value, at| holder.field(reader, at)?.text(reader);
        if self.count < HASHED {
            return (0..self.count)
                .map(|index| name(reader, self.info, self.first_name + 8 * index))
                .collect();
        }
        let (mut names, table) = (vec![None; self.count as usize], self.info.field(reader, self.first_name));
        for (table, index) in table
            .and_then(|it| Some((it, it.integer(reader, LENGTH)?)))
            .into_iter()
            .flat_map(|(it, length)| (3..length).step_by(2).map(move |index| (it, index)))
        {
            let at = ITEMS + 8 * index;
            if let Some(slot) = table.integer(reader, at + 8).and_then(|it| names.get_mut(it as usize)) {
                *slot = name(reader, table, at);
            }
        }
        names
    }

    fn function_name(&self, reader: &mut Reader) -> Option<String> {
        let has_own = self.flags >> 12 & 3 != 0;
        let inferred = (self.flags >> 14 & 1 != 0).then_some(self.rest() + if has_own { 16 } else { 0 });
        has_own
            .then_some(self.rest())
            .into_iter()
            .chain(inferred)
            .find_map(|at| self.info.field(reader, at)?.text(reader).filter(|it| !it.is_empty()))
    }
}

impl Build {
    fn has_positions_first(&self) -> bool {
        self.scope_first_name > 3
    }

    /// Which of its object's fields a property is, by its details.
    pub(super) fn field_index(&self, details: u32) -> u64 {
        ((details & self.field_index_mask) >> (self.field_index_shift & 31) & 1023).into()
    }

    /// The character of its script at which a function begins.
    pub(super) fn start_of(&self, reader: &mut Reader, shared: Value) -> Option<u64> {
        match shared.field(reader, self.shared_name).and_then(|it| Scope::new(self, reader, it)) {
            Some(scope) => scope.span(self, reader).map(|[start, _]| start),
            None => {
                let data = shared.field(reader, 8).filter(|it| {
                    self.classes.get(&it.kind).is_some_and(|it| it.starts_with("UncompiledData"))
                })?;
                reader.int(data.start, 16).map(u64::from)
            }
        }
    }

    pub(super) fn is_function(&self, kind: u16) -> bool {
        /// Classes and built-in constructors have types of their own.
        const KINDS: u16 = 17;
        kind.wrapping_sub(self.first_function) < KINDS
    }

    pub(super) fn is_context(&self, kind: u16) -> bool {
        (self.first_context..=self.last_context).contains(&kind)
    }

    /// What all the closures of a function share.
    pub(super) fn shared_of(&self, reader: &mut Reader, function: Value) -> Option<Value> {
        Some(function)
            .filter(|it| self.is_function(it.kind))?
            .field(reader, self.function_shared)?
            .of(self.shared)
    }

    pub(super) fn function_name(&self, reader: &mut Reader, shared: Value) -> Option<String> {
        let holder = shared.field(reader, self.shared_name)?;
        match Scope::new(self, reader, holder) {
            Some(scope) => scope.function_name(reader),
            None => holder.text(reader).filter(|it| !it.is_empty()),
        }
    }

    pub(super) fn script_of(&self, reader: &mut Reader, shared: Value) -> Option<Value> {
        // Under a debugger, and with coverage, older versions have another object in between.
        let script = shared.field(reader, self.shared_script)?;
        script.of(self.script).or_else(|| script.field(reader, 24)?.of(self.script))
    }
}

/// The words of the scripts' sources. A property whose name is none of them was made from data, which no report shows.
#[derive(Default)]
pub(super) struct Vocabulary(HashSet<u64>);

impl Vocabulary {
    const MOST_WORDS: usize = 1 << 19;

    fn is_in_word(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
    }

    pub fn add(&mut self, reader: &mut Reader, source: Value) {
        let mut word = Vec::new();
        source.each_character(reader, |byte| {
            if Self::is_in_word(byte) {
                word.push(byte);
            } else if !word.is_empty() {
                self.0.extend(
                    (self.0.len() < Self::MOST_WORDS).then(|| FixedState::default().hash_one(&word[..])),
                );
                word.clear();
            }
        });
    }

    pub fn has(&self, name: &str) -> bool {
        !name.starts_with(char::is_numeric)
            && self.0.contains(&FixedState::default().hash_one(name.trim_start_matches('#').as_bytes()))
    }
}
