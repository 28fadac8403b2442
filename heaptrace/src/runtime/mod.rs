//! The runtimes whose own frames heaptrace names.

pub mod python;
