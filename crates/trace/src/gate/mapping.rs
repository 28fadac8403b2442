//! Has a process map a gate, and the data behind its first.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use heaptrace_os::procfs::Proc;
use heaptrace_os::ptrace::Busy;
use heaptrace_os::ptrace::remote::{Borrowed, Call, Sysno};

use super::image::{self, Image};
use super::{PATH, data, recorder};

fn create(name: u64) -> Call {
    Call(Sysno::memfd_create, [name, libc::MFD_CLOEXEC.into(), 0, 0, 0, 0])
}

fn close(fd: u64) -> Call {
    Call(Sysno::close, [fd, 0, 0, 0, 0, 0])
}

fn mmap(address: u64, bytes: u64, access: i32, flags: i32, fd: u64) -> Call {
    let (access, flags) = ((libc::PROT_READ | access) as u64, (libc::MAP_PRIVATE | flags) as u64);
    Call(Sysno::mmap, [address, bytes, access, flags, fd, 0])
}

fn map_code(address: u64, bytes: u64, fd: u64) -> Call {
    mmap(address, bytes, libc::PROT_EXEC, libc::MAP_FIXED_NOREPLACE, fd)
}

/// It takes the place of the end of the gate's mapping. A huge page would make all of it resident.
fn map_data(address: u64) -> [Call; 2] {
    let flags = libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let advise = Call(Sysno::madvise, [address, data::BYTES, libc::MADV_NOHUGEPAGE as u64, 0, 0, 0]);
    [mmap(address, data::BYTES, libc::PROT_WRITE, flags, !0), advise]
}

fn map_anonymous_code(address: u64, bytes: u64) -> Call {
    mmap(address, bytes, libc::PROT_EXEC, libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE, !0)
}

/// Calls like those that mapping a gate at `address` takes.
pub fn examples(address: u64, is_recorded: bool) -> Vec<Call> {
    const LIKELY_FD: u64 = 3;
    if is_recorded {
        let code = [map_anonymous_code(address, image::BYTES + data::BYTES)];
        return [&code[..], &map_data(address + image::BYTES), &recorder::examples(address)].concat();
    }
    let code = [create(address), map_code(address, image::BYTES + data::BYTES, LIKELY_FD), close(LIKELY_FD)];
    code.into_iter().chain(map_data(address + image::BYTES)).collect()
}

/// The gate's own mapping reaches over its data until that is mapped.
fn span(image: &Image) -> u64 {
    image::BYTES + if image.site.data == image.site.gate + image::BYTES { data::BYTES } else { 0 }
}

/// Gives the gate's file. `claim` gets it before anyone else can find it mapped.
pub fn map_gate(
    thread: &mut Borrowed,
    image: &Image,
    claim: &mut dyn FnMut(&File) -> Result<()>,
) -> Result<File> {
    let fd = thread.call(create(thread.text))?.context("it cannot make a file for the sampling code")?;
    let mut map = || {
        let file = File::options().read(true).write(true).open(thread.proc().descriptor(fd as u32))?;
        image.write(&file)?;
        claim(&file)?;
        map_in_place(thread, map_code(image.site.gate, span(image), fd)).map(|()| file)
    };
    let mapped = map();
    thread.call(close(fd))??;
    mapped
}

pub fn map_anonymous_gate(thread: &mut Borrowed, image: &Image, memory: &File) -> Result<()> {
    map_in_place(thread, map_anonymous_code(image.site.gate, span(image)))?;
    image.write_to_memory(memory)
}

fn map_in_place(thread: &mut Borrowed, call: Call) -> Result<()> {
    let mapped = thread.call(call)?;
    let is_taken = mapped.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EEXIST));
    ensure!(!is_taken, Busy("its mappings keep changing"));
    let address =
        mapped.context("it may not map the sampling code, as under SELinux or a limit on its memory")?;
    ensure!(address == call.1[0], "the sampling code was mapped in the wrong place");
    Ok(())
}

pub fn map_data_at(thread: &mut Borrowed, address: u64) -> Result<()> {
    let [map, advise] = map_data(address);
    thread.call(map)?.context("it has no memory for the table of samples")?;
    // A kernel with no huge pages refuses.
    thread.call(advise).map(drop)
}

fn is_gate_file(proc: &Proc, fd: u32) -> bool {
    proc.descriptor(fd)
        .read_link()
        .is_ok_and(|to| to.to_string_lossy().trim_end_matches(" (deleted)") == PATH)
}

/// The descriptors that a heaptrace left open by being killed. A process may have very many, so it is only
/// worth asking when a gate is to be mapped.
pub fn left_open(proc: &Proc) -> Vec<u32> {
    proc.descriptors().into_iter().flatten().filter(|fd| is_gate_file(proc, *fd)).collect()
}

pub fn close_left_open(thread: &mut Borrowed, fds: &[u32]) -> Result<()> {
    // The process ran on after they were listed.
    let proc = thread.proc();
    for fd in fds.iter().filter(|fd| is_gate_file(&proc, **fd)) {
        thread.call(close((*fd).into()))??;
    }
    Ok(())
}
