//! Processes, their memory and their cores, as Linux shows them.

pub mod clock;
pub mod command_line;
pub mod contents;
pub mod descriptors;
pub mod files;
pub mod huge_pages;
pub mod memory;
pub mod oom_score;
pub mod pace;
pub mod prefetch;
pub mod remote;
pub mod scheduling;
pub mod target;
