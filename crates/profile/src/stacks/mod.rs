//! What a frame is called, whose code it is, and which frame of a stack is its caller.

pub mod frame;
pub mod languages;
pub mod python;
mod rust;
pub mod wrappers;
