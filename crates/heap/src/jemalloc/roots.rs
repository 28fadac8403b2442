//! The words of a process's zeroed data that may be in the root of jemalloc's tree.

use std::ops::Range;

use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;

use super::may_have_it;

/// Of every node, leaf and descriptor.
pub const ALIGNMENT: u64 = 64;
const MOST_DATA_BYTES: u64 = 64 << 20;
const MOST_CANDIDATES: usize = 4096;
const PAGE: u64 = 4096;

/// The root is nearly all zeros, and so is little of a program's other data.
#[derive(Default)]
pub struct Roots {
    /// For a tree of two levels: the words on pages that have nothing but aligned pointers. On aarch64 mappings lie at the
    /// top of the addresses, so the root's last words are used. Those share a page with other data, after a long run of zeros.
    pub of_short_tree: Vec<u64>,
    /// A tree of three levels uses only the first words of its root, which share a page with other data. These are
    /// the aligned pointers that come just before a long run of zeros.
    pub of_tall_tree: Vec<u64>,
}

impl Roots {
    pub fn find(memory: &dyn Memory) -> Self {
        const USED_WORDS: u64 = 64;
        const LAST_WORDS: usize = 8;
        const LEAST_ZEROS: u64 = 32 << 10;
        let (mut pages, mut of_tall_tree) = (Vec::new(), Vec::new());
        for data in zeroed_data(memory) {
            let (mut last_set, mut ends) = (data.start, Vec::new());
            for run in memory.touched(data.clone()) {
                let all = words(memory, run.clone());
                for (start, page) in (run.start..).step_by(PAGE as usize).zip(all.chunks(PAGE as usize / 8)) {
                    let set = || page.iter().copied().filter(|word| *word != 0);
                    let Some(last) = page.iter().rposition(|word| *word != 0) else { continue };
                    if start >= last_set + LEAST_ZEROS {
                        ends.push(last_set);
                        pages
                            .push(set().take(LAST_WORDS).filter(|word| may_be_node(memory, *word)).collect());
                    }
                    last_set = start + 8 * (last as u64 + 1);
                    if set().all(|word| may_be_node(memory, word)) {
                        pages.push(set().collect::<Vec<_>>());
                    }
                }
            }
            ends.extend((data.end >= last_set + LEAST_ZEROS).then_some(last_set));
            let before = ends.into_iter().flat_map(|end| words(memory, end - 8 * USED_WORDS..end));
            of_tall_tree.extend(before.filter(|word| may_be_node(memory, *word)));
        }
        // An array of blocks looks the same, but is fuller.
        pages.sort_by_key(Vec::len);
        Self { of_short_tree: some_of(pages.concat()), of_tall_tree: some_of(of_tall_tree) }
    }
}

fn some_of(mut words: Vec<u64>) -> Vec<u64> {
    words.truncate(MOST_CANDIDATES);
    words.sort_unstable();
    words.dedup();
    words
}

/// It begins on the last page that the file's own data has.
fn zeroed_data(memory: &dyn Memory) -> impl Iterator<Item = Range<u64>> {
    let is_data = |[data, zeroed]: &&[Mapping; 2]| {
        may_have_it(data) && data.writable && !data.shared && zeroed.inode == 0 && zeroed.start == data.end
    };
    let page = memory.machine().page_size;
    let pairs = memory.mappings().array_windows().filter(is_data);
    pairs.map(move |[_, it]| it.start - page..it.end.min(it.start + MOST_DATA_BYTES))
}

pub fn may_be_node(memory: &dyn Memory, address: u64) -> bool {
    address.is_multiple_of(ALIGNMENT)
        && memory.mapping_at(address).is_some_and(|mapping| mapping.inode == 0 && mapping.writable)
}

pub fn words(memory: &dyn Memory, range: Range<u64>) -> Vec<u64> {
    let mut words = vec![0; (range.end - range.start) as usize / 8];
    let read = memory.read(range.start, bytemuck::cast_slice_mut(&mut words));
    words.truncate(read / 8);
    words
}
