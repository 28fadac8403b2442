//! ELF core files, from the kernel or from `gcore`, of any machine.
//!
//! The file is read, not mapped: its size then adds nothing to heaptrace's own memory, and a core
//! that shrinks meanwhile gives a short read rather than `SIGBUS`.

mod descriptors;
pub use crate::elf::headers as elf;
mod files;
mod input;
mod layout;
mod notes;
#[cfg(any(test, feature = "testing"))]
pub mod sample;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use heaptrace_profile::units;
use object::elf::{ET_CORE, PF_W, PF_X, PN_XNUM, PT_NOTE};

pub use self::files::Search;
pub use self::input::Input;
pub use self::layout::Segment;
use self::notes::Notes;
use crate::elf::headers::{Header, Image, ProgramHeader};
use crate::memory::{Machine, Memory, Thread};
use crate::process::command_line;
use crate::process::maps::Mapping;

/// Far more than a process can have. They bound what a corrupt header can make us allocate.
const MOST_SEGMENTS: u64 = 1 << 21;
const MOST_NOTE_BYTES: u64 = 256 << 20;

pub struct Core {
    input: Input,
    machine: Machine,
    notes: Notes,
    segments: Vec<Segment>,
    mappings: Vec<Mapping>,
    search: Search,
    /// By inode number, less one.
    files: Vec<MappedFile>,
    warnings: Vec<String>,
}

#[derive(Default)]
struct MappedFile {
    /// Where its first byte is mapped.
    base: Option<u64>,
    is_exe: bool,
    opened: OnceLock<Opened>,
}

struct Opened {
    file: Result<File, String>,
    warning: Option<String>,
}

impl Core {
    pub fn open(path: &Path, search: Search) -> Result<Self> {
        Self::new(Input::open(path)?, search)
    }

    /// `None` unless the input starts as an ELF core does; else whether its headers list any memory.
    pub fn probe(input: &Input) -> Option<bool> {
        let header = Header::parse(&input.part(0, 64).ok()?).filter(|header| header.kind == ET_CORE)?;
        let entries = program_headers(input, &header, &mut Vec::new()).unwrap_or_default();
        Some(!layout::segments(&entries, input.size()).0.is_empty())
    }

    pub fn new(mut input: Input, search: Search) -> Result<Self> {
        let name = input.path.display().to_string();
        ensure!(
            input.size() > 0,
            "{name} is empty; check `ulimit -c` and the free space where it was written"
        );
        let header = match Header::parse(&input.part(0, 64)?) {
            Some(header) if header.kind == ET_CORE => header,
            Some(_) => bail!(
                "{name} is an ELF file but not a core; make a core with `gcore PID`, which pauses the process"
            ),
            None => bail!("{name} is not an ELF core file; `heaptrace scan` reads any file"),
        };
        let mut warnings = std::mem::take(&mut input.warnings);
        let entries = program_headers(&input, &header, &mut warnings)?;
        let (segments, dropped) = layout::segments(&entries, input.size());
        ensure!(
            !segments.is_empty(),
            "{name} lists no memory: it is corrupt, or truncated in its first bytes"
        );
        if dropped > 0 {
            warnings.push(format!("{name} is corrupt: {dropped} segments overlap others and are left out"));
        }

        let (mut notes, mut allowance) = (Notes::default(), MOST_NOTE_BYTES);
        for entry in entries.iter().filter(|entry| entry.kind == PT_NOTE) {
            let bytes = input.part(entry.offset, entry.file_size.min(allowance))?;
            allowance -= bytes.len() as u64;
            notes.add(header.machine, &bytes);
        }
        let machine = Machine { page_size: notes.page_size.unwrap_or(4096), ..header.machine };
        let (mappings, files) = (Vec::new(), Vec::new());
        let mut core = Self { input, machine, notes, segments, mappings, search, files, warnings };
        core.list_mappings()?;
        core.note_what_is_missing(&entries);
        if core.threads().iter().any(|thread| thread.thread_pointer.is_none()) {
            let heads = descriptors::robust_lists(&core);
            for thread in &mut core.notes.threads {
                thread.robust_list = heads.get(&thread.tid).copied();
            }
        }
        Ok(core)
    }

    fn list_mappings(&mut self) -> Result<()> {
        if let Some(root) = &self.search.sysroot {
            ensure!(root.is_dir(), "--sysroot {} is not a directory", root.display());
        }
        let mut files = std::mem::take(&mut self.notes.files);
        if let Some(exe) = &self.search.exe {
            let (_, image) = files::open_image(exe).with_context(|| format!("--exe {}", exe.display()))?;
            if files.is_empty() {
                files = self.place(exe, &image).unwrap_or_default();
                self.notes.entry = files.first().map(|file| file.start);
            }
        }
        self.mappings = layout::mappings(&self.segments, files);
        let exe = self.notes.entry.and_then(|entry| self.mapping_at(entry)).map(|mapping| mapping.inode);
        for mapping in &mut self.mappings {
            let range = mapping.range();
            let holds = |address: Option<u64>| address.is_some_and(|a| range.contains(&a));
            if let Some(index) = (mapping.inode as usize).checked_sub(1) {
                self.files.resize_with(self.files.len().max(index + 1), MappedFile::default);
                let file = &mut self.files[index];
                file.is_exe = exe == Some(mapping.inode);
                file.base = file.base.or((mapping.offset == 0).then_some(mapping.start));
            } else if holds(self.notes.stack) {
                mapping.path = "[stack]".into();
            } else if holds(self.notes.vdso) {
                mapping.path = "[vdso]".into();
            }
        }
        Ok(())
    }

    /// The executable's mappings, for a core that lists no files: found by its first page.
    fn place(&self, path: &Path, image: &Image) -> Option<Vec<Mapping>> {
        let is_it = |s: &&Segment| self.image_at(s.address).is_some_and(|found| found.same_build(image));
        let bias = image.bias(self.segments.iter().find(is_it)?.address)?;
        let page = self.machine.page_size;
        let mut mappings = Vec::new();
        for part in &image.segments {
            let start = part.address.wrapping_add(bias) & !(page - 1);
            let end = part.address.wrapping_add(bias).checked_add(part.file_size)?;
            let end = end.checked_next_multiple_of(page)?;
            // The loader splits a segment where it makes the relocated part read-only.
            let splits = self.segments.iter().map(|s| s.address).filter(|at| start < *at && *at < end);
            let edges: Vec<u64> = [start].into_iter().chain(splits).chain([end]).collect();
            mappings.extend(edges.windows(2).map(|edge| Mapping {
                start: edge[0],
                end: edge[1],
                offset: (part.offset & !(page - 1)).wrapping_add(edge[0] - start),
                readable: true,
                writable: part.flags & PF_W != 0,
                executable: part.flags & PF_X != 0,
                path: path.into(),
                ..Mapping::default()
            }));
        }
        Some(mappings)
    }

    fn note_what_is_missing(&mut self, entries: &[ProgramHeader]) {
        let name = self.input.path.display();
        let whole = entries.iter().map(|entry| entry.offset.saturating_add(entry.file_size)).max();
        let cut: Vec<_> = self.segments.iter().filter(|segment| segment.present < segment.dumped).collect();
        if let Some(whole) = whole.filter(|whole| *whole > self.input.size()) {
            let (size, whole) = (units::bytes(self.input.size()), units::bytes(whole));
            let what = cut.first().map_or("all its memory is there".into(), |first| {
                let bytes = units::bytes(cut.iter().map(|segment| segment.dumped - segment.present).sum());
                let from = first.address + first.present;
                format!("{bytes} of memory in {} segments is missing, from address {from:#x} on", cut.len())
            });
            self.warnings.push(format!(
                "{name} is truncated at {size} of {whole}: {what}; check `ulimit -c`, the free disk space, \
                 and the size limits in coredump.conf"
            ));
        }
        if self.notes.threads.is_empty() {
            self.warnings.push(format!("{name} has no record of the threads and their registers"));
        }
        if self.files.is_empty() {
            self.warnings
                .push(format!("{name} has no list of mapped files; name the program with --exe FILE"));
        }
    }

    /// What the core lacks, and which of the files asked for so far could not be used.
    pub fn warnings(&self) -> Vec<String> {
        let files = self.files.iter().filter_map(|file| file.opened.get()?.warning.as_ref());
        self.warnings.iter().chain(files).cloned().collect()
    }

    pub fn input(&self) -> &Input {
        &self.input
    }

    /// In address order.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    fn segment_at(&self, address: u64) -> Option<&Segment> {
        let index = self.segments.partition_point(|segment| segment.address <= address).checked_sub(1)?;
        self.segments.get(index).filter(|segment| address - segment.address < segment.dumped)
    }

    /// How much of `range` lies in the first `length` bytes of any segment.
    fn overlap(&self, range: &Range<u64>, length: fn(&Segment) -> u64) -> u64 {
        let first = self.segments.partition_point(|segment| segment.address + length(segment) <= range.start);
        let near = self.segments[first..].iter().take_while(|segment| segment.address < range.end);
        near.map(|s| (s.address + length(s)).min(range.end).saturating_sub(s.address.max(range.start))).sum()
    }

    /// Reads from the one segment that holds `address`. `None` if none was meant to.
    fn read_dumped(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let segment = self.segment_at(address)?;
        let skip = address - segment.address;
        let length = segment.present.saturating_sub(skip).min(buffer.len() as u64) as usize;
        let read = length > 0 && self.input.read(segment.offset + skip, &mut buffer[..length]).is_ok();
        Some(if read { length } else { 0 })
    }

    /// Cores leave out code and constants, which the mapped file still has.
    fn read_mapped(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let mapping = self.mapping_at(address).filter(|mapping| !mapping.writable)?;
        let length = (mapping.end - address).min(buffer.len() as u64) as usize;
        let offset = mapping.offset.checked_add(address - mapping.start)?;
        self.file(mapping)?.as_ref().ok()?.read_at(&mut buffer[..length], offset).ok()
    }

    fn image_at(&self, base: u64) -> Option<Image> {
        let mut head = [0; Image::HEAD];
        let length = self.read_dumped(base, &mut head)?;
        Image::parse(&head[..length])
    }

    fn file(&self, mapping: &Mapping) -> Option<&Result<File, String>> {
        let file = self.files.get((mapping.inode as usize).checked_sub(1)?)?;
        let opened = file.opened.get_or_init(|| {
            let wanted = file.base.and_then(|base| self.image_at(base));
            let found = self.search.find(&mapping.path, file.is_exe, wanted.as_ref());
            let name = mapping.path.display();
            let (file, warning) = match (found, wanted) {
                (Err(why), Some(_)) => (Err(why.clone()), Some(why)),
                (Ok(found), Some(_)) => (Ok(found), None),
                // Most likely not a program or a library at all.
                (Err(why), None) => (Err(why), None),
                (Ok(found), None) if file.is_exe && self.search.exe.is_some() => {
                    (Ok(found), Some(format!("the core lacks the build id of {name}, so --exe is unchecked")))
                }
                (Ok(_), None) => {
                    let why =
                        format!("the core lacks the build id of {name}, so no names come from that file");
                    (Err(why.clone()), Some(why))
                }
            };
            Opened { file, warning }
        });
        Some(&opened.file)
    }
}

fn program_headers(input: &Input, header: &Header, warnings: &mut Vec<String>) -> Result<Vec<ProgramHeader>> {
    let (machine, entry_size) = (header.machine, header.entry_size() as u64);
    let mut count = u64::from(header.table_count);
    if header.table_count == PN_XNUM {
        let info = input.part(header.sections_offset.saturating_add(12 + 4 * machine.word_size as u64), 4)?;
        // The kernel puts that section header last, and the notes right after the program headers.
        let first = header.entries(&input.part(header.table_offset, entry_size)?);
        let before_notes = first.first().map(|notes| notes.offset.saturating_sub(header.table_offset));
        count = machine.u32(&info).map(u64::from).or(before_notes.map(|size| size / entry_size)).unwrap_or(0);
    }
    let entries = header.entries(&input.part(header.table_offset, count.min(MOST_SEGMENTS) * entry_size)?);
    if (entries.len() as u64) < count {
        let (name, read) = (input.path.display(), entries.len());
        warnings
            .push(format!("{name} is truncated or corrupt: only {read} of its {count} segments are listed"));
    }
    Ok(entries)
}

impl Memory for Core {
    fn machine(&self) -> Machine {
        self.machine
    }

    fn pid(&self) -> Option<u32> {
        self.notes.pid
    }

    fn command(&self) -> String {
        let executable = self.notes.entry.and_then(|entry| self.mapping_at(entry));
        command_line::shown(&[&self.notes.command], executable.map_or(Path::new(""), |mapping| &mapping.path))
    }

    fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    fn threads(&self) -> &[Thread] {
        &self.notes.threads
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            // Whatever was read lies in a segment or a mapping, and those do not wrap around.
            let (at, rest) = (address + done as u64, &mut buffer[done..]);
            match self.read_dumped(at, rest).or_else(|| self.read_mapped(at, rest)) {
                None | Some(0) => break,
                Some(length) => done += length,
            }
        }
        done
    }

    fn open(&self, mapping: &Mapping) -> io::Result<File> {
        match self.file(mapping) {
            Some(Ok(file)) => File::open(crate::procfs::fd_path(file)),
            Some(Err(why)) => Err(io::Error::other(why.clone())),
            None => Err(io::Error::other("no file backs the mapping")),
        }
    }

    fn root(&self) -> Option<Arc<File>> {
        File::open(self.search.sysroot.as_ref()?).ok().map(Arc::new)
    }

    fn touched(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let first = self.segments.partition_point(|segment| segment.address + segment.present <= range.start);
        let mut parts = Vec::new();
        for segment in self.segments[first..].iter().take_while(|segment| segment.address < range.end) {
            let start = range.start.saturating_sub(segment.address);
            let end = (range.end - segment.address).min(segment.present);
            let address = |offset: u64| offset - segment.offset + segment.address;
            let data = self.input.data(segment.offset + start..segment.offset + end);
            parts.extend(data.into_iter().map(|part| address(part.start)..address(part.end)));
        }
        parts
    }

    fn absent(&self, range: Range<u64>) -> u64 {
        range.end.saturating_sub(range.start) - self.overlap(&range, |segment| segment.present)
    }

    fn cut(&self, range: Range<u64>) -> u64 {
        self.overlap(&range, |segment| segment.dumped) - self.overlap(&range, |segment| segment.present)
    }
}
