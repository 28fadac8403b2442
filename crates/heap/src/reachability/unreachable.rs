//! Only the blocks that no root reaches, which needs no type and no name.

use super::graph::{Graph, Object};
use super::lists::Edge;

/// Their addresses in order, and the pointers from one of them to another, as indexes into those. A pointer into the
/// middle of a block keeps it, as it does for LeakSanitizer.
pub(super) fn unreachable(graph: &Graph, table: &[Object]) -> (Vec<u64>, Vec<[u32; 2]>) {
    let (mut addresses, mut pointers, mut numbers) = (Vec::new(), Vec::new(), Vec::new());
    let (mut is_reached, mut pending) = (vec![false; table.len()], Vec::new());
    let mut reach = |edge: Edge, pending: &mut Vec<u32>| {
        if !std::mem::replace(&mut is_reached[edge.object()], true) {
            pending.push(edge.object() as u32);
        }
    };
    graph.roots.iter().flat_map(|root| &root.edges).for_each(|edge| reach(*edge, &mut pending));
    while let Some(number) = pending.pop().map(|number| number as usize) {
        graph.lists.follow(number, table[number].link, |edge| reach(edge, &mut pending));
    }
    graph.blocks.each(0..table.len(), |number, extent| {
        if !is_reached[number] {
            numbers.push(number);
            addresses.push(extent.start);
        }
    });
    for (from, &number) in (0..).zip(&numbers) {
        graph.lists.follow(number, table[number].link, |edge| {
            pointers.extend(numbers.binary_search(&edge.object()).map(|to| [from, to as u32]));
        });
    }
    (addresses, pointers)
}
