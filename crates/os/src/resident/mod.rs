//! The resident memory of running processes, by kind. Nothing here stops a process or writes to it.

mod monitor;
mod reader;
mod sites;
mod smaps;

use heaptrace_profile::reading::Counters;
use heaptrace_profile::units::parse_size;

pub use self::monitor::Monitor;
pub use self::reader::{Detail, Reader};
pub use self::sites::join;
pub use self::smaps::{Runs, split};
use crate::memory::pages;
use crate::process::live_directory;

/// `None` once the process has given up its memory.
pub fn counters(pid: u32) -> Option<Counters> {
    let status = std::fs::read(live_directory(pid)?.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| parse_size(status.lines().find_map(|line| line.strip_prefix(name))?).ok();
    let (anonymous, files, shared) = (field("RssAnon:")?, field("RssFile:")?, field("RssShmem:")?);
    let shared = if shared == 0 { 0 } else { shared.saturating_sub(pages::agent_bytes(pid)?) };
    Some(Counters { anonymous, files, shared, swapped: field("VmSwap:")? }).filter(|it| it.bytes() > 0)
}
