//! Arena statistics as text.

use std::io::{self, Write};

use heaptrace_profile::arenas::{Jemalloc, Statistics};
use heaptrace_profile::reading::{Area, Backing, Split};
use heaptrace_profile::text::printable;
use heaptrace_profile::units::{self, bytes, count, counted};

use super::Report;
use crate::table::{MemoryTable, change};

impl Report {
    /// The fifteen lines, and unless `brief` all the rest.
    pub fn write_text(&self, in_kib: bool, brief: bool, out: &mut dyn Write) -> io::Result<()> {
        let statistics = &*self.statistics;
        let mut lines = fifteen_lines(statistics, in_kib);
        if let Some(jemalloc) = &statistics.jemalloc {
            lines.truncate(8);
            lines[3] = format!("{:<16}jemalloc {}", "Allocator:", jemalloc.releases);
        }
        if !brief {
            let mut sections = match &statistics.jemalloc {
                Some(jemalloc) => vec![jemalloc_table(jemalloc)],
                None => vec![arena_table(statistics), size_table(statistics)],
            };
            sections.extend(statistics.resident.is_some().then(|| self.resident_memory()));
            sections.extend([remarks(statistics), self.verdict().lines()]);
            for section in sections.into_iter().filter(|section| !section.is_empty()) {
                lines.push(String::new());
                lines.extend(section);
            }
        }
        write_lines(&lines, out)
    }

    fn resident_memory(&self) -> Vec<String> {
        let heaps =
            Vec::from_iter(self.statistics.runtime_heaps.iter().map(|(heap, size)| (*heap, [*size; 2])));
        let mut lines = MemoryTable::of_end(&self.readings().1, &heaps).lines();
        lines.push("Largest outside malloc".into());
        for area in self.largest_areas() {
            lines.push(format!("{:>11}  {}", bytes(area.bytes), name(&area)));
        }
        lines
    }

    /// A row of the table that follows the first reading, under its heading if it is the first row.
    /// `with_pid` is for a table that several processes share.
    pub fn write_row(&self, with_heading: bool, with_pid: bool, out: &mut dyn Write) -> io::Result<()> {
        let row = |time: &str, cells: [String; 4]| {
            format!("{time:>7}{}", cells.map(|cell| format!("  {cell:>23}")).concat())
        };
        let pid_cell = |text: &str| if with_pid { format!("{text:>7}  ") } else { String::new() };
        let mut lines = Vec::new();
        if with_heading {
            let heading = ["Resident (change)", "In use", "Held free", "Outside malloc"];
            lines.extend([String::new(), pid_cell("Pid") + &row("Time", heading.map(String::from))]);
        }
        let time = units::duration(self.elapsed());
        let mut line = match self.splits() {
            Some(splits) => {
                let parts: [fn(&Split) -> u64; 4] =
                    [|it| it.bytes, |it| it.in_use_bytes, |it| it.held_free_bytes, Split::outside_bytes];
                let cell = |sizes: [u64; 2]| format!("{} ({})", bytes(sizes[1]), change(sizes));
                row(&time, parts.map(|part| cell(splits.map(part))))
            }
            None => {
                let (used, avail) = (bytes(self.statistics.used_bytes), bytes(self.statistics.avail_bytes));
                format!("{time:>7}  resident memory is not known; malloc has {used} used and {avail} free")
            }
        };
        if !self.statistics.exact {
            line += "  approximate";
        }
        lines.push(pid_cell(&self.statistics.pid.unwrap_or_default().to_string()) + &line);
        write_lines(&lines, out)
    }

    /// What ends the table.
    pub fn write_conclusion(&self, with_pid: bool, out: &mut dyn Write) -> io::Result<()> {
        let Statistics { pid, command, .. } = &*self.statistics;
        let mut lines = vec![String::new()];
        lines.extend(pid.filter(|_| with_pid).map(|pid| format!("Process {pid} ({command})")));
        for grown in &self.grown_areas() {
            lines.push(format!("Grew by {}, outside malloc: {}", bytes(grown.bytes), name(grown)));
        }
        lines.extend(self.verdict().lines());
        write_lines(&lines, out)
    }
}

/// All text goes through here, so no name can drive the terminal.
fn write_lines(lines: &[String], out: &mut dyn Write) -> io::Result<()> {
    lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line.trim_end())))
}

fn fifteen_lines(statistics: &Statistics, in_kib: bool) -> Vec<String> {
    let size = |bytes: u64| if in_kib { format!("{:.1}K", bytes as f64 / 1024.0) } else { bytes.to_string() };
    let mark = |value: String| if statistics.exact { value } else { value + " (approximate)" };
    let info = &statistics.mallinfo;
    let used = 100.0 * statistics.used_bytes as f64 / statistics.total_bytes.max(1) as f64;
    let lines = [
        ("Process cmd:", statistics.command.clone()),
        ("Process pid:", statistics.pid.map_or("unknown".into(), |pid| pid.to_string())),
        ("Threads:", statistics.threads.to_string()),
        ("Arenas:", statistics.arenas.len().to_string()),
        ("Total memory:", mark(size(statistics.total_bytes))),
        ("Avail memory:", mark(size(statistics.avail_bytes))),
        ("Used memory:", mark(size(statistics.used_bytes))),
        ("Used memory%:", mark(format!("{used:.2}%"))),
        ("Free chunks:", mark(info.ordblks.to_string())),
        ("Fastbin chunks:", mark(info.smblks.to_string())),
        ("Fastbin memory:", mark(size(info.fsmblks))),
        ("Mmapped chunks:", info.hblks.to_string()),
        ("Mmapped memory:", size(info.hblkhd)),
        ("Trim threshold:", size(statistics.trim_threshold)),
        ("Mmap threshold:", size(statistics.mmap_threshold)),
    ];
    lines.iter().map(|(label, value)| format!("{label:<16}{value}")).collect()
}

/// Right-aligns each column to its widest cell.
fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}")).collect::<Vec<_>>().join("  ")
    };
    rows.iter().map(line).collect()
}

fn arena_table(statistics: &Statistics) -> Vec<String> {
    let heading =
        ["Arena", "Threads", "Size", "Used", "Free", "Chunks", "Top", "Resident", "Free resident", ""];
    let rows = statistics.arenas.iter().enumerate().map(|(index, arena)| {
        [
            if index == 0 { "main".into() } else { index.to_string() },
            arena.threads.map_or("-".into(), count),
            bytes(arena.system_bytes),
            bytes(arena.used_bytes),
            bytes(arena.free_bytes),
            count(arena.free_chunks + arena.fast_chunks),
            bytes(arena.top_bytes),
            arena.resident_bytes.map_or("-".into(), bytes),
            arena.free_resident_bytes.map_or("-".into(), bytes),
            if arena.exact { String::new() } else { "approximate".into() },
        ]
    });
    let mut lines = table(heading, rows);
    lines.push(match &statistics.tcache {
        Some(cache) => format!(
            "Tcache: {}{} in {} of {}. It is free, but counts as used above.",
            if cache.exact { "" } else { "about " },
            bytes(cache.bytes),
            counted(cache.chunks, "chunk"),
            counted(cache.threads as u64, "thread")
        ),
        None => "Tcache: none found.".into(),
    });
    lines.push(format!("Releasable top: {}", bytes(statistics.releasable_top_bytes)));
    lines
}

fn jemalloc_table(jemalloc: &Jemalloc) -> Vec<String> {
    let free = [
        ("Slab waste", jemalloc.slab_waste_bytes),
        ("Dirty", jemalloc.dirty_bytes),
        ("Muzzy", jemalloc.muzzy_bytes),
        ("Retained", jemalloc.retained_bytes),
    ];
    let rows = free.into_iter().zip(jemalloc.free_resident_bytes);
    let rows = rows.map(|((label, size), resident)| [label.into(), bytes(size), bytes(resident)]);
    table(["Free", "Size", "Resident"], rows)
}

fn size_table(statistics: &Statistics) -> Vec<String> {
    if statistics.free_by_size.is_empty() {
        return Vec::new();
    }
    let rows = statistics.free_by_size.iter().map(|it| [bytes(it.up_to), count(it.chunks), bytes(it.bytes)]);
    table(["Free chunks up to", "Count", "Memory"], rows)
}

fn name(outside: &Area) -> String {
    let range = format!("{:#x}-{:#x}", outside.start, outside.end);
    match (outside.backing, &*outside.name) {
        (Backing::File, name) => name.into(),
        (Backing::Stack, "") => format!("a thread's stack at {range}"),
        (Backing::Anonymous, "") => format!("anonymous memory at {range}"),
        (_, name) => format!("{name} at {range}"),
    }
}

fn remarks(statistics: &Statistics) -> Vec<String> {
    let doubts = statistics.doubts.iter().map(|doubt| format!("Approximate: {doubt}"));
    let mut lines: Vec<String> =
        doubts.chain(statistics.notes.iter().map(|note| format!("Note: {note}"))).collect();
    match statistics.pauses_ms[..] {
        [] => {}
        [pause] => lines.push(format!("The process was stopped for {pause:.1} ms.")),
        ref pauses => {
            let (stops, total) = (pauses.len(), pauses.iter().sum::<f64>());
            lines.push(format!("The process was stopped {stops} times, for {total:.1} ms in all."));
        }
    }
    lines
}
