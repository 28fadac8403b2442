//! Names the frames of a saved profile, from debug files that the trace did not have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use heaptrace_os::elf::Module;
use heaptrace_profile::{Frame, GroupBy, Note, Profile};

use super::file::{self, Reading};
use super::{Symbolizer, release_freed_memory};
use crate::debug_files::{self, Reach, debuginfod};

/// The frames of each return address, by build id and offset.
type Names = HashMap<String, HashMap<u64, Vec<Frame>>>;

/// Gives names, lines and inlined calls to the frames that have no line. Profiles that will be compared
/// must be named together. The first gets the notes on what went wrong.
pub fn name(profiles: &mut [&mut Profile]) {
    let mut wanted: BTreeMap<&str, (&str, BTreeSet<u64>)> = BTreeMap::new();
    for frame in profiles.iter().flat_map(|profile| distinct_frames(profile)) {
        if let (Some((id, offset)), Some(module)) = (unplaced(frame), &frame.module) {
            wanted.entry(id).or_insert((module, BTreeSet::new())).1.insert(offset);
        }
    }
    let (mut names, mut notes) = (Names::default(), Symbolizer::default());
    for (id, (path, offsets)) in wanted {
        let (path, offsets) = (Path::new(path), Vec::from_iter(offsets));
        let caveat = match debug_files::of_build(id, path) {
            Ok(found) => {
                // A debug file has its module's addresses, and all of its symbols.
                let Ok(module) = Module::new(found.file, path.into(), None) else { continue };
                let answer =
                    file::frames(&module, &offsets, Reading { linker_names: false, reach: Reach::Servers });
                release_freed_memory();
                names.insert(id.into(), offsets.into_iter().zip(answer.stacks).collect());
                match answer.caveat {
                    Some(Note::DebugInfoUnusable { error, .. }) => {
                        Some(Note::DebugInfoUnusable { file: found.path, error })
                    }
                    caveat => caveat.filter(|it| matches!(it, Note::SplitDebugInfoMissing { .. })),
                }
            }
            Err(stale) => stale.map(|debug_file| Note::WrongDebugFile { debug_file, file: path.into() }),
        };
        if let Some(caveat) = caveat {
            notes.note(path, Some(id), caveat);
        }
    }
    for profile in profiles.iter_mut() {
        apply(profile, &names);
    }
    if let Some(profile) = profiles.first_mut() {
        let mut notes = notes.warnings();
        notes.extend(debuginfod::caveats());
        notes.retain(|note| !profile.notes.contains(note));
        profile.notes.extend(notes);
    }
}

fn distinct_frames(profile: &Profile) -> impl Iterator<Item = &Frame> {
    let mut seen = HashSet::default();
    let frames = profile.sites.iter().flat_map(|site| &site.frames);
    frames.filter(move |frame| seen.insert(Arc::as_ptr(frame))).map(|frame| &**frame)
}

/// The build id and the offset of a frame that no debug information has described.
fn unplaced(frame: &Frame) -> Option<(&str, u64)> {
    frame.build_id.as_deref().zip(frame.offset).filter(|_| frame.file.is_none() && !frame.inlined)
}

fn apply(profile: &mut Profile, names: &Names) {
    let mut renamed: HashMap<Arc<Frame>, Vec<Arc<Frame>>> = HashMap::default();
    let mut rename = |saved: &Arc<Frame>| {
        let (id, offset) = unplaced(saved)?;
        let found = names.get(id)?.get(&offset)?;
        Some(renamed.entry(saved.clone()).or_insert_with(|| join(saved, found)).clone())
    };
    let mut has_merged_blindly = false;
    for site in &mut profile.sites {
        let mut frames = Vec::with_capacity(site.frames.len());
        for call in site.frames.split_inclusive(|frame| !frame.inlined) {
            match (call, call.first().and_then(&mut rename)) {
                ([_], Some(named)) => frames.extend(named),
                _ => frames.extend_from_slice(call),
            }
        }
        has_merged_blindly |= site.merged.is_some() && frames != site.frames;
        site.frames = frames;
    }
    let highlights = &mut profile.view.highlights;
    let highlights =
        [&mut highlights.growing, &mut highlights.grew, &mut highlights.peak, &mut highlights.temporary];
    for caller in highlights.into_iter().flatten().filter_map(|highlight| highlight.caller.as_mut()) {
        if let Some(outermost) = rename(caller).and_then(|mut frames| frames.pop()) {
            // The figure may be that of several calls in the function.
            *caller = Arc::new(Frame { line: None, function_offset: None, ..Frame::clone(&outermost) });
        }
    }
    if renamed.iter().all(|(saved, named)| named == std::slice::from_ref(saved)) {
        return;
    }
    // They are about the names that the trace had.
    let overwritten = |frame: &Arc<Frame>| Some(Note::Overwritten { file: frame.module.as_ref()?.into() });
    let outdated: BTreeSet<_> = renamed.keys().filter_map(overwritten).collect();
    profile.notes.retain(|note| !note.is_on_fetching() && !outdated.contains(note));
    renew_stripped_note(profile);
    if has_merged_blindly && profile.view.group_by == GroupBy::Caller {
        profile.notes.push(Note::MergedBeforeNaming);
    }
}

/// What was found, where the target had it. A name that was saved stays unless there is a new one.
fn join(saved: &Frame, found: &[Frame]) -> Vec<Arc<Frame>> {
    let placed = |frame: &Frame| {
        let mut frame = Frame { module: saved.module.clone(), address: saved.address, ..frame.clone() };
        if !frame.inlined {
            frame.function = frame.function.or(saved.function.clone());
            frame.function_offset = frame.function_offset.or(saved.function_offset);
        }
        Arc::new(frame)
    };
    found.iter().map(placed).collect()
}

/// Leaves the note on stripped files only for those whose frames still lack names.
fn renew_stripped_note(profile: &mut Profile) {
    let Some(at) = profile.notes.iter().position(|note| matches!(note, Note::Stripped(_))) else { return };
    profile.notes.remove(at);
    let (mut nameless, mut with_lines) = (BTreeSet::new(), BTreeSet::new());
    for frame in distinct_frames(profile).filter(|frame| frame.offset.is_some()) {
        let module = frame.module.as_deref().map(|path| (path, &frame.build_id));
        nameless.extend(module.filter(|_| frame.function.is_none()));
        with_lines.extend(module.filter(|_| frame.file.is_some()));
    }
    let files: BTreeSet<_> = nameless.difference(&with_lines).map(|(path, _)| PathBuf::from(path)).collect();
    if !files.is_empty() {
        profile.notes.insert(at, Note::Stripped(files));
    }
}
