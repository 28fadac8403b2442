//! Turns the ledger into holders and types, as a report has them.

use std::cmp::Reverse;

use foldhash::HashMap;
use heaptrace_os::process::contents;
use heaptrace_profile::census::{CHAINS, Chain, Group, Kind, Source};
use heaptrace_profile::holders::{Amount, Coverage, Holder, Holdings, TypeShare};

use super::ledger::Ledger;
use super::paths::{Node, NodeId, Paths};
use super::places::Places;
use super::{Context, Labels, Outcome, Owner, Segment, TypeId};
use crate::text::excerpt;

/// The count and the bytes of each type, and the untouched bytes of all.
#[derive(Clone, Default)]
struct Shares(HashMap<TypeId, [u64; 2]>, u64);

pub(super) fn list(mut ledger: Ledger, context: &mut Context) -> Outcome {
    ledger.paths.mark_loops();
    let (labels, nodes) = (&context.labels, &ledger.paths.nodes);
    let places = Places::new(&ledger, labels);
    let ends = places.holders();
    // After the holders come the unreached objects, the garbage, and what is too small to list.
    let (unreached, unlisted) = (ends.len(), ends.len() + 2);
    let mut holder_of = vec![unlisted; places.all.len()];
    ends.iter().enumerate().for_each(|(holder, at)| holder_of[*at] = holder);
    for (at, place) in places.all.iter().enumerate() {
        if holder_of[at] == unlisted {
            holder_of[at] = holder_of[place.parent];
        }
    }
    let holder_of = |node: usize| match nodes[node].parent {
        top @ (Paths::UNREACHED | Paths::GARBAGE) => unreached + top as usize,
        _ => holder_of[places.of_node[node]],
    };
    let mut shares = vec![Shares::default(); unlisted + 1];
    nodes.iter().enumerate().for_each(|(index, node)| shares[holder_of(index)].add(node));
    let holders =
        Vec::from_iter(ends.iter().zip(&shares).map(|(at, it)| describe(*at, it, &places, nodes, labels)));
    let mut soft = Shares::default();
    nodes.iter().filter(|it| it.owner == Owner::Soft).for_each(|it| soft.add(it));

    for (holder, Shares(by_type, _)) in holders.iter().zip(&shares) {
        for (type_id, &[count, bytes]) in by_type {
            let chain = Chain {
                root: Source::Root(holder.path.clone()),
                chain: Vec::new(),
                interior: false,
                count,
                bytes,
            };
            ledger
                .groups
                .get_mut(type_id.0 as usize)
                .into_iter()
                .for_each(|it| it.holders.push(chain.clone()));
        }
    }
    let blocks = ledger.blocks.iter().map(|&(address, size, node)| (address, size, holder_of(node as usize)));
    let blocks = blocks.filter(|(.., holder)| *holder < unreached || *holder == unlisted);
    let blocks = blocks
        .map(|(address, size, holder)| (address, size, (holder < unreached).then_some(holder)))
        .collect();
    let mut roots = HashMap::default();
    let is_top = |node: NodeId| nodes[node as usize].parent == node;
    for (index, node) in (0..).zip(nodes).filter(|(index, node)| is_top(node.parent) && !is_top(*index)) {
        *roots.entry(node.step).or_default() += places.totals[index as usize];
    }
    let [unreached, garbage] =
        [Paths::UNREACHED, Paths::GARBAGE].map(|it| shares[unreached + it as usize].amount(labels));
    let reading = Coverage { heap_bytes: nodes.iter().map(|node| node.bytes).sum(), ..Coverage::default() };
    Outcome {
        holdings: Holdings {
            holders,
            garbage,
            unreached,
            softly_held: soft.amount(labels),
            reading,
            ..Holdings::default()
        },
        collectable_bytes: ledger.collectable_bytes,
        is_outrun: ledger.is_outrun,
        lost_elements: ledger.lost_elements,
        roots,
        types: name(ledger.groups, context),
        blocks,
    }
}

impl Shares {
    fn add(&mut self, node: &Node) {
        self.1 += node.untouched;
        if node.bytes > 0 {
            let [count, bytes] = self.0.entry(node.type_id).or_default();
            (*count, *bytes) = (*count + node.count, *bytes + node.bytes);
        }
    }

    fn amount(&self, labels: &Labels) -> Amount {
        let share = |(id, &[count, bytes]): (&TypeId, &[u64; 2])| TypeShare {
            name: labels.type_name(*id).into(),
            count,
            bytes,
        };
        let types = Vec::from_iter(self.0.iter().map(share));
        let (count, bytes) = (types.iter().map(|it| it.count).sum(), types.iter().map(|it| it.bytes).sum());
        let mut amount = Amount { count, bytes, untouched_bytes: self.1, types, ..Amount::default() };
        amount.keep_largest_types();
        amount
    }
}

/// Of a holder's path, from the last to the first. A library's long way to an object says less than the object's class,
/// and is not the same in each reading.
fn segments<'a>(at: usize, places: &'a Places, nodes: &[Node], labels: &'a Labels) -> Vec<&'a Segment> {
    let mut way = Vec::new();
    for at in std::iter::successors(Some(at), |at| Some(places.all[*at].parent)) {
        let Some(segment) = places.segment(at) else { break };
        way.push((segment, places.all[at].has_objects.then(|| &nodes[places.all[at].node as usize])));
        if matches!(segment, Segment::Frame(_)) {
            break;
        }
    }
    let start = way.array_windows().enumerate().find_map(|(index, [(next, _), (_, node)])| {
        let (class, is_own) = labels.class(node.filter(|_| matches!(next, Segment::Field(_)))?.type_id)?;
        let longest = match (*node)?.owner {
            Owner::User => 6,
            _ if is_own => 0,
            _ => 3,
        };
        (way.len() > longest).then_some((index + 1, class))
    });
    let kept = way.iter().take(start.map_or(usize::MAX, |(count, _)| count)).map(|(segment, _)| *segment);
    kept.chain(start.map(|(_, class)| class)).collect()
}

fn describe(at: usize, shares: &Shares, places: &Places, nodes: &[Node], labels: &Labels) -> Holder {
    let (place, mut holder) = (&places.all[at], Holder { processes: 1, ..Holder::default() });
    let segments = segments(at, places, nodes, labels);
    for segment in segments.into_iter().rev() {
        holder.is_unnamed |= matches!(segment, Segment::Place(_));
        holder.path += segment.text();
        holder.steps.push(holder.path.len());
    }
    let name = |id: TypeId| Some(labels.type_name(id).to_owned()).filter(|name| !name.is_empty());
    let first = &nodes[place.node as usize];
    let elements = places.elements(at).map(|at| &places.all[at]).filter(|it| 2 * it.total >= place.total / 8);
    let of_elements =
        elements.filter(|it| it.has_objects).and_then(|it| name(nodes[it.node as usize].type_id));
    let own_type = name(first.type_id).filter(|_| place.has_objects);
    let linked = place.linked.map(|it| nodes[it as usize].type_id);
    let chain_length = linked.and_then(|it| shares.0.get(&it)).map(|[count, _]| *count);
    // Each link of a chain may be a short collection.
    match place.collection.filter(|(it, _)| linked.is_none() || it.length.is_none_or(|length| length > 8)) {
        Some((collection, sum)) => {
            // What wraps a collection, as a cache's function or a smart pointer does, is not always worth naming.
            let is_wrapper = first.runtime == heaptrace_profile::holders::Runtime::Python;
            holder.type_name = own_type.filter(|_| is_wrapper).or(name(collection.type_id));
            holder.length = collection.length.map(|_| sum);
            holder.is_several = collection.length.is_some_and(|longest| longest < sum);
            holder.element_type = collection.element.and_then(name).or(of_elements);
        }
        None if let Some(linked) = linked => {
            holder.length = chain_length;
            (holder.is_linked, holder.element_type) = (true, name(linked));
        }
        None if place.count > 1 => (holder.length, holder.element_type) = (Some(place.count), own_type),
        None => {
            let elements = elements.filter(|it| it.count > 1 && 2 * it.total >= place.total);
            (holder.type_name, holder.length) = (own_type, elements.map(|it| it.count));
            holder.element_type = of_elements.filter(|_| elements.is_some());
        }
    }
    Holder { runtime: first.runtime, amount: shares.amount(labels), ..holder }
}

fn name(groups: Vec<Group>, context: &mut Context) -> Vec<Group> {
    let mut types = Vec::new();
    for (mut group, (name, kind)) in
        groups.into_iter().zip(&context.labels.types).filter(|(it, _)| it.tally.count > 0)
    {
        (group.kind, group.description) = (*kind, name.to_string());
        group.name = (*kind == Kind::Class).then(|| name.to_string());
        group.holders.sort_by_key(|chain| Reverse(chain.bytes));
        group.holders.truncate(CHAINS);
        // A holder's figure for a type includes the parts of its objects, which can be of other types.
        let tally = group.tally;
        let mut left = [tally.count - tally.unreachable_count, tally.bytes - tally.unreachable_bytes];
        for chain in &mut group.holders {
            (chain.count, chain.bytes) = (chain.count.min(left[0]), chain.bytes.min(left[1]));
            left = [left[0] - chain.count, left[1] - chain.bytes];
        }
        group.holders.retain(|chain| chain.count > 0);
        for example in group.examples.iter_mut().filter(|_| contents::are_shown()) {
            let head = context.reader.bytes(example.address, group.min_size.min(256) as usize);
            example.text = excerpt(&head, *kind);
        }
        types.push(group);
    }
    types
}
