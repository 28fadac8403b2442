//! Attaches probes, in one of two ways.
//!
//! A link is quicker to take out, and leaves nothing behind, but covers one process or all of them.
//! Events defined through tracefs work on older kernels and pass to children as they are forked. The
//! perf events that aya makes do neither: they stop firing when the main thread exits, and a `fork`
//! fails if it has to inherit one.

mod anchors;
mod link;
mod tracefs;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Result;
use heaptrace_common::probe::{Cookie, Function, Role};
use heaptrace_os::elf::Module;
use heaptrace_os::process;
pub use tracefs::Tracefs;

pub use self::anchors::{Anchors, FEW};
use crate::probe::Probe;
use crate::source::bpf::features;
use crate::source::bpf::programs::{Programs, UPROBE_MULTI};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Links,
    Tracefs,
}

impl Method {
    /// `by_thread` says that a link to a process's main thread will not do.
    pub fn choose(by_thread: bool) -> Self {
        let forced = std::env::var_os("HEAPTRACE_ATTACH").is_some_and(|method| method == "tracefs");
        if by_thread || forced || !features::has_links() { Self::Tracefs } else { Self::Links }
    }
}

/// Whose calls a probe fires for.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    Thread(u32),
    Processes(&'a [u32]),
    /// With the children that they fork from now on.
    Families(&'a [u32]),
    Everyone,
}

/// Probes in place. Dropping it takes them out, which takes the kernel tens of milliseconds.
#[derive(Default)]
pub struct Attachment {
    links: Vec<OwnedFd>,
    events: Vec<tracefs::Event>,
}

impl Attachment {
    /// Covers more processes, or one whose inherited events the kernel has taken away.
    pub fn extend(&mut self, reach: Reach<'_>) -> Result<()> {
        self.events.iter_mut().try_for_each(|event| event.anchor(reach))
    }

    /// See [`Probes::secure`](super::probes::Probes::secure).
    pub fn secure(&mut self, pid: u32, tids: &[u32]) -> bool {
        self.events.iter_mut().all(|event| event.secure(pid, tids).unwrap_or(false))
    }

    pub fn release(&mut self, pid: u32) {
        self.events.iter_mut().for_each(|event| event.release(pid));
    }

    /// What covers the processes so far, and the children that have inherited from them.
    pub fn take_anchors(&mut self) -> impl Iterator<Item = Anchors> {
        self.events.iter_mut().map(tracefs::Event::take_anchors)
    }
}

/// One run of the program: at an instruction, or as the function that starts there returns.
struct Trap {
    offset: u64,
    cookie: Cookie,
}

impl Trap {
    fn is_return(&self) -> bool {
        self.cookie.is(Role::Return)
    }

    /// Returns and exits come first, so that no call is left pending.
    fn all_of(probes: &[Probe]) -> Vec<Self> {
        let returning = probes.iter().filter(|probe| probe.cookie.has_return_probe());
        let mut traps: Vec<Self> = returning
            .map(|probe| Self { offset: probe.offset, cookie: probe.cookie.with_role(Role::Return) })
            .chain(probes.iter().map(|probe| Self { offset: probe.offset, cookie: probe.cookie }))
            .collect();
        traps.sort_by_key(|trap| (!trap.is_return(), !trap.cookie.is(Role::Exit)));
        traps
    }
}

#[derive(Clone)]
pub struct Attacher {
    program: Arc<OwnedFd>,
    /// `None` if it makes links.
    tracefs: Option<Arc<Tracefs>>,
}

impl Attacher {
    pub fn new(method: Method, programs: &Programs) -> Result<Self> {
        let by_links = method == Method::Links;
        let program = Arc::new(programs.load_uprobe(if by_links { UPROBE_MULTI } else { 0 })?);
        Ok(Self { program, tracefs: if by_links { None } else { Some(Arc::new(Tracefs::open()?)) } })
    }

    pub fn method(&self) -> Method {
        if self.tracefs.is_some() { Method::Tracefs } else { Method::Links }
    }

    pub fn attach(&self, module: &Module, probes: &[Probe], reach: Reach<'_>) -> Result<Attachment> {
        let (mut attachment, traps) = (Attachment::default(), Trap::all_of(probes));
        let Some(tracefs) = &self.tracefs else {
            for kind in traps.chunk_by(|one, next| one.is_return() == next.is_return()) {
                attachment.links.extend(link::link(&self.program, module, kind, reach)?);
            }
            return Ok(attachment);
        };
        for trap in traps {
            let mut event = tracefs.define(module, trap.offset, trap.is_return(), reach)?;
            event.run(&self.program, trap.cookie)?;
            attachment.events.push(event);
        }
        Ok(attachment)
    }

    /// Keeps the breakpoints of a link in a process whose main thread has gone. The kernel judges
    /// by that thread whether they are still wanted, whenever a library is mapped or anyone detaches.
    pub fn hold(&self, module: &Module, probes: &[Probe], pid: u32) -> Result<Attachment> {
        let tracefs = Arc::new(Tracefs::open()?);
        // An anchor on the dead thread fails, and the kernel judges as it undoes that, so a live one goes first.
        // A thread that called `exec` has taken over the main one's id.
        let survivor = process::threads(pid).into_iter().find(|tid| *tid != pid).unwrap_or(pid);
        let hold = |probe: &Probe| {
            let mut event = tracefs.define(module, probe.offset, false, Reach::Thread(survivor))?;
            event.anchor(Reach::Processes(&[pid])).map(|()| event)
        };
        Ok(Attachment { links: Vec::new(), events: probes.iter().map(hold).collect::<Result<_>>()? })
    }

    /// Dropping the result clears a link's breakpoints out of children that copied them in `fork`.
    pub fn sweeper(&self, module: &Module, probes: &[Probe]) -> Result<Attachment> {
        let idle = |probe: &Probe| Probe { cookie: Cookie::new(Role::Idle, Function::Free), ..probe.clone() };
        self.attach(
            module,
            &probes.iter().map(idle).collect::<Vec<_>>(),
            Reach::Processes(&[std::process::id()]),
        )
    }
}

/// Takes probes out on other threads, side by side, and waits for them when dropped.
#[derive(Default)]
pub struct Detacher(Vec<JoinHandle<()>>);

impl Detacher {
    pub fn detach(&mut self, attachments: impl IntoIterator<Item = Attachment>) {
        /// The kernel takes events out one at a time, so more threads would only wait.
        const THREADS_FOR_EVENTS: usize = 16;
        self.0.retain(|thread| !thread.is_finished());
        let mut events = Vec::new();
        for attachment in attachments {
            attachment.links.into_iter().for_each(|link| self.spawn(move || drop(link)));
            events.extend(attachment.events);
        }
        events.iter_mut().for_each(|event| drop(event.take_anchors()));
        let mut shares: [Vec<_>; THREADS_FOR_EVENTS] = Default::default();
        events
            .into_iter()
            .enumerate()
            .for_each(|(index, event)| shares[index % THREADS_FOR_EVENTS].push(event));
        shares
            .into_iter()
            .filter(|share| !share.is_empty())
            .for_each(|share| self.spawn(move || drop(share)));
    }

    /// If no thread can be made, what `job` owns is dropped here instead.
    pub fn spawn(&mut self, job: impl FnOnce() + Send + 'static) {
        self.0.extend(std::thread::Builder::new().spawn(job));
    }

    pub fn wait(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Detacher {
    fn drop(&mut self) {
        self.wait();
    }
}
