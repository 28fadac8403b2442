use std::cmp::Reverse;
use std::os::unix::fs::FileExt;

use heaptrace_os::core_file::Input;
use heaptrace_os::core_file::sample::{Sample, input};
use heaptrace_profile::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::rank::{Budget, rank};
use super::*;

/// The witness: sort everything.
fn by_sorting(mut values: Vec<u64>, size: usize) -> Vec<(u64, u64)> {
    values.sort_unstable();
    let mut counts: Vec<_> = values.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u64)).collect();
    counts.sort_by_key(|(value, count)| (Reverse(*count), *value));
    counts.truncate(size);
    counts
}

fn top(words: &Words, member: Option<Member>, size: usize) -> Ranking {
    words.rank(member, size, &Progress::default()).unwrap()
}

fn runs() -> impl Strategy<Value = Vec<u64>> {
    let run = (
        prop_oneof![0..6u64, 0..300u64, any::<u32>().prop_map(u64::from)],
        prop_oneof![9 => 1..3usize, 1 => 250..600usize],
    );
    vec(run, 0..60)
        .prop_map(|runs| runs.into_iter().flat_map(|(word, n)| std::iter::repeat_n(word, n)).collect())
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_budget_gives_exact_counts(values in runs(), size in 0..40usize, bin in 20..900usize, sample in 0..2usize) {
        let file = input(&Sample::new(8, false).words(&values));
        let words = Words::of_file(&file, Window::default());
        let source = Values { words: &words, member: None, unreadable: 0.into() };
        let ranked = rank(&source, size, Budget { pass: 4 * bin, bin, sample }, &Progress::default()).unwrap();
        prop_assert_eq!(ranked, (by_sorting(values.clone(), size), values.len() as u64));
    }

    #[test]
    fn cores_are_read_in_their_own_layout(
        parts in vec(runs(), 1..4), wide: bool, big_endian: bool, padding in 0..8usize, limit in 0..4000u64,
    ) {
        let mut sample = Sample { padding, ..Sample::new(if wide { 8 } else { 4 }, big_endian) };
        let parts: Vec<_> = parts.into_iter().map(|part| [part, vec![7]].concat()).collect();
        sample.segments = parts.iter().zip(1..).map(|(part, index)| (index << 24, sample.words(part))).collect();
        let core = sample.core();
        let words = Words::of_core(&core, Window { offset: 0, limit: Some(limit) });
        let expected = by_sorting(parts.concat().into_iter().take(limit as usize).collect(), 10);
        prop_assert_eq!(top(&words, None, 10).top, expected);
    }
}

#[test]
fn members_are_read_across_pieces_and_counted_when_cut_off() {
    for (word_size, big_endian) in [(8, false), (4, true)] {
        let mut sample = Sample::new(word_size, big_endian);
        // Objects of three words straddle the pieces.
        let words = [[0xabc, 0, 0x0102].repeat(40_000), vec![0xabc]].concat();
        sample.segments = vec![(0x1000, sample.words(&words))];
        let core = sample.core();
        let offset = if big_endian { 3 * word_size - 1 } else { 2 * word_size } as u64;
        let member = Member { first_word: 0xabc, offset, size: 1 };
        let ranking = top(&Words::of_core(&core, Window::default()), Some(member), 5);
        assert_eq!(ranking, Ranking { top: vec![(2, 40_000)], total: 40_000, unreadable: 1 });
    }
}

#[test]
fn holes_count_as_zeros_without_being_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    file.as_file().write_all_at(&[1; 8], (1 << 30) - 5).unwrap();
    let file = Input::open(file.path()).unwrap();
    let words = Words::of_file(&file, Window { offset: 3, limit: None });
    assert_eq!(top(&words, None, 5).top, [(0, (1 << 33) - 2), (0x0101_0101_0101_0101, 1)]);
    assert_eq!(words.left_over, 5);
    let places = words.find(0x0101_0101_0101_0101, (1, 0), 5, &Progress::default()).unwrap();
    assert_eq!(places, [Place { address: (1 << 30) - 5, words: vec![Some(0), Some(0x0101_0101_0101_0101)] }]);
}
