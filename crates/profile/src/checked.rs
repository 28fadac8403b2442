//! What a look into the target adds to the live figures.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use super::Totals;
use super::figures::{less, sum};

/// Parts of the live figures. Each is `None` where it was not looked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checked {
    /// Those that lie on pages in memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resident_bytes: Option<u64>,
    /// The blocks that nothing points to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreachable_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreachable_bytes: Option<u64>,
    /// Those of processes that were to be checked for leaks, and could not be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unchecked_bytes: Option<u64>,
}

impl Checked {
    pub fn unreachable(count: u64, bytes: u64) -> Self {
        Self { unreachable_count: Some(count), unreachable_bytes: Some(bytes), ..Self::default() }
    }

    pub fn remove(&mut self, part: &Self) {
        self.resident_bytes = less(self.resident_bytes, part.resident_bytes);
        self.unreachable_count = less(self.unreachable_count, part.unreachable_count);
        self.unreachable_bytes = less(self.unreachable_bytes, part.unreachable_bytes);
        self.unchecked_bytes = less(self.unchecked_bytes, part.unchecked_bytes);
    }

    pub fn absorb(&mut self, other: &Self) {
        self.resident_bytes = sum(self.resident_bytes, other.resident_bytes);
        self.unreachable_count = sum(self.unreachable_count, other.unreachable_count);
        self.unreachable_bytes = sum(self.unreachable_bytes, other.unreachable_bytes);
        self.unchecked_bytes = sum(self.unchecked_bytes, other.unchecked_bytes);
    }
}

/// What a search of one process for blocks that nothing points to has found.
pub struct Leaks {
    /// In order.
    pub addresses: Vec<u64>,
    /// The pointers from one of them to another, as indexes into `addresses`.
    pub pointers: Vec<[u32; 2]>,
    /// A sentence on why the list may be wrong.
    pub doubt: Option<String>,
    /// The process can have made no block since.
    pub is_final: bool,
    /// The start of the block, reachable or not, that holds an address. `None` if the search knew of no such block.
    pub block_at: Box<dyn Fn(u64) -> Option<u64> + Send>,
}

/// The blocks of one process that nothing points to, and the pointers from one of them to another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LostBlocks {
    /// `None` for one that no site has.
    pub blocks: Vec<Option<LostBlock>>,
    /// Indexes into `blocks`, in the order of the first.
    pub pointers: Vec<[u32; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LostBlock {
    /// Its index in the sites of a profile that has not been selected from.
    pub site: u32,
    /// What it stands for there.
    pub count: u64,
    pub bytes: u64,
}

/// The totals of a whole profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sums {
    #[serde(flatten)]
    totals: Totals,
    #[serde(flatten)]
    pub checked: Checked,
}

impl From<Totals> for Sums {
    fn from(totals: Totals) -> Self {
        Self { totals, checked: Checked::default() }
    }
}

impl Deref for Sums {
    type Target = Totals;

    fn deref(&self) -> &Totals {
        &self.totals
    }
}

impl DerefMut for Sums {
    fn deref_mut(&mut self) -> &mut Totals {
        &mut self.totals
    }
}
