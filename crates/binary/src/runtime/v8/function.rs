//! A JavaScript function's name, script and lines.

use foldhash::HashMap;
use heaptrace_profile::Frame;

use super::heap::Object;
use super::layout::{FUNCTION_DATA, ITEMS, Layout, SCRIPT_FIRST_LINE, SCRIPT_ID, SCRIPT_NAME, SCRIPT_SOURCE};
use super::positions::{line_starts, position_at};

/// Where the lines of each script begin, by its address and its id. Each worker counts ids by itself.
#[derive(Default)]
pub struct Lines {
    by_script: HashMap<(u64, u64), Vec<u32>>,
    held: usize,
}

impl Lines {
    fn line(&mut self, script: Object, character: u32) -> Option<u32> {
        const MOST_LINES: usize = 4 << 20;
        let key = (script.pointer, script.word(SCRIPT_ID)?);
        if !self.by_script.contains_key(&key) {
            let source = script.field(SCRIPT_SOURCE)?;
            let starts = line_starts(&source.units()?);
            script.word(SCRIPT_SOURCE).filter(|now| *now == source.pointer)?;
            if self.held > MOST_LINES {
                *self = Self::default();
            }
            self.held += starts.len() + 16;
            self.by_script.insert(key, starts);
        }
        let within = self.by_script[&key].partition_point(|start| *start <= character) as u32;
        (within + 1).checked_add_signed(script.integer(SCRIPT_FIRST_LINE)?)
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
        let or = |text: String, other: &str| Some(if text.is_empty() { other.into() } else { text });
        let is_top_level = self.shared.int(self.layout.shared_number)? == 0;
        let name = if is_top_level { String::new() } else { self.name()? };
        let script = self.shared.field(self.layout.shared_script)?.of(self.layout.types.script);
        let file = match script {
            Some(script) => or(script.field(SCRIPT_NAME)?.text()?, "<eval>"),
            None => None,
        };
        let line = script
            .zip(offset.and_then(|it| self.character_of(it)))
            .and_then(|(script, at)| lines.line(script, at));
        Some(Frame { function: or(name, "<anonymous>"), file, line, ..Frame::default() })
    }
}
