//! A made-up runtime, whose objects have exact types and named fields.

use heaptrace_profile::census::Source;

use super::*;

const TYPES: [(&str, u64); 4] = [("Server", 10), ("Map", 100), ("Session", 1000), ("Damaged", 5)];
const SERVER: u32 = 0;
const MAP: u32 = 1;
const SESSION: u32 = 2;
const DAMAGED: u32 = 3;

struct Runtime {
    roots: Vec<Root>,
    /// Each one's type, and its fields.
    objects: Vec<(u32, Vec<(&'static str, usize)>)>,
}

impl Heap for Runtime {
    type Handle = ();
    type Field = &'static str;

    fn roots(&self) -> &[Root] {
        &self.roots
    }

    fn objects(&mut self) -> Objects<()> {
        let table = self.objects.iter().map(|(tag, _)| Object { tag: *tag, handle: () }).collect();
        let types = TYPES.map(|(name, _)| Group { description: name.into(), ..Group::default() });
        Objects { table, types: types.into(), type_of: vec![SERVER, MAP, SESSION, DAMAGED], unread: 2 }
    }

    fn extents(&self, mut each: impl FnMut(usize, Range<u64>)) {
        for (number, (tag, _)) in self.objects.iter().enumerate() {
            let address = (number as u64) << 12;
            each(number, address..address + TYPES[*tag as usize].1);
        }
    }

    fn references(&self, object: usize, (): (), mut each: impl FnMut(Edge, Self::Field)) -> u64 {
        let (tag, fields) = &self.objects[object];
        fields.iter().for_each(|(name, to)| each(Edge::new(*to, false), name));
        if *tag == DAMAGED { 5 } else { 0 }
    }

    fn field_name(&self, field: Self::Field) -> Option<String> {
        Some(field.into())
    }
}

fn runtime() -> Runtime {
    let root =
        |name: &str, rank, object| Root { name: name.into(), rank, edges: vec![Edge::new(object, false)] };
    let objects = vec![
        (SERVER, vec![("latest", 2), ("sessions", 1), ("log", 7)]),
        (MAP, vec![("values", 3), ("values", 4)]),
        (SESSION, vec![]),
        (SESSION, vec![]),
        (SESSION, vec![("server", 0)]),
        (SESSION, vec![("peer", 6)]),
        (SESSION, vec![("peer", 5)]),
        (DAMAGED, vec![]),
    ];
    Runtime { roots: vec![root("app.server", 0, 0), root("a local variable", 1, 3)], objects }
}

#[test]
fn the_first_root_gets_the_credit_by_way_of_named_fields() {
    let census = take(runtime(), &Progress::default());
    let Group { description, tally, holders, lost_with, unreachable_examples, .. } = &census.types[0];
    assert_eq!(
        (&**description, tally.count, tally.bytes, tally.unreachable_bytes),
        ("Session", 5, 5000, 2000)
    );
    let ([held], [lost]) = (&holders[..], &lost_with[..]) else { panic!("{census:#?}") };
    assert_eq!((&held.root, held.count), (&Source::Root("app.server".into()), 3));
    assert_eq!(held.chain, ["Server.sessions", "Map.values"]);
    assert_eq!((&lost.root, &unreachable_examples[..]), (&Source::Cycle, &[0x5000, 0x6000][..]));
    assert_eq!((census.totals.count, census.totals.bytes), (8, 5115));
    assert_eq!((census.reachability_complete, census.warnings), (false, vec![Warning::Unread(7)]));
}

#[test]
fn the_unreachable_objects_come_with_their_references() {
    let Unreachable { addresses, references, unread } = unreachable(runtime());
    assert_eq!((addresses, references, unread), (vec![0x5000, 0x6000], vec![[0, 1], [1, 0]], 7));
}
