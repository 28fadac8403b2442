//! A gate as a file: a small ELF with an unwind table, and then a list of the jumps that lead into it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use heaptrace_binary::probe::patch::Patch;
use heaptrace_os::target::module::Module;
use object::elf::{self, FileHeader64, Ident, ProgramHeader64};
use object::{Architecture, LittleEndian as LE, U16, U32, U64, bytes_of};
use serde::{Deserialize, Serialize};

use super::{arm64, data, x86};

/// The part of the file that is mapped.
pub const BYTES: u64 = 128 << 10;
/// The ELF headers come before the code.
pub const CODE: u64 = 256;

/// All that a later heaptrace needs to take the gate's jumps out. Its fields must keep their meaning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub layout: u32,
    pub data: u64,
    /// The offset in the file of the instruction to probe.
    pub marker: u64,
    pub jumps: Vec<Jump>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    pub address: u64,
    pub original: Vec<u8>,
    pub patched: Vec<u8>,
}

/// Where a gate goes in a process.
#[derive(Clone, Copy)]
pub struct Site {
    pub gate: u64,
    pub data: u64,
    /// Turns an address in the allocator's file into one in the process, with wrapping.
    pub shift: u64,
}

/// What a code generator gives. Addresses are the process's.
#[derive(Default)]
pub struct Generated {
    pub code: Vec<u8>,
    pub marker: u64,
    /// One for each patch.
    pub jumps: Vec<Vec<u8>>,
    /// The instructions that begin inside a jump, and their copies.
    pub covered: BTreeMap<u64, u64>,
    /// Each holds from its address up to the next.
    pub frames: BTreeMap<u64, Frame>,
}

/// How to find the caller. The saved registers are so many bytes below the canonical frame address.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    /// That address, as a distance from the stack pointer.
    pub size: u32,
    pub return_address: Option<u32>,
    pub fp: Option<u32>,
}

pub struct Image {
    pub site: Site,
    pub elf: Vec<u8>,
    pub manifest: Manifest,
    pub covered: BTreeMap<u64, u64>,
}

impl Image {
    pub fn build(module: &Module, patches: &[Patch], site: Site) -> Result<Self> {
        let is_x86 = module.architecture == Architecture::X86_64;
        let generated = if is_x86 { x86::generate(patches, site) } else { arm64::generate(patches, site) }?;
        let elf = write_elf(&generated, site.gate, is_x86);
        ensure!(elf.len() as u64 <= BYTES, "its allocator has too many functions for a gate");
        let jump = |(patch, patched): (&Patch, Vec<u8>)| {
            let mut original = vec![0; patched.len()];
            match patch.pointed_to {
                Some(function) => original.copy_from_slice(&function.to_le_bytes()),
                None => module.file.read_exact_at(
                    &mut original,
                    module.offset_of(patch.address()).context("code is missing")?,
                )?,
            }
            Ok(Jump { address: patch.address().wrapping_add(site.shift), original, patched })
        };
        let jumps = patches.iter().zip(generated.jumps).map(jump).collect::<Result<_>>()?;
        let manifest =
            Manifest { layout: data::LAYOUT, data: site.data, marker: generated.marker - site.gate, jumps };
        Ok(Self { site, elf, manifest, covered: generated.covered })
    }

    pub fn write(&self, file: &File) -> Result<()> {
        file.write_all_at(&self.elf, 0)?;
        Ok(file.write_all_at(&serde_json::to_vec(&self.manifest)?, BYTES)?)
    }

    pub fn is_in(&self, file: &File) -> bool {
        let mut found = vec![0; self.elf.len()];
        file.read_exact_at(&mut found, 0).is_ok() && found == self.elf
    }
}

impl Manifest {
    pub fn read(file: &File) -> Option<Self> {
        let mut bytes = vec![0; 256 << 10];
        let length = file.read_at(&mut bytes, BYTES).ok()?;
        serde_json::from_slice(&bytes[..length]).ok()
    }
}

fn write_elf(generated: &Generated, gate: u64, is_x86: bool) -> Vec<u8> {
    let table_at = (CODE + generated.code.len() as u64).next_multiple_of(8);
    let (table, entry) = unwind_table(generated, gate, is_x86);
    let index_at = table_at + table.len() as u64;
    // Version 1, and three fields of four plain bytes.
    let index = [0x0303_0301, table_at as u32, 1, CODE as u32, table_at as u32 + entry]
        .map(u32::to_le_bytes)
        .concat();
    let segment = |kind, start: u64, size: u64| ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, elf::PF_R | elf::PF_X),
        p_offset: U64::new(LE, start),
        p_vaddr: U64::new(LE, start),
        p_paddr: U64::new(LE, start),
        p_filesz: U64::new(LE, size),
        p_memsz: U64::new(LE, size),
        p_align: U64::new(LE, 8),
    };
    let (half, header_bytes) = (|value: usize| U16::new(LE, value as u16), size_of::<FileHeader64<LE>>());
    let header = FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: 0,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_DYN),
        e_machine: U16::new(LE, if is_x86 { elf::EM_X86_64 } else { elf::EM_AARCH64 }),
        e_version: U32::new(LE, 1),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, header_bytes as u64),
        e_shoff: U64::new(LE, 0),
        e_flags: U32::new(LE, 0),
        e_ehsize: half(header_bytes),
        e_phentsize: half(size_of::<ProgramHeader64<LE>>()),
        e_phnum: half(2),
        e_shentsize: half(0),
        e_shnum: half(0),
        e_shstrndx: half(0),
    };
    let whole = segment(elf::PT_LOAD, 0, index_at + index.len() as u64);
    let mut file = [
        bytes_of(&header),
        bytes_of(&whole),
        bytes_of(&segment(elf::PT_GNU_EH_FRAME, index_at, index.len() as u64)),
    ]
    .concat();
    for (offset, part) in [(CODE, &generated.code), (table_at, &table), (index_at, &index)] {
        file.resize(offset as usize, 0);
        file.extend(part);
    }
    file
}

/// An `.eh_frame` with one entry for all the code, and the offset of that entry.
fn unwind_table(generated: &Generated, gate: u64, is_x86: bool) -> (Vec<u8>, u32) {
    use gimli::constants::{DW_CFA_advance_loc4, DW_CFA_def_cfa, DW_CFA_offset_extended, DW_CFA_same_value};
    let (sp, fp, return_address) = if is_x86 { (7, 6, 16) } else { (31, 29, 30) };
    let leb128 = |value: u32| [value as u8 | 128, (value >> 7) as u8 | 128, (value >> 14) as u8];
    let record = |mut body: Vec<u8>| {
        body.resize((body.len() + 4).next_multiple_of(8) - 4, 0);
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    };
    // Version 1, no augmentation, code in bytes, and data in bytes downwards.
    let common = record(vec![0, 0, 0, 0, 1, 0, 1, 0x7f, return_address]);
    let mut entry = (common.len() as u32 + 4).to_le_bytes().to_vec();
    entry.extend([CODE, generated.code.len() as u64].map(u64::to_le_bytes).concat());
    let mut position = gate + CODE;
    for (address, frame) in &generated.frames {
        entry.push(DW_CFA_advance_loc4.0);
        entry.extend(((address - std::mem::replace(&mut position, *address)) as u32).to_le_bytes());
        entry.extend([DW_CFA_def_cfa.0, sp].into_iter().chain(leb128(frame.size)));
        for (register, saved) in [(return_address, frame.return_address), (fp, frame.fp)] {
            match saved {
                Some(below) => {
                    entry.extend([DW_CFA_offset_extended.0, register].into_iter().chain(leb128(below)))
                }
                None => entry.extend([DW_CFA_same_value.0, register]),
            }
        }
    }
    let offset = common.len() as u32;
    ([common, record(entry), vec![0; 4]].concat(), offset)
}
