//! Joins what a module, its debug file and their symbol tables say about its addresses.

use heaptrace_os::elf::Module;
use heaptrace_profile::{Frame, Note};

use super::{Symbol, demangle, dwarf, table};
use crate::contents::has_section;
use crate::debug_files::{self, DebugFile, Reach};
use crate::unwind::{Table, go};

#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    /// Only symbol tables are read, and their names stay mangled.
    pub linker_names: bool,
    pub reach: Reach,
}

pub(super) struct Answer {
    /// The frames of each offset, less their addresses in the target.
    pub stacks: Vec<Vec<Frame>>,
    pub caveat: Option<Note>,
    /// Some frame has no name for want of a symbol table.
    pub is_stripped: bool,
}

/// `offsets` are sorted.
pub(super) fn frames(module: &Module, offsets: &[u64], reading: Reading) -> Answer {
    let intact = module.unchanged();
    let answer = read(module, offsets, intact, reading);
    if intact && !module.unchanged() { read(module, offsets, false, reading) } else { answer }
}

/// Tells each frame that has no name how far into its function it is. Stripping leaves the unwind table.
pub(super) fn place_nameless(module: &Module, stacks: &mut [Vec<Frame>]) {
    let outermost = stacks.iter_mut().filter_map(|frames| frames.last_mut());
    let nameless: Vec<_> = outermost.filter(|frame| frame.function.is_none()).collect();
    if nameless.is_empty() {
        return;
    }
    let table = Table::read(module);
    if module.unchanged() {
        for frame in nameless {
            let into_function = |offset: u64| Some(offset - table.function_at(offset.checked_sub(1)?)?.start);
            frame.function_offset = frame.offset.and_then(into_function);
        }
    }
}

/// A module that is no longer `intact` still has its old build id, which can find a debug file.
fn read(module: &Module, offsets: &[u64], intact: bool, Reading { linker_names, reach }: Reading) -> Answer {
    let has_dwarf = |source: &DebugFile| has_section(&source.file, ".debug_info");
    let own = intact.then(|| module.file.try_clone().ok()).flatten();
    let own = own.map(|file| DebugFile { file, path: module.path.clone() });
    let separate = match &own {
        Some(own) if has_dwarf(own) => Err(None),
        _ => debug_files::search(module, reach),
    };
    let sources: Vec<&DebugFile> = own.iter().chain(&separate).collect();

    let embedded =
        own.as_ref().filter(|_| separate.is_err()).and_then(|own| debug_files::embedded(&own.file));
    let tables: Vec<_> = sources.iter().map(|source| &source.file).chain(&embedded).collect();
    let names = table::look_up(&tables, offsets);
    let source = sources.iter().find(|source| !linker_names && has_dwarf(source));
    let lines = source.map(|source| dwarf::frames(module, source, offsets, reach)).transpose();
    let damage = source.zip(lines.as_ref().err().map(|error| format!("{error:#}")));
    let dwarf::Lines { stacks: mut lines, missing } = lines.ok().flatten().unwrap_or_default();
    lines.resize(offsets.len(), Vec::new());
    let go = (intact && !linker_names).then(|| go::Functions::read(module)).flatten();
    let stacks: Vec<Vec<Frame>> = (offsets.iter().zip(names.symbols).zip(lines))
        .map(|((&offset, symbol), frames)| match go.as_ref().and_then(|go| go.frames(offset)) {
            Some(frames) => join(module, offset, None, frames, linker_names),
            None => join(module, offset, symbol, frames, linker_names),
        })
        .collect();

    let file = module.path.clone();
    let unnamed = stacks.iter().flatten().any(|frame| frame.function.is_none());
    let caveat = if sources.is_empty() {
        Some(Note::Overwritten { file })
    } else if let Some((source, error)) = damage {
        Some(Note::DebugInfoUnusable { file: source.path.clone(), error })
    } else if let Err(Some(stale)) = &separate {
        Some(Note::WrongDebugFile { debug_file: stale.clone(), file })
    } else {
        missing.map(|unit_file| Note::SplitDebugInfoMissing { unit_file, file })
    };
    Answer { stacks, caveat, is_stripped: unnamed && !names.full && !sources.is_empty() }
}

fn join(
    module: &Module,
    offset: u64,
    symbol: Option<Symbol>,
    mut frames: Vec<Frame>,
    linker_names: bool,
) -> Vec<Frame> {
    let mut outermost = frames.pop().unwrap_or_default();
    // The table's name is the public one (`strdup`, not `__GI___strdup`), and has a static function's scope.
    if let Some(Symbol { name, start }) = symbol {
        outermost.function = Some(if linker_names { name } else { demangle(&name).into_owned() });
        outermost.function_offset = Some(offset - start);
    }
    frames.push(outermost);
    for frame in &mut frames {
        frame.module = Some(module.path.to_string_lossy().into_owned());
        frame.build_id.clone_from(&module.build_id);
        frame.offset = Some(offset);
    }
    frames
}
