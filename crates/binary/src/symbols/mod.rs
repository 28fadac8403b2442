//! Return addresses to frames.
//!
//! Parsed debug information is large, so files are read one at a time and only the answers are kept.

mod demangle;
mod dwarf;
pub mod elf;
mod file;
mod jit;
pub mod saved;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

pub use demangle::demangle;
use heaptrace_os::elf::Module;
use heaptrace_profile::{Frame, Note};
pub use jit::JitMap;

use self::file::Reading;
use crate::debug_files::{Reach, debuginfod};

/// A system-wide trace can meet any number of files.
const MOST_CAVEATS: usize = 50;

/// Where a return address points.
#[derive(Clone, Debug)]
pub struct Location {
    /// The return address in the target.
    pub address: u64,
    pub code: Code,
}

#[derive(Clone, Debug)]
pub enum Code {
    /// In a file. `offset` is the return address as the file's symbols count it.
    File {
        module: Arc<Module>,
        offset: u64,
    },
    /// In memory that no file backs, such as a JIT's.
    Generated(Arc<JitMap>),
    /// In a mapping whose file could not be opened, or in a special one such as `[vdso]`.
    Unreadable {
        path: Arc<Path>,
    },
    Unmapped,
}

/// Remembers its answers, so that asking again is cheap.
#[derive(Default)]
pub struct Symbolizer {
    /// By [`identity`]. An entry goes when its module does.
    files: HashMap<usize, Answers>,
    caveats: BTreeMap<String, Note>,
    has_more_caveats: bool,
    stripped: BTreeSet<PathBuf>,
    reading: Reading,
}

struct Answers {
    /// Also keeps another module from taking this one's identity.
    module: Weak<Module>,
    by_offset: HashMap<u64, Vec<Arc<Frame>>>,
}

impl Symbolizer {
    /// Reads only symbol tables, which is far quicker, and leaves their names mangled.
    pub fn of_linker_names() -> Self {
        Self { reading: Reading { linker_names: true, reach: Reach::Disk }, ..Self::default() }
    }

    /// Also asks debuginfod's servers, so [`Self::resolve`] can take minutes.
    pub fn fetching() -> Self {
        Self { reading: Reading { linker_names: false, reach: Reach::Servers }, ..Self::default() }
    }

    /// The frames of each location, innermost first: never empty, and more than one where calls
    /// were inlined. Each call reads a file at most once, so ask for many locations at a time.
    pub fn resolve(&mut self, locations: &[Location]) -> Vec<Vec<Arc<Frame>>> {
        self.files.retain(|_, answers| answers.module.strong_count() > 0);
        self.read_files(locations);
        let generated = name_generated(locations);
        let frames_of = |at: &Location| {
            let bare = Frame { address: at.address, ..Frame::default() };
            let frame = match &at.code {
                Code::File { module, offset } => match self.remembered(module, *offset) {
                    Some(frames) => return frames.iter().map(|frame| moved(frame, at.address)).collect(),
                    None => bare,
                },
                Code::Generated(map) => generated.get(&(identity(map), at.address)).cloned().unwrap_or(bare),
                Code::Unreadable { path } => Frame { module: Some(path.to_string_lossy().into()), ..bare },
                Code::Unmapped => bare,
            };
            vec![Arc::new(frame)]
        };
        locations.iter().map(frames_of).collect()
    }

    /// A note for each file whose names are in doubt, and one for all that are stripped.
    pub fn warnings(&self) -> Vec<Note> {
        let more = self.has_more_caveats.then_some(&Note::MoreNamesInDoubt);
        let of_servers =
            if self.reading.reach == Reach::Servers { debuginfod::caveats() } else { Vec::new() };
        let stripped = (!self.stripped.is_empty()).then(|| Note::Stripped(self.stripped.clone()));
        self.caveats.values().chain(more).chain(&of_servers).chain(&stripped).cloned().collect()
    }

    fn remembered(&self, module: &Arc<Module>, offset: u64) -> Option<&Vec<Arc<Frame>>> {
        self.files.get(&identity(module))?.by_offset.get(&offset)
    }

    fn read_files(&mut self, locations: &[Location]) {
        let mut wanted = BTreeMap::new();
        for at in locations {
            if let Code::File { module, offset } = &at.code
                && self.remembered(module, *offset).is_none()
            {
                let (_, addresses) = wanted.entry(identity(module)).or_insert((module, BTreeMap::new()));
                addresses.insert(*offset, at.address);
            }
        }
        for (key, (module, addresses)) in wanted {
            let offsets: Vec<u64> = addresses.keys().copied().collect();
            let file::Answer { mut stacks, caveat, is_stripped } =
                file::frames(module, &offsets, self.reading);
            if !self.reading.linker_names {
                file::place_nameless(module, &mut stacks);
            }
            release_freed_memory();
            if let Some(caveat) = caveat {
                self.note(&module.path, module.build_id.as_deref(), caveat);
            }
            self.stripped.extend(is_stripped.then(|| module.path.clone()));
            let answers = self
                .files
                .entry(key)
                .or_insert_with(|| Answers { module: Arc::downgrade(module), by_offset: HashMap::new() });
            for ((offset, address), frames) in addresses.into_iter().zip(stacks) {
                let frames = frames.into_iter().map(|frame| Arc::new(Frame { address, ..frame }));
                answers.by_offset.insert(offset, frames.collect());
            }
        }
    }

    /// A file's latest caveat takes the place of its earlier one.
    fn note(&mut self, module: &Path, build_id: Option<&str>, caveat: Note) {
        let file = format!("{} {}", module.display(), build_id.unwrap_or_default());
        if self.caveats.len() < MOST_CAVEATS || self.caveats.contains_key(&file) {
            self.caveats.insert(file, caveat);
        } else {
            self.has_more_caveats = true;
        }
    }
}

/// The named frames in generated code, by the map's identity and the return address.
fn name_generated(locations: &[Location]) -> HashMap<(usize, u64), Frame> {
    let mut wanted = HashMap::new();
    for at in locations {
        if let Code::Generated(map) = &at.code {
            wanted.entry(identity(map)).or_insert((map, BTreeSet::new())).1.insert(at.address);
        }
    }
    let mut named = HashMap::new();
    for (key, (map, addresses)) in wanted {
        let addresses: Vec<u64> = addresses.into_iter().collect();
        for (&address, symbol) in addresses.iter().zip(map.symbols(&addresses)) {
            if let Some(Symbol { name, start }) = symbol {
                let (function, function_offset) = (Some(name), Some(address - start));
                named
                    .insert((key, address), Frame { function, function_offset, address, ..Frame::default() });
            }
        }
    }
    named
}

/// A function that holds the call before some return address.
#[derive(Clone, Debug, PartialEq)]
struct Symbol {
    name: String,
    start: u64,
}

/// Which of the sorted `return_addresses` follow a call in the `size` bytes from `start`. A call can be
/// its function's last instruction, so the byte that counts is the one before the return address.
fn calls_within(return_addresses: &[u64], start: u64, size: u64) -> std::ops::Range<usize> {
    let after = |bound: u64| return_addresses.partition_point(|&address| address <= bound);
    after(start)..after(start.saturating_add(size))
}

fn identity<T>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

/// The same frame in a process that may have loaded the file elsewhere.
fn moved(frame: &Arc<Frame>, address: u64) -> Arc<Frame> {
    if frame.address == address { frame.clone() } else { Arc::new(Frame { address, ..Frame::clone(frame) }) }
}

/// glibc keeps what a parser freed, and the next file's large buffers would come on top of it.
fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks the arenas itself.
    unsafe {
        libc::malloc_trim(0);
    }
}
