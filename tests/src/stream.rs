//! A child's output: drained all the time, and read line by line with a deadline.

use std::io::{ErrorKind, Read};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

#[derive(Default)]
struct Received {
    bytes: Vec<u8>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    received: Mutex<Received>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Received> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The standard output or error of a [`Process`](crate::Process).
pub struct Stream {
    name: String,
    shared: Arc<Shared>,
    /// Where the next line starts.
    cursor: usize,
    pub(crate) patience: Duration,
}

impl Stream {
    pub(crate) fn drain(name: String, pipe: Option<impl Read + Send + 'static>) -> Self {
        let shared = Arc::new(Shared::default());
        let writer = Arc::clone(&shared);
        std::thread::spawn(move || {
            if let Some(mut pipe) = pipe {
                let mut buffer = vec![0; 64 << 10];
                loop {
                    match pipe.read(&mut buffer) {
                        Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                        Ok(0) | Err(_) => break,
                        Ok(length) => writer.lock().bytes.extend_from_slice(&buffer[..length]),
                    }
                    writer.changed.notify_all();
                }
            }
            writer.lock().closed = true;
            writer.changed.notify_all();
        });
        Self { name, shared, cursor: 0, patience: crate::patience() }
    }

    /// The next line, without its newline. The end of the stream is an error.
    pub fn line(&mut self) -> Result<String> {
        self.find("a line", |_| true)
    }

    /// Skips to the next line that starts with `prefix`, and returns it.
    pub fn wait_for(&mut self, prefix: &str) -> Result<String> {
        self.find(&format!("a line that starts with {prefix:?}"), |line| line.starts_with(prefix))
    }

    /// Skips to the next line that contains `text`, and returns it.
    pub fn wait_for_text(&mut self, text: &str) -> Result<String> {
        self.find(&format!("a line that contains {text:?}"), |line| line.contains(text))
    }

    /// Everything received so far, the lines already read included.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.shared.lock().bytes).into_owned()
    }

    /// The next line, or `None` at the end of the stream.
    pub fn next_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        let unread = self.cursor..;
        let received = self.wait(deadline, |received| received.bytes[unread.clone()].contains(&b'\n'))?;
        let Some(line) = received.bytes[unread].split_inclusive(|&byte| byte == b'\n').next() else {
            return Ok(None);
        };
        let length = line.len();
        let line = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line)).into_owned();
        drop(received);
        self.cursor += length;
        Ok(Some(line))
    }

    /// Waits for the end of the stream, and returns all that it carried.
    pub(crate) fn take_all(&mut self) -> Result<Vec<u8>> {
        self.cursor = 0;
        Ok(std::mem::take(&mut self.wait(Instant::now() + self.patience, |_| false)?.bytes))
    }

    fn find(&mut self, what: &str, matches: impl Fn(&str) -> bool) -> Result<String> {
        let deadline = Instant::now() + self.patience;
        while let Some(line) = self.next_line(deadline).with_context(|| format!("expected {what}"))? {
            if matches(&line) {
                return Ok(line);
            }
        }
        bail!("expected {what}, but {} ended after:\n{}", self.name, tail(&self.shared.lock().bytes))
    }

    fn wait(&self, deadline: Instant, ready: impl Fn(&Received) -> bool) -> Result<MutexGuard<'_, Received>> {
        let left = deadline.saturating_duration_since(Instant::now());
        let (received, wait) = (self.shared.changed)
            .wait_timeout_while(self.shared.lock(), left, |received| !received.closed && !ready(received))
            .unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            bail!("gave up waiting for {} after:\n{}", self.name, tail(&received.bytes));
        }
        Ok(received)
    }
}

/// As much of the end of some output as suits an error message.
pub(crate) fn tail(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(8 << 10)..]).into_owned()
}
