//! Which parts of the Java heap are old and stay in place, and how much of it is in use.

use std::ops::Range;

use anyhow::{Context as _, Result};

use super::vm::Vm;
use crate::census::{Disturbance, MOVING};
use crate::reader::{CollectorState, Reader};

const NAMES: [(&str, &str); 6] = [
    ("UseG1GC", "G1"),
    ("UseParallelGC", "Parallel"),
    ("UseSerialGC", "Serial"),
    ("UseEpsilonGC", "Epsilon"),
    ("UseZGC", "ZGC"),
    ("UseShenandoahGC", "Shenandoah"),
];

/// A space, or a region of G1.
#[derive(Clone)]
struct Part {
    used: Range<u64>,
    is_old: bool,
    /// It has one large object or a piece of it, which is freed in place.
    is_humongous: bool,
}

pub(super) struct Spaces {
    pub name: &'static str,
    pub state: CollectorState,
    start: u64,
    /// Each entry of `old_ends` is for so many bits of address. What lies below that end was old at the beginning.
    shift: u32,
    old_ends: Vec<u64>,
    humongous: Vec<bool>,
    old_start: u64,
    full_collections: u32,
    collections: (u8, u32),
    is_blind: bool,
    pub disturbance: Disturbance,
}

impl Spaces {
    pub fn new(vm: &Vm, reader: &mut Reader) -> Result<Self> {
        let found = NAMES.into_iter().find(|(flag, _)| vm.is_on(reader, flag));
        let (_, name) = found.context("heaptrace does not know its JVM's collector")?;
        let is_active = vm.get(&["CollectedHeap::_is_stw_gc_active", "CollectedHeap::_is_gc_active"]);
        let [is_active, count] =
            [is_active.context("its JVM does not tell when it collects")?, vm.layout.heap_collections]
                .map(|it| vm.heap.wrapping_add(it));
        Ok(Self {
            name,
            state: CollectorState { is_active, count },
            start: vm.reserved.start,
            shift: 63,
            old_ends: Vec::new(),
            humongous: Vec::new(),
            old_start: 0,
            full_collections: 0,
            collections: (0, 0),
            is_blind: false,
            disturbance: Disturbance::None,
        })
    }

    /// It moves objects while the program runs, and not only in pauses that can be seen.
    pub fn is_concurrent(&self) -> bool {
        ["ZGC", "Shenandoah"].contains(&self.name)
    }

    /// With `is_blind`, every object counts as old.
    pub fn begin(&mut self, vm: &Vm, reader: &mut Reader, is_blind: bool) {
        let parts = self.parts(vm, reader).unwrap_or_default();
        let old_end = |part: &Part| if part.is_old { part.used.end } else { 0 };
        self.humongous = parts.iter().map(|it| it.is_humongous).collect();
        (self.old_start, self.shift, self.old_ends) = match parts.iter().find(|it| it.is_old) {
            _ if is_blind => (0, 63, vec![vm.reserved.end]),
            _ if self.name == "G1" => {
                (0, self.region_bits(vm, reader).unwrap_or(63), parts.iter().map(old_end).collect())
            }
            old => (old.map_or(0, |it| it.used.start), 63, old.map(old_end).into_iter().collect()),
        };
        (self.full_collections, self.collections) = (self.full_collections(reader), reader.collections());
        (self.is_blind, self.disturbance) = (is_blind, Disturbance::None);
    }

    /// The address as the census is to have it.
    #[inline(always)]
    pub fn tag(&self, address: u64) -> u64 {
        let end = self.old_ends.get((address.wrapping_sub(self.start) >> self.shift) as usize);
        if address >= self.old_start && end.is_some_and(|end| address < *end) {
            address
        } else {
            address | MOVING
        }
    }

    /// It is in the heap, and was old when the census was given it, but has been moved since.
    #[inline(always)]
    pub fn is_stale(&self, address: u64) -> bool {
        match self.disturbance {
            Disturbance::None => false,
            Disturbance::Some => address & MOVING == 0 && self.tag(address) != address,
            Disturbance::All => true,
        }
    }

    /// Notices what a collection has done to the old objects.
    #[inline(always)]
    pub fn keep_up(&mut self, vm: &Vm, reader: &mut Reader) {
        if reader.collections() != self.collections {
            self.after_collection(vm, reader);
        }
    }

    #[cold]
    fn after_collection(&mut self, vm: &Vm, reader: &mut Reader) {
        self.collections = reader.collections();
        reader.forget();
        if !self.is_blind && self.full_collections(reader) != self.full_collections {
            self.disturbance = Disturbance::All;
        }
        if self.shift == 63 || self.disturbance == Disturbance::All {
            return;
        }
        // G1 gives the old regions that it has emptied to young objects.
        let parts = self.parts(vm, reader).unwrap_or_default();
        for (index, end) in self.old_ends.iter_mut().enumerate().filter(|(_, end)| **end != 0) {
            if parts.get(index).is_none_or(|part| !part.is_old || part.used.end < *end) {
                *end = 0;
                self.disturbance = if self.humongous[index] { self.disturbance } else { Disturbance::Some };
            }
        }
    }

    /// The count of those follows that of all collections.
    fn full_collections(&self, reader: &mut Reader) -> u32 {
        reader.int(self.state.count, 4).unwrap_or(0)
    }

    /// By objects, live or not.
    pub fn used(&self, vm: &Vm, reader: &mut Reader) -> Option<u64> {
        let inner = |names: &[&str]| {
            names.iter().try_fold(vm.heap, |at, name| Some(at.wrapping_add(vm.get(&[name])?)))
        };
        match self.name {
            "Shenandoah" => vm.field(reader, vm.heap, &["ShenandoahHeap::_used"]).or_else(|| {
                let all = vm.field(reader, vm.heap, &["ShenandoahHeap::_global_generation"])?;
                vm.field(reader, all, &["ShenandoahGeneration::_used"])
            }),
            "ZGC" => {
                // JDK 21 and 22 have two, and call the older X.
                let is_older = vm.get(&["XHeap"]).is_some() && !vm.is_on(reader, "ZGenerational");
                let name = |rest: &str| format!("{}{rest}", if is_older { 'X' } else { 'Z' });
                let allocator = inner(&[&name("CollectedHeap::_heap"), &name("Heap::_page_allocator")])?;
                vm.field(reader, allocator, &[&name("PageAllocator::_used")]).or_else(|| {
                    let first = vm
                        .field(reader, allocator, &["ZPageAllocator::_partitions"])
                        .filter(|_| !vm.is_on(reader, "UseNUMA"))?;
                    vm.field(reader, first, &["ZPartition::_used"])
                })
            }
            _ => Some(
                self.parts(vm, reader)?
                    .iter()
                    .map(|it| {
                        it.used.end.saturating_sub(it.used.start).min(vm.reserved.end - vm.reserved.start)
                    })
                    .sum(),
            ),
        }
    }

    fn region_bits(&self, vm: &Vm, reader: &mut Reader) -> Option<u32> {
        let address = vm.get(&["G1HeapRegion::LogOfHRGrainBytes", "HeapRegion::LogOfHRGrainBytes"])?;
        reader.int(address, 0).filter(|bits| (16..40).contains(bits))
    }

    /// G1's are in order, and include those that are not in use.
    fn parts(&self, vm: &Vm, reader: &mut Reader) -> Option<Vec<Part>> {
        let (young, old, bounds) = match self.name {
            "G1" => return self.regions(vm, reader),
            "Parallel" => {
                let young = vm.field(reader, 0, &["ParallelScavengeHeap::_young_gen"])?;
                let old = vm.field(reader, 0, &["ParallelScavengeHeap::_old_gen"])?;
                let young = ["eden", "from", "to"]
                    .map(|it| vm.field(reader, young, &[&format!("PSYoungGen::_{it}_space")]));
                let bounds = [
                    vm.get(&["MutableSpace::_bottom", "ImmutableSpace::_bottom"])?,
                    vm.get(&["MutableSpace::_top"])?,
                ];
                (young, vm.field(reader, old, &["PSOldGen::_object_space"]), bounds)
            }
            name => {
                let bounds = [
                    vm.get(&["ContiguousSpace::_bottom", "Space::_bottom"])?,
                    vm.get(&["ContiguousSpace::_top"])?,
                ];
                if name == "Epsilon" {
                    ([None; 3], vm.field(reader, vm.heap, &["EpsilonHeap::_space"]), bounds)
                } else {
                    let young = vm.field(
                        reader,
                        vm.heap,
                        &["SerialHeap::_young_gen", "GenCollectedHeap::_young_gen"],
                    )?;
                    let old =
                        vm.field(reader, vm.heap, &["SerialHeap::_old_gen", "GenCollectedHeap::_old_gen"])?;
                    let young = ["eden", "from", "to"]
                        .map(|it| vm.field(reader, young, &[&format!("DefNewGeneration::_{it}_space")]));
                    (young, vm.field(reader, old, &["TenuredGeneration::_the_space"]), bounds)
                }
            }
        };
        let spaces = young.into_iter().flatten().map(|it| (it, false)).chain([(old?, true)]);
        let part = |(space, is_old)| {
            Some(Part {
                used: reader.long(space, bounds[0])?..reader.long(space, bounds[1])?,
                is_old,
                is_humongous: false,
            })
        };
        spaces.map(part).collect()
    }

    fn regions(&self, vm: &Vm, reader: &mut Reader) -> Option<Vec<Part>> {
        let get = |name: &str| vm.get(&[&format!("G1{name}"), name]);
        let table = vm.heap.wrapping_add(get("CollectedHeap::_hrm")? + get("HeapRegionManager::_regions")?);
        let [first, count] =
            ["_base", "_length"].map(|it| reader.long(table, get(&format!("HeapRegionTable::{it}"))?));
        let (top, kind) =
            (get("HeapRegion::_top").or(get("ContiguousSpace::_top"))?, get("HeapRegion::_type")?);
        let [old, humongous] =
            [get("HeapRegionType::OldMask")?, get("HeapRegionType::HumongousMask")?].map(|it| it as u32);
        let (old, bits, first) = (
            old | get("HeapRegionType::ArchiveMask").unwrap_or(0) as u32,
            self.region_bits(vm, reader)?,
            first?,
        );
        let part = |index: u64| {
            let (start, region) =
                (self.start.wrapping_add(index << bits), reader.long(first, 8 * index).filter(|it| *it != 0));
            let (end, kind) =
                region.and_then(|it| reader.long(it, top).zip(reader.int(it, kind))).unwrap_or((start, 0));
            Part {
                used: start..end,
                is_old: kind & (old | humongous) != 0,
                is_humongous: kind & humongous != 0,
            }
        };
        Some((0..count?.min(1 << 20)).map(part).collect())
    }
}
