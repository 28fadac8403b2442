//! The resident memory of running processes, by kind. Nothing here stops a process or writes to it.

mod monitor;
mod reader;
mod sites;
mod smaps;

use heaptrace_profile::reading::Counters;

pub use self::monitor::Monitor;
pub use self::reader::{Detail, Reader};
pub use self::sites::join;
pub(crate) use self::smaps::is_memfd;
pub use self::smaps::{Runs, split};
use crate::memory::pages;
use crate::process::Sizes;
use crate::procfs::Proc;

/// `None` once the process has given up its memory, or has been killed: the kernel may then take that before it exits.
pub fn counters(pid: u32) -> Option<Counters> {
    let status = Proc::live(pid)?.status().ok().filter(|it| !it.is_killed)?;
    let Sizes { anonymous, files, shared, swapped, .. } = status.sizes;
    let shared = if shared == 0 { 0 } else { shared.saturating_sub(pages::agent_bytes(pid)?) };
    Some(Counters { anonymous, files, shared, swapped }).filter(|it| it.bytes() > 0)
}
