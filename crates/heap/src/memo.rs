//! A map for the few keys that are asked for again and again, as the classes of a heap are.

use std::hash::Hash;

use foldhash::HashMap;

const RECENT_BITS: u32 = 10;

pub(crate) trait Key: Copy + Eq + Hash {
    /// Alike keys should differ in it.
    fn bits(self) -> u64;
}

impl Key for u64 {
    #[inline(always)]
    fn bits(self) -> u64 {
        self
    }
}

/// The last answers are kept where one multiplication finds them.
pub(crate) struct Memo<K, V> {
    recent: Box<[Option<(K, V)>; 1 << RECENT_BITS]>,
    all: HashMap<K, V>,
}

impl<K: Key, V: Copy> Default for Memo<K, V> {
    fn default() -> Self {
        Self { recent: Box::new([None; 1 << RECENT_BITS]), all: HashMap::default() }
    }
}

impl<K: Key, V: Copy> Memo<K, V> {
    #[inline(always)]
    fn place(key: K) -> usize {
        (key.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize
    }

    #[inline(always)]
    pub fn get(&mut self, key: K) -> Option<V> {
        match self.recent[Self::place(key)] {
            Some((known, value)) if known == key => Some(value),
            _ => self.look_up(key),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, key: K) -> Option<V> {
        let value = *self.all.get(&key)?;
        self.recent[Self::place(key)] = Some((key, value));
        Some(value)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.recent[Self::place(key)] = Some((key, value));
        self.all.insert(key, value);
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}
