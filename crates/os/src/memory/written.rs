//! How much anonymous memory was used. A core has no resident sizes, and `gcore` writes untouched pages too.

use super::Memory;
use super::pthread::descriptor;
use crate::process::maps::Mapping;

const PAGE: u64 = 4096;
const MOST_SAMPLES: u64 = 4096;

/// An estimate of the bytes in anonymous pages that hold anything but zeros, stacks left out.
pub fn anonymous_bytes(memory: &dyn Memory) -> u64 {
    let is_stack = |mapping: &Mapping| {
        let mut pointers = memory.threads().iter().filter_map(|thread| thread.stack_pointer);
        pointers.any(|pointer| mapping.range().contains(&pointer)) || descriptor(memory, mapping).is_some()
    };
    let mappings = memory.mappings().iter().filter(|it| it.writable && it.inode == 0 && !is_stack(it));
    let parts: Vec<_> = mappings.flat_map(|mapping| memory.touched(mapping.range())).collect();
    let total = parts.iter().map(|part| part.end - part.start).fold(0, u64::saturating_add);
    // Odd, so as not to fall in step with an allocator's aligned chunks.
    let stride = ((total / PAGE / MOST_SAMPLES) | 1) * PAGE;
    let (mut page, mut skip, mut written) = ([0; PAGE as usize], 0, 0u64);
    for part in parts {
        while skip < part.end - part.start {
            let length = memory.read(part.start + skip, &mut page);
            written += u64::from(page[..length].iter().any(|byte| *byte != 0));
            skip = skip.saturating_add(stride);
        }
        skip -= part.end - part.start;
    }
    written.saturating_mul(stride)
}
