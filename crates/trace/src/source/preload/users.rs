//! Lets a command that root has launched go on as another user, as after `gosu` or `setpriv`.
//!
//! The control block is never open to all. It belongs to root and to one other user at a time: the last whose program has asked
//! for it, with the trace's secret in its environment. A process that has attached it keeps it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use heaptrace_common::preload::ADMISSION_BYTES;
use heaptrace_os::own::pace::Pace;
use heaptrace_os::process;
use heaptrace_os::procfs::{self, Proc};
use rustix::process::{Gid, Uid};

use super::{ControlSegment, segment};

const LOOK_EVERY: Duration = Duration::from_millis(20);

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Runs `job` with the ids of a process. In a container root may take those, but may not read what is another user's.
pub fn as_user_of<T: Send>(pid: u32, job: impl FnOnce() -> Option<T> + Send) -> Option<T> {
    let owner = Proc::of(pid).owner().filter(|_| is_root())?;
    let (uid, gid) = (Uid::from_raw(owner.0), Gid::from_raw(owner.1));
    let switched = || {
        rustix::thread::set_thread_res_gid(rustix::process::getgid(), gid, gid).ok()?;
        rustix::thread::set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT).ok()?;
        job()
    };
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, switched).ok()?.join().ok()?)
}

/// A segment, as any user can see it.
struct Listed {
    id: i32,
    bytes: u64,
    creator: u32,
    creator_uid: u32,
}

impl Listed {
    /// `procfs_core` has a reader too, but it fails on a uid above 65535.
    fn all() -> Vec<Self> {
        let parse = |line: &str| {
            let [_, id, _, bytes, creator, _, _, _, _, uid, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let (id, bytes) = (id.parse().ok()?, bytes.parse().ok()?);
            Some(Self { id, bytes, creator: creator.parse().ok()?, creator_uid: uid.parse().ok()? })
        };
        procfs::shared_segments().lines().filter_map(parse).collect()
    }

    /// Its creator is a process of the command, and not a later one with that pid.
    fn is_of_command(&self, control: &ControlSegment) -> bool {
        let secret = control.variable();
        let has_secret = || process::has_variable(self.creator, &secret);
        process::Status::read(self.creator).is_ok_and(|status| status.uid == self.creator_uid)
            && (has_secret() || as_user_of(self.creator, || has_secret().then_some(())).is_some())
    }
}

/// The thread ends with the control block, so that no program waits in vain once the trace is over.
pub fn admit_in_background(control: &Arc<ControlSegment>) -> std::io::Result<()> {
    let (control, mut looks, mut owner) = (Arc::downgrade(control), Pace::new(LOOK_EVERY), 0);
    let admit = move || {
        heaptrace_os::own::scheduling::raise_priority();
        while let Some(control) = control.upgrade() {
            let begun = Instant::now();
            looks.start_round(begun);
            let asks = |it: &Listed| it.bytes == ADMISSION_BYTES as u64 && it.is_of_command(&control);
            // Users who ask together take turns.
            let users = Listed::all().into_iter().filter(asks).map(|it| it.creator_uid);
            if let Some(next) = users.min_by_key(|uid| (*uid <= owner, *uid)) {
                owner = next;
                let _ = segment::give(control.shared.id, owner);
            }
            drop(control);
            looks.charge(begun.elapsed());
            std::thread::sleep(looks.wait(Instant::now()));
        }
    };
    std::thread::Builder::new().name("admission".into()).spawn(admit).map(drop)
}

/// Makes root the owner of a channel that it may not attach. Its creator keeps the use of it.
pub fn take_over(id: i32, control: &ControlSegment) -> Option<()> {
    let channel = Listed::all().into_iter().find(|it| it.id == id && it.is_of_command(control))?;
    as_user_of(channel.creator, || segment::give(id, 0).ok())
}
