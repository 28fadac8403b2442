//! The commands' end of a control socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use heaptrace_profile::Profile;
use heaptrace_report::ReportOptions;

use super::directory::is_trusted;
use super::{GREETING, Reply, Request, Summary};

/// A daemon that runs greets at once, however long its answer takes.
const GREETING_WAIT: Duration = Duration::from_secs(5);

/// Good for one request.
pub struct Connection {
    stream: BufReader<UnixStream>,
    daemon_pid: i32,
}

impl Connection {
    pub(super) fn new(stream: UnixStream) -> Result<Self> {
        let peer = rustix::net::sockopt::socket_peercred(&stream);
        // A daemon outside our pid namespace has no pid here, which is also an error.
        let peer = peer.context("cannot tell whose control socket this is")?;
        let (uid, pid) = (peer.uid.as_raw(), peer.pid.as_raw_pid());
        ensure!(is_trusted(uid), "the control socket is served by user {uid}, not by root; remove it");
        // Nothing is asked before that, or a daemon that wakes later would obey a request that was given up.
        stream.set_read_timeout(Some(GREETING_WAIT))?;
        let mut connection = Self { stream: BufReader::new(stream), daemon_pid: pid };
        let greeting = connection.stream.fill_buf();
        ensure!(
            !greeting.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
            "the trace's daemon, pid {pid}, does not answer; if it is stopped, `kill -CONT {pid}` wakes it, \
             and `kill -KILL {pid}` ends it with its figures"
        );
        match greeting.unwrap_or_default() {
            // It has just ended, and the exchange will say so.
            [] => {}
            greeting if greeting.starts_with(GREETING) => connection.stream.consume(GREETING.len()),
            _ => bail!(connection.mismatch()),
        }
        connection.stream.get_ref().set_read_timeout(None)?;
        Ok(connection)
    }

    fn mismatch(&self) -> String {
        let pid = self.daemon_pid;
        format!(
            "the trace's daemon, pid {pid}, is another version of heaptrace; to keep its figures, run `dump` with its \
             own program, /proc/{pid}/exe; then `kill {pid}` ends it, and `on` starts a new one"
        )
    }

    fn exchange(&mut self, request: &Request) -> Result<Reply> {
        // A daemon that refuses us has hung up already, and its reason is still to be read.
        let _ = self.stream.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes());
        let mut line = Vec::new();
        let _ = self.stream.read_until(b'\n', &mut line);
        ensure!(line.ends_with(b"\n"), "the trace's daemon ended without an answer; start another with `on`");
        match serde_json::from_slice(&line).with_context(|| self.mismatch())? {
            Reply::Refused(reason) => bail!(reason),
            reply => Ok(reply),
        }
    }

    /// Returns the state that the request left. After a stop, the daemon has exited.
    pub fn ask(mut self, request: &Request) -> Result<Summary> {
        let Reply::Done(summary) = self.exchange(request)? else { bail!(self.mismatch()) };
        let _ = self.stream.read(&mut [0]);
        Ok(*summary)
    }

    /// The report counts as the previous dump only if `write` succeeds.
    pub fn dump(mut self, options: ReportOptions, write: impl FnOnce(&Profile) -> Result<()>) -> Result<()> {
        let Reply::Report(shown) = self.exchange(&Request::Dump(options))? else { bail!(self.mismatch()) };
        write(&shown)?;
        // The daemon hangs up once it has taken note, so the next dump cannot overtake this one.
        let _ = self.stream.get_mut().write_all(b"\n").and_then(|()| self.stream.read(&mut [0]));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_of_another_version_is_asked_nothing_and_the_remedy_is_named() {
        for greeting in [" ", "0.0.0\n"] {
            let (ours, mut daemon) = UnixStream::pair().unwrap();
            daemon.write_all(greeting.as_bytes()).unwrap();
            let error = Connection::new(ours).err().unwrap().to_string();
            let remedy = format!("`kill {}`", std::process::id());
            assert!(error.contains("another version") && error.contains(&remedy), "{error}");
            assert_eq!(daemon.read(&mut [0]).unwrap(), 0);
        }
    }
}
