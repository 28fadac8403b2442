//! Scripts that a bundler or a compiler has written: finds their source maps, and names their frames by those.

use std::fs::File;
use std::hash::BuildHasher;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use foldhash::HashMap;
use heaptrace_os::files::{ReadAt, root};
use heaptrace_os::own::available::room;
use heaptrace_profile::Note;
use percent_encoding::percent_decode_str;

use super::source_map::{Place, SourceMap};

/// For all the maps of one process, with their scripts.
const MOST_BYTES: usize = 256 << 20;
const MOST_CAVEATS: usize = 5;

/// A script with its map.
pub struct Generated {
    pub map: SourceMap,
    text: Vec<u16>,
}

impl Generated {
    /// What the source calls the function that starts at `start`. The map has a name only where it is written, which is just
    /// before that, as in `function f(`, `f = async (` and `f = class { constructor(`.
    pub fn function_name(
        &self,
        own: &str,
        start: Place,
        character_at: impl Fn(Place) -> Option<u32>,
    ) -> Option<&str> {
        const MOST_WORDS: usize = 8;
        let own: Vec<u16> = own.rsplit(['.', ' ']).next()?.encode_utf16().collect();
        let continues_word = |unit: &u16| {
            u8::try_from(*unit).ok().is_none_or(|it| it.is_ascii_alphanumeric() || b"_$".contains(&it))
        };
        let is_own = |place| {
            let rest =
                character_at(place).and_then(|at| self.text.get(at as usize..)?.strip_prefix(&own[..]));
            place != start && rest.is_some_and(|rest| !rest.first().is_some_and(continues_word))
        };
        self.map.names_before(start).take(MOST_WORDS).find(|(place, _)| is_own(*place))?.1
    }
}

/// Those of one process.
#[derive(Default)]
pub struct GeneratedScripts {
    /// The process's root directory. No file is read but through it.
    root: Option<File>,
    /// By a hash of a script's name and text, which stay the same when the collector moves it.
    by_contents: HashMap<u64, Option<Arc<Generated>>>,
    bytes: usize,
    failures: usize,
    pub caveats: Vec<Note>,
}

impl GeneratedScripts {
    pub fn new(root: Option<File>) -> Self {
        Self { root, ..Self::default() }
    }

    /// `None` if the script names no map, or one that cannot be used.
    pub fn find(&mut self, name: &str, text: Vec<u16>) -> Option<Arc<Generated>> {
        const ENTRY_BYTES: usize = 32;
        let url = map_url(&text)?;
        let key = self.by_contents.hasher().hash_one((name, &text));
        if let Some(known) = self.by_contents.get(&key) {
            return known.clone();
        }
        let found = match self.load(name, &url, &text) {
            Ok(map) => {
                self.bytes += map.bytes() + 2 * text.len();
                Some(Arc::new(Generated { map, text }))
            }
            // Many packages name maps that they do not ship.
            Err(_) if name.contains("/node_modules/") => None,
            Err(error) => {
                self.failures += 1;
                self.caveats.push(match self.failures {
                    ..=MOST_CAVEATS => {
                        Note::SourceMapUnusable { script: name.into(), error: error.to_string() }
                    }
                    _ => Note::MoreNamesInDoubt,
                });
                None
            }
        };
        if self.bytes < MOST_BYTES {
            self.bytes += ENTRY_BYTES;
            self.by_contents.insert(key, found.clone());
        }
        found
    }

    fn load(&self, name: &str, url: &str, text: &[u16]) -> Result<SourceMap> {
        let most_bytes = MOST_BYTES.saturating_sub(self.bytes + 2 * text.len());
        let most_bytes = (most_bytes as u64).min(room() / 8) as usize;
        let script = if name.starts_with("file://") { resolve(Path::new("/"), name) } else { name.into() };
        let (json, path) = match url.strip_prefix("data:") {
            Some(data) => (inline(data).context("its URL is damaged")?, script),
            None => {
                ensure!(!url.contains("://") || url.starts_with("file://"), "it is on a server");
                let path = resolve(&script, url.split(['?', '#']).next().unwrap_or(url));
                let json = self.read(&path, most_bytes)?;
                // A later build's map would give wrong lines.
                let stored = self.read(&script, most_bytes)?;
                let is_mark = |unit: &u16| *unit == 0xfeff;
                let stored = String::from_utf8_lossy(&stored);
                let is_same =
                    stored.encode_utf16().skip_while(is_mark).eq(text.iter().copied().skip_while(is_mark));
                ensure!(is_same, "the script has changed since it was loaded");
                (json, path)
            }
        };
        ensure!(json.len() <= most_bytes, "it is too large");
        SourceMap::parse(&json, &|source| resolve(&path, source).to_string_lossy().into(), most_bytes)
    }

    fn read(&self, path: &Path, most_bytes: usize) -> Result<Vec<u8>> {
        let located = self.root.as_ref().and_then(|top| root::locate(Some(top), path));
        let file = located.as_ref().and_then(root::open_regular);
        let file = file.with_context(|| format!("{} cannot be opened", path.display()))?;
        let length = file.metadata()?.len();
        ensure!(length <= most_bytes as u64, "{} is too large", path.display());
        Ok(file.bytes_at(0, length as usize)?)
    }
}

/// From the comments at the end of a script.
fn map_url(text: &[u16]) -> Option<String> {
    let lines = text.rsplit(|unit| *unit == u16::from(b'\n'));
    let lines = lines.filter(|line| line.iter().any(|unit| *unit > u16::from(b' ')));
    let mut comments =
        lines.take_while(|line| line.starts_with(&[b'/'.into(); 2])).map(String::from_utf16_lossy);
    comments.find_map(|line| Some(line.strip_prefix("//# sourceMappingURL=")?.trim().to_owned()))
}

/// The contents of a `data:` URL.
fn inline(data: &str) -> Option<Vec<u8>> {
    match data.split_once(',')? {
        (kind, contents) if kind.ends_with(";base64") => {
            base64::prelude::BASE64_STANDARD.decode(contents).ok()
        }
        (_, contents) => Some(percent_decode_str(contents).collect()),
    }
}

/// The path that a URL in the file `from` stands for. One such as `webpack://app/./a.js` stays as it is.
fn resolve(from: &Path, url: &str) -> PathBuf {
    let url = url.strip_prefix("file://").unwrap_or(url);
    if url.contains("://") {
        return url.into();
    }
    let mut path = from.parent().unwrap_or(from).to_owned();
    for part in Path::new(&*percent_decode_str(url).decode_utf8_lossy()).components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_resolved_from_its_file() {
        for (url, path) in [
            ("../src/my%20app.ts", "/srv/src/my app.ts"),
            ("../../../../a.js", "/a.js"),
            ("file:///opt/a.js", "/opt/a.js"),
            ("webpack://app/./a.js", "webpack://app/./a.js"),
        ] {
            assert_eq!(resolve(Path::new("/srv/dist/app.js.map"), url).to_str(), Some(path));
        }
    }

    #[test]
    fn only_a_comment_at_the_end_names_the_map() {
        let url = |text: &str| map_url(&Vec::from_iter(text.encode_utf16()));
        assert_eq!(url("f()\n//# sourceMappingURL=a.map\r\n//# debugId=1\n\n").as_deref(), Some("a.map"));
        assert_eq!(url("//# sourceMappingURL=a.map\nf()"), None);
    }
}
