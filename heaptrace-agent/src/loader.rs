//! Tells heaptrace when the loader has changed the process's code.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heaptrace_common::preload::CODE_CHANGED;

use crate::linux::elf::{self, LOADING};
use crate::linux::{self, clock};
use crate::session::{Session, words};
use crate::thread::Thread;

impl Session {
    /// Every call that may be the loader's comes here.
    #[inline(always)]
    pub fn watch_loader(&self) {
        let state = elf::loader_state();
        if state != 0 {
            self.code.seen.fetch_add(1, Relaxed);
            if state != LOADING {
                self.space.fetch_add(1 << 48, Relaxed);
            }
        }
    }

    /// For before a stack is walked.
    #[inline(always)]
    pub fn tell_of_new_code(&self, thread: &Thread, now_ns: u64) {
        const AT_MOST_EVERY_NS: u64 = 20_000_000;
        if !self.is_preloaded() {
            return;
        }
        let wanted = &self.channel.wants_code;
        if wanted.load(Relaxed) != 0 && now_ns > self.code.told_ns.load(Relaxed) + AT_MOST_EVERY_NS {
            wanted.store(0, Relaxed);
            self.code.seen.fetch_add(1, Relaxed);
        }
        let changes = self.code.seen.load(Relaxed);
        if changes != self.code.told.load(Acquire) && elf::loader_state() == 0 {
            self.tell(thread, changes);
        }
    }

    /// For when a stack is new.
    pub fn look_for_new_code(&self, thread: &Thread, now_ns: u64) {
        if !self.is_preloaded() {
            return;
        }
        let loads = elf::loads_unwatched();
        if self.code.unwatched_loads.swap(loads, Relaxed) != loads {
            self.code.seen.fetch_add(1, Relaxed);
            self.tell_of_new_code(thread, now_ns);
        }
    }

    /// heaptrace reads the mappings and their files while the thread waits, since both may soon be gone.
    #[cold]
    pub fn tell(&self, thread: &Thread, changes: u32) {
        let (now_ns, ticket) = (clock::now_ns(), self.code.tickets.fetch_add(1, Relaxed) + 1);
        if !self.send_parts(words(&self.header(thread, CODE_CHANGED, now_ns)), &[ticket.into()]) {
            return;
        }
        self.code.told_ns.store(now_ns, Relaxed);
        self.code.told.store(changes, Release);
        let answer = &self.channel.acknowledged;
        self.wait_until(|| answer.load(Acquire) >= ticket, |_| linux::wait(answer, ticket - 1, 10_000_000));
    }
}
