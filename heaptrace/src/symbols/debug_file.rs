//! Finds separate debug files where gdb would: under the module's root, then under our own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection, ReadCache};
use rustix::fs::MemfdFlags;

use crate::target::module::{Module, fd_path};
use crate::target::root;

const DEBUG_DIR: &str = "/usr/lib/debug";
const MAX_EMBEDDED: u64 = 128 << 20;

/// An open file that was checked to belong to a module.
#[derive(Debug)]
pub struct DebugFile {
    pub file: File,
    /// Where it was found, which may be inside the module's root: for showing, not for opening.
    pub path: PathBuf,
}

/// The module's separate debug file, by build id or by `.gnu_debuglink`. It has the module's addresses.
pub fn find(module: &Module) -> Option<DebugFile> {
    search(module).ok()
}

/// Like [`find`]; a failure gives a file that has the right name and belongs to another build.
pub(super) fn search(module: &Module) -> Result<DebugFile, Option<PathBuf>> {
    let link = module.unchanged().then(|| debug_link(&module.file)).flatten();
    let mut paths: Vec<PathBuf> = module.build_id.as_deref().and_then(build_id_path).into_iter().collect();
    if let (Some((name, _)), Some(dir)) = (&link, module.path.parent()) {
        let mut dirs = vec![dir.to_owned(), dir.join(".debug")];
        dirs.extend(dir.strip_prefix("/").map(|dir| Path::new(DEBUG_DIR).join(dir)));
        paths.extend(dirs.iter().map(|dir| dir.join(name)).filter(|path| *path != module.path));
    }
    let mut stale = None;
    for found in candidates(module, &paths) {
        let matches = match (&module.build_id, build_id(&found.file)) {
            (Some(ours), Some(theirs)) => *ours == theirs,
            _ => link
                .as_ref()
                .is_some_and(|&(_, crc)| is_elf(&found.file) && checksum(&found.file) == Some(crc)),
        };
        if matches {
            return Ok(found);
        }
        stale.get_or_insert(found.path);
    }
    Err(stale)
}

/// The file into which `dwz` moved what `linker` shares with other files.
pub(super) fn shared_part(module: &Module, linker: &DebugFile, link: &Path, id: &str) -> Option<File> {
    // A relative link starts from where the file really is, and `.build-id` holds only links.
    let real = std::fs::read_link(fd_path(&linker.file)).ok();
    let beside = real.iter().chain([&linker.path]).filter_map(|path| Some(path.parent()?.join(link)));
    let paths: Vec<PathBuf> = build_id_path(id).into_iter().chain(beside).collect();
    candidates(module, &paths).map(|found| found.file).find(|file| build_id(file).as_deref() == Some(id))
}

/// The package of a `-gsplit-dwarf` build. Its units are looked up by hash, so another build's find no use.
pub(super) fn package(module: &Module) -> Option<File> {
    let paths = [module.path.with_added_extension("dwp")];
    candidates(module, &paths).map(|found| found.file).find(is_elf)
}

/// The symbol table that Fedora and RHEL pack into a stripped file's `.gnu_debugdata`, as an ELF file.
pub(super) fn embedded(file: &File) -> Option<File> {
    let reader = reader(file)?;
    let packed = object::File::parse(&reader).ok()?.section_by_name(".gnu_debugdata")?.data().ok()?;
    let mut unpacked = File::from(rustix::fs::memfd_create("symbols", MemfdFlags::CLOEXEC).ok()?);
    std::io::copy(&mut lzma_rust2::XzReader::new(packed, false).take(MAX_EMBEDDED), &mut unpacked).ok()?;
    Some(unpacked)
}

fn build_id_path(id: &str) -> Option<PathBuf> {
    let (dir, name) = id.split_at_checked(2)?;
    Some(format!("{DEBUG_DIR}/.build-id/{dir}/{name}.debug").into())
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A view of `file` with a read position of its own.
pub(super) fn reader(file: &File) -> Option<ReadCache<File>> {
    File::open(fd_path(file)).ok().map(ReadCache::new)
}

fn candidates<'a>(module: &'a Module, paths: &'a [PathBuf]) -> impl Iterator<Item = DebugFile> + 'a {
    let roots = module.root.as_deref().map(Some).into_iter().chain([None]);
    roots.flat_map(move |root| {
        paths.iter().filter_map(move |path| {
            Some(DebugFile { file: root::open_regular(&root::locate(root, path)?)?, path: path.clone() })
        })
    })
}

fn debug_link(file: &File) -> Option<(PathBuf, u32)> {
    let reader = reader(file)?;
    let (name, crc) = object::File::parse(&reader).ok()?.gnu_debuglink().ok()??;
    (!name.contains(&b'/')).then(|| (OsStr::from_bytes(name).into(), crc))
}

fn build_id(file: &File) -> Option<String> {
    object::File::parse(&reader(file)?).ok()?.build_id().ok()?.map(hex)
}

fn is_elf(file: &File) -> bool {
    reader(file).is_some_and(|reader| object::File::parse(&reader).is_ok())
}

fn checksum(file: &File) -> Option<u32> {
    let length = file.metadata().ok()?.len();
    let mut reader = flate2::CrcReader::new(File::open(fd_path(file)).ok()?.take(length));
    std::io::copy(&mut reader, &mut std::io::sink()).ok()?;
    Some(reader.crc().sum())
}
