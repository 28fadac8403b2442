//! Reads a saved profile back.

use std::fmt;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use foldhash::HashSet;
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};
use serde_json::error::Category;

use super::{Bucket, FORMAT_VERSION, Frame, Profile, Site, Totals};

const NEWER: &str = "it has format version";
/// Far more than a trace records. It keeps a damaged file from costing quadratic time.
const MOST_POINTS: usize = 1024;

/// Reads JSON. Of several profiles in a row, as `--interval` writes to a stream, it takes the last
/// whole one, and says so in a note.
pub fn load(json: impl Read) -> Result<Profile> {
    let mut last: Option<Profile> = None;
    let mut read = 0;
    for next in serde_json::Deserializer::from_reader(json).into_iter() {
        match (next, &mut last) {
            (Ok(profile), _) => (last, read) = (Some(profile), read + 1),
            (Err(error), None) => return Err(explain(&error)),
            (Err(error), Some(whole)) => {
                whole.notes.push(format!(
                    "The rest of the file, after this profile, was skipped: {}.",
                    explain(&error)
                ));
                break;
            }
        }
    }
    let Some(mut profile) = last else { bail!("it is empty; save a profile with -o FILE.json") };
    if read > 1 {
        profile.notes.push(format!("This is the last of the {read} profiles in the file."));
    }
    check(&profile).map_err(|fault| anyhow!("it is damaged: {fault}; copy or record it again"))?;
    Ok(profile)
}

fn explain(error: &serde_json::Error) -> anyhow::Error {
    let text = error.to_string();
    let cut_short = error.is_eof() || error.io_error_kind() == Some(std::io::ErrorKind::UnexpectedEof);
    match error.classify() {
        _ if cut_short => {
            anyhow!("it is truncated; copy it again, or save with -o, which writes whole files")
        }
        Category::Io => anyhow!(text),
        Category::Data if text.starts_with(NEWER) => {
            anyhow!("{}", text.split(" at line").next().unwrap_or(&text))
        }
        Category::Data => {
            anyhow!("it is JSON, but not a heaptrace profile ({text:.200}); save one with -o FILE.json")
        }
        _ => anyhow!("it is not valid JSON ({text}); copy or record it again"),
    }
}

fn check(profile: &Profile) -> Result<()> {
    let points = profile.history.as_ref().map_or(0, |history| history.bytes.len());
    ensure!(points <= MOST_POINTS, "its history is too long");
    let in_order = |buckets: &[Bucket]| buckets.is_sorted_by(|a, b| a.from < b.from);
    let fits_mode = |totals: &Totals| {
        [totals.live_count, totals.live_bytes].iter().all(|live| live.is_some() == profile.tracked_frees)
    };
    ensure!(fits_mode(&profile.totals), "its live totals contradict `tracked_frees`");
    ensure!(in_order(&profile.sizes), "its sizes are out of order");
    let mut sum = Totals::default();
    for (index, site) in profile.sites.iter().enumerate() {
        ensure!(fits_mode(&site.totals), "the live figures of site {index} contradict `tracked_frees`");
        ensure!(
            [0, points].contains(&site.history.len()),
            "the history of site {index} has the wrong length"
        );
        let ages = site.ages.as_ref().map_or(&[][..], |ages| &ages.buckets);
        ensure!(in_order(ages) && in_order(&site.live_sizes), "the buckets of site {index} are out of order");
        sum.absorb(&site.totals);
    }
    let figures = super::Metric::LiveBytes.rank(&sum);
    ensure!(
        figures.iter().all(|figure| i64::try_from(*figure).is_ok()),
        "its figures add up to more than 2^63"
    );
    Ok(())
}

/// Refuses a newer format as soon as it is seen, before its other fields can fail obscurely.
pub(super) fn version<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    match u32::deserialize(from)? {
        0 => Err(D::Error::custom("there is no format version 0")),
        known @ ..=FORMAT_VERSION => Ok(known),
        newer => Err(D::Error::custom(format!(
            "{NEWER} {newer}, and this heaptrace reads up to version {FORMAT_VERSION}; install a newer heaptrace"
        ))),
    }
}

/// Shares equal frames while reading, so that memory follows the distinct frames, not the file's size.
pub(super) fn sites<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Site>, D::Error> {
    struct Sites;
    impl<'de> Visitor<'de> for Sites {
        type Value = Vec<Site>;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("a list of sites")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Site>, A::Error> {
            let mut known = HashSet::<Arc<Frame>>::default();
            let mut sites = Vec::new();
            while let Some(mut site) = list.next_element::<Site>()? {
                for frame in &mut site.frames {
                    match known.get(frame) {
                        Some(shared) => *frame = shared.clone(),
                        None => drop(known.insert(frame.clone())),
                    }
                }
                site.frames.shrink_to_fit();
                sites.push(site);
            }
            Ok(sites)
        }
    }
    from.deserialize_seq(Sites)
}
