use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::Note;
use crate::testing::{profile, site};

fn by_caller() -> Selection {
    Selection { group_by: GroupBy::Caller, ..Selection::default() }
}

/// Each entry as its caller and its live blocks.
fn entries(shown: &Profile) -> Vec<(String, u64)> {
    let entry = |site: &Site| (site.caller_frame().unwrap().label().into(), site.totals.live_count.unwrap());
    shown.sites.iter().map(entry).collect()
}

#[test]
fn one_leak_is_one_entry_with_its_heaviest_stack() {
    let all = profile([
        site(4, "other:1"),
        site(2, "xmalloc:1 leak:5 a:1"),
        site(3, "strdup@libc.so.6 leak:5 b:1"),
    ]);
    let shown = by_caller().select(&all, Baseline::None);
    assert_eq!(entries(&shown), [("leak".into(), 5), ("other".into(), 4)]);
    assert_eq!((shown.sites[0].stacks(), &shown.sites[0].frames), (2, &all.sites[2].frames));
}

#[test]
fn different_callers_stay_apart() {
    let at = |offset| {
        let mut site = site(1, "f@app");
        Arc::make_mut(&mut site.frames[0]).offset = Some(offset);
        site
    };
    let named = ["leak:5", "leak:6", "app+10", "app+20", "lib+10", "xmalloc:1", "xmalloc:1 xstrdup:1", ""];
    let other_process = Site { pid: 8, ..site(1, "leak:5") };
    let all = profile(named.map(|stack| site(1, stack)).into_iter().chain([at(1), at(2), other_process]));
    assert_eq!(by_caller().select(&all, Baseline::None).sites.len(), all.sites.len());
}

#[test]
fn percentage_keeps_the_fewest_sites_that_reach_it() {
    let all = profile([site(30, "b:1"), site(60, "a:1"), site(10, "c:1")]);
    for (percentage, kept) in [(1.0, 1), (60.0, 1), (60.1, 2), (90.0, 2), (100.0, 3)] {
        let selection = Selection { percentage: Some(percentage), ..Selection::default() };
        assert_eq!(selection.select(&all, Baseline::None).sites.len(), kept, "{percentage}");
    }
}

#[test]
fn a_previous_report_gives_changes_and_leaves_the_rank() {
    let before = profile([site(50, "big:1"), site(1, "small:1 a:1")]);
    let now = profile([site(49, "big:1"), site(3, "small:1 a:1"), site(4, "small:1 b:1")]);
    let shown = by_caller().select(&now, Baseline::Previous(&before));
    let changes: Vec<_> = shown.sites.iter().map(|site| site.change.unwrap().live_count).collect();
    assert_eq!(changes, [Some(-1), Some(6)]);
}

#[test]
fn a_base_is_matched_whatever_its_pids_and_addresses() {
    let mut base = profile([site(50, "big:1"), site(1, "app+10 main:2"), site(9, "gone:1")]);
    base.processes[0].pid = 99;
    for site in &mut base.sites {
        site.pid = 99;
        site.frames.iter_mut().for_each(|frame| Arc::make_mut(frame).address += 0x7000);
    }
    let now = profile([site(50, "big:1"), site(8, "app+10 main:2"), site(2, "new:1")]);
    let shown = Selection::default().select(&now, Baseline::Base(&base));
    assert_eq!(entries(&shown), [("app+0x10".into(), 7), ("new".into(), 2)]);
    assert_eq!((shown.totals.live_count, shown.view.change.unwrap().live_count), (Some(9), Some(0)));
}

/// As if every frame were of this file and build.
fn built_as(mut profile: Profile, module: &str, build: &str) -> Profile {
    for frame in profile.sites.iter_mut().flat_map(|site| &mut site.frames).map(Arc::make_mut) {
        (frame.module, frame.build_id) = (Some(module.into()), Some(build.into()));
    }
    profile
}

#[test]
fn a_base_is_matched_when_the_program_was_renamed() {
    let sites =
        |leaked| profile([site(50, "cache:1 app+10 main@app"), site(leaked, "cache:2 app+10 main@app")]);
    let (base, now) = (built_as(sites(1), "/old", "aa"), built_as(sites(4), "/new", "aa"));
    let shown = Selection::default().select(&now, Baseline::Base(&base));
    assert_eq!((entries(&shown), shown.sites[0].frames[0].line), (vec![("cache".into(), 3)], Some(2)));
    assert_eq!(shown.notes, []);
}

#[test]
fn lines_that_moved_in_another_build_are_no_growth() {
    let base = built_as(profile([site(50, "cache:1 main:20"), site(1, "leak:8 main:21")]), "/app-1.0", "aa");
    let now = built_as(profile([site(50, "cache:2 main:23"), site(4, "leak:9 main:24")]), "/app-1.1", "bb");
    for selection in [Selection::default(), by_caller()] {
        let shown = selection.select(&now, Baseline::Base(&base));
        assert_eq!(entries(&shown), [("leak".into(), 3)]);
        assert_eq!(shown.notes, [Note::OtherBuild("app-1.1".into())]);
    }
}

#[test]
fn traces_of_different_lengths_are_noted() {
    for (duration_ms, started_unix_ms, noted) in [(20_000, 2, true), (10_500, 2, false), (20_000, 1, false)] {
        let (mut base, mut now) = (profile([]), profile([]));
        base.method.capture.started_unix_ms = 1;
        (now.method.capture.duration_ms, now.method.capture.started_unix_ms) = (duration_ms, started_unix_ms);
        let notes = Selection::default().select(&now, Baseline::Base(&base)).notes;
        let note = Note::OtherLength(Duration::from_secs(10), Duration::from_secs(20));
        assert_eq!(notes, Vec::from_iter(noted.then_some(note)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn what_is_shown_and_what_is_omitted_add_up(
        stacks in prop::collection::vec((0..9u64, "(xmalloc:1 )?[abc]:[12] [de]:1"), 0..30),
        options in prop::collection::vec(
            (any::<[bool; 3]>(), prop::option::of("[a-e]"), prop::option::of(1.0..100.0), prop::option::of(0..9usize)),
            1..3,
        ),
    ) {
        let mut shown = profile(stacks.iter().map(|(live, stack)| site(*live, stack)));
        let totals = shown.totals;
        for ([merge, sort_by_count, only_live], filter, percentage, max_entries) in options {
            let start = if merge { by_caller() } else { Selection::default() };
            let selection = Selection { sort_by_count, only_live, filter, percentage, max_entries, ..start };
            shown = selection.select(&shown, Baseline::None);
            let mut sum = Totals::zero(true);
            shown.sites.iter().for_each(|site| sum.absorb(&site.totals));
            shown.view.omitted.iter().for_each(|omitted| sum.absorb(&omitted.totals));
            prop_assert_eq!((sum, *shown.totals), (*totals, *totals));
            prop_assert!(shown.sites.is_sorted_by_key(|site| Reverse(site.totals.get(shown.view.ranked_by))));
        }
    }
}
