//! The census as text.

use std::io::{self, Write};

use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};

use super::report::{Census, Group, Tally};

/// The longest step of a chain. JSON has the whole name.
const STEP_WIDTH: usize = 100;
const HOLDERS: usize = 3;

impl Census {
    /// Writes the totals and the first `most` groups.
    pub fn write_text(&self, most: usize, out: &mut dyn Write) -> io::Result<()> {
        let Tally { unreachable_bytes, unreachable_count, interior_bytes, interior_count, .. } = self.totals;
        let bound = match (self.approximate, self.reachability_complete) {
            (true, _) => "about ",
            (false, false) => "at most ",
            (false, true) => "",
        };
        if let Some(pid) = self.pid {
            writeln!(out, "Process:        {pid} ({})", printable(&self.command))?;
        }
        let partly = if self.heap_complete { "" } else { " (incomplete: see the warnings)" };
        let mark = if self.approximate { " (approximate)" } else { "" };
        writeln!(out, "In use:         {}{mark}{partly}", amount(self.totals.bytes, self.totals.count))?;
        writeln!(out, "Unreachable:    {bound}{}", amount(unreachable_bytes, unreachable_count))?;
        if interior_count > 0 {
            let amount = amount(interior_bytes, interior_count);
            writeln!(out, "Possibly lost:  {amount}, held only through pointers into the middle of a block")?;
        }
        if self.tcache_blocks.count > 0 {
            let amount = amount(self.tcache_blocks.bytes, self.tcache_blocks.count);
            writeln!(out, "Left out:       {amount}, malloc's own for the threads' tcaches")?;
        }
        let (shown, rest) = self.types.split_at(most.min(self.types.len()));
        for (rank, group) in shown.iter().enumerate() {
            let share = 100.0 * group.tally.bytes as f64 / self.totals.bytes as f64;
            let amount = amount(group.tally.bytes, group.tally.count);
            writeln!(out, "\n#{}  {amount} ({share:.1}%): {}", rank + 1, printable(&group.description))?;
            write_details(group, bound, out)?;
        }
        if !rest.is_empty() {
            let sum = |figure: fn(&Tally) -> u64| rest.iter().map(|group| figure(&group.tally)).sum();
            writeln!(
                out,
                "\nThe other {} groups hold {}; {bound}{} is unreachable. --max-entries shows more.",
                count(rest.len() as u64),
                amount(sum(|tally| tally.bytes), sum(|tally| tally.count)),
                bytes(sum(|tally| tally.unreachable_bytes)),
            )?;
        }
        Ok(())
    }
}

fn write_details(group: &Group, bound: &str, out: &mut dyn Write) -> io::Result<()> {
    let tally = &group.tally;
    if tally.unreachable_count > 0 {
        let first =
            group.unreachable_examples.first().map(|at| format!(", such as {at:#x}")).unwrap_or_default();
        let amount = amount(tally.unreachable_bytes, tally.unreachable_count);
        writeln!(out, "    unreachable  {bound}{amount}{first}")?;
        // That nothing points to them goes without saying.
        for holder in
            group.lost_with.iter().filter(|way| !way.chain.is_empty() || way.root != "nothing").take(HOLDERS)
        {
            let way = match (holder.root == "nothing", holder.chain.is_empty()) {
                (true, _) => format!("behind lost {}", chain(holder.chain.iter())),
                (false, true) => format!("in {}", holder.root),
                (false, false) => format!("behind {} of {}", holder.root, chain(holder.chain.iter())),
            };
            writeln!(out, "      of which   {} {way}", self::amount(holder.bytes, holder.count))?;
        }
    }
    let mut others = (tally.bytes - tally.unreachable_bytes, tally.count - tally.unreachable_count);
    for holder in group.holders.iter().take(HOLDERS) {
        let way = chain([&holder.root].into_iter().chain(&holder.chain));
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
