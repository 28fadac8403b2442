use super::*;
use crate::LostBlock;
use crate::testing::{profile, site};

fn rules(text: &str) -> Suppressions {
    let mut rules = Suppressions::default();
    rules.add(text).unwrap();
    rules
}

fn left(mut profile: Profile, text: &str) -> Vec<u64> {
    profile.suppress(&rules(text));
    profile.sites.iter().filter_map(|site| site.totals.live_count).collect()
}

#[test]
fn any_frame_matches_by_function_file_or_module() {
    let whole =
        profile([site(1, "load:3 main:9"), site(2, "parse@libxml.so main:10"), site(4, "libz.so+1a")]);
    assert_eq!(left(whole.clone(), "leak:^load$"), [2, 4]);
    assert_eq!(left(whole.clone(), "leak:app.c"), [4]);
    assert_eq!(left(whole.clone(), "leak:/opt/libz\nleak:libxml"), [1]);
    assert_eq!(left(whole, "leak:^libz"), [1, 2, 4]);
}

#[test]
fn operator_new_takes_the_place_of_the_allocator_and_has_no_library() {
    let mut sites = [site(1, "f:1"), site(2, "g:2"), site(4, "new@libstdc++.so h:3")];
    Arc::make_mut(&mut sites[2].frames[0]).function = Some("operator new(unsigned long)".into());
    (sites[0].called, sites[1].called, sites[2].called) =
        (Some(Called::Malloc), Some(Called::Calloc), Some(Called::Malloc));
    assert_eq!(left(profile(sites.clone()), "leak:^malloc$\nleak:libstdc++"), [2, 4]);
    assert_eq!(left(profile(sites), "leak:calloc\nleak:operator new"), [1]);
}

#[test]
fn what_is_taken_out_and_what_is_left_add_up() {
    let mut whole = profile([site(1, "table:1"), site(3, "entry:2")]);
    whole.sites[0].checked = Checked::unreachable(1, 100);
    whole.sites[1].checked = Checked::unreachable(3, 300);
    whole.totals.checked = Checked::unreachable(4, 400);
    let block = |site| Some(LostBlock { site, count: 1, bytes: 100 });
    // The table leads through an unlisted block to a ring of two entries. The third entry only points to the table.
    let blocks = vec![block(0), None, block(1), block(1), block(1)];
    whole.lost_blocks =
        Some(vec![LostBlocks { blocks, pointers: vec![[0, 1], [1, 2], [2, 3], [3, 2], [4, 0]] }]);
    whole.suppress(&rules("leak:unused\nleak:table"));

    let gone = whole.suppressed.clone().unwrap();
    assert_eq!((gone.stacks, gone.totals.live_bytes), (1, Some(100)));
    assert_eq!(
        (gone.totals.checked, whole.totals.checked),
        (Checked::unreachable(3, 300), whole.sites[0].checked)
    );
    assert_eq!(whole.totals.checked, Checked::unreachable(1, 100));
    assert_eq!((*whole.totals, whole.processes[0].totals), (whole.sites[0].totals, whole.sites[0].totals));
    assert_eq!(gone.patterns.iter().map(|used| used.stacks).collect::<Vec<_>>(), [0, 1]);
    // Only a report saves the notes.
    let note = whole.notes.pop().unwrap();
    assert_eq!(crate::SavedNote::new(&note, String::new()).into_note(), note);
    assert_eq!(serde_json::from_str::<Profile>(&serde_json::to_string(&whole).unwrap()).unwrap(), whole);
}

proptest::proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    /// Each step gives one of four sites its live bytes. The first two are suppressed.
    #[test]
    fn the_peak_of_the_rest_is_within_its_bounds(
        steps in proptest::collection::vec((0..4usize, 0..9u64), 1..30),
        foreseen in 0..3usize,
    ) {
        let mut whole = profile(["known:1", "known:2", "new:1", "new:2"].map(|stack| site(0, stack)));
        let (mut live, mut moments) = ([0; 4], vec![[0; 4]]);
        for (number, bytes) in steps {
            live[number] = bytes;
            moments.push(live);
        }
        let peak_from = |first: usize| moments.iter().map(|live| live[first..].iter().sum::<u64>()).max().unwrap();
        let at_peak = moments.iter().find(|live| live.iter().sum::<u64>() == peak_from(0)).unwrap();
        for (number, site) in whole.sites.iter_mut().enumerate() {
            (site.bytes_at_peak, site.left_out_of_peak) = (at_peak[number], number < foreseen);
            site.most_bytes = moments.iter().map(|live| live[number]).max();
        }
        whole.peak = Some(crate::Peak { at_ms: 0, bytes: peak_from(0) });
        whole.peak_of_rest = Some(peak_from(foreseen));
        whole.suppress(&rules("leak:known"));
        let PeakBounds { at_least, at_most } = whole.peak_bounds().unwrap();
        proptest::prop_assert!((at_least..=at_most).contains(&peak_from(2)) && (foreseen < 2 || at_least == at_most));
    }
}
