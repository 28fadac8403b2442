//! Copies bytes out of a running process without making it any larger.
//!
//! `process_vm_readv` is the quick way, but it pins each page, and the kernel first gives the process its own copy of a
//! page that it shares since a fork. `/proc/PID/mem` does not pin, so such a process is read through that.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::process::maps::Mapping;
use crate::procfs::{Proc, number_after};

/// A process that runs may fork, so it is looked at again after this long.
const TRUSTED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Transfer(Mutex<Option<(Instant, Method)>>);

#[derive(Clone)]
enum Method {
    Readv,
    MemFile(Arc<File>),
}

impl Transfer {
    fn known(&self) -> MutexGuard<'_, Option<(Instant, Method)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks anew whether the process shares pages. That takes a walk over them, so do it before a stop.
    pub fn prepare(&self, thread: u32) {
        *self.known() = Method::choose(thread).ok().map(|method| (Instant::now(), method));
    }

    fn method(&self, thread: u32, is_stopped: bool) -> io::Result<Method> {
        let mut known = self.known();
        match &*known {
            Some((since, method))
                if is_stopped || matches!(method, Method::MemFile(_)) || since.elapsed() < TRUSTED =>
            {
                Ok(method.clone())
            }
            _ => Method::choose(thread).inspect(|method| *known = Some((Instant::now(), method.clone()))),
        }
    }

    /// Reads pieces into `buffer`, back to back, up to the first unreadable page.
    pub fn read(
        &self,
        thread: u32,
        is_stopped: bool,
        mappings: &[Mapping],
        pieces: &[(u64, usize)],
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let Method::MemFile(memory) = self.method(thread, is_stopped)? else {
            return readv(thread, pieces, buffer);
        };
        let mut done = 0;
        for &(start, length) in pieces {
            let (first, last) = (done, (done + length).min(buffer.len()));
            while done < last {
                let address = start.saturating_add((done - first) as u64);
                let next = mappings.get(mappings.partition_point(|it| it.end <= address));
                let within = next.filter(|it| it.start <= address);
                let border = within.map(|it| it.end).or(next.map(|it| it.start)).unwrap_or(u64::MAX);
                let room = usize::try_from(border - address)
                    .map_or(last, |room| last.min(done.saturating_add(room)));
                let part = &mut buffer[done..room];
                // The file would also read what the process itself may not, and a device's memory.
                let is_plain = |it: &Mapping| {
                    it.readable
                        && !it.shared
                        && (it.inode == 0 || it.writable)
                        && !it.path.starts_with("/dev")
                };
                let moved = match within.is_some_and(is_plain) {
                    true => memory.read_at(part, address),
                    false => readv(thread, &[(address, part.len())], part),
                };
                match moved {
                    Ok(moved @ 1..) => done += moved,
                    _ => return Ok(done),
                }
            }
        }
        Ok(done)
    }

    /// Fails if the process shares pages and its file of memory may not be opened.
    pub fn check(thread: u32) -> io::Result<()> {
        Proc::of(thread).memory().map(drop).or_else(|_| Method::choose(thread).map(drop))
    }

    /// The process may have run another program, whose memory the file that is open does not show.
    pub fn reopen(&self, thread: u32) {
        if let Some((_, Method::MemFile(file))) = &mut *self.known()
            && let Ok(again) = Proc::of(thread).memory()
        {
            *file = again.into();
        }
    }
}

impl Method {
    fn choose(thread: u32) -> io::Result<Self> {
        // Kernels that lack these figures do not copy a pinned page either.
        let sums = Proc::of(thread).text("smaps_rollup");
        match number_after(&sums, "Anonymous:").zip(number_after(&sums, "Pss_Anon:")) {
            Some((all, share)) if share < all => Ok(Self::MemFile(Proc::of(thread).memory()?.into())),
            _ => Ok(Self::Readv),
        }
    }
}

pub(crate) fn readv(thread: u32, pieces: &[(u64, usize)], buffer: &mut [u8]) -> io::Result<usize> {
    let piece = |&(address, length): &(u64, usize)| {
        Some(libc::iovec { iov_base: usize::try_from(address).ok()? as *mut _, iov_len: length })
    };
    let remote: Vec<libc::iovec> = pieces.iter().map_while(piece).collect();
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`; the other addresses are the target's.
    let done = unsafe {
        libc::process_vm_readv(thread as libc::pid_t, &local, 1, remote.as_ptr(), remote.len() as _, 0)
    };
    usize::try_from(done).map_err(|_| io::Error::last_os_error())
}
