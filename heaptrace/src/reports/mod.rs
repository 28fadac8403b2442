//! Reads saved reports, and writes new ones.

pub mod destination;
pub mod input;
pub mod output;
