//! The directory of control sockets, and the names in it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use heaptrace_os::files::{Place, open_in};
use heaptrace_os::own::privilege;
use heaptrace_os::process::{Status, start_time};
use heaptrace_os::procfs::fd_path;
use heaptrace_trace::source::bpf::host::pid_namespace;
use rustix::fs::OFlags;

use super::Connection;

const OF_USER: &str = "/tmp/heaptrace-";
const DEFAULT: &str = "/run/heaptrace";
const OVERRIDE: &str = "HEAPTRACE_STATE_DIR";

/// A process, told apart from others that had or will have its pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub pid: u32,
    /// In clock ticks since the boot.
    started: u64,
}

impl Identity {
    /// Of the process that now has this pid or thread id.
    pub fn of(id: u32) -> Option<Self> {
        let pid = Status::read(id).ok()?.pid;
        Some(Self { pid, started: start_time(pid)? })
    }

    fn socket_name(self) -> String {
        format!("{}-{}{}", self.pid, self.started, suffix())
    }

    fn from_socket_name(name: &str) -> Option<Self> {
        let (pid, started) = name.strip_suffix(&suffix())?.split_once('-')?;
        Some(Self { pid: pid.parse().ok()?, started: started.parse().ok()? })
    }
}

/// Several pid namespaces may share the directory.
fn suffix() -> String {
    format!("-{:x}.sock", pid_namespace())
}

/// Whether a user may own the directory or run a daemon.
pub(super) fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}

/// Checked once and then held open, so that it cannot be swapped for another.
pub struct Directory {
    pub(super) handle: File,
}

impl Directory {
    /// The first is the one for new traces. A user's own is in `/tmp`, since their runtime directory goes when
    /// they log out.
    fn paths() -> Vec<PathBuf> {
        let own = Some(rustix::process::geteuid()).filter(|uid| !uid.is_root());
        let own = own.map(|uid| format!("{OF_USER}{}", uid.as_raw()));
        match std::env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
            Some(path) => vec![path.into()],
            None => own.into_iter().chain([DEFAULT.into()]).map(PathBuf::from).collect(),
        }
    }

    fn path() -> PathBuf {
        Self::paths().swap_remove(0)
    }

    /// Those in which a trace was ever started.
    pub fn all() -> Result<Vec<Self>> {
        Self::paths().into_iter().filter_map(|path| Self::open(path).transpose()).collect()
    }

    /// Such a user's daemon is not trusted, so only the name of its socket is looked at.
    pub fn other_user_with(pid: u32) -> Option<u32> {
        let name = Identity::of(pid)?.socket_name();
        let user = |entry: std::fs::DirEntry| {
            let uid = entry.path().to_str()?.strip_prefix(OF_USER)?.parse().ok()?;
            (!is_trusted(uid) && entry.path().join(&name).symlink_metadata().is_ok()).then_some(uid)
        };
        std::fs::read_dir("/tmp").ok()?.flatten().find_map(user)
    }

    /// The one that has a trace of this pid, or else any.
    pub fn of(pid: u32) -> Result<Option<Self>> {
        let is_running = |it: &Self, target: &Identity| !matches!(it.connect(*target), Ok(None));
        let rank = |it: &Self| {
            it.targets().iter().filter(|target| target.pid == pid).map(|target| is_running(it, target)).max()
        };
        let all = Self::all()?;
        Ok(if all.len() > 1 { all.into_iter().max_by_key(rank) } else { all.into_iter().next() })
    }

    fn open(path: PathBuf) -> Result<Option<Self>> {
        let handle = match Place::find(&path, None).and_then(Place::into_directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            handle => handle.map_err(|error| Self::unusable(&error))?,
        };
        let stat = handle.metadata()?;
        ensure!(
            is_trusted(stat.uid()) && stat.mode() & 0o022 == 0,
            "{} cannot be trusted, because another user may write to it; make it root's, with mode 755",
            path.display()
        );
        Ok(Some(Self { handle }))
    }

    pub fn create() -> Result<Self> {
        let path = Self::path();
        // Owners must get in.
        let made = Place::find(&path, None).and_then(|place| place.create_directory(0o755));
        made.map_err(|error| Self::unusable(&error))?;
        Self::open(path)?.ok_or_else(|| Self::unusable(&ErrorKind::NotFound.into()))
    }

    fn unusable(error: &io::Error) -> anyhow::Error {
        anyhow!(
            "cannot use {} ({error}); name another directory in {OVERRIDE}, or {}",
            Self::path().display(),
            privilege::remedy("CAP_DAC_OVERRIDE")
        )
    }

    /// It is short enough for a socket's address, however long the directory's own path.
    fn socket(&self, target: Identity) -> PathBuf {
        fd_path(&self.handle).join(target.socket_name())
    }

    /// The processes that have a socket, by pid and then by age. A daemon may be dead.
    pub fn targets(&self) -> Vec<Identity> {
        let entries = fs::read_dir(fd_path(&self.handle)).into_iter().flatten().flatten();
        let mut targets: Vec<_> =
            entries.filter_map(|entry| Identity::from_socket_name(entry.file_name().to_str()?)).collect();
        targets.sort();
        targets
    }

    /// `None` if the process has no daemon.
    pub fn connect(&self, target: Identity) -> Result<Option<Connection>> {
        match UnixStream::connect(self.socket(target)) {
            Ok(stream) => Connection::new(stream).map(Some),
            Err(error) if is_abandoned(&error) => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(anyhow!("{}; {}", not_yours(target.pid), privilege::remedy("CAP_DAC_OVERRIDE")))
            }
            Err(error) => Err(error).context(format!("cannot reach the trace of process {}", target.pid)),
        }
    }

    /// Waits until no other daemon is about to claim a socket. The lock is held until the file is closed.
    pub fn lock(&self) -> Result<File> {
        let file = open_in(&self.handle, "lock", OFlags::WRONLY | OFlags::CREATE);
        file.and_then(|file| file.lock().map(|()| file)).map_err(|error| Self::unusable(&error))
    }

    /// Makes the socket of a trace, and clears away those of daemons that were killed.
    pub fn claim(self, target: Identity, owner: u32, _lock: File) -> Result<(Claim, UnixListener)> {
        let bind = || -> io::Result<_> {
            for socket in self.targets().into_iter().map(|other| self.socket(other)) {
                if UnixStream::connect(&socket).is_err_and(|error| is_abandoned(&error)) {
                    let _ = fs::remove_file(socket);
                }
            }
            let socket = self.socket(target);
            let listener = UnixListener::bind(&socket)?;
            fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
            chown(&socket, Some(owner), None)?;
            Ok((listener, file_id(&socket)?))
        };
        match bind() {
            Ok((listener, file_id)) => Ok((Claim { directory: self, target, file_id }, listener)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(anyhow!(already_traced(target.pid))),
            Err(error) => Err(Self::unusable(&error)),
        }
    }
}

/// The device and the inode. A socket that is bound keeps its inode from being used again.
fn file_id(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|stat| (stat.dev(), stat.ino()))
}

fn is_abandoned(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}

pub(super) fn not_yours(pid: u32) -> String {
    format!("the trace of process {pid} admits only root and the user who started it")
}

pub(super) fn already_traced(pid: u32) -> String {
    format!("process {pid} is already traced; add --force to drop its figures and start again")
}

/// Removes a socket when dropped. That must come before the listener closes, when another daemon may
/// take the name.
pub struct Claim {
    directory: Directory,
    target: Identity,
    file_id: (u64, u64),
}

impl Claim {
    /// Whether the socket was deleted, or another file has its name.
    pub(super) fn is_lost(&self) -> bool {
        match file_id(&self.directory.socket(self.target)) {
            Ok(id) => id != self.file_id,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_lost() {
            let _ = fs::remove_file(self.directory.socket(self.target));
        }
    }
}
