//! Takes over the terminal, and gives it back however heaptrace ends.

use std::io::{self, IsTerminal, Stdout};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// To the alternate screen.
const ENTER: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[2J";
/// Plain colours, the main screen, and a visible cursor.
const LEAVE: &[u8] = b"\x1b[0m\x1b[?1049l\x1b[?25h";

/// Signals that end a process at once, apart from those that end a trace in good order.
const FATAL: [libc::c_int; 15] = {
    use libc::*;
    [
        SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1, SIGSEGV, SIGUSR2, SIGALRM, SIGXCPU,
        SIGXFSZ, SIGVTALRM, SIGPROF, SIGSYS,
    ]
};

static USERS_MODES: OnceLock<Termios> = OnceLock::new();
static TAKEN: AtomicBool = AtomicBool::new(false);

/// Fails unless there is a terminal to read keys from and to draw on.
pub fn check() -> Result<()> {
    let remedy =
        "use `ssh -t` if this is a remote command, or `heaptrace -p PID --interval 5s` for plain text";
    ensure!(io::stdin().is_terminal() && io::stdout().is_terminal(), "top needs a terminal; {remedy}");
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    ensure!(!is_dumb, "top needs a terminal that can move its cursor, and TERM is `dumb`; {remedy}");
    Ok(())
}

/// Never dropped, because ratatui would then panic if the terminal has hung up.
pub struct Screen(ManuallyDrop<ratatui::Terminal<CrosstermBackend<Stdout>>>);

impl Screen {
    pub fn take() -> Result<Self> {
        let mut modes = tcgetattr(stdin()).context("cannot read the terminal's modes")?;
        if USERS_MODES.set(modes.clone()).is_ok() {
            give_back_on_sudden_ends();
        }
        let screen = Self(ManuallyDrop::new(ratatui::Terminal::new(CrosstermBackend::new(io::stdout()))?));
        TAKEN.store(true, SeqCst);
        modes.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &modes).context("cannot set the terminal's modes")?;
        rustix::io::write(stdout(), ENTER)?;
        Ok(screen)
    }

    pub fn draw(&mut self, paint: impl FnOnce(&mut ratatui::Frame)) -> Result<()> {
        ensure!(TAKEN.load(SeqCst), "a thread of heaptrace has failed");
        self.0.draw(paint).map(drop).context("cannot draw on the terminal")
    }

    /// Makes the next frame start from a blank screen.
    pub fn clear(&mut self) -> Result<()> {
        let size = self.0.size()?;
        Ok(self.0.resize(size.into())?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

/// Makes only system calls, so a signal handler may call it.
fn give_back() {
    if let Some(modes) = USERS_MODES.get().filter(|_| TAKEN.swap(false, SeqCst)) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, modes);
        let _ = rustix::io::write(stdout(), LEAVE);
    }
}

fn give_back_on_sudden_ends() {
    extern "C" fn on_signal(signal: libc::c_int) {
        give_back();
        // SAFETY: `raise` may be called in a handler. The signal's default action is back by now.
        unsafe { libc::raise(signal) };
    }
    for signal in FATAL {
        // SAFETY: the structures are plain data, for which zero is valid, and the handler is signal-safe.
        unsafe {
            let (mut action, mut before): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            action.sa_sigaction = on_signal as extern "C" fn(libc::c_int) as libc::sighandler_t;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            libc::sigaction(signal, std::ptr::null(), &raw mut before);
            if before.sa_sigaction != libc::SIG_IGN {
                libc::sigaction(signal, &raw const action, std::ptr::null_mut());
            }
        }
    }
    // Before the message, which would vanish with the alternate screen.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        give_back();
        report(panic);
    }));
}

/// Keys and changes of size. The channel closes if the terminal fails.
pub fn events() -> io::Result<UnboundedReceiver<Event>> {
    let (sender, events) = unbounded_channel();
    std::thread::Builder::new().name("keys".into()).spawn(move || {
        while !sender.is_closed() {
            if event::poll(Duration::from_millis(100))? {
                let _ = sender.send(event::read()?);
            }
        }
        io::Result::Ok(())
    })?;
    Ok(events)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::os::fd::FromRawFd;
    use std::ptr::{null, null_mut};

    use super::*;

    /// Runs itself again on a terminal of its own, where the screen is never dropped.
    #[test]
    fn a_panic_on_any_thread_gives_the_terminal_back() {
        const INNER: &str = "HEAPTRACE_TEST_ON_TERMINAL";
        if std::env::var_os(INNER).is_some() {
            let mut screen = Screen::take().unwrap();
            let _ = std::thread::spawn(|| panic!("on purpose")).join();
            std::process::exit(if screen.draw(|_| ()).is_err() { 42 } else { 0 });
        }
        let (mut ours, mut theirs) = (0, 0);
        let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the pointers are valid or null, and the two descriptors are new and ours alone.
        let (mut ours, theirs) = unsafe {
            assert_eq!(libc::openpty(&raw mut ours, &raw mut theirs, null_mut(), null(), &raw const size), 0);
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let (before, copy) = (tcgetattr(&theirs).unwrap().local_modes, || theirs.try_clone().unwrap());
        let status = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_on_any_thread_gives_the_terminal_back"])
            .envs([(INNER, "1"), ("RUST_BACKTRACE", "0")])
            .stdin(copy())
            .stdout(copy())
            .stderr(copy())
            .status();
        assert_eq!(status.unwrap().code(), Some(42));
        assert_eq!(tcgetattr(&theirs).unwrap().local_modes, before);

        drop(theirs);
        let mut output = Vec::new();
        // The end of a terminal's output is an error.
        let _ = ours.read_to_end(&mut output);
        let order = [ENTER, LEAVE, b"on purpose"].map(|part| memchr::memmem::find(&output, part).unwrap());
        assert!(order.is_sorted(), "{}", output.escape_ascii());
    }
}
