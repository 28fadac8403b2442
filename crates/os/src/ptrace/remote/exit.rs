//! Holds a command and each of its descendants at its exit, while its memory is still there.
//!
//! One thread traces every thread of the family. It only peeks at their stops, so a signal that one holds stays with
//! its thread if heaptrace dies. It lets go by exiting, just as it does when heaptrace is killed.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread::Scope;
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::exempt::Exemptions;
use crate::machine::Thread;
use crate::process::{Status, Waiting};
use crate::procfs::Proc;
use crate::ptrace::stop::Stopped;
use crate::ptrace::{CONTINUE, Tracee, Tracer, Trap, stopped_thread};

const OPTIONS: libc::c_int = crate::ptrace::OPTIONS
    | libc::PTRACE_O_TRACEEXIT
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE;
/// While one process is looked at, the stops of the others wait for at most this long.
const POLL: Duration = Duration::from_micros(200);
/// The other threads of a process that exits are gone by then.
const THREADS_END: Duration = Duration::from_secs(2);
/// It ends the tracer's wait, and means nothing else to heaptrace.
const WAKE: libc::c_int = libc::SIGURG;

/// A process whose last thread is held.
pub struct Exiting {
    pub pid: u32,
    /// First the one that is held, then those that the exit has ended, each as it last was.
    pub threads: Vec<Thread>,
    /// By SIGKILL.
    pub was_killed: bool,
}

/// Why each of these processes was let go before its exit.
pub type Released = BTreeMap<u32, String>;

pub struct Exits(Tracer<Released>);

impl Exits {
    /// `pid` is a child that has yet to run its command. Each call of `examine` has a thread of its own, and the process
    /// goes on when it returns.
    pub fn watch(pid: u32, examine: impl Fn(Exiting) + Send + Sync + 'static) -> Result<Self> {
        let trace = move |cancelled: &AtomicBool| {
            allow_waking();
            let mut tree = ProcessTree { command: pid, ..ProcessTree::default() };
            std::thread::scope(|scope| tree.serve(scope, cancelled, &examine));
            tree.released
        };
        let tracer = Tracer::start("exit watch", Tracee(pid), OPTIONS, trace);
        tracer.map(Self).context("ptrace cannot hold it at its exit")
    }

    /// Waits for the examinations that are under way, and lets go of whatever still runs.
    pub fn finish(self) -> Released {
        // A signal that comes just before the wait does not end it.
        while !self.0.is_finished() {
            self.0.wake(WAKE);
            std::thread::sleep(POLL);
        }
        self.0.finish()
    }
}

fn allow_waking() {
    extern "C" fn wake(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and the calls get valid pointers to plain structures.
    unsafe {
        let (mut action, mut set): (libc::sigaction, libc::sigset_t) = mem::zeroed();
        action.sa_sigaction = wake as *const () as _;
        libc::sigaction(WAKE, &raw const action, std::ptr::null_mut());
        libc::sigaddset(&raw mut set, WAKE);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
    }
}

enum Change {
    Stopped { signal: i32, event: i32 },
    Died,
}

/// Of one of this thread's tracees, or of any.
fn wait(tracee: Option<Tracee>, flags: libc::c_int) -> io::Result<Option<(Tracee, Change)>> {
    let (kind, id) = tracee.map_or((libc::P_ALL, 0), |tracee| (libc::P_PID, tracee.0));
    // SAFETY: `info` is plain data that the call fills in, and after it these fields are the valid ones.
    let (tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        if libc::waitid(kind, id, &raw mut info, flags | libc::__WALL | libc::__WNOTHREAD) != 0 {
            return Err(io::Error::last_os_error());
        }
        (info.si_pid(), info.si_code, info.si_status())
    };
    let change = match code {
        libc::CLD_TRAPPED | libc::CLD_STOPPED => {
            Change::Stopped { signal: status & 0xff, event: status >> 8 }
        }
        _ => Change::Died,
    };
    Ok((tid != 0).then_some((Tracee(tid as u32), change)))
}

/// Only for a stop that holds no signal.
fn collect_stop(tracee: Tracee) {
    let _ = wait(Some(tracee), libc::WSTOPPED | libc::WNOHANG);
}

#[derive(Default)]
struct ProcessTree {
    command: u32,
    /// By pid, the threads that have been ended while another was still there.
    ended: HashMap<u32, Vec<Thread>>,
    /// By pid, the process whose other threads are still to end, and since when.
    held: HashMap<u32, (Exiting, Instant)>,
    exemptions: Exemptions,
    released: Released,
}

/// A request fails only for a thread that was killed, whose next stop or death is then reported.
impl ProcessTree {
    /// Returns when nobody is left, or once `cancelled`.
    fn serve<'a>(
        &mut self,
        scope: &'a Scope<'a, '_>,
        cancelled: &AtomicBool,
        examine: &'a (impl Fn(Exiting) + Sync),
    ) {
        let (done, examined) = mpsc::channel::<Tracee>();
        let mut under_way = 0;
        while !cancelled.load(Relaxed) {
            let patience = if under_way > 0 || !self.held.is_empty() { libc::WNOHANG } else { 0 };
            let change = match wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT | patience) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(_) => return,
                Ok(change) => change,
            };
            if let Ok(tracee) = examined.recv_timeout(if change.is_none() { POLL } else { Duration::ZERO }) {
                under_way -= 1;
                tracee.detach();
            }
            change.into_iter().for_each(|(tracee, change)| self.take(tracee, change));
            for exiting in self.left_alone() {
                let done = ReleaseGuard(Tracee(exiting.threads[0].tid), done.clone());
                under_way += 1;
                let _ =
                    std::thread::Builder::new().name("leak check".into()).spawn_scoped(scope, move || {
                        let _done = done;
                        examine(exiting);
                    });
            }
        }
    }

    fn take(&mut self, tracee: Tracee, change: Change) {
        match change {
            // Its status is for the thread that launched it, which is about to collect that.
            Change::Died if tracee.0 == self.command => std::thread::sleep(POLL),
            Change::Died => {
                self.ended.remove(&tracee.0);
                // Its parent hears of it only after this.
                let _ = wait(Some(tracee), libc::WEXITED | libc::WNOHANG);
            }
            Change::Stopped { event: libc::PTRACE_EVENT_EXIT, .. } => self.exiting(tracee),
            Change::Stopped { event: libc::PTRACE_EVENT_EXEC, .. } => self.executed(tracee),
            Change::Stopped { signal, event } => resume(tracee, signal, event),
        }
    }

    fn executed(&mut self, tracee: Tracee) {
        // A thread that has taken its main thread's id takes no request until this stop is collected.
        collect_stop(tracee);
        self.ended.remove(&tracee.0);
        match self.exemptions.release(tracee) {
            Some(released) => self.released.extend(released),
            None => resume(tracee, libc::SIGTRAP, libc::PTRACE_EVENT_EXEC),
        }
    }

    /// Holds the thread that ends its process, or else the last. One that an `exec` has ended must not be held, as
    /// that waits for it.
    fn exiting(&mut self, tracee: Tracee) {
        let tid = tracee.0;
        let Some(Status { pid, .. }) = Status::of(tid, tid) else { return tracee.detach() };
        let call = Waiting::of(pid, tid).and_then(|it| it.call).map(|(number, _)| number);
        let signal = tracee.exit_status().unwrap_or(0) & 0x7f;
        let ends_process = call == Some(libc::SYS_exit_group) || signal != 0;
        if !self.held.contains_key(&pid) && (ends_process || is_last(pid, tid)) {
            let (threads, was_killed) = (vec![stopped_thread(tracee)], signal == libc::SIGKILL as usize);
            self.held.insert(pid, (Exiting { pid, threads, was_killed }, Instant::now()));
            // Or it would hide the stops of the others.
            return collect_stop(tracee);
        }
        // What a thread had when it ended itself is of no more use to the process.
        if call != Some(libc::SYS_exit) {
            self.ended.entry(pid).or_default().push(stopped_thread(tracee));
        }
        tracee.detach();
    }

    /// The held processes whose other threads are gone. One that has waited too long for that is let go.
    fn left_alone(&mut self) -> Vec<Exiting> {
        let mut ready = Vec::new();
        for (pid, (mut exiting, since)) in mem::take(&mut self.held) {
            let tid = exiting.threads[0].tid;
            if is_last(pid, tid) {
                exiting.threads.extend(self.ended.remove(&pid).unwrap_or_default());
                ready.push(exiting);
            } else if since.elapsed() > THREADS_END {
                Tracee(tid).detach();
            } else {
                self.held.insert(pid, (exiting, since));
            }
        }
        ready
    }
}

/// Every other thread has died, or has been let go at its exit.
fn is_last(pid: u32, tid: u32) -> bool {
    let is_to_come = |other| other != tid && Status::of(pid, other).is_some_and(|it| it.tracer != 0);
    Proc::of(pid).threads().is_ok_and(|tids| !tids.into_iter().any(is_to_come))
}

/// Goes on as an untraced thread would.
fn resume(tracee: Tracee, signal: i32, event: i32) {
    // One that was killed since the peek may be at its exit by now, where it must not be missed.
    if tracee.signal_of(libc::PTRACE_EVENT_EXIT) == Some(libc::SIGTRAP) {
        return;
    }
    let _ = match event {
        0 => {
            Stopped::go_on_if_ignored(tracee);
            tracee.resume(CONTINUE, Trap::Signal(signal))
        }
        // Job control has stopped it. With SIGTRAP it is new, or has been continued.
        libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => tracee.request(libc::PTRACE_LISTEN as _, 0),
        _ => tracee.request(CONTINUE, 0),
    };
}

/// Has a held thread released, even if its examination fails or never starts.
struct ReleaseGuard(Tracee, mpsc::Sender<Tracee>);

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        let _ = self.1.send(self.0);
    }
}
