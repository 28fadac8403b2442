//! Patches a command before its first allocation.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use heaptrace_os::remote::Startup;
use heaptrace_profile::caveat::Caveat;

use super::lock;
use super::patcher::Patcher;
use super::plans::Code;

/// How long a wrapper such as `env` is given to run the next program.
const WRAPPER_TIME: Duration = Duration::from_secs(1);

/// The thread that is the command's tracer for so long.
pub struct Launch {
    thread: JoinHandle<Vec<Caveat>>,
    given_up: Arc<AtomicBool>,
}

impl Launch {
    /// The command is expected to run so many `programs`, one after the other.
    pub fn start(pid: u32, code: Code, programs: usize, patcher: Arc<Mutex<Patcher>>) -> Result<Self> {
        let (given_up, (report, seized)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let is_given_up = given_up.clone();
        let patch = move |startup: Startup| {
            let mut caveats = Vec::new();
            for time in std::iter::once(Duration::MAX).chain((1..programs).map(|_| WRAPPER_TIME)) {
                let Some(mut halted) = startup.wait(&is_given_up, time)? else { break };
                let outcome = lock(&patcher).patch(pid, &code, Some(&mut halted))?;
                caveats.extend(outcome.caveats);
                drop(halted);
                if let Some(sign) = outcome.awaited {
                    let Some(mut halted) = startup.wait_for_word(&is_given_up, sign)? else { break };
                    caveats.extend(lock(&patcher).patch(pid, &code, Some(&mut halted))?.caveats);
                }
            }
            anyhow::Ok(caveats)
        };
        let thread =
            std::thread::Builder::new().name("launch".into()).spawn(move || match Startup::seize(pid) {
                Ok(startup) => {
                    let _ = report.send(Ok(()));
                    patch(startup)
                        .unwrap_or_else(|error| vec![Caveat::NotPatched { pid, error: format!("{error:#}") }])
                }
                Err(error) => report.send(Err(error)).map(|()| Vec::new()).unwrap_or_default(),
            })?;
        seized.recv()?.map(|()| Self { thread, given_up })
    }

    pub fn is_over(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn end(self) -> Vec<Caveat> {
        self.given_up.store(true, Relaxed);
        self.thread.join().unwrap_or_default()
    }
}
