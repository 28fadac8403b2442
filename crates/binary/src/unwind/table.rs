//! A file's call frame information, from `.eh_frame`, `.debug_frame`, `.ARM.exidx` or Go's own table.

use std::fs::File;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
    UnwindTableRow,
};
use heaptrace_common::rule::{Base, Rule};
use heaptrace_os::elf::{Module, NativeHeader};
use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{Architecture, Object, ObjectSection, ReadCache, elf};

use super::calls::return_offsets;
use super::{arm, go};
use crate::contents::{LARGEST, bytes_at, decompressed};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub struct Table {
    sections: Vec<Section>,
    architecture: Architecture,
    arm: Option<arm::Index>,
    entry_point: u64,
    pub go: Option<go::Functions>,
}

#[derive(Default)]
struct Section {
    bytes: Vec<u8>,
    is_debug_frame: bool,
    bases: BaseAddresses,
    /// The start of each function and the offset of its entry, in order.
    index: Vec<(u64, usize)>,
}

/// Runs `$body` with `$frame` bound to the section as gimli's type for its kind.
macro_rules! with_frame {
    ($section:expr, $frame:ident => $body:expr) => {
        if $section.is_debug_frame {
            let mut $frame = DebugFrame::new(&$section.bytes, LittleEndian);
            $frame.set_address_size(size_of::<usize>() as u8);
            $frame.set_vendor(gimli::Vendor::AArch64);
            $body
        } else {
            let mut $frame = EhFrame::new(&$section.bytes, LittleEndian);
            $frame.set_vendor(gimli::Vendor::AArch64);
            $body
        }
    };
}

impl Table {
    /// A file with no usable information gives an empty table.
    pub fn read(module: &Module) -> Self {
        let mut sections: Vec<Section> = eh_frame(module).into_iter().collect();
        let go = go::Functions::read(module);
        // Builds without asynchronous tables, as musl's are, have a few entries at most.
        if go.is_none() && sections.first().is_none_or(|section| section.index.len() < 32) {
            let separate = || debug_frame(&crate::debug_files::find(module)?.file);
            sections.extend(debug_frame(&module.file).or_else(separate));
        }
        let entry_point = object::File::parse(&ReadCache::new(&module.file)).map_or(0, |file| file.entry());
        let arm = (module.architecture == Architecture::Arm).then(|| arm::Index::read(module)).flatten();
        Self { sections, entry_point, go, arm, architecture: module.architecture }
    }

    /// Most of the file's code has no entry. The start-up files have a few, and a little code with none,
    /// whatever the rest was built with.
    pub fn leaves_out_most_of(&self, module: &Module) -> bool {
        const START_UP_BYTES: u64 = 512;
        const STRIDE: usize = 16;
        const MOST_SAMPLES: usize = 1024;
        if self.go.is_some() {
            return false;
        }
        let cache = ReadCache::new(&module.file);
        let elf = object::File::parse(&cache).ok();
        let text = elf.and_then(|elf| elf.section_by_name(".text").map(|text| (text.address(), text.size())));
        let Some((start, size)) = text else { return self.sections.is_empty() };
        let step = (size as usize / MOST_SAMPLES).max(STRIDE);
        let samples = (start..start.saturating_add(size)).step_by(step);
        let is_left_out = |at: &u64| {
            self.function_at(*at).is_none() && self.arm.as_ref().and_then(|it| it.rule(*at)).is_none()
        };
        let left_out = (samples.filter(is_left_out).count() * step) as u64;
        left_out > START_UP_BYTES && left_out > size / 2
    }

    /// The rule for the frame that `return_address` leads into. `None` if no entry covers it.
    pub fn rule(&self, return_address: u64) -> Option<Rule> {
        /// The start-up code of a loader or of musl is this short, and has no entry.
        const START_UP_BYTES: u64 = 128;
        let address = return_address.checked_sub(1)?;
        let from_entry = self.sections.iter().find_map(|section| {
            with_frame!(section, frame => {
                let entry = section.entry(&frame, address)?;
                let mut context = UnwindContext::new();
                let row = entry.unwind_info_for_address(&frame, &section.bases, &mut context, address).ok();
                Some(row.and_then(|row| self.translate(&frame, &entry, row)).unwrap_or(Rule::STUCK))
            })
        });
        let from_entry = from_entry.or_else(|| self.go.as_ref()?.rule(return_address));
        let from_entry = from_entry.or_else(|| self.arm.as_ref()?.rule(address));
        let starts_up = address.wrapping_sub(self.entry_point) < START_UP_BYTES;
        from_entry.or((starts_up && self.function_at(self.entry_point).is_none()).then_some(Rule::ROOT))
    }

    /// Where that frame keeps its caller's registers: each one's DWARF number, and its distance from the caller's stack
    /// pointer.
    pub fn saved_registers(&self, return_address: u64) -> Option<Vec<(u16, i64)>> {
        let address = return_address.checked_sub(1)?;
        let saved = |(register, rule): &(Register, RegisterRule<usize>)| match rule {
            RegisterRule::Offset(offset) => Some((register.0, *offset)),
            _ => None,
        };
        self.sections.iter().find_map(|section| {
            with_frame!(section, frame => {
                let (entry, mut context) = (section.entry(&frame, address)?, UnwindContext::new());
                let row = entry.unwind_info_for_address(&frame, &section.bases, &mut context, address).ok()?;
                Some(row.registers().filter_map(saved).collect())
            })
        })
    }

    /// Gives each return address in `code`, which starts at `start`, with what [`Table::rule`] gives for it.
    pub fn each_call(&self, code: &[u8], start: u64, mut found: impl FnMut(u64, Rule)) {
        let mut context = UnwindContext::new();
        let position = |address: u64| usize::try_from(address.checked_sub(start)?).ok();
        let c_calls = self.go.iter().flat_map(|go| &go.c_calls);
        for (address, rule) in
            c_calls.filter(|(address, _)| position(*address).is_some_and(|at| at < code.len()))
        {
            found(*address, *rule);
        }
        // Where there are two, the first has nothing but the start-up code.
        let Some(section) = self.sections.last() else { return };
        with_frame!(section, frame => {
            for entry in section.index.iter().filter_map(|(address, _)| section.entry(&frame, *address)) {
                let Ok(mut rows) = entry.rows(&frame, &section.bases, &mut context) else { continue };
                while let Ok(Some(row)) = rows.next_row() {
                    let span = position(row.start_address()).zip(position(row.end_address()));
                    let Some(bytes) = span.and_then(|(from, to)| code.get(from..to)) else { break };
                    let mut rule = None;
                    return_offsets(bytes, self.architecture == Architecture::Aarch64, |end| {
                        let rule = rule.get_or_insert_with(|| self.translate(&frame, &entry, row).unwrap_or(Rule::STUCK));
                        found(row.start_address() + end as u64, *rule);
                    });
                }
            }
        });
    }

    /// The extent of the function, or the part of one, that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.sections.iter().find_map(|section| {
            with_frame!(section, frame => section.entry(&frame, address).map(|e| e.initial_address()..e.end_address()))
        })
    }

    fn translate<'a>(
        &self,
        frame: &impl UnwindSection<Bytes<'a>>,
        entry: &FrameDescriptionEntry<Bytes<'a>>,
        row: &UnwindTableRow<usize>,
    ) -> Option<Rule> {
        let (sp, fp) = match self.architecture {
            Architecture::Aarch64 => (Register(31), Register(29)),
            Architecture::Arm => (Register(arm::SP.into()), Register(arm::FP.into())),
            _ => (Register(7), Register(6)),
        };
        let (return_rule, fp_rule) = (row.register(entry.cie().return_address_register()), row.register(fp));
        // The only expressions in practice are a register plus an offset, perhaps then read.
        let based_on = |expression: &UnwindExpression<usize>, base: Register| {
            let mut operations = expression.get(frame).ok()?.operations(entry.cie().encoding());
            let Ok(Some(Operation::RegisterOffset { register, offset, .. })) = operations.next() else {
                return None;
            };
            let is_read = match operations.next().ok()? {
                None => false,
                Some(Operation::Deref { .. }) if operations.next().ok()?.is_none() => true,
                Some(_) => return None,
            };
            (register == base).then_some((offset, is_read))
        };
        let saved_at = |rule: &Option<RegisterRule<usize>>, base| match rule {
            Some(RegisterRule::Expression(expression)) => {
                based_on(expression, base).map(|(offset, _)| offset)
            }
            _ => None,
        };
        let from_cfa = |rule: &Option<RegisterRule<usize>>| match rule {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Some(0),
            Some(RegisterRule::Offset(offset)) => Some(*offset),
            Some(_) => None,
        };
        if return_rule == Some(RegisterRule::Undefined) {
            return Some(Rule::ROOT);
        }
        match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                let base =
                    [(sp, Base::Sp), (fp, Base::Fp)].into_iter().find(|(known, _)| known == register)?.1;
                Some(Rule::new(base, *offset, from_cfa(&return_rule)?, from_cfa(&fp_rule)?))
            }
            CfaRule::Expression(cfa) => match (based_on(cfa, sp), based_on(cfa, fp)) {
                (Some((offset, true)), _) if entry.is_signal_trampoline() => Some(Rule::new(
                    Base::Signal,
                    offset,
                    saved_at(&return_rule, sp)?,
                    saved_at(&fp_rule, sp)?,
                )),
                (_, Some((offset, true))) => {
                    Some(Rule::new(Base::Realigned, offset, from_cfa(&return_rule)?, saved_at(&fp_rule, fp)?))
                }
                _ => None,
            },
        }
    }
}

impl Section {
    fn entry<'a, S: UnwindSection<Bytes<'a>>>(
        &self,
        frame: &S,
        address: u64,
    ) -> Option<FrameDescriptionEntry<Bytes<'a>>> {
        let (_, offset) =
            self.index[self.index.partition_point(|(start, _)| *start <= address).checked_sub(1)?];
        let entry = frame.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset).ok()?;
        entry.contains(address).then_some(entry)
    }

    /// Makes the index by reading every entry.
    fn scanned(mut self) -> Self {
        fn scan<'a, S: UnwindSection<Bytes<'a>>>(frame: &S, bases: &BaseAddresses) -> Vec<(u64, usize)> {
            let (mut index, mut entries) = (Vec::new(), frame.entries(bases));
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(S::cie_from_offset)
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        }
        self.index = with_frame!(self, frame => scan(&frame, &self.bases));
        self
    }
}

fn address_of<Header: ProgramHeader>(segment: &Header, endian: Header::Endian) -> u64 {
    segment.p_vaddr(endian).into()
}

/// Found as the runtime finds it, through the program headers, or else as a section.
fn eh_frame(module: &Module) -> Option<Section> {
    let cache = ReadCache::new(&module.file);
    let header = NativeHeader::parse(&cache).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, &cache).ok()?;
    let file = ElfFile::<NativeHeader, _>::parse(&cache).ok();
    let named =
        file.as_ref().and_then(|file| file.section_by_name(".eh_frame")).map(|s| (s.address(), s.size()));
    let section = |address, size, index| {
        let bases = BaseAddresses::default().set_eh_frame(address);
        Some(Section { bytes: bytes_at(module, address, size)?, is_debug_frame: false, bases, index })
    };
    let indexed = || {
        let segment = segments.iter().find(|segment| segment.p_type(endian) == elf::PT_GNU_EH_FRAME)?;
        let bytes = bytes_at(module, address_of(segment, endian), segment.file_range(endian).1)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address_of(segment, endian));
        let parsed = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, size_of::<usize>() as u8).ok()?;
        let (address, table) = (parsed.eh_frame_ptr().direct().ok()?, parsed.table()?);
        let (mut index, mut rows) = (Vec::new(), table.iter(&bases));
        while let Some((start, entry)) = rows.next().ok()? {
            index.push((start.pointer(), entry.pointer().checked_sub(address)? as usize));
        }
        let rest_of_segment = || {
            let mut loaded = segments.iter().filter(|segment| segment.p_type(endian) == elf::PT_LOAD);
            loaded
                .find_map(|s| s.file_range(endian).1.checked_sub(address.checked_sub(address_of(s, endian))?))
        };
        section(address, named.map(|(_, size)| size).or_else(rest_of_segment)?, index)
    };
    indexed().or_else(|| {
        named.and_then(|(address, size)| section(address, size, Vec::new())).map(Section::scanned)
    })
}

fn debug_frame(file: &File) -> Option<Section> {
    let cache = ReadCache::new(file);
    let elf = ElfFile::<NativeHeader, _>::parse(&cache).ok()?;
    let stored = elf.section_by_name(".debug_frame")?.compressed_data().ok()?;
    let bytes = (stored.uncompressed_size <= LARGEST).then(|| decompressed(stored))?.ok()?.into();
    Some(Section { bytes, is_debug_frame: true, ..Section::default() }.scanned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_of_all_calls_are_those_looked_up_one_by_one() {
        let path = format!("/usr/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH);
        let bytes = std::fs::read(&path).unwrap();
        let table = Table::read(&Module::new(File::open(&path).unwrap(), path.into(), None).unwrap());
        let elf = object::File::parse(&*bytes).unwrap();
        let text = elf.section_by_name(".text").unwrap();
        let (mut calls, mut stuck) = (0, 0);
        table.each_call(text.data().unwrap(), text.address(), |address, rule| {
            assert_eq!(table.rule(address), Some(rule), "{address:#x}");
            calls += 1;
            stuck += u32::from(rule == Rule::STUCK);
        });
        assert!(calls > 10_000 && stuck * 200 < calls, "{stuck} of {calls}");
    }
}
