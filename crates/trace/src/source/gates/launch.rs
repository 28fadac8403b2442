//! Patches a command before its first allocation.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use heaptrace_os::ptrace::Tracer;
use heaptrace_os::ptrace::remote::Startup;
use heaptrace_profile::Note;

use super::lock;
use super::patcher::Patcher;
use super::plans::Code;

/// How long a wrapper such as `env` is given to run the next program.
const WRAPPER_TIME: Duration = Duration::from_secs(1);

pub type Launch = Tracer<Vec<Note>>;

/// The command is expected to run so many `programs`, one after the other. It is traced for so long.
pub fn start(pid: u32, code: Code, programs: usize, patcher: Arc<Mutex<Patcher>>) -> Result<Launch> {
    let patch = move |startup: Startup| {
        let mut caveats = Vec::new();
        for time in std::iter::once(Duration::MAX).chain((1..programs).map(|_| WRAPPER_TIME)) {
            let Some(mut halted) = startup.wait(time)? else { break };
            let outcome = lock(&patcher).patch(pid, &code, Some(&mut halted))?;
            caveats.extend(outcome.caveats);
            drop(halted);
            if let Some(sign) = outcome.awaited {
                let Some(mut halted) = startup.wait_for_word(sign)? else { break };
                caveats.extend(lock(&patcher).patch(pid, &code, Some(&mut halted))?.caveats);
            }
        }
        anyhow::Ok(caveats)
    };
    Startup::trace(pid, move |startup| {
        patch(startup).unwrap_or_else(|error| vec![Note::NotPatched { pid, error: format!("{error:#}") }])
    })
}
