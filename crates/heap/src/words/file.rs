//! Opens a file for counting: as a core's memory if it is a usable core, else as plain bytes.

use std::path::Path;

use anyhow::{Result, anyhow};
use heaptrace_os::core_file::{Core, Input, Search};

use super::{Window, Words};
use crate::Names;

pub enum ScannedFile {
    Core(Box<Core>),
    Plain(Input),
}

impl ScannedFile {
    /// Of a stream, only as much is kept as `window` needs. `raw` leaves it compressed.
    pub fn input(path: &Path, window: Window, raw: bool) -> Result<Input> {
        let wanted = window.limit.map(|words| words.saturating_mul(8).saturating_add(window.offset));
        let input = Input::open_raw(path, wanted)?;
        if raw {
            Ok(input)
        } else {
            input.unpacked().map_err(|error| anyhow!("{error:#}, or scan it with --raw"))
        }
    }

    /// `raw` takes even a core for plain bytes.
    pub fn new(mut input: Input, search: Search, raw: bool) -> Result<Self> {
        match Core::probe(&input).filter(|_| !raw) {
            Some(true) => return Ok(Self::Core(Core::new(input, search)?.into())),
            Some(false) => input
                .warnings
                .push("the core is truncated or corrupt in its headers, so it is read as plain bytes".into()),
            None => {}
        }
        Ok(Self::Plain(input))
    }

    pub fn words(&self, window: Window) -> Words<'_> {
        match self {
            Self::Core(core) => Words::of_core(core, window),
            Self::Plain(input) => Words::of_file(input, window),
        }
    }

    pub fn names(&self) -> Option<Names<'_>> {
        match self {
            Self::Core(core) => Some(Names::new(&**core)),
            Self::Plain(_) => None,
        }
    }

    /// Looking up names can add to them.
    pub fn warnings(&self) -> Vec<String> {
        match self {
            Self::Core(core) => core.warnings(),
            Self::Plain(input) => input.warnings.clone(),
        }
    }
}
