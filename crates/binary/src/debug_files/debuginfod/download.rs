//! Brings one file from one server into the cache, within the limits.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use heaptrace_profile::units::{bytes, duration};

use super::cache::OpenCache;
use super::progress::{self, Progress};
use super::request::{self, Event};
use super::{Client, Server};
use crate::debug_files::build_id;

/// A server must send this much in each `DEBUGINFOD_TIMEOUT`, as for elfutils.
const LEAST_BYTES: u64 = 100 << 10;
const TICK: Duration = Duration::from_millis(100);

pub enum Failure {
    /// The server has no such file.
    Unknown,
    /// Why it did not give this file. It may give others.
    File(String),
    /// Why it is not worth asking again.
    Server(String),
    Cache(io::Error),
    Skipped,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::StatusCode(404) => Self::Unknown,
            ureq::Error::StatusCode(status) => Self::File(format!("it answered with HTTP status {status}")),
            // The library's words may quote the URL, with its password.
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                Self::Server("it is no http or https URL".into())
            }
            ureq::Error::Io(error) => Self::Server(error.to_string()),
            error => Self::Server(error.to_string()),
        }
    }
}

pub struct Download<'a> {
    pub client: &'a Client,
    pub server: &'a Server,
    pub id: &'a str,
    /// Of the module, for showing.
    pub name: &'a str,
}

impl Download<'_> {
    pub fn run(&self) -> Result<(), Failure> {
        self.client.settings.cache.write(|cache| self.fill(cache))?
    }

    fn fill(&self, cache: &OpenCache) -> Result<(), Failure> {
        let mut file = cache.scratch_file()?;
        let size = self.receive(&mut file)?;
        if build_id(&file).as_deref() != Some(self.id) {
            return Err(Failure::File("what it sent is not of that build, and was not used".into()));
        }
        cache.keep(self.id, file)?;
        let (name, server) = (self.name, &self.server.name);
        progress::tell(&format!("Fetched {} of debug symbols for {name} from {server}.", bytes(size)));
        Ok(())
    }

    fn receive(&self, file: &mut File) -> Result<u64, Failure> {
        let (client, settings) = (self.client, &self.client.settings);
        let url = format!("{}/buildid/{}/debuginfo", self.server.url, self.id);
        let events =
            request::start(client.agent.clone(), url).map_err(|error| Failure::File(error.to_string()))?;
        let (started, mut progress) = (Instant::now(), Progress::new());
        let (mut received, mut size) = (0, None);
        // What had come when the server last made progress, when that was, and the time that it had wasted before.
        let (mut progress_bytes, mut progress_at, mut wasted) = (0, started, self.server.wasted);
        loop {
            match events.recv_timeout(TICK) {
                Ok(Event::Started(announced)) => size = announced,
                Ok(Event::Data(chunk)) => {
                    file.write_all(&chunk)?;
                    received += chunk.len() as u64;
                }
                Ok(Event::Done) => return Ok(received),
                Ok(Event::Failed(error)) => return Err(error.into()),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Server("the request failed".into()));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if received - progress_bytes >= LEAST_BYTES {
                (progress_bytes, progress_at, wasted) = (received, Instant::now(), Duration::ZERO);
            }
            let too_slow = |limit: Option<Duration>, spent: Duration, variable: &str| match limit {
                Some(limit) if spent > limit => {
                    Err(Failure::Server(format!("it was too slow for the {} of {variable}", duration(limit))))
                }
                _ => Ok(()),
            };
            too_slow(settings.timeout, progress_at.elapsed() + wasted, "DEBUGINFOD_TIMEOUT")?;
            too_slow(settings.max_time, started.elapsed(), "DEBUGINFOD_MAXTIME")?;
            if let Some(most) = settings.max_size.filter(|most| received.max(size.unwrap_or(0)) > *most) {
                return Err(Failure::File(format!("DEBUGINFOD_MAXSIZE allows only {}", bytes(most))));
            }
            if client.is_skipped.load(Ordering::Relaxed) {
                return Err(Failure::Skipped);
            }
            progress.show(|| {
                let state = match (received, size) {
                    (_, Some(size)) => format!("{} of {}", bytes(received), bytes(size)),
                    (0, None) => format!("waiting for {}s", started.elapsed().as_secs()),
                    (_, None) => bytes(received),
                };
                format!("Fetching debug symbols for {} ({state}) from {}", self.name, self.server.name)
            });
        }
    }
}
