//! Forks a daemon that keeps nothing of its caller's, and hears how its start went.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result, anyhow};
use heaptrace_os::procfs::Proc;

use super::Directory;

pub enum Side {
    /// The daemon has started, and this is what it has to say.
    Caller(Vec<String>),
    Daemon(Starting),
}

/// The daemon's pipe to the command that waits for it.
pub struct Starting(PipeWriter);

impl Starting {
    /// Fails if the caller is gone. It reads JSON, to which a space adds nothing.
    pub fn check_caller(&self) -> Result<()> {
        Ok((&self.0).write_all(b" ")?)
    }

    /// A caller that has gone by now changes nothing: an older trace may have made way for this one.
    pub fn report(mut self, outcome: Result<Vec<String>, String>) -> Result<()> {
        let _ = self.0.write_all(&serde_json::to_vec(&outcome)?);
        Ok(())
    }
}

/// Call it before starting any thread, and with no file open but `directory`.
pub fn detach(directory: &Directory) -> Result<Side> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: there is no other thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start the daemon"),
        0 => {
            drop(reader);
            leave_caller(&[writer.as_raw_fd(), directory.handle.as_raw_fd()])?;
            Ok(Side::Daemon(Starting(writer)))
        }
        _ => {
            drop(writer);
            let mut said = Vec::new();
            reader.read_to_end(&mut said)?;
            let outcome: Result<_, String> = serde_json::from_slice(&said)
                .map_err(|_| anyhow!("the daemon died as it started; trace without `on` to see why"))?;
            outcome.map(Side::Caller).map_err(|reason| anyhow!(reason))
        }
    }
}

/// Leaves the terminal and the working directory, and closes every descriptor that is not `kept`.
fn leave_caller(kept: &[RawFd]) -> io::Result<()> {
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    let open = Proc::own().descriptors()?.into_iter().map(|fd| fd as RawFd);
    for fd in open.filter(|fd| *fd > 2 && !kept.contains(fd)) {
        // SAFETY: nothing in this program owns it: it was inherited, or was the listing's and is closed.
        unsafe { libc::close(fd) };
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}
