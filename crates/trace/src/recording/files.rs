//! The files that traced processes have mapped, each opened and read once.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use heaptrace_binary::runtime::jit;
use heaptrace_binary::runtime::python::{CopiedVariables, Python};
use heaptrace_binary::unwind::Table;
use heaptrace_os::elf::{FileId, Module, NATIVE, is_agent};
use heaptrace_os::files::root;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::Note;
use rustix::fs::{AtFlags, MemfdFlags, StatxFlags};

use crate::probe::allocator::{Allocator, Pool};

/// An ELF file that some process maps, with what has been read from it.
pub struct MappedFile {
    pub module: Arc<Module>,
    /// The same, or a copy of it; see [`Files::copy`].
    pub for_symbols: Arc<Module>,
    pub allocator: Allocator,
    pub python: Option<Result<Python, Note>>,
    pub python_copies: Option<CopiedVariables>,
    pub jit: Option<jit::Kind>,
    /// It is the library that heaptrace preloads.
    pub is_agent: bool,
    table: OnceLock<Table>,
}

impl MappedFile {
    /// The interpreter that it holds, if its frames can be read.
    pub fn known_python(&self) -> Option<&Python> {
        self.python.as_ref()?.as_ref().ok()
    }

    pub fn table(&self) -> &Table {
        self.table.get_or_init(|| Table::read(&self.for_symbols))
    }
}

/// What is behind a mapping of code.
#[derive(Clone)]
pub enum Backing {
    File(Arc<MappedFile>),
    /// Anonymous memory, or a file that is not ELF.
    Generated,
    Unreadable(Arc<Path>),
}

#[derive(Default)]
pub struct Files {
    by_id: HashMap<FileId, Arc<MappedFile>>,
    roots: HashMap<(u64, u64), Weak<File>>,
    copies: Vec<(Weak<Module>, u64)>,
    /// `None` when no allocator is to be probed.
    pool: Option<Pool>,
}

impl Files {
    pub fn new(pool: Option<Pool>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// A process's root directory. Processes with the same one share a descriptor.
    pub fn root(&mut self, proc: &Proc) -> Option<Arc<File>> {
        let root = File::open(proc.root()).ok()?;
        let stat =
            rustix::fs::statx(&root, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::MNT_ID).ok()?;
        let shared = self.roots.entry((stat.stx_mnt_id, stat.stx_ino)).or_default();
        Some(shared.upgrade().unwrap_or_else(|| {
            let root = Arc::new(root);
            *shared = Arc::downgrade(&root);
            root
        }))
    }

    /// Opens the very file that was mapped, wherever its name has gone. Unless the mapping
    /// `is_current`, something else may be at that address by now, and the inode must prove it.
    pub fn open(
        &mut self,
        proc: &Proc,
        root: Option<&Arc<File>>,
        mapping: &Mapping,
        is_current: bool,
    ) -> Backing {
        if mapping.inode == 0 && mapping.path != Path::new("[vdso]") {
            return Backing::Generated;
        }
        // An overlay may put a layer's number in the high bits.
        let is_it = |file: &File| file.metadata().is_ok_and(|stat| stat.ino() as u32 == mapping.inode as u32);
        let link = proc.mapped_file(mapping.range());
        let located = root::locate(None, &link)
            .filter(|file| is_current || is_it(file))
            .or_else(|| root::locate(root.map(Arc::as_ref), &mapping.path).filter(is_it))
            .or_else(|| root::locate(None, &mapping.path).filter(is_it));
        match located.as_ref().and_then(root::open_regular) {
            Some(file) => {
                self.add(file, mapping.path.clone(), root).map_or(Backing::Generated, Backing::File)
            }
            None => Backing::Unreadable(mapping.path.as_path().into()),
        }
    }

    /// `None` if the file is not ELF.
    pub fn add(&mut self, file: File, path: PathBuf, root: Option<&Arc<File>>) -> Option<Arc<MappedFile>> {
        if let Some(mapped) = self.by_id.get(&FileId::of(&file).ok()?) {
            return Some(mapped.clone());
        }
        let module = Arc::new(Module::new(file, path, root.cloned()).ok()?);
        let table = OnceLock::new();
        let read_table = || table.get_or_init(|| Table::read(&module));
        let find = |pool| Allocator::find(&module, &read_table, pool, module.is_program());
        let is_agent = is_agent(&module.path);
        let may_allocate = module.architecture == NATIVE && !is_agent;
        let allocator = self.pool.as_ref().filter(|_| may_allocate).map(find).unwrap_or_default();
        let for_symbols = self.copy(&module).unwrap_or_else(|| module.clone());
        let python = Python::find(&module).filter(|_| module.architecture == NATIVE);
        let python_copies = module.is_program().then(|| CopiedVariables::find(&module)).flatten();
        let jit = jit::Kind::find(&module).filter(|_| module.architecture == NATIVE && usize::BITS == 64);
        let mapped = Arc::new(MappedFile {
            module,
            for_symbols,
            allocator,
            python,
            python_copies,
            jit,
            is_agent,
            table,
        });
        self.by_id.insert(mapped.module.id, mapped.clone());
        Some(mapped)
    }

    /// Holding a file open is no help if it is overwritten in place, as a plug-in is between `dlclose`
    /// and `dlopen`. So small libraries are copied, except where package managers, which rename, put them.
    fn copy(&mut self, module: &Module) -> Option<Arc<Module>> {
        const LARGEST: u64 = 4 << 20;
        const IN_ALL: u64 = 32 << 20;
        let size = module.file.metadata().ok()?.len();
        self.copies.retain(|(copy, _)| copy.strong_count() > 0);
        let packaged = ["/usr", "/lib", "/lib64"].iter().any(|top| module.path.starts_with(top));
        let held: u64 = self.copies.iter().map(|(_, size)| size).sum();
        let most = IN_ALL.min(heaptrace_os::own::available::room() / 8);
        if packaged || module.is_program() || size > LARGEST || held + size > most {
            return None;
        }
        let mut copy = File::from(rustix::fs::memfd_create("heaptrace", MemfdFlags::CLOEXEC).ok()?);
        io::copy(&mut File::open(module.open_path()).ok()?, &mut copy).ok()?;
        let copy = Arc::new(Module::new(copy, module.path.clone(), module.root.clone()).ok()?);
        self.copies.push((Arc::downgrade(&copy), size));
        Some(copy)
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Once many have gathered, forgets the files that no process maps, and names them.
    pub fn forget_unused(&mut self) -> Vec<FileId> {
        const KEPT_UNUSED: usize = 200;
        self.roots.retain(|_, root| root.strong_count() > 0);
        let is_unused = |mapped: &Arc<MappedFile>| Arc::strong_count(mapped) == 1;
        if self.by_id.values().filter(|mapped| is_unused(mapped)).count() <= KEPT_UNUSED {
            return Vec::new();
        }
        self.by_id.extract_if(|_, mapped| is_unused(mapped)).map(|(id, _)| id).collect()
    }
}
