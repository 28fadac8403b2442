//! What HotSpot and V8 have in common: their frames are passed by rules with recipes, and named by their keys.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_common::rule::{Registers, Rule};
use heaptrace_common::runtime::{Keyed, Read, Reading, Recipe, from};
use heaptrace_os::elf::Module;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_profile::{Frame, Language, Note};

use super::peek::Peek;
use super::{hotspot, v8};
use crate::unwind::Key;

const MOST_NAMES: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    HotSpot,
    V8,
}

impl Kind {
    /// By the symbols with which each describes itself.
    pub fn find(module: &Module) -> Option<Self> {
        const MARKS: [&str; 2] = [hotspot::MARK, v8::MARK];
        module.links_to(&MARKS).then(|| if module.links_to(&MARKS[..1]) { Self::HotSpot } else { Self::V8 })
    }

    pub fn language(self) -> Language {
        if self == Self::HotSpot { Language::Java } else { Language::JavaScript }
    }
}

/// How the frame at some return address is passed.
pub(super) enum Shape {
    Plain(Rule),
    Keyed {
        reads: Vec<Read>,
        /// Zero if the frame pointer leads to the caller.
        frame_words: u64,
        header: u64,
    },
    /// The best that can be done for code that was not found. The collector may have been moving it.
    Doubtful(Vec<Read>),
}

pub(super) trait Reader: Send {
    /// `None` if the code is not the runtime's. `is_in_file` says that it lies in the runtime's own file.
    fn shape(&mut self, memory: &Peek, pc: u64, is_in_file: bool) -> Option<Shape>;

    /// Whether what a key stands for now is what it stood for at an earlier time.
    fn was_there(&mut self, _memory: &Peek, _pc: u64, _key: &Key, _time_ns: u64) -> Option<bool> {
        Some(true)
    }

    /// What has gone wrong in naming since the last call.
    fn take_caveats(&mut self) -> Vec<Note> {
        Vec::new()
    }

    /// The frames, innermost first, and none for code of another kind. `None` unless the process still has what the key stands for.
    fn name(&mut self, memory: &Peek, pc: u64, key: &Key) -> Option<Vec<Frame>>;
}

/// The reads of a recipe, as it is put together.
#[derive(Default)]
pub(super) struct Reads(pub Vec<Read>);

impl Reads {
    pub const WORD: u64 = !0;
    pub const INT: u64 = 0xffff_ffff;

    /// Gives the number by which a later read can start from this one's result.
    pub fn add(&mut self, from: u8, offset: i64, mask: u64, role: u8) -> u8 {
        self.0.push(Read { mask, offset: offset as i32, from, role, unused: 0 });
        from::RESULTS + self.0.len() as u8 - 1
    }
}

/// Those of a whole trace. A rule names one by its index.
#[derive(Default)]
pub struct Recipes {
    all: Vec<Recipe>,
    announced: usize,
}

impl Recipes {
    fn index(&mut self, reads: &[Read]) -> Option<u8> {
        let mut recipe = Recipe::default();
        recipe.0[..reads.len()].copy_from_slice(reads);
        let index =
            u8::try_from(self.all.iter().position(|it| *it == recipe).unwrap_or(self.all.len())).ok()?;
        self.all.extend((usize::from(index) == self.all.len()).then_some(recipe));
        Some(index)
    }

    /// One that the source has not been told of.
    pub fn next_new(&mut self) -> Option<(u32, Recipe)> {
        let recipe = *self.all.get(self.announced)?;
        self.announced += 1;
        Some((self.announced as u32 - 1, recipe))
    }
}

/// The runtime of one process.
pub struct Jit {
    pub kind: Kind,
    memory: Peek<'static>,
    reader: Box<dyn Reader>,
    /// They outlive the code that they name.
    names: HashMap<(u64, Vec<u64>), Named>,
    /// Since when the code at each return address has not been found.
    doubts: HashMap<u64, u64>,
    /// Until the probes have the rules, stacks come in bursts that all need the same few words.
    recent: RefCell<(u64, HashMap<u64, Option<u64>>)>,
}

struct Named {
    frames: Vec<Arc<Frame>>,
    /// The key is known to have meant them at this time.
    since_ns: u64,
}

impl Jit {
    /// `None` if the process has gone, or has yet to start its runtime. `shift` turns the file's addresses into the process's.
    pub fn start(kind: Kind, module: &Module, shift: u64, pid: u32) -> Option<Result<Self, Note>> {
        let memory = Peek::open(pid)?;
        let reader: Result<Box<dyn Reader>, String> = match kind {
            Kind::HotSpot => hotspot::HotSpot::new(module, shift, &memory)?.map(|it| Box::new(it) as _),
            Kind::V8 => v8::V8::new(module, pid).map(|it| Box::new(it) as _),
        };
        let unknown =
            |build| Note::UnknownJit { file: module.path.clone(), build, is_java: kind == Kind::HotSpot };
        Some(
            reader
                .map(|reader| Self {
                    kind,
                    memory,
                    reader,
                    names: HashMap::default(),
                    doubts: HashMap::default(),
                    recent: RefCell::default(),
                })
                .map_err(unknown),
        )
    }

    pub fn rule(&mut self, pc: u64, is_in_file: bool, recipes: &mut Recipes) -> Option<Rule> {
        let shape = self.reader.shape(&self.memory, pc, is_in_file);
        let doubted_ns = self.doubts.remove(&pc);
        let (reads, frame_words, header) = match shape? {
            Shape::Plain(rule) => return Some(rule),
            Shape::Keyed { reads, frame_words, header } => (reads, frame_words, header),
            Shape::Doubtful(reads) => {
                self.doubts.extend(
                    (self.doubts.len() < MOST_NAMES).then(|| (pc, doubted_ns.unwrap_or_else(monotonic_ns))),
                );
                (reads, 0, pc)
            }
        };
        // What is checked does not depend on the stack.
        let header = Keyed::new(0, 0, pc, header, 0)?.header(pc);
        let check = self.follow(&reads, &Registers::default(), header, u64::MAX, &mut |_| None).check();
        Some(Keyed::new(recipes.index(&reads)?, frame_words, pc, header, check)?.0)
    }

    /// The last rule for this address is good for one walk, and the probes should ask again.
    pub fn doubts(&self, pc: u64) -> bool {
        const LONGEST_COLLECTION_NS: u64 = 2_000_000_000;
        self.doubts.get(&pc).is_some_and(|since_ns| monotonic_ns() - since_ns < LONGEST_COLLECTION_NS)
    }

    /// Does what a probe would have done, with a copy of the stack. `None` if the rule is out of date.
    pub fn read(
        &self,
        rule: Keyed,
        at: &Registers,
        time_ns: u64,
        recipes: &Recipes,
        stack: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Option<Reading> {
        let recipe = recipes.all.get(usize::from(rule.recipe()))?;
        Some(self.follow(&recipe.0, at, rule.header(at.pc), time_ns, stack))
            .filter(|reading| rule.holds(reading))
    }

    /// What it reads of the process is no older than `time_ns`.
    fn follow(
        &self,
        reads: &[Read],
        at: &Registers,
        header: u64,
        time_ns: u64,
        stack: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Reading {
        const MOST_RECENT: usize = 1 << 16;
        let (since_ns, recent) = &mut *self.recent.borrow_mut();
        if *since_ns < time_ns || recent.len() > MOST_RECENT {
            recent.clear();
            *since_ns = monotonic_ns();
        }
        let mut word = |address| *recent.entry(address).or_insert_with(|| self.memory.word(address, 0));
        let mut reading = Reading::default();
        reading.begin(at, header);
        for (index, read) in reads.iter().take_while(|read| read.mask != 0).enumerate() {
            let is_on_stack = matches!(read.from, from::SP | from::FP);
            reading.take(index, read, |address| if is_on_stack { stack(address) } else { word(address) });
        }
        reading
    }

    pub fn take_caveats(&mut self) -> Vec<Note> {
        self.reader.take_caveats()
    }

    pub fn name(&mut self, pc: u64, key: &Key) -> Option<Vec<Arc<Frame>>> {
        let whole_key = (pc, key.words.clone());
        if let Some(named) = self.names.get_mut(&whole_key) {
            if let Some(time_ns) = key.late_since_ns.filter(|time_ns| *time_ns < named.since_ns) {
                named.since_ns = self.reader.was_there(&self.memory, pc, key, time_ns)?.then_some(time_ns)?;
            }
            return Some(named.frames.clone());
        }
        let module = self.kind.language().module();
        let frames = self.reader.name(&self.memory, pc, key)?.into_iter();
        let frames: Vec<_> =
            frames.map(|frame| Arc::new(Frame { module: module.map(Into::into), ..frame })).collect();
        let since_ns = match key.late_since_ns {
            Some(time_ns) => self.reader.was_there(&self.memory, pc, key, time_ns)?.then_some(time_ns)?,
            // Asking teaches the reader what is there now, for the walks that will be late.
            None => {
                self.reader.was_there(&self.memory, pc, key, monotonic_ns());
                monotonic_ns()
            }
        };
        if self.names.len() >= MOST_NAMES {
            self.names.clear();
        }
        // In V8, what gives a line may only have been on the move.
        if self.kind == Kind::HotSpot || frames.iter().all(|frame| frame.line.is_some()) {
            self.names.insert(whole_key, Named { frames: frames.clone(), since_ns });
        }
        Some(frames)
    }
}
