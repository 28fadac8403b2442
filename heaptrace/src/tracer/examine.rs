//! Tells what a trace of a process would find, without attaching to it.

use anyhow::{Context, Result};

use super::Options;
use super::files::Files;
use super::process::Process;
use super::start::{check_traceable, find};
use super::verify::check_code;

pub(crate) struct Examination {
    pub command: String,
    pub safety: Result<()>,
    /// Their names and files.
    pub allocators: Result<String>,
    pub warnings: Vec<String>,
}

pub(crate) fn examine(id: u32) -> Result<Examination> {
    let (status, options) = (find(id)?, Options::default());
    let mut process = Process::new(status.pid, 0);
    process.inspect(&mut Files::new(Some(options.pool.clone()))).context("cannot look into it")?;
    let mut files: Vec<_> = process.code.files().collect();
    files.dedup_by_key(|known| known.module.id);
    let with_allocator = files.iter().filter(|known| !known.allocator.names.is_empty());
    let found = with_allocator
        .map(|known| format!("{} in {}", known.allocator.names.join(" and "), known.module.path.display()));
    let mut warnings: Vec<String> = process.blind_spots.iter().cloned().collect();
    for known in files.iter().filter(|known| known.table().leaves_out_most_of(&known.module)) {
        let path = known.module.path.display();
        warnings
            .push(format!("{path} has no unwind table for most of its code, so stacks may end there; install its debug symbols."));
    }
    Ok(Examination {
        safety: check_code(&process),
        allocators: check_traceable(&process, &options).map(|()| found.collect::<Vec<_>>().join(", ")),
        command: format!("{}: {}", process.pid, process.command),
        warnings,
    })
}
