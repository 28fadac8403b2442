//! The table of resident memory by kind, for text and for the page.

use std::collections::BTreeSet;

use heaptrace_profile::service::Cgroup;
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Heap, Kind, MemoryChange, Metric};

use crate::kinds::{Named, label};
use crate::words::{share, signed};

pub struct MemoryTable {
    pub title: String,
    pub columns: [&'static str; 3],
    pub rows: Vec<Row>,
    /// The sentences under it.
    pub remarks: Vec<String>,
}

pub struct Row {
    /// It is a part of the row above.
    pub nested: bool,
    pub label: &'static str,
    pub cells: [String; 3],
}

type Heaps<'a> = &'a [(Heap, [u64; 2])];

impl MemoryTable {
    /// `mark` goes before the two sizes.
    pub fn of_change(memory: &MemoryChange, heaps: Heaps, mark: &str) -> Self {
        let size = |size| format!("{mark}{}", bytes(size));
        let cells = |[start, end]: [u64; 2]| [size(start), size(end), change([start, end])];
        Self::new(memory, heaps, ["start", "end", "change"], cells)
    }

    pub fn of_cgroup(cgroup: &Cgroup) -> Self {
        let (start, end) = (cgroup.start.parts.clone(), cgroup.end.parts.clone());
        let mut table = Self::of_change(&MemoryChange { start, end, ..MemoryChange::default() }, &[], "");
        let [start, end] = cgroup.total();
        // The kernel's total is not of the same instant as its parts.
        table.rows[0].cells = [bytes(start), bytes(end), change([start, end])];
        Self { title: "Charged to the cgroup".into(), ..table }
    }

    pub fn of_end(memory: &MemoryChange, heaps: Heaps) -> Self {
        let cells = |[_, end]: [u64; 2]| [bytes(end), share(end, memory.total()[1]), String::new()];
        Self::new(memory, heaps, ["size", "share", ""], cells)
    }

    fn new(
        memory: &MemoryChange,
        heaps: Heaps,
        columns: [&'static str; 3],
        cells: impl Fn([u64; 2]) -> [String; 3],
    ) -> Self {
        let row = |label, nested, figures| Row { nested, label, cells: cells(figures) };
        let mut rows = vec![row("Total", false, memory.total())];
        for &kind in BTreeSet::from_iter(memory.start.keys().chain(memory.end.keys())) {
            rows.push(row(label(memory, kind), false, memory.of(kind)));
            if kind == Kind::RuntimeHeap {
                rows.extend(heaps.iter().map(|(heap, figures)| row(heap.label(), true, *figures)));
            }
        }
        let (mut title, mut remarks) = (String::from("Resident memory"), Vec::new());
        if memory.swapped_bytes > 0 {
            remarks.push(format!("Another {} is in swap.", bytes(memory.swapped_bytes)));
        }
        if memory.processes > 1 {
            title += &format!(", {} processes", count(memory.processes));
            remarks.push("A page that the processes share counts once.".into());
        }
        Self { title, columns, rows, remarks }
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |label: &str, [a, b, c]: [&str; 3]| format!("{label:<32}{a:>13}{b:>13}{c:>13}");
        let rows = self.rows.iter().map(|Row { nested, label, cells }| {
            let indent = if *nested { "    " } else { "  " };
            line(&format!("{indent}{label}"), cells.each_ref().map(String::as_str))
        });
        [line(&self.title, self.columns)].into_iter().chain(rows).chain(self.remarks.clone()).collect()
    }
}

/// `+1.5 MiB`.
pub fn change([start, end]: [u64; 2]) -> String {
    signed(Metric::LiveBytes, (end as i64).wrapping_sub(start as i64))
}
