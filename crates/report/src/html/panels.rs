//! The charts and titled tables that the script draws without knowing their subject. They make up the page of `why`.

use std::ops::RangeInclusive;

use heaptrace_profile::holders::Holdings;
use heaptrace_profile::{Cause, Kind, Profile, Verdict};
use serde::Serialize;

use super::chart::Chart;
use super::names::{sentence, text};
use crate::kinds::Named;
use crate::listing::{Entry, Listing};
use crate::table::MemoryTable;
use crate::{holders, resident, verdict};

/// Beyond the first few, only the holders that have a part worth looking at are listed.
const HOLDERS: RangeInclusive<usize> = 3..=10;
const NOTABLE_BYTES: u64 = 1 << 20;
const NOTABLE_PART: u64 = 50;

/// A strip of the page: a chart, tables, or both side by side.
#[derive(Serialize)]
pub struct Panel {
    /// Its element's id.
    id: &'static str,
    chart: Option<Chart>,
    tables: Vec<Table>,
}

#[derive(Default, Serialize)]
struct Table {
    title: String,
    /// What it shows, for a newcomer.
    about: &'static str,
    /// The headings of the figures.
    columns: Vec<&'static str>,
    /// The figures come before the labels, which are long.
    figures_first: bool,
    rows: Vec<Row>,
    /// The sentences under it.
    remarks: Vec<String>,
}

#[derive(Default, Serialize)]
struct Row {
    label: String,
    /// A second line.
    detail: Option<String>,
    /// It is a part of the row above.
    nested: bool,
    figures: Vec<String>,
    /// What finds its stacks, if the page has them.
    query: Option<String>,
}

/// In the page's order. Those with nothing to show are left out.
pub fn panels(profile: &Profile) -> Vec<Panel> {
    let memory = resident::tables(profile).into_iter().map(Table::from);
    let mut panels = vec![Panel::new("resident", Chart::of_resident_memory(profile), memory)];
    if let Some(verdict) = &profile.verdict {
        let (cgroup, omissions) = (verdict::shown_cgroup(verdict), verdict::omissions(verdict));
        let caption = "This is what the cgroup's limit counts.".to_owned();
        let chart = cgroup.and_then(|it| {
            Chart::new("The cgroup's charge by kind", &it.history.points, Kind::label, caption)
        });
        let lists = verdict::lists(verdict).into_iter().map(Table::from);
        let missing = Table { title: "Not read".into(), remarks: omissions, ..Table::default() };
        let charge = Panel::new("cgroup", chart, cgroup.map(MemoryTable::of_cgroup).map(Table::from));
        panels.splice(..0, [charge, Panel::new("parts", None, lists.chain([missing]))]);
        panels.extend([
            Panel::new("holders", None, holders(&verdict.holdings)),
            Panel::new("code", None, [code(verdict)]),
            Panel::new("next", None, [next_steps(verdict)]),
        ]);
    }
    panels.retain(|panel| panel.chart.is_some() || !panel.tables.is_empty());
    panels
}

impl Panel {
    fn new(id: &'static str, chart: Option<Chart>, tables: impl IntoIterator<Item = Table>) -> Self {
        let tables = tables.into_iter().filter(|table| !table.rows.is_empty() || !table.remarks.is_empty());
        Self { id, chart, tables: tables.map(Table::printable).collect() }
    }
}

impl Table {
    fn printable(mut self) -> Self {
        self.remarks.iter_mut().chain([&mut self.title]).for_each(|it| *it = text(it));
        for row in &mut self.rows {
            row.detail.iter_mut().chain([&mut row.label]).for_each(|it| *it = sentence(it));
            row.query = row.query.as_deref().map(text);
        }
        self
    }
}

impl From<MemoryTable> for Table {
    fn from(table: MemoryTable) -> Self {
        let rows = table.rows.into_iter().map(|row| Row {
            label: row.label.into(),
            nested: row.nested,
            figures: row.cells.into(),
            ..Row::default()
        });
        let (title, columns, remarks) = (table.title, table.columns.into(), table.remarks);
        Self { title, columns, rows: rows.collect(), remarks, ..Self::default() }
    }
}

impl From<Listing> for Table {
    fn from(Listing { title, about, is_of_counts, entries, remarks }: Listing) -> Self {
        let mut columns = vec![if is_of_counts { "count" } else { "size" }];
        let has_change = entries.iter().any(|entry| entry.change.is_some());
        columns.extend(has_change.then_some("change"));
        let row = |Entry { figure, change, what, detail }| {
            let figures = [figure].into_iter().chain(has_change.then(|| change.unwrap_or_default()));
            Row { label: what, detail, figures: figures.collect(), ..Row::default() }
        };
        Self {
            title,
            about,
            columns,
            figures_first: true,
            rows: entries.into_iter().map(row).collect(),
            remarks,
        }
    }
}

fn holders(holdings: &Holdings) -> impl Iterator<Item = Table> {
    let least = NOTABLE_BYTES.max(holdings.reading.heap_bytes / NOTABLE_PART);
    let last = holdings.holders.iter().take(*HOLDERS.end()).rposition(|it| it.amount.bytes >= least);
    let most = last.map_or(0, |at| at + 1).max(*HOLDERS.start());
    holders::listings(holdings, most).into_iter().map(Table::from)
}

fn code(verdict: &Verdict) -> Table {
    let row = |cause: &Cause| {
        let (size, label, detail) = verdict::cause(cause);
        Row { label, detail, nested: false, figures: vec![size], query: Some(cause.caller.clone()) }
    };
    Table {
        title: "Code".into(),
        about: "The lines that took this memory, each with the functions that called it.",
        columns: vec!["size"],
        figures_first: true,
        rows: verdict.causes.iter().map(row).collect(),
        remarks: Vec::new(),
    }
}

fn next_steps(verdict: &Verdict) -> Table {
    Table { title: "Next steps".into(), remarks: verdict.next_steps.clone(), ..Table::default() }
}
