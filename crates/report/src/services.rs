//! The list of a host's services, from `why` with no target.

use std::io::{self, Write};
use std::time::Duration;

use heaptrace_profile::service::Summary;
use heaptrace_profile::text::printable;
use heaptrace_profile::units::{bytes, count};

use crate::kinds::Named;
use crate::table::change;
use crate::words::{share, time};
use crate::{Format, ReportOptions};

const SHOWN: usize = 15;

/// The most urgent service comes first.
pub fn write(
    all: &[Summary],
    elapsed: Duration,
    options: &ReportOptions,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (watched, is_json) = (elapsed.as_millis() as u64, options.format() == Format::Json);
    let most = options.max_entries.unwrap_or(if is_json { 0 } else { SHOWN });
    let (shown, rest) = all.split_at(if most == 0 { all.len() } else { most.min(all.len()) });
    let answer = all.first().map_or("heaptrace can see no other process.".into(), |it| answer(it, watched));
    if is_json {
        let list = serde_json::json!({ "duration_ms": watched, "summary": answer, "services": shown, "omitted_services": rest.len() });
        return writeln!(out, "{list:#}");
    }
    let sum = |figure: fn(&Summary) -> u64| all.iter().map(figure).sum::<u64>();
    let total = [sum(|it| it.start.bytes), sum(|it| it.end.bytes)];
    let row = |[total, working, limit, change, part, name]: [&str; 6]| {
        format!("{total:>10}  {working:>11}  {limit:>10}  {change:>11}  {part:<14}  {name}")
    };
    let mut lines = vec![
        format!(
            "The {} services of this host use {}, {} in {}.",
            count(all.len() as u64),
            bytes(total[1]),
            change(total),
            time(watched)
        ),
        answer,
        String::new(),
        row(["Total", "Working set", "Limit", "Change", "Mostly", "Service"]),
    ];
    for Summary { name, start, end, .. } in shown {
        let part = end.parts.iter().max_by_key(|(_, bytes)| **bytes).map_or("", |(kind, _)| kind.label());
        let limit = end.limit_bytes.map_or("none".into(), bytes);
        lines.push(row([
            &bytes(end.bytes),
            &bytes(end.working_set_bytes),
            &limit,
            &change([start.bytes, end.bytes]),
            part,
            name,
        ]));
    }
    let others = rest.iter().map(|it| it.end.bytes).sum();
    lines.extend(
        (!rest.is_empty()).then(|| format!("{:>10}  in {} more", bytes(others), count(rest.len() as u64))),
    );
    lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))
}

fn answer(first: &Summary, watched: u64) -> String {
    let limit = first.end.limit_bytes.filter(|_| first.is_near_limit());
    let reasons = [
        limit.map(|limit| {
            format!("is at {} of its limit of {}", share(first.end.working_set_bytes, limit), bytes(limit))
        }),
        (first.growth() > 0).then(|| format!("has grown by {} in {}", bytes(first.growth()), time(watched))),
        (first.kills > 0)
            .then(|| format!("has lost {} for lack of memory", crate::words::processes(first.kills))),
    ];
    let reasons = Vec::from_iter(reasons.into_iter().flatten()).join(" and ");
    let Summary { name, target, .. } = first;
    match limit.is_some() || first.growth() > 0 {
        true => format!("Examine {name}, which {reasons}: heaptrace why {target}"),
        false => format!(
            "None is near its limit, and no growth stood out. The largest is {name}: heaptrace why {target}"
        ),
    }
}
