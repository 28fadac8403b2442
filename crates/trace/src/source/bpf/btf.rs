//! Finds fields in the running kernel's structures, from its BTF. rustc cannot emit the relocations
//! that would let the loader do this, and aya keeps its own parse private. The crates that read BTF decode every
//! type first, which takes 0.2 s and over 40 MiB. This only notes where each begins.

use anyhow::{Context, Result, ensure};
use heaptrace_common::offsets::Offsets;

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn offsets() -> Result<Offsets> {
    let data = std::fs::read(PATH).with_context(|| format!("cannot read {PATH}"))?;
    let btf = Btf::parse(&data).with_context(|| format!("cannot make sense of {PATH}"))?;
    Offsets::find(|path| btf.offset(path))
}

const STRUCT: u32 = 4;
const UNION: u32 = 5;

/// The format is in the kernel's Documentation/bpf/btf.rst.
struct Btf<'a> {
    data: &'a [u8],
    strings: usize,
    /// The position of each type's record. Type ids count from one.
    types: Vec<usize>,
}

impl<'a> Btf<'a> {
    fn parse(data: &'a [u8]) -> Result<Self> {
        let mut btf = Self { data, strings: 0, types: Vec::new() };
        ensure!(btf.word(0)? & 0xffff == 0xeb9f, "it is not BTF");
        let header = btf.word(4)? as usize;
        let mut at = header + btf.word(8)? as usize;
        let end = at + btf.word(12)? as usize;
        btf.strings = header + btf.word(16)? as usize;
        while at < end {
            btf.types.push(at);
            let (kind, items) = btf.kind(at)?;
            at += 12
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * items,
                    STRUCT | UNION | 15 | 19 => 12 * items,
                    // Newer kinds come after the structures that we need.
                    _ => break,
                };
        }
        Ok(btf)
    }

    fn word(&self, at: usize) -> Result<u32> {
        let bytes = self.data.get(at..).and_then(|rest| rest.first_chunk()).context("it is cut short")?;
        Ok(u32::from_ne_bytes(*bytes))
    }

    fn kind(&self, record: usize) -> Result<(u32, usize)> {
        let info = self.word(record + 4)?;
        Ok((info >> 24 & 0x7f, (info & 0xffff) as usize))
    }

    fn is_named(&self, record: usize, name: &str) -> bool {
        let text = self.word(record).ok().and_then(|at| self.data.get(self.strings + at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn offset(&self, path: &str) -> Result<u32> {
        let (structure, path) = path.split_once('.').unwrap_or_default();
        let is_it = |at: &usize| matches!(self.kind(*at), Ok((STRUCT, _))) && self.is_named(*at, structure);
        let start = self.types.iter().copied().find(is_it).map(|record| (0, record));
        let found = path.split('.').fold(start, |at, name| {
            let (offset, record) = at?;
            self.member(record, name).map(|(further, inner)| (offset + further, inner))
        });
        found.map(|(offset, _)| offset).with_context(|| {
            format!("this kernel's `struct {structure}` has no `{path}`; a newer heaptrace may know it")
        })
    }

    /// A member's offset and the record of its type. It looks inside anonymous members.
    fn member(&self, record: usize, name: &str) -> Option<(u32, usize)> {
        let (STRUCT | UNION, members) = self.kind(record).ok()? else { return None };
        (0..members).map(|index| record + 12 + 12 * index).find_map(|member| {
            let inner = *self.types.get((self.word(member + 4).ok()? as usize).checked_sub(1)?)?;
            let offset = (self.word(member + 8).ok()? & 0xff_ffff) / 8;
            if self.is_named(member, name) {
                return Some((offset, inner));
            }
            let (further, inner) = self.is_named(member, "").then(|| self.member(inner, name))??;
            Some((offset + further, inner))
        })
    }
}
