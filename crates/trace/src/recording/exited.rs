//! The processes that have exited. The heaviest are kept whole and the rest are summed by stack, so
//! that memory stays bounded however many come and go.

use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_binary::symbols::Code;
use heaptrace_os::elf::FileId;
use heaptrace_profile::{Checked, Frame};

use super::frames::Position;
use super::process::{CallPath, Process};
use crate::ledger::{Amount, Site};

const MOST_PROCESSES: usize = 1000;
const MOST_SITES: usize = 100_000;
const MOST_BLOCKS: usize = 4_000_000;
/// These are kept however large they are.
const ALWAYS_KEPT: usize = 8;

struct Entry {
    process: Process,
    /// Bytes that nothing points to, then live bytes, then bytes allocated.
    weight: (u64, u64, u64),
}

#[derive(Default)]
pub struct Exited {
    /// Heaviest first.
    kept: Vec<Entry>,
    pub folded: Folded,
    /// Over `kept` and `folded`.
    pub allocated: Amount,
    pub live: Amount,
}

/// The sums of the processes that are no longer listed.
#[derive(Default)]
pub struct Folded {
    pub processes: u64,
    /// Those of them with live blocks that were not checked for leaks.
    pub unchecked: u64,
    pub positions: Vec<Position>,
    numbers: HashMap<Place, u32>,
    /// By the name of the process and the stack. With no room for more stacks, the rest have none.
    pub sites: HashMap<(Arc<str>, Option<CallPath>), (Site, Checked)>,
}

/// What a position is in any process.
#[derive(PartialEq, Eq, Hash)]
enum Place {
    InFile(FileId, u64),
    Address(u64),
    Runtime(Arc<Frame>),
}

impl Folded {
    fn add(&mut self, process: &Process) {
        let ledger = &process.ledger;
        self.processes += 1;
        self.unchecked += u64::from(!process.leaks.is_made() && process.has_live_blocks());
        let leaks = process.leaks.by_site(ledger.sites().iter().map(|site| site.live.bytes), Some(u64::MAX));
        let name: Arc<str> = process.name.as_str().into();
        for (number, site) in
            ledger.sites().iter().enumerate().filter(|(_, site)| site.allocated != Amount::default())
        {
            let path = process.path(number).and_then(|path| self.path(process, path));
            let mut key = (name.clone(), path);
            if self.sites.len() >= MOST_SITES && !self.sites.contains_key(&key) {
                key = Default::default();
            }
            let (figures, checked) = self.sites.entry(key).or_default();
            figures.merge(site);
            checked.absorb(&leaks[number]);
        }
    }

    fn path(&mut self, process: &Process, path: &CallPath) -> Option<CallPath> {
        let number = |position: &u32| {
            let position = &process.positions[*position as usize];
            let place = match position {
                Position::Runtime(frame) => Place::Runtime(frame.clone()),
                Position::Native { location, .. } => match &location.code {
                    Code::File { module, offset } => Place::InFile(module.id, *offset),
                    _ => Place::Address(location.address),
                },
            };
            if self.positions.len() >= MOST_SITES {
                return self.numbers.get(&place).copied();
            }
            Some(*self.numbers.entry(place).or_insert_with(|| {
                self.positions.push(position.clone());
                self.positions.len() as u32 - 1
            }))
        };
        Some(CallPath {
            frames: path.frames.iter().map(number).collect::<Option<_>>()?,
            incomplete: path.incomplete,
        })
    }
}

impl Exited {
    pub fn add(&mut self, process: Process) {
        let sum = process.ledger.sum();
        if sum.allocated == Amount::default() && !process.is_target {
            return;
        }
        self.allocated += sum.allocated;
        self.live += sum.live;
        let weight = match process.is_target {
            true => (u64::MAX, 0, 0),
            false => (process.leaks.bytes(), sum.live.bytes, sum.allocated.bytes),
        };
        let place = self.kept.partition_point(|entry| entry.weight >= weight);
        self.kept.insert(place, Entry { process, weight });
        while self.is_over_budget()
            && let Some(lightest) = self.kept.pop_if(|entry| !entry.process.is_target)
        {
            self.folded.add(&lightest.process);
        }
    }

    fn is_over_budget(&self) -> bool {
        let rest = || self.kept.iter().skip(ALWAYS_KEPT).map(|entry| &entry.process.ledger);
        self.kept.len() > MOST_PROCESSES
            || rest().map(|ledger| ledger.sites().len()).sum::<usize>() > MOST_SITES
            || rest().map(|ledger| ledger.table_size().0).sum::<usize>() > MOST_BLOCKS
    }

    pub fn iter(&self) -> impl Iterator<Item = &Process> {
        self.kept.iter().map(|entry| &entry.process)
    }
}
