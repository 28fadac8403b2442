//! Where output goes: a file that is replaced whole, or a stream that is written through.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use flate2::Compression;
use flate2::write::GzEncoder;
use heaptrace_os::files::{Draft, End, Place, is_same, stat_in};
use heaptrace_os::own::user;
use heaptrace_os::process::contents;
use rustix::fs::{Access, AtFlags, Mode, OFlags};

pub struct Destination {
    /// As the user wrote it.
    name: String,
    kind: Kind,
}

enum Kind {
    Stream(File),
    File(Replaced),
}

/// A regular file, which need not exist yet.
struct Replaced {
    directory: File,
    name: OsString,
}

impl Destination {
    /// Checks that `path` can be written, and changes nothing there yet. No path means stdout.
    /// New files will belong to the user who ran sudo.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let path = path.unwrap_or(Path::new("stdout"));
        let name = path.display().to_string();
        let kind = match &*name {
            "stdout" | "-" | "/dev/stdout" => stream(io::stdout()),
            "stderr" | "/dev/stderr" => stream(io::stderr()),
            _ => open_path(path),
        };
        let kind =
            kind.map_err(|cause| anyhow!("cannot write to `{name}`: {cause}; name another file with -o"))?;
        Ok(Self { name, kind })
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.kind, Kind::Stream(_))
    }

    pub fn is_terminal(&self) -> bool {
        matches!(&self.kind, Kind::Stream(file) if file.is_terminal())
    }

    /// For output that is read while it grows. A file is replaced by an empty one now.
    pub fn into_stream(self) -> Result<File> {
        match self.kind {
            Kind::Stream(file) => Ok(file),
            Kind::File(file) => {
                file.replace(|_| Ok(())).with_context(|| format!("cannot write `{}`", self.name))
            }
        }
    }

    /// Like [`Self::write`], but with gzip if the name ends in `.gz`.
    pub fn write_as_named(&mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        if !self.name.to_ascii_lowercase().ends_with(".gz") {
            return self.write(content);
        }
        self.write(|out| {
            let mut packed = GzEncoder::new(out, Compression::fast());
            content(&mut packed)?;
            packed.try_finish()
        })
    }

    /// Appends to a stream, or replaces a file once all of the new content is on disk.
    pub fn write(&mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let fill = |file: &File| {
            let mut out = BufWriter::with_capacity(1 << 16, file);
            content(&mut out)?;
            out.flush()
        };
        match &self.kind {
            Kind::Stream(file) => fill(file).with_context(|| format!("cannot write to `{}`", self.name)),
            Kind::File(file) => file
                .replace(fill)
                .map(drop)
                .with_context(|| format!("cannot write `{}`, so it is left as it was", self.name)),
        }
    }
}

fn stream(standard: impl AsFd) -> io::Result<Kind> {
    Ok(Kind::Stream(standard.as_fd().try_clone_to_owned()?.into()))
}

fn open_path(path: &Path) -> io::Result<Kind> {
    let place = Place::find(path, user::owner())?;
    let names_directory =
        [&b"/"[..], b"/."].iter().any(|end| path.as_os_str().as_encoded_bytes().ends_with(end));
    match &place.end {
        _ if names_directory || matches!(place.end, End::Directory) => {
            return Err(io::Error::other("that names a directory"));
        }
        End::Descriptor(name, stat) => return open_stream(&place.directory, name, stat, OFlags::empty()),
        End::Entry(name, stat) if !stat.is_file() => {
            if stat.file_type().is_fifo() {
                crate::say(&format!("Waiting until a reader opens {}", path.display()));
            }
            return open_stream(&place.directory, name, stat, OFlags::NOFOLLOW);
        }
        End::Entry(name, _) => {
            rustix::fs::accessat(&place.directory, name, Access::WRITE_OK, AtFlags::empty())?
        }
        End::Missing(_) | End::Directory => {}
    }
    let (directory, name) = place.into_file()?;
    // One byte finds a disk that is already full.
    Draft::new(&directory)?.file.write_all(b"\n")?;
    Ok(Kind::File(Replaced { directory, name }))
}

fn open_stream(directory: &File, name: &OsStr, checked: &Metadata, flags: OFlags) -> io::Result<Kind> {
    let flags = flags | OFlags::WRONLY | OFlags::APPEND | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(directory, name, flags, Mode::empty())?);
    if !is_same(&file.metadata()?, checked) {
        return Err(io::Error::other("it was replaced while it was being opened"));
    }
    Ok(Kind::Stream(file))
}

impl Replaced {
    fn replace(&self, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
        let draft = Draft::new(&self.directory)?;
        let old = stat_in(&self.directory, &self.name).ok().filter(Metadata::is_file);
        // What is root's stays root's, unless the user could have replaced it anyway.
        let directory_owner = self.directory.metadata()?.uid();
        let is_roots = old.as_ref().is_some_and(|old| old.uid() == 0);
        let given_to = user::owner().filter(|(uid, _)| !is_roots || directory_owner == *uid);
        // Some file systems have no owners or modes: the report matters more.
        if let Some((uid, gid)) = given_to {
            let _ = fchown(&draft.file, Some(uid), Some(gid));
        }
        // Only the owner's own choice of readers is kept, and not for the program's data.
        let owner = draft.file.metadata()?.uid();
        if let Some(old) = old.filter(|old| old.uid() == owner && old.nlink() == 1 && !contents::are_shown())
            && fchown(&draft.file, None, Some(old.gid())).is_ok()
        {
            let _ = draft.set_mode(old.mode() & 0o666);
        }
        fill(&draft.file)?;
        draft.publish(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::PermissionsExt;

    use tempfile::NamedTempFile;

    use super::*;

    fn put(path: &Path, text: &str) -> Result<()> {
        Destination::open(Some(path))?.write(|out| out.write_all(text.as_bytes()))
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("heap.json");
        put(&path, "old").unwrap();
        let failure = Destination::open(Some(&path)).unwrap().write(|out| {
            out.write_all(&[0; 1 << 17])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failure.unwrap_err().to_string().contains("left as it was"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }

    #[test]
    fn a_link_stays_a_link_and_a_mode_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let (link, real) = (dir.path().join("link"), dir.path().join("real"));
        std::os::unix::fs::symlink("real", &link).unwrap();
        put(&link, "one").unwrap();
        assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o600);
        fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
        put(&link, "two").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&real).unwrap(), "two");
        assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_descriptor_is_written_through() {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(b"kept ").unwrap();
        put(Path::new(&format!("/dev/fd/{}", file.as_raw_fd())), "added").unwrap();
        let mut text = String::new();
        file.reopen().unwrap().read_to_string(&mut text).unwrap();
        assert_eq!(text, "kept added");
    }

    #[test]
    fn a_full_device_is_an_error_with_its_cause() {
        let error = put(Path::new("/dev/full"), "report").unwrap_err();
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::StorageFull);
    }

    #[test]
    fn unwritable_places_are_found_at_once() {
        let dir = tempfile::tempdir().unwrap();
        for path in
            [dir.path().to_owned(), dir.path().join("missing/heap"), dir.path().join("new/"), "".into()]
        {
            let error = Destination::open(Some(&path)).err().unwrap().to_string();
            assert!(error.contains("name another file with -o"), "{error}");
        }
    }
}
