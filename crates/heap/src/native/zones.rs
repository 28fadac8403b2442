//! A quick test of whether a word may be a pointer into a heap.

use std::ops::Range;

use heaptrace_os::memory::Memory;

use crate::census::Context;
use crate::reader::PAGE;

/// A running process maps new memory beside the old. This much is allowed for, or twice what it has.
const LEAST_MARGIN: u64 = 1 << 30;

pub(crate) struct Zones {
    /// In order.
    all: Vec<Range<u64>>,
    /// From the first to the last.
    extent: Range<u64>,
    /// Of all the mappings.
    end: u64,
}

impl Zones {
    /// The anonymous memory that is no module's data and no main stack, and the room beside it.
    pub fn new(memory: &dyn Memory, modules: impl Iterator<Item = Range<u64>>, is_live: bool) -> Self {
        let is_heap = |it: &&heaptrace_os::process::maps::Mapping| {
            (it.inode == 0 || it.path.starts_with("/anon_hugepage")) && it.path.as_os_str() != "[stack]"
        };
        let heaps = || memory.mappings().iter().filter(is_heap).filter(|it| it.writable);
        let size = heaps().map(|it| it.end - it.start).fold(0, u64::saturating_add);
        let margin = if is_live { LEAST_MARGIN.max(size.saturating_mul(2)) } else { 0 };
        // Small numbers are far more common than pointers to below a program that is loaded low.
        let below = |start: u64| if start < 1 << 32 { start } else { start.saturating_sub(margin) };
        let mut zones = Vec::from_iter(heaps().map(|it| below(it.start)..it.end.saturating_add(margin)));
        zones.sort_by_key(|it| it.start);
        zones.dedup_by(|next, kept| {
            (next.start <= kept.end).then(|| kept.end = kept.end.max(next.end)).is_some()
        });
        let others = memory.mappings().iter().filter(|it| !is_heap(it)).map(|it| it.range());
        for hole in others.chain(modules) {
            let around = zones.partition_point(|it| it.end <= hole.start)
                ..zones.partition_point(|it| it.start < hole.end);
            if let Some([first, .., last] | [first @ last]) = zones.get(around.clone()) {
                let rest = [first.start..hole.start, hole.end..last.end];
                zones.splice(around, rest.into_iter().filter(|it| !it.is_empty()));
            }
        }
        let extent = zones.first().zip(zones.last()).map_or(0..0, |(first, last)| first.start..last.end);
        let end = memory.mappings().iter().map(|it| it.end).rfind(|end| *end < 1 << 60).unwrap_or(0);
        Self { all: zones, extent, end }
    }

    #[inline]
    pub fn contains(&self, word: u64) -> bool {
        self.extent.contains(&word)
            && self.all.get(self.all.partition_point(|it| it.end <= word)).is_some_and(|it| it.start <= word)
    }

    /// Calls `each` with the address and the value of every word of `range` that may be such a pointer.
    #[inline]
    pub fn each_pointer(
        &self,
        context: &mut Context,
        range: Range<u64>,
        mut each: impl FnMut(&mut Context, u64, u64),
    ) {
        let word = context.reader.machine.word_size as u64;
        // A damaged size or address must not send it beyond the mappings.
        let range = range.start.min(self.end)..range.end.min(self.end);
        context.each_run(range, |context, range| {
            let mut slot = range.start.next_multiple_of(word);
            while slot.saturating_add(word) <= range.end {
                let machine = context.reader.machine;
                let Some(bytes) = context.reader.rest_of_page(slot) else {
                    let end = (slot - slot % PAGE).saturating_add(PAGE).min(range.end);
                    (context.unread, slot) = (context.unread + (end - slot), end);
                    continue;
                };
                let bytes = &bytes[..bytes.len().min((range.end - slot).min(PAGE) as usize)];
                let found = machine.words(bytes).enumerate().find(|(_, value)| self.contains(*value));
                match found {
                    Some((index, value)) => {
                        slot += (index as u64 + 1) * word;
                        each(context, slot - word, value);
                    }
                    None => slot += bytes.len() as u64,
                }
            }
        });
    }
}
