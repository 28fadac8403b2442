//! What a source delivers.

use heaptrace_common::event::{Call, Header, ProcessEvent, Stack, kind};
use heaptrace_common::{preload, python};
use heaptrace_os::process::maps::Mapping;

use crate::ledger::{Record, Records, is_call};

#[derive(Debug, Default)]
pub struct Batch {
    /// Every mapping that the records refer to is among these or those of an earlier batch.
    pub mappings: Vec<MappingEvent>,
    pub records: Records,
    /// Every record older than this has been delivered.
    pub complete_until_ns: Option<u64>,
}

/// It tells what an address meant at the time of a call, even if that code is gone by now.
#[derive(Debug)]
pub struct MappingEvent {
    pub time_ns: u64,
    pub pid: u32,
    pub change: MappingChange,
}

#[derive(Debug)]
pub enum MappingChange {
    Mapped(Mapping),
    /// The process began a new image; its mappings follow.
    Cleared,
    /// Events were dropped, for any process.
    Lost,
}

#[derive(Clone, Copy)]
pub(super) enum ProcessChange {
    Fork,
    ForkIgnored,
    Exec,
    Exit,
    MainThreadExit,
}

pub(super) enum Decoded<'a> {
    /// The ledger reads those of known processes itself, a run at a time.
    Call,
    Stack(&'a Stack, &'a [u64]),
    Page {
        header: &'a Header,
        address: u64,
        words: &'a [u64],
    },
    Process(ProcessChange, &'a ProcessEvent),
    CodeChanged {
        ticket: u64,
    },
    Segment(Call),
    /// About one of an allocator's heaps.
    Heap(Call),
    PythonFrames(&'a python::Frames, &'a [python::Frame]),
    PythonCode(&'a python::Code, &'a [u8]),
}

impl<'a> Decoded<'a> {
    /// `None` if the record's kind is unknown, or it is too short for its kind.
    pub fn of(record: Record<'a>) -> Option<Self> {
        let process = |change| record.split().map(|(event, _)| Self::Process(change, event));
        match record.header().kind {
            kind::STACK => record.split().map(|(stack, frames)| Self::Stack(stack, frames)),
            kind::PAGE => {
                let (header, rest) = record.split()?;
                rest.split_first().map(|(&address, words)| Self::Page { header, address, words })
            }
            kind::IN_HEAP..=kind::HEAP_DELETED => Some(Self::Heap(record.call())),
            kind::FORK => process(ProcessChange::Fork),
            kind::FORK_IGNORED => process(ProcessChange::ForkIgnored),
            kind::EXEC => process(ProcessChange::Exec),
            kind::EXIT => process(ProcessChange::Exit),
            kind::LEADER_EXIT => process(ProcessChange::MainThreadExit),
            kind::ATTACHED | kind::DETACHED => Some(Self::Segment(record.call())),
            preload::CODE_CHANGED => {
                Some(Self::CodeChanged { ticket: *record.split::<Header>()?.1.first()? })
            }
            python::FRAMES => record.split().and_then(|(head, rest)| {
                Some(Self::PythonFrames(head, bytemuck::try_cast_slice(rest).ok()?))
            }),
            python::CODE => {
                record.split().map(|(code, rest)| Self::PythonCode(code, bytemuck::cast_slice(rest)))
            }
            other => is_call(other).then_some(Self::Call),
        }
    }
}
