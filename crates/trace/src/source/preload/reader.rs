//! Takes the records out of one process's ring, and trusts nothing in it.
//!
//! A thread can be stopped or killed between reserving a record and filling it. Nothing can depend on such a record
//! yet: its block is not handed out, or not freed. So the reader goes on past the hole, and looks at it again before
//! each later record.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::{Duration, Instant};

use heaptrace_common::preload::{Found, Ring};

/// Holes are given up when they have kept a ring nearly full for so long.
const LONGEST_BLOCK: Duration = Duration::from_millis(300);

const PIECE_WORDS: u64 = if cfg!(test) { 50 } else { 8 << 10 };

/// The words by which a ring's writers and its reader keep in step.
pub struct Cursors<'a> {
    pub head: &'a AtomicU64,
    pub tail: &'a AtomicU64,
    pub given_up: &'a AtomicU64,
}

#[derive(Default)]
pub struct Reader {
    next: u64,
    holes: Vec<Range<u64>>,
    /// Since when holes have blocked the ring, and where the reader was then.
    blocked: Option<(Instant, u64)>,
    given_up: u64,
    /// Records that were written over.
    pub damaged: u64,
    /// For a copy: the records that seemed damaged in the last one.
    suspects: Option<Vec<u64>>,
}

impl Reader {
    /// A copy of a ring may have a record's commit word and not yet the rest, so such a record gets a second look.
    pub fn of_copy() -> Self {
        Self { suspects: Some(Vec::new()), ..Self::default() }
    }

    /// False if the ring's head makes no sense.
    pub fn read(
        &mut self,
        ring: Ring,
        cursors: &Cursors,
        now: Instant,
        mut take: impl FnMut(&[u64]),
    ) -> bool {
        let head = cursors.head.load(Acquire);
        if head < self.next || head - self.tail() > ring.capacity() {
            return false;
        }
        if head == self.tail() {
            return true;
        }
        let (mut words, suspects) = ([0; Ring::LONGEST_RECORD], self.suspects.as_mut().map(std::mem::take));
        // Writers that wait for room get it a piece at a time.
        loop {
            let (fresh, mut position) = (self.next..head.min(self.next + PIECE_WORDS), 0);
            for range in std::mem::take(&mut self.holes).into_iter().chain([fresh]) {
                position = position.max(range.start);
                while position < range.end {
                    let mut found = ring.read(position, head, &mut words);
                    if matches!(found, Found::Damaged)
                        && suspects.as_ref().is_some_and(|it| !it.contains(&position))
                    {
                        self.suspects.iter_mut().for_each(|it| it.push(position));
                        found = Found::Unfilled;
                    }
                    match found {
                        Found::Record(length) => {
                            take(&words[..length]);
                            position += length as u64;
                        }
                        Found::Damaged => self.damaged += 1,
                        Found::Unfilled if position < self.given_up => {}
                        Found::Unfilled => match self.holes.last_mut() {
                            Some(hole) if hole.end == position => hole.end += 1,
                            _ => self.holes.push(position..position + 1),
                        },
                    }
                    position += 1;
                }
            }
            self.next = position;
            cursors.tail.store(self.tail(), Release);
            if self.next == head {
                break;
            }
        }
        // The writers hear of it a round before it takes effect, and count what they fill too late.
        match self.blocked.filter(|(_, until)| self.tail() < *until) {
            Some((since, until)) if now - since > LONGEST_BLOCK => {
                self.given_up = until;
                cursors.given_up.store(until, SeqCst);
            }
            Some(_) => {}
            None => self.blocked = (head - self.tail() > ring.capacity() / 2).then_some((now, head)),
        }
        true
    }

    fn tail(&self) -> u64 {
        self.holes.first().map_or(self.next, |hole| hole.start)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    struct Bench {
        words: Vec<AtomicU64>,
        cursors: [AtomicU64; 3],
        reader: Reader,
        now: Instant,
    }

    impl Bench {
        fn new() -> Self {
            let words = (0..256).map(|_| AtomicU64::new(0)).collect();
            Self { words, cursors: Default::default(), reader: Reader::default(), now: Instant::now() }
        }

        fn reserve(&self, length: usize) -> Option<u64> {
            let (head, bytes) = (self.cursors[0].load(Relaxed), length as u64 + 1);
            (head + bytes - self.cursors[1].load(Relaxed) <= 256)
                .then(|| self.cursors[0].fetch_add(bytes, Relaxed))
        }

        fn fill(&self, position: u64, length: usize) {
            Ring::new(&self.words).write(position, length, |index| position + index as u64);
        }

        /// The position that each record says it was written at.
        fn read(&mut self) -> Option<Vec<u64>> {
            let ([head, tail, given_up], mut seen) = (&self.cursors, Vec::new());
            let take = |words: &[u64]| {
                assert!(words.iter().zip(words[0]..).all(|(word, expected)| *word == expected));
                seen.push(words[0]);
            };
            self.reader
                .read(Ring::new(&self.words), &Cursors { head, tail, given_up }, self.now, take)
                .then_some(seen)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_record_comes_once_and_as_soon_as_it_is_filled(steps in prop::collection::vec((0..4, 1..20usize), 0..400)) {
            let (mut bench, mut open, mut filled) = (Bench::new(), Vec::new(), Vec::new());
            for (action, number) in steps {
                match action {
                    0 => open.extend(bench.reserve(number).map(|position| (position, number))),
                    1 | 2 if !open.is_empty() => {
                        let (position, length) = open.remove(number % open.len());
                        bench.fill(position, length);
                        filled.push(position);
                    }
                    _ => {
                        filled.sort_unstable();
                        prop_assert_eq!(bench.read(), Some(std::mem::take(&mut filled)));
                    }
                }
            }
            prop_assert_eq!(bench.reader.damaged, 0);
        }

        #[test]
        fn garbage_is_never_taken_for_a_record(garbage in prop::collection::vec((0..256usize, any::<u64>()), 1..60)) {
            let mut bench = Bench::new();
            let written: Vec<u64> = std::iter::from_fn(|| bench.reserve(7)).inspect(|at| bench.fill(*at, 7)).collect();
            garbage.iter().for_each(|(index, word)| bench.words[*index].store(*word, Relaxed));
            let is_whole = |position: &u64| garbage.iter().all(|(index, _)| *index as u64 / 8 != position / 8);
            prop_assert_eq!(bench.read(), Some(written.into_iter().filter(is_whole).collect()));
        }
    }

    #[test]
    fn a_hole_that_blocks_the_ring_is_given_up_and_a_wild_head_is_refused() {
        let mut bench = Bench::new();
        let hole = bench.reserve(7).unwrap();
        std::iter::from_fn(|| bench.reserve(7)).for_each(|position| bench.fill(position, 7));
        assert_eq!((bench.read().unwrap().len(), bench.reserve(7)), (31, None));
        bench.now += 2 * LONGEST_BLOCK;
        assert_eq!((bench.read(), bench.reserve(7)), (Some(Vec::new()), None));
        assert!(bench.cursors[2].load(Relaxed) > hole);
        assert_eq!((bench.read(), bench.reserve(7)), (Some(Vec::new()), Some(256)));
        for head in [0, u64::MAX] {
            bench.cursors[0].store(head, Relaxed);
            assert_eq!(bench.read(), None);
        }
    }
}
