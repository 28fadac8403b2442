//! Downloads and builds that every checkout shares, under `$XDG_CACHE_HOME/heaptrace`.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::note;

/// A directory in the cache that no other xtask uses while this value lives.
pub struct Locked {
    pub path: PathBuf,
    _lock: File,
}

pub fn lock(name: &str) -> Result<Locked> {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let root = base.context("no home directory: set XDG_CACHE_HOME")?.join("heaptrace");
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    let lock = File::create(root.join(format!("{name}.lock")))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            note(format!("Waiting for another xtask to finish with {name}"));
            lock.lock()?;
        }
        outcome => outcome?,
    }
    Ok(Locked { path: root.join(name), _lock: lock })
}

/// A directory that `fill` fills once for each `recipe`, and that never changes afterwards.
pub fn once(name: &str, recipe: impl Hash, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let entry = lock(&format!("{name}-{:08x}", hasher.finish() as u32))?;
    let done = entry.path.join(".done");
    if !done.exists() {
        note(format!("Preparing {}", entry.path.display()));
        if entry.path.exists() {
            fs::remove_dir_all(&entry.path)?;
        }
        fs::create_dir(&entry.path)?;
        fill(&entry.path)?;
        File::create(done)?;
    }
    Ok(entry.path)
}
