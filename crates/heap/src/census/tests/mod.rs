//! A made-up runtime, whose objects have exact types and named fields.

mod changes;

use heaptrace_os::core_file::Core;
use heaptrace_os::core_file::sample::Sample;
use heaptrace_os::memory::Memory;
use heaptrace_profile::census::Kind;
use heaptrace_profile::testing::seeded;
use proptest::prelude::*;

use super::*;

/// A type, a size, and fields. A field with the name `[]` is an element, and one with `?` is doubtful.
type Made = (&'static str, u64, Vec<(&'static str, usize)>);

struct Runtime {
    /// Each with its rank.
    roots: Vec<(&'static str, u32, usize)>,
    objects: Vec<Made>,
}

fn address(number: usize) -> u64 {
    (number as u64 + 1) << 4
}

impl Heap for Runtime {
    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        let root = |&(name, rank, number): &(&str, u32, usize)| Root {
            step: context.labels.step(Segment::Field(name.into())),
            address: address(number),
            hint: 0,
            runtime: Default::default(),
            rank,
            owner: Owner::User,
        };
        self.roots.iter().map(root).collect()
    }

    fn object(&mut self, context: &mut Context, address: u64, _: Hint) -> Option<Object> {
        let (name, bytes, fields) = self.objects.get(((address >> 4) as usize).checked_sub(1)?)?;
        let breadth = if fields.len() > 100 { Breadth::Many } else { Breadth::Few };
        let type_id = context.labels.type_named(name, Kind::Class);
        Some(Object {
            address,
            start: address,
            bytes: *bytes,
            type_id,
            breadth,
            is_collectable: true,
            ..Object::default()
        })
    }

    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        let (.., fields) = &self.objects[(object.address >> 4) as usize - 1];
        for &(name, to) in fields {
            let step = if name == "[]" { Step::ELEMENT } else { context.labels.attribute(Step::SAME, name) };
            let reference = Reference { slot: 0, address: address(to), hint: 0, step };
            if name == "?" { visitor.doubtful_reference(reference) } else { visitor.reference(reference) }
        }
        if fields.first().is_some_and(|(name, _)| *name == "[]") {
            visitor.collection(
                Step::SAME,
                Collection { type_id: object.type_id, element: None, length: Some(fields.len() as u64) },
            );
        }
    }

    fn unmarked(&mut self, _: &mut Context, batch: usize, marks: &mut Marks, starts: &mut Vec<u64>) -> bool {
        starts.extend((batch < self.objects.len()).then(|| address(batch)).filter(|it| !marks.contains(*it)));
        batch < self.objects.len()
    }

    fn counts_references(&self) -> bool {
        true
    }
}

impl Runtime {
    fn add(&mut self, name: &'static str, bytes: u64, fields: &[(&'static str, usize)]) -> usize {
        self.objects.push((name, bytes, fields.into()));
        self.objects.len() - 1
    }

    /// A list of `count` sessions, each with a body of 100 bytes and a reference to the first object.
    fn list(&mut self, count: usize) -> usize {
        let mut session = |_| {
            let body = self.add("Body", 100, &[]);
            ("[]", self.add("Session", 10, &[("body", body), ("server", 0)]))
        };
        let elements = Vec::from_iter((0..count).map(&mut session));
        self.add("list", 8 * count as u64, &elements)
    }

    fn with_server() -> Self {
        Self { roots: vec![("server", 0, 0)], objects: vec![("Server", 10, Vec::new())] }
    }

    fn take(mut self) -> Holdings {
        Holdings::sum(vec![outcome(&mut self, &empty_core()).holdings])
    }

    fn holders(self) -> Vec<(String, u64)> {
        self.take().holders.into_iter().map(|it| (it.path, it.amount.bytes)).collect()
    }
}

fn empty_core() -> Core {
    Sample { segments: vec![(4096, vec![0; 8])], ..Sample::new(8, false) }.core()
}

fn outcome(heap: &mut impl Heap, memory: &dyn Memory) -> Outcome {
    let reader = Reader::new(memory, memory.has_run()).unwrap();
    let mut context = Context { reader, labels: Labels::default(), changed: 0, unread: 0 };
    let options = Options { counted_pages: &Bitmap::default(), blocks: &HashSet::default(), deadline: None };
    take(heap, &mut context, options, Marks::default(), &Progress::default()).unwrap()
}

fn expected<const N: usize>(holders: [(&str, u64); N]) -> [(String, u64); N] {
    holders.map(|(path, bytes)| (path.into(), bytes))
}

#[test]
fn each_large_field_is_a_holder_and_its_path_ends_at_the_collection() {
    let mut runtime = Runtime::with_server();
    let (sessions, closed) = (runtime.list(1000), runtime.list(50));
    let inner = runtime.add("Store", 10, &[("closed", closed)]);
    runtime.objects[0].2 = vec![("sessions", sessions), ("store", inner)];
    let holdings = runtime.take();
    let [first, second] = &holdings.holders[..] else { panic!("{holdings:#?}") };
    assert_eq!((&*first.path, first.amount.bytes, first.amount.count), ("server.sessions", 118_000, 2001));
    assert_eq!(
        (first.type_name.as_deref(), first.length, first.element_type.as_deref()),
        (Some("list"), Some(1000), Some("Session"))
    );
    assert_eq!((&*second.path, second.amount.bytes), ("server.store.closed", 5900));
}

#[test]
fn a_path_goes_through_a_collection_only_to_one_large_element() {
    let holders = |sizes: [usize; 3]| {
        let mut runtime = Runtime::with_server();
        let worker = |size| {
            let backlog = runtime.list(size);
            ("[]", runtime.add("Worker", 10, &[("backlog", backlog)]))
        };
        let workers = sizes.map(worker);
        runtime.objects[0].2 = vec![("workers", runtime.add("list", 24, &workers))];
        runtime.holders()
    };
    assert_eq!(holders([2, 1000, 3]), expected([("server.workers[…].backlog", 118 * 1005)]));
    assert_eq!(holders([500; 3]), expected([("server.workers", 118 * 1500 + 54)]));
}

#[test]
fn a_pointer_to_one_element_does_not_take_those_that_it_is_linked_to() {
    let mut runtime = Runtime::with_server();
    let nodes =
        Vec::from_iter((1..=1000).map(|next| ("[]", runtime.add("Node", 100, &[("next", next % 1000 + 1)]))));
    let table = runtime.add("table", 8000, &nodes);
    runtime.objects[0].2 = vec![("latest", 1), ("table", table)];
    assert_eq!(runtime.holders(), expected([("server.table", 107_800)]));
}

#[test]
fn a_long_list_is_one_holder_and_needs_no_deep_stack() {
    let mut runtime = Runtime::with_server();
    (1..=300_000).for_each(|number| _ = runtime.add("Node", 16, &[("next", number + 1)]));
    runtime.objects[0].2 = vec![("head", 1)];
    let holdings = runtime.take();
    let [list] = &holdings.holders[..] else { panic!("{holdings:#?}") };
    assert_eq!(
        (&*list.path, list.amount.bytes, list.is_linked, list.length),
        ("server.head", 4_800_000, true, Some(300_000))
    );
}

#[test]
fn a_lower_rank_comes_before_a_shorter_path_and_a_doubtful_reference_comes_last() {
    let mut runtime = Runtime::with_server();
    let (first, second) = (runtime.list(200), runtime.list(100));
    runtime.objects[0].2 = vec![("?", second), ("sessions", first)];
    runtime.roots.extend([("local", 1, first), ("other", 2, second)]);
    assert_eq!(runtime.holders(), expected([("server.sessions", 23_600), ("other", 11_800)]));
}

#[test]
fn a_cycle_is_garbage_unless_something_leaked_refers_to_it() {
    let mut runtime = Runtime::with_server();
    for (bytes, next) in [(100, 2), (100, 1), (7, 4), (7, 3), (1, 3)] {
        runtime.add("Node", bytes, &[("next", next)]);
    }
    let Holdings { garbage, unreached, .. } = runtime.take();
    assert_eq!((garbage.bytes, unreached.bytes), (200, 15));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn each_object_counts_once(
        objects in (1..80usize).prop_flat_map(|count| {
            let field = (prop::sample::select(&["a", "b", "[]", "?"][..]), 0..count + 1);
            prop::collection::vec((prop::sample::select(&["X", "Y"][..]), 1..50_000u64, prop::collection::vec(field, 0..4)), count)
        }),
    ) {
        let mut is_reached = vec![false; objects.len()];
        let mut pending = vec![0, objects.len() / 2];
        while let Some(number) = pending.pop() {
            if is_reached.get_mut(number).is_some_and(|it| !std::mem::replace(it, true)) {
                pending.extend(objects[number].2.iter().map(|(_, to)| *to));
            }
        }
        let bytes = |wanted| objects.iter().zip(&is_reached).filter(|it| *it.1 == wanted).map(|it| it.0.1).sum::<u64>();
        let (reached, lost) = (bytes(true), bytes(false));
        let holdings = Runtime { roots: vec![("first", 0, 0), ("second", 1, objects.len() / 2)], objects }.take();
        prop_assert_eq!(holdings.garbage.bytes + holdings.unreached.bytes, lost);
        prop_assert_eq!(holdings.reading.heap_bytes, reached + lost);
        prop_assert!(holdings.holders.iter().map(|it| it.amount.bytes).sum::<u64>() <= reached);
    }
}
