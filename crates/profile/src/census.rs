//! The result of a census. Serialized, with its warnings in words, it is the JSON report.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Serialize, Serializer};

use crate::holders::Holdings;

/// How many blocks of a group are shown.
pub const EXAMPLES: usize = 3;
/// How many holders a group lists.
pub const CHAINS: usize = 5;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Census {
    pub format_version: u32,
    pub pid: Option<u32>,
    pub command: String,
    pub threads: usize,
    /// The process ran while it was read, so a figure can be wrong in either direction.
    pub approximate: bool,
    /// What was announced before the stop.
    #[serde(rename = "expected_pause_ms", serialize_with = "in_milliseconds")]
    pub expected_pause: Option<Duration>,
    /// How long the process was stopped, if it was.
    #[serde(rename = "pause_ms", serialize_with = "in_milliseconds")]
    pub pause: Option<Duration>,
    /// The whole heap was walked, and every free chunk is known for one.
    pub heap_complete: bool,
    /// Every place that could hold a pointer was read. If not, the unreachable figures are upper bounds.
    pub reachability_complete: bool,
    pub totals: Tally,
    /// Not among the totals.
    pub tcache_blocks: TcacheBlocks,
    #[serde(flatten)]
    pub holdings: Holdings,
    /// Ranked by bytes.
    pub types: Vec<Group>,
    #[serde(skip)]
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Warning {
    /// What the core's reader says is wrong with the file.
    Core(String),
    /// What the heap's reader says is wrong with the heap.
    Heap(String),
    /// Why the process could not be held still.
    StopFailed(String),
    NotStopped,
    /// A runtime's objects are known, but not the blocks of malloc.
    UnknownAllocator,
    /// Which roots are missing, and why.
    NotSearched(String),
    NoRegisters,
    /// The bytes that could not be read.
    Unread(u64),
    LeftOutOfCore(u64),
    /// The bytes in anonymous mappings that are not the heap's.
    OutsideMalloc(u64),
}

/// What the groups are ranked by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    /// Blocks, not bytes.
    pub by_count: bool,
    pub unreachable_only: bool,
}

impl Census {
    /// Adds the types of another process. Its holders are summed apart.
    pub fn add_types(&mut self, other: Self) {
        self.totals = Tally::sum([&self.totals, &other.totals].into_iter());
        self.tcache_blocks.count += other.tcache_blocks.count;
        self.tcache_blocks.bytes += other.tcache_blocks.bytes;
        self.threads += other.threads;
        self.heap_complete &= other.heap_complete;
        self.warnings.extend(other.warnings);
        let known: HashMap<String, usize> =
            self.types.iter().map(|it| it.description.clone()).zip(0..).collect();
        for group in other.types {
            let Some(same) = known.get(&group.description).map(|at| &mut self.types[*at]) else {
                self.types.push(group);
                continue;
            };
            same.tally = Tally::sum([&same.tally, &group.tally].into_iter());
            (same.min_size, same.max_size) =
                (same.min_size.min(group.min_size), same.max_size.max(group.max_size));
            for chain in group.holders {
                match same.holders.iter_mut().find(|it| it.root == chain.root) {
                    Some(it) => (it.count, it.bytes) = (it.count + chain.count, it.bytes + chain.bytes),
                    None => same.holders.push(chain),
                }
            }
            same.holders.sort_by_key(|chain| Reverse(chain.bytes));
            same.holders.truncate(CHAINS);
        }
    }

    pub fn rank(&mut self, order: Order) {
        self.types.sort_by_key(|Group { tally, .. }| {
            Reverse(match (order.unreachable_only, order.by_count) {
                (false, false) => tally.bytes,
                (false, true) => tally.count,
                (true, false) => tally.unreachable_bytes,
                (true, true) => tally.unreachable_count,
            })
        });
    }
}

/// The blocks in which malloc keeps each thread's tcache. They are in use, but not by the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TcacheBlocks {
    pub count: u64,
    pub bytes: u64,
}

/// Bytes are usable ones, as `malloc_usable_size` gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
    pub unreachable_count: u64,
    pub unreachable_bytes: u64,
    /// Reachable, but only by way of a pointer into the middle of some block.
    pub interior_count: u64,
    pub interior_bytes: u64,
}

impl Tally {
    pub fn sum<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            count: sum.count + it.count,
            bytes: sum.bytes + it.bytes,
            unreachable_count: sum.unreachable_count + it.unreachable_count,
            unreachable_bytes: sum.unreachable_bytes + it.unreachable_bytes,
            interior_count: sum.interior_count + it.interior_count,
            interior_bytes: sum.interior_bytes + it.interior_bytes,
        })
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Group {
    /// The class.
    pub name: Option<String>,
    /// The class, or else the size and the kind.
    pub description: String,
    pub kind: Kind,
    #[serde(flatten)]
    pub tally: Tally,
    pub min_size: u64,
    pub max_size: u64,
    /// The first few blocks.
    pub examples: Vec<Example>,
    /// The first few unreachable blocks.
    #[serde(serialize_with = "all_in_hex")]
    pub unreachable_examples: Vec<u64>,
    /// What holds the most of the reachable blocks.
    pub holders: Vec<Chain>,
    /// How the unreachable blocks were lost.
    pub lost_with: Vec<Chain>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Class,
    Text,
    /// With at least one pointer to another block.
    Pointers,
    Zeros,
    #[default]
    Data,
}

#[derive(Clone, Debug, Serialize)]
pub struct Example {
    #[serde(serialize_with = "in_hex")]
    pub address: u64,
    /// The first readable text in the block.
    pub text: Option<String>,
}

/// The blocks of a group that one root holds.
#[derive(Clone, Debug, Serialize)]
pub struct Chain {
    pub root: Source,
    /// The groups between the root and these blocks, on the way that leads to most of them.
    pub chain: Vec<String>,
    /// The way has a pointer into the middle of a block.
    pub interior: bool,
    pub count: u64,
    pub bytes: u64,
}

/// Where a chain of references starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Source {
    /// No reference at all leads to its first object.
    #[serde(rename = "nothing")]
    Nothing,
    /// Lost objects that refer to each other.
    #[serde(rename = "a cycle")]
    Cycle,
    #[serde(rename = "one of too many chains to tell apart")]
    Overflow,
    #[serde(untagged)]
    Root(String),
}

fn in_milliseconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_micros() as f64 / 1000.0).serialize(serializer)
}

/// Many JSON readers lose the low bits of a 64-bit number.
fn in_hex<S: Serializer>(address: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{address:#x}"))
}

fn all_in_hex<S: Serializer>(addresses: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(addresses.iter().map(|address| format!("{address:#x}")))
}
