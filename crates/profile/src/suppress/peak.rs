//! The peak of the stacks that are not suppressed, which may have come at another moment than that of all.

use serde::{Deserialize, Serialize};

use crate::{Profile, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeakBounds {
    pub at_least: u64,
    pub at_most: u64,
}

impl Profile {
    /// Without what has been suppressed so far.
    pub fn peak_bounds(&self) -> Option<PeakBounds> {
        let whole = self.peak?.bytes;
        Some(match &self.suppressed {
            Some(gone) if gone.stacks > 0 => gone.peak.unwrap_or(PeakBounds { at_least: 0, at_most: whole }),
            _ => PeakBounds { at_least: whole, at_most: whole },
        })
    }

    /// Without the sites that have a match, too. It is exact if the trace had left just those out.
    pub(super) fn peak_without(&mut self, matches: &[Option<usize>]) -> Option<PeakBounds> {
        let (before, of_rest) = (self.peak_bounds()?, self.peak_of_rest.take());
        let sites = |matched: bool| {
            self.sites
                .iter()
                .zip(matches)
                .filter(move |(_, it)| it.is_some() == matched)
                .map(|(site, _)| site)
        };
        let most = |site: &Site| site.most_bytes.unwrap_or(u64::MAX);
        let of_rest = of_rest.filter(|_| !sites(false).any(|site| site.left_out_of_peak));
        let still_in = sites(true).filter(|site| of_rest.is_none() || !site.left_out_of_peak);
        let PeakBounds { at_least, at_most } =
            of_rest.map_or(before, |bytes| PeakBounds { at_least: bytes, at_most: bytes });

        let lower_bounds = [
            at_least.saturating_sub(still_in.map(most).fold(0, u64::saturating_add)),
            sites(false).map(|site| site.bytes_at_peak).fold(0, u64::saturating_add),
            sites(false)
                .filter(|site| site.merged.is_none())
                .filter_map(|site| site.most_bytes)
                .max()
                .unwrap_or(0),
        ];
        let all_at_once = match self.view.omitted.is_empty() {
            true => sites(false).map(most).fold(0, u64::saturating_add),
            false => u64::MAX,
        };
        let at_least = lower_bounds.into_iter().max()?;
        Some(PeakBounds { at_least, at_most: at_most.min(all_at_once).max(at_least) })
    }
}
