//! The directories of `--debug-dir`, in which a file is known by its build id, whatever its name.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::{build_id, by_build_id, open};

/// More than this is a whole disk, named by mistake.
const MOST_ENTRIES: usize = 200_000;

static CHOSEN: OnceLock<Directories> = OnceLock::new();

#[derive(Default)]
struct Directories {
    roots: Vec<PathBuf>,
    /// The ELF files at any depth, by build id.
    by_id: HashMap<String, Vec<PathBuf>>,
}

/// Has every later search of this process look in `roots` too. They are listed now, so that the collector
/// never has to. Only the first call counts.
pub fn choose(roots: &[PathBuf]) -> Result<()> {
    let mut directories = Directories { roots: roots.to_vec(), ..Directories::default() };
    for top in roots {
        directories.list(top).with_context(|| format!("cannot use --debug-dir `{}`", top.display()))?;
    }
    directories.by_id.values_mut().for_each(|paths| paths.sort());
    let _ = CHOSEN.set(directories);
    Ok(())
}

impl Directories {
    fn list(&mut self, top: &Path) -> Result<()> {
        ensure!(fs::metadata(top)?.is_dir(), "it is no directory; name the one that holds it");
        let (mut pending, mut seen) = (vec![top.to_owned()], 0);
        while let Some(directory) = pending.pop() {
            let entries = match fs::read_dir(&directory) {
                Err(_) if directory != top => continue,
                entries => entries?,
            };
            for entry in entries.flatten() {
                seen += 1;
                ensure!(seen <= MOST_ENTRIES, "it holds too many files; name a directory inside it");
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    // Its own tree of build ids needs no listing.
                    pending.extend((path != top.join(".build-id")).then_some(path));
                } else if let Some(id) = open(None, &path).and_then(|found| build_id(&found.file)) {
                    self.by_id.entry(id).or_default().push(path);
                }
            }
        }
        Ok(())
    }
}

pub fn are_chosen() -> bool {
    !chosen().is_empty()
}

pub(super) fn chosen() -> &'static [PathBuf] {
    CHOSEN.get().map_or(&[], |chosen| &chosen.roots)
}

/// Where files of this build may be.
pub(super) fn paths_of(id: &str) -> Vec<PathBuf> {
    let by_id = CHOSEN.get().and_then(|chosen| chosen.by_id.get(id)).into_iter().flatten().cloned();
    chosen().iter().filter_map(|top| by_build_id(top, id)).chain(by_id).collect()
}

/// A file of any build that is called as the debug file of `module` would be.
pub(super) fn of_same_name(module: &Path) -> Option<PathBuf> {
    let name = module.file_name()?;
    let is_debug_file = |path: &Path| path.extension().is_some_and(|end| end == "debug" || end == "dbg");
    let paths = CHOSEN.get()?.by_id.values().flatten();
    paths.filter(|path| path.file_stem() == Some(name) && is_debug_file(path)).min().cloned()
}
