//! The heap profile of a running trace, as continuous profilers need it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use prost::Message;

use super::{Builder, pack, proto};
use crate::model::{Frame, Profile, Site, Totals};
use crate::report::summary::{Figures, counted};
use crate::report::weight;

/// By default Pyroscope drops a profile that has more samples, or more bytes once unpacked.
const MOST_SAMPLES: usize = 16_000;
const MOST_BYTES: usize = 4 << 20;
/// Alloy encodes the profile again, and adds a duration.
const SPARE_BYTES: usize = 64 << 10;

/// `profile` is selected. With `fit`, its smallest stacks are summed until collectors accept it.
pub fn write(mut profile: Profile, taken_at: SystemTime, fit: bool, out: &mut dyn Write) -> io::Result<()> {
    profile.sites.iter_mut().for_each(Site::fold_machinery);
    let mut message = if fit { fitted(profile) } else { Builder::build(&profile) };
    // Collectors file a profile under its time, and take one with a duration for a change over that time.
    let since_epoch = taken_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (message.time_nanos, message.duration_nanos) = (since_epoch.as_nanos().try_into().unwrap_or(i64::MAX), 0);
    pack(&message, out)
}

fn fitted(mut profile: Profile) -> proto::Profile {
    weight::sort(&mut profile.sites, |site| site);
    let label = Frame { function: Some("[smaller stacks, merged]".into()), ..Frame::default() };
    let mut rest = Site {
        totals: Totals::zero(profile.tracked_frees),
        frames: vec![Arc::new(label)],
        ..Site::default()
    };
    let (mut kept, mut merged) = (profile.sites.len().min(MOST_SAMPLES - 1), 0);
    loop {
        for site in profile.sites.drain(kept..) {
            rest.totals.absorb(&site.totals);
            merged += 1;
        }
        let mut builder = Builder::start(&profile);
        if merged > 0 {
            builder.sample(&rest, &rest.frames, Vec::new());
            builder.comment(&format!(
                "To fit collectors' limits, one sample sums {} with {}. /debug/pprof/heap has them all.",
                counted(merged, "small stack"),
                Figures::plain(&profile, &rest.totals).ranked()
            ));
        }
        let message = builder.finish();
        let size = message.encoded_len() + SPARE_BYTES;
        if size <= MOST_BYTES || kept == 0 {
            return message;
        }
        kept = (kept as f64 * 0.9 * MOST_BYTES as f64 / size as f64) as usize;
    }
}
