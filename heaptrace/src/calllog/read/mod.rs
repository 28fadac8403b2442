//! Reads a log, ours or log-malloc2's, into a profile of what was never freed.

mod line;
mod replay;

use std::io::{self, BufRead, ErrorKind};

use anyhow::{Result, ensure};
use foldhash::HashMap;

use self::line::Item;
use self::replay::Replay;
use crate::profile::Profile;
use crate::report::summary::counted;

/// A longer line is taken in pieces, and so skipped.
const LONGEST_LINE: usize = 16 << 20;

/// Whether the start of a file has a record of a log.
pub fn is_log(head: &[u8]) -> bool {
    let mut items = Vec::new();
    String::from_utf8_lossy(head).split(['\n', '\r']).any(|text| {
        line::parse(text.trim(), &mut items);
        items.drain(..).any(|item| matches!(item, Item::Call(_) | Item::Init | Item::Fini(_)))
    })
}

/// A line ends with LF, CRLF or CR, as a progress bar's does. False if the file ends first.
fn read_line(source: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    while line.len() < LONGEST_LINE {
        let available = source.fill_buf()?;
        let length = memchr::memchr2(b'\n', b'\r', available).unwrap_or(available.len());
        line.extend_from_slice(&available[..length]);
        match available.get(length).copied() {
            None if length == 0 => return Ok(false),
            None => source.consume(length),
            Some(end) => {
                source.consume(length + 1);
                if end == b'\r' && source.fill_buf().is_ok_and(|next| next.starts_with(b"\n")) {
                    source.consume(1);
                }
                break;
            }
        }
    }
    Ok(true)
}

pub fn read(mut source: impl BufRead) -> Result<Profile> {
    let (mut replay, mut items, mut bytes) = (Replay::default(), Vec::new(), Vec::new());
    // Most lines are frames that came before.
    let mut known_frames = HashMap::<Vec<u8>, u32>::default();
    let (mut skipped, mut first_skipped, mut is_cut) = (0, None, false);
    for number in 1u64.. {
        bytes.clear();
        let is_ended = match read_line(&mut source, &mut bytes) {
            Ok(false) if bytes.is_empty() => break,
            // As a gzip file that is cut off ends.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                is_cut = true;
                break;
            }
            read => read?,
        };
        if let Some(frame) = known_frames.get(&bytes) {
            replay.add_frame(*frame);
            continue;
        }
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        if !line::parse(text, &mut items) {
            if is_ended {
                skipped += 1;
                first_skipped.get_or_insert_with(|| format!("line {number}: \"{text:.60}\""));
            } else {
                is_cut = true;
            }
        }
        if let [Item::Frames(frames)] = &items[..] {
            known_frames.extend(frames.iter().map(|frame| (bytes.clone(), replay.number(frame.clone()))));
        }
        items.drain(..).for_each(|item| replay.take(item));
    }
    ensure!(
        !replay.is_empty(),
        "it is not a heaptrace profile, nor a log; `report` reads what a trace saves with -o FILE.json, \
         and what `heaptrace log` or log-malloc2 writes"
    );
    let mut profile = replay.finish();
    if let Some(first) = first_skipped {
        let lines = counted(skipped, "line");
        profile
            .notes
            .push(format!("Skipped text that is no part of a log, on {lines}; the first is {first}."));
    }
    if is_cut {
        profile.notes.push("The log is cut off in its last line, which was skipped.".into());
    }
    Ok(profile)
}
