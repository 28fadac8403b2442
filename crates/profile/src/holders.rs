//! The variables that hold a heap's memory: how they add up over processes, and how they compare with an earlier reading.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::collector::Collector;
use crate::goroutines::{self, Goroutines};

/// How many types a holder lists.
const TYPES: usize = 5;

/// What one reading of some heaps found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    /// They do not overlap.
    pub holders: Vec<Holder>,
    /// What only waits for a collector.
    pub garbage: Amount,
    /// In use, but no root was seen to lead there.
    pub unreached: Amount,
    /// What only Java's soft references lead to.
    #[serde(skip_serializing_if = "Amount::is_empty")]
    pub softly_held: Amount,
    pub reading: Coverage,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub goroutines: Vec<Goroutines>,
    /// Of the largest heap that has a tracing collector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collector: Option<Collector>,
}

/// What was read, and what was not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    pub unix_ms: u64,
    /// The name of the first process.
    pub name: String,
    /// Its program, with the script, jar or class that an interpreter runs.
    pub command: String,
    /// Those whose heaps were read.
    pub processes: u64,
    /// A page that the processes share counts once. Zero for a core.
    pub resident_bytes: u64,
    /// The part of that which is not of files or shared memory.
    pub anonymous_bytes: u64,
    /// The same, of the descendants that were not asked about.
    pub descendants_bytes: u64,
    /// Of all the objects, whether or not their holders are large enough to be listed.
    pub heap_bytes: u64,
    /// Some thread ran during the reading.
    pub ran: bool,
    /// Objects that were gone by the time that a reference to them was followed.
    pub changed_count: u64,
    pub unread_bytes: u64,
    /// None of it was read.
    pub swapped_bytes: u64,
    /// A collector kept moving objects faster than they could be read, so any figure may be wrong.
    pub is_outrun: bool,
    /// Beside a heap of Java or JavaScript, malloc's was too small to be worth reading.
    pub leaves_out_malloc: bool,
    /// The name of a runtime that the program is written for, and whose variables heaptrace cannot read.
    pub unread_runtime: Option<String>,
    pub skipped: Vec<Skipped>,
    /// The reading that `growth_bytes` are counted from.
    pub base: Option<Box<Coverage>>,
}

/// A process whose holders are not known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub pid: u32,
    pub anonymous_bytes: u64,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    #[default]
    Native,
    Python,
    Go,
    Java,
    JavaScript,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub path: String,
    pub runtime: Runtime,
    #[serde(flatten)]
    pub amount: Amount,
    /// What the path ends at.
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    /// If that is a collection: its length, and the type of its elements.
    pub length: Option<u64>,
    pub element_type: Option<String>,
    /// The elements are linked to one another, as in a list or a tree of the program's own.
    pub is_linked: bool,
    /// The path stands for more than one collection, such as some values of a dictionary.
    pub is_several: bool,
    /// The path names a place, such as a stack, and no variable.
    pub is_unnamed: bool,
    /// Those that have a tenth of what the largest has, or more.
    pub processes: u64,
    /// The length of the path up to each of its steps.
    #[serde(skip)]
    pub steps: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    pub count: u64,
    pub bytes: u64,
    pub growth_bytes: Option<i64>,
    /// The type that has gained most.
    pub growth_type: Option<String>,
    /// Pages of its large blocks that were never used. They are not in `bytes`.
    pub untouched_bytes: u64,
    /// The largest few.
    pub types: Vec<TypeShare>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TypeShare {
    pub name: String,
    pub count: u64,
    pub bytes: u64,
}

/// The largest part of a heap, or the one that grew most.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leader<'a> {
    Holder(&'a Holder),
    Garbage,
    Unreached,
}

impl Amount {
    fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.untouched_bytes = self.untouched_bytes.saturating_add(other.untouched_bytes);
        for share in &other.types {
            match self.types.iter_mut().find(|it| it.name == share.name) {
                Some(same) => (same.count, same.bytes) = (same.count + share.count, same.bytes + share.bytes),
                None => self.types.push(share.clone()),
            }
        }
    }

    pub fn keep_largest_types(&mut self) {
        self.types.sort_by(|a, b| (b.bytes, &a.name).cmp(&(a.bytes, &b.name)));
        self.types.truncate(TYPES);
    }

    /// Its growth, or else its size. Zero if it shrank.
    pub fn figure(&self, by_growth: bool) -> u64 {
        if by_growth { self.growth_bytes.unwrap_or(0).max(0) as u64 } else { self.bytes }
    }

    fn compare(&mut self, before: u64) {
        self.growth_bytes = Some(self.bytes.checked_signed_diff(before).unwrap_or(i64::MIN));
    }
}

impl Holder {
    /// What it is, whichever path leads to it. `None` if too little is known of it.
    fn shape(&self) -> Option<[Option<&String>; 3]> {
        let main_type = self.amount.types.first().map(|it| &it.name);
        self.length.map(|_| [self.type_name.as_ref(), self.element_type.as_ref(), main_type])
    }

    fn type_that_grew(&self, before: &Self) -> Option<String> {
        let had =
            |name: &String| before.amount.types.iter().find(|it| it.name == *name).map_or(0, |it| it.bytes);
        let gains = self.amount.types.iter().map(|it| (it.bytes.saturating_sub(had(&it.name)), &it.name));
        gains.max().filter(|(gain, _)| *gain > 0).map(|(_, name)| name.clone())
    }
}

impl Holdings {
    /// Of several processes together. A variable that they all have is one holder.
    pub fn sum(all: Vec<Self>) -> Self {
        let (mut sum, mut by_path) = (Self::default(), BTreeMap::<String, Vec<Holder>>::new());
        for Self { holders, garbage, unreached, softly_held, reading, goroutines, collector } in all {
            sum.goroutines.extend(goroutines);
            sum.collector = sum.collector.into_iter().chain(collector).max_by_key(Collector::resident_bytes);
            holders.into_iter().for_each(|it| by_path.entry(it.path.clone()).or_default().push(it));
            sum.garbage.add(&garbage);
            sum.unreached.add(&unreached);
            sum.softly_held.add(&softly_held);
            sum.reading.add(reading);
        }
        for mut shares in by_path.into_values() {
            shares.sort_by_key(|it| Reverse(it.amount.bytes));
            let mut holder = shares[0].clone();
            let major = shares.iter().filter(|it| it.amount.bytes >= holder.amount.bytes / 10);
            (holder.length, holder.processes) =
                (major.clone().map(|it| it.length).sum(), major.map(|it| it.processes).sum());
            shares[1..].iter().for_each(|it| holder.amount.add(&it.amount));
            sum.holders.push(holder);
        }
        let amounts = sum.holders.iter_mut().map(|it| &mut it.amount);
        amounts
            .chain([&mut sum.garbage, &mut sum.unreached, &mut sum.softly_held])
            .for_each(Amount::keep_largest_types);
        sum.goroutines = goroutines::ranked(sum.goroutines);
        sum.rank(false);
        sum
    }

    pub fn rank(&mut self, by_growth: bool) {
        let growth = |it: &Holder| it.amount.growth_bytes.filter(|_| by_growth);
        self.holders.sort_by_key(|it| Reverse((growth(it), it.amount.bytes)));
    }

    /// Fills in the growth. A path can end sooner in one reading than in the other, so each is matched with the paths
    /// that it begins, or that begin it.
    pub fn compare(&mut self, base: &Self) {
        let mut rest: BTreeMap<&str, u64> = BTreeMap::new();
        let renamed = self.renamed(base);
        let by_path: BTreeMap<&str, &Holder> = base.holders.iter().map(|it| (&*it.path, it)).collect();
        for holder in &mut self.holders {
            holder.amount.growth_type = by_path.get(&*holder.path).and_then(|it| holder.type_that_grew(it));
        }
        for Holder { path, amount, .. } in &base.holders {
            let bytes = rest.entry(renamed.get(&**path).unwrap_or(path)).or_default();
            *bytes = bytes.saturating_add(amount.bytes);
        }
        let now: BTreeMap<&str, usize> = self.holders.iter().map(|it| &*it.path).zip(0..).collect();
        let mut before: Vec<Option<u64>> = vec![None; self.holders.len()];
        let mut ascending = Vec::from_iter(0..self.holders.len());
        ascending.sort_by_key(|at| self.holders[*at].amount.bytes);
        // What the base did not itemize is taken to be in the smaller holders, so the growth is in the largest.
        for at in ascending {
            let Holder { path, amount, .. } = &self.holders[at];
            if let Some(outer) = beginnings(path).find(|it| rest.contains_key(it)).filter(|it| it != path) {
                let own = now.get(outer).map_or(0, |at| self.holders[*at].amount.bytes);
                let taken = amount.bytes.min(rest[outer].saturating_sub(own));
                rest.entry(outer).and_modify(|bytes| *bytes -= taken);
                before[at] = Some(taken);
            }
        }
        for (path, bytes) in &rest {
            if let Some(&at) = beginnings(path).find_map(|it| now.get(it)) {
                before[at] = Some(before[at].unwrap_or(0).saturating_add(*bytes));
            }
        }
        self.holders.iter_mut().zip(before).for_each(|(it, before)| it.amount.compare(before.unwrap_or(0)));
        goroutines::compare(&mut self.goroutines, &base.goroutines);
        self.garbage.compare(base.garbage.bytes);
        self.unreached.compare(base.unreached.bytes);
        self.softly_held.compare(base.softly_held.bytes);
        if base.reading.leaves_out_malloc {
            let natives = self.holders.iter_mut().filter(|it| it.runtime == Runtime::Native);
            natives
                .map(|it| &mut it.amount)
                .chain([&mut self.unreached])
                .for_each(|it| it.growth_bytes = None);
        }
        self.reading.base = Some(Coverage { base: None, ..base.reading.clone() }.into());
    }

    /// A collection goes by its nearest variable, which can change. So a path that is gone is paired with a new one of
    /// the same shape and about the same size.
    fn renamed<'a>(&self, base: &'a Self) -> BTreeMap<&'a str, String> {
        let paths = |all: &Self| BTreeSet::from_iter(all.holders.iter().map(|it| it.path.clone()));
        let (now, before) = (paths(self), paths(base));
        let mut new = Vec::from_iter(self.holders.iter().filter(|it| !before.contains(&it.path)));
        let gone = base.holders.iter().filter(|it| it.shape().is_some() && !now.contains(&it.path));
        let pair = |old: &'a Holder| {
            let alike = new.iter().enumerate().filter(|(_, it)| it.shape() == old.shape());
            let (distance, at) =
                alike.map(|(at, it)| (it.amount.bytes.abs_diff(old.amount.bytes), at)).min()?;
            (distance <= old.amount.bytes / 2).then(|| (&*old.path, new.swap_remove(at).path.clone()))
        };
        gone.filter_map(pair).collect()
    }

    /// `None` if there is nothing, or if nothing grew. Where a collector traces, garbage comes and goes, and never leads.
    pub fn leader(&self, by_growth: bool) -> Option<(Leader<'_>, &Amount)> {
        let others = [(Leader::Unreached, &self.unreached), (Leader::Garbage, &self.garbage)];
        let others = others.into_iter().take(if self.collector.is_some() { 1 } else { 2 });
        let all = others.chain(self.holders.iter().rev().map(|it| (Leader::Holder(it), &it.amount)));
        all.max_by_key(|(_, it)| it.figure(by_growth)).filter(|(_, it)| it.figure(by_growth) > 0)
    }
}

impl Coverage {
    fn add(&mut self, other: Self) {
        if self.name.is_empty() {
            (self.name, self.command, self.unix_ms) = (other.name, other.command, other.unix_ms);
        }
        self.processes += other.processes;
        self.resident_bytes += other.resident_bytes;
        self.anonymous_bytes += other.anonymous_bytes;
        self.heap_bytes += other.heap_bytes;
        self.ran |= other.ran;
        self.changed_count += other.changed_count;
        self.unread_bytes += other.unread_bytes;
        self.swapped_bytes += other.swapped_bytes;
        self.is_outrun |= other.is_outrun;
        self.leaves_out_malloc |= other.leaves_out_malloc;
        self.unread_runtime = self.unread_runtime.take().or(other.unread_runtime);
        self.skipped.extend(other.skipped);
    }
}

/// The path, and then each shorter one that it goes on from.
fn beginnings(path: &str) -> impl Iterator<Item = &str> {
    let shorter = path.rmatch_indices(['.', '[', '-', '+', ':']).map(|(at, _)| &path[..at]);
    [path].into_iter().chain(shorter)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn holdings(holders: &[(&str, u64)]) -> Holdings {
        let holder = |&(path, bytes): &(&str, u64)| Holder {
            path: path.into(),
            amount: Amount { bytes, ..Amount::default() },
            length: Some(bytes),
            type_name: path.contains("rows").then(|| "list".into()).or(Some(path.into())),
            processes: 1,
            ..Holder::default()
        };
        Holdings::sum(vec![Holdings { holders: holders.iter().map(holder).collect(), ..Holdings::default() }])
    }

    fn growth(base: &[(&str, u64)], now: &[(&str, u64)]) -> Vec<(String, i64)> {
        let mut now = holdings(now);
        now.compare(&holdings(base));
        now.rank(true);
        now.holders.into_iter().map(|it| (it.path, it.amount.growth_bytes.unwrap())).collect()
    }

    #[test]
    fn a_small_holder_that_grew_comes_before_a_large_one_that_did_not() {
        let found = growth(&[("a.big", 900), ("a.b", 5)], &[("a.big", 900), ("a.b", 9), ("a.new", 2)]);
        assert_eq!(found, [("a.b".into(), 4), ("a.new".into(), 2), ("a.big".into(), 0)]);
    }

    #[test]
    fn a_path_that_is_longer_or_shorter_than_it_was_is_no_new_holder() {
        assert_eq!(
            growth(&[("s", 100)], &[("s.a", 30), ("s.b", 120)]),
            [("s.b".into(), 50), ("s.a".into(), 0)]
        );
        assert_eq!(growth(&[("s->a", 30), ("s->b", 60)], &[("s", 100)]), [("s".into(), 10)]);
    }

    #[test]
    fn a_collection_that_gets_a_nearer_name_has_not_grown() {
        let found = growth(&[("a.s.rows", 900)], &[("a.rows", 910), ("a.new", 20)]);
        assert_eq!(found, [("a.new".into(), 20), ("a.rows".into(), 10)]);
    }

    #[test]
    fn a_parent_with_an_empty_copy_is_not_among_the_processes() {
        let sum = Holdings::sum([1, 500, 400].map(|bytes| holdings(&[("cache", bytes)])).into());
        let [Holder { amount, length, processes, .. }] = &sum.holders[..] else { panic!("{sum:?}") };
        assert_eq!((amount.bytes, *length, *processes), (901, Some(900), 2));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn no_byte_of_the_base_counts_twice(
            base in prop::collection::btree_map("[ab](\\.[ab]){0,2}", 0..99u64, 0..8),
            now in prop::collection::btree_map("[ab](\\.[ab]){0,2}", 0..99u64, 0..8),
        ) {
            let [before, after] = [&base, &now].map(|it| Vec::from_iter(it.iter().map(|(path, bytes)| (&**path, *bytes))));
            let grown: i64 = growth(&before, &after).iter().map(|it| it.1).sum();
            prop_assert!(grown >= now.values().sum::<u64>() as i64 - base.values().sum::<u64>() as i64);
            prop_assert!(growth(&after, &after).iter().all(|it| it.1 == 0));
        }
    }
}
