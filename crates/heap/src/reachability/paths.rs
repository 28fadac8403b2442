//! The ways from a root to a type. Objects that are reached alike share one.

use foldhash::HashMap;

/// A longer chain keeps its first `KEPT` steps and its last.
const LONGEST: u8 = 5;
const KEPT: u8 = 3;
/// With more paths than this, new ones no longer tell their root.
const MOST_PATHS: usize = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Reach {
    /// By pointers to the starts of objects.
    Direct,
    /// Only by way of a pointer into the middle of a block: valgrind's "possibly lost".
    Interior,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Start {
    Root(u32),
    /// No pointer at all leads to the first object.
    Nothing,
    /// Lost objects that point to each other.
    Cycle,
    Overflow,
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
pub(super) struct Paths {
    pub all: Vec<Path>,
    numbers: HashMap<Path, u32>,
    /// What `extend` has answered.
    steps: HashMap<(u32, u32, Reach), u32>,
}

impl Paths {
    pub fn number(&mut self, mut path: Path) -> u32 {
        if self.all.len() >= MOST_PATHS && !self.numbers.contains_key(&path) {
            path = Self::first(Start::Overflow, path.group, path.reach);
        }
        *self.numbers.entry(path).or_insert_with(|| {
            self.all.push(path);
            self.all.len() as u32 - 1
        })
    }

    pub fn first(start: Start, group: u32, reach: Reach) -> Path {
        Path { start, reach, group, parent: None, elided: false, depth: 1 }
    }

    #[inline(never)]
    pub fn extend(&mut self, from: u32, group: u32, reach: Reach) -> u32 {
        let known = self.steps.get(&(from, group, reach)).copied();
        known.unwrap_or_else(|| self.add_step(from, group, reach))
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
