//! Finds separate debug files: in the directories of `--debug-dir`; where gdb would, under the module's root
//! and then under our own; and through debuginfod.

pub mod debuginfod;
pub mod directories;

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use heaptrace_os::elf::Module;
use heaptrace_os::files::root;
use heaptrace_os::procfs::fd_path;
use object::{Object, ObjectSection};
use rustix::fs::MemfdFlags;

use crate::contents::{has_section, reader, with_elf};

const DEBUG_DIR: &str = "/usr/lib/debug";
const MAX_EMBEDDED: u64 = 128 << 20;

/// An open file that was checked to belong to a module.
#[derive(Debug)]
pub struct DebugFile {
    pub file: File,
    /// Where it was found, which may be inside the module's root: for showing, not for opening.
    pub path: PathBuf,
}

/// How far a search goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// This machine's files, with debuginfod's cache.
    #[default]
    Disk,
    /// Also debuginfod's servers. That can take minutes, so no target and no collector may wait for it.
    Servers,
}

/// A failure gives a file that has the right name and belongs to another build.
type Search = Result<DebugFile, Option<PathBuf>>;

/// The module's separate debug file, by build id or by `.gnu_debuglink`. It has the module's addresses.
/// Nothing is downloaded.
pub fn find(module: &Module) -> Option<DebugFile> {
    search(module, Reach::Disk).ok()
}

pub(crate) fn search(module: &Module, reach: Reach) -> Search {
    let link = module.unchanged().then(|| debug_link(&module.file)).flatten();
    let id = module.build_id.as_deref();
    let mut chosen = id.map(directories::paths_of).unwrap_or_default();
    let mut paths: Vec<PathBuf> = id.and_then(installed_path).into_iter().collect();
    if let (Some((name, _)), Some(dir)) = (&link, module.path.parent()) {
        chosen.extend(directories::chosen().iter().map(|top| top.join(name)));
        let mut dirs = vec![dir.to_owned(), dir.join(".debug")];
        dirs.extend(dir.strip_prefix("/").map(|dir| Path::new(DEBUG_DIR).join(dir)));
        paths.extend(dirs.iter().map(|dir| dir.join(name)).filter(|path| *path != module.path));
    }
    let matches = |file: &File| match (id, build_id(file)) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => link.as_ref().is_some_and(|&(_, crc)| is_elf(file) && checksum(file) == Some(crc)),
    };
    let from_debuginfod = || through_debuginfod(id?, &module.path, reach);
    best(in_own_root(&chosen).chain(candidates(module, &paths)), matches, from_debuginfod, &module.path)
}

/// The debug file of a module that is known only from a saved profile. It may be downloaded.
pub(crate) fn of_build(id: &str, module: &Path) -> Search {
    if !is_build_id(id) {
        return Err(None);
    }
    let mut paths = directories::paths_of(id);
    paths.extend(installed_path(id));
    let matches = |file: &File| build_id(file).as_deref() == Some(id);
    best(in_own_root(&paths), matches, || through_debuginfod(id, module, Reach::Servers), module)
}

/// The first file with debug information, else one with a symbol table. A stripped copy of the module has its
/// build id too, and is no use.
fn best(
    candidates: impl Iterator<Item = DebugFile>,
    matches: impl Fn(&File) -> bool,
    from_debuginfod: impl FnOnce() -> Option<DebugFile>,
    module: &Path,
) -> Search {
    let (mut symbols_only, mut of_other_build) = (None, None);
    for found in candidates.chain(std::iter::once_with(from_debuginfod).flatten()) {
        if !matches(&found.file) {
            of_other_build.get_or_insert(found.path);
        } else if has_section(&found.file, ".debug_info") {
            return Ok(found);
        } else if [".symtab", ".debug_frame"].iter().any(|name| has_section(&found.file, name)) {
            symbols_only.get_or_insert(found);
        }
    }
    symbols_only.ok_or_else(|| of_other_build.or_else(|| directories::of_same_name(module)))
}

fn through_debuginfod(id: &str, module: &Path, reach: Reach) -> Option<DebugFile> {
    let checked =
        |path: PathBuf| open(None, &path).filter(|found| build_id(&found.file).as_deref() == Some(id));
    let cached = debuginfod::cached(id).filter(|_| is_build_id(id))?;
    checked(cached).or_else(|| (reach == Reach::Servers).then(|| checked(debuginfod::fetch(id, module)?))?)
}

/// The file into which `dwz` moved what `linker` shares with other files.
pub fn dwz_file(module: &Module, linker: &DebugFile, link: &Path, id: &str, reach: Reach) -> Option<File> {
    // A relative link starts from where the file really is, and `.build-id` holds only links.
    let real = std::fs::read_link(fd_path(&linker.file)).ok();
    let beside = real.iter().chain([&linker.path]).filter_map(|path| Some(path.parent()?.join(link)));
    let paths: Vec<PathBuf> = installed_path(id).into_iter().chain(beside).collect();
    let chosen = directories::paths_of(id);
    let mut on_disk = in_own_root(&chosen).chain(candidates(module, &paths));
    let found = on_disk.find(|found| build_id(&found.file).as_deref() == Some(id));
    found.or_else(|| through_debuginfod(id, link, reach)).map(|found| found.file)
}

/// The package of a `-gsplit-dwarf` build. Its units are looked up by hash, so another build's find no use.
pub(crate) fn package(module: &Module) -> Option<File> {
    let paths = [module.path.with_added_extension("dwp")];
    let name = paths[0].file_name()?;
    let chosen: Vec<PathBuf> = directories::chosen().iter().map(|top| top.join(name)).collect();
    candidates(module, &paths).chain(in_own_root(&chosen)).map(|found| found.file).find(is_elf)
}

/// The files that may be a unit's `.dwo`: where the compiler wrote it, beside the module, and in `--debug-dir`.
pub(crate) fn split_units(module: &Module, directory: &Path, name: &Path) -> impl Iterator<Item = File> {
    let under = |top: &Path| [top.join(name), top.join(name.file_name().unwrap_or_default())];
    let mut paths = vec![directory.join(name)];
    paths.extend(module.path.parent().into_iter().flat_map(under));
    paths.dedup();
    let chosen: Vec<PathBuf> = directories::chosen().iter().flat_map(|top| under(top)).collect();
    let found: Vec<File> = candidates(module, &paths).chain(in_own_root(&chosen)).map(|it| it.file).collect();
    found.into_iter().filter(is_elf)
}

/// The symbol table that Fedora and RHEL pack into a stripped file's `.gnu_debugdata`, as an ELF file.
pub(crate) fn embedded(file: &File) -> Option<File> {
    let reader = reader(file)?;
    let packed = object::File::parse(&reader).ok()?.section_by_name(".gnu_debugdata")?.data().ok()?;
    let mut unpacked = File::from(rustix::fs::memfd_create("symbols", MemfdFlags::CLOEXEC).ok()?);
    std::io::copy(&mut lzma_rust2::XzReader::new(packed, false).take(MAX_EMBEDDED), &mut unpacked).ok()?;
    Some(unpacked)
}

/// A saved profile can have any text for one, and it becomes part of paths and URLs.
fn is_build_id(text: &str) -> bool {
    (4..=128).contains(&text.len()) && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn by_build_id(top: &Path, id: &str) -> Option<PathBuf> {
    let (dir, name) = id.split_at_checked(2)?;
    Some(top.join(format!(".build-id/{dir}/{name}.debug")))
}

fn installed_path(id: &str) -> Option<PathBuf> {
    by_build_id(Path::new(DEBUG_DIR), id)
}

fn candidates<'a>(module: &'a Module, paths: &'a [PathBuf]) -> impl Iterator<Item = DebugFile> + 'a {
    let roots = module.root.as_deref().map(Some).into_iter().chain([None]);
    roots.flat_map(move |root| paths.iter().filter_map(move |path| open(root, path)))
}

fn in_own_root(paths: &[PathBuf]) -> impl Iterator<Item = DebugFile> {
    paths.iter().filter_map(|path| open(None, path))
}

fn open(root: Option<&File>, path: &Path) -> Option<DebugFile> {
    Some(DebugFile { file: root::open_regular(&root::locate(root, path)?)?, path: path.into() })
}

fn debug_link(file: &File) -> Option<(PathBuf, u32)> {
    with_elf(file, |elf| {
        let (name, crc) = elf.gnu_debuglink().ok()??;
        (!name.contains(&b'/')).then(|| (OsStr::from_bytes(name).into(), crc))
    })
}

fn build_id(file: &File) -> Option<String> {
    with_elf(file, |elf| elf.build_id().ok()?.map(hex::encode))
}

fn is_elf(file: &File) -> bool {
    with_elf(file, |_| Some(())).is_some()
}

fn checksum(file: &File) -> Option<u32> {
    let length = file.metadata().ok()?.len();
    let mut reader = flate2::CrcReader::new(File::open(fd_path(file)).ok()?.take(length));
    std::io::copy(&mut reader, &mut std::io::sink()).ok()?;
    Some(reader.crc().sum())
}
