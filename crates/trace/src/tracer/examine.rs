//! Tells what a trace of a process would find, without attaching to it.

use anyhow::{Context, Result};
use heaptrace_profile::Note;

use super::start::{check_traceable, find};
use super::{CallSource, Mode, Pool};
use crate::gate;
use crate::recording::{Files, Process};
use crate::source::bpf::host;
use crate::source::gates;
use crate::source::uprobes::check_code;

pub struct Examination {
    pub command: String,
    pub safety: Result<()>,
    /// Why `--fast` could not patch it.
    pub patching: Result<()>,
    /// Their names and files.
    pub allocators: Result<String>,
    pub caveats: Vec<Note>,
}

pub fn examine(id: u32) -> Result<Examination> {
    let (mut process, mode) =
        (Process::new(find(id)?.pid, 0), Mode::live_blocks(CallSource::probes(None), None));
    process.inspect(&mut Files::new(Some(Pool::default()))).context("cannot look into it")?;
    let mut files: Vec<_> = process.code.files().collect();
    files.dedup_by_key(|file| file.module.id);
    let with_allocator = files.iter().filter(|file| !file.allocator.names.is_empty());
    let found = with_allocator
        .map(|file| format!("{} in {}", file.allocator.names.join(" and "), file.module.path.display()));
    let untabled = files.iter().filter(|file| file.table().leaves_out_most_of(&file.module));
    let untabled = untabled.map(|file| Note::NoUnwindTable { file: file.module.path.clone() });
    let caveats = process.caveats.iter().cloned().chain(untabled).collect();
    Ok(Examination {
        safety: match gate::survey_if_gated(process.pid)? {
            // A trace would first remove the patches of one that was killed.
            Some(survey) if survey.is_patched() => survey.claim_all().map(drop),
            _ => check_code(&process),
        },
        patching: match host::check() {
            Err(error) if !gate::recorder::IS_SUPPORTED => Err(error.into()),
            probes => gates::check(&process, probes.is_err()),
        },
        allocators: check_traceable(&process, &mode).map(|()| found.collect::<Vec<_>>().join(", ")),
        command: format!("{}: {}", process.pid, process.command),
        caveats,
    })
}
