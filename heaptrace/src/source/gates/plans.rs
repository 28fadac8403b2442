//! Which allocators of a process get a gate, and where they are.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};

use crate::caveat::Caveat;
use crate::gate::{self, Allocator, Survey};
use crate::probe::patch::{self, Patch};
use crate::recording::{MappedFile, Process};
use crate::remote;
use crate::target::module::FileId;

/// The files with an allocator that a process may have. A recording lags behind its processes, so the
/// addresses come from `/proc`, but for code that has been moved out of its file.
pub struct Code {
    files: Vec<Arc<MappedFile>>,
    /// A file, its addresses, and what turns those into offsets.
    moved: Vec<(FileId, std::ops::Range<u64>, u64)>,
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
        let mut files: Vec<_> =
            files.iter().filter(|file| !file.allocator.names.is_empty()).cloned().collect();
        files.sort_by_key(|file| file.module.id);
        files.dedup_by_key(|file| file.module.id);
        Self { files, moved: Vec::new() }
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
                "its allocator is not a known one, so an exception or a cancellation might meet the gate"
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
        code.files.iter().try_for_each(|file| self.of(file).map(drop))
    }

    /// Also tells of the wrappers.
    pub fn allocators(&mut self, code: &Code, survey: &Survey) -> Result<(Vec<Allocator>, Vec<Caveat>)> {
        let (mut allocators, mut caveats) = (Vec::new(), Vec::new());
        for file in &code.files {
            let module = &file.module;
            // An overlay may put a layer's number in the high bits.
            let mapped = survey
                .mappings
                .iter()
                .filter(|it| it.executable && it.inode as u32 == module.id.inode as u32);
            let moved = code
                .moved
                .iter()
                .filter(|(id, ..)| *id == module.id)
                .map(|(_, range, bias)| (range.clone(), *bias));
            let places: Vec<_> =
                mapped.map(|it| (it.start..it.end, it.offset.wrapping_sub(it.start))).chain(moved).collect();
            let patches = if places.is_empty() { continue } else { self.of(file)? };
            let Some((address, offset)) =
                patches.first().and_then(|it| Some((it.address(), module.offset_of(it.address())?)))
            else {
                caveats.push(Caveat::WrapperNotPatched { file: module.path.clone() });
                continue;
            };
            // `dlmopen` can load a library twice.
            let found = places
                .iter()
                .filter_map(|(range, bias)| Some(offset.wrapping_sub(*bias)).filter(|at| range.contains(at)));
            allocators.extend(found.collect::<BTreeSet<_>>().into_iter().map(|at| Allocator {
                module: module.clone(),
                patches: patches.clone(),
                probed: file.allocator.probes().map(|probe| probe.offset).collect(),
                shift: at.wrapping_sub(address),
            }));
        }
        Ok((allocators, caveats))
    }
}

/// Says why the process could not be patched. It changes nothing.
pub fn check(process: &Process) -> Result<()> {
    let (pid, code) = (process.pid, Code::of(process));
    remote::patiently(pid, || {
        let survey = Survey::of(pid)?.ok_or_else(|| anyhow!("it has exited"))?;
        gate::check(&survey, &Plans::default().allocators(&code, &survey)?.0)
    })
}
