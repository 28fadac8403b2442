//! A census as text and as JSON.

use std::io::{self, Write};

use heaptrace_profile::census::{Census, Group, Source, Tally, Warning};
use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};

use crate::holders;

/// The longest step of a chain. JSON has the whole name.
const STEP_WIDTH: usize = 100;
const HOLDERS: usize = 3;

pub fn warnings(census: &Census) -> Vec<String> {
    let word = |warning: &Warning| match warning {
        Warning::Heap(fault) if census.approximate => format!("Probably because the process ran on: {fault}"),
        Warning::Core(fault) | Warning::Heap(fault) => fault.clone(),
        Warning::StopFailed(why) => {
            format!("Process {} was read with no stop, as {why}.", census.pid.unwrap_or(0))
        }
        Warning::NotStopped => {
            "The process was not stopped, so its figures are approximate: blocks that changed \
             meanwhile can be missed or look unreachable, and registers were not read."
                .into()
        }
        Warning::UnknownAllocator => "Its malloc is neither glibc's nor jemalloc, or cannot be read, so the \
             blocks that extensions have taken are left out."
            .into(),
        Warning::NotSearched(roots) => format!("The search has left out {roots}."),
        Warning::NoRegisters => "Registers are missing, so what only they point to looks unreachable.".into(),
        Warning::Unread(size) => {
            format!("{} of memory could not be read, so what it points to looks unreachable.", bytes(*size))
        }
        Warning::LeftOutOfCore(size) => format!(
            "The core leaves out {} of writable memory. That is harmless if it was never used; if it \
             was marked MADV_DONTDUMP, what it points to looks unreachable.",
            bytes(*size)
        ),
        Warning::OutsideMalloc(size) => format!(
            "{} is in anonymous mappings that glibc's malloc did not make, as another allocator or a runtime \
             does, and is not listed here; `heaptrace scan` on a core shows what fills it.",
            bytes(*size)
        ),
    };
    census.warnings.iter().map(word).chain(holders::omissions(&census.holdings.reading)).collect()
}

/// Drops all but the first `most` groups, and writes the rest.
pub fn write_json(census: &mut Census, most: usize, out: &mut dyn Write) -> io::Result<()> {
    #[derive(serde::Serialize)]
    struct Worded<'a> {
        #[serde(flatten)]
        census: &'a Census,
        warnings: Vec<String>,
    }
    census.types.truncate(most);
    writeln!(out, "{}", serde_json::to_string_pretty(&Worded { census, warnings: warnings(census) })?)
}

/// Writes the answer, the first `most` holders, the totals and the first `most` groups.
pub fn write_text(census: &Census, most: usize, out: &mut dyn Write) -> io::Result<()> {
    let Tally { unreachable_bytes, unreachable_count, interior_bytes, interior_count, .. } = census.totals;
    let bound = match (census.approximate, census.reachability_complete) {
        (true, _) => "about ",
        (false, false) => "at most ",
        (false, true) => "",
    };
    let tables =
        holders::tables(&census.holdings, most).into_iter().flat_map(|it| [vec![String::new()], it].concat());
    for line in holders::opening(&census.holdings, census.pid).into_iter().chain(tables).chain(["".into()]) {
        writeln!(out, "{}", printable(&line))?;
    }
    if let Some(pid) = census.pid {
        writeln!(out, "Process:        {pid} ({})", printable(&census.command))?;
    }
    let partly = if census.heap_complete { "" } else { " (incomplete: see the warnings)" };
    let mark = if census.approximate { " (approximate)" } else { "" };
    writeln!(out, "In use:         {}{mark}{partly}", amount(census.totals.bytes, census.totals.count))?;
    // The garbage of a heap that moves is known only by its size.
    let knows_unreachable = !census.holdings.reading.leaves_out_malloc;
    if knows_unreachable {
        writeln!(out, "Unreachable:    {bound}{}", amount(unreachable_bytes, unreachable_count))?;
    }
    if interior_count > 0 {
        let amount = amount(interior_bytes, interior_count);
        writeln!(out, "Possibly lost:  {amount}, held only through pointers into the middle of a block")?;
    }
    if census.tcache_blocks.count > 0 {
        let amount = amount(census.tcache_blocks.bytes, census.tcache_blocks.count);
        writeln!(out, "Left out:       {amount}, malloc's own for the threads' tcaches")?;
    }
    let (shown, rest) = census.types.split_at(most.min(census.types.len()));
    for (rank, group) in shown.iter().enumerate() {
        let share = 100.0 * group.tally.bytes as f64 / census.totals.bytes as f64;
        let amount = amount(group.tally.bytes, group.tally.count);
        writeln!(out, "\n#{}  {amount} ({share:.1}%): {}", rank + 1, printable(&group.description))?;
        write_details(group, bound, out)?;
    }
    if !rest.is_empty() {
        let sum = |figure: fn(&Tally) -> u64| rest.iter().map(|group| figure(&group.tally)).sum();
        writeln!(
            out,
            "\nThe other {} groups hold {}{}. --max-entries shows more.",
            count(rest.len() as u64),
            amount(sum(|tally| tally.bytes), sum(|tally| tally.count)),
            if knows_unreachable {
                format!("; {bound}{} is unreachable", bytes(sum(|tally| tally.unreachable_bytes)))
            } else {
                String::new()
            },
        )?;
    }
    Ok(())
}

/// As the JSON has it.
fn name(source: &Source) -> String {
    serde_json::json!(source).as_str().unwrap_or_default().into()
}

fn write_details(group: &Group, bound: &str, out: &mut dyn Write) -> io::Result<()> {
    let tally = &group.tally;
    if tally.unreachable_count > 0 {
        let first =
            group.unreachable_examples.first().map(|at| format!(", such as {at:#x}")).unwrap_or_default();
        let amount = amount(tally.unreachable_bytes, tally.unreachable_count);
        writeln!(out, "    unreachable  {bound}{amount}{first}")?;
        // That nothing points to them goes without saying.
        for holder in group
            .lost_with
            .iter()
            .filter(|way| !way.chain.is_empty() || way.root != Source::Nothing)
            .take(HOLDERS)
        {
            let way = match (holder.root == Source::Nothing, holder.chain.is_empty()) {
                (true, _) => format!("behind lost {}", chain(holder.chain.iter())),
                (false, true) => format!("in {}", name(&holder.root)),
                (false, false) => format!("behind {} of {}", name(&holder.root), chain(holder.chain.iter())),
            };
            writeln!(out, "      of which   {} {way}", self::amount(holder.bytes, holder.count))?;
        }
    }
    let mut others = (tally.bytes - tally.unreachable_bytes, tally.count - tally.unreachable_count);
    for holder in group.holders.iter().take(HOLDERS) {
        let way = chain([&name(&holder.root)].into_iter().chain(&holder.chain));
        let interior = if holder.interior { " (interior pointer)" } else { "" };
        writeln!(out, "    held         {} by {way}{interior}", amount(holder.bytes, holder.count))?;
        others = (others.0 - holder.bytes, others.1 - holder.count);
    }
    if others.1 > 0 {
        writeln!(out, "    held         {} by other roots", amount(others.0, others.1))?;
    }
    let (plain, with_text): (Vec<_>, Vec<_>) =
        group.examples.iter().partition(|example| example.text.is_none());
    for example in with_text {
        let text = printable(example.text.as_deref().unwrap_or_default());
        writeln!(out, "    example      {:#x} \"{text}\"", example.address)?;
    }
    if !plain.is_empty() {
        let addresses: Vec<_> = plain.iter().map(|example| format!("{:#x}", example.address)).collect();
        writeln!(out, "    example      {}", addresses.join(" "))?;
    }
    Ok(())
}

fn chain<'a>(steps: impl Iterator<Item = &'a String>) -> String {
    let shorten = |step: &String| match step.floor_char_boundary(STEP_WIDTH) {
        cut if cut < step.len() => format!("{}...", &step[..cut]),
        _ => step.clone(),
    };
    printable(&steps.map(shorten).collect::<Vec<_>>().join(" -> ")).into_owned()
}

fn amount(size: u64, blocks: u64) -> String {
    format!("{} in {} block{}", bytes(size), count(blocks), if blocks == 1 { "" } else { "s" })
}
