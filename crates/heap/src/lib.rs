//! Reads the heaps of allocators and runtimes, and takes a census of their objects.

pub mod arenas;
pub mod census;
pub mod glibc;
pub mod jemalloc;
mod names;
pub mod native;
pub mod words;
mod work;

pub use names::Names;
pub use work::Progress;
