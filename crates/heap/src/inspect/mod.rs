//! The resident memory of running processes, by kind. Nothing here stops a process or writes to it.

mod change;
mod mappings;
mod reader;
mod reading;
mod sites;
mod vitals;

use std::collections::BTreeMap;

pub use self::change::between;
pub use self::reader::Reader;
pub use self::reading::{Counters, Reading};
pub use self::sites::join;
pub use self::vitals::Vitals;

/// By pid.
pub type Readings = BTreeMap<u32, Reading>;
