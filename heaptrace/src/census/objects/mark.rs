//! Marks every block with the way by which it is reached. Blocks that are reached alike share one
//! path, so a mark costs no more than the tag that it replaces.

use std::collections::VecDeque;
use std::mem::discriminant;

use foldhash::HashMap;

use super::roots::Root;
use super::survey::Graph;
use crate::census::work::Progress;

/// The tag holds a path, no longer a group.
const MARKED: u32 = 1 << 31;
/// Another unreachable block points to this one.
const POINTED_AT: u32 = 1 << 30;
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

    #[inline]
    fn extend(&mut self, from: u32, group: u32, reach: Reach) -> u32 {
        let last = &self.all[from as usize];
        if last.group == group && last.reach == reach {
            return from;
        }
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

struct Marker<'a> {
    graph: &'a mut Graph,
    progress: &'a Progress,
    paths: Paths,
    queue: VecDeque<u32>,
    marked: usize,
    /// A search for direct pointers passed by an interior one.
    skipped: bool,
}

impl Marker<'_> {
    fn seed(&mut self, block: usize, start: Start, reach: Reach) {
        let tag = self.graph.tag(block);
        if tag & MARKED == 0 {
            self.graph.set_tag(block, MARKED | self.paths.begin(start, tag & !POINTED_AT, reach));
            self.queue.push_back(block as u32);
        }
    }

    #[inline(always)]
    fn expand(&mut self, block: usize, reach: Reach) {
        let from = self.graph.tag(block) & !MARKED;
        self.graph.follow(block, |edge, tag| {
            if *tag & MARKED != 0 {
            } else if reach == Reach::Direct && edge.is_interior() {
                self.skipped = true;
            } else {
                *tag = MARKED | self.paths.extend(from, *tag & !POINTED_AT, reach);
                self.queue.push_back(edge.block() as u32);
            }
        });
    }

    /// Breadth first, which finds the shortest chains.
    fn drain(&mut self, reach: Reach) {
        while let Some(block) = self.queue.pop_front() {
            self.expand(block as usize, reach);
            self.marked += 1;
            if self.marked.is_multiple_of(1 << 16) {
                self.progress.advance(1 << 16);
            }
        }
    }

    /// One kind of root after another, so that a global gets the credit before a passing stack frame.
    fn search(&mut self, roots: &[Root], reach: Reach) {
        for (number, root) in roots.iter().enumerate() {
            for edge in root.edges.iter().filter(|edge| reach != Reach::Direct || !edge.is_interior()) {
                self.seed(edge.block(), Start::Root(number as u32), reach);
            }
            if roots
                .get(number + 1)
                .is_none_or(|next| discriminant(&next.origin) != discriminant(&root.origin))
            {
                self.drain(reach);
            }
        }
    }

    fn lose_the_rest(&mut self, count: usize) {
        for block in 0..count {
            if self.graph.tag(block) & MARKED == 0 {
                self.graph.follow(block, |_, tag| *tag |= if *tag & MARKED == 0 { POINTED_AT } else { 0 });
            }
        }
        for (start, excluded) in [(Start::Nothing, MARKED | POINTED_AT), (Start::Cycle, MARKED)] {
            let mut last = None;
            for block in 0..count {
                let tag = self.graph.tag(block);
                if tag & excluded != 0 {
                    continue;
                }
                let path = match last {
                    Some((same, path)) if same == tag => path,
                    _ => self.paths.begin(start, tag & !POINTED_AT, Reach::Lost),
                };
                last = Some((tag, path));
                self.graph.set_tag(block, MARKED | path);
                self.queue.push_back(block as u32);
                self.drain(Reach::Lost);
            }
            if self.marked == count {
                break;
            }
        }
    }
}

/// Turns each of the `count` tags from a group into an index into the paths that are returned.
pub(super) fn mark(graph: &mut Graph, count: usize, roots: &[Root], progress: &Progress) -> Vec<Path> {
    progress.begin("following pointers", count as u64);
    let (paths, queue) = Default::default();
    let mut marker = Marker { graph, progress, paths, queue, marked: 0, skipped: false };
    marker.search(roots, Reach::Direct);
    if marker.skipped {
        for block in 0..count {
            if marker.graph.tag(block) & MARKED != 0 {
                marker.expand(block, Reach::Interior);
                marker.drain(Reach::Interior);
            }
        }
    }
    marker.search(roots, Reach::Interior);
    if marker.marked < count {
        marker.lose_the_rest(count);
    }
    marker.graph.tags().for_each(|tag| *tag &= !MARKED);
    marker.paths.all
}
