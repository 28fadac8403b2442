//! What one line of a log says.

use heaptrace_binary::symbols::demangle;
use heaptrace_common::probe::Function;
use heaptrace_profile::{Frame, Incomplete, Language, SavedNote};
use serde::Deserialize;

use crate::calllog::entry::FUNCTIONS;
use crate::calllog::text::CAUSES;

/// How many of a line's braces may be tried as the start of its record.
const MOST_STARTS: usize = 16;
/// A record's fields, totals and mark fit in this many bytes.
const LONGEST_RECORD: usize = 256;

#[derive(Debug, PartialEq)]
pub struct Call {
    pub function: Function,
    pub size: u64,
    /// The result, or the block given to `free`.
    pub address: u64,
    pub old_address: u64,
    pub old_size: u64,
    /// A `realloc` that returned nothing gave up its block all the same.
    pub shrank: bool,
    /// The new block is outside the size filter.
    pub filtered: bool,
}

#[derive(Debug, PartialEq)]
pub enum Item {
    Call(Call),
    /// Frames of the last call.
    Frames(Vec<Frame>),
    Incomplete(Incomplete),
    Init,
    /// With the requested bytes that the writer counted as live.
    Fini(u64),
    /// What follows is about this process.
    Process(u32),
    Pid(u32),
    Name(String),
    Exec(String),
    Depth(u32),
    Lost(u64),
    DoubleFree,
    Note(SavedNote),
}

/// Adds what the line says to `items`. False if it is not wholly part of a log; a record may still be
/// found behind other output that did not end its line.
pub fn parse(line: &str, items: &mut Vec<Item>) -> bool {
    if let Some(item) = line.strip_prefix("# ").and_then(remark) {
        items.extend(item);
        return true;
    }
    if line.ends_with('}') && line.contains(r#""event""#) {
        let mut starts = line.match_indices('{').map(|(start, _)| start).take(MOST_STARTS);
        return starts.find(|start| json(&line[*start..], items).is_some()) == Some(0);
    }
    // An object that is cut off may have any text in its strings.
    if line.contains(r#"{"event":""#) {
        return false;
    }
    let found = line.match_indices("+ ").find_map(|(start, _)| Some((start, record(&line[start + 2..])?)));
    let (is_whole, item) = match found {
        Some((start, item)) => (start == 0, Some(item)),
        None => match frame(line) {
            Some(frame) => (true, Some(Item::Frames(vec![frame]))),
            // log-malloc2's banner, and the mappings with which it ends.
            None => {
                let is_mapping = heaptrace_os::process::maps::parse_line(line.as_bytes()).is_ok();
                (line.is_empty() || line.starts_with("*** log-malloc") || is_mapping, None)
            }
        },
    };
    items.extend(item);
    is_whole
}

/// `Some(None)` for a remark that a report has no use for.
fn remark(text: &str) -> Option<Option<Item>> {
    let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
    Some(Some(match word {
        "PROCESS" => Item::Process(rest.parse().ok()?),
        "PID" => Item::Pid(rest.parse().ok()?),
        "NAME" => Item::Name(rest.into()),
        "EXE" => Item::Name(heaptrace_profile::frame::file_name(rest).into()),
        "EXEC" => Item::Exec(rest.into()),
        "DEPTH" => Item::Depth(rest.parse().ok()?),
        "LOST" => Item::Lost(rest.split(' ').next()?.parse().ok()?),
        "INCOMPLETE" => Item::Incomplete(CAUSES.iter().find(|(_, words)| *words == rest)?.0),
        "DOUBLE" => Item::DoubleFree,
        "NOTE" => Item::Note(SavedNote::of_text(rest.into())),
        "NOTE-DATA" => return Some(serde_json::from_str(rest).ok().map(Item::Note)),
        "" | "CWD" | "FILE" | "SP" | "SP-COMPARE" | "CLOCK-START" | "CLOCK-END" | "CLOCK-DIFF" => {
            return Some(None);
        }
        _ => return None,
    }))
}

fn function(name: &str) -> Option<Function> {
    Function::from_byte(FUNCTIONS.iter().position(|known| *known == name)? as u8)
}

/// Some versions of log-malloc2 write `0x` before `%p`.
fn pointer(text: &str) -> Option<u64> {
    match text.trim_start_matches("0x") {
        "(nil)" => Some(0),
        digits => u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() < text.len()),
    }
}

/// The totals come after the fields that matter, and so prove that those are not cut short.
fn record(text: &str) -> Option<Item> {
    let (fields, rest) = text[..text.floor_char_boundary(LONGEST_RECORD)].split_once('[')?;
    let (totals, rest) = rest.split_once(']')?;
    let requested: u64 = totals.split_once(':')?.0.parse().ok()?;
    let mut fields = fields.split_ascii_whitespace();
    let function = match fields.next()? {
        "INIT" => return Some(Item::Init),
        "FINI" => return Some(Item::Fini(requested)),
        name => function(name)?,
    };
    let (amount, address) = (fields.next()?, pointer(fields.next()?)?);
    let size: u64 = amount.strip_prefix('-').unwrap_or(amount).parse().ok()?;
    let (shrank, filtered) = (amount.starts_with('-'), rest.trim_start().starts_with("!s"));
    let mut call = Call { function, size, address, old_address: 0, old_size: 0, shrank, filtered };
    if function == Function::Realloc {
        (call.old_address, call.address) = (address, pointer(fields.next()?)?);
        call.old_size = fields.next()?.strip_prefix('(')?.parse().ok()?;
        call.size = fields.next()?.strip_suffix(')')?.parse().ok()?;
    } else if shrank && function != Function::Free {
        return None;
    }
    Some(Item::Call(call))
}

/// `path(symbol+0xOFF)[0xADDR]`, where all but the address may be missing. With libunwind the path is `*`.
fn frame(line: &str) -> Option<Frame> {
    let (place, address) = line.strip_suffix(']')?.rsplit_once('[')?;
    let mut frame = Frame { address: pointer(address)?, ..Frame::default() };
    let mut path = place.trim_end();
    if let Some(inside) = path.strip_suffix(')') {
        // A path may have brackets of its own, and so may a JIT's name, which has no path.
        let (before, symbol) =
            if path.starts_with('(') { inside.split_once('(') } else { inside.rsplit_once('(') }?;
        path = before;
        if !symbol.is_empty() {
            let (name, offset) = symbol.rsplit_once('+').or(symbol.rsplit_once('-'))?;
            let offset = Some(pointer(offset)?);
            match name {
                "" => frame.offset = offset,
                name => (frame.function, frame.function_offset) = (Some(demangle(name).into()), offset),
            }
        }
    } else if path.len() < place.len() || (path.contains(' ') && !path.starts_with('/')) {
        return None;
    }
    if let Some((module, source)) = Language::split_module(path) {
        let numbered = source.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)));
        frame.file = Some(numbered.map_or(source, |(file, _)| file).into());
        (frame.line, frame.function_offset, path) = (numbered.map(|(_, line)| line), None, module);
    }
    frame.module = Some(path).filter(|path| !matches!(*path, "" | "*")).map(Into::into);
    Some(frame)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    event: String,
    pid: Option<u32>,
    name: Option<String>,
    text: Option<String>,
    data: serde_json::Value,
    stack_depth: u32,
    size: Option<u64>,
    address: Option<String>,
    old_address: Option<String>,
    old_size: u64,
    count: Option<u64>,
    change: i64,
    requested: Option<u64>,
    mark: Option<String>,
    incomplete: Option<Incomplete>,
    frames: Vec<Frame>,
}

/// The program may print objects with an `event` of its own, so each kind must have its fields.
fn json(text: &str, items: &mut Vec<Item>) -> Option<()> {
    let it: Object = serde_json::from_str(text).ok()?;
    let address = |text: Option<String>| text.map_or(Some(0), |text| pointer(&text));
    let said = match &*it.event {
        "init" => vec![Item::Init, Item::Pid(it.pid?), Item::Name(it.name?), Item::Depth(it.stack_depth)],
        "exec" => vec![it.pid.and(it.name).map(Item::Exec)?],
        "fini" => vec![Item::Fini(it.requested?)],
        "double_free" => vec![Item::DoubleFree],
        "lost" => vec![Item::Lost(it.count?)],
        "note" => vec![Item::Note(serde_json::from_value(it.data).unwrap_or(SavedNote::of_text(it.text?)))],
        name => {
            let call = Call {
                function: function(name)?,
                size: it.size?,
                address: address(it.address)?,
                old_address: address(it.old_address)?,
                old_size: it.old_size,
                shrank: it.change < 0,
                filtered: it.mark.as_deref() == Some("filtered"),
            };
            [Item::Call(call), Item::Frames(it.frames)]
                .into_iter()
                .chain(it.incomplete.map(Item::Incomplete))
                .collect()
        }
    };
    items.extend(it.pid.map(Item::Process).into_iter().chain(said));
    Some(())
}
