//! The limit on open files. Running into it must not pass for a file that is missing or unreadable.

use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// More than any step holds for a moment, and has closed again by the time that it fails.
const SPARE: usize = 8;

/// A trace holds every mapped file open.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// How many one table of descriptors can hold.
pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Fails if so few are left that an open just now may have failed for that. It is for after code that
/// takes any failure to mean that there is no such file.
pub fn check() -> Result<()> {
    let open = |_| rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    match (0..SPARE).map(open).collect::<Result<Vec<OwnedFd>, _>>().err().and_then(describe) {
        Some(shortage) => bail!(shortage),
        None => Ok(()),
    }
}

/// The cause and the remedy, if `error` came of running out.
pub fn shortage(error: &anyhow::Error) -> Option<String> {
    error.chain().find_map(|cause| {
        let from_io = || Errno::from_io_error(cause.downcast_ref::<io::Error>()?);
        describe(cause.downcast_ref::<Errno>().copied().or_else(from_io)?)
    })
}

fn describe(errno: Errno) -> Option<String> {
    match errno {
        Errno::MFILE => Some(format!(
            "heaptrace ran out of file descriptors at its limit of {}; raise that with `ulimit -n`, or with \
             LimitNOFILE in a service",
            limit()
        )),
        Errno::NFILE => Some("the system ran out of file descriptors; raise the sysctl fs.file-max".into()),
        _ => None,
    }
}
