//! The embedded library, as a file that a loader can open.

use std::ffi::OsString;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use heaptrace_os::files::{Draft, Place};
use heaptrace_os::process::launch::{Obstacle, loads_libraries};
use rustix::fs::StatVfsMountFlags;

use crate::gate::recorder::LIBRARY as CONTENTS;

/// Where the package puts it.
const INSTALLED: &str = "/usr/lib/heaptrace/libheaptrace.so";

fn is_at(path: &Path) -> bool {
    fs::read(path).is_ok_and(|contents| contents == CONTENTS)
}

/// The file outlasts heaptrace, since a command's children may. Its name tells the versions apart.
pub fn path() -> Result<PathBuf> {
    ensure!(!CONTENTS.is_empty(), "there is no library to preload for {}", std::env::consts::ARCH);
    if is_at(Path::new(INSTALLED)) {
        return Ok(INSTALLED.into());
    }
    let uid = rustix::process::geteuid().as_raw();
    // Root's commands and services often run as other users.
    let cache = match std::env::var_os("XDG_CACHE_HOME") {
        _ if uid == 0 => Some("/var/cache".into()),
        chosen => chosen.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache"))),
    };
    let temporary = [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()];
    let directories = cache.map(|cache| cache.join("heaptrace")).into_iter();
    let mut reasons = Vec::new();
    for directory in directories.chain(temporary.map(|it| it.join(format!("heaptrace-library-{uid}")))) {
        match install(&directory, uid) {
            Ok(path) => return Ok(path),
            Err(error) => reasons.push(format!("{}: {error:#}", directory.display())),
        }
    }
    bail!("there is no place for the library ({}); set TMPDIR to one", reasons.join("; "))
}

fn install(directory: &Path, uid: u32) -> Result<PathBuf> {
    let is_separator = |byte: &u8| b" \t\n:$".contains(byte);
    ensure!(
        directory.is_absolute() && !directory.as_os_str().as_encoded_bytes().iter().any(is_separator),
        "LD_PRELOAD cannot hold this path"
    );
    let opened = Place::find(directory, None)?.create_directory(0o755)?;
    let state = opened.metadata()?;
    ensure!(state.uid() == uid && state.mode() & 0o022 == 0, "another user may write to it");
    ensure!(
        !rustix::fs::fstatvfs(&opened)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );
    let version = BuildHasherDefault::<DefaultHasher>::default().hash_one(CONTENTS);
    let name = format!("libheaptrace-{version:016x}.so");
    let path = directory.join(&name);
    if !is_at(&path) {
        let mut draft = Draft::new(&opened)?;
        draft.file.write_all(CONTENTS)?;
        draft.set_mode(0o644)?;
        draft.publish(name)?;
    }
    Ok(path)
}

/// The value of `LD_PRELOAD` for a command, which keeps the libraries that it names now.
pub fn preload_list() -> Result<OsString> {
    let mut list = path()?.into_os_string();
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        list.extend([":".as_ref(), others.as_os_str()]);
    }
    Ok(list)
}

/// Refuses a command whose report could only be empty. One like `gosu USER PROGRAM` need not load the library itself.
pub fn check_command(arguments: &[OsString]) -> Result<()> {
    let Some((program, obstacle)) = Obstacle::find(arguments.first().context("there is no command")?) else {
        return Ok(());
    };
    if matches!(obstacle, Obstacle::Go | Obstacle::Static)
        && arguments[1..].iter().any(|it| loads_libraries(it))
    {
        return Ok(());
    }
    let (what, remedy) = match obstacle {
        Obstacle::Go => {
            ("a Go program, which has a heap of its own", "start it, and use `heaptrace why -p PID`")
        }
        Obstacle::Static => (
            "linked statically",
            "link it dynamically, or trace it with root's privileges and without --preload",
        ),
        Obstacle::Privileged => (
            "set-user-ID, set-group-ID or has capabilities",
            "run a plain copy of it, or trace it with root's privileges and without --preload",
        ),
        Obstacle::Foreign => {
            ("for another processor than heaptrace", "use the heaptrace that is built for it")
        }
    };
    bail!("{} is {what}, so it would ignore heaptrace's preloaded library; {remedy}", program.display())
}
