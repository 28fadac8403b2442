//! The public functions that take or give a [`Profile`]. Each converts it, and calls the one that takes the model.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;

use crate::ledger::{self, Timeline};
use crate::profile::{Baseline, Profile, Site};
use crate::report::{Output, Style};
use crate::tracer::{Detail, Tracer};

impl Style {
    /// Selects from `profile`, and writes the report.
    pub fn render(&self, profile: &Profile, baseline: Baseline, out: &mut dyn Write) -> io::Result<()> {
        baseline.as_model(|baseline| self.write(&profile.to_model(), baseline, out))
    }
}

impl Output {
    /// Writes one report, with each site's change since `previous`.
    pub fn write(&mut self, profile: &Profile, previous: Option<&Profile>) -> Result<()> {
        self.report(&profile.to_model(), previous.map(Profile::to_model).as_ref())
    }

    /// Like [`Self::write`], for a profile that is safe elsewhere.
    pub fn write_against(&mut self, profile: &Profile, baseline: Baseline) -> Result<()> {
        baseline.as_model(|baseline| self.report_against(&profile.to_model(), baseline))
    }
}

impl Tracer {
    /// Everything so far, unranked. Blocks younger than `min_age` do not count as live.
    pub async fn profile(&self, min_age: Duration) -> Result<Profile> {
        self.profile_with(min_age, Detail::Totals).await.map(Profile::of)
    }
}

impl Timeline {
    /// Fills in the history, the peak and the sizes. The profile must have its duration.
    pub fn describe(&self, profile: &mut Profile) {
        (profile.history, profile.peak, profile.sizes) =
            self.of_all(profile.capture.duration_ms, profile.tracked_frees);
    }

    /// The same for `shown`, which is `site` as `profile` will list it.
    pub fn describe_site(&self, site: &ledger::Site, profile: &Profile, shown: &mut Site) {
        let mut model = shown.to_model();
        self.of_site(site, profile.capture.duration_ms, profile.tracked_frees, &mut model);
        *shown = Site::of(model);
    }
}
