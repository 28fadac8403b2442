//! Turns a core's program headers into segments that can be trusted, and into a list of mappings.

use std::collections::HashMap;

use object::elf;

use crate::elf::headers::ProgramHeader;
use crate::process::maps::Mapping;

/// Memory that was written to the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    /// The bytes that the file holds.
    pub present: u64,
    /// The bytes that it would hold had it not been cut short.
    pub dumped: u64,
    pub memory_size: u64,
    flags: u32,
}

/// The loadable segments in address order, and how many were dropped because they overlap another
/// in memory or in the file. So no byte of a corrupt core is read twice.
pub(super) fn segments(entries: &[ProgramHeader], file_size: u64) -> (Vec<Segment>, usize) {
    let loads = entries.iter().filter(|entry| entry.kind == elf::PT_LOAD && entry.memory_size > 0);
    let mut segments: Vec<_> = loads
        .map(|entry| {
            let dumped = entry.file_size.min(entry.memory_size);
            let present = dumped.min(file_size.saturating_sub(entry.offset));
            let &ProgramHeader { address, offset, memory_size, flags, .. } = entry;
            Segment { address, offset, present, dumped, memory_size, flags }
        })
        .collect();
    let listed = segments.len();
    segments.sort_by_key(|segment| segment.offset);
    let mut end = 0;
    segments.retain(|segment| segment.present == 0 || claim(&mut end, segment.offset, segment.present));
    segments.sort_by_key(|segment| segment.address);
    let mut end = 0;
    segments.retain(|segment| claim(&mut end, segment.address, segment.memory_size));
    let dropped = listed - segments.len();
    (segments, dropped)
}

/// Moves `end` past a range, unless the range starts before it or wraps around.
fn claim(end: &mut u64, start: u64, length: u64) -> bool {
    start.checked_add(length).filter(|_| start >= *end).map(|next| *end = next).is_some()
}

/// One mapping for each segment, and one for each file mapping that has no segment, as `gcore`
/// writes none for unchanged code. A core has no inode numbers, so the files are numbered from 1.
pub(super) fn mappings(segments: &[Segment], mut files: Vec<Mapping>) -> Vec<Mapping> {
    files.sort_by_key(|file| file.start);
    let mut end = 0;
    files.retain(|file| file.start < file.end && claim(&mut end, file.start, file.end - file.start));
    let mut numbers = HashMap::new();
    for file in &mut files {
        let next = numbers.len() as u64 + 1;
        file.inode = *numbers.entry((file.path.clone(), file.deleted)).or_insert(next);
    }

    let mut mappings = Vec::new();
    for segment in segments {
        let (start, end) = (segment.address, segment.address + segment.memory_size);
        let file = files.binary_search_by_key(&start, |file| file.start).ok().map(|index| &files[index]);
        mappings.push(Mapping {
            start,
            // Some writers give only the dumped first page of a file mapping a segment.
            end: file.map_or(end, |file| file.end.max(end)),
            readable: segment.flags & elf::PF_R != 0,
            writable: segment.flags & elf::PF_W != 0,
            executable: segment.flags & elf::PF_X != 0,
            ..file.cloned().unwrap_or_default()
        });
    }
    files.retain(|file| segments.binary_search_by_key(&file.start, |segment| segment.address).is_err());
    mappings.append(&mut files);
    mappings.sort_by_key(|mapping| mapping.start);
    for index in 1..mappings.len() {
        mappings[index - 1].end = mappings[index - 1].end.min(mappings[index].start);
    }
    mappings
}
