//! Reads a log, ours or log-malloc2's, into a profile of what was never freed.

mod line;
mod replay;

use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Result, ensure};
use foldhash::HashMap;

use self::line::Item;
use self::replay::Replay;
use crate::profile::Profile;
use crate::report::summary::counted;

/// A longer line is taken in pieces, and so skipped.
const LONGEST_LINE: u64 = 16 << 20;

/// Whether the start of a file has a record of a log.
pub fn is_log(head: &[u8]) -> bool {
    let mut items = Vec::new();
    String::from_utf8_lossy(head).lines().any(|text| {
        line::parse(text.trim(), &mut items);
        items.drain(..).any(|item| matches!(item, Item::Call(_) | Item::Init | Item::Fini(_)))
    })
}

pub fn read(mut source: impl BufRead) -> Result<Profile> {
    let (mut replay, mut items, mut bytes) = (Replay::default(), Vec::new(), Vec::new());
    // Most lines are frames that came before.
    let mut known_frames = HashMap::<Vec<u8>, u32>::default();
    let (mut skipped, mut first_skipped, mut is_cut) = (0, None, false);
    for number in 1u64.. {
        bytes.clear();
        match (&mut source).take(LONGEST_LINE).read_until(b'\n', &mut bytes) {
            Ok(0) => break,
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
            if bytes.ends_with(b"\n") || !source.fill_buf().is_ok_and(<[u8]>::is_empty) {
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
