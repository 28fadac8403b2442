//! Names the heaps that a file has and no probe can show.

use std::fs::File;

use heaptrace_os::elf::{Module, constants};
use heaptrace_profile::Note;
use object::{Object, ObjectSymbol, ReadCache};

use super::allocator::{Allocator, Symbols};

impl Allocator {
    pub(super) fn note_unseen_heaps(&mut self, module: &Module, symbols: &Symbols, is_program: bool) {
        let has = |name: &str| symbols.contains_key(name);
        if has("zend_mm_startup") {
            self.caveats.push(Note::PhpHeap);
        }
        if has("PyObject_Malloc") {
            self.caveats.push(Note::PythonPools);
        } else if is_program && self.names.iter().all(|name| ["glibc", "musl", "operator new"].contains(name))
        {
            // Link-time optimization can leave nothing of Rust's allocator but its handler of failures.
            let is_inlined = has("__rust_alloc_error_handler") && !has("__rust_alloc") && !has("malloc");
            let rusts = || (is_inlined && !imports_malloc(&module.file)).then_some("a Rust global allocator");
            self.caveats.extend(hidden_allocator(&module.file).or_else(rusts).map(|allocator| {
                Note::HiddenAllocator { allocator: allocator.into(), file: module.path.clone() }
            }));
        }
    }
}

fn imports_malloc(file: &File) -> bool {
    let cache = ReadCache::new(file);
    object::File::parse(&cache)
        .is_ok_and(|elf| elf.dynamic_symbols().any(|symbol| symbol.name() == Ok("malloc")))
}

/// Recognizes an allocator with no symbols by its messages.
fn hidden_allocator(file: &File) -> Option<&'static str> {
    let cache = ReadCache::new(file);
    if object::File::parse(&cache).ok()?.section_by_name(".go.buildinfo").is_some() {
        return Some("Go's allocator");
    }
    let marks = ["jemalloc", "mimalloc", "tcmalloc"].map(|name| (name, constants::mark_of(name)));
    constants::find(file, |text| {
        marks.iter().find(|(_, mark)| memchr::memmem::find(text, mark).is_some()).map(|(name, _)| *name)
    })
}
