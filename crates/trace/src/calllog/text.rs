//! log-malloc2's lines. What it has no record for goes on lines that start with `# `, as its own remarks do.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use heaptrace_common::probe::Function;
use heaptrace_profile::text::printable;
use heaptrace_profile::{Frame, Incomplete};

use super::entry::{Effect, Entry, Event, FUNCTIONS, Line, LiveBytes, Mark, Stack};

/// How `# INCOMPLETE` names its causes. A stack that is cut at the depth gets no such line.
pub const CAUSES: [(Incomplete, &str); 3] = [
    (Incomplete::Lost, "frames were lost to a full buffer"),
    (Incomplete::Stuck, "the next frame could not be unwound"),
    (Incomplete::FramePointers, "walked by frame pointers"),
];

/// One line, as `backtrace_symbols_fd` writes it.
pub fn frames(frames: &[Arc<Frame>]) -> String {
    let Some(frame) = frames.last() else { return String::new() };
    let module = frame.module.as_deref().unwrap_or_default();
    let place = match (&frame.function, frame.function_offset, frame.offset) {
        (function, ..) if frame.runtime().is_some() => {
            let (source, function) = (frame.source().unwrap_or_default(), function.as_deref().unwrap_or("?"));
            format!("{module}{source}({function}+0x0)")
        }
        (Some(function), Some(offset), _) => format!("{module}({function}+{offset:#x})"),
        (_, _, Some(offset)) => format!("{module}(+{offset:#x})"),
        _ => String::new(),
    };
    format!("{}[{:#x}]\n", printable(&place), frame.address)
}

/// As `%p` writes it.
struct Pointer(u64);

impl fmt::Display for Pointer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { out.write_str("(nil)") } else { write!(out, "{:#x}", self.0) }
    }
}

#[derive(Default)]
pub struct Text {
    /// The process that the last line was about.
    pid: Option<u32>,
}

impl Text {
    pub fn write(&mut self, entry: &Entry, out: &mut Vec<u8>) -> io::Result<()> {
        match entry {
            Entry::Call(line) => self.turn_to(line.pid, out).and_then(|()| call(line, out)),
            Entry::Event(event) => self.event(event, out),
            Entry::Dropped(count) => {
                writeln!(out, "# LOST {count} records: the output was too slow; the totals still count them")
            }
        }
    }

    fn turn_to(&mut self, pid: u32, out: &mut Vec<u8>) -> io::Result<()> {
        if self.pid.replace(pid).is_some_and(|last| last != pid) {
            writeln!(out, "# PROCESS {pid}")
        } else {
            Ok(())
        }
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) -> io::Result<()> {
        match event {
            Event::Init { pid, name, stack_depth } => {
                self.turn_to(*pid, out)?;
                counts("INIT", LiveBytes::default(), Default::default(), out)?;
                writeln!(out, "# PID {pid}\n# NAME {}\n# DEPTH {stack_depth}", printable(name))
            }
            Event::Exec { pid, name } => {
                self.turn_to(*pid, out)?;
                writeln!(out, "# EXEC {}", printable(name))
            }
            Event::Fini { pid, live, calls } => {
                self.turn_to(*pid, out)?;
                counts("FINI", *live, *calls, out)
            }
            Event::DoubleFree { pid, address, size, stacks } => {
                self.turn_to(*pid, out)?;
                let size = size.map_or("not seen allocated".into(), |size| format!("{size} bytes"));
                writeln!(out, "# DOUBLE FREE of {address:#x} ({size})")?;
                for (title, stack) in ["allocated", "first freed", "freed again"].iter().zip(stacks) {
                    if let Some(stack) = stack {
                        writeln!(out, "#   {title} at:")?;
                        stack
                            .addresses
                            .iter()
                            .for_each(|address| out.extend([b"#     ", address.text()].concat()));
                    }
                }
                Ok(())
            }
            Event::Lost(count) => writeln!(
                out,
                "# LOST {count} events: the kernel's buffer was full; the totals are uncertain from here"
            ),
            Event::Note(note) => {
                let data = serde_json::to_string(note)?;
                writeln!(out, "# NOTE-DATA {}\n# NOTE {}", printable(&data), printable(&note.text))
            }
        }
    }
}

fn counts(word: &str, live: LiveBytes, calls: [u64; FUNCTIONS.len()], out: &mut Vec<u8>) -> io::Result<()> {
    let [malloc, calloc, realloc, memalign, posix_memalign, valloc, free] = calls;
    writeln!(
        out,
        "+ {word} [{}:{}] malloc={malloc} calloc={calloc} realloc={realloc} \
         memalign={memalign}/{posix_memalign} valloc={valloc} free={free}",
        live.requested, live.usable
    )
}

fn call(line: &Line, out: &mut Vec<u8>) -> io::Result<()> {
    let Effect { function, mark, address, size, old_address, old_size, count, change, live } = line.effect;
    let (address, old_address) = (Pointer(address), Pointer(old_address));
    match function {
        Function::Free => write!(out, "+ free -{size} {address}"),
        Function::Realloc => write!(out, "+ realloc {change} {old_address} {address} ({old_size} {size})"),
        _ => write!(out, "+ {} {size} {address}", FUNCTIONS[function as usize]),
    }?;
    write!(out, " [{}:{}]", live.requested, live.usable)?;
    if function == Function::Calloc {
        write!(out, " ({count} {})", size.checked_div(count).unwrap_or(0))?;
    }
    out.extend_from_slice(match mark {
        None => b" #",
        Some(Mark::Foreign) => b" !f #",
        Some(Mark::DoubleFree) => b" !d #",
        Some(Mark::Filtered) => b" !s #",
    });
    out.extend_from_slice(line.statm.as_bytes());
    out.push(b'\n');
    line.stack.as_deref().map_or(Ok(()), |it| stack(it, out))
}

fn stack(stack: &Stack, out: &mut Vec<u8>) -> io::Result<()> {
    stack.addresses.iter().for_each(|address| out.extend_from_slice(address.text()));
    let cause = CAUSES.iter().find(|(cause, _)| Some(*cause) == stack.incomplete);
    cause.map_or(Ok(()), |(_, cause)| writeln!(out, "# INCOMPLETE {cause}"))
}
