//! Replays made-up events through the ledger, for `cargo xtask bench ledger`.
//!
//! `replay LIVE_BLOCKS EVENTS` fills the ledger, then frees a block at random and allocates another,
//! over and over. It prints the nanoseconds that the ledger took for each of those events.

use std::collections::VecDeque;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_common::event::{Call, Header, kind};
use heaptrace_trace::ledger::{Ledger, NO_STACK, ProcessLedger, Records};
use rustix::time::{ClockId, clock_gettime};

const PID: u32 = 1;
const SITES: u64 = 1000;
/// A freed address comes back only after this many others, by when its slot has left the cache.
const SPARE_ADDRESSES: u64 = 1 << 20;
const BATCH_EVENTS: usize = 2048;

/// A made-up process.
struct Heap {
    live: Vec<u64>,
    spare: VecDeque<u64>,
    random: u64,
    time_ns: u64,
}

impl Heap {
    fn new(blocks: u64) -> Self {
        let spare = (0..blocks + SPARE_ADDRESSES).map(|index| 0x5555_0000_0000 + index * 272).collect();
        Self { live: Vec::new(), spare, random: 0x2545_f491_4f6c_dd1d, time_ns: 0 }
    }

    /// A xorshift generator, so that every run replays the same events.
    fn below(&mut self, limit: u64) -> u64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        self.random % limit
    }

    fn call(&mut self, kind: u8, address: u64) -> Call {
        self.time_ns += 500;
        let header = Header { kind, pid: PID, tid: PID, time_ns: self.time_ns, ..Header::default() };
        Call { header, address, ..Call::default() }
    }

    fn allocate(&mut self, records: &mut Records) -> Result<()> {
        let address = self.spare.pop_front().context("no spare address")?;
        self.live.push(address);
        let (size, stack) = (1 + self.below(256), stack_hash(self.below(SITES)));
        records.push(&Call { size, stack, ..self.call(kind::ALLOC, address) }, Call::UP_TO_STACK);
        Ok(())
    }

    fn free(&mut self, records: &mut Records) {
        let index = self.below(self.live.len() as u64);
        let address = self.live.swap_remove(index as usize);
        self.spare.push_back(address);
        records.push(&self.call(kind::FREE, address), Call::UP_TO_ADDRESS);
    }
}

fn stack_hash(site: u64) -> u64 {
    (site + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}

/// Makes records in batches the size of the collector's, and returns the time spent applying them.
fn replay(
    (ledger, process): (&mut Ledger, &mut ProcessLedger),
    steps: usize,
    mut step: impl FnMut(&mut Records) -> Result<()>,
) -> Result<Duration> {
    let mut spent = Duration::ZERO;
    for first in (0..steps).step_by(BATCH_EVENTS / 2) {
        let mut records = Records::default();
        (first..steps).take(BATCH_EVENTS / 2).try_for_each(|_| step(&mut records))?;
        let (mut cursor, start) = (records.iter(), cpu_time()?);
        ledger.apply_calls(PID, process, &mut cursor);
        ensure!(cursor.next().is_none(), "the ledger refused a record");
        spent += cpu_time()? - start;
    }
    Ok(spent)
}

fn main() -> Result<()> {
    let number =
        |position| std::env::args().nth(position)?.parse::<usize>().ok().filter(|&number| number > 1);
    let (blocks, events) = number(1).zip(number(2)).context("usage: replay LIVE_BLOCKS EVENTS")?;
    let pairs = events / 2;

    let mut process = ProcessLedger::default();
    for index in 0..SITES {
        let site = process.add_site();
        process.name_hash(stack_hash(index), site);
    }
    let mut ledger = Ledger::default();

    let mut heap = Heap::new(blocks as u64);
    replay((&mut ledger, &mut process), blocks, |records| heap.allocate(records))?;
    let spent = replay((&mut ledger, &mut process), pairs, |records| {
        heap.free(records);
        heap.allocate(records)
    })?;

    let mut recorded: Vec<u64> = process.live_addresses().collect();
    recorded.sort_unstable();
    heap.live.sort_unstable();
    ensure!(recorded == heap.live, "the ledger's live blocks are not the heap's");
    ensure!(process.live_blocks().all(|block| block.site != NO_STACK), "a block has no site");
    writeln!(std::io::stdout(), "{}", spent.as_nanos() as f64 / (2 * pairs) as f64)?;
    Ok(())
}
