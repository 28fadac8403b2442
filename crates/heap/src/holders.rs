//! Finds the heaps of a process, a family or a core, and takes their census. It never stops or changes a process.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use foldhash::HashSet;
use heaptrace_os::memory::pages::Pagemap;
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::process::Status;
use heaptrace_profile::census::{Census, Tally, Warning};
use heaptrace_profile::holders::{Coverage, Holdings, Skipped};

use crate::allocator::Allocator;
use crate::bitmap::Bitmap;
pub use crate::census::OutOfTime;
use crate::census::{self, Context, Labels, Options};
use crate::go::{self, GoHeap};
use crate::native::{Files, Native};
use crate::python::{Found, PythonHeap};
use crate::reader::{PAGE, Reader};
use crate::{Names, Progress, glibc, jemalloc};

/// A reading with no limit of its own gives jemalloc's tree this long.
const LONGEST_LISTING: Duration = Duration::from_secs(600);

/// A Go program that is linked with the C library has up to this much in malloc's heap without any C of its own.
const LITTLE_FOR_GO: u64 = 1 << 20;

/// Reads any number of heaps. What it learns of their files serves them all.
#[derive(Default)]
pub struct Survey {
    files: Files,
}

/// What was found in one process or core.
pub struct Reading {
    /// Its unreachable figures are of what was not reached, which in a running process is not quite the same.
    pub census: Census,
    /// Its only heap is glibc's, so [`crate::reachability`] can tell more.
    pub is_glibcs: bool,
    /// Of the blocks that were asked about and reached: the address, the size, and the index of the holder if it is listed.
    pub blocks: Vec<(u64, u64, Option<usize>)>,
}

impl Survey {
    pub fn of_core(&mut self, core: &dyn Memory, progress: &Progress) -> Result<Reading> {
        let options =
            Options { counted_pages: Bitmap::default(), blocks: &HashSet::default(), deadline: None };
        self.read(core, false, options, progress)
    }

    /// A page that several of the processes share counts for the first. `blocks` gives those of a process whose holders
    /// are wanted.
    pub fn of_processes(
        &mut self,
        pids: &[u32],
        blocks: impl Fn(u32) -> Vec<u64>,
        deadline: Option<Instant>,
        progress: &Progress,
    ) -> Vec<(u32, Result<Reading>)> {
        let mut shared = (pids.len() > 1).then(Bitmap::default);
        let read = |&pid: &u32| {
            let blocks = HashSet::from_iter(blocks(pid));
            (pid, self.of_process(pid, shared.as_mut(), &blocks, deadline, progress))
        };
        pids.iter().map(read).collect()
    }

    fn of_process(
        &mut self,
        pid: u32,
        shared: Option<&mut Bitmap>,
        blocks: &HashSet<u64>,
        deadline: Option<Instant>,
        progress: &Progress,
    ) -> Result<Reading> {
        ensure!(deadline.is_none_or(|end| Instant::now() < end), OutOfTime);
        let mut live = LiveProcess::open(pid)?;
        live.bring_in_nothing()?;
        live.watch()?;
        live.find_thread_pointers();
        let (mut counted_pages, mut counted) = (Bitmap::default(), 0);
        if let Some(shared) = shared {
            let (pagemap, mappings) =
                (Pagemap::open(&live)?, live.mappings().iter().filter(|it| it.writable && !it.shared));
            for run in mappings.flat_map(|mapping| pagemap.inherited(mapping.range()).unwrap_or_default()) {
                for page in (run.start / PAGE..run.end / PAGE).filter(|page| !shared.insert(*page)) {
                    counted_pages.insert(page);
                    counted += PAGE;
                }
            }
        }
        let status = live.proc().status()?;
        let reading = self.read(&live, true, Options { counted_pages, blocks, deadline }, progress);
        ensure!(!live.has_exited(), "process {pid} exited while it was read");
        let mut reading = reading?;
        let (coverage, sizes) = (&mut reading.census.holdings.reading, status.sizes);
        (coverage.name, coverage.swapped_bytes, coverage.ran) = (status.name, sizes.swapped, live.has_run());
        coverage.anonymous_bytes = sizes.anonymous.saturating_sub(counted);
        // A family maps the same files.
        coverage.resident_bytes =
            coverage.anonymous_bytes + if counted == 0 { sizes.files + sizes.shared } else { 0 };
        Ok(reading)
    }

    fn read(
        &mut self,
        memory: &dyn Memory,
        is_live: bool,
        options: Options,
        progress: &Progress,
    ) -> Result<Reading> {
        let (names, unix_ms) =
            (Names::new(memory), UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
        let reader = Reader::new(memory, is_live)?;
        let mut context = Context { reader, labels: Labels::default(), changed: 0, unread: 0 };
        self.files.deadline = options.deadline;
        let go = go::Process::find(&names, &mut self.files, &mut context.reader).transpose()?;
        let (python, unknown) = match Found::in_process(&names).filter(|_| go.is_none()).transpose() {
            Ok(python) => (python, None),
            Err(error) => (None, Some(error)),
        };
        let (mut allocators, mut census) = (Vec::<Box<dyn Allocator>>::new(), Census::default());
        progress.begin("finding the heaps", 0);
        if let Some(heap) =
            jemalloc::read(memory, options.deadline.unwrap_or(Instant::now() + LONGEST_LISTING))
        {
            ensure!(heap.is_whole, OutOfTime);
            allocators.push(Box::new(jemalloc::Blocks::new(heap)));
        }
        let is_glibcs = allocators.is_empty() && python.is_none() && go.is_none();
        match glibc::Blocks::read(memory, progress) {
            Ok(blocks)
                if go.is_some()
                    && blocks
                        .owned()
                        .iter()
                        .map(|it| memory.touched(it.clone()).iter().map(|it| it.end - it.start).sum::<u64>())
                        .sum::<u64>()
                        < LITTLE_FOR_GO => {}
            Ok(mut blocks) => {
                census.warnings.extend(blocks.faults.drain(..).map(Warning::Heap));
                census.tcache_blocks = blocks.tcache_blocks;
                allocators.push(Box::new(blocks));
            }
            Err(error) if is_glibcs => return Err(error),
            Err(_) if allocators.is_empty() && go.is_none() => {
                census.warnings.push(Warning::UnknownAllocator)
            }
            Err(_) => {}
        }
        if let Some(python) = &python {
            let mut others = Vec::from_iter(allocators.iter().flat_map(|it| it.owned()));
            others.sort_by_key(|range| range.start);
            allocators.insert(0, python.pools(memory, &others));
        }
        let types = go.as_ref().and_then(|go| self.files.types(go.module()));
        let has_blocks = !allocators.is_empty();
        allocators.extend(go.as_ref().map(go::Process::as_allocator));
        let mut native = Native::new(&names, &mut self.files, allocators, &context.reader);
        let outcome = match (go, python) {
            (Some(process), _) => {
                let mut heap = GoHeap::new(process, types, has_blocks.then_some(native), &mut context)?;
                let mut outcome = census::take(&mut heap, &mut context, options, progress)?;
                heap.complete(&mut context, &mut outcome);
                outcome
            }
            (_, Some(found)) => {
                let mut heap = PythonHeap::new(found, native, &names, &mut context)?;
                census::take(&mut heap, &mut context, options, progress)?
            }
            _ => census::take(&mut native, &mut context, options, progress)?,
        };
        (census.holdings, census.types) = (Holdings::sum(vec![outcome.holdings.clone()]), outcome.types);
        census.holdings.holders.iter_mut().for_each(|holder| holder.processes = 1);
        let index_of = |at: usize| {
            census.holdings.holders.iter().position(|it| it.path == outcome.holdings.holders[at].path)
        };
        let indexes = Vec::from_iter((0..outcome.holdings.holders.len()).map(index_of));
        let blocks = outcome
            .blocks
            .into_iter()
            .map(|(start, size, at)| (start, size, at.and_then(|at| indexes[at])))
            .collect();
        census.totals = Tally::sum(census.types.iter().map(|group| &group.tally));
        census.heap_complete = census.warnings.is_empty();
        census.reachability_complete =
            !is_live && census.heap_complete && census.holdings.reading.unread_bytes == 0;
        (census.format_version, census.approximate, census.holdings.reading.unix_ms) = (1, is_live, unix_ms);
        (census.pid, census.command, census.threads) =
            (memory.pid(), memory.command(), memory.threads().len());
        census.rank(Default::default());
        census.holdings.reading.name =
            census.command.split(' ').next().and_then(|it| it.rsplit('/').next()).unwrap_or_default().into();
        // Beside a runtime whose objects cannot be read, the native holders would mislead.
        if let Some(error) = unknown {
            let Holdings { reading, .. } = std::mem::take(&mut census.holdings);
            let skipped = vec![Skipped {
                pid: census.pid.unwrap_or(0),
                anonymous_bytes: reading.heap_bytes,
                reason: error.to_string(),
            }];
            census.holdings.reading = Coverage { processes: 0, skipped, ..reading };
            return Ok(Reading { census, is_glibcs: false, blocks: Vec::new() });
        }
        Ok(Reading { census, is_glibcs, blocks })
    }
}

/// Stands for a process that could not be read. `None` if it is gone.
pub fn skipped(pid: u32, error: &anyhow::Error) -> Option<Holdings> {
    let Status { name, sizes, .. } = Status::read(pid).ok().filter(|it| !it.dead)?;
    let mut holdings = Holdings::default();
    (holdings.reading.name, holdings.reading.unix_ms) = (name, UNIX_EPOCH.elapsed().ok()?.as_millis() as u64);
    (holdings.reading.resident_bytes, holdings.reading.anonymous_bytes) =
        (sizes.anonymous + sizes.files + sizes.shared, sizes.anonymous);
    holdings.reading.skipped.push(Skipped {
        pid,
        anonymous_bytes: sizes.anonymous,
        reason: format!("{error:#}"),
    });
    Some(holdings)
}
