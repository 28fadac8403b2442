//! Probes defined in tracefs's `uprobe_events`.
//!
//! Such a probe fires in every process that has a thread with a perf event on it, an *anchor*, and
//! runs the program once however many anchors there are (kernel/trace/trace_uprobe.c). Anchors stay
//! disabled, which makes no difference to that and spares each context switch their cost.
//!
//! Each probe is an event of its own, although an event could hold many and would be quicker to take
//! out. The kernel checks that an event is idle only when it removes its last probe
//! (`unregister_trace_uprobe`): it frees the others while in use, and crashes at their next hit. And we
//! cannot know when an event is idle, since a thread that is exiting may still hold a copy of an anchor.
//!
//! A return probe here has both an entry and a return handler, as a [session](super::link) has. So only
//! `--unsafe-probes` defines one, and only one trace of a host at a time.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::{bpf_attach_type, bpf_cmd};
use heaptrace_common::probe::Cookie;
use heaptrace_os::elf::Module;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::own::{descriptors, privilege};
use heaptrace_os::process;
use heaptrace_os::procfs::fd_path;
use heaptrace_os::ptrace::await_release;
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{Pid, test_kill_process};

use super::Reach;
use super::anchors::{Anchors, FEW, unless_gone};
use crate::source::bpf::features;
use crate::source::bpf::host::{Unavailable, pid_namespace};
use crate::source::bpf::sys::{self, PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};

const GROUP: &str = "heaptrace";

pub struct Tracefs {
    root: File,
    /// Locked by the one trace that has return probes. It was opened before any event, so that a heaptrace which is
    /// killed closes it after them.
    lock: File,
    /// The threads of crowds that have an event against [swaps](Event::spread), which once is enough for all probes.
    apart: Mutex<(HashSet<u32>, Anchors)>,
}

impl Tracefs {
    /// Uses the usual mount, or else one that is attached to no directory. It clears away the
    /// definitions of a heaptrace that was killed, which are inert.
    pub fn open() -> Result<Self> {
        let tracefs = File::open("/sys/kernel/tracing").and_then(Self::at).or_else(|_| {
            let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            Self::at(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?.into())
        });
        descriptors::check()?;
        let tracefs = tracefs.map_err(|error| {
            Unavailable(format!(
                "cannot use tracefs ({error}); {}",
                privilege::remedy(
                    "CAP_DAC_OVERRIDE and either CAP_SYS_ADMIN or a writable tracefs at /sys/kernel/tracing"
                )
            ))
        })?;
        for event in fs::read_dir(tracefs.path(&format!("events/{GROUP}"))).into_iter().flatten().flatten() {
            if let Some(name) = event.file_name().to_str().filter(|name| is_abandoned(name) == Some(true)) {
                let _ = tracefs.command(&format!("-:{GROUP}/{name}"));
            }
        }
        Ok(tracefs)
    }

    fn at(root: File) -> io::Result<Self> {
        let lock = Self::definitions(&root)?;
        Ok(Self { root, lock, apart: Mutex::default() })
    }

    fn path(&self, name: &str) -> PathBuf {
        fd_path(&self.root).join(name)
    }

    /// Opened to append, because truncating it would remove everyone's probes.
    fn definitions(root: &File) -> io::Result<File> {
        OpenOptions::new().append(true).open(fd_path(root).join("uprobe_events"))
    }

    fn command(&self, line: &str) -> io::Result<()> {
        Self::definitions(&self.root)?.write_all(format!("{line}\n").as_bytes())
    }

    /// Puts in one breakpoint.
    pub(super) fn define(
        self: &Arc<Self>,
        module: &Module,
        offset: u64,
        returns: bool,
        reach: Reach<'_>,
    ) -> Result<Event> {
        ensure!(
            !returns || self.lock.try_lock().is_ok(),
            "another trace has return probes through tracefs, and two could corrupt the kernel; \
             end that one, or leave out --unsafe-probes"
        );
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        // A name that is taken would add a second probe to that event, so the time makes it unique.
        let name =
            format!("{GROUP}/u{}_{:x}_{:x}_{serial}", std::process::id(), pid_namespace(), monotonic_ns());
        let (carrier, anchors, own_anchors, link) = Default::default();
        let mut event = Event { tracefs: self.clone(), name, id: 0, carrier, anchors, own_anchors, link };
        let mut define = || -> Result<()> {
            let (kind, file) = (if returns { 'r' } else { 'p' }, module.open_path());
            self.command(&format!("{kind}:{} {}:{offset:#x}", event.name, file.display()))?;
            event.id = fs::read_to_string(self.path(&format!("events/{}/id", event.name)))?.trim().parse()?;
            event.anchor(reach)
        };
        define().with_context(|| format!("cannot attach to {}", module.path.display()))?;
        Ok(event)
    }
}

/// Whether to try to remove an event. The kernel refuses while it is in use, so this only has to spare
/// one that another heaptrace has defined and is about to use.
fn is_abandoned(name: &str) -> Option<bool> {
    const IN_USE_WITHIN_NS: u64 = 600_000_000_000;
    let [owner, namespace, defined_ns, _] = name.strip_prefix('u')?.split('_').collect::<Vec<_>>()[..] else {
        return None;
    };
    if u32::from_str_radix(namespace, 16) == Ok(pid_namespace()) {
        return Some(test_kill_process(Pid::from_raw(owner.parse().ok()?)?) == Err(Errno::SRCH));
    }
    Some(monotonic_ns().saturating_sub(u64::from_str_radix(defined_ns, 16).ok()?) > IN_USE_WITHIN_NS)
}

pub struct Event {
    tracefs: Arc<Tracefs>,
    name: String,
    id: u64,
    /// The anchor that carries the program. It must not be inherited: from Linux 6.10 a copy takes the
    /// program along (`perf_event_alloc`), and detaches it for everyone when its task exits.
    carrier: Option<OwnedFd>,
    anchors: Anchors,
    /// By pid, those that nobody inherits.
    own_anchors: HashMap<u32, Anchors>,
    link: Option<OwnedFd>,
}

impl Event {
    pub fn anchor(&mut self, reach: Reach<'_>) -> Result<()> {
        let pids = match reach {
            Reach::Processes(pids) | Reach::Families(pids) => pids,
            Reach::Thread(tid) => return self.carry_at((tid as i32, -1)),
            Reach::Everyone => return self.carry_at((-1, 0)),
        };
        self.carry_on_no_process()?;
        // A thread that starts meanwhile inherits from its creator, or shows in the next listing.
        let mut seen = HashSet::new();
        for _ in 0..3 {
            let listed = pids.iter().flat_map(|pid| process::threads(*pid));
            let mut fresh: Vec<u32> = listed.filter(|tid| seen.insert(*tid)).collect();
            descriptors::check()?;
            if fresh.is_empty() {
                break;
            }
            // At each hit the kernel looks for a live anchor from the newest on, and old threads last longest.
            fresh.reverse();
            self.spread(&fresh, matches!(reach, Reach::Processes(_)))?;
        }
        Ok(())
    }

    /// Makes the carrier, unless there is one.
    fn carry_at(&mut self, place: (i32, i32)) -> Result<()> {
        if self.carrier.is_none() {
            let opened =
                sys::perf_event_open(PERF_TYPE_TRACEPOINT, self.id, place, |event| event.set_disabled(1));
            self.carrier = unless_gone(opened)?;
        }
        Ok(())
    }

    /// Makes the carrier on a thread of ours that then ends. It keeps the breakpoint in no process, so that leaves
    /// a target with the other anchors, long before the kernel has removed the event.
    fn carry_on_no_process(&mut self) -> Result<()> {
        if self.carrier.is_none() {
            let id = self.id;
            let open = move || {
                let opened = sys::perf_event_open(PERF_TYPE_TRACEPOINT, id, (0, -1), |event| {
                    event.set_disabled(1);
                    // With this the kernel places no breakpoint now (`trace_uprobe_filter_add`).
                    event.set_enable_on_exec(1);
                });
                (opened, rustix::thread::gettid().as_raw_pid())
            };
            let thread = std::thread::Builder::new().stack_size(128 << 10).spawn(open)?;
            let (opened, tid) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            // Until it is quite gone, the next anchor would put the breakpoint into heaptrace too.
            await_release(tid);
            self.carrier = Some(opened?);
        }
        Ok(())
    }

    /// Gives each thread an anchor that its new threads inherit, and its children unless `only_to_threads`.
    fn spread(&mut self, tids: &[u32], only_to_threads: bool) -> Result<()> {
        // The scheduler may swap the events of two related tasks, and the first to exit then takes
        // the other's anchor with it. Where no sample type forbids the swap, an event which is not
        // inherited forbids it between a task and its children.
        let (id, against_swaps) = (self.id, features::sample_type_against_swaps());
        if against_swaps.is_none() && tids.len() <= FEW {
            self.anchors.add(tids, open_uninherited)?;
        } else if against_swaps.is_none() {
            let (known, held) = &mut *self.tracefs.apart.lock().unwrap_or_else(PoisonError::into_inner);
            let fresh: Vec<u32> = tids.iter().copied().filter(|tid| known.insert(*tid)).collect();
            held.add(&fresh, open_uninherited)?;
        }
        self.anchors.add(tids, move |tid| {
            sys::perf_event_open(PERF_TYPE_TRACEPOINT, id, (tid as i32, -1), |event| {
                event.set_disabled(1);
                event.set_inherit(1);
                event.set_inherit_thread(only_to_threads.into());
                event.sample_type = against_swaps.unwrap_or(0);
            })
        })
    }

    /// Gives a few threads of a child anchors of their own, beside those that they have inherited. False if they are gone.
    pub fn secure(&mut self, pid: u32, tids: &[u32]) -> Result<bool> {
        let (id, anchors) = (self.id, self.own_anchors.entry(pid).or_default());
        anchors.add(tids, move |tid| {
            sys::perf_event_open(PERF_TYPE_TRACEPOINT, id, (tid as i32, -1), |event| event.set_disabled(1))
        })?;
        Ok(!anchors.is_empty())
    }

    pub fn release(&mut self, pid: u32) {
        self.own_anchors.remove(&pid);
    }

    /// All but the carrier. They are quick to close. The last takes the kernel about a tenth of a second,
    /// under a lock that a target would wait for if it still had anchors to pass to a new thread.
    pub fn take_anchors(&mut self) -> Anchors {
        let mut anchors = std::mem::take(&mut self.anchors);
        self.own_anchors.drain().for_each(|(_, own)| anchors.append(own));
        anchors
    }

    /// Has the probes run `program`. The link outlives the thread of the anchor that carries it.
    pub fn run(&mut self, program: &OwnedFd, cookie: Cookie) -> Result<()> {
        let Some(anchor) = &self.carrier else { return Ok(()) };
        // SAFETY: the command is given no addresses.
        let link = unsafe {
            sys::bpf_create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
                let link = &mut attributes.link_create;
                link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
                link.__bindgen_anon_2.target_fd = anchor.as_raw_fd() as u32;
                link.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
                link.__bindgen_anon_3.perf_event.bpf_cookie = cookie.0;
            })
        };
        self.link = Some(link.context("cannot attach a program to a probe")?);
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.link = None;
        drop(self.take_anchors());
        self.carrier = None;
        // A thread that is exiting can keep it busy for a moment. After that, a later trace removes it.
        let is_busy = || {
            self.tracefs
                .command(&format!("-:{}", self.name))
                .is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
        };
        (0..100)
            .take_while(|_| is_busy())
            .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(20)));
    }
}

fn open_uninherited(tid: u32) -> io::Result<OwnedFd> {
    sys::perf_event_open(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, (tid as i32, -1), |event| {
        event.set_disabled(1)
    })
}
