//! Copies the preloaded library into a process for its gates to call, and maps the memory that it writes to.
//!
//! All of it is anonymous memory, so the process makes only system calls that any program makes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heaptrace_common::preload::{Channel, ControlBlock, LEFT, Settings, Wakeup};
use heaptrace_common::recorder::{CHANNEL, ENTRY, Locks, PAGE, SHARED_BYTES, Setup};
use heaptrace_common::state::recording;
use heaptrace_os::files::ReadAt;
use heaptrace_os::process::Status;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::ptrace::remote::{Borrowed, Call, Sysno};
use libc::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use object::{Object, ObjectSegment, ObjectSymbol, RelocationFlags, SegmentFlags, elf};

use super::data::{self, Data};

/// The preloaded library.
pub const LIBRARY: &[u8] = cfg_select! {
    target_arch = "x86_64" => include_bytes!("../../probes/agent-x86_64.so"),
    target_arch = "aarch64" => include_bytes!("../../probes/agent-aarch64.so"),
    target_arch = "arm" => include_bytes!("../../probes/agent-armhf.so"),
    _ => &[],
};

pub const IS_SUPPORTED: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

const LOCKS_BYTES: u64 = (size_of::<Locks>() as u64).next_multiple_of(PAGE);
pub const HEARTBEAT: u64 = (offset_of!(ControlBlock, wakeup) + offset_of!(Wakeup, heartbeat)) as u64;

fn mmap(address: u64, bytes: u64, access: i32, flags: i32) -> Call {
    let flags = flags | MAP_ANONYMOUS | MAP_NORESERVE;
    Call(Sysno::mmap, [address, bytes, (PROT_READ | access) as u64, flags as u64, !0, 0])
}

fn wipe_on_fork(address: u64) -> Call {
    Call(Sysno::madvise, [address, LOCKS_BYTES, libc::MADV_WIPEONFORK as u64, 0, 0, 0])
}

/// Calls like those that [`map`] makes.
pub fn examples(address: u64) -> [Call; 4] {
    [
        mmap(0, SHARED_BYTES, PROT_WRITE, MAP_PRIVATE),
        mmap(address, PAGE, PROT_EXEC, MAP_PRIVATE | MAP_FIXED),
        mmap(address, SHARED_BYTES, PROT_WRITE, MAP_SHARED | MAP_FIXED),
        wipe_on_fork(address),
    ]
}

/// Calls like those that any thread makes while it records.
pub fn calls_of_threads(address: u64) -> Vec<Call> {
    let mask = |how: i64| Call(Sysno::rt_sigprocmask, [how as u64, address, 0, 8, 0, 0]);
    let clock = |clock: i32| Call(Sysno::clock_gettime, [clock as u64, address, 0, 0, 0, 0]);
    let others = [
        Call(Sysno::getpid, [0; 6]),
        Call(Sysno::gettid, [0; 6]),
        Call(Sysno::futex, [address, 0, 0, address, 0, 0]),
    ];
    let masks = [libc::SIG_BLOCK.into(), libc::SIG_SETMASK.into(), -1].map(mask);
    [&masks[..], &others, &[libc::CLOCK_MONOTONIC, libc::CLOCK_MONOTONIC_COARSE].map(clock)].concat()
}

fn version() -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(LIBRARY)
}

/// The library as it lies in memory.
pub struct Library {
    version: u64,
    contents: Vec<u8>,
    /// The offsets of the words that hold addresses, and what those point to.
    pointers: Vec<(u64, i64)>,
    code_bytes: u64,
    bytes: u64,
    entry: u64,
}

impl Library {
    pub fn new() -> Result<Self> {
        let (file, mut contents) = (object::File::parse(LIBRARY)?, Vec::new());
        let (mut code_bytes, mut bytes) = (0, 0);
        for segment in file.segments() {
            contents.resize(segment.address() as usize, 0);
            contents.extend(segment.data()?);
            bytes = (segment.address() + segment.size()).next_multiple_of(PAGE);
            match segment.flags() {
                SegmentFlags::Elf { p_flags, .. } if p_flags & elf::PF_W == 0 => code_bytes = bytes,
                _ => ensure!(segment.address() >= code_bytes, "the library's code and data share a page"),
            }
        }
        // What it takes from libc stays null, since a gate's calls need none of that.
        let r_type =
            if cfg!(target_arch = "aarch64") { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };
        let relative = RelocationFlags::Elf { r_type };
        let relocations = file.dynamic_relocations().into_iter().flatten();
        let pointers =
            relocations.filter(|(_, it)| it.flags() == relative).map(|(at, it)| (at, it.addend())).collect();
        let entry = file
            .dynamic_symbols()
            .find(|it| it.name() == Ok(ENTRY))
            .context("heaptrace's library lacks the code that records calls")?;
        Ok(Self { version: version(), contents, pointers, code_bytes, bytes, entry: entry.address() })
    }

    /// Gives the process new shared memory, which its relatives do not have, and a copy of the library if it lacks one.
    /// It records nothing until its setup has a token.
    pub fn map(&self, thread: &mut Borrowed, data: &Data) -> Result<()> {
        let mut call = |call| {
            thread.call(call)?.context(
                "it may not map the code that records calls, as under SELinux or a limit on its memory",
            )
        };
        let mut setup = Setup { token: 0, ..data.setup()? };
        data.set_up(setup)?;
        if setup.version != self.version {
            let start = call(mmap(0, self.bytes + LOCKS_BYTES + SHARED_BYTES, PROT_WRITE, MAP_PRIVATE))?;
            call(mmap(start, self.code_bytes, PROT_EXEC, MAP_PRIVATE | MAP_FIXED))?;
            call(wipe_on_fork(start + self.bytes)).context("--fast needs Linux 4.14 or later")?;
            let mut contents = self.contents.clone();
            for &(at, to) in &self.pointers {
                contents[at as usize..][..8].copy_from_slice(&start.wrapping_add_signed(to).to_ne_bytes());
            }
            data.memory.write_all_at(&contents, start)?;
            let (entry, locks) = (start + self.entry, start + self.bytes);
            setup = Setup { entry, version: self.version, locks, shared: locks + LOCKS_BYTES, ..setup };
            data.set_up(setup)?;
        }
        call(mmap(setup.shared, SHARED_BYTES, PROT_WRITE, MAP_SHARED | MAP_FIXED)).map(drop)
    }
}

/// Has the process record for the trace of `token`, once its control block says so.
pub fn start(data: &Data, mappings: &[Mapping], token: u64, space: u64) -> Result<()> {
    /// The kernel maps nothing within this of the stack's end.
    const LEAST_STACK: u64 = 128 << 20;
    let position = |label: &str| mappings.iter().position(|it| it.path == Path::new(label));
    let first_stack = position("[stack]").filter(|index| *index > 0).map_or([!0, 0], |index| {
        [mappings[index - 1].end.max(mappings[index].end.saturating_sub(LEAST_STACK)), mappings[index].end]
    });
    let clock = position("[vdso]").and_then(|index| {
        let Mapping { start, end, .. } = mappings[index];
        let contents = data.memory.bytes_at(start, (end - start) as usize).ok()?;
        let file = object::File::parse(&contents[..]).ok()?;
        let function = file
            .dynamic_symbols()
            .find(|it| matches!(it.name(), Ok("__vdso_clock_gettime" | "__kernel_clock_gettime")))?;
        Some(start + function.address().checked_sub(file.segments().next()?.address())?)
    });
    let choosers = [data::SLOTS, data::LEVELS[0].offset].map(|offset| data.address + offset);
    let setup = Setup { space, clock: clock.unwrap_or(0), first_stack, choosers, ..data.setup()? };
    data.set_up(setup)?;
    Ok(data.set_up(Setup { token, ..setup })?)
}

/// Whether a running heaptrace reads what the process records. If one was killed or stopped, it takes a moment to see that.
pub fn is_claimed(data: &Data, pid: u32) -> bool {
    const LONGEST_WAIT: Duration = Duration::from_millis(500);
    let is_claimed = || {
        let Setup { token, shared, .. } = data.setup().ok()?;
        let settings: Settings = data.memory.value_at(shared).ok()?;
        let is_followed =
            settings.config.follow_forks != 0 || Status::read(pid).ok()?.inner_pid == settings.first_pid;
        let word = |offset: u64| data.memory.value_at::<u32>(shared + offset).ok();
        let is_on = word(offset_of!(ControlBlock, recording) as u64)? != recording::NOTHING as u32
            && word(CHANNEL + offset_of!(Channel, is_closed) as u64)? != LEFT;
        let (first, begun) = (word(HEARTBEAT)?, Instant::now());
        while token != 0 && is_followed && is_on && begun.elapsed() < LONGEST_WAIT {
            std::thread::sleep(Duration::from_millis(10));
            if word(HEARTBEAT)? != first {
                return Some(true);
            }
        }
        None
    };
    is_claimed() == Some(true)
}
