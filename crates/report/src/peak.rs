//! A command that has exited and freed nearly everything has its peak for an answer.

use heaptrace_profile::Profile;
use heaptrace_profile::units::bytes;

use super::summary::{self, Figures, share, time};

/// The first two lines of text and of the page.
pub fn opening(profile: &Profile) -> [String; 2] {
    let Some((peak, top)) = profile.leading_peak().zip(profile.view.highlights.peak.first()) else {
        return [summary::headline(profile), summary::answer(profile)];
    };
    let headline = format!(
        "{}: a peak of {}{} after {}; {} at exit, after {}.",
        summary::subject(profile),
        summary::about(profile),
        bytes(peak.bytes),
        time(peak.at_ms),
        Figures::whole(profile).live(),
        time(profile.method.capture.duration_ms)
    );
    // A profile that was saved without the site still names its caller.
    let site = profile.view.peak_sites.first().filter(|site| site.bytes_at_peak == top.value as u64);
    let origin = site.map_or_else(|| summary::caller(top.caller.as_deref()), summary::origin);
    let finding = format!("{} of the peak comes from {origin}.", share(top.value as u64, peak.bytes));
    [summary::with_ending(profile, headline), summary::qualified(profile, finding)]
}
