//! Executable files: symbols, unwind rules, debug files and the structures of runtimes.

pub mod code;
mod contents;
pub mod debug_files;
pub mod runtime;
pub mod symbols;
pub mod types;
pub mod unwind;
mod varint;
