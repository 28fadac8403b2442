//! Tells beforehand that a command will not load what `LD_PRELOAD` names.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use object::{Object, ReadCache};
use rustix::fs::StatVfsMountFlags;

use super::{find_program, libraries};
use crate::elf::{NATIVE, is_library};
use crate::own::user;

#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    Static,
    Go,
    Privileged,
    Foreign,
}

/// The word names a program, and nothing is known to keep a library out of that.
pub fn loads_libraries(word: &OsStr) -> bool {
    let is_program = |path: PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    find_program(word).is_some_and(is_program) && Obstacle::find(word).is_none()
}

impl Obstacle {
    /// Of a script, the trace itself tells.
    pub fn find(command: &OsStr) -> Option<(PathBuf, Self)> {
        let path = find_program(command).filter(|path| path.is_file())?;
        let state = path.metadata().ok()?;
        let own = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let (uid, gid) = user::owner().unwrap_or(own);
        let gains = (state.mode() & libc::S_ISUID != 0 && state.uid() != uid)
            || (state.mode() & libc::S_ISGID != 0 && state.gid() != gid)
            || (uid != 0 && rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64]).is_ok());
        let may_gain = !rustix::thread::no_new_privs().ok()?
            && !rustix::fs::statvfs(&path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID);
        if gains && may_gain {
            return Some((path, Self::Privileged));
        }
        let cache = ReadCache::new(File::open(&path).ok()?);
        let elf = object::File::parse(&cache).ok()?;
        // A loader can be run as a program.
        let is_static = libraries::loader_of(&path).is_none() && !is_library(&path);
        let obstacle = match is_static {
            _ if elf.architecture() != NATIVE => Self::Foreign,
            true if elf.section_by_name(".go.buildinfo").is_some() => Self::Go,
            true => Self::Static,
            false => return None,
        };
        Some((path, obstacle))
    }
}
