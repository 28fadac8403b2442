//! The code that a process has mapped.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use heaptrace_common::rule::Rule;

use super::files::{Known, Source};
use crate::target::maps::Mapping;
use crate::unwind;

#[derive(Clone)]
struct Region {
    end: u64,
    /// Added to an address, it gives the offset in the file.
    bias: u64,
    source: Source,
}

/// The kernel gives no notice of unmapping, so a region stays until another is mapped over it. No
/// stack can point into it meanwhile.
#[derive(Clone, Default)]
pub struct CodeMap(BTreeMap<u64, Region>);

impl CodeMap {
    pub fn map(&mut self, mapping: &Mapping, source: Source) {
        let (start, end) = (mapping.start, mapping.end);
        let covered = self.0.range(..end).rev().take_while(|(_, region)| region.end > start);
        for (old_start, old) in covered.map(|(start, region)| (*start, region.clone())).collect::<Vec<_>>() {
            self.0.remove(&old_start);
            if old_start < start {
                self.0.insert(old_start, Region { end: start, ..old.clone() });
            }
            if old.end > end {
                self.0.insert(end, old);
            }
        }
        self.0.insert(start, Region { end, bias: mapping.offset.wrapping_sub(start), source });
    }

    /// What holds the call before a return address, and where the return address falls in it: for a
    /// file, as its symbols count, and otherwise from the start of the mapping.
    pub fn find(&self, return_address: u64) -> Option<(&Source, u64)> {
        let call = return_address.checked_sub(1)?;
        let (_, region) = self.0.range(..=call).next_back().filter(|(_, region)| call < region.end)?;
        let offset = call.wrapping_add(region.bias);
        let within = match &region.source {
            Source::File(known) => known.module.address_of(offset)?,
            _ => offset,
        };
        Some((&region.source, within.wrapping_add(1)))
    }

    /// `None` if nothing is known to be mapped there.
    pub fn rule(&self, return_address: u64) -> Option<Rule> {
        Some(match self.find(return_address)? {
            (Source::File(known), address) => {
                known.table().rule(address).unwrap_or_else(unwind::frame_pointer_rule)
            }
            (Source::Unreadable(path), offset) if **path == *Path::new("[vdso]") => unwind::vdso_rule(offset),
            _ => unwind::frame_pointer_rule(),
        })
    }

    /// Gives the rule of every call in as many files as `budget`, in bytes of code, has room for. The
    /// allocator and the program come first, since nearly every stack passes through them.
    pub fn each_call(&self, budget: &mut u64, mut found: impl FnMut(u64, Rule)) {
        let regions = self.0.iter().filter_map(|(&start, region)| match &region.source {
            Source::File(known) => Some((start, region.end - start, start.wrapping_add(region.bias), known)),
            _ => None,
        });
        let mut regions: Vec<_> = regions.collect();
        regions.sort_by_key(|(_, size, _, known)| {
            (known.allocator.names.is_empty(), !known.is_program(), *size)
        });
        for (start, size, offset, known) in regions {
            let Some(left) = budget.checked_sub(size) else { continue };
            *budget = left;
            let mut code = vec![0; size as usize];
            let length = known.module.file.read_at(&mut code, offset).unwrap_or(0);
            // A mapping can begin with the tail of the segment before, so ask about its middle.
            let middle = length as u64 / 2;
            let Some(first) = known.module.address_of(offset + middle).and_then(|at| at.checked_sub(middle))
            else {
                continue;
            };
            known
                .table()
                .each_call(&code[..length], first, |address, rule| found(start + (address - first), rule));
        }
    }

    /// The process has only just started: it has no code yet, or a loader that has more to map.
    pub fn is_loading(&self) -> bool {
        let is_loader = |known: &Arc<Known>| {
            known.module.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"))
        };
        self.0.is_empty() || self.files().any(is_loader)
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<Known>> {
        self.0.values().filter_map(|region| match &region.source {
            Source::File(known) => Some(known),
            _ => None,
        })
    }
}
