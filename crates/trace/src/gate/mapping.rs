//! Has a process map a gate, and the data behind its first.

use std::fs::{self, File, OpenOptions};

use anyhow::{Context, Result, bail, ensure};
use heaptrace_os::remote::{Borrowed, Busy, Call, number};
use heaptrace_os::target::maps::split_deleted;

use super::image::{self, Image};
use super::{PATH, data};

fn create(name: u64) -> Call {
    let arguments = [name, libc::MFD_CLOEXEC.into(), 0, 0, 0, 0];
    Call { name: "memfd_create", number: libc::SYS_memfd_create as u64, arguments }
}

fn close(fd: u64) -> Call {
    Call { name: "close", number: libc::SYS_close as u64, arguments: [fd, 0, 0, 0, 0, 0] }
}

fn mmap(address: u64, bytes: u64, access: i32, flags: i32, fd: u64) -> Call {
    let (access, flags) = ((libc::PROT_READ | access) as u64, (libc::MAP_PRIVATE | flags) as u64);
    Call { name: "mmap", number: number::MMAP, arguments: [address, bytes, access, flags, fd, 0] }
}

fn map_code(address: u64, bytes: u64, fd: u64) -> Call {
    mmap(address, bytes, libc::PROT_EXEC, libc::MAP_FIXED_NOREPLACE, fd)
}

/// It takes the place of the end of the gate's mapping. A huge page would make all of it resident.
fn map_data(address: u64) -> [Call; 2] {
    let flags = libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let arguments = [address, data::BYTES, libc::MADV_NOHUGEPAGE as u64, 0, 0, 0];
    [
        mmap(address, data::BYTES, libc::PROT_WRITE, flags, !0),
        Call { name: "madvise", number: libc::SYS_madvise as u64, arguments },
    ]
}

/// Calls like those that mapping a gate at `address` takes.
pub fn examples(address: u64) -> Vec<Call> {
    const LIKELY_FD: u64 = 3;
    let code = [create(address), map_code(address, image::BYTES + data::BYTES, LIKELY_FD), close(LIKELY_FD)];
    code.into_iter().chain(map_data(address + image::BYTES)).collect()
}

/// The gate's own mapping reaches over its data until that is mapped.
pub fn span(image: &Image) -> u64 {
    image::BYTES + if image.site.data == image.site.gate + image::BYTES { data::BYTES } else { 0 }
}

/// Gives the gate's file. `claim` gets it before anyone else can find it mapped.
pub fn map_gate(
    thread: &mut Borrowed,
    image: &Image,
    claim: &mut dyn FnMut(&File) -> Result<()>,
) -> Result<File> {
    let fd = thread.call(create(thread.text))?.context("it cannot make a file for the gate")?;
    let mut map = || {
        let file =
            OpenOptions::new().read(true).write(true).open(format!("/proc/{}/fd/{fd}", thread.tid()))?;
        image.write(&file)?;
        claim(&file)?;
        match thread.call(map_code(image.site.gate, span(image), fd))? {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {
                bail!(Busy("its mappings keep changing"))
            }
            mapped => ensure!(
                mapped.context("it may not map the gate, as under SELinux or a limit on its memory")?
                    == image.site.gate,
                "the gate was mapped in the wrong place"
            ),
        }
        Ok(file)
    };
    let mapped = map();
    thread.call(close(fd))??;
    mapped
}

pub fn map_data_at(thread: &mut Borrowed, address: u64) -> Result<()> {
    let [map, advise] = map_data(address);
    thread.call(map)?.context("it has no memory for the gate's data")?;
    // A kernel with no huge pages refuses.
    thread.call(advise).map(drop)
}

/// The descriptors that a heaptrace left open by being killed. A process may have very many, so it is only
/// worth asking when a gate is to be mapped.
pub fn left_open(directory: &std::path::Path) -> Vec<u64> {
    let is_gate =
        |link: std::path::PathBuf| split_deleted(link.as_os_str().as_encoded_bytes()).0.as_os_str() == PATH;
    let entries = fs::read_dir(directory.join("fd")).into_iter().flatten().flatten();
    entries
        .filter(|entry| fs::read_link(entry.path()).is_ok_and(is_gate))
        .filter_map(|it| it.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn close_left_open(thread: &mut Borrowed, fds: &[u64]) -> Result<()> {
    // The process ran on after they were listed.
    let is_gate = |tid, fd| {
        fs::read_link(format!("/proc/{tid}/fd/{fd}")).is_ok_and(|to| to.to_string_lossy().starts_with(PATH))
    };
    for fd in fds {
        if is_gate(thread.tid(), fd) {
            thread.call(close(*fd))??;
        }
    }
    Ok(())
}
