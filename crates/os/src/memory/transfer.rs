//! Copies bytes out of a running process without making it any larger.
//!
//! `process_vm_readv` is the quick way, but it pins each page, and the kernel first gives the process its own copy of a
//! page that it shares since a fork. `/proc/PID/mem` does not pin, so such a process is read through that.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use heaptrace_profile::units::parse_size;

use crate::process::maps::Mapping;

/// A process that runs may fork, so it is looked at again after this long.
const TRUSTED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Transfer(Mutex<Option<(Instant, Way)>>);

#[derive(Clone)]
enum Way {
    Pinning,
    Through(Arc<File>),
}

impl Transfer {
    /// Looks anew whether the process shares pages. That takes a walk over them, so do it before a stop.
    pub fn prepare(&self, thread: u32) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) =
            Way::choose(thread).ok().map(|way| (Instant::now(), way));
    }

    fn way(&self, thread: u32, is_stopped: bool) -> io::Result<Way> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &*known {
            Some((since, way))
                if is_stopped || matches!(way, Way::Through(_)) || since.elapsed() < TRUSTED =>
            {
                Ok(way.clone())
            }
            _ => Way::choose(thread).inspect(|way| *known = Some((Instant::now(), way.clone()))),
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
        let Way::Through(memory) = self.way(thread, is_stopped)? else {
            return pinning(thread, pieces, buffer);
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
                    false => pinning(thread, &[(address, part.len())], part),
                };
                match moved {
                    Ok(moved @ 1..) => done += moved,
                    _ => return Ok(done),
                }
            }
        }
        Ok(done)
    }

    /// The process may have run another program, whose memory the file that is open does not show.
    pub fn reopen(&self, thread: u32) {
        if let Some((_, Way::Through(file))) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner)
            && let Ok(again) = File::open(format!("/proc/{thread}/mem"))
        {
            *file = again.into();
        }
    }
}

impl Way {
    fn choose(thread: u32) -> io::Result<Self> {
        // Kernels that lack these figures do not copy a pinned page either.
        let sums = std::fs::read_to_string(format!("/proc/{thread}/smaps_rollup")).unwrap_or_default();
        let field = |name| parse_size(sums.lines().find_map(|line| line.strip_prefix(name))?).ok();
        match field("Anonymous:").zip(field("Pss_Anon:")) {
            Some((all, share)) if share < all => {
                Ok(Self::Through(File::open(format!("/proc/{thread}/mem"))?.into()))
            }
            _ => Ok(Self::Pinning),
        }
    }
}

pub(crate) fn pinning(thread: u32, pieces: &[(u64, usize)], buffer: &mut [u8]) -> io::Result<usize> {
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
