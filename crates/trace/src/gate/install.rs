//! Puts gates into a process: proves first that it is safe, and then stops it once.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use heaptrace_common::probe::Role;
use heaptrace_os::elf::Module;
use heaptrace_os::files::ReadAt;
use heaptrace_os::process::maps::{self, Mapping};
use heaptrace_os::process::{self, Status};
use heaptrace_os::procfs::Proc;
use heaptrace_os::ptrace::Busy;
use heaptrace_os::ptrace::remote::{Gadgets, Halted};
use heaptrace_profile::units;
use procfs_core::process::LimitValue;

use super::data::{self, Data, Draws};
use super::image::{self, Image, Jump, Site};
use super::recorder::{self, Library};
use super::{Claim, Gate, NAME, Survey, mapping, place};
use crate::probe::patch::Patch;

/// An allocator as a process has it mapped.
pub struct Allocator {
    pub module: Arc<Module>,
    pub patches: Arc<[Patch]>,
    /// The offsets in the file at which a trace without a gate would have breakpoints.
    pub probed: Vec<u64>,
    /// Turns an address in the file into one in the process, with wrapping.
    pub shift: u64,
}

impl Allocator {
    fn code(&self) -> Range<u64> {
        let ends = || self.patches.iter().flat_map(|patch| [patch.code.start, patch.code.end]);
        ends().min().unwrap_or(0).wrapping_add(self.shift)..ends().max().unwrap_or(0).wrapping_add(self.shift)
    }

    /// But for `jumps`, the code is the file's wherever a patch or a probe would rely on it.
    fn check(&self, survey: &Survey, jumps: &[&Jump]) -> Result<()> {
        let probed =
            self.probed.iter().filter_map(|offset| self.module.address_of(*offset)).map(|at| at..at + 1);
        let in_code = self.patches.iter().filter(|patch| patch.pointed_to.is_none());
        for range in in_code.map(|patch| patch.code.clone()).chain(probed) {
            let (start, length) = (range.start.wrapping_add(self.shift), (range.end - range.start) as usize);
            let mut expected = self.module.bytes_at(range.start, length).context("code is missing")?;
            for (address, byte) in jumps.iter().flat_map(|jump| (jump.address..).zip(&jump.patched)) {
                if let Some(own) = expected.get_mut(address.wrapping_sub(start) as usize) {
                    *own = *byte;
                }
            }
            ensure!(survey.memory.value_at::<u8>(start).is_ok(), Busy("its code is being replaced"));
            let is_same = survey.holds(start, &expected);
            let is_still_mapped = |now: Vec<Mapping>| {
                survey.mappings.iter().filter(|it| it.executable).all(|it| now.contains(it))
            };
            ensure!(
                is_same || survey.proc.mappings().is_ok_and(is_still_mapped),
                Busy("its code is being replaced")
            );
            ensure!(
                is_same,
                "its code differs from {}, as when another trace has probes in the allocator or a tool has hooked it",
                self.module.path.display()
            );
        }
        Ok(())
    }
}

/// What gets the calls that a gate chooses.
pub enum Sink<'a> {
    /// A probe. The function gets the file of each gate before that is touched.
    Probe(&'a mut dyn FnMut(&File) -> Result<()>),
    /// A copy of the library, for the trace of this token.
    Recorder(&'a Library, u64),
}

/// What a process needs to have its gates.
struct Work {
    /// Those that it lacks.
    unmapped: Vec<Image>,
    /// The positions in the survey of those that it has.
    reused: Vec<usize>,
    data: u64,
    lacks_data: bool,
    /// Jumps into gates of another make.
    obsolete: Vec<Jump>,
    jumps: Vec<Jump>,
    covered: BTreeMap<u64, u64>,
    /// No call reaches a gate, so the set has missed frees.
    is_idle: bool,
}

impl Work {
    fn plan(
        survey: &Survey,
        allocators: &[Allocator],
        tracks_frees: bool,
        is_recorded: bool,
    ) -> Result<Self> {
        let placed: Vec<&Jump> = survey.jumps().collect();
        allocators.iter().try_for_each(|allocator| allocator.check(survey, &placed))?;
        let owner = survey.gates.iter().find(|gate| gate.has_data() && gate.file.is_none() == is_recorded);
        let mut data = owner.map(|gate| gate.manifest.data);
        let mut taken: Vec<_> = survey.mappings.iter().map(|it| (it.range(), it.path.as_path())).collect();
        let (mut unmapped, mut reused, mut jumps, mut covered) =
            (Vec::new(), Vec::new(), Vec::new(), BTreeMap::new());
        for allocator in allocators {
            let Allocator { module, patches, shift, .. } = allocator;
            let build =
                |gate, data| Image::build(module, patches, Site { gate, data, shift: *shift, is_recorded });
            let existing = survey.gates.iter().enumerate().find_map(|(index, gate)| {
                let (file, start) =
                    gate.file.as_ref().map_or((&survey.memory, gate.mapping.start), |file| (file, 0));
                Some((index, build(gate.mapping.start, data?).ok().filter(|image| image.is_in(file, start))?))
            });
            let image = match &existing {
                Some((index, image)) => {
                    reused.push(*index);
                    image
                }
                None => {
                    let bytes = image::BYTES + if data.is_none() { data::BYTES } else { 0 };
                    let gate = place::find_room(&taken, &allocator.code(), bytes, module.is_program());
                    let gate = gate.with_context(|| {
                        format!("there is no free address within a jump's reach of {}", module.path.display())
                    })?;
                    let position = taken.partition_point(|(range, _)| range.start < gate);
                    taken.insert(position, (gate..gate + bytes, Path::new("")));
                    unmapped.push(build(gate, *data.get_or_insert(gate + image::BYTES))?);
                    &unmapped[unmapped.len() - 1]
                }
            };
            let wanted = patches.iter().map(|patch| tracks_frees || !patch.cookie.is(Role::Free));
            jumps.extend(image.manifest.jumps.iter().zip(wanted).filter(|it| it.1).map(|it| it.0.clone()));
            covered.extend(&image.covered);
        }
        if !unmapped.is_empty() {
            check_limits(&survey.proc)?;
        }
        let is_reused =
            |jump: &Jump| reused.iter().any(|index| survey.gates[*index].manifest.jumps.contains(jump));
        let is_in_the_way =
            |jump: &Jump| allocators.iter().any(|allocator| allocator.code().contains(&jump.address));
        let is_probed = |jump: &&Jump| {
            survey.gates.iter().any(|it| it.file.is_some() && it.manifest.jumps.contains(jump))
        };
        let obsolete = placed.iter().copied().filter(|jump| is_in_the_way(jump) && !is_reused(jump));
        Ok(Self {
            obsolete: obsolete.cloned().collect(),
            data: data.context("it has no allocator that can be patched")?,
            lacks_data: owner.is_none_or(|gate| gate.mapping.end > gate.manifest.data),
            is_idle: !placed.iter().any(|jump| is_reused(jump))
                && (is_recorded || !placed.iter().any(is_probed)),
            unmapped,
            reused,
            jumps,
            covered,
        })
    }

    fn maps(&self) -> bool {
        self.lacks_data || !self.unmapped.is_empty()
    }
}

/// The gate must not take the memory that the process still needs.
fn check_limits(proc: &Proc) -> Result<()> {
    const LEAST_LEFT: u64 = 8 * data::BYTES;
    let (Some(limits), Ok(Status { sizes, .. })) = (proc.limits(), proc.status()) else { return Ok(()) };
    for (name, limit, used) in [
        ("RLIMIT_DATA", limits.max_data_size, sizes.data),
        ("RLIMIT_AS", limits.max_address_space, sizes.address_space),
    ] {
        let is_near = matches!(limit.soft_limit, LimitValue::Value(most) if most < used + LEAST_LEFT);
        ensure!(
            !is_near,
            "it is too near its {name} to spare {} for the sampling code",
            units::bytes(data::BYTES)
        );
    }
    Ok(())
}

/// Says why [`Installation::new`] would refuse, and changes nothing. Only a seccomp filter takes a stop to read.
pub fn check(survey: &Survey, allocators: &[Allocator], is_recorded: bool) -> Result<()> {
    survey.claim_all()?;
    let work = Work::plan(survey, allocators, true, is_recorded)?;
    let (status, gadgets) = (Status::read(survey.pid)?, Gadgets::find(&survey.memory, &survey.mappings)?);
    ensure!(status.dead || status.tracer == 0, "a debugger or another tracer is attached to it");
    if (work.maps() || is_recorded) && (status.seccomp || status.shadow_stack) {
        let mut halted = Halted::new(survey.pid)?;
        halted.check_borrowing(gadgets, &mapping::examples(work.data, is_recorded))?;
        if is_recorded {
            halted.check_every_thread(&recorder::calls_of_threads(work.data))?;
        }
    }
    Ok(())
}

/// The gates of a process, with their jumps in place.
pub struct Installation {
    pub gates: Vec<Gate>,
    pub data: Data,
    jumps: Vec<Jump>,
    /// The mappings of code that they are in.
    code: Vec<Mapping>,
    /// Whether any jump had to be written.
    pub is_new: bool,
    /// The process's mappings, if it has got new memory to record into.
    pub new_recorder: Option<Vec<Mapping>>,
    pub pause: Duration,
}

impl Installation {
    /// Call it as the process's tracer. `halted` is for one that is stopped already, and stays so. New gates
    /// choose no call until their [`Data`] says so.
    pub fn new(
        mut survey: Survey,
        allocators: &[Allocator],
        tracks_frees: bool,
        halted: Option<&mut Halted>,
        mut sink: Sink,
    ) -> Result<Self> {
        let token = if let Sink::Recorder(_, token) = sink { Some(token) } else { None };
        survey.check_recorder(token.unwrap_or(0))?;
        for file in survey.gates.iter().flat_map(|gate| &gate.file) {
            match &mut sink {
                Sink::Probe(claim) => claim(file)?,
                Sink::Recorder(..) => drop(Claim::take(Arc::new(file.try_clone()?), survey.pid)?),
            }
        }
        let work = Work::plan(&survey, allocators, tracks_frees, token.is_some())?;
        let data = Data { memory: survey.memory.try_clone()?, address: work.data };
        let lacks_recorder = token.is_some() && (work.lacks_data || Some(data.setup()?.token) != token);
        let missing: Vec<&Jump> =
            work.jumps.iter().filter(|jump| !survey.holds(jump.address, &jump.patched)).collect();
        let (mut gates, mut pause) = (Vec::new(), Duration::ZERO);
        let is_new = !missing.is_empty() || lacks_recorder;
        if is_new {
            let Survey { memory, mappings, .. } = &survey;
            if (work.is_idle || lacks_recorder) && !work.lacks_data {
                data.set_draws(Draws::None)?;
                data.forget_blocks()?;
            }
            let needs =
                (work.maps() || lacks_recorder).then(|| Gadgets::find(memory, mappings)).transpose()?;
            let left_open = || if token.is_none() { mapping::left_open(&survey.proc) } else { Vec::new() };
            let needs = needs.map(|gadgets| (gadgets, left_open()));
            let mut own = None;
            let halted = match halted {
                Some(halted) => halted,
                None => own.insert(Halted::new(survey.pid)?),
            };
            if lacks_recorder {
                halted.check_every_thread(&recorder::calls_of_threads(work.data))?;
            }
            let expect = |jump: &Jump, code: &[u8]| {
                ensure!(survey.holds(jump.address, code), Busy("its code keeps changing"));
                Ok(())
            };
            for jump in &work.obsolete {
                expect(jump, &jump.patched)?;
                halted.write_code(memory, jump.address, &jump.original)?;
            }
            missing.iter().try_for_each(|jump| expect(jump, &jump.original))?;
            // Writing a byte as it is shows whether the kernel allows that, before anything is mapped.
            if let Some(first) = missing.first() {
                let written = halted.write_code(memory, first.address, &first.original[..1]);
                written.context("its code cannot be written, as with proc_mem.force_override=never")?;
            }
            if let Some((gadgets, left_open)) = needs {
                let (examples, name) =
                    (mapping::examples(work.data, token.is_some()), NAME.to_bytes_with_nul());
                let thread = &mut halted.borrow(memory, mappings, gadgets, &examples, name)?;
                mapping::close_left_open(thread, &left_open)?;
                for image in &work.unmapped {
                    match &mut sink {
                        Sink::Probe(claim) => {
                            gates.push(Gate::mapped(mapping::map_gate(thread, image, claim)?, image)?)
                        }
                        Sink::Recorder(..) => mapping::map_anonymous_gate(thread, image, memory)?,
                    }
                }
                if work.lacks_data {
                    mapping::map_data_at(thread, work.data)?;
                }
                if let (true, Sink::Recorder(library, _)) = (lacks_recorder, sink) {
                    library.map(thread, &data)?;
                }
            }
            if work.is_idle {
                data.set_draws(Draws::None)?;
            }
            halted.redirect(memory, mappings, &work.covered)?;
            missing.iter().try_for_each(|jump| halted.write_code(memory, jump.address, &jump.patched))?;
            pause = own.map_or(pause, Halted::release);
        }
        let new_recorder = lacks_recorder.then(|| survey.mappings.clone());
        let found = std::mem::take(&mut survey.gates).into_iter().enumerate();
        gates.extend(found.filter(|(index, _)| work.reused.contains(index)).map(|(_, gate)| gate));
        survey
            .mappings
            .retain(|it| it.executable && work.jumps.iter().any(|jump| it.range().contains(&jump.address)));
        Ok(Self { gates, data, jumps: work.jumps, code: survey.mappings, is_new, new_recorder, pause })
    }

    /// Something has written over a jump, so that calls pass the gate by.
    pub fn is_damaged(&self, pid: u32) -> bool {
        let differs = |address: u64, expected: &[u8]| {
            self.data.memory.bytes_at(address, expected.len()).is_ok_and(|found| found != expected)
        };
        let inode_at = |all: &[Mapping], address| maps::at(all, address).map(|it| it.inode);
        let mut changed = self.jumps.iter().filter(|jump| differs(jump.address, &jump.patched));
        changed.any(|jump| match inode_at(&self.code, jump.address) {
            // A library that has been closed has no jumps, even if it has been opened again.
            Some(inode) => {
                let now = process::mappings(pid);
                let mut same_file =
                    self.jumps.iter().filter(|it| inode_at(&self.code, it.address) == Some(inode));
                inode_at(&now.unwrap_or_default(), jump.address) == Some(inode)
                    && same_file.any(|other| !differs(other.address, &other.patched))
            }
            // A table of pointers begins with a context. A hook sets that, and passes its calls on.
            None => !differs(jump.address - 8, &[0; 8]),
        })
    }
}

impl Gate {
    fn mapped(file: File, image: &Image) -> Result<Self> {
        let (start, inode) = (image.site.gate, std::os::unix::fs::MetadataExt::ino(&file.metadata()?));
        let mapping = Mapping { start, end: start + image::BYTES, inode, ..Mapping::default() };
        Ok(Self { mapping, file: Some(file), manifest: image.manifest.clone() })
    }
}
