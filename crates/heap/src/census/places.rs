//! The paths by their names alone, whatever the types on the way, and the choice of those that are worth a line.

use foldhash::HashMap;

use super::ledger::{Ledger, add_lengths};
use super::paths::{NodeId, Paths};
use super::{Collection, Labels, Owner, Segment, SegmentId, Step};

/// A field of this size is a holder of its own. It is small, so that slow growth shows beside a large neighbour.
const LARGE_ENOUGH: u64 = 8 << 10;
/// With so many large fields, of which none has a quarter, the memory spreads out at their object.
const MANY_FIELDS: usize = 8;
const MOST_HOLDERS: usize = 1000;

#[derive(Default)]
pub(super) struct Place {
    /// It comes before its children. The first place is the parent of the roots.
    pub parent: usize,
    pub segment: Option<SegmentId>,
    pub children: Vec<usize>,
    /// Of all that lies at it and beyond.
    pub total: u64,
    /// Of the objects that its last step leads to.
    pub count: u64,
    bytes: u64,
    largest: u64,
    /// The node of those objects that holds most, or of the object that it lies in.
    pub node: NodeId,
    pub has_objects: bool,
    /// The longest that is here, and the sum of all their lengths.
    pub collection: Option<(Collection, u64)>,
    is_repeated: bool,
    /// The node of the objects here that lead to more and more of their type.
    pub linked: Option<NodeId>,
}

pub(super) struct Places<'a> {
    pub all: Vec<Place>,
    /// For each node. One that holds little has its parent's, and the unreached ones have the first.
    pub of_node: Vec<usize>,
    /// For each node, the bytes of it and of all that it leads to.
    pub totals: Vec<u64>,
    by_name: HashMap<(usize, SegmentId), usize>,
    labels: &'a Labels,
}

impl<'a> Places<'a> {
    pub fn new(ledger: &Ledger, labels: &'a Labels) -> Self {
        let nodes = &ledger.paths.nodes;
        let totals = ledger.paths.totals();
        let whole: u64 = nodes.iter().map(|node| node.bytes).sum();
        let least = (least_of(whole) / 4).max(whole / 50_000).max(1);
        let (all, of_node) = (vec![Place::default()], vec![0; nodes.len()]);
        let mut places = Self { all, of_node, totals, by_name: HashMap::default(), labels };
        for (index, node) in nodes
            .iter()
            .enumerate()
            .skip(Paths::GARBAGE as usize + 1)
            .filter(|(_, it)| it.owner != Owner::Soft)
        {
            let mut at = places.of_node[node.parent as usize];
            if places.totals[index] >= least && node.step.is_named() {
                at = labels
                    .segments_of(node.step)
                    .into_iter()
                    .fold(at, |at, it| places.child(at, it, node.parent));
                let place = &mut places.all[at];
                (place.count, place.bytes) = (place.count + node.count, place.bytes + node.bytes);
                place.largest = place.largest.max(node.largest);
                place.is_repeated |= node.is_repeated;
                if !place.has_objects || places.totals[index] > places.totals[place.node as usize] {
                    (place.node, place.has_objects) = (index as NodeId, true);
                }
            }
            let (place, totals) = (&mut places.all[at], &places.totals);
            let is_here = (node.step == Step::SAME || node.step.is_named()) && totals[index] >= least;
            if node.is_linked && is_here && place.linked.is_none_or(|it| totals[index] > totals[it as usize])
            {
                place.linked = Some(index as NodeId);
            }
            // A variable that is only a pointer goes by what it points to.

            let is_its_value = || match labels.type_name(nodes[node.parent as usize].type_id) {
                Labels::CELL => true,
                name => {
                    (name.is_empty() || name.ends_with('*'))
                        && totals[index] > totals[place.node as usize] / 2
                }
            };
            if node.step == Step::SAME && node.parent == place.node && is_its_value() {
                place.node = index as NodeId;
            }
            places.of_node[index] = at;
            places.all[at].total += node.bytes;
        }
        for index in (1..places.all.len()).rev() {
            let Place { parent, total, .. } = places.all[index];
            places.all[parent].total += total;
            places.all[index].linked.take_if(|it| places.totals[*it as usize] < total / 2);
        }
        let mut collections = Vec::from_iter(&ledger.collections);
        collections.retain(|((node, _), _)| places.totals[*node as usize] >= least);
        collections.sort_by_key(|(key, _)| **key);
        for (&(node, step), &found) in collections {
            let is_cut = nodes[node as usize].step == Step::CUT;
            places.add_collection(places.of_node[node as usize], step, found, is_cut);
        }
        places
    }

    fn child(&mut self, parent: usize, segment: SegmentId, node: NodeId) -> usize {
        *self.by_name.entry((parent, segment)).or_insert_with(|| {
            let index = self.all.len();
            self.all.push(Place { parent, segment: Some(segment), node, ..Place::default() });
            self.all[parent].children.push(index);
            index
        })
    }

    fn add_collection(
        &mut self,
        from: usize,
        step: Step,
        (collection, sum): (Collection, u64),
        is_cut: bool,
    ) {
        let mut segments = self.labels.segments_of(step).into_iter();
        let Some(at) =
            segments.try_fold(from, |at, it| self.by_name.get(&(at, it)).copied()).filter(|_| !is_cut)
        else {
            return;
        };
        add_lengths(self.all[at].collection.get_or_insert((collection, 0)), (collection, sum));
    }

    pub fn segment(&self, at: usize) -> Option<&Segment> {
        self.all[at].segment.map(|id| self.labels.get(id))
    }

    pub fn elements(&self, at: usize) -> Option<usize> {
        self.by_name.get(&(at, Labels::ELEMENT)).copied()
    }

    /// Where the holders' paths end. Each has what lies at it and beyond, less the holders further on.
    pub fn holders(&self) -> Vec<usize> {
        let mut least = least_of(self.all[0].total);
        loop {
            let mut ends = Vec::new();
            self.all[0].children.iter().for_each(|root| self.choose(*root, true, least, &mut ends));
            if ends.len() <= MOST_HOLDERS {
                return ends;
            }
            least *= 2;
        }
    }

    /// `at` is a variable or a field. `is_single` says that one object has it.
    fn choose(&self, at: usize, is_single: bool, least: u64, ends: &mut Vec<usize>) {
        let (place, mut further) = (&self.all[at], Vec::new());
        self.find_fields(at, is_single, [least, least.max(place.total / 4)], &mut further);
        let total = |(at, _): &(usize, bool)| self.all[*at].total;
        let is_scope = matches!(self.segment(at), Some(Segment::Scope(_) | Segment::Frame(_)));
        if !is_scope && further.len() >= MANY_FIELDS && further.iter().all(|it| total(it) < place.total / 4) {
            further.clear();
        }
        further.iter().for_each(|&(field, is_single)| self.choose(field, is_single, least, ends));
        if place.total - further.iter().map(total).sum::<u64>() >= least {
            ends.push(at);
        }
    }

    /// The fields beyond `at` that are worth a path of their own. Where many objects have a field, the memory has spread
    /// out already, unless most of it is in one of them. Such a field must be of the second size.
    fn find_fields(&self, at: usize, is_single: bool, least: [u64; 2], found: &mut Vec<(usize, bool)>) {
        let place = &self.all[at];
        if place.is_repeated {
            return;
        }
        let is_single =
            place.linked.is_none() && if place.count > 0 { is_single && place.count == 1 } else { is_single };
        // Of many suspended calls of one function, the variable still says most.
        let is_frame = matches!(self.segment(at), Some(Segment::Frame(_)));
        for &next in place.children.iter().filter(|it| self.all[**it].total >= least[usize::from(!is_single)])
        {
            let is_element = self.segment(next) == Some(&Segment::Element);
            if is_element && self.all[next].is_one_collection() && self.all[next].total >= least[1] {
                found.push((next, self.all[next].count <= 1));
            } else if is_element {
                let has_one = place.collection.map_or(self.all[next].count, |(_, length)| length) == 1;
                self.find_fields(next, is_single && has_one, [least[1]; 2], found);
            } else if is_single || is_frame || self.all[next].is_mostly_one() {
                found.push((next, is_single || self.all[next].count <= 1));
            } else {
                self.find_fields(next, false, least, found);
            }
        }
    }
}

impl Place {
    fn is_one_collection(&self) -> bool {
        self.collection
            .is_some_and(|(longest, all)| longest.length.is_some_and(|it| it > 1 && it > all / 3 * 2))
            && self.is_mostly_one()
    }

    fn is_mostly_one(&self) -> bool {
        match self.collection {
            _ if self.is_repeated => false,
            Some((Collection { length: Some(longest), .. }, all))
                if self.bytes == self.count * self.largest =>
            {
                longest > all / 3 * 2
            }
            _ => self.largest > self.bytes / 3 * 2,
        }
    }
}

/// The least that a holder has, in a heap of this size.
fn least_of(whole: u64) -> u64 {
    (whole / 200).clamp(1, LARGE_ENOUGH)
}
