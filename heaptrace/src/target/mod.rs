//! Processes, their mappings, and the ELF files behind them.

pub(crate) mod constants;
pub(crate) mod launch;
pub mod maps;
pub mod module;
pub(crate) mod privilege;
pub(crate) mod process;
pub(crate) mod root;
pub(crate) mod user;
