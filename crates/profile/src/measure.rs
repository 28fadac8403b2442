//! What a trace measures.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// Blocks, as the allocator's calls ask for them.
    #[default]
    Blocks,
    /// Pages of address space, as system calls map them.
    AddressSpace,
    /// Pages in memory, as faults bring them in.
    Pages,
}

impl Measure {
    /// The saved profile calls it `growth`.
    pub fn of_growth_flag(growth: bool) -> Self {
        if growth { Self::AddressSpace } else { Self::Blocks }
    }

    pub fn as_growth_flag(self) -> bool {
        self == Self::AddressSpace
    }
}
