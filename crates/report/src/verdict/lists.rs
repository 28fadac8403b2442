//! The lists of what is behind the parts of a service, for text and for the page.

use heaptrace_profile::service::{Files, Population, growth};
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Kind, Verdict};

use super::service::{describe, omission, owner, state};
use crate::listing::{Entry, Listing};
use crate::table::change;

const SHOWN: usize = 4;
/// Less is not worth a line.
const LEAST: u64 = 1 << 20;

pub fn lists(verdict: &Verdict) -> Vec<Listing> {
    let service = &verdict.service;
    let files = |all: &[Files]| {
        let row = |it: &Files| {
            let mark = if it.is_size {
                "<"
            } else if it.is_estimate {
                "~"
            } else {
                ""
            };
            [format!("{mark}{}", bytes(it.bytes)), change([0, it.growth_bytes]), describe(it)]
        };
        all.iter().filter(|it| it.bytes >= LEAST).map(row).collect()
    };
    let sockets =
        service.sockets.iter().filter(|it| it.bytes[1] >= LEAST || growth(it.count) >= 10).map(|it| {
            let mut states = Vec::from_iter(&it.states);
            states.sort_by_key(|(_, it)| std::cmp::Reverse(it.count));
            let states = Vec::from_iter(states.into_iter().take(SHOWN).map(state)).join("; ");
            [format!("~{}", bytes(it.bytes[1])), change(it.bytes), format!("{}: {states}", owner(&it.owner))]
        });
    let populations = |all: &[Population], link: &str, is_wanted: bool| {
        let row = |it: &Population| {
            let parent =
                it.started_by.as_ref().map(|it| format!(", {link} {}", owner(it))).unwrap_or_default();
            [
                count(it.count[1]),
                format!("{:+}", (it.count[1] as i64).wrapping_sub(it.count[0] as i64)),
                format!("{}{parent}", it.name),
            ]
        };
        all.iter().filter(|it| is_wanted || it.gain() >= 10).map(row).collect()
    };
    let (cache, tmpfs) =
        service.cgroup.as_ref().map(|it| (files(&it.page_cache), files(&it.tmpfs))).unwrap_or_default();
    let all: [(_, _, Vec<_>); 5] = [
        (
            "Files in the page cache",
            "What the kernel keeps in memory of files that the service has read or written.",
            cache,
        ),
        ("Files in tmpfs", "These files are on no disk, and stay in memory until they are removed.", tmpfs),
        (
            "Sockets and pipes",
            "The kernel's memory for each process's connections, with what waits in them.",
            sockets.collect(),
        ),
        (
            "Processes",
            "How many there are of each program.",
            populations(&service.processes, "started by", verdict.kind == Kind::Processes),
        ),
        ("Threads", "How many there are of each name.", populations(&service.threads, "in", false)),
    ];
    let entry =
        |[figure, change, what]: [String; 3]| Entry { figure, change: Some(change), what, detail: None };
    let listing = |(title, about, rows): (&str, _, Vec<_>)| Listing {
        title: title.into(),
        about,
        is_of_counts: ["Processes", "Threads"].contains(&title),
        remarks: Vec::from_iter(
            (rows.len() > SHOWN).then(|| format!("The JSON report has {} more.", rows.len() - SHOWN)),
        ),
        entries: rows.into_iter().take(SHOWN).map(entry).collect(),
    };
    all.into_iter().map(listing).filter(|it| !it.is_empty()).collect()
}

/// What could not be read, as far as it matters: without a cgroup, other notes already tell of a lack of permission.
pub fn omissions(verdict: &Verdict) -> Vec<String> {
    let service = &verdict.service;
    let matters = service.cgroup.is_some() || service.name.is_some() || verdict.kind == Kind::Sockets;
    service.incomplete.iter().map(omission).filter(|it| matters && !verdict.summary.contains(it)).collect()
}
