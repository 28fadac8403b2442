//! Has a stopped thread make system calls. No code is written for that, and no function is called.
//!
//! The thread is pointed at a `syscall; ret` that the process has anyway, on some spare stack that holds a signal's
//! frame with all its own registers. If heaptrace dies, it returns into `rt_sigreturn`, and is itself again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{Call, Halted, Sysno, arch};
use crate::files::ReadAt;
use crate::machine::Register::{Argument, Pc, Returned, Sp};
use crate::process::Status;
use crate::process::maps::{self, Mapping};
use crate::procfs::Proc;
use crate::ptrace::seccomp::{Filters, Verdict};
use crate::ptrace::stop::{Effect, Stopped};
use crate::ptrace::{Busy, CONTINUE, OPTIONS, Registers, TO_SYSTEM_CALL, Trap, container, step};

/// Instructions of the process's own.
#[derive(Clone, Copy)]
pub struct Gadgets {
    /// Makes a system call, and returns.
    pub(super) system_call: u64,
    /// Leads to `rt_sigreturn`, and which of the architecture's forms of that it is.
    pub(super) to_signal_return: (u64, usize),
}

impl Gadgets {
    fn after_system_call(self) -> u64 {
        self.system_call + arch::SYSTEM_CALL_BYTES
    }

    /// What makes a 64-bit thread that has `own` registers make `call`, with its stack at `frame`.
    pub(super) fn for_call(self, own: &Registers, Call(number, arguments): Call, frame: u64) -> Registers {
        let mut registers = own.clone();
        arguments.into_iter().enumerate().for_each(|(index, value)| registers[Argument(index)] = value);
        (registers[Pc], registers[Sp]) = (self.system_call, frame);
        arch::prepare_call(&mut registers, number as u64, self);
        registers
    }

    pub fn find(memory: &File, mappings: &[Mapping]) -> Result<Self> {
        const CHUNK: usize = 256 << 10;
        // Only the kernel's code, the C library's and the program's are sure to stay.
        let rank = |mapping: &&Mapping| {
            let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
            let lasting = ["[vdso]", "ld-", "libc.", "libc-"];
            lasting.iter().position(|start| name.starts_with(start)).unwrap_or(usize::MAX)
        };
        let is_code =
            |it: &&Mapping| it.readable && it.executable && (it.inode != 0 || it.path == Path::new("[vdso]"));
        let mut code: Vec<_> = mappings.iter().filter(is_code).collect();
        code.sort_by_key(rank);
        let (mut system_call, mut to_signal_return, mut bytes) = (None, None, vec![0; CHUNK]);
        for (start, end) in code.iter().flat_map(|it| it.range().step_by(CHUNK).map(|start| (start, it.end)))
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
        bail!("its code has no instruction through which it could map the sampling code")
    }
}

/// Dropping it gives the thread its registers back.
pub struct Borrowed<'a> {
    thread: &'a mut Stopped,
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

const INTERCEPTS: &str = "it intercepts its own system calls";

/// What a signal's frame may take.
const FRAME_BYTES: u64 = 16 << 10;

/// The end of a stretch at the far end of the main stack that has never been used. It is the best place for
/// the frame, since a goroutine's or a coroutine's stack may have another's memory just below it.
fn unused_stack(stack_pointers: &[u64], memory: &File, mappings: &[Mapping]) -> Option<u64> {
    let stack = mappings.iter().find(|mapping| mapping.path == Path::new("[stack]"))?;
    let used = stack_pointers.iter().copied().filter(|sp| stack.range().contains(sp));
    let (lowest, zeros) = (used.min().unwrap_or(stack.end), [0; FRAME_BYTES as usize]);
    // A heaptrace that was killed has left its frame in the first.
    let mut ends =
        (1..=4).map(|index| stack.start + index * FRAME_BYTES).filter(|end| end + FRAME_BYTES < lowest);
    ends.find(|end| memory.bytes_at(end - FRAME_BYTES, zeros.len()).is_ok_and(|bytes| bytes == zeros))
}

/// A thread is on the stack that it was started with, and far from its end.
fn has_room_on_stack(sp: u64, thread_pointer: Option<u64>, memory: &File, mappings: &[Mapping]) -> bool {
    let Some(stack) = maps::at(mappings, sp) else { return false };
    let lowest = sp.saturating_sub(2 * FRAME_BYTES);
    // Since glibc 2.42 several stacks can be one mapping, with only guard pages between them. Those cannot be read.
    let is_one_stack = |top: u64| {
        (lowest..top).step_by(rustix::param::page_size()).all(|at| memory.value_at::<u8>(at).is_ok())
    };
    stack.path == Path::new("[stack]")
        || (lowest > stack.start
            && thread_pointer.is_some_and(|top| (sp..stack.end).contains(&top) && is_one_stack(top)))
}

impl Halted {
    /// The best thread to make `calls`, its filters, and whether those must be suspended.
    fn choose_thread(
        &self,
        is_fit: impl Fn(&Stopped) -> bool,
        gadgets: Gadgets,
        calls: &[Call],
    ) -> Result<(usize, Filters, bool)> {
        const MOST_TRIES: usize = 8;
        let threads = &self.stop.threads;
        let mut outcome = Err(Busy(match threads.is_empty() {
            true => "each of its threads is in a call that a stop would cut short, such as a long write",
            false => "no thread has room on its stack",
        })
        .into());
        for index in (0..threads.len()).filter(|index| is_fit(&threads[*index])).take(MOST_TRIES) {
            let tracee = threads[index].tracee;
            outcome = Filters::for_calls(tracee, calls).and_then(|filters| {
                ensure!(!arch::has_shadow_stack(tracee), "it has a shadow stack");
                ensure!(!tracee.dispatches_system_calls(), INTERCEPTS);
                ensure!(
                    !arch::has_matrix_state(tracee),
                    Busy("its threads are in the middle of work on matrices")
                );
                let back = Call(Sysno::rt_sigreturn, [0; 6]);
                let mut must_suspend = false;
                for call in calls.iter().chain([&back]) {
                    match filters.judge(call, gadgets.after_system_call()) {
                        Verdict::Allowed => {}
                        // If heaptrace dies, the filter is back at once, so only a harmless one may be suspended.
                        Verdict::Fails if call.0 != back.0 => must_suspend = true,
                        _ => bail!(
                            "its seccomp filter forbids {}, which mapping the sampling code takes",
                            call.0
                        ),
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

    /// Fails unless each thread may make `calls` whenever it likes.
    pub fn check_every_thread(&self, calls: &[Call]) -> Result<()> {
        // Threads that are alike in these have been judged alike by `has_only_its_filter`.
        let mut of_container = None;
        let stopped = self.stop.threads.iter().map(|thread| (thread.tracee.0, Some(thread.tracee)));
        for (tid, tracee) in stopped.chain(self.stop.spared.keys().map(|tid| (*tid, None))) {
            let Some(status) = Status::read(tid).ok().filter(|status| status.seccomp) else { continue };
            let marks = Some((status.filters, status.no_new_privileges));
            let read = tracee.map(Filters::of);
            if let Some(Ok(filters)) = &read {
                if let Some(Call(number, _)) =
                    calls.iter().find(|it| filters.judge(it, 0) != Verdict::Allowed)
                {
                    bail!("its seccomp filter forbids {number}, which recording with no probes takes");
                }
            } else if of_container != marks {
                container::check(tid, read.is_none())?;
                of_container = marks;
            }
        }
        Ok(())
    }

    /// Changes nothing.
    pub fn check_borrowing(&mut self, gadgets: Gadgets, calls: &[Call]) -> Result<()> {
        if self.stop.threads.is_empty() {
            self.stop.hold_one_more(Effect::Repaired)?;
        }
        if self.stop.threads.is_empty()
            && !container::may_read_filters()
            && calls.iter().all(container::is_ordinary)
        {
            return self.check_every_thread(calls);
        }
        ensure!(
            !self.stop.threads.is_empty(),
            Busy(
                "that is not known yet: it takes a stop to read its seccomp filter, and each of its threads would notice one"
            )
        );
        self.choose_thread(|_| true, gadgets, calls).map(drop)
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
        // Some thread must make the calls, even if the time limit of its own then starts again.
        if self.stop.threads.is_empty() {
            self.stop.hold_one_more(Effect::Delayed)?;
        }
        // Nobody knows how deep the stack of a thread that runs is.
        let all_rest = self.stop.spared.values().all(|look| look.waiting.is_some());
        let unused = unused_stack(&self.stack_pointers()?, memory, mappings).filter(|_| all_rest);
        let is_fit = |thread: &Stopped| {
            let thread_pointer = || thread.tracee.thread(&thread.registers).thread_pointer;
            unused.is_some() || has_room_on_stack(thread.registers[Sp], thread_pointer(), memory, mappings)
        };
        let (index, filters, must_suspend) = self.choose_thread(is_fit, gadgets, calls)?;
        let thread = &mut self.stop.threads[index];
        if must_suspend {
            let options = (OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP) as usize;
            let suspended = thread.tracee.request(libc::PTRACE_SETOPTIONS as _, options);
            suspended
                .context("its seccomp filter refuses to map the sampling code, and cannot be suspended")?;
        }
        let saved = arch::save(thread, memory)?;
        leave_critical_section(thread, memory)?;
        let (registers, mask) = (thread.registers.of_64_bits()?, thread.tracee.signal_mask()?);
        let top = (unused.unwrap_or(registers[Sp] - arch::RED_ZONE) - text.len() as u64) & !63;
        let (start, mut frame) = arch::signal_frame(registers, &saved, mask, gadgets, top)?;
        frame.resize((top - start) as usize, 0);
        frame.extend(text);
        let before =
            memory.bytes_at(start, frame.len()).ok().context(Busy("no thread has room on its stack"))?;
        step();
        memory.write_all_at(&frame, start)?;
        let covered = (start, before);
        Ok(Borrowed { thread, memory, gadgets, filters, saved, mask, covered, text: top, is_running: false })
    }
}

/// The kernel would abort a restartable sequence as the thread resumes, but not after it has been elsewhere.
fn leave_critical_section(thread: &mut Stopped, memory: &File) -> Result<()> {
    let rseq = thread.tracee.restartable_sequence().and_then(|at| memory.value_at::<[u64; 2]>(at).ok());
    match rseq.and_then(|[_, section]| memory.value_at::<[u64; 4]>(section).ok()) {
        Some([_, start, length, abort]) if thread.registers[Pc].wrapping_sub(start) < length => {
            Ok(thread.set(&[(Pc, abort)])?)
        }
        _ => Ok(()),
    }
}

impl Borrowed<'_> {
    pub fn proc(&self) -> Proc {
        Proc::of(self.thread.tracee.0)
    }

    /// The inner error is the call's own.
    pub fn call(&mut self, call: Call) -> Result<io::Result<u64>> {
        let tracee = self.thread.tracee;
        ensure!(
            self.filters.judge(&call, self.gadgets.after_system_call()) != Verdict::Harms,
            "its seccomp filter forbids {}, which mapping the sampling code takes",
            call.0
        );
        tracee.set_registers(&self.gadgets.for_call(&self.thread.registers, call, self.covered.0))?;
        // The frame has the mask to put back, so signals may wait from here on. But if the call were intercepted
        // while SIGSYS is blocked, the kernel would remove that signal's handler.
        if !std::mem::replace(&mut self.is_running, true) {
            tracee.set_signal_mask(!(1 << (libc::SIGSYS - 1)))?;
        }
        let (mut stop, mut stops_to_come) = (Trap::Interrupted, 2);
        while stops_to_come > 0 {
            tracee.resume(TO_SYSTEM_CALL, stop)?;
            stop = tracee.wait()?;
            ensure!(stop != Trap::Gone, Busy("it is exiting"));
            if tracee.has_dispatched() {
                // The signal is heaptrace's doing, so it is dropped.
                tracee.interrupt().and_then(|()| tracee.request(CONTINUE, 0))?;
                bail!(INTERCEPTS);
            } else if stop == Trap::Signal(libc::SIGSYS) {
                tracee.set_signal_mask(!0)?;
            }
            stops_to_come -= u32::from(stop == Trap::SystemCall);
        }
        let after = tracee.registers()?;
        ensure!(after[Pc] == self.gadgets.after_system_call(), "{} did not take effect", call.0);
        Ok(match after.signed(Returned) {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            _ => Ok(after[Returned]),
        })
    }

    fn give_back(&mut self) -> Result<()> {
        let tracee = self.thread.tracee;
        if self.is_running {
            ensure!(tracee.settle(None)?, Busy("it is exiting"));
            arch::restore(tracee, &self.saved)?;
            tracee.set_signal_mask(self.mask)?;
            tracee.set_registers(&self.thread.registers)?;
        }
        tracee.request(libc::PTRACE_SETOPTIONS as _, OPTIONS as usize)?;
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

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;

    use super::*;

    fn mapping(memory: &MmapMut, path: &str) -> [Mapping; 1] {
        let start = memory.as_ptr().addr() as u64;
        [Mapping { start, end: start + memory.len() as u64, path: path.into(), ..Mapping::default() }]
    }

    #[test]
    fn zeros_above_a_stack_pointer_are_not_unused() {
        let (stack, memory) = (MmapMut::map_anon(1 << 20).unwrap(), Proc::own().memory().unwrap());
        let mappings = mapping(&stack, "[stack]");
        let Mapping { start, end, .. } = mappings[0];
        assert_eq!(unused_stack(&[1, end - 64], &memory, &mappings), Some(start + FRAME_BYTES));
        assert_eq!(unused_stack(&[1, start + 64], &memory, &mappings), None);
    }

    #[test]
    fn a_page_that_cannot_be_read_divides_a_mapping_into_two_stacks() {
        let (stacks, memory) = (MmapMut::map_anon(1 << 20).unwrap(), Proc::own().memory().unwrap());
        let (mappings, page, empty) =
            (mapping(&stacks, ""), rustix::param::page_size(), tempfile::tempfile().unwrap());
        let (middle, top) = (mappings[0].start + (512 << 10), mappings[0].end - 64);
        let has_room = |sp| has_room_on_stack(sp, Some(top), &memory, &mappings);
        let (below, near, far) = (middle - 64, middle + page as u64 + 64, top - 4096);
        assert_eq!([below, near, far].map(has_room), [true; 3]);
        // A page beyond a file's end fails as a guard does, and on every kernel.
        let (protection, flags) =
            (rustix::mm::ProtFlags::READ, rustix::mm::MapFlags::PRIVATE | rustix::mm::MapFlags::FIXED);
        // SAFETY: the page is this test's own, and is never touched.
        unsafe { rustix::mm::mmap(middle as usize as *mut _, page, protection, flags, &empty, 0) }.unwrap();
        assert_eq!([below, near, far].map(has_room), [false, false, true]);
    }
}
