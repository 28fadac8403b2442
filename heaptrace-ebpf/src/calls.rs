//! The program behind every allocator probe.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::bpf_get_attach_cookie;
use aya_ebpf::programs::ProbeContext;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::exit::{Exit, Value};
use heaptrace_common::probe::{Argument, Cookie, Role};
use heaptrace_common::rule::Registers;
use heaptrace_common::sampling::next_distance;
use heaptrace_common::state::recording;

use crate::maps::{self, NO_PROGRAMS, RECORDED, config, count, load};
use crate::pending::{self, Pending, Relation};
use crate::thread::{Thread, Traced};
use crate::{arch, gate, kernel, string, walk};

/// Declared by hand, because aya's `#[uprobe]` discards the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
pub fn allocator_call(context: *mut core::ffi::c_void) -> u32 {
    let context = ProbeContext::new(context);
    // From Linux 6.13 a program may get a per-CPU stack, which a second thread overwrites if it
    // preempts this one. The verifier gives none to a program that has a tail call
    // (`check_max_stack_depth` in kernel/bpf/verifier.c). The array is empty, so this falls through.
    // SAFETY: there is no program to jump to.
    unsafe { NO_PROGRAMS.tail_call(&context, 0) };
    // SAFETY: the helper takes the program's context.
    let cookie = Cookie(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    dispatch(&context, cookie);
    // In a link, one would ask for the breakpoint's removal, which the kernel grants once the main thread has exited.
    0
}

#[inline(always)]
fn register(context: &ProbeContext, index: usize) -> u64 {
    // SAFETY: the context is a `pt_regs`, and every index comes from `arch`.
    unsafe { context.as_ptr().cast::<u64>().add(index).read_volatile() }
}

#[inline(always)]
fn dispatch(context: &ProbeContext, cookie: Cookie) -> Option<()> {
    if cookie.is(Role::Idle) {
        return None;
    }
    let control = maps::control()?;
    if load(&control.recording) == recording::NOTHING {
        return None;
    }
    let pc = register(context, arch::PC);
    let returning = cookie.is(Role::Return);
    count_hit(cookie, returning);

    let mut traced = Traced::current(control)?;
    traced.start_timing();
    if config!(on_markers) != 0 {
        gate::mark(&mut traced, register(context, arch::MARKED[0]), register(context, arch::MARKED[1]));
        traced.stop_timing();
        return None;
    }
    let thread = &mut *traced.thread;
    thread.arguments = [
        register(context, arch::ARGUMENTS[0]),
        register(context, arch::ARGUMENTS[1]),
        register(context, arch::ARGUMENTS[2]),
        register(context, arch::ARGUMENTS[3]),
    ];
    thread.record.head.registers = Registers {
        pc,
        sp: register(context, arch::SP),
        fp: register(context, arch::FP),
        lr: arch::LR.map_or(0, |lr| register(context, lr)),
    };
    if returning {
        let entry_sp = register(context, arch::SP) - arch::RETURN_BYTES;
        leave(&mut traced, true, entry_sp, register(context, arch::RESULT));
    } else if cookie.is(Role::Exit) {
        exit(context, &mut traced, cookie);
    } else {
        if cookie.has(Cookie::AFTER_PUSH) {
            let at = &mut thread.record.head.registers;
            if cookie.has(Cookie::PUSHED_FP) {
                at.fp = kernel::user_word(at.sp).unwrap_or(0);
            }
            at.sp += 8;
        }
        let block = argument(thread, cookie.block(), 0);
        let relation = pending::relate(&mut traced, cookie, block);
        if relation == Relation::Abandons {
            abandon(&mut traced);
        }
        match relation {
            Relation::Nested => {}
            // The thread's call has jumped to this function, whose result will be its own.
            Relation::TailCall => traced.thread.call.armed |= u32::from(cookie.has_return_probe()),
            Relation::Abandons | Relation::Apart if cookie.is(Role::Free) => free(&mut traced, cookie, block),
            Relation::Abandons | Relation::Apart => enter(&mut traced, cookie),
        }
    }
    traced.stop_timing();
    Some(())
}

#[inline(always)]
fn count_hit(cookie: Cookie, returning: bool) {
    let Some(counters) = maps::counters() else { return };
    if returning {
        maps::add(&mut counters.return_hits, 1);
    } else if cookie.has(Cookie::STEPPED) {
        maps::add(&mut counters.stepped_hits, 1);
    } else {
        maps::add(&mut counters.emulated_hits, 1);
    }
}

#[inline(always)]
fn argument(thread: &Thread, which: Argument, otherwise: u64) -> u64 {
    // The volatile copy keeps the mask, which the verifier needs, from being optimized away.
    which.index().map_or(otherwise, |index| thread.arguments[load(&index) % 4])
}

/// Gives up the thread's call, which has left by `longjmp` or by code that has no probe.
#[inline(never)]
fn abandon(traced: &mut Traced) {
    count!(unfinished_calls);
    let Pending { cookie, size, count, block, time_ns, set_aside, .. } = traced.thread.call;
    // The program was given no new block, so it goes on with the old one.
    if set_aside != 0 {
        traced.begin(kind::FAILED, time_ns, 0);
        let event = &mut traced.thread.event;
        (event.header.function, event.header.flags) = (cookie.function(), flag::SETTLES);
        (event.size, event.old_address, event.count, event.usable) = (size, block, count, 0);
        remember(traced, block);
        traced.send(Call::WHOLE);
    }
    pending::close(traced);
}

/// Applies the size filter and the sampler.
#[inline(never)]
fn accept(thread: &mut Thread, size: u64) -> bool {
    if size < config!(min_size) || size > config!(max_size) {
        return false;
    }
    if config!(sample_below) != 0 {
        return u64::from(kernel::random()) < config!(sample_below);
    }
    if config!(sample_scale) == 0 {
        return true;
    }
    if thread.bytes_until_sample == 0 {
        thread.bytes_until_sample = next_distance(config!(sample_scale), kernel::random());
    }
    // An empty block counts as a byte, or it could never be sampled.
    thread.bytes_until_sample = thread.bytes_until_sample.saturating_sub(size.max(1));
    thread.bytes_until_sample == 0
}

/// Whether the collector should hear that `address` is going. It leaves the table of recorded blocks.
#[inline(always)]
pub fn forget(traced: &Traced, address: u64) -> bool {
    if address == 0 || config!(track_free) == 0 {
        return false;
    }
    if config!(selective) == 0 {
        return true;
    }
    // Looking first spares the usual case the bucket's lock.
    let key = address ^ traced.process.seed;
    if RECORDED.get_ptr(key).is_some() {
        let _ = RECORDED.remove(key);
        return true;
    }
    load(&traced.control.all_frees) != 0
}

#[inline(always)]
pub fn remember(traced: &mut Traced, address: u64) {
    if config!(selective) != 0 && RECORDED.insert(address ^ traced.process.seed, 0, 0).is_err() {
        traced.control.all_frees = 1;
    }
}

#[inline(never)]
fn free(traced: &mut Traced, cookie: Cookie, address: u64) {
    if let Some(ending) = cookie.heap_ending() {
        return tell_of_heap(traced, ending, address, 0);
    }
    if traced.thread.open_call.inner_result == address {
        traced.thread.open_call.inner_result = 0;
    }
    if !forget(traced, address) {
        return;
    }
    traced.begin(kind::FREE, kernel::now(), address);
    let thread = &mut *traced.thread;
    thread.event.header.function = cookie.function();
    // When one function forwards to another, the second probe is at another address. A wrapper may
    // have put a header before the block.
    const LONGEST_HEADER: u64 = 128;
    let at = &mut thread.record.head.registers;
    let header = thread.last_freed.wrapping_sub(address);
    let is_forwarded = header <= LONGEST_HEADER && thread.last_freed_by != at.pc;
    if is_forwarded {
        thread.event.header.flags = flag::REPEATED;
    }
    thread.last_freed = if is_forwarded && header != 0 { 0 } else { address };
    thread.last_freed_by = at.pc;
    if config!(detailed) == 0 {
        return traced.send(Call::UP_TO_ADDRESS);
    }
    // This stack starts inside the function itself.
    at.pc += 1;
    thread.event.size = 0;
    walk::attach_stack(traced);
    traced.send(Call::UP_TO_STACK);
}

#[inline(never)]
fn tell_of_heap(traced: &mut Traced, kind: u8, heap: u64, block: u64) {
    if config!(track_free) != 0 {
        traced.begin(kind, kernel::now(), heap);
        traced.thread.event.size = block;
        traced.send(Call::UP_TO_STACK);
    }
}

/// `a * b`, or all ones. The multiplications of `core` that detect overflow need 128 bits.
#[inline(always)]
fn saturating_product(a: u64, b: u64) -> u64 {
    if (a | b) >> 32 != 0 && b != 0 && load(&(u64::MAX / b)) < a { u64::MAX } else { a.wrapping_mul(b) }
}

/// Notes the arguments of an allocation.
#[inline(never)]
fn enter(traced: &mut Traced, cookie: Cookie) {
    traced.notice_unmapped_code();
    let thread = &mut *traced.thread;
    let count = argument(thread, cookie.count(), if cookie.has(Cookie::WORDS) { 8 } else { 1 });
    let size = saturating_product(argument(thread, cookie.size(), 0), count);

    let decide_now = cookie.has(Cookie::LEAF) && thread.open_call.sp == 0;
    if decide_now && !accept(thread, size) {
        return;
    }
    let is_open = cookie.is(Role::AllocUntilExit);
    if is_open {
        pending::make_room_for_open(traced, cookie);
    }
    let outer_sp = if is_open { 0 } else { pending::suspend(traced) };
    let time_ns = kernel::now();
    let block = argument(traced.thread, cookie.block(), 0);
    let set_aside = forget(traced, block);
    if set_aside {
        traced.begin(kind::SET_ASIDE, time_ns, block);
        traced.send(Call::UP_TO_ADDRESS);
    }
    let thread = &mut *traced.thread;
    let at = &thread.record.head.registers;
    let return_address = if cookie.has_return_probe() { 0 } else { pending::return_address(at) };
    // No function has both a heap and a place for its result.
    let out = argument(thread, cookie.out(), thread.arguments[0]);
    *if is_open { &mut thread.open_call } else { &mut thread.call } = Pending {
        sp: at.sp,
        fp: at.fp,
        probe: at.pc,
        return_address,
        outer_sp,
        generation: load(&traced.control.generation),
        time_ns,
        cookie,
        size,
        count,
        block,
        out,
        inner_result: 0,
        set_aside: set_aside.into(),
        accepted: decide_now.into(),
        armed: cookie.has_return_probe().into(),
        suspended: 0,
    };
    // A pool may come back on any thread.
    if config!(pool) != 0 {
        pending::park_open(traced);
    }
}

/// Reads the result of a function that is about to return.
#[inline(always)]
fn exit(context: &ProbeContext, traced: &mut Traced, cookie: Cookie) {
    let (exit, thread) = (Exit::of(cookie), &mut *traced.thread);
    if arch::LR.is_none() && !exit.condition.holds(register(context, arch::FLAGS)) {
        return;
    }
    if cookie.has(Cookie::RESTARTS) {
        // What comes next then reads as one function that forwards to another.
        (thread.last_freed, thread.last_freed_by, thread.call.probe) = (thread.arguments[0], 0, 0);
        return;
    }
    let (mut entry_sp, mut result) = (register(context, arch::SP), register(context, arch::RESULT));
    // arm64's return instruction is emulated, so its probes sit nowhere else.
    if arch::LR.is_none() {
        let (registers, _) = thread.registers.split_first_chunk_mut::<{ arch::SP + 1 }>().unwrap();
        kernel::read_into(registers, context.as_ptr() as u64);
        let read = |value: Value| thread.registers[load(&value.register) as usize % 32].wrapping_add_signed(value.offset);
        (entry_sp, result) = (read(exit.entry_sp), read(exit.result));
    }
    leave(traced, false, entry_sp, result);
}

/// Matches a return, or an exit, with the call that it ends.
#[inline(always)]
fn leave(traced: &mut Traced, by_return_probe: bool, entry_sp: u64, result: u64) {
    if let Some(is_open) = pending::find(traced, by_return_probe, entry_sp) {
        finish(traced, is_open, result);
        if is_open {
            traced.thread.open_call.sp = 0;
        } else {
            pending::close(traced);
        }
    }
}

/// Sends the outcome of a call.
#[inline(never)]
fn finish(traced: &mut Traced, is_open: bool, result: u64) {
    let thread = &mut *traced.thread;
    let call = if is_open { &thread.open_call } else { &thread.call };
    let at = &mut thread.record.head.registers;
    if call.armed == 0 {
        (at.pc, at.sp, at.fp) = (call.return_address, call.sp + arch::RETURN_BYTES, call.fp);
    }
    at.lr = 0;
    // When `operator new` got its block from `malloc`, that call has been counted. So has one that
    // a wrapper made after its coroutine was resumed.
    let counted = (is_open || call.suspended != 0) && result != 0 && result == thread.open_call.inner_result;
    let Pending { cookie, mut size, count, block, out, time_ns, set_aside, accepted, .. } = *call;
    let mut address = result;
    if cookie.has(Cookie::IN_PLACE) {
        address = if result >= size { block } else { 0 };
    } else if cookie.out().index().is_some() {
        address = 0;
        if result as u32 == 0 {
            let Some(stored) = kernel::user_word(out) else { return maps::count_loss(traced.control) };
            address = stored;
        }
    } else if cookie.has(Cookie::STRING) && result != 0 {
        let Some(measured) = string::size(thread, result) else { return maps::count_loss(traced.control) };
        size = measured;
    }
    (thread.event.size, thread.event.old_address, thread.event.count) = (size, block, count);
    thread.event.usable = 0;
    thread.open_call.inner_result = address;
    thread.last_freed = 0;

    let kind = if address != 0 {
        let recording = load(&traced.control.recording) == recording::ALL;
        let wanted = recording && !counted && (accepted != 0 || accept(thread, size));
        if wanted { kind::ALLOC } else { kind::RELEASED }
    } else if block != 0 && (size == 0 || cookie.has(Cookie::ALWAYS_FREES)) {
        kind::RELEASED
    } else {
        kind::FAILED
    };
    if kind == kind::RELEASED && set_aside == 0 {
        return;
    }
    traced.begin(kind, time_ns, address);
    traced.thread.event.header.function = cookie.function();
    traced.thread.event.header.flags = if set_aside != 0 { flag::SETTLES } else { 0 };
    if kind == kind::ALLOC {
        remember(traced, address);
    } else if kind == kind::FAILED && set_aside != 0 {
        remember(traced, block);
    }
    if kind == kind::ALLOC || config!(detailed) != 0 {
        walk::attach_stack(traced);
    }
    if config!(detailed) == 0 {
        traced.send(if set_aside != 0 { Call::WHOLE } else { Call::UP_TO_STACK });
        if kind == kind::ALLOC && cookie.has(Cookie::ON_HEAP) {
            tell_of_heap(traced, kind::IN_HEAP, out, address);
        }
        return;
    }
    if address != 0
        && cookie.has(Cookie::GLIBC)
        && let Some(header) = kernel::user_word(address - 8)
    {
        // A chunk borrows a word from the next, unless it is a mapping of its own (bit 1).
        traced.thread.event.usable = (header & !7) - if header & 2 != 0 { 16 } else { 8 };
    }
    traced.send(Call::WHOLE);
}
