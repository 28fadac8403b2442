//! A Java method's class, name, source file and lines.

use foldhash::HashMap;
use heaptrace_common::runtime::{UNREAD, role};
use heaptrace_profile::Frame;

use super::layout::Layout;
use super::packed::Packed;
use super::source_map::{SourceMap, inlined_functions};
use crate::runtime::jit::Reads;
use crate::runtime::peek::Peek;

/// By a class's constant pool and its mark. It takes a read for each constant to find one.
pub type SourceMaps = HashMap<(u64, u64), Option<SourceMap>>;

pub struct Local {
    pub number: u64,
    pub name: String,
    /// The bytecode index at which its scope begins.
    from: u64,
}

pub struct Method<'a> {
    layout: &'a Layout,
    memory: &'a Peek<'a>,
    constant_part: u64,
    pool: u64,
    pub class: u64,
}

/// Of a symbol's first word, all but the count of its references. That leaves a random number and its length.
fn symbol_mask(layout: &Layout) -> u64 {
    !(0xffff << (layout.symbol_references * 8))
}

/// What tells a class from another that had its address.
pub fn class_mark(class: u64, layout: &Layout, memory: &Peek) -> Option<u64> {
    Some(memory.word(memory.word(class, layout.class_name)?, 0)? & symbol_mask(layout))
}

/// A method of a later class can get the address of an unloaded one. These two words of a key tell them apart.
pub fn add_identity(reads: &mut Reads, layout: &Layout, method: u8) {
    let constant_part = reads.add(method, layout.method_constant_part as i64, Reads::WORD, 0);
    reads.add(constant_part, layout.method_code_bytes as i64, Reads::WORD, role::KEY);
    let pool = reads.add(constant_part, layout.method_pool as i64, Reads::WORD, 0);
    let class = reads.add(pool, layout.pool_class as i64, Reads::WORD, 0);
    let name = reads.add(class, layout.class_name as i64, Reads::WORD, 0);
    reads.add(name, 0, symbol_mask(layout), role::KEY);
}

impl<'a> Method<'a> {
    pub fn at(address: u64, layout: &'a Layout, memory: &'a Peek) -> Option<Self> {
        let constant_part = memory.word(address, layout.method_constant_part)?;
        let pool = memory.word(constant_part, layout.method_pool)?;
        Some(Self { layout, memory, constant_part, pool, class: memory.word(pool, layout.pool_class)? })
    }

    /// A probe cannot read a page of the shared archive that nothing has touched. Its classes are never unloaded.
    pub fn has_identity(&self, identity: [u64; 2]) -> bool {
        let own = [
            self.memory.word(self.constant_part, self.layout.method_code_bytes),
            class_mark(self.class, self.layout, self.memory),
        ];
        own.into_iter().zip(identity).all(|(own, seen)| seen == UNREAD || own == Some(seen))
    }

    fn short(&self, base: u64, offset: u64) -> Option<u64> {
        self.memory.get::<u16>(base, offset).map(u64::from)
    }

    /// The address of its first bytecode, and how many bytes they take: none in a native method.
    pub fn code(&self) -> Option<(u64, u64)> {
        let start = self.constant_part.checked_add(self.layout.constant_part_bytes)?;
        Some((start, self.short(self.constant_part, self.layout.method_code_bytes)?))
    }

    fn symbol(&self, address: u64) -> Option<String> {
        let length = self.short(address, self.layout.symbol_length)?;
        let bytes = self.memory.bytes(address.checked_add(self.layout.symbol_text)?, length)?;
        Some(simd_cesu8::mutf8::decode_lossy(&bytes).into_owned())
    }

    fn pool_symbol(&self, index: u64) -> Option<String> {
        let entry =
            (index != 0).then(|| self.memory.word(self.pool, self.layout.pool_bytes + 8 * index))??;
        self.symbol(entry & !1)
    }

    /// The table follows the bytecodes, if the lowest flag says that there is one.
    fn line(&self, index: u32) -> Option<u32> {
        self.short(self.constant_part, self.layout.method_flags).filter(|flags| flags & 1 != 0)?;
        let words = self.memory.get::<u32>(self.constant_part, self.layout.method_bytes)?;
        let (code, length) = self.code()?;
        let rest = (8 * u64::from(words)).checked_sub(self.layout.constant_part_bytes + length)?;
        let bytes = self.memory.bytes(code + length, rest)?;
        Packed { bytes: &bytes, excluded: self.layout.format.excluded_bytes }.line_at(index)
    }

    pub fn local_count(&self) -> Option<u64> {
        self.short(self.constant_part, self.layout.method_locals)
    }

    /// The local variables at this bytecode index. `None` unless it was compiled with `-g`.
    pub fn locals(&self, index: u64) -> Option<Vec<Local>> {
        const ENTRY: u64 = 12;
        let flags = self.short(self.constant_part, self.layout.method_flags).filter(|it| it & 4 != 0)?;
        let words = self.memory.get::<u32>(self.constant_part, self.layout.method_bytes)?;
        // From the end: pointers to annotations, a generic signature, and then tables that each end with their length.
        let tail = 8 * u64::from((flags & 0x780).count_ones()) + if flags & 16 == 0 { 0 } else { 2 };
        let mut end = self.constant_part.wrapping_add(8 * u64::from(words)).checked_sub(tail)?;
        let mut table = |entry: u64| {
            let length = self.short(end.checked_sub(2)?, 0)?;
            end = end.checked_sub(2 + entry * length)?;
            Some((end, length))
        };
        for (_, entry) in [(32, 4), (2, 2), (8, 8)].into_iter().filter(|(flag, _)| flags & flag != 0) {
            table(entry)?;
        }
        let (start, length) = table(ENTRY)?;
        let local = |at: u64| {
            let [from, span, name, _, _, number] =
                self.memory.get::<[u16; 6]>(start, at * ENTRY)?.map(u64::from);
            (from..from + span)
                .contains(&index)
                .then(|| Some(Local { number, name: self.pool_symbol(name)?, from }))?
        };
        Some((0..length).filter_map(local).collect())
    }

    /// The JVM keeps a class's own attribute only for a debugger. Kotlin also writes the map into an annotation, whose
    /// text is among the constants, in several pieces if it is long.
    fn source_map(&self) -> Option<SourceMap> {
        const TEXT: u8 = 1;
        const MOST_BYTES: usize = 1 << 20;
        let tags = self.memory.word(self.pool, self.layout.pool_tags)?;
        let tags = self.memory.bytes(tags.checked_add(4)?, self.short(tags, 0)?)?;
        let texts =
            (0..).zip(tags).filter(|(_, tag)| *tag == TEXT).filter_map(|(at, _)| self.pool_symbol(at));
        let mut whole = String::new();
        for piece in texts.skip_while(|text| !text.starts_with(SourceMap::START)) {
            whole += &piece;
            if whole.ends_with(SourceMap::END) || whole.len() > MOST_BYTES {
                break;
            }
        }
        SourceMap::parse(&whole)
    }

    /// Its frame at this bytecode index, after that of the function that Kotlin has inlined there.
    pub fn frames(&self, index: u32, maps: &mut SourceMaps) -> Option<Vec<Frame>> {
        const MOST_MAPS: usize = 1 << 12;
        /// Kotlin gives the code that it makes up a line in this class.
        const MADE_UP: &str = "kotlin/jvm/internal/FakeKt";
        let frame = self.frame(Some(index))?;
        let is_kotlin =
            frame.file.as_deref().is_some_and(|file| file.ends_with(".kt") || file.ends_with(".kts"));
        let Some(line) = frame.line.filter(|_| is_kotlin) else { return Some(vec![frame]) };
        if maps.len() >= MOST_MAPS {
            maps.clear();
        }
        let key = (self.pool, class_mark(self.class, self.layout, self.memory)?);
        let mut variables = self.locals(index.into()).unwrap_or_default();
        variables.sort_by_key(|it| it.number);
        let open = inlined_functions(variables.iter().map(|it| &*it.name));
        let Some(map) = maps.entry(key).or_insert_with(|| self.source_map()) else {
            // Inlined code has lines past the end of the file, and its call has the last line before its mark. No line comes
            // before the mark in an inline function's own compiled form.
            let call =
                open.iter().find_map(|(at, _)| self.line((variables[*at].from as u32).checked_sub(1)?));
            return Some(vec![Frame { line: call.or(frame.line), ..frame }]);
        };
        let origin = map.origin(line).filter(|origin| origin.class != MADE_UP);
        let Some(call) = map.call(line) else {
            let file = origin.as_ref().map(|origin| origin.file.into()).or(frame.file);
            return Some(vec![Frame { file, line: origin.map(|origin| origin.line), ..frame }]);
        };
        let inlined = origin.map(|origin| {
            let name = open.last().map_or("<inline>", |(_, name)| name);
            let function = Some(format!("{}.{name}", origin.class.replace('/', ".")));
            Frame { function, file: Some(origin.file.into()), line: Some(origin.line), ..Frame::default() }
        });
        Some(
            inlined
                .into_iter()
                .chain([Frame { file: Some(call.file.into()), line: Some(call.line), ..frame }])
                .collect(),
        )
    }

    /// At this bytecode index, if that is known.
    pub fn frame(&self, index: Option<u32>) -> Option<Frame> {
        let layout = self.layout;
        let class = self.symbol(self.memory.word(self.class, layout.class_name)?)?.replace('/', ".");
        let name = self.pool_symbol(self.short(self.constant_part, layout.method_name)?)?;
        let holder = if layout.format.is_source_file_in_pool { self.pool } else { self.class };
        Some(Frame {
            function: Some(format!("{class}.{name}")),
            file: self.pool_symbol(self.short(holder, layout.source_file)?),
            line: index.and_then(|index| self.line(index)),
            ..Frame::default()
        })
    }
}
