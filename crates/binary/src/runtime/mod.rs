//! The runtimes whose own frames heaptrace names. `docs/runtimes.md` has the method.

pub mod go;
pub mod heaps;
pub mod hotspot;
pub mod jit;
pub mod own_heaps;
pub mod peek;
pub mod python;
pub mod v8;
