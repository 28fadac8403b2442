//! Separate debug files.

pub use crate::debug_files::{DebugFile, find};
