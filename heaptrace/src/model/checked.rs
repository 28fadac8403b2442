//! What a look into the target adds to the live figures.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use super::Totals;
use super::figures::sum;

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
}

impl Checked {
    pub fn absorb(&mut self, other: &Self) {
        self.resident_bytes = sum(self.resident_bytes, other.resident_bytes);
        self.unreachable_count = sum(self.unreachable_count, other.unreachable_count);
        self.unreachable_bytes = sum(self.unreachable_bytes, other.unreachable_bytes);
    }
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
