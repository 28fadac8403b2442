//! Names the frames of entries, and writes them out.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use heaptrace_binary::symbols::Symbolizer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::entry::{Entry, Event, ReturnAddress};
use super::json::Json;
use super::text::Text;
use super::{Queue, json, text};
use crate::recording::name_positions;

/// How soon a closed pipe is noticed while there is nothing to write.
const IDLE: Duration = Duration::from_millis(200);
/// It stays in the processor's cache.
const LARGE_WRITE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// log-malloc2's lines
    Text,
    /// One object a line, with the time, the thread and source lines
    Json,
}

pub struct Writer {
    file: File,
    format: Format,
    write_bytes: usize,
    symbolizer: Symbolizer,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Outcome {
    pub calls: u64,
    pub double_frees: u64,
    /// Because the writer could not keep up.
    pub dropped: u64,
    /// About names that are missing.
    pub warnings: Vec<heaptrace_profile::Note>,
}

impl Writer {
    /// If a command may write to the same pipe, it `is_shared`, and gets only writes that a pipe keeps whole.
    pub fn new(file: File, format: Format, is_shared: bool) -> Self {
        let is_shared = is_shared && !file.metadata().is_ok_and(|stat| stat.is_file());
        let write_bytes = if is_shared { libc::PIPE_BUF } else { LARGE_WRITE };
        let symbolizer =
            if format == Format::Text { Symbolizer::of_linker_names() } else { Symbolizer::default() };
        Self { file, format, write_bytes, symbolizer, outcome: Outcome::default() }
    }

    /// Returns once the queue is closed and empty, or a write has failed.
    pub fn run(mut self, queue: &Queue) -> io::Result<Outcome> {
        let (mut batch, mut buffer) = (Vec::new(), Vec::new());
        let (mut text, json) = (Text::default(), Json::new());
        while queue.receive(&mut batch, IDLE) {
            if batch.is_empty() {
                self.check_reader()?;
            }
            self.name_frames(&batch);
            for entry in batch.drain(..) {
                let whole = buffer.len();
                match self.format {
                    Format::Text => text.write(&entry, &mut buffer)?,
                    Format::Json => json.write(&entry, &mut buffer)?,
                }
                if buffer.len() > self.write_bytes {
                    self.file.write_all(&buffer[..whole])?;
                    buffer.drain(..whole);
                }
                match entry {
                    Entry::Call(_) => self.outcome.calls += 1,
                    Entry::Dropped(count) => self.outcome.dropped += count,
                    Entry::Event(event) => {
                        self.outcome.double_frees += u64::from(matches!(*event, Event::DoubleFree { .. }));
                    }
                }
            }
            self.file.write_all(&buffer)?;
            buffer.clear();
        }
        Ok(Outcome { warnings: self.symbolizer.warnings(), ..self.outcome })
    }

    fn check_reader(&self) -> io::Result<()> {
        let mut fds = [PollFd::new(&self.file, PollFlags::empty())];
        let is_gone = poll(&mut fds, Some(&Timespec::default())).is_ok_and(|ready| ready > 0);
        if is_gone { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    /// All at once, because each look-up reads the files again.
    fn name_frames(&mut self, batch: &[Entry]) {
        let stacks = batch.iter().flat_map(|entry| match entry {
            Entry::Call(line) => std::slice::from_ref(&line.stack),
            Entry::Event(event) => match &**event {
                Event::DoubleFree { stacks, .. } => &stacks[..],
                _ => &[],
            },
            Entry::Dropped(_) => &[],
        });
        let mut seen = foldhash::HashSet::default();
        let addresses =
            stacks.flatten().filter(|stack| seen.insert(Arc::as_ptr(stack))).flat_map(|it| &it.addresses);
        let mut unnamed: Vec<&Arc<ReturnAddress>> =
            addresses.filter(|address| address.text.get().is_none()).collect();
        if unnamed.is_empty() {
            return;
        }
        unnamed.sort_unstable_by_key(|address| Arc::as_ptr(address));
        unnamed.dedup_by_key(|address| Arc::as_ptr(address));
        let positions: Vec<_> = unnamed.iter().map(|address| address.position.clone()).collect();
        for (address, frames) in unnamed.into_iter().zip(name_positions(&positions, &mut self.symbolizer)) {
            let format = if self.format == Format::Text { text::frames } else { json::frames };
            let _ = address.text.set(format(&frames).into_bytes().into());
        }
    }
}
