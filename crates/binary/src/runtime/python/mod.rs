//! CPython: which build a file holds, and what its frames mean. `docs/python.md` has the method.

mod code;
mod copies;
mod lines;
mod objects;
mod tables;
mod versions;

use std::collections::HashMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use heaptrace_common::python::{Interpreter, Layout};
use heaptrace_os::elf::Module;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::Note;

pub use self::code::{CodeObjects, Group};
pub use self::copies::CopiedVariables;
pub use self::objects::ObjectLayout;
use crate::symbols::elf;
use crate::unwind::Table;

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
/// With that of the versions that are too old to be read.
const EVALUATORS: [&str; 2] = [EVALUATOR, "PyEval_EvalFrameEx"];
const CODE_TYPE: &str = "PyCode_Type";
const RUNTIME: &str = "_PyRuntime";

/// An interpreter whose structures are known. Addresses are as its file's symbols count them.
pub struct Python {
    /// The number after the 3.
    minor: u8,
    layout: Layout,
    /// The offset in `_PyRuntime` of the list of interpreters.
    interpreters: u64,
    /// The evaluator, with the parts that the compiler split off.
    evaluator: OnceLock<Vec<Range<u64>>>,
    symbols: Symbols,
}

type Symbols = HashMap<String, Range<u64>>;

impl Python {
    /// `None` if the file holds no interpreter.
    pub fn find(module: &Module) -> Option<Result<Self, Note>> {
        let is_wanted = std::env::var_os("HEAPTRACE_NO_PYTHON").is_none();
        if !is_wanted || !module.links_to(&EVALUATORS) {
            return None;
        }
        let mut symbols = Symbols::new();
        elf::walk(&module.file, elf::Table::Dynamic, elf::NamesWanted::Most, |symbol| {
            let is_wanted = |name: &&str| versions::SYMBOLS.contains(name) || tables::is_entry(name);
            symbols.extend(symbol.name().filter(is_wanted).map(|name| (name.into(), symbol.range())));
        });
        // A program that only links to the library can have copies of its variables.
        symbols.get(CODE_TYPE).and(EVALUATORS.iter().find_map(|name| symbols.get(*name)))?;
        let found =
            if usize::BITS == 64 { versions::identify(module, &symbols) } else { Err("32-bit".into()) };
        let (minor, layout, interpreters) = match found {
            Ok(found) => found,
            Err(build) => return Some(Err(Note::UnknownPython { file: module.path.clone(), build })),
        };
        Some(Ok(Self { minor, layout, interpreters, evaluator: OnceLock::new(), symbols }))
    }

    pub fn object_layout(&self) -> ObjectLayout {
        objects::of(self.minor)
    }

    /// An address by which to tell where the file is loaded.
    pub fn landmark(&self) -> u64 {
        self.symbols[EVALUATOR].start
    }

    /// `shift` turns the file's addresses into the process's, which `copied` has already.
    pub fn loaded(&self, module: &Module, shift: u64, copied: CopiedVariables, seed: u64) -> Interpreter {
        let ends = || module.segments().iter().flat_map(|it| [it.address, it.address + it.size]);
        let [start, end, runtime, code_type] = [
            ends().min().unwrap_or(0),
            ends().max().unwrap_or(0),
            self.symbols[RUNTIME].start,
            self.symbols[CODE_TYPE].start,
        ]
        .map(|address| address.wrapping_add(shift));
        let interpreters = copied.runtime.unwrap_or(runtime).wrapping_add(self.interpreters);
        let code_type = copied.code_type.unwrap_or(code_type);
        Interpreter { seed, start, end, interpreters, code_type, layout: self.layout }
    }

    /// Whether this is the return address of a call that the evaluator makes.
    pub fn is_in_evaluator(&self, module: &Module, table: &Table, return_address: u64) -> bool {
        let parts = self.evaluator.get_or_init(|| {
            crate::code::parts(
                &crate::code::Code::new(module, &|| table, Vec::new()),
                self.symbols[EVALUATOR].clone(),
            )
        });
        parts.iter().any(|part| part.contains(&return_address.wrapping_sub(1)))
    }
}

/// The `PYTHONMALLOC` that a process was started with, or nothing.
pub fn chosen_allocator(pid: u32) -> Vec<u8> {
    Proc::of(pid).variable("PYTHONMALLOC").unwrap_or_default()
}

/// The file's bytes at an address, as it has them before it is loaded.
fn read_static(module: &Module, address: u64, bytes: &mut [u8]) -> Option<()> {
    module.file.read_exact_at(bytes, module.offset_of(address)?).ok()
}
