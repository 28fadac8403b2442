//! The total behind the page's chart of callers. Like the peak, it is what running processes held.

use heaptrace_profile::units::bytes;
use heaptrace_profile::{Peak, Profile, has_enough_samples};
use serde::Serialize;

use super::rows::{Badge, class_of};
use crate::summary;

#[derive(Serialize)]
pub struct Timeline {
    step_ms: u64,
    bytes: Vec<u64>,
    /// `None` too if it is no point of this history.
    peak: Option<Peak>,
    trend: Option<Badge>,
    caption: Option<String>,
}

impl Timeline {
    pub fn new(profile: &Profile) -> Option<Self> {
        let history = profile.history.as_ref()?;
        let points = history.of_running();
        let trend =
            profile.trend_of(&points).filter(|_| has_enough_samples(profile.estimate, &profile.totals));
        // Earlier releases did not save when a process exited.
        let passes_peak = profile.peak.is_some_and(|peak| points.iter().any(|bytes| *bytes > peak.bytes));
        let caption = match history.left_behind.last() {
            _ if passes_peak => Some(
                "This profile does not say when its processes exited, so the chart keeps what they still had. \
                 The peak does not count that, and is not marked."
                    .into(),
            ),
            Some(&left @ 1..) => Some(format!(
                "A process leaves the chart when it exits. The {}{} that such processes had not freed still count \
                 as live in the figures below.",
                summary::about(profile),
                bytes(left)
            )),
            _ => None,
        };
        Some(Self {
            step_ms: history.step_ms,
            bytes: points,
            peak: profile.peak.filter(|_| !passes_peak),
            trend: trend.map(|trend| (class_of(trend), summary::trend(trend))),
            caption,
        })
    }
}
