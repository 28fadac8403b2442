//! Finds the units that `-gsplit-dwarf` has left in `.dwo` files, or that were packed into a `.dwp` file. The module
//! has only their lines. Each is known by a hash, so another build's is never used.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use addr2line::SplitDwarfLoad;
use heaptrace_os::elf::Module;

use super::sections::{Bytes, Dwarf, Store};
use crate::debug_files;

pub struct SplitUnits<'a> {
    module: &'a Module,
    store: &'a Store,
    package: OnceCell<Option<gimli::DwarfPackage<Bytes<'a>>>>,
    /// The first file that was not found, or was of no use.
    pub missing: Option<PathBuf>,
}

impl<'a> SplitUnits<'a> {
    pub fn new(module: &'a Module, store: &'a Store) -> Self {
        Self { module, store, package: OnceCell::new(), missing: None }
    }

    pub fn load(&mut self, wanted: &SplitDwarfLoad<Bytes<'a>>) -> Option<Dwarf<'a>> {
        let path = |text: Option<Bytes<'a>>| Path::new(OsStr::from_bytes(text.map_or(&[], |it| it.slice())));
        let (directory, name) = (path(wanted.comp_dir), path(wanted.path));
        let found = self.packed(wanted).or_else(|| {
            debug_files::split_units(self.module, directory, name).find_map(|file| self.alone(&file, wanted))
        });
        if found.is_none() {
            self.missing.get_or_insert_with(|| directory.join(name));
        }
        found
    }

    fn packed(&self, wanted: &SplitDwarfLoad<Bytes<'a>>) -> Option<Dwarf<'a>> {
        let open = || self.store.map(&debug_files::package(self.module)?).ok()?.package().ok();
        let dwarf =
            self.package.get_or_init(open).as_ref()?.find_cu(wanted.dwo_id, &wanted.parent).ok()??;
        is_unit(&dwarf, wanted.dwo_id).then_some(dwarf)
    }

    fn alone(&self, file: &File, wanted: &SplitDwarfLoad<Bytes<'a>>) -> Option<Dwarf<'a>> {
        let mut dwarf = self.store.copy(file).ok()?.split_dwarf().ok()?;
        dwarf.make_dwo(&wanted.parent);
        is_unit(&dwarf, wanted.dwo_id).then_some(dwarf)
    }
}

fn is_unit(dwarf: &Dwarf, id: gimli::DwoId) -> bool {
    let first = dwarf.units().next().ok().flatten().and_then(|header| dwarf.unit(header).ok());
    first.is_some_and(|unit| unit.dwo_id == Some(id))
}
