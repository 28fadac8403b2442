//! Where the processes of one trace learn its settings, and announce their channels.

use std::ffi::OsString;
use std::fmt;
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
const COMMAND_PATIENCE_NS: u64 = 30_000_000_000;
const SERVICE_PATIENCE_NS: u64 = 500_000_000;

pub struct Lobby {
    pub(super) shared: Segment<preload::Lobby>,
    /// It goes when heaptrace does, however that ends.
    pub(super) lifeline: Segment<AtomicU64>,
    token: u64,
    /// What the shared word of that name should hold.
    recording: Mutex<u64>,
}

impl fmt::Debug for Lobby {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Lobby({})", self.shared.id)
    }
}

impl Lobby {
    pub fn create() -> Result<Arc<Self>> {
        const FAILED: &str = "cannot make System V shared memory; see `ipcs -l`, and any seccomp filter";
        let (shared, lifeline) = (Segment::create().context(FAILED)?, Segment::create().context(FAILED)?);
        Ok(Arc::new(Self {
            shared,
            lifeline,
            token: RandomState::new().hash_one(0),
            recording: recording::ALL.into(),
        }))
    }

    pub(super) fn variable(&self) -> (OsString, OsString) {
        let lifeline = if users::is_root() { format!(":{}", self.lifeline.id) } else { String::new() };
        (SESSION_VARIABLE.into(), format!("{}:{}{lifeline}", self.shared.id, self.token).into())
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
            min_size: config.min_size,
            max_size: config.max_size,
            sample_scale: config.sample_scale,
            sample_below: config.sample_below,
            patience_ns: if command.is_some() { COMMAND_PATIENCE_NS } else { SERVICE_PATIENCE_NS },
            version: VERSION,
            lifeline: self.lifeline.id,
            first_pid: command.unwrap_or(0),
            ring_words,
            stack_depth: config.stack_depth,
            track_free: config.track_free,
            selective: config.selective,
            detailed: config.detailed,
            follow_forks: config.follow_forks,
            padding: 0,
        };
        preload::store(&self.shared.settings, &settings);
        self.shared.recording.store(recording::ALL, Release);
        ring_words
    }

    /// The descriptor becomes readable when a process calls. The thread that sees to that ends with the lobby.
    pub(super) fn listen(self: &Arc<Self>) -> Result<OwnedFd> {
        let called = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (lobby, bell) = (Arc::downgrade(self), called.try_clone()?);
        std::thread::Builder::new().name("lobby".into()).spawn(move || {
            heaptrace_os::scheduling::raise_priority();
            let mut heard = 0;
            while let Some(lobby) = lobby.upgrade() {
                let calls = &lobby.shared.wakeup.0.calls;
                let _ = futex::wait(
                    calls,
                    futex::Flags::empty(),
                    heard,
                    Some(&Timespec { tv_sec: 0, tv_nsec: 200_000_000 }),
                );
                lobby.shared.wakeup.0.heartbeat.fetch_add(1, Relaxed);
                heard = calls.load(Acquire);
                let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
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
