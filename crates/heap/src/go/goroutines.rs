//! Groups the goroutines by where they were started and where they wait.

use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_binary::runtime::go::Author;
use heaptrace_profile::Frame;
use heaptrace_profile::goroutines::Goroutines;

use super::process::{Image, Process};
use super::stacks::{Code, Goroutine, Unwinder, status};
use super::word;
use crate::reader::Reader;

const FRAMES_KEPT: usize = 64;
/// Among more than this many groups, only the larger ones have their frames named.
const MANY_GROUPS: usize = 256;
const MOST_GROUPS: usize = 1 << 12;

/// The `go` statement, where it waits, its status and its reason to wait.
type Key = (u64, u64, u8, u8);

pub(super) struct Group {
    key: Key,
    /// The address of each `runtime.g`.
    pub members: Vec<u64>,
    stack_bytes: u64,
    /// Of one of them, from the innermost on.
    frames: Vec<Rc<Code>>,
    /// The function that the `go` statement started.
    pub function: u64,
    /// Of the frame that is most the user's.
    pub author: Author,
}

impl Image {
    /// Those of a return address, from the innermost on.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let (module, offset) = (&self.program.module, address.wrapping_sub(self.bias));
        let place = |frame| Frame {
            module: Some(module.path.to_string_lossy().into()),
            build_id: module.build_id.clone(),
            address,
            offset: Some(offset),
            ..frame
        };
        self.program
            .functions
            .frames(offset)
            .unwrap_or(vec![Frame::default()])
            .into_iter()
            .map(place)
            .collect()
    }

    fn author_of(&self, frame: &Frame) -> Author {
        frame.function.as_ref().map_or(Author::Runtime, |name| self.program.author(name))
    }
}

/// Where a goroutine waits is the innermost frame outside the standard library, or else outside the runtime.
fn closeness(author: Author) -> Author {
    author.max(Author::ThirdParty)
}

impl Group {
    pub fn is_running(&self) -> bool {
        self.key.2 == status::RUNNING
    }
}

impl Process {
    pub(super) fn groups(&self, unwinder: &mut Unwinder, reader: &mut Reader) -> Vec<Group> {
        let (mut groups, mut indexes) = (Vec::<Group>::new(), HashMap::default());
        let [array, length] = [0, 8].map(|it| word(reader, self.all_goroutines + it).unwrap_or(0));
        for slot in (array..).step_by(8).take(length.min(1 << 26) as usize) {
            let Some(g) = word(reader, slot) else { break };
            let Some(Goroutine { stack, status, wait_reason, started_at, function, frames, .. }) =
                unwinder.read(reader, g)
            else {
                continue;
            };
            let is_parked = ![status::RUNNING, status::RUNNABLE].contains(&status);
            let place = frames.iter().filter(|_| is_parked).min_by_key(|it| closeness(it.code.author));
            let key = match groups.len() {
                ..MOST_GROUPS if is_parked => {
                    (started_at, place.map_or(0, |it| it.code.address), status, wait_reason)
                }
                _ => (started_at, 0, status::RUNNING, 0),
            };
            let index = *indexes.entry(key).or_insert(groups.len());
            if index == groups.len() {
                let started = self.image.program.functions.at(function.wrapping_sub(self.image.bias));
                let author = frames
                    .iter()
                    .map(|it| it.code.author)
                    .chain(started.map(|it| self.image.program.author(it.0)))
                    .min();
                let frames = frames.into_iter().take(FRAMES_KEPT).map(|it| it.code).collect();
                groups.push(Group {
                    key,
                    members: Vec::new(),
                    stack_bytes: 0,
                    frames,
                    function,
                    author: author.unwrap_or(Author::Runtime),
                });
            }
            groups[index].members.push(g);
            groups[index].stack_bytes += stack.end - stack.start;
        }
        groups
    }

    /// The runtime's own words for a reason to wait, as in its stack traces.
    fn wait_reason(&self, reader: &mut Reader, reasons: Option<u64>, reason: u8) -> Option<String> {
        let string = reasons? + 16 * u64::from(reason);
        let (address, length) =
            (word(reader, string)?, word(reader, string + 8).filter(|it| (1..64).contains(it))?);
        String::from_utf8(reader.bytes(address, length as usize)).ok()
    }

    /// In the same order. They hold nothing but their stacks.
    pub(super) fn describe(&self, reader: &mut Reader, groups: &[Group]) -> Vec<Goroutines> {
        let reasons = self
            .image
            .variables(&["runtime.goroutineheader", "runtime.waitReason.String"])
            .find(|it| self.wait_reason(reader, Some(*it), 1).is_some_and(|it| it == "GC assist marking"));
        let describe = |group: &Group| {
            let (started_at, waits_at, status, reason) = group.key;
            let state = match status {
                status::RUNNING => Some("running".into()),
                status::SYSTEM_CALL => Some("syscall".into()),
                status::WAITING.. => self.wait_reason(reader, reasons, reason),
                _ => None,
            };
            let frames = group
                .frames
                .iter()
                .filter(|_| !group.is_running() && group.members.len() > groups.len() / MANY_GROUPS)
                .flat_map(|it| self.image.frames(it.address));
            let waits =
                self.image.frames(waits_at).into_iter().min_by_key(|it| closeness(self.image.author_of(it)));
            Goroutines {
                count: group.members.len() as u64,
                state: state.unwrap_or("waiting".into()),
                started_at: self
                    .image
                    .frames(started_at)
                    .into_iter()
                    .next()
                    .filter(|it| self.image.author_of(it) != Author::Runtime),
                waits_at: waits.filter(|it| it.function.is_some()),
                stack_bytes: group.stack_bytes,
                bytes: group.stack_bytes,
                frames: frames.collect(),
                ..Goroutines::default()
            }
        };
        groups.iter().map(describe).collect()
    }
}
