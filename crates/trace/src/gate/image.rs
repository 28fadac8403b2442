//! A gate as a file: a small ELF with an unwind table, and then a list of the jumps that lead into it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use gimli::write::CallFrameInstruction::{Cfa, Offset, SameValue};
use gimli::write::{Address, CommonInformationEntry, EhFrame, EndianVec, FrameDescriptionEntry, FrameTable};
use heaptrace_os::elf::Module;
use heaptrace_os::files::ReadAt;
use object::write::elf::{FileHeader, ProgramHeader, Writer};
use object::{Architecture, Endianness, elf};
use serde::{Deserialize, Serialize};

use super::{arm64, data, x86};
use crate::probe::patch::Patch;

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
    /// The gate is anonymous memory, and calls a recorder where another has a marker for a probe.
    pub is_recorded: bool,
}

/// An anonymous gate has these words between its headers and its code: [`MAGIC`] xor its address, and the range of its manifest.
const LABEL: u64 = 192;
const MAGIC: u64 = 0x6874_6761_7465_3c5a;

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
        let elf = write_elf(&generated, site.gate, is_x86)?;
        ensure!(elf.len() as u64 <= BYTES, "its allocator has too many functions to patch");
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

    /// For an anonymous gate. Its label comes last, so none is ever found half written.
    pub fn write_to_memory(&self, memory: &File) -> Result<()> {
        let (gate, contents) =
            (self.site.gate, [self.elf.clone(), serde_json::to_vec(&self.manifest)?].concat());
        ensure!(contents.len() as u64 <= BYTES, "its allocator has too many functions to patch");
        memory.write_all_at(&contents, gate)?;
        let label = [MAGIC ^ gate, self.elf.len() as u64, contents.len() as u64];
        Ok(memory.write_all_at(bytemuck::bytes_of(&label), gate + LABEL)?)
    }

    /// `start` is where the gate begins in the file.
    pub fn is_in(&self, file: &File, start: u64) -> bool {
        let code = &self.elf[CODE as usize..];
        file.bytes_at(start + CODE, code.len()).is_ok_and(|found| found == code)
    }
}

impl Manifest {
    /// `None` unless an anonymous gate is at that address.
    pub fn in_memory(memory: &File, gate: u64) -> Option<Self> {
        let [magic, start, end]: [u64; 3] = memory.value_at(gate + LABEL).ok()?;
        (magic == MAGIC ^ gate && start < end && end <= BYTES).then_some(())?;
        serde_json::from_slice(&memory.bytes_at(gate + start, (end - start) as usize).ok()?).ok()
    }

    pub fn read(file: &File) -> Option<Self> {
        let mut bytes = vec![0; 256 << 10];
        let length = file.read_at(&mut bytes, BYTES).ok()?;
        serde_json::from_slice(&bytes[..length]).ok()
    }
}

fn write_elf(generated: &Generated, gate: u64, is_x86: bool) -> Result<Vec<u8>> {
    let table = unwind_table(generated, gate, is_x86)?;
    let (mut file, table_at) = (Vec::new(), (CODE as usize + generated.code.len()).next_multiple_of(8));
    let index_at = table_at + table.len();
    // The code's entry follows the common one, which starts with its length.
    let entry_at = table_at + 4 + bytemuck::pod_read_unaligned::<u32>(&table[..4]) as usize;
    // Version 1, and three fields of four plain bytes.
    let index =
        [0x0303_0301, table_at, 1, CODE as usize, entry_at].map(|it| (it as u32).to_le_bytes()).concat();

    let mut writer = Writer::new(Endianness::Little, true, &mut file);
    writer.reserve_file_header();
    writer.reserve_program_headers(2);
    let e_machine = if is_x86 { elf::EM_X86_64 } else { elf::EM_AARCH64 };
    let header =
        FileHeader { os_abi: 0, abi_version: 0, e_type: elf::ET_DYN, e_machine, e_entry: 0, e_flags: 0 };
    writer.write_file_header(&header)?;
    for (p_type, start) in [(elf::PT_LOAD, 0), (elf::PT_GNU_EH_FRAME, index_at as u64)] {
        let size = (index_at + index.len()) as u64 - start;
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags: elf::PF_R | elf::PF_X,
            p_offset: start,
            p_vaddr: start,
            p_paddr: start,
            p_filesz: size,
            p_memsz: size,
            p_align: 8,
        });
    }
    for (offset, part) in [(CODE as usize, &generated.code), (table_at, &table), (index_at, &index)] {
        writer.pad_until(offset);
        writer.write(part);
    }
    Ok(file)
}

/// An `.eh_frame` with one entry for all the code.
fn unwind_table(generated: &Generated, gate: u64, is_x86: bool) -> Result<Vec<u8>> {
    let [sp, fp, return_address] = if is_x86 { [7, 6, 16] } else { [31, 29, 30] }.map(gimli::Register);
    let mut entry = FrameDescriptionEntry::new(Address::Constant(CODE), generated.code.len() as u32);
    for (address, frame) in &generated.frames {
        let offset = (address - gate - CODE) as u32;
        entry.add_instruction(offset, Cfa(sp, frame.size as i32));
        for (register, saved) in [(return_address, frame.return_address), (fp, frame.fp)] {
            let rule = saved.map_or(SameValue(register), |below| Offset(register, -(below as i32)));
            entry.add_instruction(offset, rule);
        }
    }
    let (mut table, mut bytes) = (FrameTable::default(), EhFrame(EndianVec::new(gimli::LittleEndian)));
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
    let common = table.add_cie(CommonInformationEntry::new(encoding, 1, -1, return_address));
    table.add_fde(common, entry);
    table.write_eh_frame(&mut bytes)?;
    // An entry of no length ends the table.
    Ok([bytes.slice(), &[0; 4]].concat())
}
