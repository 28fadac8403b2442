//! The one screen of `why`, and its table of memory by kind.

use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Cause, MemoryChange, Metric, Profile, Verdict};

use super::ending;
use super::summary::{self, rate, signed, time};
use super::table::MemoryTable;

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

pub(super) fn table(memory: &MemoryChange) -> MemoryTable {
    let title = match memory.processes {
        several @ 2.. => format!("Resident memory, {} processes", count(several)),
        _ => "Resident memory".into(),
    };
    let mut table = MemoryTable::new(title, 32);
    table.add("Total", false, "", memory.total());
    for &kind in std::collections::BTreeSet::from_iter(memory.start.keys().chain(memory.end.keys())) {
        table.add(memory.label(kind), false, "", memory.of(kind));
    }
    table.remarks.extend(
        (memory.swapped_bytes > 0).then(|| format!("Another {} is in swap.", bytes(memory.swapped_bytes))),
    );
    table
        .remarks
        .extend((memory.processes > 1).then(|| "A page that the processes share counts once.".into()));
    table
}

/// Its size, what it is and who made it, and who called that.
pub(super) fn cause(cause: &Cause) -> (String, String, Option<String>) {
    let verb = if cause.first_touch { "first touched by" } else { "allocated by" };
    let processes = if cause.processes > 1 {
        format!(", in {}", summary::processes(cause.processes))
    } else {
        String::new()
    };
    (
        bytes(cause.bytes),
        format!("{}, {verb} {}{processes}", cause.kind.label().to_lowercase(), cause.caller),
        (!cause.callers.is_empty()).then(|| format!("under {}", cause.callers.join(", "))),
    )
}

/// All that follows the first two lines.
pub(super) fn lines(profile: &Profile, verdict: &Verdict) -> Vec<String> {
    let mut code = Vec::new();
    for (size, what, under) in verdict.causes.iter().map(cause) {
        code.push(format!("{size:>12}  {what}"));
        code.extend(under.map(|under| format!("{:14}{under}", "")));
    }
    let titled = |title: &str, lines: Vec<String>| {
        if lines.is_empty() { lines } else { [vec![title.into()], lines].concat() }
    };
    let mut remarks = [ending::remarks(profile), summary::warnings(profile), profile.notes.clone()].concat();
    remarks.extend(summary::cost(profile));
    let sections = [
        profile.memory.as_ref().map(|memory| table(memory).lines()).unwrap_or_default(),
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
