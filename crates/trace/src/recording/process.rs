//! A traced process: who it is, the call paths of its sites, and its ledger.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use foldhash::HashMap;
use heaptrace_binary::runtime::jit::{Jit, Recipes};
use heaptrace_binary::runtime::own_heaps;
use heaptrace_binary::symbols::{Code, JitMap, Location};
use heaptrace_binary::unwind::{Return, Walk};
use heaptrace_common::event::ending;
use heaptrace_common::rule::{Base, Rule};
use heaptrace_os::files::overlay::is_rewritten;
use heaptrace_os::own::privilege;
use heaptrace_os::process::Status;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::python::is_interpreter;
use heaptrace_profile::{Frame, Incomplete, Note};

use super::code::CodeMap;
use super::files::{Backing, Files, MappedFile};
use super::frames::{self, Position, RuntimeStack, Step};
use super::leaks::LeakCheck;
use super::{Settings, copies};
use crate::gate;
use crate::ledger::{Amount, ProcessLedger};

/// What a new stack keeps once its process has [`Settings::most_sites`].
pub const FRAMES_WHEN_FULL: usize = 4;

/// The stack of a site.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallPath {
    /// Indices of [`Process::positions`].
    pub frames: Arc<[u32]>,
    pub incomplete: Option<Incomplete>,
}

/// What a return address means while the code stays as it is.
#[derive(Clone, Copy)]
struct Meaning {
    /// It is in heaptrace's own gate or library.
    is_hidden: bool,
    is_evaluator: bool,
    position: Option<u32>,
}

#[derive(Default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub command: String,
    /// The user named it, by its pid or its command.
    pub is_target: bool,
    pub seed: u64,
    pub exited_ns: Option<u64>,
    pub root: Option<Arc<File>>,
    pub code: CodeMap,
    pub allocators: BTreeSet<&'static str>,
    /// One of its files holds a CPython, known or not.
    pub has_python: bool,
    /// What its files have that cannot be seen.
    pub caveats: BTreeSet<Note>,
    pub positions: Vec<Position>,
    /// By the site's number less one: the first site has no stack.
    pub paths: Vec<CallPath>,
    /// The address space of its latest stack.
    pub space: u64,
    /// A place in a file is the same location wherever the file is loaded.
    by_place: HashMap<(usize, u64), u32>,
    by_runtime_frame: HashMap<Arc<Frame>, u32>,
    /// The same by address, for the frames that Python's code objects keep, and that are held here too.
    by_python_frame: HashMap<usize, (Arc<Frame>, u32)>,
    /// For one version of the code.
    meanings: (u64, HashMap<u64, Meaning>),
    by_path: HashMap<CallPath, u32>,
    jit_map: OnceLock<Arc<JitMap>>,
    /// Once a JIT has been looked at: its reader, unless its version is unknown.
    pub jit: Option<Option<Jit>>,
    /// Stacks with a runtime's frame that could no longer be named.
    pub stacks_named_late: u64,
    /// Stacks that pass through Python's evaluator, and came with none of its frames.
    pub stacks_without_python: u64,
    /// The sizes of the System V segments that it has attached, by address.
    pub segments: HashMap<u64, u64>,
    /// The parent whose pages it has had since the fork.
    pub shares_with: Option<u32>,
    pub leaks: LeakCheck,
    pub ledger: ProcessLedger,
}

impl Process {
    pub fn new(pid: u32, seed: u64) -> Self {
        Self { pid, seed, ..Self::default() }
    }

    pub fn forked(&mut self, pid: u32, seed: u64, measure: Measure) -> Self {
        let shares_with = (measure == Measure::Pages).then_some(self.pid);
        Self {
            ledger: if shares_with.is_some() { self.ledger.share_pages() } else { self.ledger.forked() },
            shares_with,
            command: self.command.clone(),
            root: self.root.clone(),
            code: self.code.clone(),
            allocators: self.allocators.clone(),
            has_python: self.has_python,
            caveats: self.caveats.clone(),
            ..Self::new(pid, seed)
        }
    }

    /// The stack of a site. The first has none.
    pub fn path(&self, site: usize) -> Option<&CallPath> {
        self.paths.get(site.checked_sub(1)?)
    }

    pub fn has_live_blocks(&self) -> bool {
        self.ledger.sites().iter().any(|site| site.live != Amount::default())
    }

    /// Reads its name and code from `/proc`, and gives all its mappings.
    pub fn inspect(&mut self, files: &mut Files) -> Result<Vec<Mapping>> {
        let pid = self.pid;
        let proc = Proc::live(pid);
        heaptrace_os::own::descriptors::check()?;
        let proc = proc.with_context(|| format!("process {pid} has exited"))?;
        let mappings = proc.mappings().with_context(|| {
            format!("cannot read the mappings of process {pid}; {}", privilege::remedy("CAP_SYS_PTRACE"))
        })?;
        self.name = Status::read(pid).map(|status| status.name).unwrap_or_default();
        self.command = proc.command_line().unwrap_or_else(|| self.name.clone());
        self.root = files.root(&proc);
        let mut foreign = Vec::new();
        for (index, mapping) in mappings.iter().enumerate().filter(|(_, mapping)| mapping.executable) {
            let mut backing = files.open(&proc, self.root.as_ref(), mapping, true);
            if matches!(&backing, Backing::File(it) if is_rewritten(&it.module.file, mapping, &mappings, &proc))
            {
                self.caveats.insert(Note::RewrittenOnOverlay { file: mapping.path.clone() });
                backing = Backing::Unreadable(mapping.path.as_path().into());
            }
            // The kernel's own code has a label in brackets.
            let is_kernels = mapping.path.as_os_str().as_encoded_bytes().starts_with(b"[v");
            foreign.extend((!matches!(backing, Backing::File(_)) && !is_kernels).then_some(index));
            self.code.map(mapping, backing);
        }
        self.find_copies(&proc, files, &mappings, &foreign);
        self.code.files().cloned().collect::<Vec<_>>().iter().for_each(|mapped| self.note_file(mapped));
        heaptrace_os::own::descriptors::check().map(|()| mappings)
    }

    /// Finds the moved code among the `foreign` mappings, which no ELF file backs. It is the program's,
    /// or that of a library whose other parts lie next to it.
    fn find_copies(&mut self, proc: &Proc, files: &mut Files, mappings: &[Mapping], foreign: &[usize]) {
        let mut places = copies::program(proc, files, self.root.as_ref()).unwrap_or_default();
        self.code.program = places.first().map(|placed| placed.mapped.module.id);
        // The loader fills the gaps between segments with parts of the file that belong to none.
        let is_file = |index: &usize| {
            mappings[*index].inode != 0 && mappings[*index].readable && foreign.binary_search(index).is_err()
        };
        let neighbours =
            foreign.iter().flat_map(|&at| [(0..at).rfind(is_file), (at..mappings.len()).find(is_file)]);
        for mapping in neighbours.flatten().collect::<BTreeSet<_>>().into_iter().map(|index| &mappings[index])
        {
            places.extend(copies::beside(mapping, &files.open(proc, self.root.as_ref(), mapping, true)));
        }
        let Ok(memory) = proc.memory() else { return };
        for placed in places {
            self.code.suspect(&placed);
            self.code.confirm_copies(&memory);
        }
    }

    /// The rule for a frame of one of its stacks.
    pub fn rule(&mut self, return_address: u64, recipes: &mut Recipes) -> Rule {
        self.settle(return_address);
        match self.code.rule(return_address) {
            Some(guess) if guess.is(Base::GuessedFp) => {
                self.jit_rule(return_address, recipes).unwrap_or(guess)
            }
            rule => rule.unwrap_or(Rule::STUCK),
        }
    }

    pub fn jit(&self) -> Option<&Jit> {
        self.jit.as_ref()?.as_ref()
    }

    fn jit_rule(&mut self, return_address: u64, recipes: &mut Recipes) -> Option<Rule> {
        let is_in_file = match self.code.find(return_address)? {
            (Backing::File(file), _) => file.jit.map(|_| true)?,
            _ => false,
        };
        self.start_jit();
        self.jit.as_mut()?.as_mut()?.rule(return_address, is_in_file, recipes)
    }

    /// It takes a while, and a stack that waits may name code that has gone.
    pub fn start_jit(&mut self) {
        if let Some((file, kind, shift)) = self.jit.is_none().then(|| self.code.jit()).flatten() {
            file.table();
            let started = Jit::start(kind, &file.module, shift, self.pid);
            self.jit = started.map(|jit| jit.map_err(|caveat| self.caveats.insert(caveat)).ok());
        }
    }

    /// Code has run at this address, so a copy that was being made there is finished.
    fn settle(&mut self, return_address: u64) {
        let Some(placed) = self.code.suspect_at(return_address) else { return };
        // A library that has been loaded there again since would pass for a copy of itself.
        let is_reloaded = |mapping: &Mapping| {
            placed.range.contains(&mapping.start)
                && mapping.inode as u32 == placed.mapped.module.id.inode as u32
        };
        let memory = Proc::live(self.pid)
            .filter(|proc| proc.mappings().is_ok_and(|all| !all.iter().any(is_reloaded)))
            .and_then(|proc| proc.memory().ok());
        self.code.settle(&placed, memory.as_ref());
    }

    pub fn note_file(&mut self, mapped: &MappedFile) {
        self.has_python |= mapped.python.is_some();
        self.allocators.extend(&mapped.allocator.names);
        let holds = |caveat: &&Note| !own_heaps::is_switched_off(caveat, self.pid);
        self.caveats.extend(mapped.allocator.caveats.iter().filter(holds).cloned());
        self.caveats.extend(mapped.python.as_ref().and_then(|python| python.as_ref().err()).cloned());
    }

    /// Drops what only a running process needs.
    pub fn retire(&mut self, time_ns: u64) {
        self.exited_ns = Some(time_ns);
        (self.code, self.root, self.by_place, self.by_runtime_frame, self.by_path, self.jit) =
            Default::default();
        (self.by_python_frame, self.meanings) = Default::default();
    }

    /// The site of a stack, whichever of the probes and the collector walked it.
    pub fn site(&mut self, walk: &Walk, runtime: &RuntimeStack, settings: &Settings) -> u32 {
        let is_whole = walk.ending == ending::ROOT && matches!(runtime.ending, 0 | ending::ROOT);
        let mut incomplete =
            match if walk.ending == ending::ROOT && !is_whole { runtime.ending } else { walk.ending } {
                ending::ROOT => walk.guessed.then_some(Incomplete::FramePointers),
                ending::DEPTH => Some(Incomplete::Depth),
                ending::STUCK => Some(Incomplete::Stuck),
                _ => Some(Incomplete::Lost),
            };
        // A guess that leads outside all code found no caller, only data.
        let mut frames = &walk.frames[..];
        if let [kept @ .., last] = frames
            && !kept.is_empty()
            && self.code.find(last.address).is_none()
        {
            frames = kept;
        }
        if self.meanings.0 != self.code.version {
            self.meanings = (self.code.version, HashMap::default());
        }
        let frames = frames.iter().map(|frame| (frame, self.meaning(frame.address, settings)));
        let frames: Vec<_> = frames.filter(|(_, meaning)| !meaning.is_hidden).collect();
        // The evaluator can touch a page before it has a frame, but calls nothing that allocates.
        let is_python = || frames.iter().skip(1).any(|(_, meaning)| meaning.is_evaluator);
        self.stacks_without_python += u64::from(runtime.ending == 0 && is_python());
        let steps =
            frames::interleave(&frames, &runtime.groups, |(_, meaning)| meaning.is_evaluator, is_whole);
        let mut frames = self.positions_of(steps, settings.detailed);
        let kept = self.within_depth(&frames, settings.stack_depth as usize);
        if kept < frames.len() {
            frames.truncate(kept);
            incomplete = Some(Incomplete::Depth);
        }
        let mut path = CallPath { frames: frames.into(), incomplete };
        let when_full = self.within_depth(&path.frames, FRAMES_WHEN_FULL);
        if self.paths.len() >= settings.most_sites
            && !self.by_path.contains_key(&path)
            && path.frames.len() > when_full
        {
            path = CallPath { frames: path.frames[..when_full].into(), incomplete: Some(Incomplete::Depth) };
        }
        *self.by_path.entry(path).or_insert_with_key(|path| {
            self.paths.push(path.clone());
            self.ledger.add_site()
        })
    }

    fn meaning(&mut self, address: u64, settings: &Settings) -> Meaning {
        *self.meanings.1.entry(address).or_insert_with(|| {
            let Some((Backing::File(file), at)) = self.code.find(address) else {
                return Meaning { is_hidden: false, is_evaluator: false, position: None };
            };
            let hides_gates = settings.gated || settings.measure == Measure::Pages;
            Meaning {
                is_hidden: file.is_agent || (hides_gates && gate::is_gate(&file.module.path)),
                is_evaluator: file
                    .known_python()
                    .is_some_and(|it| it.is_in_evaluator(&file.module, file.table(), at)),
                position: None,
            }
        })
    }

    fn positions_of(&mut self, steps: Vec<Step<(&Return, Meaning)>>, by_address: bool) -> Vec<u32> {
        let (mut positions, mut is_late) = (Vec::with_capacity(steps.len()), false);
        for step in steps {
            match (step, self.jit.as_mut().and_then(Option::as_mut)) {
                (Step::Runtime(frame), _) => positions.push(self.python_position(frame)),
                (Step::Native((Return { address, key }, _)), Some(jit)) if !key.words.is_empty() => {
                    let frames = jit.name(*address, key).unwrap_or_else(|| {
                        is_late = true;
                        vec![Arc::new(Frame {
                            module: jit.kind.language().module().map(Into::into),
                            ..Frame::default()
                        })]
                    });
                    self.caveats.extend(jit.take_caveats());
                    positions.extend(frames.is_empty().then(|| self.location(*address, by_address)));
                    positions.extend(frames.iter().map(|frame| self.runtime_position(frame)));
                }
                (Step::Native((_, Meaning { position: Some(position), .. })), _) => positions.push(*position),
                (Step::Native((frame, _)), _) => {
                    let position = self.location(frame.address, by_address);
                    self.meanings.1.entry(frame.address).and_modify(|it| it.position = Some(position));
                    positions.push(position);
                }
            }
        }
        self.stacks_named_late += u64::from(is_late);
        positions
    }

    fn python_position(&mut self, frame: &Arc<Frame>) -> u32 {
        let address = Arc::as_ptr(frame).addr();
        self.by_python_frame.get(&address).map(|(_, position)| *position).unwrap_or_else(|| {
            let position = self.runtime_position(frame);
            self.by_python_frame.insert(address, (frame.clone(), position));
            position
        })
    }

    fn runtime_position(&mut self, frame: &Arc<Frame>) -> u32 {
        *self.by_runtime_frame.entry(frame.clone()).or_insert_with(|| {
            self.positions.push(Position::Runtime(frame.clone()));
            self.positions.len() as u32 - 1
        })
    }

    /// How many of a stack's frames a limit on its depth keeps.
    pub fn within_depth(&self, frames: &[u32], depth: usize) -> usize {
        let mut counted = (0..frames.len()).filter(|at| self.positions[frames[*at] as usize].counts());
        counted.nth(depth).unwrap_or(frames.len())
    }

    /// `by_address` keeps apart the places in a file that was loaded twice, so that their addresses are true.
    fn location(&mut self, address: u64, by_address: bool) -> u32 {
        self.settle(address);
        let found = self.code.find(address);
        let place = match found {
            Some((Backing::File(mapped), _)) if by_address => {
                (Arc::as_ptr(&mapped.for_symbols).addr(), address)
            }
            Some((Backing::File(mapped), offset)) => (Arc::as_ptr(&mapped.for_symbols).addr(), offset),
            Some((Backing::Unreadable(path), _)) => (Arc::<Path>::as_ptr(path).addr(), address),
            Some((Backing::Generated, _)) => (1, address),
            None => (0, address),
        };
        *self.by_place.entry(place).or_insert_with(|| {
            let jit = || {
                let status =
                    Status::read(self.pid).unwrap_or(Status { inner_pid: self.pid, ..Status::default() });
                Arc::new(JitMap::new(self.root.clone(), status.inner_pid, status.uid))
            };
            let code = match found {
                Some((Backing::File(mapped), offset)) => {
                    // Names are looked up one byte back, which here would be in the function before.
                    let offset = offset + u64::from(self.code.starts_context(address));
                    Code::File { module: mapped.for_symbols.clone(), offset }
                }
                Some((Backing::Unreadable(path), _)) => Code::Unreadable { path: path.clone() },
                Some((Backing::Generated, _)) => Code::Generated(self.jit_map.get_or_init(jit).clone()),
                None => Code::Unmapped,
            };
            let is_interpreters = matches!(found, Some((Backing::File(file), _))
                if file.known_python().is_some() && is_interpreter(&file.module.path.to_string_lossy()));
            self.positions.push(Position::Native { location: Location { address, code }, is_interpreters });
            self.positions.len() as u32 - 1
        })
    }
}
