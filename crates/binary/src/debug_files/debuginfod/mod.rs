//! Fetches debug files from the servers in `DEBUGINFOD_URLS`.
//!
//! A process has one client, so that what it learns of a slow server holds for every file and every report.

mod cache;
mod download;
mod progress;
mod request;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use heaptrace_profile::Note;
use heaptrace_profile::units::duration;

use self::download::{Download, Failure};
pub use self::progress::Quiet;
use self::settings::Settings;

static CLIENT: OnceLock<Client> = OnceLock::new();

struct Client {
    settings: Settings,
    agent: ureq::Agent,
    /// Held during a download.
    history: Mutex<History>,
    is_busy: AtomicBool,
    is_skipped: AtomicBool,
}

#[derive(Default)]
struct History {
    servers: Vec<Server>,
    /// Build ids.
    asked: HashSet<String>,
    /// The user has been told that misses are remembered.
    has_told_of_miss: bool,
    /// Why no server is asked any more.
    ended: Option<Note>,
}

#[derive(Default)]
struct Server {
    url: String,
    /// For showing.
    name: String,
    /// The time of the requests that gave no file. It counts against the timeout of the next.
    wasted: Duration,
    /// Why it is not asked any more.
    failure: Option<String>,
    /// The modules whose files it failed to give, by the reason.
    errors: BTreeMap<String, BTreeSet<PathBuf>>,
}

/// Reads the environment. Until then, and if that names no server, neither servers nor the cache are used.
pub fn set_up() -> Result<()> {
    let Some(settings) = Settings::from_environment()? else { return Ok(()) };
    let server = |url: &String| Server {
        url: url.clone(),
        name: settings::without_password(url),
        ..Server::default()
    };
    let history = History { servers: settings.urls.iter().map(server).collect(), ..History::default() };
    CLIENT.get_or_init(|| Client {
        agent: request::agent(settings.timeout),
        history: Mutex::new(history),
        is_busy: AtomicBool::new(false),
        is_skipped: AtomicBool::new(false),
        settings,
    });
    Ok(())
}

pub fn is_set_up() -> bool {
    CLIENT.get().is_some()
}

/// A download is under way, and [`skip`] would end it.
pub fn is_busy() -> bool {
    let is_busy = |client: &Client| {
        client.is_busy.load(Ordering::Relaxed) && !client.is_skipped.load(Ordering::Relaxed)
    };
    CLIENT.get().is_some_and(is_busy)
}

/// Ends this download and all later ones.
pub fn skip() {
    if let Some(client) = CLIENT.get() {
        client.is_skipped.store(true, Ordering::Relaxed);
    }
}

/// What has gone wrong so far. It waits for a download that is under way.
pub fn caveats() -> Vec<Note> {
    let Some(history) = CLIENT.get().map(Client::history) else { return Vec::new() };
    let mut caveats = Vec::new();
    for server in &history.servers {
        caveats.extend(server.errors.iter().map(|(reason, files)| Note::NotFetched {
            server: server.name.clone(),
            files: files.clone(),
            reason: reason.clone(),
        }));
        let failed = |error| Note::ServerFailed { server: server.name.clone(), error };
        caveats.extend(server.failure.clone().map(failed));
    }
    caveats.extend(history.ended.clone());
    caveats
}

/// Where the cache would have the file of this build. It never waits.
pub(super) fn cached(id: &str) -> Option<PathBuf> {
    Some(CLIENT.get()?.settings.cache.path_of(id))
}

/// Asks the servers in order, unless they were asked for this build before. Gives the place in the cache.
pub(super) fn fetch(id: &str, module: &Path) -> Option<PathBuf> {
    let client = CLIENT.get()?;
    let mut history = client.history();
    if history.ended.is_some() || !history.asked.insert(id.into()) {
        return None;
    }
    client.is_busy.store(true, Ordering::Relaxed);
    let is_fetched = history.ask_servers(client, id, module);
    client.is_busy.store(false, Ordering::Relaxed);
    is_fetched.then(|| client.settings.cache.path_of(id))
}

impl Client {
    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl History {
    fn ask_servers(&mut self, client: &Client, id: &str, module: &Path) -> bool {
        let name = &module.file_name().unwrap_or_default().to_string_lossy();
        let cache = &client.settings.cache;
        if let Some(age) = cache.recent_miss(id) {
            if !std::mem::replace(&mut self.has_told_of_miss, true) {
                progress::tell(&format!(
                    "No server had debug symbols for {name} {} ago. To ask again now, delete the empty files in {}.",
                    duration(age),
                    cache.0.display()
                ));
            }
            return false;
        }
        let mut unknown_to = 0;
        for server in self.servers.iter_mut().filter(|server| server.failure.is_none()) {
            let started = Instant::now();
            let Err(failure) = (Download { client, server, id, name }).run() else { return true };
            server.wasted += started.elapsed();
            match failure {
                Failure::Unknown => unknown_to += 1,
                Failure::File(reason) => _ = server.errors.entry(reason).or_default().insert(module.into()),
                Failure::Server(error) => server.failure = Some(error),
                Failure::Cache(error) => {
                    let (cache, error) = (cache.0.clone(), error.to_string());
                    self.ended = Some(Note::CacheUnwritable { cache, error });
                }
                Failure::Skipped => self.ended = Some(Note::FetchingSkipped),
            }
            if self.ended.is_some() {
                break;
            }
        }
        // A server that failed may yet have the file. Without the mark, the next run only asks again.
        if unknown_to == self.servers.len() {
            let _ = cache.write(|cache| cache.mark_miss(id));
        }
        false
    }
}
