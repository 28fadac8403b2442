//! Heaps that change at a chosen moment of the census.

use std::fs::File;

use heaptrace_os::memory::{Machine, Thread};
use heaptrace_os::process::maps::Mapping;

use super::*;

/// Passes for the memory of a process that runs.
struct Running(Core);

impl Memory for Running {
    fn machine(&self) -> Machine {
        self.0.machine()
    }

    fn pid(&self) -> Option<u32> {
        None
    }

    fn command(&self) -> String {
        String::new()
    }

    fn mappings(&self) -> &[Mapping] {
        self.0.mappings()
    }

    fn threads(&self) -> &[Thread] {
        &[]
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.0.read(address, buffer)
    }

    fn open(&self, mapping: &Mapping) -> std::io::Result<File> {
        self.0.open(mapping)
    }

    fn has_run(&self) -> bool {
        true
    }
}

/// Once the first object has been read, the objects are the `later` ones.
struct Changing {
    runtime: Runtime,
    later: Vec<Made>,
    /// A collection runs at that moment.
    collects: bool,
    collections: u64,
}

impl Changing {
    fn take(runtime: Runtime, later: Vec<Made>, collects: bool) -> Outcome {
        outcome(&mut Self { runtime, later, collects, collections: 0 }, &Running(empty_core()))
    }
}

impl Heap for Changing {
    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        self.runtime.roots(context)
    }

    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        self.runtime.object(context, address, hint)
    }

    /// A slot has the number of its object in the upper half, and that of its field in the lower.
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        let number = (object.address >> 4) - 1;
        for (&(name, to), index) in self.runtime.objects[number as usize].2.iter().zip(0..) {
            let step = match name {
                "[]" => Step::ELEMENT,
                "link" => Step::SAME,
                _ => context.labels.attribute(Step::SAME, name),
            };
            visitor.reference(Reference { slot: number << 32 | index, address: address(to), hint: 0, step });
        }
        if number == 0 {
            self.runtime.objects = self.later.clone();
            self.collections += u64::from(self.collects);
        }
    }

    fn reload(&mut self, _: &mut Context, _: &mut Marks, slot: u64, _: Hint) -> Option<u64> {
        let (.., fields) = &self.runtime.objects[(slot >> 32) as usize];
        Some(fields.get(slot as u32 as usize).map_or(0, |(_, to)| address(*to)))
    }

    fn last_collection(&mut self, _: &mut Context) -> u64 {
        self.collections
    }
}

#[test]
fn elements_that_a_collection_takes_from_under_the_reading_are_counted_as_lost() {
    let lost = |first: &dyn Fn(usize) -> usize, later: &dyn Fn(usize) -> usize, collects| {
        let mut runtime = Runtime::with_server();
        (0..2000).for_each(|_| _ = runtime.add("Job", 200, &[]));
        let elements = |of: &dyn Fn(usize) -> usize| Vec::from_iter((0..1000).map(|it| ("[]", 1 + of(it))));
        runtime.objects[0].2 = elements(first);
        let mut objects = runtime.objects.clone();
        objects[0].2 = elements(later);
        let found = Changing::take(runtime, objects, collects);
        assert_eq!(found.holdings.reading.changed_count, found.lost_elements);
        found.lost_elements
    };
    let (all_new, reused) = (|index| 1000 + index, |index| index % 800);
    let freed = |index| if index < 300 { 5000 + index } else { index };
    assert_eq!(lost(&reused, &all_new, true), 200);
    assert_eq!(lost(&freed, &all_new, true), 300);
    assert_eq!(lost(&|index| index, &all_new, true), 0, "garbage that still stood was counted");
    assert_eq!(lost(&reused, &reused, true), 0, "the table has some elements twice");
    assert_eq!(lost(&reused, &all_new, false), 0, "nothing is freed without a collection");
}

#[test]
fn a_list_whose_first_nodes_are_all_replaced_is_entered_again_from_its_variable() {
    let mut runtime = Runtime::with_server();
    // The change comes with this table, which is read after the first nodes and before the rest.
    runtime.objects[0].2 = vec![("[]", 0); 101];
    let mut nodes = vec![runtime.add("Node", 100, &[])];
    (1..500).for_each(|index| nodes.push(runtime.add("Node", 100, &[("link", nodes[index - 1])])));
    let (old, first) = nodes.split_at(490);
    let variable = runtime.add("List", 0, &[("first", first[9])]);
    runtime.roots.push(("list", 0, variable));
    let mut later = runtime.objects.clone();
    first.iter().for_each(|it| later[*it] = ("Text", 0, Vec::new()));
    later[variable].2 = vec![("first", old[489])];
    let holders = Changing::take(runtime, later, false).holdings.holders;
    assert!(holders[0].path == "list.first" && holders[0].amount.bytes >= 49_000, "{holders:#?}");
}
