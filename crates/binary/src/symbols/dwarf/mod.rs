//! Files, lines and inlined calls. addr2line parses them, and opens no file: it gets the checked ones from here.

mod sections;
mod split;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult};
use anyhow::{Context, Result, anyhow, bail, ensure};
use heaptrace_os::elf::Module;
use heaptrace_os::own::available::room;
use heaptrace_profile::Frame;
use object::Object;

use self::sections::{Bytes, Dwarf, NO_ROOM, Store};
use self::split::SplitUnits;
use super::demangle;
use crate::debug_files::{self, DebugFile, Reach};

/// The lookup of one address can parse a whole unit.
const FOR_A_UNIT: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct Lines {
    /// For each return address its frames, innermost first; perhaps none.
    pub stacks: Vec<Vec<Frame>>,
    /// A `.dwo` file that some of them needed.
    pub missing: Option<PathBuf>,
}

/// One damaged unit fails all the addresses, since it leaves the rest in doubt.
pub(super) fn frames(
    module: &Module,
    source: &DebugFile,
    return_addresses: &[u64],
    reach: Reach,
) -> Result<Lines> {
    let read = || {
        let store = Store::default();
        let context = addr2line::Context::from_dwarf(open(module, source, reach, &store)?)?;
        let mut split = SplitUnits::new(module, &store);
        let frames_at = |address: &u64| {
            ensure!(room() >= FOR_A_UNIT, NO_ROOM);
            address.checked_sub(1).map_or(Ok(Vec::new()), |call| look_up(&context, call, &mut split))
        };
        let stacks = return_addresses.iter().map(frames_at).collect::<Result<_>>()?;
        Ok(Lines { stacks, missing: split.missing })
    };
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(anyhow!("its reader failed")))
}

fn open<'a>(module: &Module, source: &DebugFile, reach: Reach, store: &'a Store) -> Result<Dwarf<'a>> {
    let sections = store.map(&source.file)?;
    let mut dwarf = sections.dwarf()?;
    match sections.elf.gnu_debugaltlink()? {
        Some((link, id)) => {
            let link = Path::new(OsStr::from_bytes(link));
            let shared = debug_files::dwz_file(module, source, link, &hex::encode(id), reach)
                .with_context(|| format!("its dwz file {} is missing or of another build", link.display()))?;
            dwarf.set_sup(store.map(&shared)?.dwarf()?);
        }
        None if sections.elf.section_by_name(".debug_sup").is_some() => bail!(".debug_sup is not supported"),
        None => {}
    }
    // addr2line would pass over a damaged unit without a word.
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        dwarf.unit(header)?;
    }
    Ok(dwarf)
}

fn look_up<'a>(
    context: &addr2line::Context<Bytes<'a>>,
    call: u64,
    split: &mut SplitUnits<'a>,
) -> Result<Vec<Frame>> {
    let mut lookup = context.find_frames(call);
    let mut found = loop {
        match lookup {
            LookupResult::Output(found) => break found?,
            LookupResult::Load { load, continuation } => {
                lookup = continuation.resume(split.load(&load).map(Arc::new))
            }
        }
    };
    let mut frames = Vec::new();
    while let Some(addr2line::Frame { function, location, dw_die_offset }) = found.next()? {
        let name = function.map(|it| it.name.to_string_lossy()).filter(|name| !name.is_empty());
        let file = location.as_ref().and_then(|it| it.file);
        let frame = Frame {
            function: name.map(|name| demangle(&name).into_owned()),
            file: file.map(|file| Path::new(file).components().collect::<PathBuf>().to_string_lossy().into()),
            line: location.and_then(|it| it.line).filter(|&line| line != 0),
            inlined: true,
            ..Frame::default()
        };
        // Without its .dwo, a line of the standard library would make the function that inlined it pass for a part of
        // that library.
        let lacks_inlined_calls = dw_die_offset.is_none() && split.missing.is_some();
        if !(lacks_inlined_calls && frame.has_standard_source()) {
            frames.push(frame);
        }
    }
    if let Some(outermost) = frames.last_mut() {
        outermost.inlined = false;
    }
    Ok(frames)
}
