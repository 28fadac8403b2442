//! One JSON object a line. Each has an `event`, by which the reader knows it among other output.

use std::io::{self, Write};
use std::sync::Arc;

use heaptrace_common::probe::Function;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_profile::Frame;
use serde_json::json;

use super::entry::{Effect, Entry, Event, FUNCTIONS, Line, Mark, Stack};

/// The objects of one return address, with commas between them.
pub fn frames(frames: &[Arc<Frame>]) -> String {
    frames.iter().flat_map(serde_json::to_string).collect::<Vec<_>>().join(",")
}

pub struct Json {
    /// Added to the clock of the events, it gives the time since 1970.
    epoch_ns: u64,
}

impl Json {
    pub fn new() -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { epoch_ns: (now.as_nanos() as u64).wrapping_sub(monotonic_ns()) }
    }

    pub fn write(&self, entry: &Entry, out: &mut Vec<u8>) -> io::Result<()> {
        match entry {
            Entry::Call(line) => self.call(line, out),
            Entry::Event(it) => event(it, out),
            Entry::Dropped(count) => write!(out, r#"{{"event":"lost","count":{count},"cause":"output""#),
        }?;
        out.write_all(b"}\n")
    }

    fn call(&self, line: &Line, out: &mut Vec<u8>) -> io::Result<()> {
        let Effect { function, mark, address, size, old_address, old_size, count, change, live } =
            line.effect;
        let (name, time) = (FUNCTIONS[function as usize], line.time_ns.wrapping_add(self.epoch_ns));
        let (seconds, fraction, pid, tid) = (time / 1_000_000_000, time % 1_000_000_000, line.pid, line.tid);
        write!(
            out,
            r#"{{"event":"{name}","time":{seconds}.{fraction:09},"pid":{pid},"tid":{tid},"size":{size}"#
        )?;
        pointer("address", address, out)?;
        if function == Function::Realloc {
            pointer("old_address", old_address, out)?;
            write!(out, r#","old_size":{old_size}"#)?;
        } else if function == Function::Calloc {
            write!(out, r#","count":{count}"#)?;
        }
        write!(out, r#","change":{change},"requested":{},"usable":{}"#, live.requested, live.usable)?;
        out.extend_from_slice(match mark {
            None => b"",
            Some(Mark::Foreign) => br#","mark":"foreign""#,
            Some(Mark::DoubleFree) => br#","mark":"double_free""#,
            Some(Mark::Filtered) => br#","mark":"filtered""#,
        });
        out.extend_from_slice(br#","statm":["#);
        out.extend(line.statm.bytes().map(|byte| if byte == b' ' { b',' } else { byte }));
        out.push(b']');
        if let Some(cause) = line.stack.as_ref().and_then(|stack| stack.incomplete) {
            write!(out, r#","incomplete":{}"#, json!(cause))?;
        }
        stack("frames", line.stack.as_deref(), out)
    }
}

fn event(event: &Event, out: &mut Vec<u8>) -> io::Result<()> {
    match event {
        Event::Init { pid, name, stack_depth } => {
            write!(out, r#"{{"event":"init","pid":{pid},"name":{},"stack_depth":{stack_depth}"#, json!(name))
        }
        Event::Exec { pid, name } => write!(out, r#"{{"event":"exec","pid":{pid},"name":{}"#, json!(name)),
        Event::Fini { pid, live, calls } => {
            let calls: serde_json::Value = FUNCTIONS.into_iter().zip(*calls).collect();
            write!(out, r#"{{"event":"fini","pid":{pid},"calls":{calls}"#)?;
            write!(out, r#","requested":{},"usable":{}"#, live.requested, live.usable)
        }
        Event::DoubleFree { pid, address, size, stacks } => {
            write!(out, r#"{{"event":"double_free","pid":{pid},"size":{}"#, json!(size))?;
            pointer("address", *address, out)?;
            let mut stacks = ["allocated", "first_freed", "freed_again"].into_iter().zip(stacks);
            stacks.try_for_each(|(key, frames)| stack(key, frames.as_deref(), out))
        }
        Event::Lost(count) => write!(out, r#"{{"event":"lost","count":{count},"cause":"kernel""#),
        Event::Note(note) => {
            write!(out, r#"{{"event":"note","text":{},"data":{}"#, json!(note.text), json!(note))
        }
    }
}

fn pointer(key: &str, address: u64, out: &mut Vec<u8>) -> io::Result<()> {
    if address == 0 { write!(out, r#","{key}":null"#) } else { write!(out, r#","{key}":"{address:#x}""#) }
}

fn stack(key: &str, stack: Option<&Stack>, out: &mut Vec<u8>) -> io::Result<()> {
    write!(out, r#","{key}":["#)?;
    for (index, address) in stack.iter().flat_map(|stack| &stack.addresses).enumerate() {
        out.extend((index > 0).then_some(b','));
        out.extend_from_slice(address.text());
    }
    out.write_all(b"]")
}
