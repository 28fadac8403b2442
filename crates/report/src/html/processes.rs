//! The page's table of processes, with every figure that can be chosen.

use foldhash::HashMap;
use heaptrace_profile::Profile;
use serde::Serialize;

use super::names::text;
use crate::weight::{self, Figures, METRICS};

const MOST: usize = 200;

#[derive(Serialize)]
pub struct Processes {
    process_count: usize,
    /// Those that matter most under any figure.
    processes: Vec<Row>,
    /// How many others there are, and their figures.
    other_processes: (usize, Figures),
}

/// Processes that had the same pid one after another have one row, since their stacks cannot be told apart.
#[derive(Serialize)]
struct Row {
    pid: u32,
    name: String,
    command: String,
    exited: bool,
    count: usize,
    figures: Figures,
}

impl Processes {
    pub fn new(profile: &Profile) -> Self {
        let (mut rows, mut by_pid) = (Vec::<Row>::new(), HashMap::<u32, usize>::default());
        for process in &profile.processes {
            let at = *by_pid.entry(process.pid).or_insert(rows.len());
            if at == rows.len() {
                let (name, command) = (text(&process.name), text(&process.command));
                rows.push(Row { pid: process.pid, name, command, exited: true, count: 0, figures: [0; 6] });
            }
            let (row, [a, b, c, d]) = (&mut rows[at], METRICS.map(|metric| process.totals.get(metric)));
            row.exited &= process.exited;
            row.count += 1;
            row.figures = weight::add(row.figures, [a, b, c, d, 0, 0]);
        }
        // Only the sites have the last two figures.
        for site in &profile.sites {
            let [.., at_peak, unreachable] = weight::figures(site);
            if let Some(row) = by_pid.get(&site.pid).map(|at| &mut rows[*at]) {
                row.figures = weight::add(row.figures, [0, 0, 0, 0, at_peak, unreachable]);
            }
        }
        weight::sort(&mut rows, |row| row.figures);
        let others = rows.split_off(rows.len().min(MOST));
        let figures = others.iter().map(|row| row.figures).fold(Figures::default(), weight::add);
        Self {
            process_count: profile.processes.len(),
            processes: rows,
            other_processes: (others.iter().map(|row| row.count).sum(), figures),
        }
    }
}
