//! Which allocators of a process get a gate, and where they are.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use heaptrace_binary::runtime::python::{CopiedVariables, chosen_allocator};
use heaptrace_os::elf::{FileId, Module};
use heaptrace_os::ptrace::retry_while_busy;
use heaptrace_profile::Note;

use super::pools::{self, Pools};
use crate::gate::{self, Allocator, Survey};
use crate::probe::patch::{self, Patch};
use crate::recording::{MappedFile, Process};

/// The files with an allocator that a process may have. A recording lags behind its processes, so the
/// addresses come from `/proc`, but for code that has been moved out of its file.
pub struct Code {
    files: Vec<Arc<MappedFile>>,
    /// The programs that hold variables of their libpython.
    with_python_copies: Vec<Arc<MappedFile>>,
    /// A file, its addresses, and what turns those into offsets.
    moved: Vec<(FileId, Range<u64>, u64)>,
}

impl Code {
    pub fn of(process: &Process) -> Self {
        let moved = process.code.placements().filter(|(_, is_moved)| *is_moved);
        Self {
            moved: moved.map(|(placed, _)| (placed.mapped.module.id, placed.range, placed.bias)).collect(),
            ..Self::expected(&process.code.files().cloned().collect::<Vec<_>>())
        }
    }

    pub fn expected(files: &[Arc<MappedFile>]) -> Self {
        let with_python_copies = files.iter().filter(|file| file.python_copies.is_some()).cloned().collect();
        let mut files: Vec<_> = files.iter().filter(|file| Self::has_allocator(file)).cloned().collect();
        files.sort_by_key(|file| file.module.id);
        files.dedup_by_key(|file| file.module.id);
        Self { files, with_python_copies, moved: Vec::new() }
    }

    /// The addresses at which a process has a file's code, each with what turns them into offsets.
    fn places(&self, module: &Module, survey: &Survey) -> Vec<(Range<u64>, u64)> {
        // An overlay may put a layer's number in the high bits.
        let mapped =
            survey.mappings.iter().filter(|it| it.executable && it.inode as u32 == module.id.inode as u32);
        let mapped = mapped.map(|it| (it.range(), it.offset.wrapping_sub(it.start)));
        let moved = self.moved.iter().filter(|(id, ..)| *id == module.id);
        mapped.chain(moved.map(|(_, range, bias)| (range.clone(), *bias))).collect()
    }

    /// What turns a file's addresses into the process's, as some code shows. `dlmopen` can load a library twice.
    fn shifts(&self, module: &Module, survey: &Survey, code: u64) -> BTreeSet<u64> {
        let address = |(range, bias): (Range<u64>, u64)| {
            Some(module.offset_of(code)?.wrapping_sub(bias)).filter(|at| range.contains(at))
        };
        self.places(module, survey).into_iter().filter_map(address).map(|at| at.wrapping_sub(code)).collect()
    }

    fn python_copies(&self, survey: &Survey) -> CopiedVariables {
        let loaded = |file: &Arc<MappedFile>| {
            let code = file.module.segments().iter().find(|segment| segment.executable)?.address;
            Some(file.python_copies?.loaded(self.shifts(&file.module, survey, code).pop_first()?))
        };
        self.with_python_copies.iter().find_map(loaded).unwrap_or_default()
    }

    pub fn has_allocator(file: &MappedFile) -> bool {
        !file.allocator.names.is_empty() || file.python.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}

#[derive(Default)]
pub struct Plans {
    by_file: HashMap<FileId, Result<Arc<[Patch]>, String>>,
    pub descriptions: Arc<[String]>,
}

impl Plans {
    /// A wrapper of `malloc` gets no patches: the gate of the allocator behind it sees its calls.
    fn of(&mut self, file: &MappedFile) -> Result<Arc<[Patch]>> {
        let (module, allocator) = (&file.module, &file.allocator);
        let plan = || match allocator.names[..] {
            _ if allocator.is_known() || allocator.names == ["tbbmalloc"] => {
                patch::plan(module, file.table(), allocator)
            }
            ["malloc"] if module.links_to(&["dlsym", "dlvsym", "__libc_malloc"]) => Ok(Vec::new()),
            _ => bail!(
                "its allocator is not a known one, so an exception or a cancellation might fail in the patched code"
            ),
        };
        let planned = self.by_file.entry(module.id).or_insert_with(|| {
            let patches = plan().map_err(|error| format!("in {}, {error:#}", module.path.display()))?;
            let described =
                patches.iter().map(|patch| format!("{} of {}", patch.describe(), module.path.display()));
            self.descriptions = self.descriptions.iter().cloned().chain(described).collect();
            Ok(patches.into())
        });
        planned.clone().map_err(|error| anyhow!(error))
    }

    pub fn forget(&mut self, files: &[FileId]) {
        files.iter().for_each(|file| drop(self.by_file.remove(file)));
    }

    pub fn check_files(&mut self, code: &Code) -> Result<()> {
        let mut files = code.files.iter().filter(|file| !file.allocator.names.is_empty());
        files.try_for_each(|file| self.of(file).map(drop))
    }

    pub fn allocators(&mut self, code: &Code, survey: &Survey) -> Result<Found> {
        let mut found = Found::default();
        for file in code.files.iter().filter(|file| !file.allocator.names.is_empty()) {
            let module = &file.module;
            let patches = if code.places(module, survey).is_empty() { continue } else { self.of(file)? };
            let Some(first) = patches.first() else {
                found.caveats.push(Note::WrapperNotPatched { file: module.path.clone() });
                continue;
            };
            found.allocators.extend(code.shifts(module, survey, first.address()).into_iter().map(|shift| {
                Allocator {
                    module: module.clone(),
                    patches: patches.clone(),
                    probed: file.allocator.probes().map(|probe| probe.offset).collect(),
                    shift,
                }
            }));
        }
        let is_mapped = |file: &&Arc<MappedFile>| !code.places(&file.module, survey).is_empty();
        for file in code.files.iter().filter(|file| file.python.is_some()).filter(is_mapped) {
            let landmark = file.known_python().map(|python| python.landmark());
            let shift = landmark.and_then(|at| code.shifts(&file.module, survey, at).pop_first());
            match shift
                .map_or(Pools::Unknown, |shift| pools::plan(file, survey, shift, code.python_copies(survey)))
            {
                Pools::Patchable(allocator) => found.allocators.push(allocator),
                Pools::Unused => {}
                Pools::Unknown if chosen_allocator(survey.pid) == b"malloc" => {}
                Pools::Starting(sign) => found.awaited = Some(sign),
                Pools::Unknown => {
                    found.caveats.push(Note::PoolsNotPatched { file: file.module.path.clone() })
                }
            }
        }
        Ok(found)
    }
}

#[derive(Default)]
pub struct Found {
    pub allocators: Vec<Allocator>,
    pub caveats: Vec<Note>,
    /// There will be more to patch once the word at this address is not zero.
    pub awaited: Option<u64>,
}

/// Says why the process could not be patched. It changes nothing.
pub fn check(process: &Process, is_recorded: bool) -> Result<()> {
    let (pid, code) = (process.pid, Code::of(process));
    retry_while_busy(pid, || {
        let survey = Survey::of(pid)?.ok_or_else(|| anyhow!("it has exited"))?;
        gate::check(&survey, &Plans::default().allocators(&code, &survey)?.allocators, is_recorded)
    })
}
