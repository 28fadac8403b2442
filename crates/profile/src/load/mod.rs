//! Reads a saved profile back.

pub mod limits;
mod parts;

use std::cell::Cell;
use std::io::{BufReader, Read};

use anyhow::{Result, anyhow, bail, ensure};
use foldhash::HashSet;
use serde::de::{Deserializer, Error};
use serde_json::error::Category;

use self::limits::{Limits, PROCESS_NAME, TooLarge};
use self::parts::{Metered, ProfileParser};
use super::{Bucket, FORMAT_VERSION, GapKind, Metric, Note, Profile, Totals};
use crate::units::count;

const NEWER: &str = "it has format version";
/// Far more than a trace records. It keeps a damaged file from costing quadratic time.
const MOST_POINTS: usize = 1024;

/// Reads JSON. Of several profiles in a row, as `--interval` writes to a stream, it takes the last
/// whole one, and says so in a note.
pub fn load(json: impl Read, limits: Limits) -> Result<Profile> {
    let mut last: Option<Profile> = None;
    let mut read = 0;
    let part = &Cell::default();
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(Metered { json, part, limits }));
    // `end` only looks ahead, past white space.
    while let Err(more) = json.end() {
        let next =
            if more.is_io() { Err(more) } else { json.deserialize_map(ProfileParser { part, limits }) };
        match (next, &mut last) {
            (Ok(profile), _) => (last, read) = (Some(profile), read + 1),
            (Err(error), _) if error.to_string().contains(TooLarge::REMEDY) => bail!(without_place(&error)),
            (Err(error), None) => return Err(explain(&error)),
            (Err(error), Some(whole)) => {
                whole.notes.push(Note::RestSkipped(explain(&error).to_string()));
                whole.add_gap(GapKind::Truncated);
                break;
            }
        }
    }
    let Some(mut profile) = last else { bail!("it is empty; save a profile with -o FILE.json") };
    if read > 1 {
        profile.notes.push(Note::LastOfProfiles(read));
    }
    for process in &profile.processes {
        limits.check(PROCESS_NAME, process.name.len() as u64)?;
    }
    let note = check(&profile).and_then(|()| check_totals(&profile));
    let note = note.map_err(|fault| anyhow!("it is damaged: {fault}; copy or record it again"))?;
    if let Some(note) = note.filter(|note| !profile.notes.contains(note)) {
        profile.notes.push(note);
    }
    Ok(profile)
}

fn without_place(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.split(" at line").next().unwrap_or(&text).into()
}

fn explain(error: &serde_json::Error) -> anyhow::Error {
    let text = error.to_string();
    let cut_short = error.is_eof() || error.io_error_kind() == Some(std::io::ErrorKind::UnexpectedEof);
    match error.classify() {
        _ if cut_short => {
            anyhow!("it is truncated; copy it again, or save with -o, which writes whole files")
        }
        Category::Io => anyhow!(text),
        Category::Data if text.starts_with(NEWER) => anyhow!(without_place(error)),
        Category::Data => {
            anyhow!("it is JSON, but not a heaptrace profile ({text:.200}); save one with -o FILE.json")
        }
        _ => anyhow!("it is not valid JSON ({text}); copy or record it again"),
    }
}

fn check(profile: &Profile) -> Result<()> {
    let points = profile.history.as_ref().map_or(0, |history| history.bytes.len());
    ensure!(points <= MOST_POINTS, "its history is too long");
    let readings = profile.memory_history.as_ref().map_or(0, |history| history.points.len());
    ensure!(readings <= MOST_POINTS, "its history of resident memory is too long");
    let in_order = |buckets: &[Bucket]| buckets.is_sorted_by(|a, b| a.from < b.from);
    let fits_mode = |totals: &Totals| {
        [totals.live_count, totals.live_bytes]
            .iter()
            .all(|live| live.is_some() == profile.method.tracked_frees)
    };
    ensure!(fits_mode(&profile.totals), "its live totals contradict `tracked_frees`");
    ensure!(in_order(&profile.sizes), "its sizes are out of order");
    let (mut sum, mut bucket_starts) = (Totals::default(), HashSet::default());
    for (index, site) in profile.sites.iter().enumerate() {
        ensure!(fits_mode(&site.totals), "the live figures of site {index} contradict `tracked_frees`");
        ensure!(
            [0, points].contains(&site.history.len()),
            "the history of site {index} has the wrong length"
        );
        ensure!(
            site.left_behind.len() <= points && site.left_behind.iter().all(|it| it.point < points),
            "site {index} has an exit outside its history"
        );
        let ages = site.ages.as_ref().map_or(&[][..], |ages| &ages.buckets);
        ensure!(in_order(ages) && in_order(&site.live_sizes), "the buckets of site {index} are out of order");
        bucket_starts.extend(ages.iter().chain(&site.live_sizes).map(|bucket| bucket.from));
        ensure!(bucket_starts.len() <= MOST_POINTS, "its sites have too many different buckets");
        sum.absorb(&site.totals);
    }
    let figures = Metric::LiveBytes.rank(&sum);
    ensure!(
        figures.iter().all(|figure| i64::try_from(*figure).is_ok()),
        "its figures add up to more than 2^63"
    );
    Ok(())
}

/// The sites, listed and omitted, add up to the totals. A script may have taken some out, which gets a note.
fn check_totals(profile: &Profile) -> Result<Option<Note>> {
    let omitted = profile.view.omitted.iter().map(|omitted| &omitted.totals);
    let sum = Totals::sum(false, profile.sites.iter().map(|site| &site.totals).chain(omitted));
    let mut note = None;
    for (metric, name) in [
        (Metric::LiveBytes, "live_bytes"),
        (Metric::LiveCount, "live_count"),
        (Metric::AllocBytes, "alloc_bytes"),
        (Metric::AllocCount, "alloc_count"),
    ] {
        let (total, of_sites) = (profile.totals.get(metric), sum.get(metric));
        ensure!(
            of_sites <= total,
            "its totals contradict its sites (`{name}` is {} in the totals and {} over the sites)",
            count(total),
            count(of_sites)
        );
        note = note.or((of_sites < total).then(|| Note::SitesMissing(name.into(), total, of_sites)));
    }
    Ok(note)
}

/// Refuses a newer format as soon as it is seen, before its other fields can fail obscurely.
fn known_version<E: Error>(version: u32) -> Result<u32, E> {
    match version {
        0 => Err(E::custom("there is no format version 0")),
        known @ ..=FORMAT_VERSION => Ok(known),
        newer => Err(E::custom(format!(
            "{NEWER} {newer}, and this heaptrace reads up to version {FORMAT_VERSION}; install a newer heaptrace"
        ))),
    }
}
