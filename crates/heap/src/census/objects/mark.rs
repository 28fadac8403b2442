//! Marks every block with the way by which it is reached. Blocks that are reached alike share one
//! path, so a mark costs no more than the tag that it replaces.

use std::collections::VecDeque;
use std::mem::discriminant;

use foldhash::HashMap;
use heaptrace_os::prefetch::prefetch;

use super::graph::{Edge, Lists, Node, TAG, is_leaf};
use super::roots::Root;
use crate::census::work::Progress;

/// The tag holds a path, no longer a bucket.
pub(super) const MARKED: u32 = 1 << 31;
/// Blocks are visited this many at a time, so that their cache misses overlap.
const BATCH: usize = 128;
/// How far ahead in the queue lists of edges are fetched.
const AHEAD: usize = 16;
const RECENT: usize = 1024;
/// A longer chain keeps its first `KEPT` steps and its last.
const LONGEST: u8 = 5;
const KEPT: u8 = 3;
/// With more paths than this, new ones no longer tell their root.
const MOST_PATHS: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Reach {
    /// By pointers to the starts of blocks.
    Direct,
    /// Only by way of a pointer into the middle of a block: valgrind's "possibly lost".
    Interior,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Start {
    Root(u32),
    /// No pointer at all leads to the first block.
    Nothing,
    /// Lost blocks that point to each other.
    Cycle,
    Untold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Path {
    pub start: Start,
    pub reach: Reach,
    pub group: u32,
    pub parent: Option<u32>,
    /// Steps between the parent and this one are left out.
    pub elided: bool,
    depth: u8,
}

#[derive(Default)]
struct Paths {
    all: Vec<Path>,
    numbers: HashMap<Path, u32>,
    /// What `extend` has answered.
    steps: HashMap<(u32, u32, Reach), u32>,
}

impl Paths {
    fn number(&mut self, mut path: Path) -> u32 {
        if self.all.len() >= MOST_PATHS && !self.numbers.contains_key(&path) {
            path = Path { start: Start::Untold, parent: None, elided: false, depth: 1, ..path };
        }
        *self.numbers.entry(path).or_insert_with(|| {
            self.all.push(path);
            self.all.len() as u32 - 1
        })
    }

    fn begin(&mut self, start: Start, group: u32, reach: Reach) -> u32 {
        self.number(Path { start, reach, group, parent: None, elided: false, depth: 1 })
    }

    #[inline(never)]
    fn extend(&mut self, from: u32, group: u32, reach: Reach) -> u32 {
        self.steps.get(&(from, group, reach)).copied().unwrap_or_else(|| self.add_step(from, group, reach))
    }

    /// A step back to a group that is already on the path, as in a list or a tree, adds nothing.
    #[cold]
    fn add_step(&mut self, from: u32, group: u32, reach: Reach) -> u32 {
        let last = self.all[from as usize];
        let ancestors = || {
            std::iter::successors(Some(from), |at| self.all[*at as usize].parent)
                .map(|at| (at, self.all[at as usize]))
        };
        let path = if let Some((_, earlier)) = ancestors().find(|(_, path)| path.group == group) {
            Path { reach, ..earlier }
        } else if last.depth < LONGEST {
            Path { group, reach, parent: Some(from), elided: false, depth: last.depth + 1, ..last }
        } else {
            let parent = ancestors().find(|(_, path)| path.depth <= KEPT).map(|(at, _)| at);
            Path { group, reach, parent, elided: true, ..last }
        };
        let number = self.number(path);
        if self.steps.len() < 2 * MOST_PATHS {
            self.steps.insert((from, group, reach), number);
        }
        number
    }
}

/// Gives out the marks.
struct Marks<'a> {
    nodes: &'a mut [Node],
    /// The group of each bucket.
    group_of: &'a [u32],
    paths: Paths,
    /// The kind of search that is running.
    reach: Reach,
    /// Answers of [`Paths::extend`] in this search: a mark and a bucket, and the mark that they give.
    recent: Vec<([u32; 2], u32)>,
    /// Edges to follow, each with the mark of the block that it leaves.
    pending: Vec<(Edge, u32)>,
    /// Marked blocks whose edges are still to be followed, with their nodes to spare a cache miss.
    queue: VecDeque<(u32, Node)>,
    marked: usize,
    /// A search for direct pointers passed by an interior one.
    skipped: bool,
}

impl Marks<'_> {
    fn flush(&mut self) {
        for index in 0..self.pending.len() {
            let (edge, from) = self.pending[index];
            let tag = &mut self.nodes[edge.block()][TAG];
            if *tag & MARKED != 0 {
                continue;
            }
            if self.reach == Reach::Direct && edge.is_interior() {
                self.skipped = true;
                continue;
            }
            let recent = &mut self.recent[from.wrapping_mul(37).wrapping_add(*tag) as usize % RECENT];
            if recent.0 != [from, *tag] {
                let path = self.paths.extend(from & !MARKED, self.group_of[*tag as usize], self.reach);
                *recent = ([from, *tag], MARKED | path);
            }
            let mark = recent.1;
            self.set(edge.block(), mark);
        }
        self.pending.clear();
    }

    #[inline(always)]
    fn set(&mut self, block: usize, mark: u32) {
        // A copy, since reading the whole node just after half of it was written would stall.
        let mut node = self.nodes[block];
        (node[TAG], self.nodes[block][TAG]) = (mark, mark);
        self.marked += 1;
        if !is_leaf(node) {
            self.queue.push_back((block as u32, node));
        }
    }

    #[inline]
    fn seed(&mut self, block: usize, start: Start, last: &mut Option<(u32, u32)>) {
        let tag = &mut self.nodes[block][TAG];
        if *tag & MARKED == 0 {
            let mark = match *last {
                Some((same, mark)) if same == *tag => mark,
                _ => MARKED | self.paths.begin(start, self.group_of[*tag as usize], self.reach),
            };
            *last = Some((*tag, mark));
            self.set(block, mark);
        }
    }
}

struct Marker<'a> {
    marks: Marks<'a>,
    lists: &'a Lists,
    progress: &'a Progress,
    /// How many marks the progress shows.
    shown: usize,
}

impl Marker<'_> {
    fn begin(&mut self, reach: Reach) {
        self.marks.reach = reach;
        self.marks.recent = vec![([0; 2], 0); RECENT];
    }

    #[inline(always)]
    fn expand(marks: &mut Marks, lists: &Lists, block: usize, node: Node) {
        lists.follow(block, node, |edge| {
            prefetch(marks.nodes.as_ptr().wrapping_add(edge.block()));
            marks.pending.push((edge, node[TAG]));
            if marks.pending.len() == 4 * BATCH {
                marks.flush();
            }
        });
    }

    /// Breadth first, which finds the shortest chains.
    fn drain(&mut self) {
        let Self { marks, lists, .. } = self;
        while !marks.queue.is_empty() {
            for _ in 0..BATCH {
                if let Some(&(block, node)) = marks.queue.get(AHEAD) {
                    lists.prefetch(block as usize, node);
                }
                let Some((block, node)) = marks.queue.pop_front() else { break };
                Self::expand(marks, lists, block as usize, node);
            }
            marks.flush();
            if marks.marked - self.shown > 1 << 16 {
                self.progress
                    .advance((marks.marked - std::mem::replace(&mut self.shown, marks.marked)) as u64);
            }
        }
    }

    /// One kind of root after another, so that a global gets the credit before a passing stack frame.
    fn search(&mut self, roots: &[Root]) {
        let any = self.marks.reach != Reach::Direct;
        for (number, root) in roots.iter().enumerate() {
            let mut last = None;
            for edge in root.edges.iter().filter(|edge| any || !edge.is_interior()) {
                self.marks.seed(edge.block(), Start::Root(number as u32), &mut last);
            }
            if roots
                .get(number + 1)
                .is_none_or(|next| discriminant(&next.origin) != discriminant(&root.origin))
            {
                self.drain();
            }
        }
    }

    fn follow_interior_pointers(&mut self) {
        for block in 0..self.marks.nodes.len() {
            let node = self.marks.nodes[block];
            if node[TAG] & MARKED != 0 {
                self.lists.follow(block, node, |edge| {
                    self.marks.pending.extend(edge.is_interior().then_some((edge, node[TAG])));
                    if self.marks.pending.len() == 4 * BATCH {
                        self.marks.flush();
                    }
                });
            }
        }
        self.marks.flush();
        self.drain();
    }

    fn lose_the_rest(&mut self) {
        let count = self.marks.nodes.len();
        let (mut lost, mut pointed_at) = (vec![0u64; count.div_ceil(64)], vec![0u64; count.div_ceil(64)]);
        for (word, nodes) in lost.iter_mut().zip(self.marks.nodes.chunks(64)) {
            *word = nodes.iter().rev().fold(0, |word, node| word << 1 | u64::from(node[TAG] & MARKED == 0));
        }
        for block in ones(&lost) {
            let mut note = |edge: Edge| pointed_at[edge.block() / 64] |= 1 << (edge.block() % 64);
            self.lists.follow(block, self.marks.nodes[block], &mut note);
        }
        let heads: Vec<u64> =
            lost.iter().zip(&pointed_at).map(|(lost, pointed_at)| lost & !pointed_at).collect();
        for (start, blocks, at_once) in [(Start::Nothing, heads, BATCH), (Start::Cycle, lost, 1)] {
            let mut last = None;
            for block in ones(&blocks) {
                self.marks.seed(block, start, &mut last);
                if self.marks.queue.len() >= at_once {
                    self.drain();
                }
            }
            self.drain();
            if self.marks.marked == count {
                break;
            }
        }
    }
}

/// The positions of the bits that are set.
fn ones(words: &[u64]) -> impl Iterator<Item = usize> {
    words.iter().enumerate().flat_map(|(index, &word)| {
        let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
        rests.take_while(|rest| *rest != 0).map(move |rest| index * 64 + rest.trailing_zeros() as usize)
    })
}

/// Turns each tag from a bucket into [`MARKED`] and an index into the paths that are returned.
pub(super) fn mark(
    nodes: &mut [Node],
    lists: &Lists,
    group_of: &[u32],
    roots: &[Root],
    progress: &Progress,
) -> Vec<Path> {
    let count = nodes.len();
    progress.begin("following pointers", count as u64);
    let (paths, recent, pending, queue) = Default::default();
    let marks = Marks {
        nodes,
        group_of,
        paths,
        reach: Reach::Direct,
        recent,
        pending,
        queue,
        marked: 0,
        skipped: false,
    };
    let mut marker = Marker { marks, lists, progress, shown: 0 };
    marker.begin(Reach::Direct);
    marker.search(roots);
    marker.begin(Reach::Interior);
    if marker.marks.skipped {
        marker.follow_interior_pointers();
    }
    marker.search(roots);
    if marker.marks.marked < count {
        marker.begin(Reach::Lost);
        marker.lose_the_rest();
    }
    marker.marks.paths.all
}
