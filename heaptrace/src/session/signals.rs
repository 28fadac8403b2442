//! Takes the signals that end a trace, and passes signals on to a launched command.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use heaptrace_binary::debug_files::debuginfod;
use heaptrace_os::process::launch::Launched;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::unix::AsyncFd;

/// For this long after a trace, a signal is taken for the same wish again, not for giving up its output.
const PATIENCE: Duration = Duration::from_secs(2);

const ENDING: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];
const ONLY_PASSED_ON: [Signal; 6] =
    [Signal::QUIT, Signal::USR1, Signal::USR2, Signal::ALARM, Signal::WINCH, Signal::CHILD];

/// tokio's own handlers do not tell who sent a signal. One from the terminal has reached the command
/// already, and must not reach it twice.
pub struct Signals {
    fd: AsyncFd<OwnedFd>,
    child: Option<Launched>,
    child_status: Option<u8>,
}

impl Signals {
    /// Call it inside a runtime, and before starting any thread, which would otherwise take the signals.
    pub fn take(child: Option<Launched>) -> io::Result<Self> {
        let passed_on = if child.is_some() { &ONLY_PASSED_ON[..] } else { &[] };
        // SAFETY: the calls get valid pointers to plain structures, and the descriptor is new and ours alone.
        let fd = unsafe {
            let (mut set, mut hangup): (libc::sigset_t, libc::sigaction) = std::mem::zeroed();
            ENDING
                .iter()
                .chain(passed_on)
                .for_each(|signal| _ = libc::sigaddset(&raw mut set, signal.as_raw()));
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut hangup);
            if hangup.sa_sigaction == libc::SIG_IGN {
                // Under nohup.
                libc::sigdelset(&raw mut set, libc::SIGHUP);
            }
            // If it were ignored, the kernel would discard the command's status.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
            match libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => return Err(io::Error::last_os_error()),
                fd => AsyncFd::register(OwnedFd::from_raw_fd(fd))?,
            }
        };
        Ok(Self { fd, child, child_status: None })
    }

    /// Lets the command run, if there is one.
    pub fn release_command(&mut self) -> anyhow::Result<()> {
        self.child.as_mut().map_or(Ok(()), Launched::release)
    }

    /// Handles one signal, and says whether it asks for the end.
    async fn next(&mut self) -> io::Result<bool> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        self.fd.async_io(tokio::io::Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut info)?)).await?;
        let [number, _errno, code, ..] = bytemuck::pod_read_unaligned::<[i32; 32]>(&info);
        let signal = Signal::from_named_raw(number).unwrap_or(Signal::TERM);
        if let Some(child) = self.child.as_ref().filter(|_| self.child_status.is_none()) {
            if signal == Signal::CHILD {
                self.child_status = child.try_wait();
            } else if let Some(pid) =
                Pid::from_raw(child.pid as i32).filter(|_| !has_reached_group(signal, code))
            {
                let _ = kill_process(pid, signal);
            }
        }
        Ok(ENDING.contains(&signal))
    }

    /// Waits for a signal that ends the trace.
    pub async fn interrupted(&mut self) {
        while !self.next().await.unwrap_or(true) {}
    }

    /// Waits for the last of the output to be written. A signal gives that up, once the user has been told so.
    pub async fn unless_given_up<T>(
        &mut self,
        what: &str,
        writing: impl Future<Output = T>,
    ) -> anyhow::Result<T> {
        let give_up = async {
            self.ignore_for(PATIENCE).await;
            // stderr may be the very stream that is stuck.
            let say = |line: String| drop(tokio::task::spawn_blocking(move || crate::say(&line)));
            if debuginfod::is_busy() {
                say(format!("Press Ctrl-C to have the {what} without waiting for debug symbols."));
                self.interrupted().await;
                debuginfod::skip();
                self.ignore_for(PATIENCE).await;
            }
            say(format!("Writing the rest of the {what}; press Ctrl-C to give up."));
            self.interrupted().await;
            // A download that began later is given up first.
            if debuginfod::is_busy() {
                debuginfod::skip();
                self.interrupted().await;
            }
        };
        tokio::select! {
            biased;
            written = writing => Ok(written),
            () = give_up => anyhow::bail!("the {what} is cut short, because you gave up waiting for it"),
        }
    }

    /// Waits for a report. A signal meanwhile ends only the downloads of debug files.
    pub async fn skipping_downloads<T>(&mut self, writing: impl Future<Output = T>) -> T {
        let mut writing = std::pin::pin!(writing);
        tokio::select! {
            written = &mut writing => return written,
            () = self.interrupted() => debuginfod::skip(),
        }
        writing.await
    }

    async fn ignore_for(&mut self, time: Duration) {
        let _ = tokio::time::timeout(time, async { while self.next().await.is_ok() {} }).await;
    }

    pub fn command_is_running(&mut self) -> bool {
        self.child_status = self.child_status.or_else(|| self.child.as_ref()?.try_wait());
        self.child.is_some() && self.child_status.is_none()
    }

    /// Waits for the command to end. `None` if there is none.
    pub async fn command_status(&mut self) -> Option<u8> {
        while self.command_is_running() && self.next().await.is_ok() {}
        self.child_status
    }
}

/// A terminal signals its whole foreground group, but tells only the session's leader that it has hung up.
fn has_reached_group(signal: Signal, code: i32) -> bool {
    let leads_session = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
    code == libc::SI_KERNEL && !(signal == Signal::HUP && leads_session())
}
