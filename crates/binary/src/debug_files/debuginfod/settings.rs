//! The variables that debuginfod's clients share.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::cache::Cache;

/// elfutils' default. A server may have to unpack a whole package before it answers.
const DEFAULT_TIMEOUT_SECONDS: i64 = 90;

pub struct Settings {
    pub urls: Vec<String>,
    pub cache: Cache,
    /// How long a server may take to send next to nothing.
    pub timeout: Option<Duration>,
    /// For one file, like the next.
    pub max_time: Option<Duration>,
    pub max_size: Option<u64>,
}

impl Settings {
    /// `None` if no server is named.
    pub fn from_environment() -> Result<Option<Self>> {
        let urls = urls(&env::var_os("DEBUGINFOD_URLS").unwrap_or_default().to_string_lossy());
        if urls.is_empty() {
            return Ok(None);
        }
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        // elfutils keeps to the place of its early releases, if that exists.
        let old =
            env::home_dir().map(|home| home.join(".debuginfod_client_cache")).filter(|old| old.exists());
        let cache =
            (path("DEBUGINFOD_CACHE_PATH").or(old).or(caches.map(|caches| caches.join("debuginfod_client"))))
                .context("there is no home directory for debuginfod's cache; set DEBUGINFOD_CACHE_PATH")?;
        Ok(Some(Self {
            urls,
            // The daemon leaves the working directory.
            cache: Cache(std::path::absolute(cache)?),
            timeout: limit("DEBUGINFOD_TIMEOUT", "seconds", DEFAULT_TIMEOUT_SECONDS)?.map(seconds),
            max_time: limit("DEBUGINFOD_MAXTIME", "seconds", 0)?.map(seconds),
            max_size: limit("DEBUGINFOD_MAXSIZE", "bytes", 0)?,
        }))
    }
}

/// Short enough to be added to any moment.
fn seconds(number: u64) -> Duration {
    Duration::from_secs(number.min(u32::MAX.into()))
}

/// elfutils also takes `ima:` policies in this list, and a host with no scheme.
fn urls(list: &str) -> Vec<String> {
    let mut urls = Vec::new();
    for word in list.split_whitespace().filter(|word| !word.starts_with("ima:")) {
        let scheme = if word.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}", word.trim_end_matches('/'));
        if !urls.contains(&url) {
            urls.push(url);
        }
    }
    urls
}

/// Zero or less is no limit.
fn limit(name: &str, unit: &str, default: i64) -> Result<Option<u64>> {
    let number = match env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
        "" => default,
        text => text.parse().ok().with_context(|| {
            format!("{name} is `{text}`; set it to a whole number of {unit}, or to 0 for no limit")
        })?,
    };
    Ok(u64::try_from(number).ok().filter(|number| *number > 0))
}

/// A URL for showing. Notes are saved in profiles, which get passed around.
pub fn without_password(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, place)| place))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_servers_is_read_as_elfutils_reads_it() {
        assert_eq!(
            urls(" ima:enforcing https://a.test/  b.test:8002\nhttps://a.test "),
            ["https://a.test", "http://b.test:8002"]
        );
        assert_eq!(without_password("https://me:p@ss@a.test/debug"), "https://a.test/debug");
    }
}
