//! Reads the heaps of allocators and runtimes, and takes a census of their objects.

mod allocator;
pub mod arenas;
mod bitmap;
mod census;
pub mod glibc;
pub mod go;
pub mod holders;
mod java;
mod javascript;
pub mod jemalloc;
mod managed;
mod memo;
mod names;
mod native;
mod python;
pub mod reachability;
mod reader;
mod text;
pub mod words;
mod work;

pub use names::Names;
pub use work::Progress;
