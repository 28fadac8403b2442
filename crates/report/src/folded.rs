//! One line for each stack: names from the root inward, joined by `;`, then the figure.

use std::borrow::Cow;
use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_profile::frame::file_name;
use heaptrace_profile::text::printable;
use heaptrace_profile::{Frame, Profile};

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    for_each_line(profile, |line| writeln!(out, "{line}"))
}

/// A script's function says little without its file, and one function may leak on two lines.
pub fn label(frame: &Frame) -> Cow<'_, str> {
    match frame.source().filter(|_| frame.runtime().is_some()) {
        Some(source) => format!("{} ({})", frame.label(), file_name(&source)).into(),
        None => frame.label(),
    }
}

/// Native stacks that differ only in lines or addresses become one line, where the first of them ranks.
pub fn for_each_line(profile: &Profile, mut each: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
    let mut names = Names::default();
    let processes: HashMap<u32, u32> = (profile.processes.iter().filter(|_| profile.processes.len() > 1))
        .map(|process| (process.pid, names.number(&format!("{} (pid {})", process.name, process.pid))))
        .collect();
    let mut of_frame = HashMap::<*const Frame, u32>::default();
    let mut stacks = HashMap::<Vec<u32>, (usize, u64)>::default();
    for (rank, site) in profile.sites.iter().enumerate() {
        let value = site.totals.get(profile.view.ranked_by);
        if value == 0 {
            continue;
        }
        let mut stack: Vec<u32> = processes.get(&site.pid).copied().into_iter().collect();
        for frame in site.common_frames(profile.view.group_by).iter().rev() {
            stack.push(*of_frame.entry(Arc::as_ptr(frame)).or_insert_with(|| names.number(&label(frame))));
        }
        if site.frames.is_empty() {
            stack.push(names.number("[unknown]"));
        }
        let (_, sum) = stacks.entry(stack).or_insert((rank, 0));
        *sum = sum.saturating_add(value);
    }
    let mut stacks: Vec<_> = stacks.into_iter().collect();
    stacks.sort_unstable_by_key(|(_, (rank, _))| *rank);
    for (stack, (_, value)) in stacks {
        let stack: Vec<&str> = stack.iter().map(|name| &*names.list[*name as usize]).collect();
        each(&format!("{} {value}", stack.join(";")))?;
    }
    Ok(())
}

#[derive(Default)]
struct Names {
    list: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Names {
    fn number(&mut self, name: &str) -> u32 {
        *self.numbers.entry(safe(name)).or_insert_with_key(|name| {
            self.list.push(name.clone());
            self.list.len() as u32 - 1
        })
    }
}

/// The format has no escapes: `;` parts frames, `#` starts a comment, and a last word that is a
/// number is read as a second figure.
fn safe(name: &str) -> String {
    let mut name = xml_text(name).trim().replace(';', ":");
    if name.is_empty() || name.starts_with('#') {
        name.insert(0, '?');
    }
    if let Some((start, last)) = name.rsplit_once(' ')
        && last.chars().all(|c| c.is_ascii_digit() || c == '.')
    {
        name = format!("{start}_{last}");
    }
    name
}

/// Printable, and without the two other characters that XML forbids.
pub fn xml_text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
