//! The runtimes whose own frames heaptrace names. `docs/runtimes.md` has the method.

pub mod go;
pub mod heaps;
mod hotspot;
pub mod jit;
pub mod own_heaps;
mod peek;
pub mod python;
mod v8;
