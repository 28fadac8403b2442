//! Finds copies of probed code in a process, and takes the breakpoints out of them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use heaptrace_os::elf::{self, Module};
use heaptrace_os::memory::{LiveProcess, Memory};
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;

use crate::source::uprobes::read_back::{UNIT, is_same_code};

/// True if a copy has taken the place of the code at `offsets`, or is about to. It may wait anywhere in memory.
/// It is written through the thread `tid`.
pub fn restore_copies(live: &LiveProcess, tid: u32, module: &Module, offsets: &[u64]) -> Result<bool> {
    let is_the_file = |mapping: &Mapping| mapping.inode as u32 == module.id.inode as u32;
    if !live.mappings().iter().any(is_the_file) {
        return Ok(false);
    }
    let is_in_place = |offset: &u64| {
        let holds = |it: &Mapping| (it.offset..it.offset + (it.end - it.start)).contains(offset);
        live.mappings().iter().any(|it| it.executable && is_the_file(it) && holds(it))
    };
    let is_replaced = !offsets.iter().all(is_in_place);
    let landmarks = landmarks(module, offsets);
    let may_hold_a_copy =
        |it: &&Mapping| it.readable && (!is_the_file(it) || (it.writable && !it.executable));
    let (code, data): (Vec<_>, Vec<_>) =
        live.mappings().iter().filter(may_hold_a_copy).partition(|mapping| mapping.executable);
    let mut is_found = false;
    // The data can be large, and need not be searched if the copy is ready to run.
    for group in [code, data] {
        for mapping in group {
            // Code in a file of the program's own making need not have been touched yet.
            let is_own_file = mapping.executable && mapping.inode != 0 && !elf::is_library(&mapping.path);
            let whole = mapping.start..mapping.end;
            for range in if is_own_file { vec![whole] } else { live.touched(whole) } {
                for bias in search(live, range, &landmarks) {
                    for offset in offsets {
                        is_found |= restore(live, tid, mapping, module, *offset, offset.wrapping_add(bias))?;
                    }
                }
            }
        }
        if is_found || !is_replaced {
            break;
        }
    }
    Ok(is_found && is_replaced)
}

const LANDMARK_BYTES: usize = 32;

/// For each page that has probes, the code just after its last one, and where that is in the file.
fn landmarks(module: &Module, offsets: &[u64]) -> Vec<(u64, [u8; LANDMARK_BYTES])> {
    let starts = offsets.iter().map(|offset| offset + UNIT as u64);
    let is_clear =
        |start: &u64| !offsets.iter().any(|at| (*start..start + LANDMARK_BYTES as u64).contains(at));
    let mut starts: Vec<u64> = starts.filter(is_clear).rev().collect();
    starts.dedup_by_key(|start| *start >> 12);
    let read = |start| {
        let mut bytes = [0; LANDMARK_BYTES];
        module.file.read_exact_at(&mut bytes, start).ok().map(|()| (start, bytes))
    };
    starts.into_iter().filter_map(read).collect()
}

/// For each possible copy in `range`, what turns an offset in the file into its address there.
fn search(
    live: &LiveProcess,
    range: std::ops::Range<u64>,
    landmarks: &[(u64, [u8; LANDMARK_BYTES])],
) -> Vec<u64> {
    const STRIDE: usize = 1 << 20;
    let mut biases = Vec::new();
    for start in range.clone().step_by(STRIDE) {
        let mut bytes = vec![0; ((range.end - start) as usize).min(STRIDE + LANDMARK_BYTES)];
        if live.read(start, &mut bytes) == bytes.len() {
            for (offset, landmark) in landmarks {
                let found = memchr::memmem::find_iter(&bytes, landmark);
                biases.extend(found.map(|at| (start + at as u64).wrapping_sub(*offset)));
            }
        }
    }
    biases.sort_unstable();
    biases.dedup();
    biases
}

/// Puts the file's instruction back at `address`, if there is a breakpoint with the file's code around it.
/// True if that code is there.
fn restore(
    live: &LiveProcess,
    tid: u32,
    mapping: &Mapping,
    module: &Module,
    offset: u64,
    address: u64,
) -> Result<bool> {
    const AROUND: u64 = 32;
    let (before, after) = (address.wrapping_sub(mapping.start), mapping.end.wrapping_sub(address));
    if !(mapping.start..mapping.end).contains(&address) || after < UNIT as u64 {
        return Ok(false);
    }
    let (before, after) = (before.min(AROUND).min(offset), after.min(AROUND));
    let (mut found, mut stored) = (vec![0; (before + after) as usize], vec![0; (before + after) as usize]);
    let own = before as usize..before as usize + UNIT;
    let is_copy = live.read(address - before, &mut found) == found.len()
        && module.file.read_exact_at(&mut stored, offset - before).is_ok()
        && is_same_code(&found, &stored);
    if !is_copy || found[own.clone()] == stored[own.clone()] {
        return Ok(is_copy);
    }
    let write = |file: std::io::Result<File>, at| file?.write_all_at(&stored[own.clone()], at);
    let file = || File::options().write(true).open(live.proc().mapped_file(mapping.range()));
    // Shared memory that is mapped read-only can be written only through its file.
    write(Proc::of(tid).writable_memory(), address)
        .or_else(|error| {
            if mapping.shared {
                write(file(), mapping.offset + (address - mapping.start))
            } else {
                Err(error)
            }
        })
        .map(|()| true)
        .context("cannot write to the copy")
}
