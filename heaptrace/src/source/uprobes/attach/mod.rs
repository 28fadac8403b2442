//! Attaches probes, in one of two ways.
//!
//! A session link is the cheaper, and leaves nothing behind, but covers one process or all of them.
//! Events defined through tracefs work on older kernels and pass to children as they are forked. The
//! perf events that aya makes do neither: they stop firing when the main thread exits, and a `fork`
//! fails if it has to inherit one.

mod anchors;
mod session;
mod tracefs;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Result;
use heaptrace_common::probe::{Cookie, Function, Role};

use self::session::Linker;
use crate::probe::Probe;
use crate::source::bpf::features;
use crate::source::bpf::programs::Programs;
use crate::target::module::Module;
use crate::target::process;
pub use tracefs::{Tracefs, keep_apart};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Sessions,
    Tracefs,
}

impl Method {
    /// `by_thread` says that a link to a process's main thread will not do.
    pub fn choose(by_thread: bool) -> Self {
        let forced = std::env::var_os("HEAPTRACE_ATTACH").is_some_and(|method| method == "tracefs");
        if by_thread || forced || !features::has_sessions() { Self::Tracefs } else { Self::Sessions }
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
    pub fn join(&mut self, mut other: Self) {
        self.links.append(&mut other.links);
        self.events.append(&mut other.events);
    }

    /// Covers a process again after the kernel took its inherited events away.
    pub fn extend(&mut self, reach: Reach<'_>) -> Result<()> {
        self.events.iter_mut().try_for_each(|event| event.anchor(reach))
    }
}

#[derive(Clone)]
pub struct Attacher {
    way: Way,
}

#[derive(Clone)]
enum Way {
    Sessions(Arc<Linker>),
    Tracefs(Arc<Tracefs>, Arc<OwnedFd>),
}

impl Attacher {
    pub fn new(method: Method, programs: &Programs) -> Result<Self> {
        let way = match method {
            Method::Sessions => Way::Sessions(Arc::new(Linker::load(programs)?)),
            Method::Tracefs => {
                let program = programs.load_uprobe(0)?;
                Way::Tracefs(Arc::new(Tracefs::open()?), Arc::new(program))
            }
        };
        Ok(Self { way })
    }

    pub fn method(&self) -> Method {
        if matches!(self.way, Way::Tracefs(..)) { Method::Tracefs } else { Method::Sessions }
    }

    pub fn attach(&self, module: &Module, probes: &[Probe], reach: Reach<'_>) -> Result<Attachment> {
        let mut attachment = Attachment::default();
        let (tracefs, program) = match &self.way {
            Way::Tracefs(tracefs, program) => (tracefs, program),
            Way::Sessions(linker) => {
                attachment.links = linker.attach(module, probes, reach)?;
                return Ok(attachment);
            }
        };
        // Returns and exits first, so that no call is left pending.
        let on_return = |probe: &Probe| match probe.cookie {
            cookie if !cookie.has_return_probe() => None,
            cookie if cookie.is(Role::Alloc) => Some((probe.offset, cookie.with_role(Role::Return), true)),
            cookie => Some((probe.offset, cookie, true)),
        };
        let mut events: Vec<_> = probes.iter().filter_map(on_return).collect();
        events.extend(probes.iter().map(|probe| (probe.offset, probe.cookie, false)));
        events.sort_by_key(|(_, cookie, returns)| !returns && !cookie.is(Role::Exit));
        for (offset, cookie, returns) in events {
            let mut event = tracefs.define(module, offset, returns, reach)?;
            event.run(program, cookie)?;
            attachment.events.push(event);
        }
        Ok(attachment)
    }

    /// Keeps the breakpoints of a session in a process whose main thread has gone. The kernel judges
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

    /// Dropping the result clears a session's breakpoints out of children that copied them in `fork`.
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
        events.iter_mut().for_each(tracefs::Event::stop_spreading);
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
