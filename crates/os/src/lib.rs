//! Processes, their memory and their cores, as Linux shows them.

pub mod cgroup;
pub mod core_file;
pub mod elf;
pub mod files;
pub mod inventory;
mod machine;
pub mod memory;
pub mod own;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod resident;
