//! A set of numbers that lie in clusters, such as the addresses of objects.

use std::collections::BTreeMap;

use foldhash::HashMap;

const WORDS: usize = 64;
const SEGMENT: u64 = 64 * WORDS as u64;
const RECENT: usize = 64;

/// It takes a bit for each number in the segments that have any.
#[derive(Clone)]
pub(crate) struct Bitmap {
    /// Boxed, so that growing never holds them twice. The first stays empty, and stands for every missing one.
    #[expect(clippy::vec_box)]
    segments: Vec<Box<[u64; WORDS]>>,
    by_key: HashMap<u64, u32>,
    in_order: BTreeMap<u64, u32>,
    recent: [(u64, u32); RECENT],
}

impl Default for Bitmap {
    fn default() -> Self {
        let (by_key, in_order) = Default::default();
        Self { segments: vec![Box::new([0; WORDS])], by_key, in_order, recent: [(u64::MAX, 0); RECENT] }
    }
}

impl Bitmap {
    #[inline(always)]
    fn find(&mut self, key: u64) -> usize {
        match self.recent[key as usize % RECENT] {
            (known, index) if known == key => index as usize,
            _ => self.look_up(key),
        }
    }

    fn look_up(&mut self, key: u64) -> usize {
        let index = self.by_key.get(&key).copied().unwrap_or(0);
        self.recent[key as usize % RECENT] = (key, index);
        index as usize
    }

    #[cold]
    fn add(&mut self, key: u64) -> usize {
        let index = self.segments.len() as u32;
        self.segments.push(Box::new([0; WORDS]));
        self.by_key.insert(key, index);
        self.in_order.insert(key, index);
        self.recent[key as usize % RECENT] = (key, index);
        index as usize
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    #[inline(always)]
    pub fn contains(&mut self, number: u64) -> bool {
        let segment = self.find(number / SEGMENT);
        self.segments[segment][(number / 64) as usize % WORDS] >> (number % 64) & 1 != 0
    }

    /// Tells whether it is new.
    #[inline(always)]
    pub fn insert(&mut self, number: u64) -> bool {
        let segment = match self.find(number / SEGMENT) {
            0 => self.add(number / SEGMENT),
            found => found,
        };
        let (word, bit) = (&mut self.segments[segment][(number / 64) as usize % WORDS], 1 << (number % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    pub fn remove(&mut self, number: u64) {
        let segment = self.find(number / SEGMENT);
        self.segments[segment][(number / 64) as usize % WORDS] &= !(1 << (number % 64));
    }

    /// Removes `first` and all that are larger. It must start a segment.
    fn clear_from(&mut self, first: u64) {
        self.in_order.range(first / SEGMENT..).for_each(|(_, at)| self.segments[*at as usize].fill(0));
    }

    /// The largest that is no larger than `number`.
    #[inline]
    pub fn floor(&mut self, number: u64) -> Option<u64> {
        let highest = |first: u64, words: &[u64]| {
            let index = words.iter().rposition(|word| *word != 0)?;
            Some(first + 64 * index as u64 + u64::from(words[index].ilog2()))
        };
        let (key, index) = (number / SEGMENT, (number / 64) as usize % WORDS);
        let segment = self.find(key);
        let words = &self.segments[segment];
        highest(number & !63, &[words[index] & (u64::MAX >> (63 - number % 64))])
            .or_else(|| highest(key * SEGMENT, &words[..index]))
            .or_else(|| {
                let mut earlier = self.in_order.range(..key).rev();
                earlier.find_map(|(key, at)| highest(key * SEGMENT, &self.segments[*at as usize][..]))
            })
    }

    /// Where each segment starts, in order.
    pub fn firsts(&self) -> Vec<u64> {
        self.in_order.keys().map(|key| key * SEGMENT).collect()
    }

    /// The numbers of the segment that starts at `first`, in order.
    pub fn batch(&mut self, first: u64) -> impl Iterator<Item = u64> {
        let segment = self.find(first / SEGMENT);
        self.segments[segment].iter().zip((first..).step_by(64)).flat_map(|(&word, first)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|rest| *rest != 0).map(move |rest| first + u64::from(rest.trailing_zeros()))
        })
    }
}

/// A set of addresses that are multiples of 8. Most heaps align to 16, and then it takes a bit for each 16 bytes.
#[derive(Default)]
pub(crate) struct Marks([Bitmap; 2]);

impl Marks {
    #[inline(always)]
    pub fn contains(&mut self, address: u64) -> bool {
        self.0[(address >> 3 & 1) as usize].contains(address >> 4)
    }

    /// Tells whether it is new.
    #[inline(always)]
    pub fn insert(&mut self, address: u64) -> bool {
        self.0[(address >> 3 & 1) as usize].insert(address >> 4)
    }

    pub fn remove(&mut self, address: u64) {
        self.0[(address >> 3 & 1) as usize].remove(address >> 4);
    }

    pub fn clear_from(&mut self, address: u64) {
        self.0.iter_mut().for_each(|it| it.clear_from(address >> 4));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn it_agrees_with_an_ordered_set(
            steps in prop::collection::vec((any::<bool>(), prop_oneof![0..300u64, 0..600_000u64, any::<u64>()]), 1..300),
        ) {
            let (mut ours, mut theirs) = (Bitmap::default(), BTreeSet::new());
            for (adds, number) in steps {
                prop_assert_eq!(ours.floor(number), theirs.range(..=number).next_back().copied());
                prop_assert_eq!(ours.contains(number), theirs.contains(&number));
                if adds {
                    prop_assert_eq!(ours.insert(number >> 1), theirs.insert(number >> 1));
                } else {
                    ours.remove(number >> 1);
                    theirs.remove(&(number >> 1));
                }
            }
            let listed = ours.firsts().into_iter().flat_map(|first| Vec::from_iter(ours.batch(first)));
            prop_assert_eq!(Vec::from_iter(listed), Vec::from_iter(theirs));
        }
    }
}
