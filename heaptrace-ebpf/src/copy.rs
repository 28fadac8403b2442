//! Copies the rest of a stack to the collector, when a walk meets a frame with no rule.
//!
//! Until the collector has answered, every call does that. So a page travels only if it has changed
//! since the thread last sent it, and its bytes only if one of its words can be an address.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use heaptrace_common::event::{
    CUT_SHORT, Header, PAGE_BYTES, PAGE_LIFE_BITS, Page, SHORT_COPY_BYTES, flag, kind,
};
use heaptrace_common::mix;

use crate::arch;
use crate::kernel::{self, Task};
use crate::maps::{self, COPIED, COPIED_SLOTS, EVENTS, borrow, config, load, offset};
use crate::thread::Thread;

const PAGE: u64 = PAGE_BYTES as u64;
const LONGEST_COPY_BYTES: u64 = 32 << 20;
/// No rule describes a longer frame, so a longer run with no address in it ends the stack.
const LONGEST_FRAME_BYTES: u64 = 4 << 20;
pub const LARGE_FRAME_BYTES: u64 = 128 << 10;
/// A long copy wakes the drain thread each time it has sent this much.
const WAKE_EVERY_BYTES: u64 = 256 << 10;

/// The progress of sending a stack's pages.
#[repr(C)]
pub struct StackCopy {
    /// The stack pointer and the return address at each end of the last large frame that a walk passed.
    pub large_frame: [(u64, u64); 2],
    /// The end of the goroutine's stack, once a walk has gone there.
    pub goroutine_end: u64,
    /// Where this copy leaves out the inside of that frame, or zero.
    skip_at: u64,
    /// The processor's page that was last found missing.
    missing: u64,
    /// Zero if unknown, as on a coroutine's stack: the first unreadable page then ends the copy.
    end: u64,
    /// The last page that held an address.
    last_useful: u64,
    /// Stands for the thread and the time.
    salt: u64,
    unannounced_bytes: u64,
    outcome: u64,
    /// A [`Page`], with its bytes as words.
    header: Header,
    address: u64,
    words: [u64; PAGE_BYTES / 8],
}

const GOING: u64 = 0;
const ENDED: u64 = 1;
const REFUSED: u64 = 2;

/// Sends the stack from the frame where the walk stopped, and notes in the thread's record where the
/// copy ends. False if the ring had no room.
#[inline(always)]
pub fn send_pages(mut thread: &mut Thread, is_short: bool) -> bool {
    // The main thread's stack ends at its arguments, and another's at its thread control block.
    let sp = thread.record.head.registers.sp;
    let main: u64 = kernel::read(thread.mm, offset!(mm_start_stack));
    let other: u64 = kernel::read(Task::current().0, offset!(task_thread_pointer));
    let span = main.wrapping_sub(sp).min(other.wrapping_sub(sp)).min(thread.copy.goroutine_end.wrapping_sub(sp + 1));
    let copy = &mut thread.copy;
    copy.header = thread.record.head.header;
    copy.header.kind = kind::PAGE;
    copy.header.time_ns = kernel::now();
    copy.salt = mix(mix(0, copy.header.tid.into()), copy.header.time_ns >> PAGE_LIFE_BITS);
    copy.address = sp & !(PAGE - 1);
    copy.last_useful = copy.address;
    copy.end = if span < 64 << 20 { sp + span } else { 0 };
    copy.unannounced_bytes = 0;
    copy.outcome = GOING;
    copy.missing = 0;
    // A frame is still there if both its return addresses are. Only x86_64 keeps them at its very ends.
    let [(inner, inner_pc), (outer, outer_pc)] = copy.large_frame;
    let is_there = arch::LR.is_none()
        && sp <= inner
        && kernel::user_word(inner - 8) == Some(inner_pc)
        && kernel::user_word(outer - 8) == Some(outer_pc);
    copy.skip_at = if is_there { (inner + PAGE) & !(PAGE - 1) } else { 0 };
    let reach = if is_short { SHORT_COPY_BYTES } else { LONGEST_COPY_BYTES };
    kernel::repeat((reach / PAGE) as u32, send_page, &mut thread);
    let copy = &thread.copy;
    thread.record.head.hash = copy.address + if is_short && copy.outcome == GOING { CUT_SHORT } else { 0 };
    copy.outcome != REFUSED
}

#[inline(always)]
fn send_page(_: u32, thread: &mut &mut Thread) -> i64 {
    let copy = &mut thread.copy;
    if copy.address == copy.skip_at {
        // The registers that the frame saved are within a page of its outer end.
        copy.words[0] = (copy.large_frame[1].0 - PAGE) & !(PAGE - 1);
        copy.header.flags = flag::SKIPPED;
        if !maps::send(&copy.header, core::mem::offset_of!(Page, bytes) + 8) {
            copy.outcome = REFUSED;
            return 1;
        }
        (copy.address, copy.last_useful) = (copy.words[0], copy.words[0]);
    }
    let (mut contents, mut bytes) = (1, core::mem::offset_of!(Page, bytes));
    copy.header.flags = 0;
    // Pages that were never touched cannot be read.
    if copy.missing != copy.address >> 12 && kernel::read_user(&mut copy.words, copy.address) {
        contents = digest(&copy.words);
        if contents == 0 {
            copy.header.flags = flag::NO_ADDRESSES;
        } else {
            bytes = size_of::<Page>();
            copy.last_useful = copy.address;
        }
    } else if copy.end == 0 {
        copy.outcome = ENDED;
        return 1;
    } else {
        copy.missing = copy.address >> 12;
    }
    // A thread's page always has the same slot, so the slot never vouches for an older copy of it.
    let slot = ((copy.address / PAGE) as u32).wrapping_add(mix(0, copy.header.tid.into()) as u32);
    let mark = mix(mix(copy.salt, copy.address), contents);
    if let Some(copied) = borrow(COPIED.get_ptr_mut(slot % COPIED_SLOTS))
        && load(copied) != mark
    {
        copy.unannounced_bytes += bytes as u64;
        let wakeup = if copy.unannounced_bytes < WAKE_EVERY_BYTES { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP };
        copy.unannounced_bytes %= WAKE_EVERY_BYTES;
        let has_room = EVENTS.query(BPF_RB_AVAIL_DATA.into()) < config!(page_room);
        if !has_room || !maps::send_with(&copy.header, bytes, wakeup) {
            copy.outcome = REFUSED;
            return 1;
        }
        *copied = mark;
    }
    copy.address += PAGE;
    let is_past_end = copy.end != 0 && copy.address > copy.end;
    if is_past_end || copy.address - copy.last_useful > LONGEST_FRAME_BYTES + PAGE {
        copy.outcome = ENDED;
        return 1;
    }
    0
}

/// A hash of the words, or zero if none can be an address. It has no branch for the verifier to follow.
#[inline(always)]
fn digest(words: &[u64; PAGE_BYTES / 8]) -> u64 {
    const LOWEST_ADDRESS: u64 = 4096;
    /// arm64 signs return addresses in the bits above these.
    const ADDRESS_BITS: u64 = if cfg!(bpf_target_arch = "x86_64") { !0 } else { (1 << 48) - 1 };
    let (mut hash, mut signs) = (0, 0);
    for word in words {
        hash = mix(hash, *word);
        signs |= ((word & ADDRESS_BITS).wrapping_sub(LOWEST_ADDRESS) >> 48).wrapping_sub(1);
    }
    if (signs as i64) < 0 { hash | 2 } else { 0 }
}
