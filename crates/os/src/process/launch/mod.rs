//! Starts a command, and holds it back until its probes are in place.

mod libraries;
mod obstacle;
pub mod reserved_signal;

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

pub use self::obstacle::{Obstacle, loads_libraries};
use crate::own::user::User;

/// The pid of the last command that was waited for, and below it the status that `wait` gave.
static REAPED: AtomicU64 = AtomicU64::new(0);

/// As `wait` gives it, for a process that has ended. That of another's child is there only until it is reaped.
pub fn wait_status(pid: u32) -> Option<u32> {
    let of_zombie = super::stat(pid).filter(|stat| stat.state == 'Z').and_then(|stat| stat.exit_code);
    let reaped = || Some(REAPED.load(SeqCst)).filter(|it| it >> 32 == u64::from(pid)).map(|it| it as u32);
    of_zombie.map(|status| status as u32).or_else(reaped)
}

/// A child that waits just before its `exec`. If this is dropped first, or heaptrace dies, the child
/// exits without running the command.
pub struct Launched {
    pub pid: u32,
    pub command: String,
    /// The files that the command is expected to map, so that their probes can be waiting for it.
    pub files: Vec<PathBuf>,
    program: PathBuf,
    go_ahead: Option<PipeWriter>,
    failure: PipeReader,
}

impl Launched {
    /// Call it before changing signal masks, limits or priorities, so that the child has the user's.
    pub fn start(arguments: &[OsString]) -> Result<Self> {
        Self::start_as(arguments, User::invoking())
    }

    /// `None` keeps heaptrace's own user.
    pub fn start_as(arguments: &[OsString], user: Option<User>) -> Result<Self> {
        Self::start_with(arguments, user, Vec::new(), None)
    }

    /// With `variables` added to its environment, and `streams` in place of the three standard ones.
    pub fn start_with(
        arguments: &[OsString],
        user: Option<User>,
        variables: Vec<(OsString, OsString)>,
        streams: Option<[&File; 3]>,
    ) -> Result<Self> {
        let name = arguments.first().context("there is no command after `--`")?;
        let program = find_program(name).ok_or_else(|| {
            let reason = if crate::own::user::owner().is_some() { ", as sudo has its own PATH" } else { "" };
            anyhow!("cannot run {}: no such program; give its path{reason}", name.display())
        })?;
        let mut environment: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        environment.extend(
            user.iter().flat_map(|user| &user.environment).map(|(name, value)| (name.into(), value.clone())),
        );
        environment.extend(variables);
        let files = libraries::expected(&program, arguments, user.as_ref());

        let c_string = |text: OsString| CString::new(text.into_vec());
        let path = c_string(program.clone().into())?;
        let argv = arguments.iter().cloned().map(c_string).collect::<Result<Vec<_>, _>>()?;
        let envp = environment.into_iter().map(|(name, value)| c_string([name, value].join(OsStr::new("="))));
        let envp = envp.collect::<Result<Vec<_>, _>>()?;
        let pointers = |strings: &[CString]| {
            strings.iter().map(|s| s.as_ptr()).chain([std::ptr::null()]).collect::<Vec<_>>()
        };
        let (argv, envp) = (pointers(&argv), pointers(&envp));
        let ((held, go_ahead), (failure, report)) = (io::pipe()?, io::pipe()?);

        // SAFETY: the child makes only system calls, on memory that was prepared above, and never returns.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::close(go_ahead.as_raw_fd());
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                for (file, standard) in streams.into_iter().flatten().zip(0..) {
                    libc::dup2(file.as_raw_fd(), standard);
                }
                crate::own::oom_score::restore();
                if (&held).read(&mut [0]).is_ok_and(|count| count == 1) {
                    let is_user = user.as_ref().is_none_or(|user| {
                        libc::setgroups(user.groups.len() as _, user.groups.as_ptr()) == 0
                            && libc::setgid(user.gid) == 0
                            && libc::setuid(user.uid) == 0
                    });
                    if is_user {
                        reserved_signal::restore();
                        libc::execvpe(path.as_ptr(), argv.as_ptr(), envp.as_ptr());
                    }
                    let _ = (&report)
                        .write(&io::Error::last_os_error().raw_os_error().unwrap_or(0).to_ne_bytes());
                }
                libc::_exit(126);
            }
            pid
        };
        let pid = u32::try_from(pid).map_err(|_| io::Error::last_os_error()).context("cannot fork")?;
        let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
        let command = crate::process::command_line::shown(&words, &program);
        Ok(Self { pid, command, files, program, go_ahead: Some(go_ahead), failure })
    }

    /// Lets the command run.
    pub fn release(&mut self) -> Result<()> {
        self.go_ahead
            .take()
            .map_or(Ok(()), |mut go_ahead| go_ahead.write_all(&[1]))
            .context("the command was killed")?;
        let mut number = [0; 4];
        if self.failure.read_exact(&mut number).is_err() {
            return Ok(());
        }
        let error = io::Error::from_raw_os_error(i32::from_ne_bytes(number));
        Err(anyhow!(
            "cannot run {}: {error}; check its permissions and its interpreter",
            self.program.display()
        ))
    }

    /// The status as a shell would give it, once the command has ended.
    pub fn try_wait(&self) -> Option<u8> {
        let pid = Pid::from_raw(self.pid as i32)?;
        // While heaptrace is its tracer, a plain wait would also collect a stop, and the signal that it holds.
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(pid), peek).ok()?.filter(|found| !found.trapped())?;
        wait_status(self.pid).inspect(|it| REAPED.store(u64::from(self.pid) << 32 | u64::from(*it), SeqCst));
        let (_, status) = waitpid(Some(pid), WaitOptions::NOHANG).ok()??;
        let status = ExitStatus::from_raw(status.as_raw());
        status.code().or(status.signal().map(|signal| 128 + signal)).map(|code| code as u8)
    }
}

fn find_program(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Path::new(name).exists().then(|| name.into());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let runnable =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    std::env::split_paths(&directories).map(|directory| directory.join(".").join(name)).find(runnable)
}
