//! A JavaScript function's name, script and lines.

use std::fs::File;
use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_profile::Frame;

use super::generated::{Generated, GeneratedScripts};
use super::heap::Object;
use super::layout::{FUNCTION_DATA, ITEMS, Layout, SCRIPT_FIRST_LINE, SCRIPT_ID, SCRIPT_NAME, SCRIPT_SOURCE};
use super::positions::{line_starts, position_at};
use super::source_map::Place;

/// What is kept of each script, by its address and its id. Each worker counts ids by itself.
#[derive(Default)]
pub struct Lines {
    by_script: HashMap<(u64, u64), Text>,
    held: usize,
    pub generated: GeneratedScripts,
}

struct Text {
    /// Of each line after the first.
    starts: Vec<u32>,
    generated: Option<Arc<Generated>>,
}

impl Text {
    fn place(&self, character: u32) -> Place {
        let line = self.starts.partition_point(|start| *start <= character);
        (line as u32, character - line.checked_sub(1).map_or(0, |before| self.starts[before]))
    }

    fn character(&self, (line, column): Place) -> Option<u32> {
        line.checked_sub(1).map_or(Some(&0), |before| self.starts.get(before as usize))?.checked_add(column)
    }

    /// The frame as the script's source map has it. The function starts at one character, and has its call at the other.
    fn original(&self, name: &str, start: Option<u32>, call: Option<u32>) -> Option<Frame> {
        let generated = self.generated.as_ref()?;
        let (file, line) = generated.map.origin(self.place(call.or(start)?))?;
        let original =
            start.and_then(|at| generated.function_name(name, self.place(at), |it| self.character(it)));
        let (function, file) = (Some(original.unwrap_or(name).into()), Some(file.into()));
        Some(Frame { function, file, line: call.map(|_| line), ..Frame::default() })
    }
}

impl Lines {
    /// `root` is the process's root directory.
    pub fn new(root: Option<File>) -> Self {
        Self { generated: GeneratedScripts::new(root), ..Self::default() }
    }

    fn text(&mut self, script: Object, name: &str) -> Option<&Text> {
        const MOST_LINES: usize = 4 << 20;
        let key = (script.pointer, script.word(SCRIPT_ID)?);
        if !self.by_script.contains_key(&key) {
            let source = script.field(SCRIPT_SOURCE)?;
            let units = source.units()?;
            script.word(SCRIPT_SOURCE).filter(|now| *now == source.pointer)?;
            if self.held > MOST_LINES {
                (self.by_script, self.held) = Default::default();
            }
            let starts = line_starts(&units);
            self.held += starts.len() + 16;
            self.by_script.insert(key, Text { starts, generated: self.generated.find(name, units) });
        }
        self.by_script.get(&key)
    }
}

/// What all the closures of one function share.
#[derive(Clone, Copy)]
pub struct Function<'a> {
    layout: &'a Layout,
    shared: Object<'a>,
}

impl<'a> Function<'a> {
    pub fn of(object: Object<'a>, layout: &'a Layout) -> Option<Self> {
        Some(Self { layout, shared: object.of(layout.types.shared)? })
    }

    /// Its number in its script, and that script's id. They stay the same when it is moved.
    pub fn identity(self) -> Option<[u64; 2]> {
        let script = self.shared.field(self.layout.shared_script)?;
        Some([self.shared.int(self.layout.shared_number)?.into(), script.word(SCRIPT_ID)?])
    }

    pub fn bytecode(self) -> Option<Object<'a>> {
        let data = self.shared.field(FUNCTION_DATA)?;
        let data =
            if data.kind == self.layout.types.code { data.field(self.layout.code_data)? } else { data };
        // With `--interpreted-frames-native-stack`, the bytecode is the first field of another object.
        data.of(self.layout.types.bytecode).or_else(|| data.field(8)?.of(self.layout.types.bytecode))
    }

    fn character_of(self, offset: i64) -> Option<u32> {
        let table = self.bytecode()?.field(self.layout.bytecode_positions)?.bytes(ITEMS)?;
        position_at(&table, self.layout.position_flag_bits, offset)
    }

    /// Once it is compiled, its name and the one that V8 inferred follow the variables of its scope.
    fn name(self) -> Option<String> {
        /// From this many on, one table holds the names of the variables.
        const HASHED: u64 = 75;
        let holder = self.shared.field(self.layout.shared_name)?;
        let Some(scope) = holder.of(self.layout.types.scope_info) else { return holder.text() };
        let count = u64::try_from(scope.integer(self.layout.scope_local_count)?).ok()?;
        let name = self.layout.scope_locals + 8 * (count + if count < HASHED { count } else { 1 });
        let text = |offset| {
            if scope.integer(offset).is_some() { Some(String::new()) } else { scope.field(offset)?.text() }
        };
        text(name).and_then(|own| if own.is_empty() { text(name + 16).or(Some(own)) } else { Some(own) })
    }

    /// At this offset in its bytecode, if that is known.
    pub fn frame(self, offset: Option<i64>, lines: &mut Lines) -> Option<Frame> {
        /// The offset under which the function's start is listed.
        const ENTRY: i64 = -1;
        let or = |text: String, other: &str| Some(if text.is_empty() { other.into() } else { text });
        let is_top_level = self.shared.int(self.layout.shared_number)? == 0;
        let name = if is_top_level { String::new() } else { self.name()? };
        let function = or(name, "<anonymous>");
        let Some(script) = self.shared.field(self.layout.shared_script)?.of(self.layout.types.script) else {
            return Some(Frame { function, ..Frame::default() });
        };
        let file = or(script.field(SCRIPT_NAME)?.text()?, "<eval>");
        // A source map takes long to read, and the collector may move these objects meanwhile.
        let (call, first_line) =
            (offset.and_then(|it| self.character_of(it)), script.integer(SCRIPT_FIRST_LINE));
        let start = self.character_of(ENTRY);
        let text = lines.text(script, file.as_deref()?);
        let line = || (text?.place(call?).0 + 1).checked_add_signed(first_line?);
        let original = text.and_then(|text| text.original(function.as_deref()?, start, call));
        Some(original.unwrap_or(Frame { function, file, line: line(), ..Frame::default() }))
    }
}
