//! The cache that gdb and elfutils use too: a file is `BUILDID/debuginfo`, and an empty one marks a miss.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use heaptrace_os::files::{Draft, Place, stat_in};
use heaptrace_os::own::user;
use heaptrace_os::procfs::fd_path;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

const NAME: &str = "debuginfo";
/// The file that says for how many seconds a miss holds, and elfutils' default.
const MISS_SECONDS: (&str, u64) = ("cache_miss_s", 600);

pub struct Cache(pub PathBuf);

impl Cache {
    pub fn path_of(&self, id: &str) -> PathBuf {
        self.0.join(id).join(NAME)
    }

    /// How long ago the servers had no such file, if that still holds.
    pub fn recent_miss(&self, id: &str) -> Option<Duration> {
        let age = fs::metadata(self.path_of(id)).ok().filter(is_miss)?.modified().ok()?.elapsed().ok()?;
        let chosen = crate::debug_files::open(None, &self.0.join(MISS_SECONDS.0))
            .and_then(|found| io::read_to_string(found.file.take(32)).ok()?.trim().parse().ok());
        (age < Duration::from_secs(chosen.unwrap_or(MISS_SECONDS.1))).then_some(age)
    }

    /// Runs `work` on a thread of its own. If root is to write in a user's cache, as after `sudo -E`, that
    /// thread becomes the user, who can then still use and remove all of it.
    pub fn write<T: Send>(&self, work: impl FnOnce(&OpenCache) -> T + Send) -> io::Result<T> {
        let run = || {
            let place = Place::find(&self.0, user::owner())?;
            let nearest = place.directory.metadata()?;
            if geteuid().is_root() && nearest.uid() != 0 {
                let (uid, gid) = (Uid::from_raw(nearest.uid()), Gid::from_raw(nearest.gid()));
                set_thread_groups(&[])?;
                set_thread_res_gid(gid, gid, gid)?;
                set_thread_res_uid(uid, uid, uid)?;
            }
            Ok(work(&OpenCache(place.create_directory(0o700)?)))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

pub struct OpenCache(File);

impl OpenCache {
    /// It has no name, so a download that is cut short leaves nothing.
    pub fn scratch_file(&self) -> io::Result<File> {
        tempfile::tempfile_in(fd_path(&self.0))
    }

    /// Others see the whole file or none.
    pub fn keep(&self, id: &str, mut content: File) -> io::Result<()> {
        let directory = self.directory_of(id)?;
        let mut draft = Draft::new(&directory)?;
        content.rewind()?;
        io::copy(&mut content, &mut draft.file)?;
        draft.publish(NAME).map(drop)
    }

    /// A file that another client has fetched meanwhile stays.
    pub fn mark_miss(&self, id: &str) -> io::Result<()> {
        let directory = self.directory_of(id)?;
        if stat_in(&directory, NAME).ok().is_none_or(|stat| is_miss(&stat)) {
            Draft::new(&directory)?.publish(NAME)?;
        }
        Ok(())
    }

    fn directory_of(&self, id: &str) -> io::Result<File> {
        Place::find_from(self.0.try_clone()?, Path::new(id), None)?.create_directory(0o700)
    }
}

fn is_miss(stat: &Metadata) -> bool {
    stat.is_file() && stat.len() == 0
}
