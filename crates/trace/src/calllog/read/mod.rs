//! Reads a log, ours or log-malloc2's, into a profile of what was never freed.

mod line;
mod lines;
mod replay;

use std::io::{self, BufRead};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use heaptrace_os::process::contents;
use heaptrace_profile::limits::{Limits, OTHER_LINES, PART_VALUES, count_values};
use heaptrace_profile::{GapKind, Note, Profile};

use self::line::Item;
use self::lines::Line;
use self::replay::Replay;

/// How much memory may go to remembering lines that are frames.
const FRAME_CACHE_BYTES: usize = 64 << 20;

/// Whether the start of a file has a record of a log.
pub fn is_log(head: &[u8]) -> bool {
    let mut reader = Reader::default();
    let _ = lines::for_each(head, |line| reader.take(line));
    reader.replay.records() > 0
}

pub fn read(source: impl BufRead, limits: Limits) -> Result<Profile> {
    let mut reader = Reader { replay: Replay::new(limits), limits, ..Reader::default() };
    let broke_off = lines::for_each(source, |line| reader.take(line))?;
    ensure!(
        reader.replay.records() > 0,
        "it is not a heaptrace profile, nor a log; `report` reads what a trace saves with -o FILE.json, \
         and what `heaptrace log` or log-malloc2 writes"
    );
    let mut profile = reader.replay.finish()?;
    if let Some(first) = reader.first_skipped {
        profile.notes.push(Note::SkippedLines(reader.skipped, first));
    }
    if reader.is_cut || broke_off {
        profile.notes.push(Note::LogCutOff);
        profile.add_gap(GapKind::Truncated);
    }
    Ok(profile)
}

#[derive(Default)]
struct Reader {
    replay: Replay,
    limits: Limits,
    items: Vec<Item>,
    /// Most lines are frames that came before.
    frame_cache: HashMap<Vec<u8>, u32>,
    frame_cache_bytes: usize,
    /// The number of the last line that had a record.
    last_record: u64,
    skipped: u64,
    first_skipped: Option<String>,
    is_cut: bool,
}

impl Reader {
    fn take(&mut self, line: Line) -> io::Result<()> {
        self.limits.check(OTHER_LINES, line.number - self.last_record)?;
        if let Some(frame) = self.frame_cache.get(line.bytes) {
            self.replay.add_frame(*frame);
            return Ok(());
        }
        // Only a long line can have too many, and only JSON keeps them.
        if line.bytes.len() > 1 << 19 && memchr::memmem::find(line.bytes, b"\"frames\"").is_some() {
            self.limits.check(PART_VALUES, count_values(line.bytes))?;
        }
        let text = String::from_utf8_lossy(line.bytes);
        let text = text.trim();
        if !line::parse(text, &mut self.items) {
            if line.is_ended {
                self.skipped += line.count;
                self.first_skipped.get_or_insert_with(|| match contents::are_shown() {
                    // It may be the program's own output.
                    true => format!("line {}: \"{text:.60}\"", line.number),
                    false => format!("line {}", line.number),
                });
            } else {
                self.is_cut = true;
            }
        }
        if let [Item::Frames(frames)] = &self.items[..]
            && let [frame] = &frames[..]
            && self.frame_cache_bytes < FRAME_CACHE_BYTES
        {
            self.frame_cache_bytes += line.bytes.len() + 64;
            self.frame_cache.insert(line.bytes.into(), self.replay.number(frame.clone())?);
        }
        let records = self.replay.records();
        self.items.drain(..).try_for_each(|item| self.replay.take(item))?;
        if self.replay.records() > records {
            self.last_record = line.number;
        }
        Ok(())
    }
}
