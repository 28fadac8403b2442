//! The commands' end of a control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use heaptrace_profile::Profile;
use heaptrace_report::ReportOptions;

use super::directory::is_trusted;
use super::{Reply, Request, Summary};

const MISMATCH: &str = "the trace's daemon is another version of heaptrace; use that version's commands";

/// A daemon that runs greets at once, however long its answer takes.
const GREETING_WAIT: Duration = Duration::from_secs(5);

/// Good for one request.
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub(super) fn new(stream: UnixStream) -> Result<Self> {
        let peer = rustix::net::sockopt::socket_peercred(&stream);
        // A daemon outside our pid namespace has no pid here, which is also an error.
        let peer = peer.context("cannot tell whose control socket this is")?;
        let (uid, pid) = (peer.uid.as_raw(), peer.pid.as_raw_nonzero());
        ensure!(is_trusted(uid), "the control socket is served by user {uid}, not by root; remove it");
        // Nothing is asked before that, or a daemon that wakes later would obey a request that was given up.
        stream.set_read_timeout(Some(GREETING_WAIT))?;
        let mut stream = BufReader::new(stream);
        ensure!(
            !stream.fill_buf().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
            "the trace's daemon, pid {pid}, does not answer; if it is stopped, `kill -CONT {pid}` wakes it, \
             and `kill -KILL {pid}` ends it with its figures"
        );
        stream.get_ref().set_read_timeout(None)?;
        Ok(Self(stream))
    }

    fn exchange(&mut self, request: &Request) -> Result<Reply> {
        // A daemon that refuses us has hung up already, and its reason is still to be read.
        let _ = self.0.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes());
        let mut line = Vec::new();
        let _ = self.0.read_until(b'\n', &mut line);
        ensure!(line.ends_with(b"\n"), "the trace's daemon ended without an answer; start another with `on`");
        match serde_json::from_slice(&line).context(MISMATCH)? {
            Reply::Refused(reason) => bail!(reason),
            reply => Ok(reply),
        }
    }

    /// Returns the state that the request left. After a stop, the daemon has exited.
    pub fn ask(mut self, request: &Request) -> Result<Summary> {
        let Reply::Done(summary) = self.exchange(request)? else { bail!(MISMATCH) };
        let _ = self.0.read(&mut [0]);
        Ok(*summary)
    }

    /// The report counts as the previous dump only if `write` succeeds.
    pub fn dump(mut self, options: ReportOptions, write: impl FnOnce(&Profile) -> Result<()>) -> Result<()> {
        let Reply::Report(shown) = self.exchange(&Request::Dump(options))? else { bail!(MISMATCH) };
        write(&shown)?;
        // The daemon hangs up once it has taken note, so the next dump cannot overtake this one.
        let _ = self.0.get_mut().write_all(b"\n").and_then(|()| self.0.read(&mut [0]));
        Ok(())
    }
}
