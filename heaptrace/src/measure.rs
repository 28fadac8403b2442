//! What a trace measures.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Measure {
    /// Blocks, as the allocator's calls ask for them.
    #[default]
    Blocks,
    /// Pages of address space, as system calls map them.
    AddressSpace,
}

/// How reports speak of a measure.
pub struct Words {
    /// What is counted, in the singular.
    pub unit: &'static str,
    pub live: &'static str,
    pub allocated: &'static str,
    /// A sentence on what the bytes are.
    pub meaning: &'static str,
    /// The label in metrics.
    pub mode: &'static str,
}

impl Measure {
    pub fn words(self) -> Words {
        match self {
            Self::Blocks => Words {
                unit: "block",
                live: "live",
                allocated: "allocated",
                meaning: "Bytes are those requested during the trace, not resident memory.",
                mode: "allocator",
            },
            Self::AddressSpace => Words {
                unit: "region",
                live: "still mapped",
                allocated: "mapped",
                meaning: "Bytes are address space, not resident memory. The call that grows a heap is not \
                          always the one that leaks.",
                mode: "growth",
            },
        }
    }

    /// The released types and the saved profile call it `growth`.
    pub fn of_growth_flag(growth: bool) -> Self {
        if growth { Self::AddressSpace } else { Self::Blocks }
    }

    pub fn as_growth_flag(self) -> bool {
        self == Self::AddressSpace
    }
}
