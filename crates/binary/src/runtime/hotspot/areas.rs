//! Where the JVM's own memory lies.

use std::collections::BTreeSet;
use std::ops::Range;

use heaptrace_os::elf::Module;

use super::layout::Described;
use crate::runtime::peek::Peek;

pub struct Areas {
    pub heap: Range<u64>,
    pub code: Range<u64>,
    /// The tables do not give the metaspace's extent. These addresses are in it.
    pub metadata: BTreeSet<u64>,
}

/// `shift` turns the file's addresses into the process's.
pub fn areas(module: &Module, shift: u64, memory: &Peek) -> Option<Areas> {
    const MOST_CLASSES: usize = 1 << 16;
    let described = Described::read(module, shift, memory)?;
    let field = |base: u64, name: &str| memory.word(base, described.get(name)?).filter(|word| *word != 0);
    let heap = || {
        let reserved =
            field(0, "Universe::_collectedHeap")?.wrapping_add(described.get("CollectedHeap::_reserved")?);
        let start = field(reserved, "MemRegion::_start")?;
        Some(start..start.saturating_add(field(reserved, "MemRegion::_word_size")?.saturating_mul(8)))
    };
    let list = |first, next: &'static str| std::iter::successors(first, move |item| field(*item, next));
    let loaders = list(field(0, "ClassLoaderDataGraph::_head"), "ClassLoaderData::_next").take(MOST_CLASSES);
    let classes =
        loaders.flat_map(|loader| list(field(loader, "ClassLoaderData::_klasses"), "Klass::_next_link"));
    // A class is in one part of the metaspace, and its constants in the other. An array's class has none.
    let pool = |class| {
        field(class, "InstanceKlass::_constants")
            .filter(|pool| field(*pool, "ConstantPool::_pool_holder") == Some(class))
    };
    Some(Areas {
        heap: heap().unwrap_or_default(),
        code: field(0, "CodeCache::_low_bound")?..field(0, "CodeCache::_high_bound")?,
        metadata: classes.take(MOST_CLASSES).flat_map(|class| [Some(class), pool(class)]).flatten().collect(),
    })
}
