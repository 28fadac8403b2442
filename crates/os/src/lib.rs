//! Processes, their memory and their cores, as Linux shows them.

pub mod cgroup;
pub mod core_file;
pub mod elf;
pub mod files;
mod machine;
pub mod memory;
pub mod own;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod resident;

// The former paths, until their last users have moved.
pub use own::{cache as huge_pages, cache as prefetch, clock, descriptors, oom_score, pace, scheduling};
pub use process::{command_line, contents};
pub mod remote {
    pub use crate::ptrace::remote::*;
    pub use crate::ptrace::{Busy, as_tracer, retry_while_busy as patiently};
}
pub mod target {
    pub use crate::elf::{self as module, constants};
    pub use crate::files::root;
    pub use crate::own::{privilege, user};
    pub use crate::process::{self, launch, maps};
}
