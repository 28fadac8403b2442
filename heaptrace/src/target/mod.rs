//! Processes, their mappings, and the ELF files behind them.

pub mod maps;
pub mod module;
