//! The flags of the commands that read a core file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use heaptrace_os::core_file::{Core, Search};

use super::{pids, refuse_if};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "When the core's files have moved")]
pub struct SearchArgs {
    /// The executable that the core came from
    #[arg(long, value_name = "FILE")]
    exe: Option<PathBuf>,
    /// A copy of the process's root directory, or a directory that holds its libraries
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

impl From<SearchArgs> for Search {
    fn from(args: SearchArgs) -> Self {
        Self { exe: args.exe, sysroot: args.sysroot }
    }
}

pub fn open(path: &Path, search: SearchArgs) -> Result<Core> {
    if let Some(remedy) = path.to_str().and_then(pids::lacks_flag) {
        refuse_if!(!path.exists(), "there is no file {}; {remedy}", path.display());
    }
    Core::open(path, search.into())
}
