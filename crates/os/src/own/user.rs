//! The user who ran `sudo heaptrace`.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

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
        let mut user = Self { uid, gid, groups: vec![gid], environment: Vec::new() };
        let mut strings = vec![0; 1 << 16];
        let mut groups = vec![0; 1 << 16];
        // SAFETY: each call is told the true length of its buffer. The entry is used only if it was
        // found, and its strings point into `strings`, which outlives them.
        unsafe {
            let (mut entry, mut found) = (std::mem::zeroed(), std::ptr::null_mut());
            libc::getpwuid_r(uid, &raw mut entry, strings.as_mut_ptr(), strings.len(), &raw mut found);
            if found.is_null() {
                return Some(user);
            }
            let mut count = groups.len() as libc::c_int;
            if libc::getgrouplist(entry.pw_name, gid, groups.as_mut_ptr(), &raw mut count) > 0 {
                user.groups = groups[..count as usize].to_vec();
            }
            let text = |string| OsStr::from_bytes(CStr::from_ptr(string).to_bytes()).to_owned();
            user.environment = vec![
                ("HOME", text(entry.pw_dir)),
                ("USER", text(entry.pw_name)),
                ("LOGNAME", text(entry.pw_name)),
            ];
        }
        Some(user)
    }
}
