//! Shows on stderr how far a long run has come.

use std::io::{IsTerminal, Write};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use heaptrace_heap::Progress;

/// Runs `work`. A terminal gets one line that is rewritten; a log gets a line every few seconds.
/// A run that is over quickly shows nothing.
pub fn showing<T>(work: impl FnOnce(&Progress) -> T) -> T {
    let progress = &Progress::default();
    let terminal = std::io::stderr().is_terminal();
    let pause = Duration::from_millis(if terminal { 300 } else { 2000 });
    let write = |text: &str| _ = std::io::stderr().write_all(text.as_bytes());
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        // Without a thread to spare, the work is still worth doing.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            let mut shown = String::new();
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let line = progress.line();
                if line != shown {
                    write(&if terminal { format!("\r\x1b[K{line}") } else { format!("Still {line}\n") });
                    shown = line;
                }
            }
            if terminal && !shown.is_empty() {
                write("\r\x1b[K");
            }
        });
        let _running = running;
        work(progress)
    })
}
