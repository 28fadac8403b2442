//! How much more memory heaptrace can take before something is swapped out, throttled or killed.
//!
//! heaptrace may share a limit with its target. Work that can take less is sized by the room that is left. For all the
//! rest a thread watches that room, and ends heaptrace before the kernel would end anything.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use heaptrace_profile::units::bytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::cgroup::{Group, Groups};
use crate::procfs::{Proc, host_memory};

/// With less than this left heaptrace exits.
const FLOOR: u64 = 4 << 20;
/// Above the floor, the least that it takes to write a report.
const FOR_REPORT: u64 = 4 << 20;
/// Memory is taken to fill no faster than this.
const BYTES_PER_MS: u64 = 4 << 20;
const REMEDY: &str = "run heaptrace outside that cgroup, or raise the limit";

/// As last measured, like the next.
static ROOM: AtomicU64 = AtomicU64::new(u64::MAX);
/// heaptrace's anonymous memory.
static OWN: AtomicU64 = AtomicU64::new(0);

/// The least of what the host and each cgroup around heaptrace have left. Zero if the host does not tell.
pub fn available_bytes() -> u64 {
    let groups = Groups::around(std::process::id()).all;
    groups.iter().filter_map(Group::room_before_pressure).fold(on_host().unwrap_or(0), u64::min)
}

fn on_host() -> Option<u64> {
    host_memory("MemAvailable:")
}

/// The bytes that are left before a process is killed.
fn measure(groups: &mut Groups) -> u64 {
    groups.follow(std::process::id());
    let read = || groups.all.iter().filter_map(Group::room).chain(on_host()).min().unwrap_or(u64::MAX);
    // A group's figures are not of one instant, so bad news has to be confirmed.
    let room = Some(read()).filter(|room| *room >= FLOOR + FOR_REPORT).unwrap_or_else(read);
    OWN.store(Proc::own().status().map_or(0, |status| status.sizes.anonymous), Relaxed);
    ROOM.store(room, Relaxed);
    room
}

/// What heaptrace may still take, as of a moment ago. It costs nothing to ask.
pub fn room() -> u64 {
    ROOM.load(Relaxed).saturating_sub(FLOOR)
}

/// The bytes that are left, if they only just suffice to report on what heaptrace holds.
pub fn shortage() -> Option<u64> {
    (room() < FOR_REPORT + OWN.load(Relaxed) / 2).then(|| ROOM.load(Relaxed))
}

/// Refuses `what` unless there is room for so many bytes and a report. Gives the room beyond that.
pub fn require(wanted: u64, what: &str) -> Result<u64> {
    let (left, needed) = (measure(&mut Groups::default()), wanted + FOR_REPORT + FLOOR);
    ensure!(
        left >= needed,
        "{what} needs {} of memory, and only {} is left under heaptrace's limit, so a process that shares it could \
         be killed; {REMEDY}",
        bytes(needed),
        bytes(left)
    );
    Ok(left - needed)
}

/// Starts the thread that keeps [`room`] current. A forked daemon has to start its own.
pub fn watch() -> Result<()> {
    let mut groups = Groups::default();
    let mut left = measure(&mut groups);
    ensure!(left >= FLOOR, "{}", exhausted(left));
    let watch = move || {
        crate::own::scheduling::use_realtime_policy();
        while left >= FLOOR {
            std::thread::sleep(Duration::from_millis(((left - FLOOR) / BYTES_PER_MS).clamp(1, 250)));
            left = measure(&mut groups);
        }
        exit_at_once(&format!("heaptrace: {}\n", exhausted(left)))
    };
    Ok(with_signals_blocked(|| std::thread::Builder::new().name("memory".into()).spawn(watch)).map(drop)?)
}

fn exhausted(left: u64) -> String {
    format!(
        "only {} of memory is left under its limit, so it gives up before a process is killed; {REMEDY}",
        bytes(left)
    )
}

/// Every target is safe from heaptrace's sudden death, and there is no time to wait for a reader.
fn exit_at_once(message: &str) -> ! {
    let stderr = rustix::stdio::stderr();
    if poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1) {
        let _ = rustix::io::write(stderr, message.as_bytes());
    }
    // SAFETY: it runs no handler, and does not return.
    unsafe { libc::_exit(1) }
}

/// A thread that `job` starts takes none of the signals that a command will wait for.
fn with_signals_blocked<T>(job: impl FnOnce() -> T) -> T {
    // SAFETY: a set of signals is plain bits, and the calls get valid pointers.
    let before = unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        before
    };
    let outcome = job();
    // SAFETY: likewise.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut()) };
    outcome
}
