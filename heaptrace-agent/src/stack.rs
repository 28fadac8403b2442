//! Reads a thread's stack. A rule can be a wrong guess, and a bad read here would kill the program.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use heaptrace_common::rule::{Registers, Rule, Step};
use heaptrace_common::runtime::Goroutine;

use crate::arch;
use crate::linux::{self, PAGE};
use crate::thread::Thread;

/// No stack but a thread's own is taken to be longer.
const LONGEST_OTHER: usize = 8 << 20;
const LONGEST_OWN: usize = 256 << 20;

static FIRST_THREAD: AtomicUsize = AtomicUsize::new(0);
static FIRST_START: AtomicUsize = AtomicUsize::new(0);
static FIRST_END: AtomicUsize = AtomicUsize::new(0);

pub fn start() {
    set_first(linux::first_stack());
}

/// Call it on the first thread.
pub fn set_first(stack: core::ops::Range<usize>) {
    FIRST_START.store(stack.start, Relaxed);
    FIRST_END.store(stack.end, Relaxed);
    FIRST_THREAD.store(arch::thread_pointer(), Relaxed);
}

#[derive(Clone, Copy)]
pub struct Stack {
    sp: usize,
    /// From `sp` to the end of the thread's own stack. Zero on a coroutine's or a signal handler's.
    bytes: usize,
    own_end: usize,
}

impl Stack {
    #[inline(always)]
    pub fn new(thread: &Thread, sp: usize) -> Self {
        // Any other thread's control block lies at the end of its stack.
        let pointer = arch::thread_pointer();
        let (is_own, own_end) = match pointer == FIRST_THREAD.load(Relaxed) {
            true => (sp >= FIRST_START.load(Relaxed), FIRST_END.load(Relaxed)),
            false => (
                sp.wrapping_sub(1) >= thread.stack_start.get().0.wrapping_sub(1)
                    || reaches(thread, pointer, sp),
                pointer,
            ),
        };
        Self { sp, bytes: if is_own { own_end.saturating_sub(sp) } else { 0 }, own_end }
    }

    /// Goes over to the stack of the goroutine that has called C. Gives the frame's stack pointer there.
    #[cold]
    pub fn enter(&mut self, goroutine: Goroutine, sp: u64) -> Option<u64> {
        /// Further up, each word is checked when it is read.
        const CHECKED: usize = 8 * PAGE;
        // The goroutine's description is on Go's heap.
        let anywhere =
            |address: u64| self.read(address).or_else(|| Self::near(address as usize, 0).read(address));
        let (sp, end) = goroutine.stack(sp, anywhere)?;
        if end != 0 {
            let (start, end) = (sp as usize, end as usize);
            let mut pages = (start & !(PAGE - 1)..end.min(start.saturating_add(CHECKED))).step_by(PAGE);
            let bytes =
                if pages.all(linux::is_readable) { end.saturating_sub(start).min(CHECKED) } else { 0 };
            *self = Self { bytes, ..Self::near(start, end) };
        }
        Some(sp)
    }

    /// One of which nothing is known to be readable.
    fn near(sp: usize, own_end: usize) -> Self {
        Self { sp, bytes: 0, own_end }
    }

    /// The end of the stack that `address` is in, if that is the thread's own.
    pub fn end_from(&self, address: usize) -> Option<usize> {
        let is_own = address.wrapping_sub(self.sp) < self.bytes
            || (address.wrapping_sub(self.sp) >= LONGEST_OTHER
                && self.own_end.wrapping_sub(address) < LONGEST_OWN);
        is_own.then_some(self.own_end)
    }

    /// Moves `at` to its caller in the usual case, within the thread's own stack.
    #[inline(always)]
    pub fn quick_step(&self, rule: Rule, at: &mut Registers) -> Option<(u64, Option<u64>)> {
        // SAFETY: the word is aligned, and in the live part of the stack.
        let read = |offset| unsafe { ((self.sp + offset as usize) as *const usize).read_volatile() as u64 };
        rule.quick_step(at, self.sp as u64, self.bytes as u64, read)
    }

    /// The word so many words up, or else the last one.
    ///
    /// # Safety
    /// [`Self::is_own`] must hold.
    #[inline(always)]
    pub unsafe fn word(&self, index: usize) -> u64 {
        // SAFETY: `is_own` shows that there is such a word.
        unsafe {
            (self.sp as *const usize).add(index.min(self.bytes / size_of::<usize>() - 1)).read_volatile()
                as u64
        }
    }

    /// How far up it can be read, within so many bytes, which are less than a page.
    #[cfg(not(target_arch = "arm"))]
    #[inline(always)]
    pub fn readable_end(&self, bytes: usize) -> usize {
        let (end, page_end) = (self.sp + bytes, (self.sp + 1).next_multiple_of(PAGE));
        match self.bytes {
            1.. => self.sp + bytes.min(self.bytes),
            0 if end <= page_end || linux::is_readable(page_end) => end,
            0 => page_end,
        }
    }

    pub fn is_own(&self) -> bool {
        self.bytes >= size_of::<usize>() && self.sp.is_multiple_of(size_of::<usize>())
    }

    #[cold]
    #[inline(never)]
    pub fn step(self, rule: Rule, mut at: Registers) -> (Step, Registers) {
        (rule.step(&mut at, |address| self.read(address)), at)
    }

    fn read(&self, address: u64) -> Option<u64> {
        let address = usize::try_from(address).ok().filter(|at| at.is_multiple_of(size_of::<usize>()))?;
        // SAFETY: the word is in the live part of the thread's stack, or has just been found readable.
        (address.wrapping_sub(self.sp) < self.bytes || self.allows(address))
            .then(|| unsafe { (address as *const usize).read_volatile() } as u64)
    }

    /// A walk may start on another stack, and return from a signal to the thread's own.
    fn allows(&self, address: usize) -> bool {
        let is_near = self.bytes == 0 && address.wrapping_sub(self.sp) < LONGEST_OTHER;
        (is_near || self.own_end.wrapping_sub(address) < LONGEST_OWN) && linux::is_readable(address)
    }
}

/// Looks further down from the end of the thread's stack, as far as its guard page.
#[cold]
fn reaches(thread: &Thread, end: usize, sp: usize) -> bool {
    let (mut start, mut is_final) = thread.stack_start.get();
    if end.wrapping_sub(sp) >= LONGEST_OWN {
        return false;
    }
    if start == 0 {
        start = end & !(PAGE - 1);
    }
    while sp < start && !is_final {
        is_final = !linux::is_readable(start - PAGE);
        start -= if is_final { 0 } else { PAGE };
    }
    thread.stack_start.set((start, is_final));
    sp >= start
}
