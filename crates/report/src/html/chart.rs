//! A history of kinds of memory, as the page draws it.

use std::collections::BTreeSet;

use heaptrace_profile::{Kind, MemoryHistory, MemoryPoint, Profile};
use serde::Serialize;

use crate::kinds::{Named, label};
use crate::summary::{counted, processes};

#[derive(Serialize)]
pub struct Chart {
    title: String,
    times_ms: Vec<u64>,
    bands: Vec<Band>,
    caption: String,
}

#[derive(Serialize)]
struct Band {
    kind: Kind,
    label: &'static str,
    /// Where that says more than the label.
    meaning: Option<&'static str>,
    values: Vec<u64>,
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub fn new(
        title: &str,
        points: &[MemoryPoint],
        label: impl Fn(Kind) -> &'static str,
        caption: String,
    ) -> Option<Self> {
        let present = points.iter().flat_map(|point| &point.bytes).filter(|(_, bytes)| **bytes > 0);
        let kinds: BTreeSet<Kind> = present.map(|(kind, _)| *kind).collect();
        let band = |kind: Kind| {
            let label = label(kind);
            let meaning =
                Some(kind.meaning()).filter(|it| label == kind.label() && !it.eq_ignore_ascii_case(label));
            Band { kind, label, meaning, values: points.iter().map(|point| point.of(kind)).collect() }
        };
        (points.len() > 1 && !kinds.is_empty()).then(|| Self {
            title: title.into(),
            times_ms: points.iter().map(|point| point.at_ms).collect(),
            bands: kinds.into_iter().map(band).collect(),
            caption,
        })
    }

    pub fn of_resident_memory(profile: &Profile) -> Option<Self> {
        let history = profile.memory_history.as_ref()?;
        let label = |kind| match &profile.memory {
            _ if history.readings == 0 && kind == Kind::InUse => "Anonymous",
            Some(memory) => label(memory, kind),
            None => kind.label(),
        };
        Self::new("Resident memory by kind", &history.points, label, caption(history))
    }
}

fn caption(history: &MemoryHistory) -> String {
    let mut caption = vec![String::from("Resident memory is what is in RAM.")];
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
    caption.join(" ")
}
