//! Gives System V segments their sizes, which the calls that attach and detach them do not have.

use heaptrace_common::event::{Call, kind};
use heaptrace_os::target::{maps, process};

use super::Recording;

impl Recording {
    pub(super) fn take_segment(&mut self, mut call: Call) {
        let (pid, settings) = (call.header.pid, &self.ledger.settings);
        let Some((process, books)) = self.processes.get_mut(&pid).zip(self.ledger.books.get_mut(&pid)) else {
            return;
        };
        let guess = call.size.saturating_mul(settings.page_bytes);
        if call.header.kind == kind::ATTACHED {
            let mappings = process::live_directory(pid).and_then(|directory| maps::read(&directory).ok());
            let is_it = |it: &maps::Mapping| {
                it.start == call.address && it.inode == call.count && it.is_shared_memory()
            };
            let size = mappings.into_iter().flatten().find(is_it).map_or(guess, |it| it.end - it.start);
            process.segments.insert(call.address, size);
            (call.header.kind, call.size) = (kind::MAPPED, size);
        } else {
            (call.header.kind, call.size) =
                (kind::UNMAPPED, process.segments.remove(&call.address).unwrap_or(guess));
        }
        let now_ms = settings.millisecond(call.header.time_ns);
        self.ledger.timeline.watch(books, now_ms, |books| books.apply(&call, settings));
    }
}
