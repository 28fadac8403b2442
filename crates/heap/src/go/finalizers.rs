//! The objects that have finalizers. The collector keeps what they point to, so a cycle through one is never freed.
//! Nor is any that waits in the queue behind a finalizer that does not return.

use super::descriptors::Shape;
use super::process::Process;
use super::word;
use crate::reader::Reader;

/// The offset of the pointer's type, in what follows a special record and in an entry of the queue.
const TYPE_IN_RECORD: u64 = 24;
const TYPE_IN_ENTRY: u64 = 32;
const OBJECT_IN_ENTRY: u64 = 8;
/// A block of the queue starts with the next of all blocks.
const COUNT: u64 = 16;
const FIRST_ENTRY: u64 = 24;
const ENTRY: u64 = 40;
const ENTRIES: u64 = 101;

impl Process {
    /// The address of each, and the descriptor of its type.
    pub(super) fn finalized(&mut self, reader: &mut Reader) -> Vec<(u64, u64)> {
        let with_type = |(after, object): (u64, u64)| (object, after + TYPE_IN_RECORD);
        let mut found = Vec::from_iter(self.specials(reader).into_iter().map(with_type));
        let mut seen = foldhash::HashSet::default();
        for variable in self.image.variables(&["runtime.queuefinalizer"]) {
            let mut next = word(reader, variable);
            while let Some(block) = next.filter(|it| (1..1 << 48).contains(it) && seen.insert(*it)) {
                let count = reader.number(block + COUNT, 4).filter(|count| *count <= ENTRIES);
                let Some(count) = count.filter(|_| !self.spans.may_have(block)) else { break };
                let entries = (0..count).map(|index| block + FIRST_ENTRY + index * ENTRY);
                found.extend(
                    entries.filter_map(|it| Some((word(reader, it + OBJECT_IN_ENTRY)?, it + TYPE_IN_ENTRY))),
                );
                next = word(reader, block);
            }
        }
        // A record of another kind has no type there.
        let typed = |(object, slot): (u64, u64)| match word(reader, slot)
            .and_then(|it| self.descriptors.get(reader, it))?
            .shape
        {
            Shape::Pointer(descriptor) => Some((object, descriptor)),
            _ => None,
        };
        found.into_iter().filter_map(typed).collect()
    }
}
