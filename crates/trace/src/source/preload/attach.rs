//! Asks a process whose library waits to join a trace.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use anyhow::{Context, Result, anyhow, ensure};
use heaptrace_common::preload::{self, AttachRequests, REFUSED, REQUESTS_KEY, Settings, VERSION};
use heaptrace_common::state::recording;
use heaptrace_os::elf::is_agent;
use heaptrace_os::own::privilege;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::process::{self, Status};
use heaptrace_os::procfs::Proc;

use super::segment::{self, Segment};
use super::{ControlSegment, users};

pub(super) fn mappings(pid: u32) -> Result<Vec<Mapping>> {
    let proc = Proc::live(pid).with_context(|| format!("process {pid} has exited"))?;
    let read = || proc.mappings().ok();
    let remedy = privilege::remedy("CAP_SYS_PTRACE");
    (read().or_else(|| users::as_user_of(pid, read)))
        .with_context(|| format!("process {pid} is not this user's to read; {remedy}"))
}

/// A segment's id is the inode of its mapping.
pub(super) fn id_among(mappings: &[Mapping]) -> Option<i32> {
    mappings.iter().find(|it| it.agent_key() == Some(REQUESTS_KEY)).map(|it| it.inode as i32)
}

fn find(pid: u32) -> Result<Segment<AttachRequests>> {
    let mappings = mappings(pid)?;
    ensure!(
        mappings.iter().any(|it| is_agent(&it.path)),
        "process {pid} has not loaded heaptrace's library; start it with LD_PRELOAD=$(heaptrace library)"
    );
    let id = id_among(&mappings).with_context(|| {
        format!(
            "the library in process {pid} is not waiting, as when it writes a log or has no shared memory"
        )
    })?;
    let namespace = |proc: Proc| proc.namespace("ipc");
    ensure!(
        namespace(Proc::of(pid)).is_none_or(|its| Some(its) == namespace(Proc::own())),
        "process {pid} has its own IPC namespace; run heaptrace in its container"
    );
    let requests = Segment::<AttachRequests>::attach(id).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("the library in process {pid} admits only the user who started it")
        }
        _ => anyhow!("the library in process {pid} cannot be reached: {error}"),
    })?;
    ensure!(
        requests.version.load(Acquire) == VERSION,
        "process {pid} has the library of another version of heaptrace; use that one, or restart the process"
    );
    check_filters(pid, requests.tested_filters.load(Relaxed)).map(|()| requests)
}

/// Any thread may be the one that joins, and each makes system calls during a trace.
fn check_filters(pid: u32, tested: u32) -> Result<()> {
    let threads: Vec<Status> = process::threads(pid).into_iter().flat_map(Status::read).collect();
    ensure!(
        !threads.is_empty(),
        "the threads of process {pid} cannot be listed, so its seccomp filters are unknown"
    );
    let is_safe =
        |thread: &Status| thread.dead || !thread.seccomp || (tested > 0 && thread.filters == tested);
    ensure!(
        threads.iter().all(is_safe),
        "process {pid} has a seccomp filter that its library was not tested under at the start, and that might kill \
         it for the library's system calls; the probes make none: trace it with root's privileges, without --preload"
    );
    Ok(())
}

/// `None` if its mappings cannot be read.
pub fn is_loaded(pid: u32) -> Option<bool> {
    let mappings = mappings(pid).ok().filter(|mappings| !mappings.is_empty())?;
    Some(mappings.iter().any(|it| is_agent(&it.path)))
}

/// Whether the process has a library that this user can call on, and with no risk to it.
pub fn check_waiting(pid: u32) -> Result<()> {
    find(pid).map(drop)
}

/// Whether a request's trace goes on.
fn is_current(request: u64) -> bool {
    let Ok(control) = Segment::<preload::ControlBlock>::attach(request as i32) else {
        return segment::exists(request as i32);
    };
    let Settings { liveness, version, .. } = preload::load(&control.settings);
    version == VERSION && control.recording.load(Relaxed) != recording::NOTHING && segment::exists(liveness)
}

/// A slot among a process's requests, which is given up when this is dropped.
pub struct Request {
    requests: Segment<AttachRequests>,
    slot: usize,
    value: u64,
}

impl Request {
    /// The process joins at its next call of the allocator, and counts that.
    pub fn make(pid: u32, control: &ControlSegment) -> Result<Self> {
        let (requests, status) = (find(pid)?, Status::read(pid)?);
        let slots = || requests.slots.iter().map(|slot| (slot, slot.load(Acquire)));
        let is_for_it = |request: u64| request >> 32 == u64::from(status.inner_pid);
        // A child that has joined with its parent has no request of its own.
        let joined =
            mappings(pid)?.into_iter().filter(|it| it.agent_key().is_some_and(|key| key != REQUESTS_KEY));
        let others =
            slots().map(|(_, it)| it).filter(|it| is_for_it(*it)).chain(joined.take(1).map(|it| it.inode));
        ensure!(
            !others.filter(|other| *other as i32 != control.shared.id).any(is_current),
            "process {pid} cannot be traced twice through its library; end the other trace, or read it with `heaptrace dump`"
        );
        if status.uid != rustix::process::geteuid().as_raw() {
            segment::give(control.shared.id, status.uid)?;
        }
        let value = u64::from(status.inner_pid) << 32 | control.shared.id as u64;
        let take = |(slot, old): (&std::sync::atomic::AtomicU64, u64)| {
            (old == 0 || !is_current(old)) && slot.compare_exchange(old, value, AcqRel, Relaxed).is_ok()
        };
        let slot = slots()
            .position(take)
            .with_context(|| format!("too many relatives of process {pid} are traced"))?;
        requests.count.fetch_add(1, Release);
        Ok(Self { requests, slot, value })
    }

    pub fn segment_id(&self) -> i32 {
        self.requests.id
    }

    pub fn is_refused(&self) -> bool {
        self.requests.slots[self.slot].load(Relaxed) == self.value | REFUSED
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let withdraw = |now: u64| (now & !REFUSED == self.value).then_some(0);
        let _ = self.requests.slots[self.slot].try_update(Relaxed, Relaxed, withdraw);
    }
}
