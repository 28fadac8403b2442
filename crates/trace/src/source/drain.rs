//! A thread that does nothing but empty a source's feed into a queue, so that a collector which
//! stops to read a library or grow a table loses nothing.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use heaptrace_os::own::scheduling::{raise_priority, use_realtime_policy};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Feed, Queue};
use crate::recording::Batch;

pub enum Message<Request> {
    Batch(Queued),
    /// Comes after every event that was sent before the request was made.
    Request(Request),
}

/// A batch that counts towards the size of the queue until it is dropped.
pub struct Queued {
    pub batch: Batch,
    shared: Arc<Shared>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.shared.queued.fetch_sub(self.batch.records.bytes(), Relaxed);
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
    pub fn start(feed: Box<dyn Feed>) -> Result<(Self, UnboundedReceiver<Message<Request>>)> {
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // By edge, because a ring counts as readable whenever it is not empty.
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in feed.wakers().into_iter().chain([wake.as_fd()]) {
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
        let worker = Worker { feed: Some(feed), wakeups, shared: shared.clone(), inbox, queue };
        std::thread::Builder::new().name("drain".into()).spawn(move || worker.run())?;
        Ok((Self { requests, shared }, messages))
    }
}

impl<Request> Drain<Request> {
    pub fn request(&self, request: Request) {
        let _ = self.requests.send(request);
        self.wake();
    }

    /// Delivers what the feed holds and gives its memory back. Requests still pass.
    pub fn close(&self) {
        self.shared.closed.store(true, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.shared.wake, &1u64.to_ne_bytes());
    }
}

struct Worker<Request> {
    feed: Option<Box<dyn Feed>>,
    shared: Arc<Shared>,
    wakeups: OwnedFd,
    inbox: mpsc::Receiver<Request>,
    queue: UnboundedSender<Message<Request>>,
}

impl<Request> Worker<Request> {
    fn run(mut self) {
        raise_priority();
        // This thread does little work for each event, and sleeps between rounds.
        use_realtime_policy();
        while let Some(mut feed) = self.feed.take().filter(|_| !self.queue.is_closed()) {
            let request = self.inbox.try_recv();
            let closing =
                self.shared.closed.load(Relaxed) || matches!(request, Err(mpsc::TryRecvError::Disconnected));
            let moved = feed.deliver(closing || request.is_ok(), &mut self);
            self.feed = (!closing).then_some(feed);
            match request {
                Ok(request) => drop(self.queue.send(Message::Request(request))),
                Err(_) if closing => {}
                Err(_) => self.wait(moved),
            }
        }
        while let Ok(request) = self.inbox.recv() {
            let _ = self.queue.send(Message::Request(request));
        }
    }

    /// The probes wake us only for what is urgent. Calls are fetched on a timer, in batches.
    fn wait(&self, busy: bool) {
        let timeout = Timespec { tv_sec: 0, tv_nsec: if busy { 4_000_000 } else { 20_000_000 } };
        let _ = epoll::wait(&self.wakeups, &mut [MaybeUninit::uninit(); 16], Some(&timeout));
    }
}

impl<Request> Queue for Worker<Request> {
    fn bytes(&self) -> usize {
        self.shared.queued.load(Relaxed)
    }

    fn push(&mut self, batch: Batch) {
        self.shared.queued.fetch_add(batch.records.bytes(), Relaxed);
        let _ = self.queue.send(Message::Batch(Queued { batch, shared: self.shared.clone() }));
    }
}
