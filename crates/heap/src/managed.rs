//! Reads the heap of a JVM or of Node.js, and tells how much of it is live.

use anyhow::{Result, anyhow, ensure};
use heaptrace_binary::runtime::heaps;
use heaptrace_binary::runtime::jit::Kind;
use heaptrace_os::cgroup::Groups;
use heaptrace_os::elf::{Module, is_library};
use heaptrace_os::process::Status;
use heaptrace_profile::collector::Collector;
use heaptrace_profile::{Heap, Heaps};

use crate::bitmap::Marks;
use crate::census::{Context, Options, OutOfTime, Outcome, take_moving};
use crate::java::{JavaHeap, Vm};
use crate::javascript::{Build, JavaScriptHeap, isolates};
use crate::{Names, Progress};

pub(crate) struct Runtime {
    kind: Kind,
    module: Module,
    bias: u64,
}

#[derive(Default)]
pub(crate) struct Managed {
    /// One for each heap that was read.
    pub outcomes: Vec<Outcome>,
    /// Why the others were not.
    pub obstacle: Option<anyhow::Error>,
    pub collector: Option<Collector>,
    /// The starts of the blocks of malloc that have been counted with their owners.
    pub buffers: Marks,
    /// Of those blocks, and of all that the runtime has mapped for itself.
    pub own_bytes: u64,
}

impl Runtime {
    pub fn find(names: &Names) -> Option<Self> {
        names.modules.iter().find_map(|loaded| {
            let name = loaded.path().file_name()?.to_string_lossy();
            let may_be =
                !is_library(loaded.path()) || name.starts_with("libjvm") || name.starts_with("libnode");
            let module = may_be.then(|| names.open(loaded))??;
            Some(Self { kind: Kind::find(&module)?, module, bias: loaded.bias })
        })
    }

    /// It fails only if the time runs out.
    pub fn read(&self, context: &mut Context, options: Options, progress: &Progress) -> Result<Managed> {
        let (mut managed, pid) =
            (Managed::default(), context.reader.memory.pid().filter(|_| context.reader.is_live));
        let read = match self.kind {
            Kind::HotSpot => self.read_java(&mut managed, context, options, progress),
            Kind::V8 => self.read_isolates(&mut managed, context, options, progress),
        };
        context.reader.watch_collector(None);
        match read {
            Err(error) if error.is::<OutOfTime>() => return Err(error),
            other => managed.obstacle = other.err(),
        }
        let resident = pid.map(heaps::measure).unwrap_or_default();
        let outside = managed.outcomes.iter().map(|it| it.holdings.reading.heap_bytes - it.collectable_bytes);
        managed.own_bytes = resident.values().copied().chain(outside).sum();
        if let Some(collector) = &mut managed.collector {
            split(collector, &mut managed.outcomes, pid.map(|_| &resident));
            let anonymous = pid.and_then(|it| Status::read(it).ok()).map_or(0, |it| it.sizes.anonymous);
            collector.other_bytes =
                anonymous.saturating_sub(collector.resident_bytes() - collector.untouched_bytes);
            collector.cgroup_limit = pid.and_then(|it| Groups::around(it).tightest()).map(|it| it.limit);
        }
        Ok(managed)
    }

    fn read_java(
        &self,
        managed: &mut Managed,
        context: &mut Context,
        options: Options,
        progress: &Progress,
    ) -> Result<()> {
        let mut heap =
            JavaHeap::new(Vm::new(&self.module, self.bias, &mut context.reader)?, &mut context.reader)?;
        if let Some(obstacle) = heap.obstacle() {
            managed.collector = Some(heap.collector(&mut context.reader));
            return Err(anyhow!(obstacle));
        }
        let outcome = take_moving(&mut heap, context, options, progress)?;
        managed.collector =
            Some(Collector { loaders: JavaHeap::loaders(&outcome), ..heap.collector(&mut context.reader) });
        (managed.outcomes, managed.buffers) = (vec![outcome], heap.buffers);
        Ok(())
    }

    /// The limit is that of the largest heap.
    fn read_isolates(
        &self,
        managed: &mut Managed,
        context: &mut Context,
        options: Options,
        progress: &Progress,
    ) -> Result<()> {
        let (build, all) = (Build::new(&self.module, self.bias)?, isolates(&mut context.reader));
        ensure!(!all.is_empty(), "its V8 has no heap yet, or that cannot be read");
        for isolate in all {
            // A worker may have ended.
            let mut heap = match JavaScriptHeap::new(&build, isolate, context) {
                Err(_) if !managed.outcomes.is_empty() => continue,
                heap => heap?,
            };
            heap.buffers = std::mem::take(&mut managed.buffers);
            managed.outcomes.push(take_moving(&mut heap, context, options, progress)?);
            let own = heap.collector(&mut context.reader);
            managed.collector.get_or_insert(Collector { unsplit_bytes: 0, ..own.clone() }).unsplit_bytes +=
                own.unsplit_bytes;
            managed.buffers = heap.buffers;
        }
        managed.collector.iter_mut().for_each(|it| it.workers = managed.outcomes.len() as u64 - 1);
        Ok(())
    }
}

/// Tells the live part of what is in use from the garbage, and adds what is free.
fn split(collector: &mut Collector, outcomes: &mut [Outcome], resident: Option<&Heaps>) {
    let reached = outcomes.iter().map(|it| it.collectable_bytes).sum::<u64>();
    let used = collector.unsplit_bytes.max(reached);
    if let Some(resident) = resident.and_then(|it| it.get(&Heap::Java)) {
        (collector.free_bytes, collector.untouched_bytes) =
            (resident.saturating_sub(used), used.saturating_sub(*resident));
    }
    let is_outrun = outcomes.iter().any(|it| it.is_outrun);
    let Some(Outcome { holdings, .. }) = outcomes.first_mut() else { return };
    collector.soft_bytes = holdings.softly_held.bytes.min(reached);
    (collector.live_bytes, collector.unsplit_bytes) = (reached - collector.soft_bytes, 0);
    if is_outrun {
        (collector.unsplit_bytes, holdings.reading.is_outrun) = (used - reached, true);
    } else {
        collector.garbage_bytes = used - reached;
        holdings.garbage.bytes += used - reached;
        holdings.reading.heap_bytes += used - reached;
    }
}
