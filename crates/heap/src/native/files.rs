//! What has been read of the programs and libraries. The processes of a family share it, and so do later readings.

use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use foldhash::HashMap;
use heaptrace_binary::runtime::go::Program;
use heaptrace_binary::types::Types;
use heaptrace_binary::unwind::Table;
use heaptrace_os::elf::{FileId, Module};
use heaptrace_profile::python::is_interpreter;

/// Their types are large, and would name nothing of the program's.
const SYSTEM: [&str; 7] = ["libc.so", "libc-2.", "ld-", "libm.so", "libpthread", "libstdc++", "libgcc_s"];

#[derive(Default)]
pub(crate) struct Files {
    types: HashMap<FileId, Option<Rc<Types>>>,
    tables: HashMap<FileId, Rc<Table>>,
    go_programs: HashMap<FileId, Rc<Program>>,
    pub deadline: Option<Instant>,
}

impl Files {
    pub fn types(&mut self, module: &Module) -> Option<Rc<Types>> {
        let open = || (!is_system(module)).then(|| Types::open(module, self.deadline)).flatten().map(Rc::new);
        self.types.entry(module.id).or_insert_with(open).clone()
    }

    /// `None` if it is not Go's.
    pub fn go_program(&mut self, module: Module) -> Option<Result<Rc<Program>>> {
        let id = module.id;
        if let Some(known) = self.go_programs.get(&id) {
            return Some(Ok(known.clone()));
        }
        Some(
            Program::open(module)?
                .map(|program| self.go_programs.entry(id).or_insert(program.into()).clone()),
        )
    }

    pub(super) fn table(&mut self, module: &Module) -> Rc<Table> {
        self.tables.entry(module.id).or_insert_with(|| Table::read(module).into()).clone()
    }
}

/// It comes with the C library, or with Python or its packages.
pub(super) fn is_system(module: &Module) -> bool {
    let path = module.path.to_string_lossy();
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_pythons = is_interpreter(name) || path.contains("/lib-dynload/") || path.contains("-packages/");
    is_pythons || SYSTEM.iter().any(|start| name.starts_with(start))
}
