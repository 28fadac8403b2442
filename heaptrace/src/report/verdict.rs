//! The one screen of `why`, and its table of memory by kind.

use super::ending;
use super::summary::{self, rate, signed, time};
use crate::model::{Kind, MemoryChange, Metric, Profile, Verdict};
use crate::units::{bytes, count};

/// How much there is, and how fast it grows.
pub(super) fn headline(profile: &Profile, verdict: &Verdict) -> String {
    let memory = profile.memory.clone().unwrap_or_default();
    let ([start, end], watched) = (memory.total(), time(profile.capture.duration_ms));
    let subject = match (profile.processes.iter().min_by_key(|it| it.pid != verdict.pid), memory.processes) {
        (Some(first), others @ 2..) => {
            format!("{} (pid {}) and {} more", first.name, first.pid, count(others - 1))
        }
        (Some(only), _) => format!("{} (pid {})", only.name, only.pid),
        (None, _) => "heaptrace".into(),
    };
    let change = match signed(Metric::LiveBytes, (end as i64).wrapping_sub(start as i64)) {
        change if verdict.bytes_per_second > 0.0 => {
            format!("{change} in {watched} ({})", rate(verdict.bytes_per_second))
        }
        change => format!("{change} in {watched}"),
    };
    format!("{subject}: {} resident, {change}.", bytes(end))
}

pub(super) fn table(memory: &MemoryChange) -> Vec<String> {
    let row = |label: &str, cells: [String; 3]| {
        format!("{label:<32}{}", cells.map(|cell| format!("{cell:>13}")).concat())
    };
    let figures = |label: &str, [start, end]: [u64; 2]| {
        row(
            &format!("  {label}"),
            [bytes(start), bytes(end), signed(Metric::LiveBytes, (end as i64).wrapping_sub(start as i64))],
        )
    };
    let title = match memory.processes {
        several @ 2.. => format!("Resident memory, {} processes", count(several)),
        _ => "Resident memory".into(),
    };
    let mut lines =
        vec![row(&title, ["start", "end", "change"].map(String::from)), figures("Total", memory.total())];
    for &kind in std::collections::BTreeSet::from_iter(memory.start.keys().chain(memory.end.keys())) {
        let label = if kind == Kind::InUse && memory.unsplit { "Heap, in use or free" } else { kind.label() };
        lines.push(figures(label, memory.of(kind)));
    }
    lines.extend(
        (memory.swapped_bytes > 0).then(|| format!("Another {} is in swap.", bytes(memory.swapped_bytes))),
    );
    lines.extend((memory.processes > 1).then(|| "A page that the processes share counts once.".into()));
    lines
}

/// All that follows the first two lines.
pub(super) fn lines(profile: &Profile, verdict: &Verdict) -> Vec<String> {
    let mut code = Vec::new();
    for cause in &verdict.causes {
        let verb = if cause.first_touch { "first touched by" } else { "allocated by" };
        let processes = if cause.processes > 1 {
            format!(", in {}", summary::processes(cause.processes))
        } else {
            String::new()
        };
        code.push(format!(
            "{:>12}  {}, {verb} {}{processes}",
            bytes(cause.bytes),
            cause.kind.label().to_lowercase(),
            cause.caller
        ));
        code.extend(
            (!cause.callers.is_empty()).then(|| format!("{:14}under {}", "", cause.callers.join(", "))),
        );
    }
    let titled = |title: &str, lines: Vec<String>| {
        if lines.is_empty() { lines } else { [vec![title.into()], lines].concat() }
    };
    let mut remarks = [ending::remarks(profile), summary::warnings(profile), profile.notes.clone()].concat();
    remarks.extend(
        profile
            .overhead
            .as_ref()
            .map(|it| format!("Watching cost the target about {:.1}% of one CPU.", it.percent)),
    );
    let sections = [
        profile.memory.as_ref().map(table).unwrap_or_default(),
        titled("Code", code),
        titled("Next", verdict.next_steps.iter().map(|step| format!("  {step}")).collect()),
        remarks,
    ];
    sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .flat_map(|section| [vec![String::new()], section].concat())
        .collect()
}
