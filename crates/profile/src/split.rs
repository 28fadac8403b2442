//! The resident memory of one process, mapping by mapping.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::Kind;

/// The parts add up to `bytes`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Split {
    pub bytes: u64,
    /// malloc's own headers count here too.
    pub in_use_bytes: u64,
    /// In bins, tops and tcaches.
    pub held_free_bytes: u64,
    /// Mapped files, and shared memory.
    pub file_bytes: u64,
    /// The part of that which is locked in memory.
    pub locked_file_bytes: u64,
    pub stack_bytes: u64,
    /// The stacks whose threads have ended.
    pub ended_stacks: usize,
    /// Anonymous memory that is neither malloc's nor a stack, with the written pages of private file mappings.
    pub anonymous_bytes: u64,
    /// The part of `held_free_bytes` that `malloc_trim(0)` would give back.
    pub trimmable_bytes: u64,
    /// Not resident, and so not in `bytes`.
    pub swapped_bytes: u64,
    /// malloc's, but not found. What is resident of it counts as outside malloc.
    pub unlocated_bytes: u64,
    /// Anonymous pages that are another process's too, since a fork.
    #[serde(skip)]
    pub inherited_bytes: u64,
    /// Anonymous pages that `MADV_FREE` has given back.
    #[serde(skip)]
    pub reclaimable_bytes: u64,
    /// In address order. They add up to `bytes` too.
    #[serde(skip)]
    pub areas: Vec<Area>,
    /// What malloc owns, in order.
    #[serde(skip)]
    pub owned: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Backing {
    File,
    Stack,
    Anonymous,
}

/// The pages of one kind in one mapping.
#[derive(Clone, Debug, Serialize)]
pub struct Area {
    /// All of malloc's pages count as in use, and a runtime's anonymous ones as mapped.
    #[serde(skip)]
    pub kind: Kind,
    #[serde(rename = "kind")]
    pub backing: Backing,
    /// A path or a label. Empty for plain anonymous memory.
    pub name: String,
    pub start: u64,
    pub end: u64,
    pub bytes: u64,
    /// `bytes`, with each page divided by the processes that map it.
    #[serde(skip)]
    pub share: u64,
    /// By `mlock`, so the kernel refuses to take its pages out of the mapping.
    #[serde(skip)]
    pub is_locked: bool,
    /// Its file has no copy on a disk.
    #[serde(skip)]
    pub is_in_tmpfs: bool,
}

impl Split {
    pub fn add(&mut self, area: Area) {
        let part = match area.backing {
            _ if area.kind == Kind::InUse => &mut self.in_use_bytes,
            Backing::File => &mut self.file_bytes,
            Backing::Stack => &mut self.stack_bytes,
            Backing::Anonymous => &mut self.anonymous_bytes,
        };
        *part += area.bytes;
        self.bytes += area.bytes;
        self.locked_file_bytes +=
            if area.is_locked && area.backing == Backing::File { area.bytes } else { 0 };
        self.areas.push(area);
    }

    /// So much of malloc's memory is not in use after all.
    pub fn set_held_free(&mut self, bytes: u64) {
        self.held_free_bytes = bytes.min(self.in_use_bytes);
        self.in_use_bytes -= self.held_free_bytes;
    }

    pub fn outside_bytes(&self) -> u64 {
        self.file_bytes + self.stack_bytes + self.anonymous_bytes
    }

    /// The bytes of some areas, and this process's share of them.
    pub fn sum(&self, wanted: impl Fn(&Area) -> bool) -> [u64; 2] {
        let areas = self.areas.iter().filter(|area| wanted(area));
        areas.fold([0; 2], |[bytes, share], area| [bytes + area.bytes, share + area.share])
    }

    pub fn is_heap_locked(&self) -> bool {
        self.areas.iter().any(|area| area.kind == Kind::InUse && area.is_locked)
    }

    /// The areas outside malloc, the largest first. All the mappings of a file are one.
    pub fn outside(&self) -> Vec<Area> {
        let (mut others, mut files) = (Vec::new(), BTreeMap::new());
        for area in self.areas.iter().filter(|area| area.kind != Kind::InUse && area.bytes > 0) {
            if area.backing == Backing::File {
                let file = files.entry(&area.name).or_insert_with(|| Area { bytes: 0, ..area.clone() });
                (file.end, file.bytes) = (area.end, file.bytes + area.bytes);
            } else {
                others.push(area.clone());
            }
        }
        others.extend(files.into_values());
        others.sort_by_key(|area| Reverse(area.bytes));
        others
    }

    /// In a mapping that has both a file's pages and copies of them, the kind of the greater part.
    pub fn kind_at(&self, address: u64) -> Option<Kind> {
        let owned = self.owned.get(self.owned.partition_point(|range| range.end <= address));
        if owned.is_some_and(|range| range.start <= address) {
            return Some(Kind::InUse);
        }
        let around = self.areas[self.areas.partition_point(|area| area.end <= address)..].iter();
        let others = around.take_while(|area| area.start <= address).filter(|area| area.kind != Kind::InUse);
        others.max_by_key(|area| area.bytes).map(|area| area.kind)
    }
}
