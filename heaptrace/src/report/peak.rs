//! A command that has exited and freed nearly everything has its peak for an answer.

use super::summary::{self, Figures, share, time};
use crate::model::{Metric, Peak, Profile};
use crate::units::bytes;

/// A lower peak is nobody's question.
const NOTICEABLE: u64 = 1 << 20;
/// At most one part in this many of the peak is still live.
const NEARLY_EVERYTHING: u64 = 10;

/// The peak, if the report leads with it. Whoever asks for blocks, old blocks or leaks is asking about the end.
pub fn leading(profile: &Profile) -> Option<Peak> {
    let has_exited = !profile.processes.is_empty() && profile.processes.iter().all(|process| process.exited);
    let asks_for_the_end = profile.view.ranked_by != Metric::LiveBytes
        || profile.capture.min_age_ms > 0
        || profile.totals.checked.unreachable_bytes.is_some()
        || profile.verdict.is_some();
    let live = profile.totals.live_bytes?;
    profile
        .peak
        .filter(|peak| peak.bytes >= NOTICEABLE && live <= peak.bytes / NEARLY_EVERYTHING)
        .filter(|_| has_exited && !asks_for_the_end && !profile.view.highlights.peak.is_empty())
}

/// The first two lines of text and of the page.
pub fn opening(profile: &Profile) -> [String; 2] {
    let Some((peak, top)) = leading(profile).zip(profile.view.highlights.peak.first()) else {
        return [summary::headline(profile), summary::answer(profile)];
    };
    let headline = format!(
        "{}: a peak of {}{} after {}; {} at exit, after {}.",
        summary::subject(profile),
        summary::about(profile),
        bytes(peak.bytes),
        time(peak.at_ms),
        Figures::whole(profile).live(),
        time(profile.capture.duration_ms)
    );
    // A profile that was saved without the site still names its caller.
    let site = profile.peak_sites.first().filter(|site| site.bytes_at_peak == top.value as u64);
    let whence = site.map_or_else(|| summary::caller(top.caller.as_deref()), summary::whence);
    let finding = format!("{} of the peak comes from {whence}.", share(top.value as u64, peak.bytes));
    [summary::with_ending(profile, headline), summary::qualified(profile, finding)]
}
