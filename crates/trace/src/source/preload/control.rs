//! Where the processes of one trace learn its settings, and announce their channels.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use heaptrace_common::preload::{self, Ring, SESSION_VARIABLE, Settings, VERSION};
use heaptrace_common::state::{Config, recording};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::thread::futex;

use super::segment::Segment;
use super::{library, users};

/// A command is there to be traced, and may wait for as long as heaptrace is at work. A service has other duties.
const COMMAND_TIMEOUT_NS: u64 = 30_000_000_000;
const SERVICE_TIMEOUT_NS: u64 = 500_000_000;
const HEARTBEAT: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

pub struct ControlSegment {
    pub(super) shared: Segment<preload::ControlBlock>,
    /// It goes when heaptrace does, however that ends.
    pub(super) liveness: Segment<AtomicU64>,
    token: u64,
    /// What the shared word of that name should hold.
    recording: Mutex<u64>,
}

impl std::fmt::Debug for ControlSegment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "ControlSegment({})", self.shared.id)
    }
}

impl ControlSegment {
    pub fn create() -> Result<Arc<Self>> {
        const FAILED: &str = "cannot make System V shared memory; see `ipcs -l`, and any seccomp filter";
        let (shared, liveness) = (Segment::create().context(FAILED)?, Segment::create().context(FAILED)?);
        Ok(Arc::new(Self {
            shared,
            liveness,
            token: RandomState::new().hash_one(0),
            recording: recording::ALL.into(),
        }))
    }

    pub(super) fn variable(&self) -> (OsString, OsString) {
        let liveness = if users::is_root() { format!(":{}", self.liveness.id) } else { String::new() };
        (SESSION_VARIABLE.into(), format!("{}:{}{liveness}", self.shared.id, self.token).into())
    }

    /// What a command's environment needs.
    pub fn variables(&self) -> Result<Vec<(OsString, OsString)>> {
        Ok(vec![("LD_PRELOAD".into(), library::preload_list()?), self.variable()])
    }

    /// Gives the words of each ring. A process has its own, so that is smaller than the kernel's buffer for all.
    pub(super) fn open(&self, config: &Config, buffer_bytes: u32, command: Option<u32>) -> u32 {
        let ring_words =
            (buffer_bytes / 4 / 8).next_power_of_two().clamp(Ring::LEAST_WORDS, Ring::MOST_WORDS);
        let settings = Settings {
            token: self.token,
            timeout_ns: if command.is_some() { COMMAND_TIMEOUT_NS } else { SERVICE_TIMEOUT_NS },
            version: VERSION,
            liveness: self.liveness.id,
            first_pid: command.unwrap_or(0),
            ring_words,
            config: *config,
        };
        preload::store(&self.shared.settings, &settings);
        self.shared.recording.store(recording::ALL, Release);
        ring_words
    }

    /// The descriptor becomes readable when a process calls. The thread that sees to that ends with the control block.
    pub(super) fn listen(self: &Arc<Self>) -> Result<OwnedFd> {
        let called = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (control, notifier) = (Arc::downgrade(self), called.try_clone()?);
        std::thread::Builder::new().name("control".into()).spawn(move || {
            heaptrace_os::own::scheduling::raise_priority();
            let mut heard = 0;
            while let Some(control) = control.upgrade() {
                let calls = &control.shared.wakeup.0.calls;
                let _ = futex::wait(calls, futex::Flags::empty(), heard, Some(&HEARTBEAT));
                control.shared.wakeup.0.heartbeat.fetch_add(1, Relaxed);
                heard = calls.load(Acquire);
                let _ = rustix::io::write(&notifier, &1u64.to_ne_bytes());
            }
        })?;
        Ok(called)
    }

    fn recording(&self) -> MutexGuard<'_, u64> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing follows `NOTHING`.
    pub(super) fn record(&self, what: u64) {
        let mut recording = self.recording();
        *recording = if *recording == recording::NOTHING { *recording } else { what };
        self.shared.recording.store(*recording, Relaxed);
    }

    pub(super) fn is_on(&self) -> bool {
        *self.recording() != recording::NOTHING
    }

    /// A process has written over it.
    pub(super) fn is_damaged(&self) -> bool {
        let recording = self.recording();
        self.shared.recording.load(Relaxed) != *recording
    }
}
