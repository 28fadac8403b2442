//! Parses a profile a part at a time, so that a limit is met before the memory is spent.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use foldhash::HashSet;
use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::limits::{Budget, Limits, PART_BYTES, PART_VALUES, TooLarge, count_values};
use crate::{Frame, Profile, SavedNote, Site, View};

/// How much JSON the part that is being parsed has had, give or take a buffer.
#[derive(Clone, Copy, Default)]
pub struct PartSize {
    bytes: u64,
    values: u64,
}

/// Fails once a part is too large.
pub struct Metered<'a, R> {
    pub json: R,
    pub part: &'a Cell<PartSize>,
    pub limits: Limits,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, mut part) = (self.json.read(buffer)?, self.part.get());
        part.bytes += length as u64;
        part.values += count_values(&buffer[..length]);
        self.part.set(part);
        self.limits.check(PART_BYTES, part.bytes)?;
        self.limits.check(PART_VALUES, part.values)?;
        Ok(length)
    }
}

/// Parses one profile from a [`Metered`] reader with the same `part`.
#[derive(Clone, Copy)]
pub struct ProfileParser<'a> {
    pub part: &'a Cell<PartSize>,
    pub limits: Limits,
}

impl<'de> Visitor<'de> for ProfileParser<'_> {
    type Value = Profile;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a profile")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Profile, A::Error> {
        let (mut version, mut sites, mut header) = (None, None, Vec::new());
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "format_version" => version = Some(super::known_version(map.next_value()?)?),
                "sites" => {
                    let header_size = self.part.take();
                    sites = Some(map.next_value_seed(Sites(self))?);
                    self.part.set(header_size);
                }
                _ => header.push((key, map.next_value()?)),
            }
        }
        self.part.take();
        let format_version = version.ok_or_else(|| Error::missing_field("format_version"))?;
        let Shown { view, notes, note_data } = fields(&header)?;
        Ok(Profile {
            format_version,
            method: fields(&header)?,
            measured: fields(&header)?,
            view,
            notes: SavedNote::join(notes, note_data),
            lost_blocks: None,
            sites: sites.ok_or_else(|| Error::missing_field("sites"))?,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Shown {
    view: View,
    notes: Vec<String>,
    note_data: Vec<SavedNote>,
}

/// Parses the fields that `T` has. With `serde(flatten)` the unknown ones would be built in memory too.
fn fields<T: DeserializeOwned, E: Error>(header: &[(String, Box<RawValue>)]) -> Result<T, E> {
    let map = MapDeserializer::new(header.iter().map(|(key, value)| (&**key, &**value)));
    T::deserialize(map).map_err(|error| E::custom(super::without_place(&error)))
}

/// For JSON that heaptrace itself has just written.
impl<'de> Deserialize<'de> for Profile {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(ProfileParser { part: &Cell::default(), limits: Limits::Lifted })
    }
}

/// Shares equal frames while reading, so that memory follows the distinct frames, not the file's size.
struct Sites<'a>(ProfileParser<'a>);

impl<'de> DeserializeSeed<'de> for Sites<'_> {
    type Value = Vec<Site>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Vec<Site>, D::Error> {
        from.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Sites<'_> {
    type Value = Vec<Site>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of sites")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Site>, A::Error> {
        let (mut known, mut budget) = (HashSet::default(), Budget::new(self.0.limits));
        let mut sites = Vec::new();
        while let Some(mut site) = list.next_element::<Site>()? {
            self.0.part.take();
            admit(&mut site, &mut known, &mut budget).map_err(A::Error::custom)?;
            sites.push(site);
        }
        sites.shrink_to_fit();
        Ok(sites)
    }
}

fn admit(site: &mut Site, known: &mut HashSet<Arc<Frame>>, budget: &mut Budget) -> Result<(), TooLarge> {
    for frame in &mut site.frames {
        match known.get(frame) {
            Some(shared) => *frame = shared.clone(),
            None => {
                budget.add_frame(frame)?;
                known.insert(frame.clone());
            }
        }
    }
    site.frames.shrink_to_fit();
    budget.add_site(site)
}
