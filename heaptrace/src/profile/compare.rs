//! What grew from one profile to another.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::{GroupBy, Highlights, Profile, Site, Totals};
use crate::units::count;

impl Profile {
    /// Fails when the figures of `base` do not mean what this profile's do.
    pub fn check_base(&self, base: &Self) -> Result<()> {
        ensure!(
            self.view.base.is_none() && base.view.base.is_none(),
            "one of them is already a difference; compare two recordings"
        );
        ensure!(
            self.capture.growth == base.capture.growth,
            "only one was recorded with --growth; record both alike"
        );
        ensure!(
            base.tracked_frees || !self.tracked_frees,
            "the base has no live figures; record it with --track-free too"
        );
        Ok(())
    }

    /// Readies the header of `now` for sites that are growth. It loses what cannot be subtracted.
    pub(super) fn begin_difference(&mut self, now: &Self, base: &Self) {
        self.view.base = Some(base.totals);
        self.view.omitted.clear();
        self.resident.clear();
        self.view.highlights = Highlights::default();
        self.totals = Totals::zero(self.tracked_frees);
        (self.estimate, self.history, self.peak, self.sizes) = (None, None, None, Vec::new());
        self.capture.sampling = self.capture.sampling.or(base.capture.sampling);
        if base.view.group_by == GroupBy::Caller {
            self.view.group_by = GroupBy::Caller;
        }

        let mut note = |text: &str| self.notes.push(text.into());
        if base.lost.events > 0 {
            note(&format!(
                "The base lost {} of its events, so the growth is uncertain.",
                count(base.lost.events)
            ));
        }
        if !base.view.omitted.is_empty() {
            note("The base was saved without some of its sites, and those look new here.");
        }
        if !now.view.omitted.is_empty() {
            note("The profile was saved without some of its sites, so their growth is missing.");
        }
        let limits =
            |p: &Self| (p.capture.min_size, p.capture.max_size, p.capture.min_age_ms, p.capture.stack_depth);
        if limits(now) != limits(base) {
            note(
                "The base was recorded with other limits on size, age or stack depth, which can look like growth.",
            );
        }
        let earlier = base.builds();
        for (module, builds) in now.builds() {
            if earlier.get(module).is_some_and(|earlier| earlier.is_disjoint(&builds)) {
                note(&format!(
                    "{module} is another build than in the base, so its sites that moved look new."
                ));
            }
        }
    }

    /// The build ids that go by each module name.
    fn builds(&self) -> BTreeMap<&str, BTreeSet<&str>> {
        let mut seen = foldhash::HashSet::default();
        let mut builds = BTreeMap::<_, BTreeSet<_>>::new();
        let frames = self.sites.iter().flat_map(|site| &site.frames);
        for frame in frames.filter(|frame| seen.insert(std::sync::Arc::as_ptr(frame))) {
            if let Some((module, build)) = frame.module_name().zip(frame.build_id.as_deref()) {
                builds.entry(module).or_default().insert(build);
            }
        }
        builds
    }
}

impl Site {
    pub(super) fn become_difference(&mut self, base: Totals) {
        self.totals = self.totals.since(&base).growth();
        self.base = Some(base);
        (self.ages, self.history, self.live_sizes) = (None, Vec::new(), Vec::new());
        (self.bytes_at_peak, self.temporary_count) = (0, 0);
    }
}
