//! The cache that gdb and elfutils use too: a file is `BUILDID/debuginfo`.

use std::fs::{DirBuilder, File};
use std::io::{self, Seek};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

pub struct Cache(pub PathBuf);

impl Cache {
    pub fn path_of(&self, id: &str) -> PathBuf {
        self.0.join(id).join("debuginfo")
    }

    /// If root is to write in a user's cache, as after `sudo -E`, this thread becomes that user for good.
    /// The user can then still use and remove all of it, and a link in it leads only where the user may write.
    pub fn become_its_owner(&self) -> io::Result<()> {
        let nearest = self.0.ancestors().find_map(|path| path.metadata().ok());
        if let Some(stat) = nearest.filter(|stat| geteuid().is_root() && stat.uid() != 0) {
            let (uid, gid) = (Uid::from_raw(stat.uid()), Gid::from_raw(stat.gid()));
            set_thread_groups(&[])?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
        }
        Ok(())
    }

    /// It has no name, so a download that is cut short leaves nothing.
    pub fn scratch_file(&self) -> io::Result<File> {
        make_directory(&self.0)?;
        tempfile::tempfile_in(&self.0)
    }

    /// Others see the whole file or none. It takes the place of the empty one by which elfutils marks a miss.
    pub fn keep(&self, id: &str, mut content: File) -> io::Result<()> {
        let directory = self.0.join(id);
        make_directory(&directory)?;
        let mut file = tempfile::NamedTempFile::with_prefix_in("debuginfo.", directory)?;
        content.rewind()?;
        io::copy(&mut content, file.as_file_mut())?;
        file.as_file().sync_data()?;
        file.persist(self.path_of(id))?;
        Ok(())
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
