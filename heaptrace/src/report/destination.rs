//! Where output goes: a file that is replaced whole, or a stream that is written through.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

/// The kernel's own limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

pub struct Destination {
    /// As the user wrote it.
    name: String,
    kind: Kind,
}

enum Kind {
    Stream(File),
    File { path: PathBuf, owner: Option<(u32, u32)> },
}

impl Destination {
    /// Checks that `path` can be written, and changes nothing there yet. No path means stdout.
    /// Files will belong to `owner`, a uid and a gid.
    pub fn open(path: Option<&Path>, owner: Option<(u32, u32)>) -> Result<Self> {
        let path = path.unwrap_or(Path::new("stdout"));
        let name = path.display().to_string();
        let kind = match &*name {
            "stdout" | "-" | "/dev/stdout" => stream(io::stdout()),
            "stderr" | "/dev/stderr" => stream(io::stderr()),
            _ => open_path(path, owner),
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
    pub(crate) fn into_stream(self) -> Result<File> {
        match self.kind {
            Kind::Stream(file) => Ok(file),
            Kind::File { path, owner } => {
                replace(&path, owner, |_| Ok(())).with_context(|| format!("cannot write `{}`", self.name))
            }
        }
    }

    /// Like [`Self::write`], but with gzip if the name ends in `.gz`.
    pub(crate) fn write_as_named(
        &mut self,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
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
            Kind::File { path, owner } => replace(path, *owner, fill)
                .map(drop)
                .with_context(|| format!("cannot write `{}`, so it is left as it was", self.name)),
        }
    }
}

fn stream(standard: impl AsFd) -> io::Result<Kind> {
    Ok(Kind::Stream(standard.as_fd().try_clone_to_owned()?.into()))
}

fn open_path(path: &Path, owner: Option<(u32, u32)>) -> io::Result<Kind> {
    // The kernel follows the links here, so its rules against links planted in /tmp apply.
    let existing = match fs::metadata(path) {
        Ok(metadata) => Some(metadata.file_type()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    if existing.is_some_and(|kind| kind.is_dir()) || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::other("that names a directory"));
    }
    match follow_links(path)? {
        Some(path) if existing.is_none_or(|kind| kind.is_file()) => {
            if existing.is_some() {
                OpenOptions::new().append(true).open(&path)?;
            }
            // One byte finds a disk that is already full.
            draft(&path)?.as_file().write_all(b"\n")?;
            Ok(Kind::File { path, owner })
        }
        target => {
            if target.is_some() && existing.is_some_and(|kind| kind.is_fifo()) {
                crate::text::say(&format!("Waiting until a reader opens {}", path.display()));
            }
            OpenOptions::new().append(true).open(path).map(Kind::Stream)
        }
    }
}

/// The file that a chain of links ends at, which need not exist. `None` for a link in `/proc`: that is
/// an open descriptor, which replacing a file would not reach.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(Some(path)) };
        let directory = directory_of(&path);
        if rustix::fs::statfs(directory)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
            return Ok(None);
        }
        path = directory.join(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

/// A hidden file beside `path`, which is removed on drop.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // The umask applies. `make_in` keeps the draft's random name out of errors.
    builder.prefix(".heaptrace-").make_in(directory_of(path), |name| File::create_new(name))
}

fn replace(
    path: &Path,
    owner: Option<(u32, u32)>,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<File> {
    let draft = draft(path)?;
    let file = draft.as_file();
    let old = fs::metadata(path).ok();
    // Some file systems have no owners or modes, and only root may give a file away: the report matters more.
    if let Some(old) = &old {
        let _ = file.set_permissions(Permissions::from_mode(old.mode() & 0o777));
    }
    if let Some((uid, gid)) = owner.or(old.map(|old| (old.uid(), old.gid()))) {
        let _ = fchown(file, Some(uid), Some(gid));
    }
    fill(file)?;
    file.sync_all()?;
    draft.persist(path).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsRawFd;

    use super::*;

    fn put(path: &Path, text: &str) -> Result<()> {
        Destination::open(Some(path), None)?.write(|out| out.write_all(text.as_bytes()))
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("heap.json");
        put(&path, "old").unwrap();
        let failure = Destination::open(Some(&path), None).unwrap().write(|out| {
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
        fs::set_permissions(&real, Permissions::from_mode(0o600)).unwrap();
        put(&link, "two").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&real).unwrap(), "two");
        assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o600);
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
            let error = Destination::open(Some(&path), None).err().unwrap().to_string();
            assert!(error.contains("name another file with -o"), "{error}");
        }
    }
}
