//! Splits a log into lines. A JSON object that was indented over several, as by `jq .`, counts as one.

use std::io::{self, BufRead, ErrorKind};

/// A longer line is taken in pieces, and so skipped.
const LONGEST_LINE: usize = 16 << 20;

pub struct Line<'a> {
    pub bytes: &'a [u8],
    /// In the file, from one.
    pub number: u64,
    /// How many of the file's lines it joins.
    pub count: u64,
    /// False if the file ends first.
    pub is_ended: bool,
}

/// Returns whether the source broke off, as a gzip file that is cut off does.
pub fn for_each(mut source: impl BufRead, mut each: impl FnMut(Line) -> io::Result<()>) -> io::Result<bool> {
    let (mut bytes, mut object) = (Vec::new(), IndentedObject::default());
    let mut number = 0;
    loop {
        number += 1;
        bytes.clear();
        let is_ended = match read_line(&mut source, &mut bytes) {
            Ok(false) if bytes.is_empty() => return object.flush(false, &mut each).map(|()| false),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(true),
            read => read?,
        };
        let text = bytes.trim_ascii();
        if object.depth > 0 && !object.goes_on_with(text) {
            object.flush(true, &mut each)?;
        }
        if object.depth == 0 && text != b"{" {
            each(Line { bytes: &bytes, number, count: 1, is_ended })?;
            continue;
        }
        object.push(text, number);
        if object.depth == 0 {
            object.flush(is_ended, &mut each)?;
        }
    }
}

#[derive(Default)]
struct IndentedObject {
    bytes: Vec<u8>,
    first_number: u64,
    count: u64,
    /// Of braces. In indented JSON one opens only at the end of a line, and closes only at the start.
    depth: u64,
}

impl IndentedObject {
    /// A brace in the program's own output must not swallow the records after it.
    fn goes_on_with(&self, text: &[u8]) -> bool {
        let fits = matches!(text, [] | [b'{'] | [b'{', b'}', ..] | [b'"' | b'}' | b']' | b'0'..=b'9', ..]);
        fits && self.bytes.len() + self.count as usize <= LONGEST_LINE
    }

    fn push(&mut self, text: &[u8], number: u64) {
        if self.count == 0 {
            self.first_number = number;
        }
        self.count += 1;
        self.depth = self.depth + u64::from(text.ends_with(b"{")) - u64::from(text.starts_with(b"}"));
        // In a list of records, each but the last has a comma.
        self.bytes.extend(if self.depth == 0 { text.strip_suffix(b",").unwrap_or(text) } else { text });
    }

    fn flush(&mut self, is_ended: bool, each: &mut impl FnMut(Line) -> io::Result<()>) -> io::Result<()> {
        let Self { bytes, first_number: number, count, .. } = std::mem::take(self);
        if count == 0 { Ok(()) } else { each(Line { bytes: &bytes, number, count, is_ended }) }
    }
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
