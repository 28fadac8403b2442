//! Only the objects that no root reaches, which needs no type and no name.

use super::{Edge, Heap, Objects};

#[derive(Default)]
pub struct Unreachable {
    /// In the order of their numbers.
    pub addresses: Vec<u64>,
    /// The references from one of them to another, as indexes into `addresses`.
    pub references: Vec<[u32; 2]>,
    /// The bytes that could not be read, and may hold some of them.
    pub unread: u64,
}

/// A pointer into the middle of an object keeps it, as it does for LeakSanitizer.
pub fn unreachable(mut heap: impl Heap) -> Unreachable {
    let Objects { table, unread, .. } = heap.objects();
    let (mut found, mut numbers) = (Unreachable { unread, ..Unreachable::default() }, Vec::new());
    let (mut is_reached, mut pending) = (vec![false; table.len()], Vec::new());
    let mut reach = |edge: Edge, pending: &mut Vec<u32>| {
        if !std::mem::replace(&mut is_reached[edge.object()], true) {
            pending.push(edge.object() as u32);
        }
    };
    heap.roots().iter().flat_map(|root| &root.edges).for_each(|edge| reach(*edge, &mut pending));
    while let Some(number) = pending.pop().map(|number| number as usize) {
        found.unread += heap.references(number, table[number].handle, |edge, _| reach(edge, &mut pending));
    }
    heap.extents(|number, extent| {
        if !is_reached[number] {
            numbers.push(number);
            found.addresses.push(extent.start);
        }
    });
    for (from, &number) in (0..).zip(&numbers) {
        found.unread += heap.references(number, table[number].handle, |edge, _| {
            found.references.extend(numbers.binary_search(&edge.object()).map(|to| [from, to as u32]));
        });
    }
    found
}
