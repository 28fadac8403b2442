//! Parses a profile a part at a time, so that a limit is met before the memory is spent.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use foldhash::HashSet;
use serde::de::value::{MapAccessDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::limits::{Budget, Limits, PART_BYTES, PART_VALUES, TooLarge, count_values};
use crate::{Frame, Profile, Site};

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

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Profile, A::Error> {
        let mut header = Header { map, parser: self, is_at_sites: false, sites: Vec::new() };
        let profile = Profile::deserialize(MapAccessDeserializer::new(&mut header))?;
        self.part.take();
        Ok(Profile { sites: header.sites, ..profile })
    }
}

/// The fields of a profile. It keeps the sites, and passes on an empty list for them.
struct Header<'a, A> {
    map: A,
    parser: ProfileParser<'a>,
    is_at_sites: bool,
    sites: Vec<Site>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Header<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        let Some(key) = self.map.next_key::<String>()? else { return Ok(None) };
        self.is_at_sites = key == "sites";
        seed.deserialize(StrDeserializer::new(&key)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        if !self.is_at_sites {
            return self.map.next_value_seed(seed);
        }
        let header = self.parser.part.take();
        self.sites = self.map.next_value_seed(Sites(self.parser))?;
        self.parser.part.set(header);
        seed.deserialize(SeqDeserializer::new(std::iter::empty::<()>()))
    }
}

/// For JSON that heaptrace itself has just written.
pub fn sites<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Site>, D::Error> {
    Sites(ProfileParser { part: &Cell::default(), limits: Limits::Lifted }).deserialize(from)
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
