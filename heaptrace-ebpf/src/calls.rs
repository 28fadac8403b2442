//! The program behind every allocator probe.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_attach_cookie, bpf_get_func_ip};
use aya_ebpf::programs::ProbeContext;
use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::probe::{Argument, Cookie, Role};
use heaptrace_common::rule::Registers;
use heaptrace_common::sampling::next_distance;
use heaptrace_common::state::recording;

use crate::maps::{self, NO_PROGRAMS, POOL_CALLS, RECORDED, config, load};
use crate::thread::{Pending, Thread, Traced};
use crate::{arch, kernel, string, walk};

/// A pending call this old has left by `longjmp`; later calls are not nested in it.
const ABANDONED_AFTER_NS: u64 = 5_000_000_000;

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
    let wants_return = dispatch(&context, cookie).is_some();
    // In a session, one tells the kernel to leave the return address alone. In a plain link it would ask
    // for the breakpoint's removal, which the kernel grants once the main thread has exited.
    u32::from(config!(sessions) != 0 && cookie.has_return_probe() && !wants_return)
}

#[inline(always)]
fn register(context: &ProbeContext, index: usize) -> u64 {
    // SAFETY: the context is a `pt_regs`, and every index comes from `arch`.
    unsafe { context.as_ptr().cast::<u64>().add(index).read_volatile() }
}

/// `Some` if a call is now pending on its return probe.
#[inline(always)]
fn dispatch(context: &ProbeContext, cookie: Cookie) -> Option<()> {
    if cookie.is(Role::Idle) {
        return cookie.has(Cookie::RETURNS).then_some(());
    }
    let control = maps::control()?;
    if load(&control.recording) == recording::NOTHING {
        return None;
    }
    let pc = register(context, arch::PC);
    let returning = if config!(sessions) != 0 {
        // SAFETY: the helper takes the program's context.
        pc != unsafe { bpf_get_func_ip(context.as_ptr()) }
    } else {
        cookie.is(Role::Return)
    };
    count_hit(cookie, returning);

    let mut traced = Traced::current(control)?;
    traced.start_timing();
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
    let mut wants_return = false;
    if returning || cookie.is(Role::Exit) {
        leave(&mut traced, returning, register(context, arch::RESULT));
    } else if !is_nested(&mut traced) {
        if cookie.is(Role::Free) {
            free(&mut traced, cookie);
        } else {
            wants_return = enter(&mut traced, cookie);
        }
    }
    traced.stop_timing();
    wants_return.then_some(())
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
fn count_unfinished() {
    if let Some(counters) = maps::counters() {
        maps::add(&mut counters.unfinished_calls, 1);
    }
}

#[inline(always)]
fn argument(thread: &Thread, which: Argument, otherwise: u64) -> u64 {
    // The volatile copy keeps the mask, which the verifier needs, from being optimized away.
    which.index().map_or(otherwise, |index| thread.arguments[load(&index) % 4])
}

/// The allocator is calling itself, as `realloc` calls `malloc`. Only the outermost call counts.
#[inline(always)]
fn is_nested(traced: &mut Traced) -> bool {
    let call = &mut traced.thread.call;
    if call.sp == 0 {
        return false;
    }
    // While a trace is off only resizes keep their probes, so another call's return may never be seen.
    let control = &traced.control;
    let was_never_off =
        call.generation == load(&control.generation) && load(&control.recording) == recording::ALL;
    if was_never_off || call.cookie.block().index().is_some() {
        let deeper = traced.thread.record.head.registers.sp <= call.sp;
        if deeper && kernel::now() - call.time_ns < ABANDONED_AFTER_NS {
            return true;
        }
        count_unfinished();
    }
    call.sp = 0;
    false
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
fn forget(traced: &Traced, address: u64) -> bool {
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
fn remember(traced: &mut Traced, address: u64) {
    if config!(selective) != 0 && RECORDED.insert(address ^ traced.process.seed, 0, 0).is_err() {
        traced.control.all_frees = 1;
    }
}

#[inline(never)]
fn free(traced: &mut Traced, cookie: Cookie) {
    let address = argument(traced.thread, cookie.block(), 0);
    if traced.thread.open_call.inner_result == address {
        traced.thread.open_call.inner_result = 0;
    }
    if !forget(traced, address) {
        return;
    }
    traced.begin(kind::FREE, kernel::now(), address);
    let thread = &mut *traced.thread;
    thread.event.header.function = cookie.function();
    // When one function forwards to another, the second probe is at another address.
    let at = &mut thread.record.head.registers;
    if thread.last_freed == address && thread.last_freed_by != at.pc {
        thread.event.header.flags = flag::REPEATED;
    }
    thread.last_freed = address;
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

/// `a * b`, or all ones. The multiplications of `core` that detect overflow need 128 bits.
#[inline(always)]
fn saturating_product(a: u64, b: u64) -> u64 {
    if (a | b) >> 32 != 0 && b != 0 && load(&(u64::MAX / b)) < a { u64::MAX } else { a.wrapping_mul(b) }
}

/// Notes the arguments of an allocation. True if it needs its return probe.
#[inline(never)]
fn enter(traced: &mut Traced, cookie: Cookie) -> bool {
    traced.notice_unmapped_code();
    let thread = &mut *traced.thread;
    let sp = thread.record.head.registers.sp;
    let count = argument(thread, cookie.count(), 1);
    let size = saturating_product(argument(thread, cookie.size(), 0), count);
    let block = argument(thread, cookie.block(), 0);
    let out = argument(thread, cookie.out(), 0);

    let decide_now = cookie.has(Cookie::LEAF) && thread.open_call.sp == 0;
    if decide_now && !accept(thread, size) {
        return false;
    }
    let time_ns = kernel::now();
    let set_aside = forget(traced, block);
    if set_aside {
        traced.begin(kind::SET_ASIDE, time_ns, block);
        traced.send(Call::UP_TO_ADDRESS);
    }
    let generation = load(&traced.control.generation);
    let with_return_probe = cookie.is(Role::Alloc);
    let open = &traced.thread.open_call;
    let replaces_open_call = !with_return_probe && open.sp != 0 && open.generation == generation;
    if config!(pool) == 0
        && replaces_open_call
        && open.inner_result == 0
        && sp >= open.sp
        && cookie == open.cookie
    {
        count_unfinished();
    }
    *if with_return_probe { &mut traced.thread.call } else { &mut traced.thread.open_call } = Pending {
        sp,
        generation,
        time_ns,
        cookie,
        size,
        count,
        block,
        out,
        inner_result: 0,
        set_aside: set_aside.into(),
        accepted: decide_now.into(),
    };
    if config!(pool) != 0 {
        park(traced);
    }
    with_return_probe
}

/// A pool may switch stacks, and come back on any thread, so its calls wait in a table.
#[inline(always)]
fn park(traced: &mut Traced) {
    let call = &traced.thread.open_call;
    let key = call.sp ^ traced.process.seed;
    if maps::borrow(POOL_CALLS.get_ptr_mut(key)).is_some_and(|earlier| earlier.cookie == call.cookie) {
        count_unfinished();
    }
    if POOL_CALLS.insert(key, call, 0).is_err() {
        maps::count_loss(traced.control);
    }
}

/// Makes the pool's call that began with this stack pointer, if any, the thread's open call.
#[inline(always)]
fn unpark(traced: &mut Traced) {
    let key = traced.thread.record.head.registers.sp ^ traced.process.seed;
    let open = &mut traced.thread.open_call;
    open.sp = 0;
    if let Some(parked) = maps::borrow(POOL_CALLS.get_ptr_mut(key)) {
        *open = Pending { inner_result: open.inner_result, ..*parked };
        let _ = POOL_CALLS.remove(key);
    }
}

/// Matches a return, or a return instruction, with the call that it ends.
#[inline(always)]
fn leave(traced: &mut Traced, by_return_probe: bool, result: u64) {
    if config!(pool) != 0 {
        unpark(traced);
    }
    let thread = &mut *traced.thread;
    let at = &mut thread.record.head.registers;
    if !by_return_probe {
        // Do what the instruction is about to do, unless a return probe has that address in hand.
        if thread.call.sp != 0 || thread.open_call.sp != at.sp {
            return;
        }
        at.pc = if arch::LR.is_some() { at.lr } else { kernel::user_word(at.sp).unwrap_or(0) };
        at.sp += arch::RETURN_BYTES;
    }
    at.lr = 0;
    let entry_sp = at.sp.wrapping_sub(arch::RETURN_BYTES);
    let call = if by_return_probe { &mut thread.call } else { &mut thread.open_call };
    if call.sp != entry_sp {
        return;
    }
    call.sp = 0;
    // When `operator new` got its block from `malloc`, that call has been counted.
    let counted = result != 0 && result == call.inner_result;
    if !counted {
        finish(traced, by_return_probe, result);
    }
}

/// Sends the outcome of a call.
#[inline(never)]
fn finish(traced: &mut Traced, by_return_probe: bool, result: u64) {
    let thread = &mut *traced.thread;
    let call = if by_return_probe { &thread.call } else { &thread.open_call };
    let Pending { cookie, mut size, count, block, time_ns, set_aside, accepted, .. } = *call;
    let mut address = result;
    if cookie.has(Cookie::IN_PLACE) {
        address = if result >= size { block } else { 0 };
    } else if cookie.out().index().is_some() {
        address = 0;
        if result as u32 == 0 {
            let Some(stored) = kernel::user_word(call.out) else { return maps::count_loss(traced.control) };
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
        if recording && (accepted != 0 || accept(thread, size)) { kind::ALLOC } else { kind::RELEASED }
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
        return traced.send(Call::UP_TO_STACK);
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
