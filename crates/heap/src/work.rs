//! Spreads pieces of work over every core, and shows how far they have come.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

/// How much is read at a time: little enough to stay in the processor's cache.
pub(crate) const PIECE: u64 = 256 << 10;

/// Counting them reads several files.
pub(crate) static PROCESSORS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// The stage that a long run is in. Another thread may watch it.
#[derive(Default)]
pub struct Progress {
    stage: Mutex<String>,
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub(crate) fn begin(&self, stage: impl Into<String>, total: u64) {
        *lock(&self.stage) = stage.into();
        self.done.store(0, Relaxed);
        self.total.store(total, Relaxed);
    }

    pub(crate) fn advance(&self, steps: u64) {
        self.done.fetch_add(steps, Relaxed);
    }

    /// As in `counting words: 40%`. Empty before the first stage.
    pub fn line(&self) -> String {
        let stage = lock(&self.stage).clone();
        match (self.done.load(Relaxed) * 100).checked_div(self.total.load(Relaxed)) {
            Some(percent) => format!("{stage}: {}%", percent.min(100)),
            None => stage,
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `step` once for each index below `count`, on at most `most_threads` threads. Each thread
/// has a state of its own and sees its indexes in rising order. Returns the states.
pub(crate) fn in_parallel<S: Send>(
    count: usize,
    most_threads: usize,
    new_state: impl Fn() -> S + Sync,
    step: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<Vec<S>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut state = new_state();
        while let index = next.fetch_add(1, Relaxed)
            && index < count
        {
            step(&mut state, index).inspect_err(|_| next.store(count, Relaxed))?;
        }
        Ok(state)
    };
    let threads = match most_threads.min(count) {
        few @ ..=1 => few,
        wanted => wanted.min(*PROCESSORS),
    };
    std::thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        let own = work();
        let joined = helpers.into_iter().map(|h| h.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        joined.chain([own]).collect()
    })
}

/// Calls `each` with the index and value of every whole word. Choosing the layout once, outside
/// the loop, makes it several times faster than [`Machine::words`](heaptrace_os::memory::Machine::words).
#[inline(always)]
pub(crate) fn each_word(
    machine: heaptrace_os::memory::Machine,
    bytes: &[u8],
    mut each: impl FnMut(usize, u64),
) {
    #[inline(always)]
    fn all<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> u64, each: &mut impl FnMut(usize, u64)) {
        for (index, word) in bytes.as_chunks::<N>().0.iter().enumerate() {
            each(index, decode(*word));
        }
    }
    match (machine.word_size, machine.big_endian) {
        (8, false) => all(bytes, u64::from_le_bytes, &mut each),
        (8, true) => all(bytes, u64::from_be_bytes, &mut each),
        (_, false) => all(bytes, |word| u32::from_le_bytes(word).into(), &mut each),
        (_, true) => all(bytes, |word| u32::from_be_bytes(word).into(), &mut each),
    }
}

/// Calls `each` with the index and value of the chosen values. Choosing 64 at a time leaves no branch to
/// mispredict, and no store whose address waits for the choice.
#[inline(always)]
pub(crate) fn each_chosen(values: &[u64], is_chosen: impl Fn(u64) -> bool, mut each: impl FnMut(usize, u64)) {
    for (number, values) in values.chunks(64).enumerate() {
        let mut chosen =
            values.iter().rev().fold(0u64, |bits, value| bits * 2 + u64::from(is_chosen(*value)));
        while chosen != 0 {
            let index = chosen.trailing_zeros() as usize;
            each(number * 64 + index, values[index]);
            chosen &= chosen - 1;
        }
    }
}
