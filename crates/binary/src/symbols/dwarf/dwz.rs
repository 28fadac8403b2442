//! Names the inlined calls whose declarations `dwz` moved to a shared file. blazesym finds such calls and
//! their lines, but does not follow the reference to their names.

use std::borrow::Cow;
use std::fs::File;

use anyhow::{Context, Result};
use gimli::{AttributeValue, DwarfSections, EndianSlice, RunTimeEndian, SectionId, UnitOffset, UnitRef};
use heaptrace_profile::Frame;
use object::{Object, ObjectSection, ReadCache};

use crate::contents::{decompressed, reader};
use crate::symbols::{calls_within, demangle};

type Bytes<'a> = EndianSlice<'a, RunTimeEndian>;
type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;

/// An inlined call refers to a definition, and that to a declaration; only damage goes on for long.
const MAX_REFERENCES: usize = 8;

/// Fills in the missing names of `stacks`, which has the frames of each of the sorted `return_addresses`.
pub(super) fn name_inlined(
    debug: &File,
    shared: &File,
    return_addresses: &[u64],
    stacks: &mut [Vec<Frame>],
) -> Result<()> {
    let lacks_a_name =
        |frames: &Vec<Frame>| frames.iter().any(|frame| frame.inlined && frame.function.is_none());
    let (addresses, stacks): (Vec<u64>, Vec<_>) =
        return_addresses.iter().zip(stacks).filter(|(_, frames)| lacks_a_name(frames)).unzip();
    if addresses.is_empty() {
        return Ok(());
    }
    let (debug, shared) = reader(debug).zip(reader(shared)).context("it cannot be opened")?;
    let ((sections, endian), (shared, _)) = (load(&debug)?, load(&shared)?);
    let dwarf = sections.borrow_with_sup(Some(&shared), |section| EndianSlice::new(section, endian));
    for (frames, names) in stacks.into_iter().zip(inlined_names(&dwarf, &addresses)?) {
        if names.len() + 1 == frames.len() {
            for (frame, name) in frames.iter_mut().zip(names.into_iter().rev()) {
                frame.function = frame.function.take().or(name);
            }
        }
    }
    Ok(())
}

fn load(file: &ReadCache<File>) -> Result<(DwarfSections<Cow<'_, [u8]>>, RunTimeEndian)> {
    let elf = object::File::parse(file)?;
    let sections = DwarfSections::load(|id| {
        let wanted = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists | SectionId::DebugMacro);
        let section = elf.section_by_name(id.name()).filter(|_| wanted);
        section.map_or(Ok(Cow::default()), |section| decompressed(section.compressed_data()?))
    })?;
    Ok((sections, if elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big }))
}

/// For each return address, the names of the inlined calls around it, outermost first.
fn inlined_names(dwarf: &Dwarf, return_addresses: &[u64]) -> Result<Vec<Vec<Option<String>>>> {
    let covered = |mut ranges: gimli::RangeIter<Bytes>| {
        let mut calls = Vec::new();
        while let Some(range) = ranges.next()? {
            calls.extend(calls_within(return_addresses, range.begin, range.end.saturating_sub(range.begin)));
        }
        gimli::Result::Ok(calls)
    };
    let mut names = vec![Vec::new(); return_addresses.len()];
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let unit = unit.unit_ref(dwarf);
        // Every unit that has a copy of a function claims the one that the linker kept; the first decides.
        let mut open = covered(unit.unit_ranges()?)?;
        open.retain(|&call| names[call].is_empty());
        let mut entries = unit.entries();
        while !open.is_empty()
            && let Some(entry) = entries.next_dfs()?
        {
            if entry.tag() == gimli::DW_TAG_inlined_subroutine {
                for call in covered(unit.die_ranges(entry)?)?.into_iter().filter(|call| open.contains(call)) {
                    names[call].push(name(unit, entry.offset(), MAX_REFERENCES));
                }
            }
        }
    }
    Ok(names)
}

fn name(unit: UnitRef<Bytes>, offset: UnitOffset, references: usize) -> Option<String> {
    let (entry, references) = (unit.entry(offset).ok()?, references.checked_sub(1)?);
    let first_of = |attributes: &[gimli::DwAt]| attributes.iter().find_map(|&name| entry.attr_value(name));
    if let Some(name) =
        first_of(&[gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name, gimli::DW_AT_name])
    {
        return Some(demangle(&unit.attr_string(name).ok()?.to_string_lossy()).into_owned());
    }
    let (dwarf, offset) = match first_of(&[gimli::DW_AT_abstract_origin, gimli::DW_AT_specification])? {
        AttributeValue::UnitRef(offset) => return name(unit, offset, references),
        AttributeValue::DebugInfoRef(offset) => (unit.dwarf, offset),
        AttributeValue::DebugInfoRefSup(offset) => (unit.dwarf.sup()?, offset),
        _ => return None,
    };
    let mut headers = dwarf.units();
    while let Some(header) = headers.next().ok()? {
        if let Some(offset) = offset.to_unit_offset(&header) {
            return name(dwarf.unit(header).ok()?.unit_ref(dwarf), offset, references);
        }
    }
    None
}
