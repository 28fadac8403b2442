//! The heap profile of a running trace, as continuous profilers need it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use heaptrace_profile::{Frame, Profile, Site, Totals};
use prost::Message;

use super::{Builder, pack, proto};
use crate::summary::{Figures, counted};
use crate::weight;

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
    weight::sort(&mut profile.sites, weight::figures);
    let label = Frame { function: Some("[smaller stacks, merged]".into()), ..Frame::default() };
    let mut rest = Site {
        totals: Totals::zero(profile.method.tracked_frees),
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::Read;
    use std::time::Duration;

    use heaptrace_profile::testing::{profile, site};

    use super::*;

    /// What a collector receives, once it has passed the checks of Pyroscope's default limits and of Parca.
    fn scrape(profile: Profile) -> proto::Profile {
        let (now, mut packed, mut bytes) = (SystemTime::now(), Vec::new(), Vec::new());
        write(profile, now, true, &mut packed).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        let message = proto::Profile::decode(&bytes[..]).unwrap();

        assert_eq!(SystemTime::UNIX_EPOCH + Duration::from_nanos(message.time_nanos as u64), now);
        assert_eq!(message.duration_nanos, 0);
        assert!(bytes.len() <= 4 * 1024 * 1024 && message.samples.len() <= 16_000);
        assert!(message.mappings.iter().map(|it| it.id).eq(1..=message.mappings.len() as u64));
        assert!(message.functions.iter().map(|it| it.id).eq(1..=message.functions.len() as u64));
        assert!(message.locations.iter().map(|it| it.id).eq(1..=message.locations.len() as u64));
        assert_eq!(message.strings[0], "");
        for sample in &message.samples {
            assert_eq!(sample.values.len(), message.sample_types.len());
            assert!(sample.location_ids.iter().all(|id| (1..=message.locations.len() as u64).contains(id)));
            assert!(sample.labels.iter().all(|label| label.key != 0));
        }
        message
    }

    fn live_blocks(message: &proto::Profile) -> i64 {
        message.samples.iter().map(|sample| sample.values[2]).sum()
    }

    #[test]
    fn a_day_old_trace_whose_stack_starts_in_a_library_is_accepted() {
        let mut old = profile([site(3, "strdup@libc.so.6 keep:5 main:9")]);
        (old.method.capture.started_unix_ms, old.method.capture.duration_ms) = (1_000_000, 86_400_000);
        let message = scrape(old);
        let file = |location: &proto::Location| {
            &message.strings[message.mappings[location.mapping_id as usize - 1].file as usize]
        };
        assert_eq!(
            Vec::from_iter(message.locations.iter().map(file)),
            ["/opt/libc.so.6", "/opt/app", "/opt/app"]
        );
        assert_eq!(message.strings[message.mappings[0].file as usize], "/opt/app");
    }

    #[test]
    fn too_many_or_too_large_stacks_are_summed_and_counted() {
        for (stacks, name) in [(17_000, "f".to_owned()), (3000, "long".repeat(500))] {
            let sites =
                (0..stacks).map(|at| site(if at == stacks - 1 { 1000 } else { 1 }, &format!("{name}{at}:1")));
            let message = scrape(profile(sites));
            assert_eq!(live_blocks(&message), stacks + 999);
            assert!(message.strings.contains(&format!("{name}{}", stacks - 1)));
            let merged = counted(stacks as u64 + 1 - message.samples.len() as u64, "small stack");
            assert!(
                message.comments.iter().any(|at| message.strings[*at as usize].contains(&merged)),
                "{merged}"
            );
        }
    }

    #[test]
    fn lines_of_python_keep_addresses_of_their_own_from_scrape_to_scrape() {
        let addresses = |lines: [u32; 2]| {
            let sites = lines.map(|line| {
                let (function, module) = (Some("load".into()), Some("[python]".into()));
                let frame = Frame { function, module, line: Some(line), ..Frame::default() };
                Site { frames: vec![Arc::new(frame)], ..site(1, "") }
            });
            let message = scrape(profile(sites));
            BTreeSet::from_iter(message.locations.iter().map(|it| (it.address, it.lines[0].line)))
        };
        let first = addresses([4, 5]);
        assert_eq!(BTreeSet::from_iter(first.iter().map(|(address, _)| address)).len(), 2);
        assert_eq!(first, addresses([5, 4]));
    }
}
