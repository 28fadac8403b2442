//! A JSON profile, read as a script would read it: by the documented names.

use std::fmt::{self, Display};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Finished;

/// The live figures are `None` unless frees were tracked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub count: u64,
    pub bytes: u64,
    pub live_count: Option<u64>,
    pub live_bytes: Option<u64>,
}

impl Totals {
    pub fn from_json(json: &Value) -> Result<Self> {
        Ok(Self {
            count: number(json, "alloc_count")?,
            bytes: number(json, "alloc_bytes")?,
            live_count: json["live_count"].as_u64(),
            live_bytes: json["live_bytes"].as_u64(),
        })
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |a: Option<u64>, b: Option<u64>| Some(a? + b?);
        let sum = parts.reduce(|a, b| Self {
            count: a.count + b.count,
            bytes: a.bytes + b.bytes,
            live_count: add(a.live_count, b.live_count),
            live_bytes: add(a.live_bytes, b.live_bytes),
        });
        sum.unwrap_or_default()
    }
}

pub struct Site {
    pub pid: u32,
    pub totals: Totals,
    pub min_size: u64,
    pub max_size: u64,
    pub complete: bool,
    /// Of each frame, innermost first; `?` where it is unknown.
    pub functions: Vec<String>,
    pub json: Value,
}

impl Site {
    fn from_json(json: &Value) -> Result<Self> {
        let frames = json["frames"].as_array().context("a site has no frames")?;
        Ok(Self {
            pid: number(json, "pid")?.try_into()?,
            totals: Totals::from_json(json)?,
            min_size: number(json, "min_size")?,
            max_size: number(json, "max_size")?,
            complete: json["complete"].as_bool().context("a site does not say whether it is complete")?,
            functions: frames.iter().map(|frame| frame["function"].as_str().unwrap_or("?").into()).collect(),
            json: json.clone(),
        })
    }

    pub fn frames(&self) -> &[Value] {
        self.json["frames"].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn frame(&self, function: &str) -> Option<&Value> {
        self.frames().iter().find(|frame| frame["function"] == function)
    }
}

impl Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { pid, totals, min_size, max_size, .. } = self;
        let end = self.json["incomplete"].as_str().unwrap_or("complete");
        write!(out, "pid {pid}, {totals:?}, {min_size}..={max_size}, {end}: {}", self.functions.join(" < "))
    }
}

pub struct Profile {
    pub totals: Totals,
    pub lost_events: u64,
    pub sites: Vec<Site>,
    /// All but the sites.
    pub json: Value,
}

impl Profile {
    /// What a successful heaptrace wrote to its standard output.
    pub fn of(heaptrace: Finished) -> Result<Self> {
        Self::from_json(heaptrace.success()?.json()?)
    }

    pub fn from_json(mut json: Value) -> Result<Self> {
        let sites = json["sites"].take();
        Ok(Self {
            totals: Totals::from_json(&json["totals"])?,
            lost_events: number(&json["lost"], "events")?,
            sites: sites
                .as_array()
                .context("no sites")?
                .iter()
                .map(Site::from_json)
                .collect::<Result<_>>()?,
            json,
        })
    }

    /// The sites whose stack has this function anywhere.
    pub fn through(&self, function: &str) -> impl Iterator<Item = &Site> {
        self.sites.iter().filter(move |site| site.frame(function).is_some())
    }

    /// The sum of the sites whose stack has this function anywhere.
    pub fn totals_through(&self, function: &str) -> Totals {
        self.through(function).map(|site| site.totals).sum()
    }

    /// The one site whose blocks all have this size.
    pub fn site_of_size(&self, size: u64) -> Result<&Site> {
        let sites: Vec<_> =
            self.sites.iter().filter(|site| [site.min_size, site.max_size] == [size; 2]).collect();
        let [site] = sites[..] else { anyhow::bail!("{} sites have size {size}\n{self}", sites.len()) };
        Ok(site)
    }

    /// The share of allocations whose stack is complete.
    pub fn complete_share(&self) -> f64 {
        let complete = self.sites.iter().filter(|site| site.complete).map(|site| site.totals.count);
        complete.sum::<u64>() as f64 / self.totals.count as f64
    }

    /// Whether one of the notes contains this text.
    pub fn notes(&self, text: &str) -> bool {
        let notes = self.json["notes"].as_array().into_iter().flatten();
        notes.filter_map(Value::as_str).any(|note| note.contains(text))
    }
}

/// What a failed assertion shows: the incomplete sites come first.
impl Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", self.json)?;
        let mut sites: Vec<_> = self.sites.iter().collect();
        sites.sort_by_key(|site| site.complete);
        sites.iter().take(30).try_for_each(|site| writeln!(out, "{site}"))?;
        write!(out, "({} sites)", sites.len())
    }
}

fn number(json: &Value, name: &str) -> Result<u64> {
    json[name].as_u64().with_context(|| format!("no {name} in {json}"))
}
