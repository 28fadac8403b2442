//! Adds up the marks: how much of each group is lost, and what holds the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::blocks::Blocks;
use super::graph::{Node, TAG};
use super::mark::{MARKED, Path, Reach, Start};
use super::report::{Group, Holder};
use super::roots::Root;
use super::signature::EXAMPLES;

/// How many holders a group lists.
const LISTED: usize = 5;

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    count: u64,
}

pub(super) fn add_up(groups: &mut [Group], blocks: &Blocks, nodes: &[Node], paths: &[Path], roots: &[Root]) {
    let mut sums = vec![Sum::default(); paths.len()];
    blocks.each(0..blocks.len(), |number, block| {
        let path = (nodes[number][TAG] & !MARKED) as usize;
        let sum = &mut sums[path];
        sum.count += 1;
        sum.bytes += block.end - block.start;
        if sum.count <= EXAMPLES as u64 && paths[path].reach == Reach::Lost {
            let examples = &mut groups[paths[path].group as usize].unreachable_examples;
            examples.extend((examples.len() < EXAMPLES).then_some(block.start));
        }
    });

    // The sum over all the ways from one start to one group, and the heaviest of those ways.
    let mut shares = BTreeMap::new();
    for (number, (path, sum)) in paths.iter().zip(&sums).enumerate().filter(|(_, (_, sum))| sum.count > 0) {
        let (total, heaviest) =
            shares.entry((path.group, path.reach, path.start)).or_insert((Sum::default(), number));
        total.count += sum.count;
        total.bytes += sum.bytes;
        if sum.bytes > sums[*heaviest].bytes {
            *heaviest = number;
        }
    }
    let mut shares = Vec::from_iter(shares.into_values());
    shares.sort_by_key(|(total, _)| Reverse(total.bytes));
    let descriptions: Vec<String> = groups.iter().map(|group| group.description.clone()).collect();
    for (Sum { count, bytes }, heaviest) in shares {
        let path = &paths[heaviest];
        let Group { tally, holders, lost_with, .. } = &mut groups[path.group as usize];
        match path.reach {
            Reach::Direct => {}
            Reach::Interior => {
                tally.interior_count += count;
                tally.interior_bytes += bytes;
            }
            Reach::Lost => {
                tally.unreachable_count += count;
                tally.unreachable_bytes += bytes;
            }
        }
        let list = if path.reach == Reach::Lost { lost_with } else { holders };
        if list.len() < LISTED {
            let root = match path.start {
                Start::Root(number) => &roots[number as usize].name,
                Start::Nothing => "nothing",
                Start::Cycle => "a cycle",
                Start::Untold => "one of too many chains to tell apart",
            };
            let (chain, interior) = (chain(path, paths, &descriptions), path.reach == Reach::Interior);
            list.push(Holder { root: root.into(), chain, interior, count, bytes });
        }
    }
}

fn chain(last: &Path, paths: &[Path], descriptions: &[String]) -> Vec<String> {
    let parent = |path: &Path| path.parent.map(|number| &paths[number as usize]);
    let steps = std::iter::successors(parent(last), |path| parent(path));
    let mut chain: Vec<String> = steps.map(|path| descriptions[path.group as usize].clone()).collect();
    chain.reverse();
    chain.extend(last.elided.then(|| "...".into()));
    chain
}
