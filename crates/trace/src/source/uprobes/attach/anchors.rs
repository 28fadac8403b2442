//! Holds perf events open, more of them than the limit on descriptors allows.
//!
//! Every probe needs one on every thread of a target. The limit applies to each table of descriptors,
//! so those for a crowd of threads are opened and held by keepers: threads with tables of their own.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use heaptrace_os::own::descriptors;

/// Up to this many threads are no crowd.
pub const FEW: usize = 8;

/// They close newest first. The kernel then finds another of the same process at the head of its list.
#[derive(Default)]
pub struct Anchors(Vec<Held>);

#[expect(dead_code, reason = "they are held to be dropped")]
enum Held {
    Here(OwnedFd),
    Kept(Keeper),
}

impl Anchors {
    /// Opens one on each of `tids` that still runs. `open` must use no descriptor but the one that it makes.
    pub fn add(
        &mut self,
        tids: &[u32],
        open: impl Fn(u32) -> io::Result<OwnedFd> + Copy + Send + 'static,
    ) -> Result<()> {
        if tids.len() <= FEW {
            for tid in tids {
                self.0.extend(unless_gone(open(*tid))?.map(Held::Here));
            }
            return Ok(());
        }
        for share in tids.chunks(descriptors::limit().max(1)).map(<[u32]>::to_vec) {
            let keeper = Keeper::start(move || {
                let mut anchors = Self::default();
                share.chunks(FEW).try_for_each(|tids| anchors.add(tids, open)).map(|()| anchors)
            });
            self.0.push(Held::Kept(keeper?));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn append(&mut self, mut newer: Self) {
        self.0.append(&mut newer.0);
    }
}

impl Drop for Anchors {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// `None` if the thread has exited.
pub fn unless_gone(opened: io::Result<OwnedFd>) -> io::Result<Option<OwnedFd>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        opened => opened.map(Some),
    }
}

/// Dropping it waits until what it holds is closed.
struct Keeper(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Keeper {
    fn start(open: impl FnOnce() -> Result<Anchors> + Send + 'static) -> Result<Self> {
        let ((report, outcome), (release, released)) = (mpsc::channel(), mpsc::channel());
        let keep = move || match take_empty_table().and_then(|()| open()) {
            Ok(_anchors) => drop((report.send(Ok(())), released.recv())),
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("keeper".into()).stack_size(128 << 10).spawn(keep);
        let keeper = Self(Some((release, thread.context("cannot start a thread to hold perf events")?)));
        outcome.recv()?.map(|()| keeper)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((release, thread)) = self.0.take() {
            drop(release);
            let _ = thread.join();
        }
    }
}

fn take_empty_table() -> Result<()> {
    // SAFETY: this closes nothing for other threads. A keeper uses no descriptor of theirs, and hands
    // them none of its own.
    let result = unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    if result < 0 {
        return Err(io::Error::last_os_error()).context("a target with many threads needs `close_range`");
    }
    Ok(())
}
