//! Whether a class that is there now was there at the time of a call.
//!
//! A later class can get every address of one that was unloaded. So when the collector finishes a walk, what it
//! finds at a method's address may not be what ran. Classes are unloaded only with their loader.

use foldhash::HashMap;
use heaptrace_os::own::clock::monotonic_ns;

use super::layout::Layout;
use super::method::class_mark;
use crate::runtime::peek::Peek;

const MOST_LOADERS: usize = 1 << 16;

pub struct Classes {
    /// By a loader's address: one of its classes, that class's mark, and when they were first seen.
    loaders: HashMap<u64, (u64, u64, u64)>,
    /// The count of garbage collections, and when it was first seen.
    collections: (u32, u64),
}

impl Classes {
    pub fn list(layout: &Layout, memory: &Peek) -> Self {
        let next = |loader: &u64| memory.word(*loader, layout.loader_next);
        let witness = |loader| {
            let class = memory.word(loader, layout.loader_classes)?;
            Some((loader, (class, class_mark(class, layout, memory)?, monotonic_ns())))
        };
        let loaders = std::iter::successors(memory.word(layout.first_loader, 0), next).take(MOST_LOADERS);
        Self { loaders: loaders.filter_map(witness).collect(), collections: (0, 0) }
    }

    pub fn had(&mut self, class: u64, time_ns: u64, layout: &Layout, memory: &Peek) -> Option<bool> {
        /// No JVM collects, unloads a class, and loads and links another in less.
        const TOO_SHORT_NS: u64 = 5_000_000;
        let loader = memory.word(class, layout.class_loader)?;
        match self
            .loaders
            .get(&loader)
            .filter(|(class, mark, _)| class_mark(*class, layout, memory) == Some(*mark))
        {
            Some((.., seen_ns)) if *seen_ns <= time_ns => return Some(true),
            Some(_) => {}
            None if self.loaders.len() > 2 * MOST_LOADERS => *self = Self::list(layout, memory),
            None => {
                self.loaders.insert(loader, (class, class_mark(class, layout, memory)?, monotonic_ns()));
            }
        }
        // Only a collection that begins after the call can unload what was running.
        let count = memory.get(memory.word(layout.java_heap, 0)?, layout.heap_collections)?;
        if count != self.collections.0 {
            self.collections = (count, monotonic_ns());
        }
        Some(self.collections.1 <= time_ns || monotonic_ns().saturating_sub(time_ns) < TOO_SHORT_NS)
    }
}
