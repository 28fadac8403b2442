//! jemalloc 5's extents, read from outside and with no symbols.
//!
//! jemalloc finds the descriptor of an extent through a radix tree, whose root is in its data. A leaf has an entry for
//! each page, and that of an extent's first page leads to a descriptor which names the page again. That circle shows a
//! word of the root for what it is. The layouts are in jemalloc's `rtree.h` and `edata.h`.

mod blocks;
mod extents;
mod roots;
mod statistics;
mod tree;

use std::collections::BTreeMap;
use std::time::Instant;

use heaptrace_os::elf::{constants, is_library};
use heaptrace_os::memory::Memory;
use heaptrace_os::process::maps::Mapping;
use memchr::memmem;

pub(crate) use self::blocks::Blocks;
pub use self::extents::{Extent, Heap, State};
use self::roots::Roots;
pub use self::statistics::statistics;
use self::tree::Shape;

/// `None` if the process has no jemalloc that has been used, or one whose layout is not known.
pub fn read(memory: &dyn Memory, deadline: Instant) -> Option<Heap> {
    if memory.machine().word_size != 8 || memory.machine().big_endian {
        return None;
    }
    let roots = Roots::find(memory);
    Shape::all().find_map(|shape| {
        let (mut descriptors, mut unsettled, mut is_whole) = (Vec::new(), 0, true);
        let mut leaves = BTreeMap::new();
        for leaf in shape.leaves(memory, &roots) {
            let before = descriptors.len();
            for batch in leaf.entries(memory).collect::<Vec<_>>().chunks(1 << 14) {
                is_whole &= Instant::now() < deadline;
                if is_whole {
                    unsettled += leaf.describe(memory, batch, &mut descriptors);
                }
            }
            leaves.extend(descriptors.get(before).map(|first| (leaf.first_page(first), leaf)));
        }
        let heap = extents::decode(&descriptors, shape.page_bits)?;
        Some(Heap { unsettled: heap.unsettled + unsettled, is_whole, leaves, ..heap })
    })
}

/// The environment variable from which the process's jemalloc takes its settings. A build may give it a prefix, as
/// redis's own does. `None` if the process has no jemalloc, whatever its layout.
pub fn settings_variable(memory: &dyn Memory) -> Option<String> {
    const NAME: &str = "MALLOC_CONF";
    let prefixed = |text: &[u8]| {
        memmem::find_iter(text, format!("{NAME}\0").as_bytes()).find_map(|at| {
            let is_of_name = |byte: &u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || *byte == b'_';
            let prefix = text[..at].rsplit(|byte| !is_of_name(byte)).next().filter(|it| !it.is_empty())?;
            Some(format!("{}{NAME}", prefix.escape_ascii()))
        })
    };
    let mark = constants::mark_of("jemalloc");
    let code = memory.mappings().iter().filter(|it| it.executable && may_have_it(it));
    let mut files = code.filter_map(|mapping| memory.open(mapping).ok());
    let file = files.find(|file| constants::find(file, |text| memmem::find(text, &mark)).is_some())?;
    Some(constants::find(&file, prefixed).unwrap_or(NAME.into()))
}

/// It is of the program, or of jemalloc's own library.
fn may_have_it(mapping: &Mapping) -> bool {
    mapping.inode != 0 && (!is_library(&mapping.path) || mapping.path.to_string_lossy().contains("jemalloc"))
}
