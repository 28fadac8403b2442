//! Names the heaps that a file has and no probe can show.

use std::fs::File;

use heaptrace_os::elf::{Module, constants};
use heaptrace_profile::Note;
use object::{Object, ObjectSymbol, ReadCache};

use super::allocator::{Allocator, Symbols};

impl Allocator {
    pub(super) fn note_unseen_heaps(
        &mut self,
        module: &Module,
        symbols: &Symbols,
        is_program: bool,
        stripped: bool,
    ) {
        let has = |name: &str| symbols.contains_key(name);
        if has("zend_mm_startup") {
            self.caveats.push(Note::PhpHeap);
        }
        if has("PyObject_Malloc") {
            self.caveats.push(Note::PythonPools);
            return;
        }
        // The search reads the file's constants, so a library must first look as if it could hold an allocator.
        let is_suspect = || stripped && self.names.is_empty() && module.links_to(&["madvise"]);
        // Whatever allocator is behind a plain `malloc` is traced.
        if self.names.contains(&"malloc") || !(is_program || is_suspect()) {
            return;
        }
        let mut hidden = hidden_allocators(&module.file);
        hidden.retain(|name| !self.names.contains(name));
        // Link-time optimization can leave nothing of Rust's allocator but its handler of failures.
        let is_inlined = has("__rust_alloc_error_handler") && !has("__rust_alloc") && !has("malloc");
        let is_plain = self.names.iter().all(|name| ["glibc", "musl", "operator new"].contains(name));
        if hidden.is_empty() && is_inlined && is_plain && !imports_malloc(&module.file) {
            hidden.push("a Rust global allocator");
        }
        let note = |allocator: &str| Note::HiddenAllocator {
            allocator: allocator.into(),
            file: module.path.clone(),
        };
        self.caveats.extend(hidden.into_iter().map(note));
    }
}

fn imports_malloc(file: &File) -> bool {
    let cache = ReadCache::new(file);
    object::File::parse(&cache)
        .is_ok_and(|elf| elf.dynamic_symbols().any(|symbol| symbol.name() == Ok("malloc")))
}

/// Recognizes allocators with no symbols by their messages.
fn hidden_allocators(file: &File) -> Vec<&'static str> {
    let cache = ReadCache::new(file);
    if object::File::parse(&cache).is_ok_and(|elf| elf.section_by_name(".go.buildinfo").is_some()) {
        return vec!["Go's allocator"];
    }
    let mut marks =
        Vec::from(["jemalloc", "mimalloc", "tcmalloc"].map(|name| (name, constants::mark_of(name))));
    let mut found = Vec::new();
    constants::find(file, |text| {
        let seen = marks.extract_if(.., |(_, mark)| memchr::memmem::find(text, mark).is_some());
        found.extend(seen.map(|(name, _)| name));
        marks.is_empty().then_some(())
    });
    found
}
