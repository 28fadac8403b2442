//! The one screen of `why`.

use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Cause, Kind, Profile, Verdict, service};

use super::lists::{lists, omissions};
use crate::kinds::Named;
use crate::listing::Listing;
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
    let growth = |ends: [u64; 2], per_second: f64| {
        let rate = (per_second > 0.0).then(|| format!(" ({})", rate(per_second)));
        format!("{} in {watched}{}", change(ends), rate.unwrap_or_default())
    };
    let resident = format!("{} resident, {}", bytes(end), growth([start, end], verdict.bytes_per_second));
    let (name, Some(cgroup)) = (&verdict.service.name, &verdict.service.cgroup) else {
        return format!("{}: {resident}.", verdict.service.name.as_ref().unwrap_or(&subject));
    };
    let limit = cgroup.end.limit_bytes.map(|it| format!(" of a limit of {}", bytes(it))).unwrap_or_default();
    let grown = Some(service::growth(cgroup.total())).filter(|it| *it >= 2 << 20).unwrap_or(0);
    let per_second = grown as f64 * 1000.0 / profile.method.capture.duration_ms.max(1) as f64;
    let charged = format!("{}{limit}, {}", bytes(cgroup.end.bytes), growth(cgroup.total(), per_second));
    let own = cgroup.end.of(Kind::Heaptrace);
    let charged = if own > cgroup.end.bytes / 20 {
        format!("{charged}; {} of it is heaptrace's own", bytes(own))
    } else {
        charged
    };
    match name {
        Some(name) => format!("{name}: {charged}."),
        None if shown_cgroup(verdict).is_some() => {
            format!("{subject}: {resident}. Its cgroup has {charged}.")
        }
        None => format!("{subject}: {resident}."),
    }
}

/// Of processes that were named, the cgroup is shown where it has more to tell than they do.
pub(crate) fn shown_cgroup(Verdict { service, .. }: &Verdict) -> Option<&service::Cgroup> {
    let has_more = || service.rank(0).parts.iter().any(|(kind, _)| *kind != Kind::Anonymous);
    service.cgroup.as_ref().filter(|_| service.name.is_some() || has_more())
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
    let listed = |listing: Listing| titled(&listing.title, listing.lines());
    let sections = [
        shown_cgroup(verdict).map(|it| MemoryTable::of_cgroup(it).lines()).unwrap_or_default(),
        Vec::from_iter(lists(verdict).into_iter().map(listed)).join(&String::new()),
        resident::tables(profile).iter().flat_map(MemoryTable::lines).collect(),
        holders::tables(&verdict.holdings, HOLDERS).join(&String::new()),
        titled("Code", code),
        titled("Next", verdict.next_steps.iter().map(|step| format!("  {step}")).collect()),
        [holders::omissions(&verdict.holdings.reading), omissions(verdict), remarks].concat(),
    ];
    sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .flat_map(|section| [vec![String::new()], section].concat())
        .collect()
}
