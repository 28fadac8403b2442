//! The lists of what is behind the parts of a service, for text and for the page.

use heaptrace_profile::service::{Files, Population, growth};
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Kind, Verdict};

use super::service::{describe, omission, owner, state};
use crate::table::change;

const SHOWN: usize = 4;
/// Less is not worth a line.
const LEAST: u64 = 1 << 20;

/// Each row has a figure, its change, and what it is.
pub struct List {
    pub title: &'static str,
    pub rows: Vec<[String; 3]>,
}

pub fn lists(verdict: &Verdict) -> Vec<List> {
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
    let all: [(_, Vec<_>); 5] = [
        ("Files in the page cache", cache),
        ("Files in tmpfs", tmpfs),
        ("Sockets and pipes", sockets.collect()),
        ("Processes", populations(&service.processes, "started by", verdict.kind == Kind::Processes)),
        ("Threads", populations(&service.threads, "in", false)),
    ];
    let list = |(title, rows): (_, Vec<_>)| List { title, rows: rows.into_iter().take(SHOWN).collect() };
    all.into_iter().map(list).filter(|it| !it.rows.is_empty()).collect()
}

/// What could not be read, as far as it matters: without a cgroup, other notes already tell of a lack of permission.
pub fn omissions(verdict: &Verdict) -> Vec<String> {
    let service = &verdict.service;
    let matters = service.cgroup.is_some() || service.name.is_some() || verdict.kind == Kind::Sockets;
    service.incomplete.iter().map(omission).filter(|it| matters && !verdict.summary.contains(it)).collect()
}
