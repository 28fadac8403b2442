//! One program image's channel: its records, made fit for the recording, and the code that they refer to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use heaptrace_common::event::Header;
use heaptrace_common::preload::{CODE_CHANGED, Channel, LEFT, Ring};
use heaptrace_os::process::maps::Mapping;
use heaptrace_profile::Note;

use super::reader::{Cursors, Reader};
use super::segment::Segment;
use super::{Shared, Ticket, attach};
use crate::recording::{Batch, MappingChange, MappingEvent};
use crate::source::Queue;
use crate::source::intake::Intake;

pub struct Image {
    pub channel: Arc<Segment<Channel>>,
    reader: Reader,
    /// As the recording knows it.
    code: Vec<Mapping>,
    /// The channel's counts, as far as the trace's have them.
    lost: u32,
    busy_ns: u64,
    pub is_damaged: bool,
}

impl Image {
    pub fn new(channel: Arc<Segment<Channel>>) -> Self {
        Self { channel, reader: Reader::default(), code: Vec::new(), lost: 0, busy_ns: 0, is_damaged: false }
    }

    /// True if there were records.
    pub(super) fn deliver(&mut self, shared: &Shared, queue: &mut dyn Queue) -> bool {
        let Self { channel, reader, code, .. } = self;
        let (pid, id, damaged) = (channel.creator, channel.id, reader.damaged);
        let (mut intake, mut has_any) = (Intake::new(queue, id, &shared.lost_events, self.lost), false);
        let cursors = Cursors { head: &channel.head.0, tail: &channel.tail.0, given_up: &channel.given_up };
        let take = |words: &[u64]| {
            has_any = true;
            let Some((header, rest)) = intake.check(words) else { return };
            if header.kind != CODE_CHANGED {
                return intake.push(Header { pid, ..header }, rest);
            }
            let has_new_code = read_code(pid, code, shared, intake.flushed_queue());
            let ticket = Ticket { channel: id, number: rest[0] as u32, has_new_code };
            intake.push(Header { pid, ..header }, &[ticket.into()]);
        };
        let is_sound = !self.is_damaged
            && reader.read(Ring::new(&channel.rest()[..shared.ring_words]), &cursors, Instant::now(), take);
        if !is_sound || channel.is_closed.load(Relaxed) != 0 || shared.control.is_damaged() {
            if !std::mem::replace(&mut self.is_damaged, true) {
                let has_left = channel.is_closed.swap(1, Relaxed) == LEFT;
                shared.note(if has_left { Note::CannotJoin { pid } } else { Note::ChannelDamaged { pid } });
            }
            return has_any;
        }
        intake.count_losses(channel.lost_events.load(Relaxed) as u32);
        self.lost = intake.known_losses;
        shared.lost_events.fetch_add(reader.damaged - damaged, Relaxed);
        let busy_ns = channel.busy_ns.0.load(Relaxed);
        shared.busy_ns.fetch_add(busy_ns.saturating_sub(self.busy_ns).min(1 << 40), Relaxed);
        self.busy_ns = busy_ns;
        has_any
    }
}

fn read_code(pid: u32, known: &mut Vec<Mapping>, shared: &Shared, queue: &mut dyn Queue) -> bool {
    let Ok(mappings) = attach::mappings(pid) else {
        shared.note(Note::MappingsLost);
        return false;
    };
    send_new_code(pid, known, mappings, queue)
}

/// Sends the mappings of code that are not `known`, and says whether there were any.
pub fn send_new_code(
    pid: u32,
    known: &mut Vec<Mapping>,
    mut code: Vec<Mapping>,
    queue: &mut dyn Queue,
) -> bool {
    code.retain(|mapping| mapping.executable);
    let is_known = |mapping: &Mapping| {
        known.binary_search_by_key(&mapping.start, |it| it.start).is_ok_and(|at| known[at] == *mapping)
    };
    let new = code.iter().filter(|mapping| !is_known(mapping)).cloned().map(MappingChange::Mapped);
    let changes = known.is_empty().then_some(MappingChange::Cleared).into_iter().chain(new);
    let mappings: Vec<_> = changes.map(|change| MappingEvent { time_ns: 0, pid, change }).collect();
    let has_any = !mappings.is_empty();
    queue.push(Batch { mappings, complete_until_ns: Some(0), ..Batch::default() });
    *known = code;
    has_any
}
