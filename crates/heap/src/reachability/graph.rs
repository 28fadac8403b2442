//! The blocks, numbered from zero, with the roots and the pointers that lead to them.

use heaptrace_profile::census::{Census, Group, Warning};

use super::blocks::Blocks;
use super::lists::{Edge, Lists};
use super::{chains, mark};
use crate::Progress;

pub(super) struct Graph<'a> {
    /// In order of rank.
    pub roots: Vec<Root>,
    pub blocks: &'a Blocks,
    pub lists: Lists,
}

pub(super) struct Root {
    pub name: String,
    /// The roots of a lower rank get the credit for all that they reach. Among equals, the nearest does.
    pub rank: u8,
    pub edges: Vec<Edge>,
}

#[derive(Default)]
pub(super) struct Objects {
    /// By number. The search keeps its marks here.
    pub table: Vec<Object>,
    /// The search fills in their tallies and chains.
    pub types: Vec<Group>,
    /// For each tag, an index into `types`.
    pub type_of: Vec<u32>,
    /// The bytes that may hold pointers, and could not be read.
    pub unread: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Object {
    /// Tells its type. Several tags may stand for one.
    pub tag: u32,
    /// It finds the block's edges, and is kept next to the mark to spare a cache miss.
    pub link: u32,
}

impl Graph<'_> {
    /// The caller adds what it knows of the process, and its own doubts.
    pub fn census(&self, objects: Objects, progress: &Progress) -> Census {
        let Objects { mut table, types, type_of, unread } = objects;
        let paths = mark::mark(self, &mut table, &type_of, progress);
        let mut census = Census {
            format_version: 1,
            heap_complete: true,
            reachability_complete: unread == 0,
            types,
            warnings: Vec::from_iter((unread > 0).then_some(Warning::Unread(unread))),
            ..Census::default()
        };
        chains::add_up(&mut census, self, &table, &paths);
        census.rank(Default::default());
        census
    }
}
