use std::collections::BTreeMap;

use heaptrace_common::event::{Call, Header, flag, kind};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::blocks::Blocks;
use super::*;

const PID: u32 = 7;
const SITES: u64 = 3;
const PAGE: u64 = 4096;

fn seeded() -> Config {
    Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Site `n` has the hash `n`.
struct Traced {
    ledger: Ledger,
    process: ProcessLedger,
}

fn ledger(settings: Settings) -> Traced {
    let (ledger, mut process) = (Ledger::new(settings), ProcessLedger::default());
    for hash in 1..=SITES {
        let site = process.add_site();
        process.name_hash(hash, site);
    }
    Traced { ledger, process }
}

fn call(kind: u8, tid: u32, address: u64, size: u64, stack: u64) -> Call {
    Call {
        header: Header { kind, pid: PID, tid, ..Header::default() },
        address,
        size,
        stack,
        ..Call::default()
    }
}

fn settling(mut call: Call) -> Call {
    call.header.flags = flag::SETTLES;
    call
}

fn ending(kind: u8, tid: u32, old_address: u64) -> Call {
    Call { old_address, ..settling(call(kind, tid, 0, 0, 0)) }
}

fn apply(traced: &mut Traced, calls: &[Call]) {
    let mut records = Records::default();
    calls.iter().for_each(|call| records.push(call, Call::WHOLE));
    let mut cursor = records.iter();
    traced.ledger.apply_calls(PID, &mut traced.process, &mut cursor);
    assert!(cursor.next().is_none());
}

/// Each site's live count and bytes. The running figures must agree with a pass over the blocks.
fn live(Traced { ledger, process }: &Traced) -> Vec<(u64, u64)> {
    let surveyed = process.summarize(0, Some(u64::MAX), &ledger.settings).into_iter().map(|live| live.amount);
    assert!(surveyed.eq(process.sites().iter().map(|site| site.live)));
    process.sites()[1..].iter().map(|site| (site.live.count(), site.live.bytes)).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_table_agrees_with_a_map(steps in prop::collection::vec((any::<bool>(), 1..900u64), 0..3000)) {
        let (mut blocks, mut model) = (Blocks::default(), BTreeMap::new());
        for (step, (inserts, slot)) in steps.into_iter().enumerate() {
            let (address, block) = (slot * 16, Block::new(slot << 30, step as u32, slot << 28));
            prop_assert_eq!((block.size(), block.born_ms()), (slot << 30, slot << 28));
            if inserts {
                prop_assert_eq!(blocks.insert(address, block), model.insert(address, block));
            } else {
                prop_assert_eq!(blocks.remove(address), model.remove(&address));
            }
        }
        prop_assert_eq!(blocks.len(), model.len());
        prop_assert_eq!(blocks.iter().collect::<BTreeMap<_, _>>(), model);
    }

    /// Threads allocate, free and resize in a heap so small that addresses are reused at once, also
    /// while the resize that gave them up has yet to return. Its old block is then known to be gone.
    #[test]
    fn the_ledger_agrees_with_the_heap(steps in prop::collection::vec((0..3u32, 0..4u8, 1..12u64, 0..1u64 << 33, 1..=SITES), 0..300), names_old: bool) {
        let mut ledger = ledger(Settings::default());
        let (mut heap, mut resizing) = (BTreeMap::new(), BTreeMap::new());
        let (mut allocated, mut failures) = (0, 0);
        for (tid, action, address, size, site) in steps {
            let resized = resizing.remove(&tid);
            let mut event = match (resized, heap.get(&address).copied(), action) {
                (Some((old, Some(block))), _, 0) => {
                    heap.insert(old, block);
                    failures += 1;
                    settling(call(kind::FAILED, tid, 0, size, 0))
                }
                (Some(_), Some(_), _) => settling(call(kind::RELEASED, tid, 0, 0, 0)),
                (resized, None, _) => {
                    heap.insert(address, (site, size));
                    resizing.values_mut().filter(|(old, _)| *old == address).for_each(|(_, block)| *block = None);
                    allocated += size;
                    let event = call(kind::ALLOC, tid, address, size, site);
                    if resized.is_some() { settling(event) } else { event }
                }
                (None, Some(block), _) => {
                    heap.remove(&address);
                    resizing.extend((action < 2).then_some((tid, (address, Some(block)))));
                    call(if action < 2 { kind::SET_ASIDE } else { kind::FREE }, tid, address, 0, 0)
                }
            };
            event.old_address = resized.filter(|_| names_old).map_or(0, |(old, _)| old);
            apply(&mut ledger, &[event]);
            let mut expected = vec![(0, 0); SITES as usize];
            for (site, size) in heap.values().chain(resizing.values().flat_map(|(_, block)| block)) {
                expected[*site as usize - 1].0 += 1;
                expected[*site as usize - 1].1 += size;
            }
            prop_assert_eq!(live(&ledger), expected);
        }
        let process = &ledger.process;
        prop_assert_eq!((process.sum().allocated.bytes, process.failed_allocs), (allocated, failures));
        prop_assert_eq!((process.unknown_frees, process.missed_frees), (0, 0));
    }

    /// Coroutines resize, so any thread may begin or end any number of resizes, in any order.
    #[test]
    fn resizes_nest_and_change_threads(steps in prop::collection::vec((0..3u32, 0..5u8, 1..12u64, 1..99u64, 1..=SITES), 0..300)) {
        let mut ledger = ledger(Settings::default());
        let (mut heap, mut resizing) = (BTreeMap::new(), Vec::new());
        let mut steps = steps.into_iter();
        while let Some((tid, action, address, size, site)) = steps.next().or(resizing.first().map(|_| (0, 0, 0, 0, 0))) {
            let is_resizing = resizing.iter().any(|(old, _)| *old == address);
            let event = match (action, heap.get(&address).copied()) {
                (0 | 1, _) if !resizing.is_empty() => {
                    let (old, block) = resizing.remove(size as usize % resizing.len());
                    let kept = Option::filter(block, |_| action == 1).map(|block| heap.insert(old, block));
                    ending(if kept.is_some() { kind::FAILED } else { kind::RELEASED }, tid, old)
                }
                (_, None) => {
                    heap.insert(address, (site, size));
                    resizing.iter_mut().filter(|(old, _)| *old == address).for_each(|(_, block)| *block = None);
                    call(kind::ALLOC, tid, address, size, site)
                }
                // Nothing tells two resizes of one address apart if both may change threads.
                (2 | 3, block) if !is_resizing => {
                    heap.remove(&address);
                    resizing.push((address, block));
                    call(kind::SET_ASIDE, tid, address, 0, 0)
                }
                _ => {
                    heap.remove(&address);
                    call(kind::FREE, tid, address, 0, 0)
                }
            };
            apply(&mut ledger, &[event]);
            let blocks = heap.values().chain(resizing.iter().flat_map(|(_, block)| block));
            let of = |site| blocks.clone().filter(|it| it.0 == site).fold((0, 0), |sum, it| (sum.0 + 1, sum.1 + it.1));
            prop_assert_eq!(live(&ledger), [1, 2, 3].map(of));
        }
        prop_assert_eq!((ledger.process.unknown_frees, ledger.process.missed_frees), (0, 0));
    }

    /// The model has an owner for each page: none, reserved (site zero) or a site.
    #[test]
    fn growth_agrees_with_a_page_table(steps in prop::collection::vec((0..9u8, 1..40u64, 1..9u64, 1..=SITES), 0..200)) {
        // A page is absent, or one of these, or a site's.
        const RESERVED: Option<u64> = Some(0);
        const EARLIER: Option<u64> = Some(98);
        const CLOSED: Option<u64> = Some(99);
        let mut ledger = ledger(Settings { measure: Measure::AddressSpace, ..Settings::default() });
        let mut pages = [None; 48];
        pages[10..30].fill(EARLIER);
        ledger.process.add_earlier_range(10 * PAGE..30 * PAGE, true);
        for (action, first, length, site) in steps {
            let event = |kind| call(kind, 1, first * PAGE, length * PAGE - 5, site);
            let fixed = |kind| {
                let mut event = event(kind);
                event.header.flags |= flag::REPLACES;
                event
            };
            let open = |old| match old { RESERVED => Some(site), CLOSED => EARLIER, _ => old };
            let close = |old| match old { EARLIER | CLOSED => CLOSED, _ => old.and(RESERVED) };
            let (events, change): (_, &dyn Fn(Option<u64>) -> Option<u64>) = match action {
                0 => (vec![event(kind::MAPPED)], &|_| Some(site)),
                1 => (vec![event(kind::RESERVED)], &|_| RESERVED),
                2 => (vec![event(kind::UNMAPPED)], &|_| None),
                3 => (vec![event(kind::OPENED)], &open),
                4 => (vec![event(kind::CLOSED)], &close),
                5 => (vec![event(kind::UNMAPPING), event(kind::RELEASED)], &|_| None),
                6 => (vec![fixed(kind::MAPPED)], &|old| open(old.or(RESERVED))),
                7 => (vec![fixed(kind::RESERVED)], &|old| close(old.or(RESERVED))),
                _ => (vec![event(kind::UNMAPPING), event(kind::FAILED)], &|old| old),
            };
            apply(&mut ledger, &events);
            pages[first as usize..][..length as usize].iter_mut().for_each(|page| *page = change(*page));
            let bytes_of = |owner| pages.iter().filter(|page| **page == owner).count() as u64 * PAGE;
            let expected = (1..=SITES).map(|site| bytes_of(Some(site)));
            prop_assert!(live(&ledger).into_iter().map(|(_, bytes)| bytes).eq(expected));
            prop_assert_eq!(ledger.process.unlisted_change, bytes_of(EARLIER) as i64 - 20 * PAGE as i64);
        }
    }
}

#[test]
fn a_range_mapped_again_before_its_munmap_returns_stays_live() {
    let mut ledger = ledger(Settings { measure: Measure::AddressSpace, ..Settings::default() });
    let steps = [(kind::MAPPED, 1, 1), (kind::UNMAPPING, 1, 0), (kind::MAPPED, 2, 2), (kind::RELEASED, 1, 0)];
    apply(&mut ledger, &steps.map(|(kind, tid, site)| call(kind, tid, PAGE, 2 * PAGE, site)));
    assert_eq!(live(&ledger), [(0, 0), (1, 2 * PAGE), (0, 0)]);
}

#[test]
fn mremap_is_charged_for_only_what_it_adds() {
    let mut ledger = ledger(Settings { measure: Measure::AddressSpace, ..Settings::default() });
    let moved = Call { old_address: PAGE, count: 2 * PAGE, ..call(kind::MOVED, 1, 50 * PAGE, 5 * PAGE, 2) };
    apply(
        &mut ledger,
        &[call(kind::MAPPED, 1, PAGE, 2 * PAGE, 1), call(kind::UNMAPPING, 1, PAGE, 2 * PAGE, 0), moved],
    );
    assert_eq!(live(&ledger), [(1, 2 * PAGE), (1, 3 * PAGE), (0, 0)]);
}

#[test]
fn a_block_whose_resize_never_ends_goes_when_its_address_turns_up() {
    let begun = [call(kind::ALLOC, 1, 16, 5, 1), call(kind::SET_ASIDE, 1, 16, 0, 0)];
    for kind in [kind::ALLOC, kind::SET_ASIDE, kind::FREE] {
        let mut ledger = ledger(Settings::default());
        apply(&mut ledger, &begun);
        assert_eq!(live(&ledger)[0], (1, 5));
        apply(&mut ledger, &[call(kind, 2, 16, 7, 2)]);
        assert_eq!((live(&ledger)[0], ledger.process.missed_frees), ((0, 0), 0), "{kind}");
    }
    // Where ends name no address, the thread's next one shows it too.
    let mut ledger = ledger(Settings::default());
    apply(&mut ledger, &begun);
    let next =
        [call(kind::ALLOC, 1, 32, 7, 2), call(kind::SET_ASIDE, 1, 32, 0, 0), ending(kind::FAILED, 1, 0)];
    apply(&mut ledger, &next);
    assert_eq!(live(&ledger), [(0, 0), (1, 7), (0, 0)]);
}

#[test]
fn ends_that_were_lost_do_not_confuse_later_resizes_of_the_address() {
    let mut ledger = ledger(Settings::default());
    let begun = [call(kind::ALLOC, 1, 16, 5, 1), call(kind::SET_ASIDE, 1, 16, 0, 0)];
    apply(&mut ledger, &begun.repeat(100_000));
    apply(&mut ledger, &[ending(kind::FAILED, 2, 16)]);
    assert_eq!(live(&ledger)[0], (1, 5));
    apply(&mut ledger, &[begun[1], ending(kind::RELEASED, 1, 16)]);
    assert_eq!((live(&ledger)[0], ledger.process.unknown_frees), ((0, 0), 0));
}

#[test]
fn lost_events_leave_their_mark() {
    let mut ledger = ledger(Settings::default());
    let unknown_stack = call(kind::ALLOC, 1, 32, 9, 99);
    apply(
        &mut ledger,
        &[
            call(kind::ALLOC, 1, 16, 5, 1),
            call(kind::ALLOC, 1, 16, 7, 2),
            call(kind::FREE, 1, 64, 0, 0),
            unknown_stack,
        ],
    );
    assert_eq!(live(&ledger), [(0, 0), (1, 7), (0, 0)]);
    let process = &ledger.process;
    assert_eq!(
        (process.missed_frees, process.unknown_frees, process.sites()[NO_STACK as usize].live.bytes),
        (1, 1, 9)
    );
}

#[test]
fn each_sample_is_weighed_by_its_own_size() {
    let mut ledger = ledger(Settings { sampling: Some(Sampling::SampleBytes(1000)), ..Settings::default() });
    apply(&mut ledger, &[call(kind::ALLOC, 1, 16, 10, 1), call(kind::ALLOC, 1, 32, 1_000_000, 1)]);
    // 1 / (1 - exp(-10 / 1000)) is 100.5, and the large block was certain to be sampled.
    assert_eq!(live(&ledger)[0], (102, 1005 + 1_000_000));
    apply(&mut ledger, &[call(kind::FREE, 1, 16, 0, 0), call(kind::FREE, 1, 32, 0, 0)]);
    assert_eq!(live(&ledger)[0], (0, 0));
}

#[test]
fn the_table_takes_at_most_54_bytes_a_block_and_shrinks_again() {
    let mut blocks = Blocks::default();
    for count in 1..=300_000 {
        blocks.insert(count * 32, Block::default());
        assert!(count < 1000 || blocks.table_bytes() as u64 <= 54 * count, "{count}");
    }
    let full = blocks.table_bytes();
    (1..=300_000).for_each(|count| assert!(blocks.remove(count * 32).is_some()));
    assert!(blocks.table_bytes() < full / 3);
}
