//! Go's own table of its functions, which stripping leaves: their names, lines, inlined calls and frames.

mod locate;
mod stack_maps;
mod table;

use std::ffi::CStr;
use std::ops::Range;

use heaptrace_common::rule::{Base, Rule};
use heaptrace_common::runtime::Goroutine;
use heaptrace_os::elf::Module;
use heaptrace_os::files::ReadAt;
use heaptrace_profile::Frame;
use object::Architecture;

pub use self::locate::Sections;
pub use self::stack_maps::StackFrame;
use self::table::Table;
use crate::contents::bytes_at;
use crate::varint::{take_varint, unzigzag};

const CALLS_C: &str = "runtime.asmcgocall";

/// Addresses are as the file's symbols count them.
pub struct Functions {
    table: Table,
    pub sections: Sections,
    /// From Go 1.20 on, some records have other fields.
    is_newer: bool,
    arm64: bool,
    text: u64,
    /// The file, and the offset in it from which the functions' data is counted.
    trees: Option<(std::fs::File, u64)>,
    /// Each place at which [`CALLS_C`] may be returned to, with its rule.
    pub(super) c_calls: Vec<(u64, Rule)>,
}

/// The words of the table's header.
#[derive(Clone, Copy)]
enum Header {
    Count = 1,
    Names = 4,
    Units,
    Files,
    Values,
    Functions,
}

/// The offsets in a function's record.
mod field {
    pub const NAME: usize = 4;
    pub const FRAME_SIZES: usize = 16;
    pub const FILES: usize = 20;
    pub const LINES: usize = 24;
    pub const TABLE_COUNT: usize = 28;
    pub const UNIT: usize = 32;
}

struct Function {
    entry: u64,
    end: u64,
    record: usize,
}

impl Functions {
    /// `None` unless the file was built by Go 1.18 or later.
    pub fn read(module: &Module) -> Option<Self> {
        let found = locate::find(module)?;
        let table = bytes_at(module, found.table.start, found.table.end.checked_sub(found.table.start)?)?;
        Some(Self::new(module, found, Table::Read(table)))
    }

    /// The same for the executable of a process or a core. It takes memory only for the pages that are used.
    pub fn map(module: &Module) -> Option<Self> {
        let found = locate::find(module)?;
        let table = Table::map(module, &found.table)?;
        Some(Self::new(module, found, table))
    }

    fn new(module: &Module, found: locate::Found, table: Table) -> Self {
        let locate::Found { sections, is_newer, text, trees, .. } = found;
        let trees = module.file.try_clone().ok().zip(module.offset_of(trees));
        let arm64 = module.architecture == Architecture::Aarch64;
        let mut functions = Self { table, sections, is_newer, arm64, text, trees, c_calls: Vec::new() };
        functions.c_calls = functions.find_c_calls(module).unwrap_or_default();
        functions
    }

    fn int(&self, offset: usize) -> Option<usize> {
        Some(u32::from_le_bytes(*self.table.get(offset..)?.first_chunk()?) as usize)
    }

    fn header(&self, word: Header) -> usize {
        self.int(8 * word as usize).unwrap_or(0)
    }

    fn string(&self, part: Header, offset: usize) -> Option<&str> {
        CStr::from_bytes_until_nul(self.table.get(self.header(part) + offset..)?).ok()?.to_str().ok()
    }

    /// Pairs of an entry and a record's offset, and last the end of the code.
    fn index(&self) -> &[[u8; 8]] {
        let pairs = self.table.get(self.header(Header::Functions)..).unwrap_or_default().as_chunks().0;
        pairs.get(..=self.header(Header::Count)).unwrap_or_default()
    }

    fn entry(&self, pair: &[u8; 8]) -> u64 {
        self.text.wrapping_add(u64::from_le_bytes(*pair) & 0xffff_ffff)
    }

    fn function(&self, number: usize) -> Option<Function> {
        let [pair, next] = self.index().get(number..)?.first_chunk()?;
        let record = self.header(Header::Functions) + (u64::from_le_bytes(*pair) >> 32) as usize;
        Some(Function { entry: self.entry(pair), end: self.entry(next), record })
    }

    fn holding(&self, address: u64) -> Option<Function> {
        self.table.count_lookup();
        self.function(self.index().partition_point(|pair| self.entry(pair) <= address).checked_sub(1)?)
    }

    /// The extent of Go's code.
    pub fn code(&self) -> Range<u64> {
        let end = |pair: Option<_>| pair.map_or(0, |pair| self.entry(pair));
        end(self.index().first())..end(self.index().last())
    }

    fn name(&self, function: &Function) -> Option<&str> {
        self.string(Header::Names, self.int(function.record + field::NAME)?)
    }

    /// The name and the extent of the function that has this address, whatever was inlined there.
    pub fn at(&self, address: u64) -> Option<(&str, Range<u64>)> {
        let function = self.holding(address)?;
        Some((self.name(&function)?, function.entry..function.end))
    }

    /// The name and the extent of each function, in the order of the code.
    pub fn all(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        (0..)
            .map_while(|number| self.function(number))
            .filter_map(|it| Some((self.name(&it)?, it.entry..it.end)))
    }

    /// What the table that a record's field points to says of an address. It has steps in value and in address.
    fn value(&self, function: &Function, field: usize, address: u64) -> Option<usize> {
        let offset = self.int(function.record + field).filter(|offset| *offset != 0)?;
        let mut steps = self.table.get(self.header(Header::Values) + offset..)?;
        let (mut value, mut end) = (-1i64, function.entry);
        while end <= address {
            let step = take_varint(&mut steps).filter(|step| *step != 0 || end == function.entry)?;
            value = value.checked_add(unzigzag(step))?;
            end = end.checked_add(take_varint(&mut steps)?.checked_mul(if self.arm64 { 4 } else { 1 })?)?;
        }
        value.try_into().ok()
    }

    /// The offset of the record's last word, which has its flags. The offsets of more tables follow.
    fn last_word(&self) -> usize {
        if self.is_newer { 40 } else { 36 }
    }

    /// What one of the function's numbered tables says of an address.
    fn value_in(&self, function: &Function, table: usize, address: u64) -> Option<usize> {
        self.int(function.record + field::TABLE_COUNT).filter(|count| *count > table)?;
        self.value(function, self.last_word() + 4 + 4 * table, address)
    }

    /// Where one of the function's numbered pieces of data is, for [`Self::read_data`].
    fn data(&self, function: &Function, number: usize) -> Option<u64> {
        let (last, tables) =
            (function.record + self.last_word(), self.int(function.record + field::TABLE_COUNT)?);
        self.int(last).filter(|flags| flags >> 24 > number)?;
        self.int(last + 4 + 4 * (tables + number)).map(|it| it as u64).filter(|it| *it != u64::from(u32::MAX))
    }

    fn read_data<T: bytemuck::Pod>(&self, offset: u64) -> Option<T> {
        let (file, start) = self.trees.as_ref()?;
        file.value_at(start + offset).ok()
    }

    /// The size of the frame, and how far below its end the return address is.
    fn frame(&self, function: &Function, address: u64) -> Option<(i64, i64)> {
        let pushed = self.value(function, field::FRAME_SIZES, address)? as i64;
        Some(if self.arm64 { (pushed, pushed) } else { (pushed + 8, 8) })
    }

    fn find_c_calls(&self, module: &Module) -> Option<Vec<(u64, Rule)>> {
        /// `mov %rdi, OFFSET(%rsp)` saves the goroutine. The depth goes just below it.
        const SAVE: [u8; 4] = [0x48, 0x89, 0x7c, 0x24];
        // Another of this name only converts the arguments, and calls no pointer.
        let all = (0..).map_while(|number| self.function(number)).filter(|it| self.name(it) == Some(CALLS_C));
        let function = all.max_by_key(|function| function.end.saturating_sub(function.entry))?;
        let code = bytes_at(module, function.entry, function.end.checked_sub(function.entry)?.min(4096))?;
        let (goroutine_at, depth_at) = match self.arm64 {
            true => (0, 1),
            false => {
                let word = code.get(memchr::memmem::find(&code, &SAVE)? + SAVE.len())? / 8;
                (word, word.checked_sub(1)?)
            }
        };
        let mut calls = Vec::new();
        super::calls::return_offsets(&code, self.arm64, |offset| {
            let address = function.entry + offset as u64;
            let rule =
                |(size, below)| Goroutine::new(goroutine_at, depth_at, (size / 8) as u8, (below / 8) as u8).0;
            calls.extend(self.frame(&function, address - 1).map(|frame| (address, rule(frame))));
        });
        Some(calls)
    }

    /// The rule for the frame that `return_address` leads into. `None` if that is not Go's code.
    pub fn rule(&self, return_address: u64) -> Option<Rule> {
        const IS_FIRST: usize = 1 << 8;
        const CHANGES_STACK: usize = 2 << 8;
        if let Some((_, rule)) = self.c_calls.iter().find(|(address, _)| *address == return_address) {
            return Some(*rule);
        }
        let address = return_address.checked_sub(1)?;
        let function = self.holding(address)?;
        let (size, below) = self.frame(&function, address)?;
        Some(match self.int(function.record + self.last_word())? {
            flags if flags & IS_FIRST != 0 => Rule::ROOT,
            // A callback makes its frame look as if the goroutine had called it.
            flags if flags & CHANGES_STACK != 0 && self.name(&function) != Some("runtime.cgocallback") => {
                Rule::STUCK
            }
            _ => Rule::new(Base::Sp, size, -below, 0),
        })
    }

    /// The name of the innermost function that was inlined at an address, and the address of its call. The outer
    /// `None` says that this cannot be told.
    fn inlined_at(&self, function: &Function, address: u64) -> Option<Option<(&str, u64)>> {
        const INDEX_TABLE: usize = 2;
        const TREE: usize = 3;
        let Some(index) = self.value_in(function, INDEX_TABLE, address) else { return Some(None) };
        let tree = self.data(function, TREE)?;
        let (size, name_at) = if self.is_newer { (16, 4) } else { (20, 12) };
        let fields: [u32; 2] = self.read_data(tree + size * index as u64 + name_at)?;
        let call = Some(function.entry + u64::from(fields[1])).filter(|call| *call < function.end)?;
        Some(Some((self.string(Header::Names, fields[0] as usize)?, call)))
    }

    /// The frames of a return address, innermost first. `None` if that is not Go's code.
    pub fn frames(&self, return_address: u64) -> Option<Vec<Frame>> {
        const MOST_INLINED: usize = 200;
        let mut address = return_address.checked_sub(1)?;
        let function = self.holding(address)?;
        // Go's linker lists the C functions too, with no lines.
        self.value(&function, field::LINES, address)?;
        let frame = |name: &str, address| {
            let file = self.value(&function, field::FILES, address).and_then(|number| {
                let index = self.int(function.record + field::UNIT)?.checked_add(number)?;
                self.string(
                    Header::Files,
                    self.int(index.checked_mul(4)?.checked_add(self.header(Header::Units))?)?,
                )
            });
            let line = self.value(&function, field::LINES, address).map(|line| line as u32);
            Frame { function: Some(name.into()), file: file.map(Into::into), line, ..Frame::default() }
        };
        let mut frames = Vec::new();
        while let Some((name, call)) =
            self.inlined_at(&function, address).filter(|_| frames.len() < MOST_INLINED)?
        {
            frames.push(Frame { inlined: true, ..frame(name, address) });
            address = call;
        }
        let function_offset = Some(return_address - function.entry);
        frames.push(Frame { function_offset, ..frame(self.name(&function)?, address) });
        Some(frames)
    }
}
