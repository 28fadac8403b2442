//! The one screen of `why`.

use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Cause, Profile, Verdict};

use crate::kinds::Named;
use crate::table::{MemoryTable, change};
use crate::words::{self, rate, time};
use crate::{holders, resident};

const HOLDERS: usize = 3;

/// How much there is, and how fast it grows.
pub fn headline(profile: &Profile, verdict: &Verdict) -> String {
    let memory = profile.memory.clone().unwrap_or_default();
    let ([start, end], watched) = (memory.total(), time(profile.method.capture.duration_ms));
    let subject = match (profile.processes.iter().min_by_key(|it| it.pid != verdict.pid), memory.processes) {
        (Some(first), others @ 2..) => {
            format!("{} (pid {}) and {} more", first.name, first.pid, count(others - 1))
        }
        (Some(only), _) => format!("{} (pid {})", only.name, only.pid),
        (None, _) => "heaptrace".into(),
    };
    let rate = (verdict.bytes_per_second > 0.0).then(|| format!(" ({})", rate(verdict.bytes_per_second)));
    format!(
        "{subject}: {} resident, {} in {watched}{}.",
        bytes(end),
        change([start, end]),
        rate.unwrap_or_default()
    )
}

/// Its size, what it is and who made it, and who called that.
pub fn cause(cause: &Cause) -> (String, String, Option<String>) {
    (
        format!("{}{}", if cause.is_estimate { "~" } else { "" }, bytes(cause.bytes)),
        format!("{}, {}", cause.kind.label().to_lowercase(), author(cause)),
        (!cause.callers.is_empty()).then(|| format!("under {}", cause.callers.join(", "))),
    )
}

/// `allocated by leak at app.c:12, in 3 processes`.
pub(super) fn author(cause: &Cause) -> String {
    let verb = if cause.first_touch { "first touched" } else { "allocated" };
    let many = (cause.processes > 1).then(|| format!(", in {}", words::processes(cause.processes)));
    format!("{verb} by {}{}", cause.caller, many.unwrap_or_default())
}

/// All that follows the first two lines.
pub fn lines(profile: &Profile, verdict: &Verdict, remarks: Vec<String>) -> Vec<String> {
    let mut code = Vec::new();
    for (size, what, under) in verdict.causes.iter().map(cause) {
        code.push(format!("{size:>12}  {what}"));
        code.extend(under.map(|under| format!("{:14}{under}", "")));
    }
    let titled = |title: &str, lines: Vec<String>| {
        if lines.is_empty() { lines } else { [vec![title.into()], lines].concat() }
    };
    let sections = [
        resident::tables(profile).iter().flat_map(MemoryTable::lines).collect(),
        holders::tables(&verdict.holdings, HOLDERS).join(&String::new()),
        titled("Code", code),
        titled("Next", verdict.next_steps.iter().map(|step| format!("  {step}")).collect()),
        [holders::omissions(&verdict.holdings.reading), remarks].concat(),
    ];
    sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .flat_map(|section| [vec![String::new()], section].concat())
        .collect()
}
