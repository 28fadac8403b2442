//! A thread that does nothing but empty the kernel's rings into a queue, so that a collector which
//! stops to read a library or grow a table loses nothing.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::programs::Switches;
use super::ring::Ring;
use super::sideband::{Notice, Sideband};
use crate::ledger::Records;

/// Below the size at which malloc maps memory, so that batches reuse each other's.
const BATCH_BYTES: usize = 96 << 10;
/// With this much queued the probes send no pages of stack, which are the bulk of a burst.
const NO_PAGES_ABOVE: usize = 128 << 20;
/// With this much queued the ring is left to fill, and the probes count what they lose.
const QUEUE_LIMIT: usize = 384 << 20;

pub enum Message<Request> {
    /// Every mapping that the records refer to is among these notices or earlier ones.
    Batch(Batch),
    /// Comes after every event that was sent before the request was made.
    Request(Request),
}

pub struct Batch {
    pub notices: Vec<Notice>,
    pub records: Records,
    /// Every record older than this has been delivered, if the ring was empty then.
    pub complete_until_ns: Option<u64>,
    shared: Arc<Shared>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.shared.queued.fetch_sub(self.records.bytes(), Relaxed);
    }
}

struct Shared {
    queued: AtomicUsize,
    closed: AtomicBool,
    wake: OwnedFd,
}

/// Passes requests to the collector, in order with the events. Dropping it ends the thread.
pub struct Drain<Request> {
    requests: mpsc::Sender<Request>,
    shared: Arc<Shared>,
}

impl<Request: Send + 'static> Drain<Request> {
    pub fn start(
        ring: Ring,
        sideband: Sideband,
        switches: Arc<Switches>,
    ) -> Result<(Self, UnboundedReceiver<Message<Request>>)> {
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // By edge, because the ring counts as readable whenever it is not empty.
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in sideband.fds().chain([ring.as_fd(), wake.as_fd()]) {
            epoll::add(
                &wakeups,
                fd,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN | epoll::EventFlags::ET,
            )?;
        }
        let shared = Arc::new(Shared { queued: AtomicUsize::new(0), closed: AtomicBool::new(false), wake });
        let (requests, inbox) = mpsc::channel();
        let (queue, messages) = unbounded_channel();
        let worker =
            Worker { rings: Some((ring, sideband)), switches, wakeups, shared: shared.clone(), inbox, queue };
        std::thread::Builder::new().name("drain".into()).spawn(move || worker.run())?;
        Ok((Self { requests, shared }, messages))
    }
}

impl<Request> Drain<Request> {
    pub fn request(&self, request: Request) {
        let _ = self.requests.send(request);
        self.wake();
    }

    /// Delivers what the rings hold and gives their memory back. Requests still pass.
    pub fn close(&self) {
        self.shared.closed.store(true, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.shared.wake, &1u64.to_ne_bytes());
    }
}

struct Worker<Request> {
    rings: Option<(Ring, Sideband)>,
    switches: Arc<Switches>,
    shared: Arc<Shared>,
    wakeups: OwnedFd,
    inbox: mpsc::Receiver<Request>,
    queue: UnboundedSender<Message<Request>>,
}

impl<Request> Worker<Request> {
    fn run(mut self) {
        raise_priority();
        // A nice value counts only within heaptrace's own cgroup or session. This thread does little
        // work for each event, and sleeps between rounds, so it can safely go before everything.
        // SAFETY: the parameters are plain integers, and are only read.
        unsafe {
            let mut parameters: libc::sched_param = std::mem::zeroed();
            parameters.sched_priority = 1;
            libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const parameters);
        }
        while self.rings.is_some() && !self.queue.is_closed() {
            let request = self.inbox.try_recv();
            let closing =
                self.shared.closed.load(Relaxed) || matches!(request, Err(mpsc::TryRecvError::Disconnected));
            let moved = self.deliver(closing || request.is_ok());
            if closing {
                self.rings = None;
            }
            match request {
                Ok(request) => drop(self.queue.send(Message::Request(request))),
                Err(_) if closing => {}
                Err(_) => self.wait(moved),
            }
        }
        self.rings = None;
        while let Ok(request) = self.inbox.recv() {
            let _ = self.queue.send(Message::Request(request));
        }
    }

    /// Queues what the ring holds now. With `all`, waits for records that are still being written.
    fn deliver(&mut self, all: bool) -> bool {
        let Some((ring, sideband)) = &mut self.rings else { return false };
        let (now_ns, started) = (super::clock::monotonic_ns(), Instant::now());
        let (first, end) = (ring.position(), ring.end());
        loop {
            let queued = self.shared.queued.load(Relaxed);
            self.switches.no_pages().store(u64::from(queued > NO_PAGES_ABOVE), Relaxed);
            let (before, mut records) = (ring.position(), Records::default());
            if before < end && (queued < QUEUE_LIMIT || all) {
                records = Records::with_capacity(((end - before) as usize).min(BATCH_BYTES + (8 << 10)));
                ring.read(&mut records, BATCH_BYTES);
            }
            let done = ring.position() >= end;
            let notices = sideband.read();
            if records.bytes() > 0 || !notices.is_empty() {
                self.shared.queued.fetch_add(records.bytes(), Relaxed);
                let complete_until_ns = done.then_some(now_ns);
                let batch = Batch { notices, records, complete_until_ns, shared: self.shared.clone() };
                let _ = self.queue.send(Message::Batch(batch));
            }
            let stalled = ring.position() == before;
            if done || (stalled && (!all || started.elapsed() > Duration::from_secs(1))) {
                return ring.position() != first;
            }
            if stalled {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// The probes wake us only for what is urgent. Calls are fetched on a timer, in batches.
    fn wait(&self, busy: bool) {
        let timeout = Timespec { tv_sec: 0, tv_nsec: if busy { 4_000_000 } else { 20_000_000 } };
        let _ = epoll::wait(&self.wakeups, &mut [MaybeUninit::uninit(); 16], Some(&timeout));
    }
}

/// Lets the calling thread keep up with a target that fills every CPU. It is fine to be refused.
pub fn raise_priority() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15);
}
