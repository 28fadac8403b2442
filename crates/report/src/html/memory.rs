//! The page's part on resident memory, and the verdict of `why`.

use std::collections::BTreeSet;

use heaptrace_profile::{Kind, MemoryHistory, Profile, Verdict};
use serde::Serialize;

use super::names::{sentence, text};
use crate::kinds::{Named, label};
use crate::summary::{counted, processes};
use crate::table::MemoryTable;
use crate::{resident, verdict};

#[derive(Serialize)]
pub struct Memory {
    /// The answer is about it, so it comes before the sites.
    leads: bool,
    tables: Vec<MemoryTable>,
    chart: Option<Chart>,
    verdict: Option<VerdictCard>,
}

#[derive(Serialize)]
struct Chart {
    times_ms: Vec<u64>,
    /// A kind, its name, and its bytes at each time.
    bands: Vec<(Kind, &'static str, Vec<u64>)>,
    caption: String,
}

#[derive(Serialize)]
struct VerdictCard {
    kind: Kind,
    label: &'static str,
    /// The size, what and who, and the callers of that.
    causes: Vec<(String, String, Option<String>)>,
    next_steps: Vec<String>,
}

impl Memory {
    pub fn new(profile: &Profile) -> Self {
        Self {
            leads: profile.verdict.is_some() || resident::unexplained_growth(profile).is_some(),
            tables: resident::tables(profile),
            chart: profile.memory_history.as_ref().and_then(|history| chart(profile, history)),
            verdict: profile.verdict.as_ref().map(card),
        }
    }
}

fn chart(profile: &Profile, history: &MemoryHistory) -> Option<Chart> {
    let points = &history.points;
    let present = points.iter().flat_map(|point| &point.bytes).filter(|(_, bytes)| **bytes > 0);
    let kinds: BTreeSet<Kind> = present.map(|(kind, _)| *kind).collect();
    let band = |kind: Kind| {
        let label = match &profile.memory {
            _ if history.readings == 0 && kind == Kind::InUse => "Anonymous",
            Some(memory) => label(memory, kind),
            None => kind.label(),
        };
        (kind, label, points.iter().map(|point| point.of(kind)).collect())
    };
    let mut caption = Vec::new();
    if history.readings > 0 {
        let readings = counted(history.readings, "full reading");
        caption.push(format!("From {readings}. Between them it is an estimate from the kernel's counters."));
    } else if history.processes > 1 {
        let most = processes(history.processes);
        caption.push(format!("The sum of up to {most}. Here a page that they share counts in each."));
    }
    if history.unread_processes > 0 {
        caption.push(format!("The counters of up to {} were not read.", processes(history.unread_processes)));
    }
    (points.len() > 1 && !kinds.is_empty()).then(|| Chart {
        times_ms: points.iter().map(|point| point.at_ms).collect(),
        bands: kinds.into_iter().map(band).collect(),
        caption: caption.join(" "),
    })
}

fn card(verdict: &Verdict) -> VerdictCard {
    let cause = |(size, what, under): (String, String, Option<String>)| {
        (size, sentence(&what), under.as_deref().map(sentence))
    };
    VerdictCard {
        kind: verdict.kind,
        label: verdict.kind.label(),
        causes: verdict.causes.iter().map(verdict::cause).map(cause).collect(),
        next_steps: verdict.next_steps.iter().map(|step| text(step)).collect(),
    }
}
