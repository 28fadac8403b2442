//! Processes, their mappings, and the ELF files behind them.

pub mod constants;
pub mod launch;
pub mod maps;
pub mod module;
pub mod privilege;
pub mod process;
pub mod root;
pub mod user;
