//! What the probe on a gate's marker does.

use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::gate::{NESTING_BYTES, Note, UNDER_WAY, state};
use heaptrace_common::probe::Cookie;
use heaptrace_common::rule::Registers;
use heaptrace_common::state::recording;

use crate::calls::{forget, remember};
use crate::maps::{self, RECORDED, config, count, load};
use crate::thread::{Thread, Traced, WINDOW_WORDS};
use crate::{kernel, walk};

/// The gate's set may hold blocks that were never recorded, so the table of recorded ones decides.
#[inline(always)]
pub fn mark(traced: &mut Traced, block: u64, note: u64) {
    if block == 0 {
        return finish(traced, note);
    }
    if forget(traced, block) {
        traced.begin(if note == 0 { kind::FREE } else { kind::SET_ASIDE }, kernel::now(), block);
        traced.send(Call::UP_TO_ADDRESS);
        if note != 0 && RECORDED.insert(resize_key(traced, note), 0, 0).is_err() {
            maps::count_loss(traced.control);
        }
    }
}

/// Stands for a resize of a recorded block while it is under way. No block has such an address.
#[inline(always)]
fn resize_key(traced: &Traced, note: u64) -> u64 {
    !note ^ traced.process.seed
}

/// Another of the gate's frames lies just above this one.
#[inline(never)]
fn is_nested(thread: &mut Thread, sp: u64) -> bool {
    const WINDOW_BYTES: u64 = WINDOW_WORDS as u64 * 8;
    for index in 0..=NESTING_BYTES / WINDOW_BYTES {
        let start = (sp & !(WINDOW_BYTES - 1)) + index * WINDOW_BYTES;
        if !kernel::read_user(&mut thread.window, start) {
            break;
        }
        // A note is aligned as the stack is.
        for word in (0..WINDOW_WORDS).step_by(2) {
            let address = start + word as u64 * 8;
            if load(&thread.window[word]) ^ address == UNDER_WAY {
                return address.wrapping_sub(sp) < NESTING_BYTES;
            }
        }
    }
    false
}

#[inline(never)]
fn finish(traced: &mut Traced, at: u64) {
    if !kernel::read_user(&mut traced.thread.note, at) {
        return maps::count_loss(traced.control);
    }
    traced.notice_unmapped_code();
    let Note { state: bits, cookie, size, block, address, fp, return_address, .. } = traced.thread.note;
    let (cookie, sp) = (Cookie(cookie), at + size_of::<Note>() as u64);
    let set_aside = bits & state::SET_ASIDE != 0 && RECORDED.remove(resize_key(traced, at)).is_ok();
    let is_wanted = traced.thread.note.is_chosen(config!(sample_bytes), config!(sample_scale))
        && load(&traced.control.recording) == recording::ALL
        && !is_nested(traced.thread, sp);
    let (kind, is_unkept) = traced.thread.note.outcome(is_wanted, set_aside);
    if is_unkept {
        count!(unkept_samples);
    }
    let Some(kind) = kind else { return };
    traced.begin(kind, kernel::now(), address);
    let thread = &mut *traced.thread;
    thread.event.header.function = cookie.function();
    thread.event.header.flags = if set_aside { flag::SETTLES } else { 0 };
    (thread.event.size, thread.event.old_address, thread.event.count, thread.event.usable) = (size, block, 1, 0);
    thread.record.head.registers = Registers { pc: return_address, sp, fp, lr: 0 };
    if kind == kind::ALLOC {
        remember(traced, address);
        walk::attach_stack(traced);
    } else if kind == kind::FAILED {
        remember(traced, block);
    }
    traced.send(if set_aside { Call::WHOLE } else { Call::UP_TO_STACK });
}
