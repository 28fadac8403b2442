//! The fuzz targets. libFuzzer drives them from the files beside this one, and heaptrace's unit tests
//! with seeded damage.

use std::collections::HashMap;
use std::sync::LazyLock;

use heaptrace::input;
use heaptrace_heap::holders::Survey;
use heaptrace_heap::reachability::Reading;
use heaptrace_heap::words::{Window, Words};
use heaptrace_heap::{Names, Progress};
use heaptrace_os::core_file::{Core, Input, Search};
use heaptrace_profile::census::Census;
use heaptrace_profile::limits::Limits;
use heaptrace_profile::{Baseline, GroupBy, Profile, Selection};
use heaptrace_report::{Format, Style};

pub const PACKED_CORES: [&[u8]; 2] = [
    include_bytes!("../../tests/samples/cores/aarch64.core.zst"),
    include_bytes!("../../tests/samples/cores/armhf.core.zst"),
];

/// Each core, and the offsets of its uncommon words: headers, links and counts rather than payload.
static SAMPLES: LazyLock<[(Vec<u8>, Vec<usize>); 2]> = LazyLock::new(|| {
    PACKED_CORES.map(|packed| {
        let core = zstd::decode_all(packed).unwrap();
        let mut places = HashMap::<_, Vec<usize>>::new();
        for (index, word) in core.chunks_exact(4).enumerate() {
            places.entry(word).or_default().push(index * 4);
        }
        let mut uncommon: Vec<usize> = places.into_values().flat_map(|all| all.into_iter().take(8)).collect();
        uncommon.sort_unstable();
        (core, uncommon)
    })
});

/// The input is a core file.
pub fn core_file(input: &[u8]) {
    examine(input, true);
}

/// The input is a list of changes to a real core, so that it gets past the search for the arenas.
pub fn heap(input: &[u8]) {
    let [choice, kept, changes @ ..] = input else { return };
    let (core, places) = &SAMPLES[usize::from(choice & 1)];
    let mut core = core.clone();
    for [high, low, word @ ..] in changes.as_chunks::<10>().0 {
        let at = places[usize::from(u16::from_be_bytes([*high, *low])) % places.len()];
        core[at..].iter_mut().zip(word).for_each(|(byte, change)| *byte ^= change);
    }
    if choice & 2 != 0 {
        core.truncate(core.len() / 256 * usize::from(*kept));
    }
    examine(&core, false);
}

/// The input is a saved profile. Returns whether it could be read.
pub fn profile(input: &[u8]) -> bool {
    let Some(mut profile) = read(input) else { return false };
    render(&profile, Baseline::None);
    if profile.check_base(&profile).is_ok() {
        render(&profile, Baseline::Base(&profile));
    }
    if profile.keep_older_than(std::time::Duration::from_secs(1)).is_ok() {
        render(&profile, Baseline::None);
    }
    true
}

/// The input is a log of calls, as text or JSON. Returns whether it could be read.
pub fn log(input: &[u8]) -> bool {
    // A first record keeps the input from being taken for a profile.
    let Some(profile) = read(&[b"+ free -0 0x1 [0:0]\n", input].concat()) else { return false };
    assert!(profile.totals.live_bytes <= Some(profile.totals.alloc_bytes));
    assert!(profile.totals.live_count <= Some(profile.totals.alloc_count));
    render(&profile, Baseline::None);
    true
}

fn read(bytes: &[u8]) -> Option<Profile> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    input::read(file.path(), Limits::Enforced).ok()
}

fn render(profile: &Profile, baseline: Baseline) {
    for format in [Format::Text, Format::Json, Format::Folded, Format::Pprof, Format::Svg, Format::Html] {
        let group_by = if format == Format::Text { GroupBy::Caller } else { GroupBy::Stack };
        let style =
            Style { format, selection: Selection { group_by, ..Selection::default() }, full_stacks: false };
        // inferno may refuse the figures, which is no fault.
        let _ = style.write(profile, baseline, &mut std::io::sink());
    }
}

/// Does to `bytes` what `objects` does, and with `scan` what that does too.
fn examine(bytes: &[u8], scan: bool) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let Ok(core) = Core::new(Input::open_raw(file.path(), None).unwrap(), Search::default()) else { return };
    let progress = Progress::default();
    if scan {
        let words = Words::of_core(&core, Window::default());
        let ranking = words.rank(None, 10, &progress).unwrap();
        assert_eq!(ranking.total, words.count());
        Names::new(&core).describe(&Vec::from_iter(ranking.top.iter().map(|(word, _)| *word)));
    }
    if let Ok(reading) = Survey::default().of_core(&core, &progress) {
        let Census { holdings, totals, .. } = &reading.census;
        assert!(holdings.holders.iter().map(|it| it.amount.bytes).sum::<u64>() <= totals.bytes);
        heaptrace_report::census::write_text(&reading.census, usize::MAX, &mut std::io::sink()).unwrap();
    }
    if let Ok(reading) = Reading::take(&core, &progress) {
        let census = reading.census(&core, &progress);
        assert!(census.totals.unreachable_count + census.totals.interior_count <= census.totals.count);
        heaptrace_report::census::write_text(&census, usize::MAX, &mut std::io::sink()).unwrap();
    }
}
