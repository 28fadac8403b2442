//! Sums a process's mappings by what backs them.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use heaptrace_binary::runtime::heaps::is_heap_file;
use heaptrace_os::memory::pages::{self, Usage};
use heaptrace_profile::Kind;

use crate::glibc::other_allocator;

/// Resident bytes, and this process's share of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    pub bytes: u64,
    pub share: u64,
}

impl Part {
    fn add(&mut self, bytes: u64, share: u64) {
        (self.bytes, self.share) = (self.bytes + bytes, self.share + share);
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub range: Range<u64>,
    /// `None` for plain anonymous memory.
    pub kind: Option<Kind>,
    pub path: PathBuf,
    pub resident: u64,
    pub anonymous: Part,
}

#[derive(Clone, Debug, Default)]
pub struct Mappings {
    pub files: Part,
    pub shared: Part,
    /// The part of `shared` that is a runtime's heap.
    pub heap_file: u64,
    /// The parts of `files` that the kernel cannot drop: locked pages, and the others of files in tmpfs.
    pub locked_files: u64,
    pub files_in_memory: u64,
    pub anonymous: Part,
    /// The next five are parts of `anonymous`. These pages are another process's too, since a fork.
    pub inherited: u64,
    pub reclaimable: u64,
    /// The written pages of programs and libraries, and those of other files' private mappings.
    pub program_data: u64,
    pub copied: u64,
    pub main_stack: u64,
    /// One that a library brings in place of glibc's.
    pub allocator: Option<&'static str>,
    /// The pages of each piece of shared memory that it maps or has open, whether they are mapped here or not.
    pub segments: HashMap<(u64, u64), u64>,
    /// In address order.
    pub entries: Vec<Entry>,
}

impl Mappings {
    pub fn read(directory: &Path) -> Option<Self> {
        let usage = pages::usage_under(directory).ok().filter(|usage| !usage.is_empty())?;
        let in_memory = devices_in_memory(directory);
        let code: HashSet<_> = usage
            .iter()
            .filter(|it| it.mapping.executable)
            .map(|it| (it.mapping.device, it.mapping.inode))
            .collect();
        let mut sums =
            Self { allocator: other_allocator(usage.iter().map(|it| &it.mapping)), ..Self::default() };
        for usage in &usage {
            let (Usage { mapping, anonymous, .. }, of_file) =
                (usage, usage.resident.saturating_sub(usage.anonymous));
            // A file's own pages are clean, or the mapping has no others.
            let (inherited, share) = match of_file {
                0 => ((usage.shared_clean + usage.shared_dirty).min(*anonymous), usage.proportional),
                _ => (usage.shared_dirty.min(*anonymous), anonymous - usage.shared_dirty.min(*anonymous) / 2),
            };
            let kind = match mapping.inode {
                _ if is_heap_file(&mapping.path) => Some(Kind::RuntimeHeap),
                _ if mapping.is_shared_memory()
                    || (mapping.shared && in_memory.contains(&mapping.device)) =>
                {
                    Some(Kind::Shared)
                }
                0 => (mapping.path.as_os_str() == "[stack]").then_some(Kind::Stacks),
                _ if mapping.path.as_os_str() == "/dev/zero" => None,
                _ if *anonymous > of_file && !code.contains(&(mapping.device, mapping.inode)) => {
                    Some(Kind::CopyOnWrite)
                }
                _ => Some(Kind::Files),
            };
            let is_shared = matches!(kind, Some(Kind::Shared | Kind::RuntimeHeap));
            match kind {
                Some(Kind::RuntimeHeap) => sums.heap_file += of_file,
                Some(Kind::Shared) => {}
                _ if usage.is_locked => sums.locked_files += of_file,
                _ if in_memory.contains(&mapping.device) || is_memfd(&mapping.path) => {
                    sums.files_in_memory += of_file
                }
                _ => {}
            }
            let backing = if is_shared { &mut sums.shared } else { &mut sums.files };
            backing.add(of_file, usage.proportional.saturating_sub(share));
            sums.anonymous.add(*anonymous, share);
            sums.inherited += inherited;
            sums.reclaimable += usage.reclaimable;
            match kind {
                Some(Kind::Stacks) => sums.main_stack += anonymous,
                Some(_) if code.contains(&(mapping.device, mapping.inode)) => sums.program_data += anonymous,
                Some(_) => sums.copied += anonymous,
                None => {}
            }
            let (range, path) = (mapping.start..mapping.end, mapping.path.clone());
            sums.entries.push(Entry {
                range,
                kind,
                path,
                resident: usage.resident,
                anonymous: Part { bytes: *anonymous, share },
            });
        }
        sums.add_segments(directory);
        Some(sums)
    }

    /// Only root may follow `map_files`.
    fn add_segments(&mut self, directory: &Path) {
        const MOST_DESCRIPTORS: usize = 4096;
        let shared = self.entries.iter().filter(|entry| entry.kind == Some(Kind::Shared));
        let mapped = shared
            .map(|entry| directory.join(format!("map_files/{:x}-{:x}", entry.range.start, entry.range.end)));
        let open = std::fs::read_dir(directory.join("fd"))
            .into_iter()
            .flatten()
            .flatten()
            .take(MOST_DESCRIPTORS)
            .map(|it| it.path());
        let is_segment =
            |link: &PathBuf| link.read_link().is_ok_and(|to| is_memfd(&to) && !is_heap_file(&to));
        let files = mapped.chain(open.filter(is_segment)).filter_map(|link| link.metadata().ok());
        self.segments = files.map(|file| ((file.dev(), file.ino()), file.blocks() * 512)).collect();
    }

    pub fn at(&self, address: u64) -> Option<&Entry> {
        self.entries
            .get(self.entries.partition_point(|it| it.range.end <= address))
            .filter(|it| it.range.start <= address)
    }
}

fn is_memfd(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
}

/// The devices of the process's tmpfs mounts.
fn devices_in_memory(directory: &Path) -> HashSet<(u32, u32)> {
    let mounts = std::fs::read(directory.join("mountinfo")).unwrap_or_default();
    let device = |line: &str| {
        let (major, minor) = line.split(' ').nth(2)?.split_once(':')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    String::from_utf8_lossy(&mounts)
        .lines()
        .filter(|line| line.contains(" - tmpfs "))
        .filter_map(device)
        .collect()
}
