//! Adds up the marks: how much of each group is lost, and what holds the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use heaptrace_profile::census::{CHAINS, Census, Chain, EXAMPLES, Group, Source, Tally};

use super::graph::{Graph, Object};
use super::mark::MARKED;
use super::paths::{Path, Reach, Start};

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    count: u64,
}

pub(super) fn add_up(census: &mut Census, graph: &Graph, table: &[Object], paths: &[Path]) {
    let (groups, mut sums) = (&mut census.types, vec![Sum::default(); paths.len()]);
    graph.blocks.each(0..table.len(), |number, extent| {
        let path = (table[number].tag & !MARKED) as usize;
        let sum = &mut sums[path];
        sum.count += 1;
        sum.bytes += extent.end - extent.start;
        if sum.count <= EXAMPLES as u64 && paths[path].reach == Reach::Lost {
            let examples = &mut groups[paths[path].group as usize].unreachable_examples;
            examples.extend((examples.len() < EXAMPLES).then_some(extent.start));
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
    let names: Vec<String> = groups.iter().map(|group| group.description.clone()).collect();
    for (sum @ Sum { count, bytes }, heaviest) in shares {
        let path = &paths[heaviest];
        let Group { tally, holders, lost_with, .. } = &mut groups[path.group as usize];
        add(tally, path.reach, sum);
        add(&mut census.totals, path.reach, sum);
        let list = if path.reach == Reach::Lost { lost_with } else { holders };
        if list.len() < CHAINS {
            let root = match path.start {
                Start::Root(number) => Source::Root(graph.roots[number as usize].name.clone()),
                Start::Nothing => Source::Nothing,
                Start::Cycle => Source::Cycle,
                Start::Overflow => Source::Overflow,
            };
            let (chain, interior) = (chain(path, paths, &names), path.reach == Reach::Interior);
            list.push(Chain { root, chain, interior, count, bytes });
        }
    }
}

fn add(tally: &mut Tally, reach: Reach, Sum { count, bytes }: Sum) {
    tally.count += count;
    tally.bytes += bytes;
    let (part_count, part_bytes) = match reach {
        Reach::Direct => return,
        Reach::Interior => (&mut tally.interior_count, &mut tally.interior_bytes),
        Reach::Lost => (&mut tally.unreachable_count, &mut tally.unreachable_bytes),
    };
    *part_count += count;
    *part_bytes += bytes;
}

fn chain(last: &Path, paths: &[Path], names: &[String]) -> Vec<String> {
    let parent = |path: &Path| path.parent.map(|number| &paths[number as usize]);
    let steps = std::iter::successors(parent(last), |path| parent(path));
    let mut chain = Vec::from_iter(last.elided.then(|| "...".into()));
    chain.extend(steps.map(|path| names[path.group as usize].clone()));
    chain.reverse();
    chain
}
