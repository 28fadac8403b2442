//! Shows on stderr how far a download has come.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use heaptrace_os::own::say;
use heaptrace_profile::text::printable;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Downloads show nothing for as long as it lives.
pub struct Quiet(());

impl Quiet {
    pub fn begin() -> Self {
        IS_QUIET.store(true, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        IS_QUIET.store(false, Ordering::Relaxed);
    }
}

pub fn tell(line: &str) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        say(line);
    }
}

/// A terminal gets one line that is rewritten, and erased at the end; a log gets a line every few seconds.
pub struct Progress {
    rewrites: bool,
    is_drawn: bool,
    shown_at: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let rewrites = stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self { rewrites, is_drawn: false, shown_at: Instant::now() }
    }

    pub fn show(&mut self, line: impl FnOnce() -> String) {
        let pause = Duration::from_millis(if self.rewrites { 200 } else { 2000 });
        if self.shown_at.elapsed() < pause || IS_QUIET.load(Ordering::Relaxed) {
            return;
        }
        self.shown_at = Instant::now();
        if self.rewrites {
            // Without wrapping, or a long line could not be rewritten.
            let _ = write!(stderr(), "\r\x1b[K\x1b[?7l{}\x1b[?7h", printable(&line()));
            self.is_drawn = true;
        } else {
            say(&line());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_drawn && !IS_QUIET.load(Ordering::Relaxed) {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
