//! A profile, as programs that use this library see it. `docs/profile-format.md` describes its fields.
//!
//! The types here have public fields, and so can gain none. Whatever the JSON form has besides is left out of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::model;
pub use crate::model::{
    Ages, Bucket, Capture, Change, Estimate, FORMAT_VERSION, Frame, GroupBy, Highlight, Highlights, History,
    Incomplete, Internal, Lost, Merged, Metric, Omitted, Overhead, Peak, Process, Reason, Resident,
    ResidentChange, Sampling, Selection, Totals, Trend, View,
};

/// What a trace saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    #[serde(deserialize_with = "crate::model::load::version")]
    pub format_version: u32,
    pub tracked_frees: bool,
    pub totals: Totals,
    pub lost: Lost,
    #[serde(default)]
    pub capture: Capture,
    #[serde(default)]
    pub processes: Vec<Process>,
    #[serde(default)]
    pub notes: Vec<String>,
    #[serde(default)]
    pub overhead: Option<Overhead>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub internal: Option<Internal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    #[serde(default)]
    pub view: View,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak: Option<Peak>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Bucket>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resident: Vec<ResidentChange>,
    pub sites: Vec<Site>,
}

/// One call stack of one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub pid: u32,
    #[serde(flatten)]
    pub totals: Totals,
    pub min_size: u64,
    pub max_size: u64,
    pub complete: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<Incomplete>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ages: Option<Ages>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trend: Option<Trend>,
    #[serde(default)]
    pub bytes_at_peak: u64,
    #[serde(default)]
    pub temporary_count: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub live_sizes: Vec<Bucket>,
    #[serde(default)]
    pub caller: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged: Option<Merged>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Totals>,
    pub frames: Vec<Arc<Frame>>,
}

/// The earlier profile that changes are measured from.
#[derive(Clone, Copy, Default)]
pub enum Baseline<'a> {
    #[default]
    None,
    /// An earlier report of the same trace. Sites keep their figures and gain a `change`.
    Previous(&'a Profile),
    /// A profile of any run. The figures become what grew since.
    Base(&'a Profile),
}

/// Converts a type to the model's of the same name, and back. The fields in brackets need converting too.
macro_rules! convert {
    ($name:ident: $($same:ident)* [$($other:ident: $to_model:expr, $from_model:expr;)*]) => {
        impl $name {
            pub(crate) fn to_model(&self) -> model::$name {
                model::$name {
                    $($same: self.$same.clone(),)*
                    $($other: $to_model(&self.$other),)*
                    ..Default::default()
                }
            }

            pub(crate) fn of(model: model::$name) -> Self {
                Self { $($same: model.$same,)* $($other: $from_model(model.$other),)* }
            }
        }
    };
}

convert!(Profile: format_version tracked_frees lost capture processes notes overhead internal estimate view history
    peak sizes resident [
    totals: |totals: &Totals| (*totals).into(), |sums: model::Sums| *sums;
    sites: |sites: &[Site]| sites.iter().map(Site::to_model).collect(),
        |sites: Vec<_>| sites.into_iter().map(Site::of).collect();
]);
convert!(Site: pid totals min_size max_size complete incomplete ages estimate history trend bytes_at_peak
    temporary_count live_sizes caller merged change base frames []);

impl Profile {
    /// What the shape of `points`, a site's history or the total's, says.
    pub fn trend_of(&self, points: &[u64]) -> Option<Trend> {
        self.header().trend_of(points)
    }

    /// Fails when the figures of `base` do not mean what this profile's do.
    pub fn check_base(&self, base: &Self) -> Result<()> {
        self.header().check_base(&base.header())
    }

    /// Counts as live only the blocks that are older than `min_age`.
    pub fn keep_older_than(&mut self, min_age: Duration) -> Result<()> {
        let mut profile = self.to_model();
        profile.keep_older_than(min_age).map(|()| *self = Self::of(profile))
    }

    fn header(&self) -> model::Profile {
        model::Profile {
            tracked_frees: self.tracked_frees,
            capture: self.capture.clone(),
            history: self.history.clone(),
            view: View { base: self.view.base, ..View::default() },
            ..Default::default()
        }
    }
}

impl Site {
    /// How many stacks the site sums.
    pub fn stacks(&self) -> u64 {
        self.merged.map_or(1, |merged| merged.stacks)
    }

    /// The first frame outside allocator wrappers, once the profile is selected.
    pub fn caller_frame(&self) -> Option<&Frame> {
        self.frames.get(self.caller).map(|frame| &**frame)
    }
}

impl Baseline<'_> {
    pub(crate) fn as_model<T>(self, then: impl FnOnce(model::Baseline) -> T) -> T {
        match self {
            Self::None => then(model::Baseline::None),
            Self::Previous(profile) => then(model::Baseline::Previous(&profile.to_model())),
            Self::Base(profile) => then(model::Baseline::Base(&profile.to_model())),
        }
    }
}

impl Selection {
    /// The profile that a report shows: processes and sites in rank order, and `view` filled.
    pub fn apply(&self, profile: &Profile, baseline: Baseline) -> Profile {
        Profile::of(baseline.as_model(|baseline| self.select(&profile.to_model(), baseline)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_profile_passes_through_the_model_whole() {
        let saved = include_str!("../../tests/data/profile-v1.json");
        let profile: Profile = serde_json::from_str(saved).unwrap();
        assert!(!profile.sites.is_empty());
        assert_eq!(profile.to_model(), serde_json::from_str(saved).unwrap());
        assert_eq!(Profile::of(profile.to_model()), profile);
    }
}
