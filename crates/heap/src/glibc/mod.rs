//! glibc's allocator, read from outside: arenas, bins and chunks.
//!
//! Nothing here trusts the target. Every pointer is checked before it is followed, every walk ends,
//! and what is wrong is reported as a [`Fault`] that names the place.

mod arena;
mod blocks;
mod code;
mod find;
mod headers;
mod heap;
mod layout;
mod params;
mod regions;
mod resident;
mod salvage;
mod snapshot;
pub(crate) mod statistics;
mod tcache;
#[cfg(test)]
mod tests;

pub(crate) use blocks::Blocks;
pub use find::other_allocator;
pub use heap::{Heap, State};

/// What is wrong with a structure, and where.
type Fault = String;
