//! glibc's allocator, read from outside: arenas, bins and chunks.
//!
//! Nothing here trusts the target. Every pointer is checked before it is followed, every walk ends,
//! and what is wrong is reported as a [`Fault`] that names the place.

mod arena;
mod find;
mod headers;
mod heap;
mod layout;
mod params;
mod regions;
mod tcache;

pub(crate) use heap::{Chunk, Heap, State};

/// What is wrong with a structure, and where.
type Fault = String;
