//! Dictionaries, and the attributes of objects, which are dictionaries or share their keys with one.

use std::rc::Rc;

use heaptrace_os::process::contents;

use super::classes::{Base, Class, Dict};
use super::references::note_length;
use super::{NAMESPACE, OBJECT, PythonHeap, refer};
use crate::census::{Context, Object, Segment, Step, Visitor};
use crate::reader::Reader;

const USED: u64 = 16;
const KEYS: u64 = 32;
const VALUES: u64 = 40;
/// With more attributes than this, an object is being used as a dictionary, and their names are data.
const MOST_ATTRIBUTES: u64 = 256;
/// With `--show-contents`, a path has the keys of a dictionary that is no larger than this.
const MOST_KEYS_SHOWN: u64 = 64;
const MOST_NAMES_KNOWN: usize = 1 << 18;
const LONGEST_NAME: u64 = 120;
/// Of a table that keeps being replaced.
const TRIES: usize = 10;

/// A `PyDictKeysObject`.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    address: u64,
    is_shared: bool,
    bytes: u64,
    /// Where the first entry has its key. Its value follows.
    first_key: u64,
    entry_size: u64,
    pub entries: u64,
    /// How many more fit.
    spare: u64,
}

impl Keys {
    fn read(reader: &mut Reader, address: u64, minor: u8) -> Option<Self> {
        let (slots, indexes, header, entry_size, counts) = if minor >= 11 {
            let [slots, indexes, kind] = reader
                .array(address.checked_add(8)?)
                .filter(|[slots, indexes, _]| *slots < 36 && indexes.wrapping_sub(*slots) <= 3)?;
            (1u64 << slots, 1u64 << indexes, 32, if kind == 0 { 24 } else { 16 }, 16)
        } else {
            let slots = reader.field(address, 8).filter(|it| it.is_power_of_two() && *it < 1 << 36)?;
            let width = [1u64, 2, 4].into_iter().find(|width| slots < 1 << (8 * width)).unwrap_or(8);
            (slots, (slots * width).max(8), 40, 24, 24)
        };
        let (room, count) = (slots * 2 / 3, reader.word(address).filter(|count| *count != 0)?);
        let (spare, entries) = (reader.field(address, counts)?, reader.field(address, counts + 8)?);
        let first_key = address.checked_add(header + indexes + entry_size - 16).filter(|it| *it < 1 << 60)?;
        let keys = Self {
            address,
            is_shared: count != 1,
            bytes: header + indexes + room * entry_size,
            first_key,
            entry_size,
            entries,
            spare,
        };
        (entries <= room && spare <= room).then_some(keys)
    }

    pub fn key_slot(&self, index: u64) -> u64 {
        self.first_key + index * self.entry_size
    }
}

impl PythonHeap<'_> {
    pub(super) fn keys_of(&self, reader: &mut Reader, dict: u64) -> Option<Keys> {
        let keys = reader.field(dict, KEYS)?;
        Keys::read(reader, keys, self.layout.minor)
    }

    /// The text of a short string.
    pub(super) fn text(&mut self, context: &mut Context, address: u64, longest: u64) -> Option<String> {
        self.is(context, address, Base::Str).then_some(())?;
        let (length, [state]) = (context.reader.field(address, 16)?, context.reader.array(address + 32)?);
        let (width, is_compact, is_ascii) =
            (usize::from(state >> 2 & 7), state & 0x20 != 0, state & 0x40 != 0);
        let start = if is_ascii { self.offsets.ascii_bytes } else { self.offsets.unicode_bytes };
        (is_compact && length <= longest && [1, 2, 4].contains(&width)).then_some(())?;
        let bytes = context.reader.bytes(address + u64::from(start), length as usize * width);
        let letter = |unit: &[u8]| {
            char::from_u32(unit.iter().rev().fold(0, |code, byte| code << 8 | u32::from(*byte)))
        };
        bytes.chunks(width).map(letter).collect()
    }

    /// The values of those entries whose keys are short strings.
    pub(super) fn entries(&mut self, context: &mut Context, dict: u64, most: u64) -> Vec<(String, u64)> {
        let Some(keys) = self.keys_of(&mut context.reader, dict) else { return Vec::new() };
        let entry = |index| {
            let (key, value) =
                (context.reader.word(keys.key_slot(index))?, context.reader.word(keys.key_slot(index) + 8)?);
            Some((self.text(context, key, 4 * LONGEST_NAME).filter(|_| value != 0)?, value))
        };
        (0..keys.entries.min(most)).filter_map(entry).collect()
    }

    /// `.name`, if the string can be a variable's name.
    pub(super) fn attribute(&mut self, context: &mut Context, before: Step, key: u64) -> Option<Step> {
        let segment = self.names.get(&key).copied().or_else(|| {
            // The names in a program's code are interned, and keys that came from its input are not.
            let is_interned =
                context.reader.array(key.wrapping_add(32)).is_some_and(|[state]| state & 3 != 0);
            let is_name = |it: &String| {
                it.starts_with(|it: char| !it.is_numeric())
                    && it.chars().all(|it| it.is_alphanumeric() || it == '_')
            };
            let name = (is_interned && self.names.len() < MOST_NAMES_KNOWN)
                .then(|| self.text(context, key, LONGEST_NAME))?
                .filter(is_name)?;

            Some(
                *self
                    .names
                    .entry(key)
                    .or_insert(context.labels.segment(Segment::Field(format!(".{name}").into()))),
            )
        })?;
        Some(context.labels.extend(before, segment))
    }

    /// A table is replaced as it fills up, and the old one is freed at once.
    pub(super) fn of_dict(
        &mut self,
        context: &mut Context,
        object: &Object,
        is_namespace: bool,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let dict = object.address;
        for tries_left in (0..TRIES).rev() {
            let (length, values) = (context.reader.field(dict, USED)?, context.reader.field(dict, VALUES)?);
            // A new table is in place before it is filled.
            let keys = self
                .keys_of(&mut context.reader, dict)
                .filter(|keys| keys.entries >= length / 2 || tries_left == 0);
            if keys.is_none() && length >= super::MANY {
                context.reader.wait(TRIES - tries_left);
            }
            if let Some(keys) = keys {
                let is_module = self.modules.contains(&dict);
                let is_named = is_namespace && (length <= MOST_ATTRIBUTES || is_module);
                self.of_entries(context, keys, values, is_named, length, visitor);
            }
            if keys.is_none_or(|keys| keys.entries >= super::MANY) {
                context.reader.forget_page(dict + KEYS);
            }
            let Some(keys) =
                keys.filter(|it| tries_left == 0 || context.reader.field(dict, KEYS) == Some(it.address))
            else {
                context.reader.forget();
                continue;
            };
            if !keys.is_shared && !self.is_static(keys.address) {
                self.own(context, visitor, dict + KEYS, keys.address, keys.bytes);
            }
            if values != 0 {
                self.own_values(context, values, keys, visitor);
            }
            if !is_namespace || (length > MOST_ATTRIBUTES && !self.modules.contains(&dict)) {
                note_length(visitor, object, length);
            }
            return Some(());
        }
        context.changed += 1;
        None
    }

    /// `values` is zero if they lie with their keys.
    fn of_entries(
        &mut self,
        context: &mut Context,
        keys: Keys,
        values: u64,
        is_named: bool,
        length: u64,
        visitor: &mut Visitor,
    ) {
        let first_value = values.wrapping_add(if self.layout.minor >= 13 { 8 } else { 0 });
        let shows_keys = contents::are_shown() && length <= MOST_KEYS_SHOWN && visitor.is_near();
        for index in 0..keys.entries {
            let slot =
                if values == 0 { keys.key_slot(index) + 8 } else { first_value.wrapping_add(8 * index) };
            let (Some(key), Some(value)) =
                (context.reader.word(keys.key_slot(index)), context.reader.word(slot))
            else {
                if context.reader.memory.mapping_at(slot).is_none() {
                    context.unread += keys.entry_size * (keys.entries - index);
                    break;
                }
                context.unread += keys.entry_size;
                continue;
            };
            if value == 0 {
                continue;
            }
            let name = is_named.then(|| self.attribute(context, Step::SAME, key)).flatten();
            let shown =
                (shows_keys && name.is_none()).then(|| self.text(context, key, LONGEST_NAME)).flatten();
            let step =
                name.or(shown.map(|key| context.labels.step(Segment::Field(format!("[{key:?}]").into()))));
            refer(visitor, 0, key, OBJECT, if name.is_some() { Step::INSIDE } else { Step::SAME });
            refer(visitor, slot, value, OBJECT, step.unwrap_or(Step::ELEMENT));
        }
    }

    /// Counts an array of values whose keys are shared, unless it lies in its object.
    fn own_values(
        &mut self,
        context: &mut Context,
        values: u64,
        keys: Keys,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let room = 8 * (keys.entries + keys.spare);
        match self.layout.minor {
            ..=10 => self.own(context, visitor, 0, values, room)?,
            11 | 12 => {
                let [prefix] = context.reader.array(values.wrapping_sub(1))?;
                self.own(context, visitor, 0, values.wrapping_sub(prefix.into()), u64::from(prefix) + room);
            }
            _ => match context.reader.array(values)? {
                [capacity, _, 0] => self.own(context, visitor, 0, values, inline_size(capacity))?,
                _ => return None,
            },
        }
        Some(())
    }

    /// The attributes of an instance.
    #[inline]
    pub(super) fn of_attributes(
        &mut self,
        context: &mut Context,
        object: &Object,
        class: &Class,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let address = object.address;
        let (slot, has_inline_values) = match class.dict {
            Dict::None => return None,
            Dict::At(offset @ 0..) => (address.wrapping_add_signed(offset), false),
            Dict::At(offset) => {
                ((object.start + object.bytes).next_multiple_of(8).wrapping_add_signed(offset), false)
            }
            Dict::Managed { has_inline_values } => (address.wrapping_sub(24), has_inline_values),
        };
        let (dict, is_managed) = (context.reader.word(slot)?, matches!(class.dict, Dict::Managed { .. }));
        let (values, mut room) = match self.layout.minor {
            11 if is_managed && dict == 0 => (context.reader.word(address.wrapping_sub(32))?, u64::MAX),
            12 if is_managed && dict & 1 != 0 => (dict.wrapping_add(1), u64::MAX),
            _ if has_inline_values && dict == 0 => match context.reader.array(address + class.size)? {
                [capacity, _, _, 1] => (address + class.size + 8, capacity.into()),
                _ => return None,
            },
            _ => {
                // Objects that share a module's dictionary do not hold it.
                let is_held =
                    dict != address && (class.base == Base::Module || !self.modules.contains(&dict));
                refer(visitor, slot, if is_held { dict } else { 0 }, NAMESPACE, Step::SAME);
                return Some(());
            }
        };
        let shared =
            context.reader.field(class.address, self.layout.type_cached_keys).filter(|_| values != 0)?;
        let keys = Keys::read(&mut context.reader, shared, self.layout.minor)?;
        if !has_inline_values {
            self.own_values(context, values, keys, visitor);
        }
        room = room.min(keys.entries);
        for (slot, step) in
            (0..room).map(|index| values.wrapping_add(8 * index)).zip(self.shared_names(context, keys).iter())
        {
            refer(visitor, slot, context.reader.word(slot)?, OBJECT, *step);
        }
        Some(())
    }

    #[inline]
    fn shared_names(&mut self, context: &mut Context, keys: Keys) -> Rc<[Step]> {
        if let Some(known) = self.shared_keys.get(&keys.address).filter(|it| it.len() as u64 >= keys.entries)
        {
            return known.clone();
        }
        let name = |index| {
            let key = context.reader.word(keys.key_slot(index));
            key.and_then(|key| self.attribute(context, Step::SAME, key)).unwrap_or(Step::ELEMENT)
        };
        let names: Rc<[Step]> = (0..keys.entries.min(MOST_ATTRIBUTES)).map(name).collect();
        self.shared_keys.insert(keys.address, names.clone());
        names
    }
}

/// From 3.13, of an array of values with its header and its order of insertion.
pub(super) fn inline_size(capacity: u8) -> u64 {
    8 * (u64::from(capacity) + 1) + u64::from(capacity).next_multiple_of(8)
}
