//! What a trace measures.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Measure {
    /// Blocks, as the allocator's calls ask for them.
    #[default]
    Blocks,
    /// Pages of address space, as system calls map them.
    AddressSpace,
    /// Pages in memory, as faults bring them in.
    Pages,
}

/// How reports speak of a measure.
pub struct Words {
    /// What is counted, in the singular.
    pub unit: &'static str,
    pub event: &'static str,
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
                event: "call",
                live: "live",
                allocated: "allocated",
                meaning: "Bytes are those requested during the trace, not resident memory.",
                mode: "allocator",
            },
            Self::AddressSpace => Words {
                unit: "region",
                event: "call",
                live: "still mapped",
                allocated: "mapped",
                meaning: "Bytes are address space, not resident memory. The call that grows a heap is not \
                          always the one that leaks.",
                mode: "growth",
            },
            Self::Pages => Words {
                unit: "range",
                event: "fault",
                live: "still resident",
                allocated: "touched",
                meaning: "Bytes are pages that became resident during the trace. The code that first touches a page \
                          is not always the code that keeps it.",
                mode: "resident",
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
