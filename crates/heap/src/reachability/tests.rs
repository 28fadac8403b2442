use heaptrace_os::core_file::sample::{Sample, input};
use heaptrace_os::core_file::{Core, Search};
use heaptrace_profile::census::{Chain, Source, Tally};
use heaptrace_profile::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const HEAP: u64 = 0x10_0000;
const ROOTS: u64 = 0x8000;
/// Each block has four words, and the next follows after two more.
const FIELDS: usize = 4;

/// A pointer to a block, or to its second word.
type Pointer = (usize, bool);

/// Takes the census of blocks that hold `pointers`, with `roots` in a mapping of their own.
fn census(mut sample: Sample, pointers: &[Vec<Pointer>], roots: &[Pointer]) -> Census {
    let word = sample.machine.word_size as u64;
    let start = |block: usize| HEAP + (block * (FIELDS + 2)) as u64 * word;
    let encode = |pointers: &[Pointer], length: usize| {
        let mut words: Vec<u64> =
            pointers.iter().map(|&(to, inside)| start(to) + u64::from(inside) * word).collect();
        words.resize(length, 0);
        words
    };
    let heap: Vec<u64> = pointers.iter().flat_map(|fields| encode(fields, FIELDS + 2)).collect();
    sample.segments = vec![(ROOTS, sample.words(&encode(roots, 64))), (HEAP, sample.words(&heap))];
    sample.threads = vec![0];
    let (core, progress, mut blocks) = (sample.core(), Progress::default(), Blocks::default());
    assert!((0..pointers.len()).all(|block| blocks.push(start(block), FIELDS as u64 * word)));
    let own = HEAP..start(pointers.len());
    Reading::of_blocks(&core, blocks, &[own], Vec::new(), &progress).unwrap().census(&core, &progress)
}

/// The witness: grow a set until it stops growing.
fn reachable(pointers: &[Vec<Pointer>], roots: &[Pointer], interior: bool) -> u64 {
    let mut reached = vec![false; pointers.len()];
    loop {
        let held = (0..pointers.len()).filter(|block| reached[*block]).flat_map(|block| &pointers[block]);
        let Some(&(next, _)) = held.chain(roots).find(|(to, inside)| !reached[*to] && (interior || !inside))
        else {
            return reached.iter().filter(|reached| **reached).count() as u64;
        };
        reached[next] = true;
    }
}

fn graphs() -> impl Strategy<Value = (Vec<Vec<Pointer>>, Vec<Pointer>)> {
    (1..60usize).prop_flat_map(|count| {
        let pointer = (0..count, prop::bool::weighted(0.2));
        (vec(vec(pointer.clone(), 0..FIELDS), count), vec(pointer, 0..4))
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn marking_agrees_with_a_fixed_point((pointers, roots) in graphs(), wide: bool, big_endian: bool) {
        let census = census(Sample::new(if wide { 8 } else { 4 }, big_endian), &pointers, &roots);
        let (direct, any) = (reachable(&pointers, &roots, false), reachable(&pointers, &roots, true));
        let Tally { count, unreachable_count, interior_count, .. } = census.totals;
        prop_assert_eq!((count, count - unreachable_count, interior_count), (pointers.len() as u64, any, any - direct));
        for group in &census.types {
            let sum = |holders: &[Chain]| holders.iter().map(|holder| holder.count).sum::<u64>();
            prop_assert_eq!(sum(&group.lost_with), group.tally.unreachable_count);
            prop_assert_eq!(sum(&group.holders) + group.tally.unreachable_count, group.tally.count);
        }
    }
}

#[test]
fn a_long_list_is_one_step_of_a_chain() {
    let mut list: Vec<Vec<Pointer>> = (1..5000).map(|next| vec![(next, false)]).collect();
    list.push(Vec::new());
    let census = census(Sample::new(8, false), &list, &[(0, false)]);
    let [nodes, tail] = &census.types[..] else { panic!("{census:?}") };
    assert_eq!((nodes.description.as_str(), nodes.holders[0].count), ("pointers (32 B)", 4999));
    assert_eq!(tail.holders[0].root, Source::Root("anonymous mapping at 0x8000".into()));
    assert_eq!(tail.holders[0].chain, ["pointers (32 B)"]);
}

/// A real core, and the offsets of its uncommon words.
fn real_core(name: &str) -> (Vec<u8>, Vec<usize>) {
    let path = format!("{}/../../tests/samples/cores/{name}.core.zst", env!("CARGO_MANIFEST_DIR"));
    let core = zstd::decode_all(std::fs::File::open(path).unwrap()).unwrap();
    let mut seen = foldhash::HashSet::default();
    let firsts = core.chunks_exact(4).enumerate().filter(|(_, word)| **word != [0; 4] && seen.insert(*word));
    let places = firsts.map(|(index, _)| index * 4).collect();
    (core, places)
}

#[test]
fn a_damaged_heap_is_refused_or_adds_up() {
    let cores = [real_core("aarch64"), real_core("armhf")];
    let damage = vec((any::<prop::sample::Index>(), prop_oneof![0..256u32, any::<u32>()]), 0..60);
    proptest!(seeded(24), |(which in 0..2usize, damage in damage, kept in 0.05..2.0)| {
        let (mut bytes, places) = (cores[which].0.clone(), &cores[which].1);
        for (place, word) in damage {
            bytes[*place.get(places)..][..4].copy_from_slice(&word.to_le_bytes());
        }
        bytes.truncate((bytes.len() as f64 * kept) as usize);
        let progress = Progress::default();
        let Ok(core) = Core::new(input(&bytes), Search::default()) else { return Ok(()) };
        let Ok(reading) = Reading::take(&core, &progress) else { return Ok(()) };
        let blocks = reading.blocks.len() as u64;
        let census = reading.census(&core, &progress);
        prop_assert_eq!(census.totals.count, blocks);
        prop_assert!(census.totals.unreachable_count + census.totals.interior_count <= blocks);
        prop_assert!(census.reachability_complete || !census.warnings.is_empty());
    });
}
