//! Has a stopped thread make system calls. No code is written for that, and no function is called.
//!
//! The thread is pointed at a `syscall; ret` that the process has anyway, on some spare stack that holds a signal's
//! frame with all its own registers. If heaptrace dies, it returns into `rt_sigreturn`, and is itself again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::halt::{Halted, Thread};
use super::ptrace::{OPTIONS, Stop, TO_SYSTEM_CALL};
use super::seccomp::{Filters, Verdict};
use super::{Busy, arch, step};
use crate::target::maps::Mapping;

#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub number: u64,
    pub arguments: [u64; 6],
}

/// Instructions of the process's own.
#[derive(Clone, Copy)]
pub struct Gadgets {
    /// Makes a system call, and returns.
    pub(super) system_call: u64,
    /// Leads to `rt_sigreturn`, and which of the architecture's forms of that it is.
    pub(super) to_signal_return: (u64, usize),
}

impl Gadgets {
    pub fn find(memory: &File, mappings: &[Mapping]) -> Result<Self> {
        const CHUNK: usize = 256 << 10;
        // Only the kernel's code, the C library's and the program's are sure to stay.
        let rank = |mapping: &&Mapping| {
            let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
            ["[vdso]", "ld-", "libc.", "libc-"]
                .iter()
                .position(|start| name.starts_with(start))
                .unwrap_or(usize::MAX)
        };
        let is_code =
            |it: &&Mapping| it.readable && it.executable && (it.inode != 0 || it.path == Path::new("[vdso]"));
        let mut code: Vec<_> = mappings.iter().filter(is_code).collect();
        code.sort_by_key(rank);
        let (mut system_call, mut to_signal_return, mut bytes) = (None, None, vec![0; CHUNK]);
        for (start, end) in
            code.iter().flat_map(|it| (it.start..it.end).step_by(CHUNK).map(|start| (start, it.end)))
        {
            let length = memory.read_at(&mut bytes[..CHUNK.min((end - start) as usize)], start).unwrap_or(0);
            let find = |pattern: &[u8]| {
                let found = memchr::memmem::find_iter(&bytes[..length], pattern)
                    .find(|at| at.is_multiple_of(arch::ALIGNMENT));
                found.map(|at| start + at as u64)
            };
            system_call = system_call.or_else(|| find(arch::SYSTEM_CALL_AND_RETURN));
            to_signal_return = to_signal_return.or_else(|| {
                arch::TO_SIGNAL_RETURN.iter().zip(0..).find_map(|(code, form)| Some((find(code)?, form)))
            });
            if let Some((system_call, to_signal_return)) = system_call.zip(to_signal_return) {
                return Ok(Self { system_call, to_signal_return });
            }
        }
        bail!("its code has no instruction through which it could map the gate")
    }
}

/// Dropping it gives the thread its registers back.
pub struct Borrowed<'a> {
    thread: &'a mut Thread,
    memory: &'a File,
    gadgets: Gadgets,
    filters: Filters,
    saved: arch::Saved,
    mask: u64,
    /// The lowest address of the frame, and what the stack held there.
    covered: (u64, Vec<u8>),
    /// Where the text that it was borrowed with is.
    pub text: u64,
    is_running: bool,
}

/// What a signal's frame may take.
const FRAME_BYTES: u64 = 16 << 10;

/// The end of a stretch at the far end of the main stack that has never been used. It is the best place for
/// the frame, since a goroutine's or a coroutine's stack may have another's memory just below it.
fn unused_stack(threads: &[Thread], memory: &File, mappings: &[Mapping]) -> Option<u64> {
    let stack = mappings.iter().find(|mapping| mapping.path == Path::new("[stack]"))?;
    let used =
        threads.iter().map(|thread| thread.registers.sp()).filter(|sp| (stack.start..stack.end).contains(sp));
    let (lowest, mut bytes) = (used.min().unwrap_or(stack.end), vec![0; FRAME_BYTES as usize]);
    // A heaptrace that was killed has left its frame in the first.
    let mut ends =
        (1..=4).map(|index| stack.start + index * FRAME_BYTES).filter(|end| end + FRAME_BYTES < lowest);
    ends.find(|end| {
        memory.read_exact_at(&mut bytes, end - FRAME_BYTES).is_ok() && bytes.iter().all(|byte| *byte == 0)
    })
}

/// It is on the stack that it was started with, and far from its end.
fn has_room_on_stack(thread: &Thread, mappings: &[Mapping]) -> bool {
    let sp = thread.registers.sp();
    let is_own =
        |stack: &Mapping| arch::thread_pointer(thread).is_some_and(|at| (sp..stack.end).contains(&at));
    let stack = mappings.iter().find(|it| (it.start..it.end).contains(&sp));
    stack.is_some_and(|it| it.path == Path::new("[stack]") || (sp > it.start + 2 * FRAME_BYTES && is_own(it)))
}

impl Halted {
    /// The best thread to make `calls`, its filters, and whether those must be suspended.
    fn volunteer(
        &self,
        is_fit: impl Fn(&Thread) -> bool,
        gadgets: Gadgets,
        calls: &[Call],
    ) -> Result<(usize, Filters, bool)> {
        const MOST_TRIES: usize = 8;
        let mut outcome = Err(Busy(match self.threads.is_empty() {
            true => "each of its threads is in a call that a stop would cut short, such as a long write",
            false => "no thread has room on its stack",
        })
        .into());
        for index in (0..self.threads.len()).filter(|index| is_fit(&self.threads[*index])).take(MOST_TRIES) {
            let tracee = self.threads[index].tracee;
            outcome = Filters::of(tracee).and_then(|filters| {
                ensure!(!arch::has_shadow_stack(tracee), "it has a shadow stack");
                ensure!(!tracee.dispatches_system_calls(), "it intercepts its own system calls");
                let back =
                    Call { name: "rt_sigreturn", number: arch::number::SIGNAL_RETURN, arguments: [0; 6] };
                let mut must_suspend = false;
                for call in calls.iter().chain([&back]) {
                    match filters.judge(call, gadgets.system_call) {
                        Verdict::Allowed => {}
                        // If heaptrace dies, the filter is back at once, so only a harmless one may be suspended.
                        Verdict::Fails if call.number != back.number => must_suspend = true,
                        _ => bail!("its seccomp filter forbids {}, which mapping the gate takes", call.name),
                    }
                }
                Ok((index, filters, must_suspend))
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Changes nothing.
    pub fn check_borrowing(&self, gadgets: Gadgets, calls: &[Call]) -> Result<()> {
        self.volunteer(|_| true, gadgets, calls).map(drop)
    }

    /// `calls` are examples of all that the thread will be asked for. `text` is put on its stack.
    pub fn borrow<'a>(
        &'a mut self,
        memory: &'a File,
        mappings: &[Mapping],
        gadgets: Gadgets,
        calls: &[Call],
        text: &[u8],
    ) -> Result<Borrowed<'a>> {
        let unused = unused_stack(&self.threads, memory, mappings);
        let is_fit = |thread: &Thread| unused.is_some() || has_room_on_stack(thread, mappings);
        let (index, filters, must_suspend) = self.volunteer(is_fit, gadgets, calls)?;
        let thread = &mut self.threads[index];
        if must_suspend {
            let options = OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP as usize;
            let suspended = thread.tracee.order(libc::PTRACE_SETOPTIONS as _, options);
            suspended.context("its seccomp filter refuses to map the gate, and cannot be suspended")?;
        }
        let saved = arch::save(thread, memory)?;
        leave_critical_section(thread, memory)?;
        let mask = thread.tracee.signal_mask()?;
        let top = (unused.unwrap_or(thread.registers.sp() - arch::RED_ZONE) - text.len() as u64) & !63;
        let (start, mut frame) = arch::signal_frame(&thread.registers, &saved, mask, gadgets, top)?;
        frame.resize((top - start) as usize, 0);
        frame.extend(text);
        let mut before = vec![0; frame.len()];
        ensure!(memory.read_exact_at(&mut before, start).is_ok(), Busy("no thread has room on its stack"));
        step();
        memory.write_all_at(&frame, start)?;
        let covered = (start, before);
        Ok(Borrowed { thread, memory, gadgets, filters, saved, mask, covered, text: top, is_running: false })
    }
}

/// The kernel would abort a restartable sequence as the thread resumes, but not after it has been elsewhere.
fn leave_critical_section(thread: &mut Thread, memory: &File) -> Result<()> {
    let read = |address: u64, words: &mut [u64]| {
        memory.read_exact_at(bytemuck::cast_slice_mut(words), address).is_ok()
    };
    let (mut rseq, mut section) = ([0; 2], [0; 4]);
    let is_armed = thread
        .tracee
        .restartable_sequence()
        .is_some_and(|at| read(at, &mut rseq) && read(rseq[1], &mut section));
    let [_, start, length, abort] = section;
    if is_armed && thread.registers.pc().wrapping_sub(start) < length {
        thread.registers.set_pc(abort);
        thread.tracee.set_registers(&thread.registers)?;
    }
    Ok(())
}

impl Borrowed<'_> {
    pub fn tid(&self) -> u32 {
        self.thread.tracee.0
    }

    /// The inner error is the call's own.
    pub fn call(&mut self, call: Call) -> Result<io::Result<u64>> {
        let tracee = self.thread.tracee;
        ensure!(
            self.filters.judge(&call, self.gadgets.system_call) != Verdict::Harms,
            "its seccomp filter forbids {}, which mapping the gate takes",
            call.name
        );
        tracee.set_registers(&self.thread.registers.for_call(&call, self.gadgets, self.covered.0))?;
        // The frame has the mask to put back, so signals may wait from here on.
        if !std::mem::replace(&mut self.is_running, true) {
            tracee.set_signal_mask(!0)?;
        }
        let (mut stop, mut stops_to_come) = (Stop::Interrupted, 2);
        while stops_to_come > 0 {
            tracee.resume(TO_SYSTEM_CALL, stop)?;
            stop = tracee.wait()?;
            ensure!(stop != Stop::Gone, Busy("it is exiting"));
            stops_to_come -= u32::from(stop == Stop::SystemCall);
        }
        let after = tracee.registers()?;
        ensure!(
            after.pc() == self.gadgets.system_call + arch::SYSTEM_CALL_BYTES,
            "{} did not take effect",
            call.name
        );
        Ok(match after.result() as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            _ => Ok(after.result()),
        })
    }

    fn give_back(&mut self) -> Result<()> {
        let tracee = self.thread.tracee;
        if self.is_running {
            ensure!(tracee.settle()?, Busy("it is exiting"));
            arch::restore(tracee, &self.saved)?;
            tracee.set_signal_mask(self.mask)?;
            tracee.set_registers(&self.thread.registers)?;
        }
        tracee.order(libc::PTRACE_SETOPTIONS as _, OPTIONS)?;
        step();
        Ok(self.memory.write_all_at(&self.covered.1, self.covered.0)?)
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // A thread that cannot be given back still has its frame, and returns through that.
        if self.give_back().is_err() {
            self.thread.is_rewound = false;
        }
    }
}
