//! What becomes of each call that is not passed straight to the allocator.

use core::sync::atomic::Ordering::Relaxed;

use heaptrace_common::event::{Call, flag, kind};
use heaptrace_common::functions::{FREE, MALLOC};
use heaptrace_common::probe::{Cookie, Role};
use heaptrace_common::sampling::next_distance;
use heaptrace_common::state::recording;

use crate::arch::Frame;
use crate::forward::{Request, call, call_with, is_passed_on};
use crate::hooks::{self, Hook};
use crate::linux::{self, clock};
use crate::session::{Session, Traced, words};
use crate::thread::{self, Thread};
use crate::{join, log, set, walk};

const TIMED_ONE_IN: u32 = 251;

/// Nearly all calls are of two functions, so each of those gets code of its own.
#[inline(always)]
pub fn handle(hook: &Hook, frame: &Frame) -> usize {
    match hook.cookie {
        MALLOC => handle_as(MALLOC, hook, frame),
        FREE => handle_as(FREE, hook, frame),
        other => handle_as(other, hook, frame),
    }
}

/// An exception or a cancellation may pass through, so nothing is held while the allocator runs.
#[inline(always)]
fn handle_as(cookie: Cookie, hook: &Hook, frame: &Frame) -> usize {
    if hooks::is_nested(frame.return_address) {
        return call(hook, frame);
    }
    let Some(session) = join::current() else {
        return if log::is_on() { log::handle(hook, frame) } else { call(hook, frame) };
    };
    let thread = thread::this();
    if thread.session.get() != session.number {
        init_thread(session, thread);
    }
    session.watch_loader();
    let request = Request::of(cookie, frame);
    let traced = Traced { session, thread, hook, cookie, frame };
    if cookie.is(Role::Free) { traced.free(request.block) } else { traced.allocate(request) }
}

#[cold]
fn init_thread(session: &Session, thread: &Thread) {
    thread.tid.set(linux::tid());
    thread.random.set(heaptrace_common::mix(session.seed, thread.tid.get().into()));
    draw_distance(session, thread);
    thread.session.set(session.number);
}

fn draw_distance(session: &Session, thread: &Thread) {
    let distance = next_distance(session.settings.config.sample_scale, thread.random());
    thread.bytes_until_sample.set(distance.try_into().unwrap_or(usize::MAX));
}

impl Traced<'_> {
    /// Applies the sampler and the size filter.
    #[inline(always)]
    fn accepts(&self, size: u64) -> bool {
        let (config, thread) = (&self.session.settings.config, self.thread);
        if config.sample_scale != 0 {
            // An empty block counts as a byte, or it could never be sampled.
            let left = (thread.bytes_until_sample.get() as u64).saturating_sub(size.max(1));
            if left != 0 {
                thread.bytes_until_sample.set(left as usize);
                return false;
            }
            draw_distance(self.session, thread);
        }
        (config.min_size..=config.max_size).contains(&size)
            && (config.sample_below == 0 || u64::from(thread.random()) < config.sample_below)
            && self.session.control.recording.load(Relaxed) == recording::ALL
    }

    /// Whether the collector should hear that the block is going.
    #[inline(always)]
    fn forgets(&self, block: usize) -> bool {
        block != 0
            && self.session.settings.config.track_free != 0
            && self.session.set.is_none_or(|ways| set::remove(self.session.channel, ways, block))
    }

    #[inline(always)]
    pub fn begin(&self, kind: u8, address: usize) -> Call {
        let is_precise =
            self.session.settings.config.detailed != 0 || self.thread.calls.get() + 1 >= TIMED_ONE_IN;
        let time_ns = if is_precise { clock::now_ns() } else { self.thread.recent_ns() };
        let mut header = self.session.header(self.thread, kind, time_ns);
        header.function = self.cookie.function();
        Call { header, address: address as u64, ..Call::default() }
    }

    /// Now and then it also measures how long the record has taken.
    #[inline(always)]
    pub fn send(&self, event: &Call, bytes: usize) {
        /// Anything longer is a wait, which counts itself, or time without a CPU.
        const LONGEST_NS: u64 = 20_000;
        if !self.session.send_parts(&words(event)[..bytes / 8], &[]) {
            self.session.count_loss();
        }
        let calls = self.thread.calls.get() + 1;
        self.thread.calls.set(if calls < TIMED_ONE_IN { calls } else { 0 });
        if calls >= TIMED_ONE_IN {
            let taken = clock::now_ns().saturating_sub(event.header.time_ns).min(LONGEST_NS);
            self.session.channel.busy_ns.0.fetch_add(taken * u64::from(TIMED_ONE_IN), Relaxed);
        }
    }

    #[cold]
    fn tell_of_heap(&self, kind: u8, block: usize) {
        if self.session.settings.config.track_free != 0 {
            let event = Call { size: block as u64, ..self.begin(kind, self.frame.arguments[0]) };
            self.send(&event, Call::UP_TO_STACK);
        }
    }

    /// The record comes first, since another thread can have the address as soon as it is free.
    #[inline(always)]
    fn free(&self, block: usize) -> usize {
        if let Some(ending) = self.cookie.heap_ending() {
            // The heap is a block too. The allocator frees it within this call, where no other is recorded.
            self.tell_of_heap(ending, 0);
        }
        if !is_passed_on(self.frame, block) && self.forgets(block) {
            let mut event = self.begin(kind::FREE, block);
            if self.session.settings.config.detailed == 0 {
                self.send(&event, Call::UP_TO_ADDRESS);
            } else {
                let _blocked = walk::attach_stack(self, &mut event);
                self.send(&event, Call::UP_TO_STACK);
            }
        }
        call_with(self.hook, self.frame, block)
    }

    #[inline(always)]
    fn allocate(&self, mut request: Request) -> usize {
        let Self { session, thread, hook, cookie, frame } = *self;
        let old = request.block;
        let is_set_aside = self.forgets(old);
        if is_set_aside {
            self.send(&self.begin(kind::SET_ASIDE, old), Call::UP_TO_ADDRESS);
        }
        thread.last_result.set(0);
        let result = call_with(hook, frame, old);
        let address = request.new_block(cookie, frame, result);
        let kind = match address {
            0 if request.frees_anyway(cookie) => kind::RELEASED,
            0 => kind::FAILED,
            // A helper of the allocator's has called another of its functions, which was counted.
            _ if thread.last_result.get() == !address => kind::RELEASED,
            _ if self.accepts(request.size) => kind::ALLOC,
            _ => kind::RELEASED,
        };
        if kind == kind::RELEASED && !is_set_aside {
            return result;
        }
        if let Some(ways) = session.set
            && (kind == kind::ALLOC || (kind == kind::FAILED && is_set_aside))
        {
            set::insert(session.channel, ways, if kind == kind::ALLOC { address } else { old });
        }
        thread.last_result.set(!address);
        let mut event = self.begin(kind, address);
        (event.size, event.old_address, event.count) = (request.size, old as u64, request.count);
        event.header.flags = if is_set_aside { flag::SETTLES } else { 0 };
        let is_detailed = session.settings.config.detailed != 0;
        let _blocked = (kind == kind::ALLOC || is_detailed).then(|| walk::attach_stack(self, &mut event));
        if is_detailed && address != 0 {
            event.usable = hook.usable_size(address) as u64;
        }
        if is_detailed || is_set_aside {
            self.send(&event, Call::WHOLE)
        } else {
            self.send(&event, Call::UP_TO_STACK)
        }
        if kind == kind::ALLOC && cookie.has(Cookie::ON_HEAP) {
            self.tell_of_heap(kind::IN_HEAP, address);
        }
        result
    }
}
