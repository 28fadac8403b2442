//! Gives System V segments their sizes, which the calls that attach and detach them do not have.

use heaptrace_common::event::{Call, kind};
use heaptrace_os::process;
use heaptrace_os::process::maps;

use super::Recording;

impl Recording {
    pub(super) fn take_segment(&mut self, mut call: Call) {
        let pid = call.header.pid;
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let guess = call.size.saturating_mul(self.ledger.settings.page_bytes);
        if call.header.kind == kind::ATTACHED {
            let mappings = process::mappings(pid);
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
        self.ledger.change(&mut process.ledger, call.header.time_ns, |ledger, settings| {
            ledger.apply(&call, settings)
        });
    }
}
