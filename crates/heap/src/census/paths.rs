//! The ways from the roots to the objects, as a tree. Objects of one type that are reached alike share a node.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use heaptrace_profile::holders::Runtime;

use super::{Owner, Step, TypeId};
use crate::memo::{Key, Memo};

pub(super) type NodeId = u32;

/// The most named steps of a path, and of its part that lies in the bulk of a heap.
const LONGEST: u8 = 24;
const LONGEST_IN_BULK: u8 = 4;
/// From this many nodes on, paths are cut.
const MOST_NODES: usize = 150_000;
/// From this many different steps on, objects count as parts of their owners.
const MOST_KNOWN: usize = 220_000;

#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    /// It comes before its children. A top node is its own parent.
    pub parent: NodeId,
    pub step: Step,
    pub type_id: TypeId,
    pub runtime: Runtime,
    pub owner: Owner,
    steps_left: u8,
    /// Longer paths that repeat its step end here, so the paths below it leave steps out.
    pub is_repeated: bool,
    /// It leads to more and more objects of its own type.
    pub is_linked: bool,
    pub count: u64,
    pub bytes: u64,
    pub largest: u64,
    pub untouched: u64,
}

/// Where a reference is credited.
#[derive(Clone, Copy, Default)]
pub(super) struct Credit {
    pub node: NodeId,
    /// The path goes round, as along a list.
    pub repeats: bool,
    /// The object is a part of one of the node's.
    pub is_inside: bool,
}

/// A node with a step from it, and the type that this leads to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Edge(u64, u32);

impl Edge {
    #[inline(always)]
    fn new(parent: NodeId, step: Step, type_id: TypeId) -> Self {
        Self(u64::from(parent) << 32 | u64::from(step.0), type_id.0)
    }
}

impl Key for Edge {
    #[inline(always)]
    fn bits(self) -> u64 {
        self.0 ^ u64::from(self.1) << 16
    }
}

pub(super) struct Paths {
    pub nodes: Vec<Node>,
    tops: HashMap<(Runtime, Owner), NodeId>,
    known: Memo<Edge, Credit>,
    /// A path may take one step so many more times. A framework has children within children, and
    /// listeners within listeners, that are no list.
    pub free_repeats: usize,
    /// Where paths go round: the node that takes the rest, the first with its step, and the start of the structure.
    loops: BTreeSet<[NodeId; 3]>,
}

impl Paths {
    pub const UNREACHED: NodeId = 0;
    pub const GARBAGE: NodeId = 1;

    pub fn new() -> Self {
        let nodes = [Self::UNREACHED, Self::GARBAGE].map(|parent| Node { parent, ..Node::default() });
        Self {
            nodes: nodes.into(),
            tops: HashMap::default(),
            known: Memo::default(),
            free_repeats: 0,
            loops: BTreeSet::new(),
        }
    }

    /// The parent of some roots.
    pub fn top(&mut self, runtime: Runtime, owner: Owner) -> NodeId {
        *self.tops.entry((runtime, owner)).or_insert_with(|| {
            let parent = self.nodes.len() as NodeId;
            self.nodes.push(Node { parent, runtime, owner, steps_left: LONGEST, ..Node::default() });
            parent
        })
    }

    #[inline(always)]
    pub fn credit(&mut self, parent: NodeId, step: Step, type_id: TypeId, is_bulk: bool) -> Credit {
        if step == Step::INSIDE {
            return Credit { node: parent, repeats: false, is_inside: true };
        }
        self.known
            .get(Edge::new(parent, step, type_id))
            .unwrap_or_else(|| self.add(parent, step, type_id, is_bulk))
    }

    #[cold]
    fn add(&mut self, parent: NodeId, step: Step, type_id: TypeId, is_bulk: bool) -> Credit {
        let nodes = self.nodes.len();
        let credit = self.choose(parent, step, type_id, is_bulk);
        if self.known.len() < MOST_KNOWN || self.nodes.len() > nodes {
            self.known.insert(Edge::new(parent, step, type_id), credit);
        }
        credit
    }

    #[cold]
    fn choose(&mut self, parent: NodeId, step: Step, type_id: TypeId, is_bulk: bool) -> Credit {
        let last = self.nodes[parent as usize];
        let is_top = last.parent == parent;
        if step.starts_with_frame() && last.owner != Owner::User && !is_top {
            let top = self.top(last.runtime, Owner::Library);
            return self.credit(top, step, type_id, is_bulk);
        }
        // Collections of one type are everywhere, so their elements repeat only if the step before does too.
        let is_same = |node: &Node| {
            let before = &self.nodes[node.parent as usize];
            (node.step, node.type_id) == (step, type_id)
                && (step != Step::ELEMENT || (before.step, before.type_id) == (last.step, last.type_id))
        };
        let earlier =
            Vec::from_iter(self.ancestors(parent).filter(|it| step.is_named() && is_same(&self.nodes[*it])));
        if let Some((&latest, &earliest)) = earlier.first().zip(earlier.last())
            && earlier.len() > self.free_repeats
        {
            // The structure starts at the first of its type, whatever has no name in between.
            let chain = self.ancestors(earliest as NodeId).map(|at| (at, &self.nodes[at]));
            let chain = chain.take_while(|(_, it)| it.type_id == type_id || it.step == Step::SAME);
            let first = chain.filter(|(_, it)| it.type_id == type_id).last().map_or(earliest, |(at, _)| at);
            self.loops.insert([latest, earliest, first].map(|it| it as NodeId));
            return Credit { node: latest as NodeId, repeats: true, is_inside: false };
        }
        let is_full = self.nodes.len() >= MOST_NODES && last.steps_left < LONGEST - 2;
        if step != Step::CUT
            && (last.step == Step::CUT || (step.is_named() && (last.steps_left == 0 || is_full)))
        {
            return self.credit(parent, Step::CUT, type_id, is_bulk);
        }
        // Steps with no name do not nest, so a list of them stays one node for each type.
        if !step.is_named() && !last.step.is_named() && !is_top {
            return Credit {
                repeats: last.type_id == type_id,
                ..self.credit(last.parent, step, type_id, is_bulk)
            };
        }
        // The first steps from a root are few, and the later roots need their names too.
        if self.known.len() >= MOST_KNOWN + if last.steps_left + 3 > LONGEST { MOST_KNOWN / 4 } else { 0 }
            && !is_top
        {
            return Credit { node: parent, repeats: false, is_inside: true };
        }
        let steps_left = last.steps_left.saturating_sub(step.is_named().into());
        let steps_left = if is_bulk { steps_left.min(LONGEST_IN_BULK) } else { steps_left };
        let Node { runtime, owner, .. } = last;
        self.nodes.push(Node { parent, step, type_id, runtime, owner, steps_left, ..Node::default() });
        Credit { node: self.nodes.len() as NodeId - 1, repeats: false, is_inside: false }
    }

    /// For each node, the bytes of it and of all that it leads to.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals = Vec::from_iter(self.nodes.iter().map(|node| node.bytes));
        for (index, node) in
            self.nodes.iter().enumerate().rev().filter(|(index, it)| it.parent as usize != *index)
        {
            totals[node.parent as usize] += totals[index];
        }
        totals
    }

    /// Marks the lists and the trees. Those are the loops that take much of what lies beyond their first step.
    pub fn mark_loops(&mut self) {
        let (totals, mut taken) = (self.totals(), BTreeMap::<[NodeId; 2], u64>::new());
        for &[latest, earliest, first] in &self.loops {
            self.nodes[latest as usize].is_repeated = true;
            *taken.entry([earliest, first]).or_default() += totals[latest as usize];
        }
        for ([earliest, first], _) in
            taken.into_iter().filter(|([earliest, _], bytes)| *bytes >= totals[*earliest as usize] / 3)
        {
            self.nodes[earliest as usize].is_repeated = true;
            self.nodes[first as usize].is_linked = true;
        }
    }

    /// The start of the outermost list or tree that a node may be a part of.
    pub fn structures(&self) -> impl Fn(NodeId) -> Option<usize> {
        let starts = HashSet::from_iter(self.loops.iter().map(|[.., first]| *first as usize));
        move |node| self.ancestors(node).filter(|it| starts.contains(it)).last()
    }

    /// The node, and those just above it that have its type: the first objects of a list or a tree.
    pub fn alike(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let type_id = self.nodes[node as usize].type_id;
        self.ancestors(node).take_while(move |it| self.nodes[*it].type_id == type_id).map(|it| it as NodeId)
    }

    /// From the node itself up, without the top.
    pub fn ancestors(&self, node: NodeId) -> impl Iterator<Item = usize> {
        let all = std::iter::successors(Some(node as usize), |at| Some(self.nodes[*at].parent as usize));
        all.take_while(|at| self.nodes[*at].parent as usize != *at)
    }
}
