//! Tells when the peak is a report's answer.

use crate::{Metric, Peak, Profile};

/// A lower peak is nobody's question.
const NOTICEABLE: u64 = 1 << 20;
/// At most one part in this many of the peak is still live.
const NEARLY_EVERYTHING: u64 = 10;

impl Profile {
    /// The peak, if the report leads with it. Whoever asks for blocks, old blocks or leaks is asking about the end.
    pub fn leading_peak(&self) -> Option<Peak> {
        let asks_for_the_end = self.view.ranked_by != Metric::LiveBytes
            || self.method.capture.min_age_ms > 0
            || self.totals.checked.unreachable_bytes.is_some()
            || self.verdict.is_some();
        let named = self.view.highlights.peak.iter().map(|it| it.value as u64).reduce(u64::saturating_add)?;
        let is_narrowed = self.view.is_filtered() || self.has_suppressed();
        let live = self.totals.live_bytes?;
        self.peak
            .filter(|peak| peak.bytes >= NOTICEABLE && live <= peak.bytes / NEARLY_EVERYTHING)
            // The sites that are left may have had no part in it.
            .filter(|peak| self.has_exited() && !asks_for_the_end && !(is_narrowed && named < peak.bytes / 2))
    }
}
