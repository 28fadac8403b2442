//! The pages of V8's heaps. The main thread and each worker have an isolate, with a heap of its own.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::census::MOVING;
use crate::reader::Reader;

/// Each page starts at a multiple of this. One with a large object is longer.
const ALIGNMENT: u64 = 256 << 10;
/// The flags of the two halves of the young generation.
const YOUNG: u64 = 0x18;
const RECENT: usize = 256;

struct Page {
    /// The address of its `Heap`. Zero for the constants that all isolates share.
    heap: u64,
    bytes: u64,
    is_young: bool,
}

/// Where a page's description has its size, its heap and its first object, in words. In newer versions it lies apart.
const FORMS: [(bool, u64, [u64; 3]); 3] =
    [(false, 1, [0, 2, 3]), (false, 0, [2, 3, 4]), (true, 0, [6, 8, 9])];

fn page(reader: &mut Reader, start: u64) -> Option<Page> {
    page_in(|base, offset| reader.long(base, offset), start)
}

fn page_in(mut word: impl FnMut(u64, u64) -> Option<u64>, start: u64) -> Option<Page> {
    FORMS.into_iter().find_map(|(is_apart, flags, words)| {
        let description = if is_apart { word(start, 8)? } else { start };
        let [bytes, heap, first] = words.map(|it| word(description, 8 * it));
        let (bytes, header) = (bytes.filter(|it| (4096..1 << 40).contains(it))?, first?.checked_sub(start)?);
        let is_young = word(start, 8 * flags)? & YOUNG != 0;
        // Where the description lies apart, the older forms find an object's fields in its place. Pointers there are odd.
        let is_header = (16..bytes.min(32 << 10)).contains(&header) && header % 8 == 0;
        is_header.then_some(Page { heap: heap?, bytes, is_young })
    })
}

pub(crate) struct Isolate {
    pub(super) address: u64,
    pub(super) heap: u64,
    /// Of its pages. For a core, their size.
    pub resident_bytes: u64,
}

/// The largest comes first.
pub(crate) fn isolates(reader: &mut Reader) -> Vec<Isolate> {
    let (memory, mut heaps) = (reader.memory, BTreeMap::<u64, u64>::new());
    for mapping in memory
        .mappings()
        .iter()
        .filter(|it| it.inode == 0 && it.writable && !it.shared && it.path.as_os_str() != "[heap]")
    {
        let runs = memory.touched(mapping.range());
        let touched = |start: u64, end: u64| {
            let within =
                runs[runs.partition_point(|run| run.end <= start)..].iter().take_while(|run| run.start < end);
            within.map(|run| run.end.min(end) - run.start.max(start)).sum::<u64>()
        };
        let mut next = 0;
        for start in runs
            .iter()
            .flat_map(|run| run.start.div_ceil(ALIGNMENT)..run.end.div_ceil(ALIGNMENT))
            .map(|it| it * ALIGNMENT)
        {
            if let Some(Page { heap: heap @ 1.., bytes, .. }) =
                (start >= next).then(|| page(reader, start)).flatten()
            {
                next = start + bytes;
                *heaps.entry(heap).or_default() += touched(start, next);
            }
        }
    }
    // A heap is a field of its isolate, and points back to it.
    let isolate = |(heap, resident_bytes): (u64, u64)| {
        let mut words = (0..64).filter_map(|index| reader.long(heap, 8 * index));
        let address = words.find(|it| (4 << 10..128 << 10).contains(&heap.wrapping_sub(*it)))?;
        Some(Isolate { address, heap, resident_bytes })
    };
    let mut isolates = Vec::from_iter(heaps.into_iter().filter_map(isolate));
    isolates.sort_by_key(|it| std::cmp::Reverse(it.resident_bytes));
    isolates
}

#[derive(Clone, Copy, PartialEq)]
enum Age {
    Young,
    Old,
    /// Of another heap, or of the constants.
    Foreign,
    NoPage,
}

/// Those of one heap, as they have been since its last collection.
pub(super) struct Pages {
    heap: u64,
    pub is_blind: bool,
    known: HashMap<u64, Age>,
    recent: Box<[(u64, Age); RECENT]>,
    collections: (u8, u32),
}

impl Pages {
    pub fn new(heap: u64, is_blind: bool) -> Self {
        Self {
            heap,
            is_blind,
            known: HashMap::default(),
            recent: Box::new([(0, Age::NoPage); RECENT]),
            collections: (0, 0),
        }
    }

    /// The address that the census is to have for a word. Zero unless it is a strong pointer into the heap.
    #[inline(always)]
    pub fn tag(&mut self, reader: &mut Reader, word: u64) -> u64 {
        if word & 7 != 1 || word >> 47 != 0 {
            return 0;
        }
        let (number, address) = (word / ALIGNMENT, word - 1);
        let age = match self.recent[number as usize % RECENT] {
            (known, age) if known == number && self.collections == reader.collections() => age,
            _ => self.look_up(reader, number),
        };
        match age {
            Age::Young if !self.is_blind => address | MOVING,
            Age::Young | Age::Old => address,
            // A collection may have given the page back since the word was read.
            Age::NoPage if reader.has_moved => address | MOVING,
            Age::NoPage | Age::Foreign => 0,
        }
    }

    #[cold]
    fn look_up(&mut self, reader: &mut Reader, number: u64) -> Age {
        if self.collections != reader.collections() || self.known.len() > 1 << 20 {
            self.collections = reader.collections();
            self.known.clear();
            self.recent.fill((0, Age::NoPage));
            reader.forget();
        }
        let age = *self.known.entry(number).or_insert_with(|| match page(reader, number * ALIGNMENT) {
            Some(Page { heap, .. }) if heap != self.heap => Age::Foreign,
            Some(Page { is_young, .. }) => {
                if is_young {
                    Age::Young
                } else {
                    Age::Old
                }
            }
            None => Age::NoPage,
        });
        self.recent[number as usize % RECENT] = (number, age);
        age
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_object_that_points_to_its_neighbour_is_no_description() {
        let (start, apart, heap, map) = (1 << 41, 1 << 42, 1 << 43, (1 << 44) + 1);
        let of_page = (start..).step_by(8).zip([0x2_0018, apart, map, start + 49, 0]);
        let description = [(apart + 48, ALIGNMENT), (apart + 64, heap), (apart + 72, start + 16)];
        let words = BTreeMap::from_iter(of_page.chain(description));
        let found = page_in(|base, offset| words.get(&(base + offset)).copied(), start).unwrap();
        assert_eq!((found.heap, found.bytes, found.is_young), (heap, ALIGNMENT, true));
    }
}
