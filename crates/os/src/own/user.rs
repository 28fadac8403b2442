//! The user who ran `sudo heaptrace`.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The variables that sudo set to root's.
    pub environment: Vec<(&'static str, OsString)>,
}

/// The uid and gid that files should belong to. `None` unless sudo made this process root.
pub fn owner() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let (uid, gid) = (id("SUDO_UID")?, id("SUDO_GID")?);
    (uid != 0 && super::privilege::is_root()).then_some((uid, gid))
}

impl User {
    pub fn invoking() -> Option<Self> {
        let (uid, gid) = owner()?;
        let ids = ask("id", &["-G", &uid.to_string()]);
        let groups =
            String::from_utf8_lossy(&ids).split_whitespace().filter_map(|it| it.parse().ok()).collect();
        let entry = ask("getent", &["passwd", &uid.to_string()]);
        let fields = Vec::from_iter(entry.split(|it| *it == b':').map(OsStr::from_bytes));
        let variable =
            |(name, field): (_, usize)| Some((name, fields.get(field).filter(|it| !it.is_empty())?.into()));
        let environment =
            [("HOME", 5), ("USER", 0), ("LOGNAME", 0)].into_iter().filter_map(variable).collect();
        Some(Self { uid, gid, groups: if ids.is_empty() { vec![gid] } else { groups }, environment })
    }
}

/// A static binary cannot load the host's libraries for LDAP and the like, so the host's own programs look users up.
fn ask(program: &str, arguments: &[&str]) -> Vec<u8> {
    let (mut command, mut answer) = (Command::new(program), Vec::new());
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin");
    if let Ok(mut child) = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn() {
        // Waiting fails where SIGCHLD is ignored, and the answer is still good.
        let _ = (child.stdout.take().map(|mut it| it.read_to_end(&mut answer)), child.wait());
    }
    answer
}
