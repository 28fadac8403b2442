//! The sentences that every format shares: the answer, what puts it in doubt, and what is left out.

mod answer;
mod findings;
mod remarks;
mod site;

pub use answer::*;
pub use findings::*;
pub use heaptrace_profile::units::counted;
pub use remarks::*;
pub use site::*;

pub use crate::words::*;
