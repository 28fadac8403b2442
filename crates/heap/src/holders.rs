//! Finds the heaps of a process, a family or a core, and takes their census. It never stops or changes a process.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use heaptrace_os::memory::pages::Pagemap;
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::process::Status;
use heaptrace_profile::census::{Census, Tally, Warning};
use heaptrace_profile::holders::{Holdings, Skipped};
use heaptrace_profile::unread_runtimes::UnreadRuntime;

use crate::allocator::Allocator;
use crate::bitmap::{Bitmap, Marks};
pub use crate::census::OutOfTime;
use crate::census::{self, Context, Labels, Options, Outcome};
use crate::go::{self, GoHeap};
use crate::managed::{self, Managed};
use crate::native::{Files, Native};
use crate::python::{Found, PythonHeap};
use crate::reader::{PAGE, Reader};
use crate::{Names, Progress, glibc, jemalloc};

/// A reading with no limit of its own gives jemalloc's tree this long.
const LONGEST_LISTING: Duration = Duration::from_secs(600);

/// A Go program that is linked with the C library has up to this much in malloc's heap without any C of its own.
const LITTLE_FOR_GO: u64 = 1 << 20;

/// A JVM or Node.js has up to this much beside its heap for its own work. Their native holders would only distract.
const MUCH_BESIDE_A_RUNTIME: u64 = 96 << 20;

/// A reading that has lost more than one of so many objects to a collection is taken again.
const FEW_LOST: u64 = 500;
const TRIES: usize = 6;
/// No further try begins after this time. A long reading meets a collection every time.
const TIME_FOR_TRIES: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UnknownRuntime(String);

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
    lost_elements: u64,
}

impl Survey {
    pub fn of_core(&mut self, core: &dyn Memory, progress: &Progress) -> Result<Reading> {
        let options =
            Options { counted_pages: &Bitmap::default(), blocks: &HashSet::default(), deadline: None };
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
        let options = Options { counted_pages: &counted_pages, blocks, deadline };
        let reading = best_of_tries(|| self.read(&live, true, options, progress));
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
        progress.begin("finding the heaps", 0);
        let managed =
            managed::Runtime::find(&names).map(|it| it.read(&mut context, options, progress)).transpose()?;
        let anonymous = match memory.pid().filter(|_| is_live) {
            Some(pid) => Status::read(pid).map_or(0, |it| it.sizes.anonymous),
            None => 0,
        };
        let (mut census, has_runtime) = (Census::default(), managed.is_some());
        let Managed { mut outcomes, mut obstacle, collector, buffers, own_bytes } =
            managed.unwrap_or_default();
        let reads_malloc =
            !has_runtime || anonymous.saturating_sub(own_bytes) >= MUCH_BESIDE_A_RUNTIME.max(anonymous / 4);
        let mut is_glibcs = false;
        if reads_malloc {
            (context.changed, context.unread) = (0, 0);
            match self.read_native(&names, &mut context, (options, buffers), &mut census, progress) {
                Ok((outcome, is_alone)) => {
                    outcomes.push(outcome);
                    is_glibcs = is_alone && !has_runtime;
                }
                Err(error) if error.is::<UnknownRuntime>() => obstacle = Some(error),
                Err(error) if error.is::<OutOfTime>() || !has_runtime => return Err(error),
                Err(_) => census.warnings.push(Warning::UnknownAllocator),
            }
        }
        let lost_elements = outcomes.iter().map(|it| it.lost_elements).sum();
        let blocks = add_up(&mut census, outcomes);
        let reading = &mut census.holdings.reading;
        (reading.unix_ms, reading.leaves_out_malloc) = (unix_ms, !reads_malloc);
        let mut files = names.modules.iter().filter_map(|it| it.path().file_name()?.to_str());
        reading.unread_runtime = files.find_map(UnreadRuntime::of_process_with).map(|it| it.name.into());
        let unread =
            collector.as_ref().map_or(if has_runtime { own_bytes } else { anonymous }, |it| it.unsplit_bytes);
        reading.skipped.extend(obstacle.map(|error| Skipped {
            pid: memory.pid().unwrap_or(0),
            anonymous_bytes: unread,
            reason: format!("{error:#}"),
        }));
        census.heap_complete = census.warnings.is_empty();
        census.reachability_complete = !is_live && census.heap_complete && reading.unread_bytes == 0;
        (census.format_version, census.approximate) = (1, is_live);
        (census.pid, census.command, census.threads) =
            (memory.pid(), memory.command(), memory.threads().len());
        reading.command = census.command.clone();
        reading.name =
            census.command.split(' ').next().and_then(|it| it.rsplit('/').next()).unwrap_or_default().into();
        census.holdings.collector = collector.or(census.holdings.collector);
        census.rank(Default::default());
        Ok(Reading { census, is_glibcs, blocks, lost_elements })
    }

    /// Reads malloc's heap, with that of Python or Go. Also tells whether glibc's is the only one.
    fn read_native(
        &mut self,
        names: &Names,
        context: &mut Context,
        (options, counted): (Options, Marks),
        census: &mut Census,
        progress: &Progress,
    ) -> Result<(Outcome, bool)> {
        let memory = context.reader.memory;
        let go = go::Process::find(names, &mut self.files, &mut context.reader).transpose()?;
        // Beside a runtime whose objects cannot be read, the native holders would mislead.
        let python = Found::in_process(names)
            .filter(|_| go.is_none())
            .transpose()
            .map_err(|it| UnknownRuntime(it.to_string()))?;
        let mut allocators = Vec::<Box<dyn Allocator>>::new();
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
        let mut native = Native::new(names, &mut self.files, allocators, &context.reader);
        let outcome = match (go, python) {
            (Some(process), _) => {
                let mut heap = GoHeap::new(process, types, has_blocks.then_some(native), context)?;
                let mut outcome = census::take(&mut heap, context, options, counted, progress)?;
                heap.complete(context, &mut outcome);
                outcome
            }
            (_, Some(found)) => {
                let mut heap = PythonHeap::new(found, native, names, context)?;
                census::take(&mut heap, context, options, counted, progress)?
            }
            _ => census::take(&mut native, context, options, counted, progress)?,
        };
        Ok((outcome, is_glibcs))
    }
}

/// Reads until one reading has lost next to nothing. Failing that, it gives the one that has lost least.
fn best_of_tries(mut read: impl FnMut() -> Result<Reading>) -> Result<Reading> {
    let (end, mut best) = (Instant::now() + TIME_FOR_TRIES, read()?);
    for _ in 1..TRIES {
        if best.lost_elements <= best.census.totals.count / FEW_LOST || Instant::now() > end {
            break;
        }
        match read() {
            Err(error) if error.is::<OutOfTime>() => break,
            again => best = std::cmp::min_by_key(best, again?, |it| it.lost_elements),
        }
    }
    Ok(best)
}

/// Puts the heaps of one process together. Returns [`Reading::blocks`].
fn add_up(census: &mut Census, outcomes: Vec<Outcome>) -> Vec<(u64, u64, Option<usize>)> {
    census.holdings = Holdings::sum(outcomes.iter().map(|it| it.holdings.clone()).collect());
    census.holdings.holders.iter_mut().for_each(|holder| holder.processes = 1);
    census.holdings.reading.processes = outcomes.len().min(1) as u64;
    let indexes = HashMap::from_iter(census.holdings.holders.iter().map(|it| it.path.clone()).zip(0..));
    let mut blocks = Vec::new();
    for Outcome { holdings, types, blocks: found, .. } in outcomes {
        let index = |at: usize| indexes.get(&holdings.holders[at].path).copied();
        blocks.extend(found.into_iter().map(|(start, size, at)| (start, size, at.and_then(index))));
        census.add_types(Census {
            totals: Tally::sum(types.iter().map(|it| &it.tally)),
            types,
            ..Census::default()
        });
    }
    blocks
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
