//! Attaches probes, in one of two ways.
//!
//! A session link is the cheaper, and leaves nothing behind, but covers one process or all of them.
//! Events defined through tracefs work on older kernels and pass to children as they are forked. The
//! perf events that aya makes do neither: they stop firing when the main thread exits, and a `fork`
//! fails if it has to inherit one.

mod session;
mod tracefs;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Result;
use heaptrace_common::probe::{Cookie, Function, Role};

use super::Probe;
use super::host::Kernel;
use crate::target::module::Module;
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
        if by_thread || forced || !Kernel::running().has_sessions() { Self::Tracefs } else { Self::Sessions }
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
    /// Covers a process again after the kernel took its inherited events away.
    pub fn extend(&mut self, reach: Reach<'_>) -> Result<()> {
        self.events.iter_mut().try_for_each(|event| event.anchor(reach))
    }
}

#[derive(Clone)]
pub struct Attacher {
    program: Arc<OwnedFd>,
    /// `None` where sessions are used.
    tracefs: Option<Arc<Tracefs>>,
}

impl Attacher {
    pub fn new(method: Method, program: OwnedFd) -> Result<Self> {
        let tracefs = if method == Method::Tracefs { Some(Arc::new(Tracefs::open()?)) } else { None };
        Ok(Self { program: Arc::new(program), tracefs })
    }

    pub fn method(&self) -> Method {
        if self.tracefs.is_some() { Method::Tracefs } else { Method::Sessions }
    }

    pub fn attach(&self, module: &Module, probes: &[Probe], reach: Reach<'_>) -> Result<Attachment> {
        let mut attachment = Attachment::default();
        let Some(tracefs) = &self.tracefs else {
            attachment.links = session::attach(&self.program, module, probes, reach)?;
            return Ok(attachment);
        };
        // Returns first, so that no call is left pending. An event has one cookie for all its probes.
        let returning = probes.iter().filter(|p| p.cookie.is(Role::Alloc) || p.cookie.has(Cookie::RETURNS));
        let is_idle = probes.iter().all(|probe| probe.cookie.is(Role::Idle));
        let on_return = Cookie::new(if is_idle { Role::Idle } else { Role::Return }, Function::Malloc);
        let mut events = vec![(on_return, returning.map(|p| p.offset).collect())];
        let mut sorted: Vec<&Probe> = probes.iter().collect();
        sorted.sort_by_key(|probe| (!probe.cookie.is(Role::Exit), probe.cookie));
        for alike in sorted.chunk_by(|a, b| a.cookie == b.cookie) {
            events.push((alike[0].cookie, alike.iter().map(|probe| probe.offset).collect::<Vec<_>>()));
        }
        for (cookie, offsets) in events.into_iter().filter(|(_, offsets)| !offsets.is_empty()) {
            let mut event = tracefs.define(module, &offsets, cookie == on_return, reach)?;
            event.run(&self.program, cookie)?;
            attachment.events.push(event);
        }
        Ok(attachment)
    }

    /// Keeps the breakpoints of a session in a process whose main thread has gone. The kernel judges
    /// by that thread whether they are still wanted, whenever a library is mapped or anyone detaches.
    pub fn hold(&self, module: &Module, probes: &[Probe], pid: u32) -> Result<Attachment> {
        let offsets: Vec<u64> = probes.iter().map(|probe| probe.offset).collect();
        let event = Arc::new(Tracefs::open()?).define(module, &offsets, false, Reach::Processes(&[pid]))?;
        Ok(Attachment { links: Vec::new(), events: vec![event] })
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
    pub fn detach(&mut self, attachment: Attachment) {
        self.0.retain(|thread| !thread.is_finished());
        attachment.links.into_iter().for_each(|link| self.spawn(move || drop(link)));
        attachment.events.into_iter().rev().for_each(|event| self.spawn(move || drop(event)));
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
