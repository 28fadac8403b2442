//! The short tables that a profile's history gives.

use heaptrace_profile::units::{bytes, counted};
use heaptrace_profile::{Highlight, Profile, Site};

use crate::words::{about, caller, rate, time};

#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Growth,
    Peak,
    Temporary,
}

/// A heading, and under it each figure with its caller, in words and as found.
pub struct Finding {
    pub topic: Topic,
    pub title: String,
    pub rows: Vec<(String, String, Highlight)>,
}

/// What the history shows: who still grows, who made the peak, and who frees at once.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let about = about(profile);
    let finding = |topic, title: String, highlights: &[Highlight], figure: &dyn Fn(f64) -> String| {
        let row = |highlight: &Highlight| {
            let is_of_several = |site: &Site| {
                !site.by_process.is_empty() && site.frames.get(site.caller) == highlight.caller.as_ref()
            };
            let pid = if profile.processes.len() > 1
                && !profile.sites.iter().chain(&profile.view.peak_sites).any(is_of_several)
            {
                format!(" [{}]", highlight.pid)
            } else {
                String::new()
            };
            let name = caller(highlight.caller.as_deref()) + &pid;
            (format!("{about}{}", figure(highlight.value)), name, highlight.clone())
        };
        Finding { topic, title, rows: highlights.iter().map(row).collect() }
    };
    let highlights = &profile.view.highlights;
    let mut found = vec![
        finding(Topic::Growth, "Still growing at the end".into(), &highlights.growing, &rate),
        finding(Topic::Growth, "Grew until exit".into(), &highlights.grew, &rate),
    ];
    if let Some(peak) = profile.peak {
        let is_passed = profile.totals.live_bytes > Some(peak.bytes);
        let without = if is_passed { ", without what had exited by then" } else { "" };
        let title = format!("Peak: {about}{} after {}{without}", bytes(peak.bytes), time(peak.at_ms));
        found.push(finding(Topic::Peak, title, &highlights.peak, &|held| bytes(held as u64)));
    }
    found.push(finding(Topic::Temporary, "Freed at once".into(), &highlights.temporary, &|blocks| {
        counted(blocks as u64, "block")
    }));
    found.retain(|finding| !finding.rows.is_empty());
    found
}
