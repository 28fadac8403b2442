//! Finds the runtime's own variables in a process.
//!
//! A stripped program has no symbols for them. But it names its functions, and those name the variables and the types
//! that they use. The offsets of fields come from those types, so few facts here depend on the version.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use heaptrace_binary::runtime::go::{Program, has_go_data};
use heaptrace_os::elf::Module;

use super::descriptors::{Descriptors, Type};
use super::spans::{SpanFields, Spans};
use super::word;
use crate::Names;
use crate::allocator::Allocator;
use crate::bitmap::Marks;
use crate::native::Files;
use crate::reader::Reader;

pub(crate) struct Process {
    pub(super) image: Image,
    /// The variables of each, with its file's name.
    pub(super) plugins: Vec<(String, Range<u64>)>,
    pub(super) descriptors: Descriptors,
    pub(super) spans: Spans,
    /// `runtime.g`, `runtime.hchan` and `runtime.special`.
    pub(super) goroutine: Rc<Type>,
    pub(super) channel: Rc<Type>,
    pub(super) special: Rc<Type>,
    /// `runtime.p`, and the address of each.
    pub(super) processor: Rc<Type>,
    pub(super) processors: Vec<u64>,
    /// `runtime.mcache`.
    pub(super) cache: Rc<Type>,
    /// The address of the slice `runtime.allgs`.
    pub(super) all_goroutines: u64,
    /// The offsets of a goroutine's first deferred call, and in that of the next and of its function.
    pub(super) deferred: Option<[u64; 3]>,
    /// The newer layout, which Go 1.24 and 1.25 can be built without.
    pub(super) has_swiss_maps: bool,
}

/// The executable, as it is loaded.
#[derive(Clone)]
pub(super) struct Image {
    pub program: Rc<Program>,
    pub bias: u64,
}

impl Image {
    pub fn loaded(&self, range: &Range<u64>) -> Range<u64> {
        range.start.wrapping_add(self.bias)..range.end.wrapping_add(self.bias)
    }

    /// The addresses that some of the code names.
    pub fn operands(&self, code: Range<u64>) -> impl Iterator<Item = u64> {
        self.program.operands(code).into_iter().map(|it| it.wrapping_add(self.bias))
    }

    /// The variables that these functions use.
    pub fn variables(&self, functions: &[&str]) -> impl Iterator<Item = u64> {
        let sections = &self.program.functions.sections;
        let is_variable = |it: &u64| {
            sections.pointers.iter().chain(&sections.plain).any(|section| self.loaded(section).contains(it))
        };
        let code = functions.iter().filter_map(|name| self.program.function(name));
        code.flat_map(|code| self.operands(code)).filter(is_variable)
    }
}

impl Process {
    /// `None` unless the executable is Go's. It fails for one whose runtime cannot be read.
    pub fn find(names: &Names, files: &mut Files, reader: &mut Reader) -> Option<Result<Self>> {
        let mut programs = names.modules.iter().filter(|it| !heaptrace_os::elf::is_library(it.path()));
        let (program, bias) = programs.find_map(|it| Some((files.go_program(names.open(it)?)?, it.bias)))?;
        let libraries = names.modules.iter().filter(|it| heaptrace_os::elf::is_library(it.path()));
        let plugins =
            libraries.filter(|it| names.open(it).is_some_and(|module| has_go_data(&module))).flat_map(|it| {
                let name = it.path().file_name().unwrap_or_default().to_string_lossy();
                it.parts(object::elf::PF_W).map(move |data| (name.to_string(), data))
            });
        Some(program.and_then(|program| {
            Self::read(Image { program, bias }, plugins.collect(), reader).context(
                "the variables of Go's runtime cannot be found: they are damaged or in swap, or it is only starting",
            )
        }))
    }

    fn read(image: Image, plugins: Vec<(String, Range<u64>)>, reader: &mut Reader) -> Option<Self> {
        let program = &image.program;
        let mut descriptors =
            Descriptors::new(image.loaded(&program.functions.sections.types), program.minor);
        let mut made_by = |function, name| {
            let mut operands = image.operands(program.function(function)?);
            operands.find_map(|it| descriptors.get(reader, it).filter(|it| it.name == name))
        };
        let (goroutine, channel) =
            (made_by("runtime.malg", "runtime.g")?, made_by("runtime.makechan", "runtime.hchan")?);
        let processor = made_by("runtime.procresize", "runtime.p")?;
        let cache = descriptors.behind(reader, &processor, "mcache")?;
        let span = descriptors.behind(reader, &cache, "alloc")?;
        let special = descriptors.behind(reader, &span, "specials")?;
        let fields = SpanFields::new(reader, &mut descriptors, &span)?;
        let (all_goroutines, first) = image.variables(&["runtime.allgadd"]).find_map(|slice| {
            let (array, length, capacity) =
                (word(reader, slice)?, word(reader, slice + 8)?, word(reader, slice + 16)?);
            ((1..=capacity).contains(&length) && capacity < 1 << 30).then_some((slice, word(reader, array)?))
        })?;
        let mut spans = image.variables(&["runtime.findObject"]).find_map(|variable| {
            let mut spans = Spans::new(program, word(reader, variable)?, fields);
            spans.has_arena(reader, first).then_some(())?;
            spans.list_arenas(reader);
            spans.find(reader, first).is_some_and(|block| block.size >= goroutine.size).then_some(spans)
        })?;
        let processors = image.variables(&["runtime.procresize"]).find_map(|slice| {
            let (array, length) =
                (word(reader, slice)?, word(reader, slice + 8).filter(|it| (1..=1 << 12).contains(it))?);
            let is_one = |index| {
                let address = word(reader, array.checked_add(8 * index)?)?;
                spans
                    .find(reader, address)
                    .is_some_and(|it| it.data == address && it.suits(processor.size))
                    .then_some(address)
            };
            (0..length).map(is_one).collect()
        });
        let processors = processors.unwrap_or_default();
        let deferred = descriptors.behind(reader, &goroutine, "_defer").and_then(|call| {
            Some([goroutine.field("_defer")?.offset, call.field("link")?.offset, call.field("fn")?.offset])
        });
        let has_swiss_maps = program.minor >= 24 && program.function("runtime.hashGrow").is_none();
        Some(Self {
            image,
            plugins,
            descriptors,
            spans,
            goroutine,
            channel,
            special,
            processor,
            processors,
            cache,
            all_goroutines,
            deferred,
            has_swiss_maps,
        })
    }

    /// A span has a list of special records on its objects. For each: where the part starts that depends on its kind,
    /// and the address of the object.
    pub(super) fn specials(&mut self, reader: &mut Reader) -> Vec<(u64, u64)> {
        const MOST_IN_A_SPAN: usize = 1 << 13;
        let (special, mut found) = (self.special.clone(), Vec::new());
        let Some((field, of_field)) =
            special.field("offset").zip(self.descriptors.behind(reader, &special, "offset"))
        else {
            return found;
        };
        for (start, mut record) in self.spans.specials(reader) {
            for _ in 0..MOST_IN_A_SPAN {
                let offset = (1..1 << 48)
                    .contains(&record)
                    .then(|| reader.number(record + field.offset, of_field.size as usize));
                let Some(offset) = offset.flatten() else { break };
                found.push((record + special.size, start.wrapping_add(offset)));
                record = word(reader, record).unwrap_or(0);
            }
        }
        found
    }

    pub fn module(&self) -> &Module {
        &self.image.program.module
    }

    /// Go's heap and its variables, as the native heap sees them.
    pub fn as_allocator(&self) -> Box<dyn Allocator> {
        let variables = self.image.program.functions.sections.pointers.iter().map(|it| self.image.loaded(it));
        Box::new(Foreign(variables.chain(self.spans.arenas()).collect()))
    }
}

/// Memory in which the native heap has no blocks and no roots.
struct Foreign(Vec<Range<u64>>);

impl Allocator for Foreign {
    fn find(&mut self, _: &mut Reader, _: u64) -> Option<Range<u64>> {
        None
    }

    fn owned(&self) -> Vec<Range<u64>> {
        self.0.clone()
    }

    fn batches(&self) -> usize {
        0
    }

    fn unmarked(&mut self, _: &mut Reader, _: usize, _: &mut Marks, _: &mut Vec<u64>) {}
}
