//! A table of resident memory at the start and the end, for text and for the page.

use heaptrace_profile::Metric;
use heaptrace_profile::units::bytes;
use serde::Serialize;

use super::summary::signed;

#[derive(Serialize)]
pub struct MemoryTable {
    title: String,
    rows: Vec<Row>,
    /// The sentences under it.
    pub remarks: Vec<String>,
    #[serde(skip)]
    label_width: usize,
}

#[derive(Serialize)]
struct Row {
    /// It is a part of the row above.
    nested: bool,
    label: &'static str,
    cells: [String; 3],
}

impl MemoryTable {
    pub fn new(title: String, label_width: usize) -> Self {
        Self { title, rows: Vec::new(), remarks: Vec::new(), label_width }
    }

    /// `mark` goes before the two sizes.
    pub fn add(&mut self, label: &'static str, nested: bool, mark: &str, [start, end]: [u64; 2]) {
        let size = |size| format!("{mark}{}", bytes(size));
        let change = signed(Metric::LiveBytes, (end as i64).wrapping_sub(start as i64));
        self.rows.push(Row { nested, label, cells: [size(start), size(end), change] });
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |label: &str, [start, end, change]: [&str; 3]| {
            format!("{label:<width$}{start:>13}{end:>13}{change:>13}", width = self.label_width)
        };
        let rows = self.rows.iter().map(|Row { nested, label, cells }| {
            let indent = if *nested { "    " } else { "  " };
            line(&format!("{indent}{label}"), cells.each_ref().map(String::as_str))
        });
        let heading = line(&self.title, ["start", "end", "change"]);
        [heading].into_iter().chain(rows).chain(self.remarks.iter().cloned()).collect()
    }
}
