//! What a cgroup is charged for, in parts that do not overlap.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::memory::total;
use crate::{Kind, Kinds, carve};

/// The kernel's own figures, in the terms of version 2.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub current: u64,
    pub limit: Option<u64>,
    pub anonymous: u64,
    /// With `shmem`.
    pub file: u64,
    pub shmem: u64,
    /// Of those two.
    pub mapped: u64,
    pub active_file: u64,
    pub inactive_file: u64,
    pub dirty: u64,
    /// The buffers of TCP and UDP.
    pub sock: u64,
    pub kernel: u64,
    /// Version 1 has none.
    pub kernel_parts: BTreeMap<KernelPart, u64>,
    /// The directory entries of the whole host, and those of them that are for files which do not exist.
    pub host_entries: [u64; 2],
}

/// What the processes tell, and the cgroup does not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimates {
    /// The pages of shared memory in the processes' page tables, counted for each.
    pub mapped_shmem: u64,
    /// All the pages of the shared memory that they map, whoever touched them.
    pub segments: u64,
    /// The objects of all sockets and pipes, and the queues of pipes and Unix sockets. They are charged as kernel memory.
    pub sockets: u64,
    pub page_tables: u64,
    pub stacks: u64,
    /// heaptrace's anonymous memory and its BPF maps, if it runs in the cgroup.
    pub own: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelPart {
    /// With inodes and the other slab that the kernel can take back.
    DirectoryEntries,
    PageTables,
    Stacks,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    /// `memory.current`.
    pub bytes: u64,
    pub limit_bytes: Option<u64>,
    pub parts: Kinds,
    pub kernel: BTreeMap<KernelPart, u64>,
    /// As Kubernetes has it: all but the inactive page cache.
    pub working_set_bytes: u64,
    /// The page cache in that, mapped or not.
    pub active_cache_bytes: u64,
    /// It must be written to its disk before the kernel can take it.
    pub dirty_bytes: u64,
    /// The page cache that the kernel cannot take, as that of locked files.
    pub unevictable_cache_bytes: u64,
    /// As in [`Figures`].
    pub host_entries: [u64; 2],
}

impl Charge {
    pub fn new(figures: &Figures, estimates: &Estimates) -> Self {
        use Kind::*;
        let cache = figures.file.saturating_sub(figures.shmem);
        let mut parts = Kinds::from([
            (Anonymous, figures.anonymous),
            (PageCache, cache),
            (Tmpfs, figures.shmem),
            (Sockets, figures.sock),
            (Kernel, figures.kernel),
        ]);
        let shared = estimates.mapped_shmem.min(figures.mapped).min(figures.shmem);
        carve(&mut parts, Shared, shared.max(estimates.segments), &[Tmpfs]);
        carve(&mut parts, Files, figures.mapped - shared, &[PageCache]);
        carve(&mut parts, Heaptrace, estimates.own[0], &[Anonymous]);

        let known = |part, estimate| figures.kernel_parts.get(&part).copied().unwrap_or(estimate);
        let mut left = figures.kernel;
        let mut take = |bytes: u64| {
            let taken = bytes.min(left);
            left -= taken;
            taken
        };
        let mut kernel = BTreeMap::from([
            (KernelPart::PageTables, take(known(KernelPart::PageTables, estimates.page_tables))),
            (KernelPart::Stacks, take(known(KernelPart::Stacks, estimates.stacks))),
        ]);
        carve(&mut parts, Heaptrace, take(estimates.own[1]), &[Kernel]);
        let (sockets, entries) = (take(estimates.sockets), take(known(KernelPart::DirectoryEntries, 0)));
        carve(&mut parts, Sockets, sockets, &[Kernel]);
        kernel.extend([(KernelPart::DirectoryEntries, entries), (KernelPart::Other, left)]);
        kernel.retain(|_, bytes| *bytes > 0);

        let rest = figures.current.saturating_sub(total(&parts));
        parts.extend((rest > 0).then_some((Unexplained, rest)));
        let evictable = figures.active_file.saturating_add(figures.inactive_file);
        Self {
            bytes: figures.current,
            limit_bytes: figures.limit,
            parts,
            kernel,
            working_set_bytes: figures.current.saturating_sub(figures.inactive_file),
            active_cache_bytes: figures.active_file.min(cache),
            dirty_bytes: figures.dirty,
            unevictable_cache_bytes: cache.saturating_sub(evictable),
            host_entries: figures.host_entries,
        }
    }

    pub fn of(&self, kind: Kind) -> u64 {
        self.parts.get(&kind).copied().unwrap_or(0)
    }

    /// The parts that are the resident memory of processes.
    pub fn resident_bytes(&self) -> u64 {
        [Kind::Anonymous, Kind::Shared, Kind::Files]
            .map(|it| self.of(it))
            .into_iter()
            .fold(0, u64::saturating_add)
    }

    /// What is left when the kernel has dropped all the caches that it can.
    pub fn needed_bytes(&self) -> u64 {
        let cache = self.of(Kind::PageCache).saturating_add(self.of(Kind::Files));
        let entries = self.kernel.get(&KernelPart::DirectoryEntries).copied().unwrap_or(0);
        self.bytes.saturating_sub(cache.saturating_sub(self.unevictable_cache_bytes)).saturating_sub(entries)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_parts_add_up_whatever_is_estimated(
            [anonymous, cache, shmem, sock, kernel, rest, mapped, tables, entries] in prop::array::uniform9(0..1000u64),
            [mapped_shmem, sockets, page_tables, stacks, own, maps, segments] in prop::array::uniform7(0..1000u64),
        ) {
            let (file, current) = (cache + shmem, anonymous + cache + shmem + sock + kernel + rest);
            let kernel_parts = [(KernelPart::PageTables, tables), (KernelPart::DirectoryEntries, entries)].into();
            let figures = Figures { current, anonymous, file, shmem, mapped, sock, kernel, kernel_parts, ..Default::default() };
            let charge = Charge::new(&figures, &Estimates { mapped_shmem, segments, sockets, page_tables, stacks, own: [own, maps] });
            prop_assert_eq!((total(&charge.parts), charge.of(Kind::Unexplained)), (current, rest));
            prop_assert_eq!(charge.kernel.values().sum::<u64>(), charge.of(Kind::Kernel));
        }
    }
}
