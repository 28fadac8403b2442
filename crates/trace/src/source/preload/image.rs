//! One program image's channel: its records, made fit for the recording, and the code that they refer to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use heaptrace_common::event::{Call, Header, Stack, kind};
use heaptrace_common::preload::{CODE_CHANGED, Channel, LEFT, Ring};
use heaptrace_common::python;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::process::maps::Mapping;
use heaptrace_profile::Note;

use super::reader::{Cursors, Reader};
use super::segment::Segment;
use super::{Shared, Ticket, attach};
use crate::ledger::Records;
use crate::recording::{Batch, MappingChange, MappingEvent};
use crate::source::{BATCH_BYTES, Queue};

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

/// No block is larger, and the ledger relies on that.
const LARGEST_BLOCK: u64 = 1 << 47;

impl Image {
    pub fn new(channel: Arc<Segment<Channel>>) -> Self {
        Self { channel, reader: Reader::default(), code: Vec::new(), lost: 0, busy_ns: 0, is_damaged: false }
    }

    /// True if there were records.
    pub(super) fn deliver(&mut self, shared: &Shared, queue: &mut dyn Queue) -> bool {
        let Self { channel, reader, code, lost, .. } = self;
        let (pid, id, damaged) = (channel.creator, channel.id, reader.damaged);
        // Threads may send their readings of the count out of order.
        let mut count_losses = |reading: u32| match reading.wrapping_sub(*lost) as i32 {
            more @ 1.. => {
                *lost = reading;
                shared.lost_events.fetch_add(more as u64, Relaxed) + more as u64
            }
            _ => shared.lost_events.load(Relaxed),
        };
        let (mut records, mut has_any, mut latest_ns) = (Records::default(), false, monotonic_ns());
        let cursors = Cursors { head: &channel.head.0, tail: &channel.tail.0, given_up: &channel.given_up };
        let take = |words: &mut [u64]| {
            has_any = true;
            let Some((header, rest)) = split(words).filter(|(header, rest)| is_sound(header, rest, id))
            else {
                shared.lost_events.fetch_add(1, Relaxed);
                return;
            };
            if header.time_ns > latest_ns {
                latest_ns = monotonic_ns();
            }
            (header.pid, header.lost) = (pid, count_losses(header.lost) as u32);
            header.time_ns = header.time_ns.min(latest_ns);
            if header.kind == CODE_CHANGED || records.bytes() > BATCH_BYTES {
                flush(&mut records, queue);
            }
            if header.kind == CODE_CHANGED {
                let has_new_code = read_code(pid, code, shared, queue);
                rest[0] = Ticket { channel: id, number: rest[0] as u32, has_new_code }.into();
            } else if records.bytes() == 0 {
                let waiting =
                    (cursors.head.load(Relaxed).wrapping_sub(cursors.tail.load(Relaxed))).saturating_mul(8);
                records = Records::with_capacity(waiting.min(BATCH_BYTES as u64 + 256) as usize);
            }
            records.push_words(words.iter().copied());
        };
        let is_sound = !self.is_damaged
            && reader.read(Ring::new(&channel.rest()[..shared.ring_words]), &cursors, Instant::now(), take);
        flush(&mut records, queue);
        if !is_sound || channel.is_closed.load(Relaxed) != 0 || shared.control.is_damaged() {
            if !std::mem::replace(&mut self.is_damaged, true) {
                let has_left = channel.is_closed.swap(1, Relaxed) == LEFT;
                shared.note(if has_left { Note::CannotJoin { pid } } else { Note::ChannelDamaged { pid } });
            }
            return has_any;
        }
        count_losses(channel.lost_events.load(Relaxed) as u32);
        shared.lost_events.fetch_add(reader.damaged - damaged, Relaxed);
        let busy_ns = channel.busy_ns.0.load(Relaxed);
        shared.busy_ns.fetch_add(busy_ns.saturating_sub(self.busy_ns).min(1 << 40), Relaxed);
        self.busy_ns = busy_ns;
        has_any
    }
}

pub fn flush(records: &mut Records, queue: &mut dyn Queue) {
    if records.bytes() > 0 {
        queue.push(Batch { records: std::mem::take(records), ..Batch::default() });
    }
}

pub fn split(words: &mut [u64]) -> Option<(&mut Header, &mut [u64])> {
    let (header, rest) = words.split_first_chunk_mut::<3>()?;
    Some((bytemuck::cast_mut(header), rest))
}

/// Only the library's own kinds of record pass, and none that speaks for another process.
pub fn is_sound(header: &Header, rest: &[u64], id: i32) -> bool {
    let at = |offset: usize| rest.get((offset - size_of::<Header>()) / 8).copied();
    let address = at(std::mem::offset_of!(Call, address)).unwrap_or(0);
    match header.kind {
        kind::ALLOC => {
            address != 0 && at(std::mem::offset_of!(Call, size)).is_some_and(|size| size < LARGEST_BLOCK)
        }
        kind::FREE | kind::SET_ASIDE | kind::IN_HEAP => address != 0,
        kind::HEAP_DESTROYED | kind::HEAP_DELETED => true,
        kind::STACK => at(std::mem::offset_of!(Stack, space)).is_some_and(|space| space as i32 == id),
        kind::RELEASED | kind::FAILED | kind::PAGE | python::FRAMES | python::CODE | CODE_CHANGED => {
            !rest.is_empty()
        }
        _ => false,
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
