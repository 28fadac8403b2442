//! Marks every object with the path by which it is reached. A mark takes the place of the object's tag.

use std::collections::VecDeque;

use heaptrace_os::own::cache::prefetch;

use super::graph::{Graph, Object};
use super::lists::{Edge, NO_EDGE};
use super::paths::{Path, Paths, Reach, Start};
use crate::Progress;

/// The tag holds a path, no longer a type.
pub(super) const MARKED: u32 = 1 << 31;
/// Objects are visited this many at a time, so that their cache misses overlap.
const BATCH: usize = 128;
/// How far ahead in the queue references are fetched.
const AHEAD: usize = 16;
const RECENT: usize = 1024;

/// A mark, and the tag that is found from there.
type Step = (u32, u32);

struct Marker<'a> {
    graph: &'a Graph<'a>,
    table: &'a mut [Object],
    type_of: &'a [u32],
    paths: Paths,
    /// The kind of search that is running.
    reach: Reach,
    /// Answers of [`Paths::extend`] in this search, as marks.
    recent: Vec<(Step, u32)>,
    /// Edges to follow, each with the mark of the object that it leaves.
    pending: Vec<(Edge, u32)>,
    /// Marked objects whose edges are still to be followed, with their entries to spare a cache miss.
    queue: VecDeque<(u32, Object)>,
    marked: usize,
    /// A search for direct pointers passed by an interior one.
    skipped: bool,
    progress: &'a Progress,
    /// How many marks the progress shows.
    shown: usize,
}

impl Marker<'_> {
    fn begin(&mut self, reach: Reach) {
        self.reach = reach;
        self.recent = vec![Default::default(); RECENT];
    }

    #[inline(always)]
    fn follow(&mut self, edge: Edge, from: u32) {
        prefetch(self.table.as_ptr().wrapping_add(edge.object()));
        self.pending.push((edge, from));
        if self.pending.len() == 4 * BATCH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        for index in 0..self.pending.len() {
            let (edge, from) = self.pending[index];
            let tag = self.table[edge.object()].tag;
            if tag & MARKED != 0 {
                continue;
            }
            if self.reach == Reach::Direct && edge.is_interior() {
                self.skipped = true;
                continue;
            }
            let recent = &mut self.recent[from.wrapping_mul(37).wrapping_add(tag) as usize % RECENT];
            if recent.0 != (from, tag) {
                let path = self.paths.extend(from & !MARKED, self.type_of[tag as usize], self.reach);
                *recent = ((from, tag), MARKED | path);
            }
            let mark = recent.1;
            self.set(edge.object(), mark);
        }
        self.pending.clear();
    }

    #[inline(always)]
    fn set(&mut self, number: usize, mark: u32) {
        // A copy, since reading the whole entry just after half of it was written would stall.
        let object = Object { tag: mark, ..self.table[number] };
        self.table[number].tag = mark;
        self.marked += 1;
        if object.link != NO_EDGE {
            self.queue.push_back((number as u32, object));
        }
    }

    #[inline]
    fn seed(&mut self, number: usize, start: Start, last: &mut Option<(u32, u32)>) {
        let tag = self.table[number].tag;
        if tag & MARKED == 0 {
            let mark = match *last {
                Some((same, mark)) if same == tag => mark,
                _ => MARKED | self.paths.number(Paths::first(start, self.type_of[tag as usize], self.reach)),
            };
            *last = Some((tag, mark));
            self.set(number, mark);
        }
    }

    /// Breadth first, which finds the shortest chains.
    fn drain(&mut self) {
        let lists = &self.graph.lists;
        while !self.queue.is_empty() {
            for _ in 0..BATCH {
                if let Some(&(number, object)) = self.queue.get(AHEAD) {
                    lists.prefetch(number as usize, object.link);
                }
                let Some((number, Object { tag, link })) = self.queue.pop_front() else { break };
                lists.follow(number as usize, link, |edge| self.follow(edge, tag));
            }
            self.flush();
            if self.marked - self.shown > 1 << 16 {
                self.progress.advance((self.marked - self.shown) as u64);
                self.shown = self.marked;
            }
        }
    }

    /// One rank after another, so that a global gets the credit before a passing stack frame.
    fn search(&mut self) {
        let (roots, any) = (&self.graph.roots, self.reach != Reach::Direct);
        for (number, root) in roots.iter().enumerate() {
            let mut last = None;
            for edge in root.edges.iter().filter(|edge| any || !edge.is_interior()) {
                self.seed(edge.object(), Start::Root(number as u32), &mut last);
            }
            if roots.get(number + 1).is_none_or(|next| next.rank != root.rank) {
                self.drain();
            }
        }
    }

    fn follow_interior_pointers(&mut self) {
        for number in 0..self.table.len() {
            let Object { tag, link } = self.table[number];
            if tag & MARKED != 0 {
                self.graph.lists.follow(number, link, |edge| {
                    if edge.is_interior() {
                        self.follow(edge, tag);
                    }
                });
            }
        }
        self.flush();
        self.drain();
    }

    fn mark_unreachable(&mut self) {
        let add = |word, object: &Object| word << 1 | u64::from(object.tag & MARKED == 0);
        let lost: Vec<u64> = self.table.chunks(64).map(|objects| objects.iter().rev().fold(0, add)).collect();
        let mut heads = lost.clone();
        for number in ones(&lost) {
            let clear = |edge: Edge| heads[edge.object() / 64] &= !(1 << (edge.object() % 64));
            self.graph.lists.follow(number, self.table[number].link, clear);
        }
        for (start, objects, at_once) in [(Start::Nothing, heads, BATCH), (Start::Cycle, lost, 1)] {
            let mut last = None;
            for number in ones(&objects) {
                self.seed(number, start, &mut last);
                if self.queue.len() >= at_once {
                    self.drain();
                }
            }
            self.drain();
            if self.marked == self.table.len() {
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

/// Turns each tag into [`MARKED`] and an index into the paths that are returned.
pub(super) fn mark(graph: &Graph, table: &mut [Object], type_of: &[u32], progress: &Progress) -> Vec<Path> {
    progress.begin("following pointers", table.len() as u64);
    let (paths, recent, pending, queue, marked, skipped, shown) = Default::default();
    let reach = Reach::Direct;
    let mut marker = Marker {
        graph,
        table,
        type_of,
        paths,
        reach,
        recent,
        pending,
        queue,
        marked,
        skipped,
        progress,
        shown,
    };
    marker.begin(Reach::Direct);
    marker.search();
    marker.begin(Reach::Interior);
    if marker.skipped {
        marker.follow_interior_pointers();
    }
    marker.search();
    if marker.marked < marker.table.len() {
        marker.begin(Reach::Lost);
        marker.mark_unreachable();
    }
    marker.paths.all
}
