//! What a heap holds, told from its memory alone: the commonest words, and the blocks by type.

mod names;
pub mod objects;
pub mod words;
mod work;

pub use names::Names;
pub use work::Progress;
