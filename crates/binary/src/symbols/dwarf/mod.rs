//! Files, lines and inlined calls, read by blazesym. No other module uses it, and all that works around it is here:
//!
//! - It follows a file's links to other files, in our own root and whatever they lead to. So [`open`] gives it
//!   a private folder that holds the checked files under the names that it tries first.
//! - It prefers a debug link to a file's own information: [`without_debug_link`].
//! - It guesses a name from the nearest symbol: [`convert`] drops those.
//! - It does not name inlined calls that are declared in a shared file: [`dwz`].
//! - [`frames`] turns a panic on damaged input into an error.

mod dwz;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use blazesym::helper::ElfResolver;
use blazesym::symbolize::{CodeInfo, FindSymOpts, ResolvedSym, Symbolize};
use heaptrace_os::elf::Module;
use heaptrace_os::own::available::room;
use heaptrace_os::procfs::fd_path;
use heaptrace_profile::Frame;
use object::{CompressionFormat, Object, ObjectSection};

use super::demangle;
use crate::contents::reader;
use crate::debug_files::{self, DebugFile, Reach};

/// blazesym does not look up shorter build ids.
const MIN_BUILD_ID: usize = 8;
/// The lookup of one address can parse a whole unit.
const FOR_A_UNIT: u64 = 2 << 20;
const NO_ROOM: &str = "too little memory is left under heaptrace's limit to read it";

/// For each return address, the frames that `source` gives it, innermost first; perhaps none.
/// One damaged unit fails them all, since it leaves the rest in doubt.
pub(super) fn frames(
    module: &Module,
    source: &DebugFile,
    return_addresses: &[u64],
    reach: Reach,
) -> Result<Vec<Vec<Frame>>> {
    let read = || {
        let (resolver, shared) = open(module, source, reach)?;
        let frames_at = |address: &u64| {
            ensure!(room() >= FOR_A_UNIT, NO_ROOM);
            let Some(call) = address.checked_sub(1) else { return Ok(Vec::new()) };
            Ok(resolver.find_sym(call, &FindSymOpts::CodeInfoAndInlined)?.map(convert).unwrap_or_default())
        };
        let mut stacks = return_addresses.iter().map(frames_at).collect::<Result<Vec<_>>>()?;
        drop(resolver);
        if let Some(shared) = shared {
            dwz::name_inlined(&source.file, &shared, return_addresses, &mut stacks)?;
        }
        Ok(stacks)
    };
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(anyhow!("its reader failed")))
}

/// Also gives the dwz file, if `source` has one.
fn open(module: &Module, source: &DebugFile, reach: Reach) -> Result<(ElfResolver, Option<File>)> {
    let reader = reader(&source.file).context("it cannot be opened")?;
    let elf = object::File::parse(&reader)?;
    ensure!(bytes_to_open(&elf) <= room() / 2, NO_ROOM);
    let shared = match elf.gnu_debugaltlink()? {
        Some((link, id)) => {
            ensure!(id.len() >= MIN_BUILD_ID, "its link to a dwz file is damaged");
            let (link, id) = (Path::new(OsStr::from_bytes(link)), hex::encode(id));
            let file = debug_files::dwz_file(module, source, link, &id, reach)
                .with_context(|| format!("its dwz file {} is missing or of another build", link.display()))?;
            Some((file, id))
        }
        None if elf.section_by_name(".debug_sup").is_some() => bail!(".debug_sup is not supported"),
        None => None,
    };
    let unlinked = without_debug_link(&source.file, &elf).context("no temporary copy of it could be made")?;
    let path = fd_path(unlinked.as_ref().unwrap_or(&source.file));
    let package = debug_files::package(module);
    if shared.is_none() && package.is_none() {
        return Ok((ElfResolver::open_with_debug_dirs(path, None::<&Path>)?, None));
    }

    let folder = tempfile::tempdir().context("no temporary folder could be made")?;
    let folder = folder.path();
    symlink(path, folder.join("module"))?;
    if let Some(package) = &package {
        symlink(fd_path(package), folder.join("module.dwp"))?;
    }
    if let Some((file, id)) = &shared {
        let dir = folder.join(".build-id").join(&id[..2]);
        std::fs::create_dir_all(&dir)?;
        symlink(fd_path(file), dir.join(format!("{}.debug", &id[2..])))?;
    }
    Ok((ElfResolver::open_with_debug_dirs(folder.join("module"), [folder])?, shared.map(|(file, _)| file)))
}

/// Compressed sections are unpacked whole. Others are mapped, and their indexes take a fraction of their size.
fn bytes_to_open<'a>(elf: &object::File<'a, impl object::ReadRef<'a>>) -> u64 {
    let is_debug = |name: &str| name.starts_with(".debug_") || name.starts_with(".zdebug_");
    let sections = elf.sections().filter(|section| section.name().is_ok_and(is_debug));
    let ranges = sections.filter_map(|section| section.compressed_file_range().ok());
    ranges
        .map(|range| range.uncompressed_size / if range.format == CompressionFormat::None { 8 } else { 1 })
        .fold(0, u64::saturating_add)
}

/// blazesym prefers a `.gnu_debuglink` to a file's own debug information. Few files have both; this gives
/// a nameless copy of such a file, in which the section has another name.
fn without_debug_link<'a>(
    file: &File,
    elf: &object::File<'a, impl object::ReadRef<'a>>,
) -> Result<Option<File>> {
    const NAME: &str = ".gnu_debuglink";
    if elf.section_by_name(NAME).is_none() {
        return Ok(None);
    }
    let names = elf.section_by_name(".shstrtab").context("it has no .shstrtab")?;
    let (start, _) = names.file_range().context("its .shstrtab is empty")?;
    let mut copy = tempfile::tempfile()?;
    std::io::copy(&mut File::open(fd_path(file))?, &mut copy)?;
    for at in memchr::memmem::find_iter(names.data()?, NAME) {
        copy.write_all_at(b"_", start + at as u64)?;
    }
    Ok(Some(copy))
}

fn convert(symbol: ResolvedSym) -> Vec<Frame> {
    let frame = |name: &str, code: Option<&CodeInfo>, inlined| Frame {
        function: (!name.is_empty()).then(|| demangle(name).into_owned()),
        file: code
            .map(|code| code.to_path().components().collect::<std::path::PathBuf>().to_string_lossy().into()),
        line: code.and_then(|code| code.line).filter(|&line| line != 0),
        inlined,
        ..Frame::default()
    };
    // With no source position, the name may be blazesym's guess from the nearest symbol.
    let Some(code) = symbol.code_info.as_deref() else { return Vec::new() };
    let name = if symbol.size.is_some() { symbol.name } else { "" };
    let inlined = symbol.inlined.iter().rev().map(|call| frame(&call.name, call.code_info.as_ref(), true));
    inlined.chain([frame(name, Some(code), false)]).collect()
}
