//! The format of source maps (ECMA-426), which lead from a place in a generated script to one in its sources.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// A line and a column in UTF-16 units, both from zero.
pub type Place = (u32, u32);

const NONE: u32 = !0;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document<'a> {
    source_root: Option<String>,
    #[serde(default)]
    sources: Vec<Option<String>>,
    #[serde(default)]
    names: Vec<String>,
    #[serde(default, borrow)]
    mappings: Cow<'a, str>,
    /// A map may instead be made of others.
    #[serde(default, borrow)]
    sections: Vec<Section<'a>>,
}

#[derive(Deserialize)]
struct Section<'a> {
    offset: Offset,
    #[serde(borrow)]
    map: Document<'a>,
}

#[derive(Deserialize)]
struct Offset {
    line: u32,
    column: u32,
}

/// It lasts until the next one, or the end of its line. `source` and `name` are indices, or [`NONE`].
struct Segment {
    start: Place,
    source: u32,
    line: u32,
    name: u32,
}

#[derive(Default)]
pub struct SourceMap {
    sources: Vec<Option<String>>,
    names: Vec<String>,
    segments: Vec<Segment>,
}

/// Takes a number in base 64, whose digits have five bits each and whose lowest bit is its sign.
fn take_number(digits: &mut std::str::Bytes) -> Option<i64> {
    let mut value = 0;
    for shift in (0..35).step_by(5) {
        let digit = match digits.next()? {
            letter @ b'A'..=b'Z' => letter - b'A',
            letter @ b'a'..=b'z' => letter - b'a' + 26,
            number @ b'0'..=b'9' => number - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return None,
        };
        value |= i64::from(digit & 31) << shift;
        if digit < 32 {
            return Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) });
        }
    }
    None
}

impl SourceMap {
    /// `resolve` turns a source's URL into what is shown. The result takes about `most_bytes` at most.
    pub fn parse(json: &[u8], resolve: &dyn Fn(&str) -> String, most_bytes: usize) -> Result<Self> {
        let (mut map, mut room) = (Self::default(), most_bytes);
        map.add(serde_json::from_slice(json).context("it is no source map")?, (0, 0), resolve, &mut room)?;
        map.segments.sort_by_key(|segment| segment.start);
        Ok(map)
    }

    fn add(
        &mut self,
        document: Document,
        offset: Place,
        resolve: &dyn Fn(&str) -> String,
        room: &mut usize,
    ) -> Result<()> {
        const DAMAGED: &str = "its mappings are damaged";
        let mut take =
            |bytes: usize| room.checked_sub(bytes).map(|left| *room = left).context("it is too large");
        let (first_source, first_name) = (self.sources.len(), self.names.len());
        let root = document.source_root.filter(|root| !root.is_empty());
        let root = root.map_or(String::new(), |root| format!("{}/", root.strip_suffix('/').unwrap_or(&root)));
        for source in document.sources {
            let source = source.map(|source| resolve(&format!("{root}{source}")));
            take(size_of::<String>() + source.as_ref().map_or(0, String::len))?;
            self.sources.push(source);
        }
        take(document.names.iter().map(|name| size_of::<String>() + name.len()).sum())?;
        self.names.extend(document.names);

        let moved = |(line, column): Place| {
            Some((offset.0.checked_add(line)?, column.checked_add(if line == 0 { offset.1 } else { 0 })?))
        };
        // The column, the source, the line and the column there, and the name. Each is given as a step.
        let mut fields = [0u32; 5];
        for (line, text) in (0..).zip(document.mappings.split(';')) {
            fields[0] = 0;
            for segment in text.split(',').filter(|segment| !segment.is_empty()) {
                let (mut digits, mut count) = (segment.bytes(), 0);
                while digits.len() > 0 {
                    let (field, step) =
                        fields.get_mut(count).zip(take_number(&mut digits)).context(DAMAGED)?;
                    *field = u32::try_from(i64::from(*field) + step).ok().context(DAMAGED)?;
                    count += 1;
                }
                ensure!(matches!(count, 1 | 4 | 5), DAMAGED);
                let index = |field: usize, first: usize, end: usize| match count > field {
                    true => {
                        first.checked_add(fields[field] as usize).filter(|at| *at < end).map(|at| at as u32)
                    }
                    false => Some(NONE),
                };
                take(size_of::<Segment>())?;
                self.segments.push(Segment {
                    start: moved((line, fields[0])).context(DAMAGED)?,
                    source: index(1, first_source, self.sources.len()).context(DAMAGED)?,
                    line: fields[2],
                    name: index(4, first_name, self.names.len()).context(DAMAGED)?,
                });
            }
        }
        document.sections.into_iter().try_for_each(|Section { offset, map }| {
            self.add(map, moved((offset.line, offset.column)).context(DAMAGED)?, resolve, room)
        })
    }

    pub fn bytes(&self) -> usize {
        let texts = self.sources.iter().flatten().chain(&self.names);
        self.segments.len() * size_of::<Segment>()
            + texts.map(|it| size_of::<String>() + it.len()).sum::<usize>()
    }

    /// Those that start at `place` or before, nearest first.
    fn before(&self, place: Place) -> impl Iterator<Item = &Segment> {
        self.segments[..self.segments.partition_point(|segment| segment.start <= place)].iter().rev()
    }

    /// The source, and the line in it from one.
    pub fn origin(&self, place: Place) -> Option<(&str, u32)> {
        let segment = self.before(place).next().filter(|segment| segment.start.0 == place.0)?;
        Some((self.sources.get(segment.source as usize)?.as_deref()?, segment.line.checked_add(1)?))
    }

    /// Where the words before `place` start, nearest first, each with the name that it had in the source.
    pub fn names_before(&self, place: Place) -> impl Iterator<Item = (Place, Option<&str>)> {
        self.before(place).map(|it| (it.start, self.names.get(it.name as usize).map(String::as_str)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn parse(json: serde_json::Value) -> Result<SourceMap> {
        SourceMap::parse(json.to_string().as_bytes(), &str::to_owned, 1 << 20)
    }

    fn digits(number: i64) -> String {
        const ALPHABET: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
        let (mut rest, mut text) = (number.abs() << 1 | i64::from(number < 0), String::new());
        loop {
            text.push(ALPHABET[(rest & 31 | i64::from(rest > 31) << 5) as usize].into());
            rest >>= 5;
            if rest == 0 {
                return text;
            }
        }
    }

    #[test]
    fn sections_have_their_own_sources_and_offsets() {
        let section = |line, column, source| {
            let map =
                json!({"sourceRoot": "src", "sources": [source], "names": ["f"], "mappings": "AACAA,E;AACA"});
            json!({"offset": {"line": line, "column": column}, "map": map})
        };
        let map = parse(json!({"sections": [section(0, 0, "a.js"), section(1, 10, "b.js")]})).unwrap();
        let places = [(0, 1), (0, 2), (1, 9), (1, 11), (2, 0), (3, 0)];
        let [a, b] = ["src/a.js", "src/b.js"];
        assert_eq!(
            places.map(|it| map.origin(it)),
            [Some((a, 2)), None, Some((a, 3)), Some((b, 2)), Some((b, 3)), None]
        );
        assert_eq!(map.names_before((1, 11)).next(), Some(((1, 10), Some("f"))));
    }

    #[test]
    fn a_map_that_needs_too_much_memory_is_refused() {
        assert!(parse(json!({"mappings": "A,".repeat(60_000)})).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_column_has_the_line_of_the_last_segment_before(
            lines in prop::collection::btree_map(0..5000i64, 0..1i64 << 31, 0..20),
            wanted in 0..5000u32,
        ) {
            let (mut segments, mut last) = (Vec::new(), (0, 0));
            for (&column, &line) in &lines {
                segments.push([column - last.0, 0, line - last.1, 0].map(digits).concat());
                last = (column, line);
            }
            let map = parse(json!({"sources": ["a.js"], "mappings": segments.join(",")})).unwrap();
            let expected = lines.range(..=i64::from(wanted)).next_back().map(|(_, line)| ("a.js", *line as u32 + 1));
            prop_assert_eq!(map.origin((0, wanted)), expected);
        }

        #[test]
        fn any_mappings_are_refused_or_lead_to_a_source(mappings in "(AAAA|[ACDg/+,;é]){0,12}", column in 0..9u32) {
            if let Ok(map) = parse(json!({"sources": ["a.js", null], "mappings": mappings})) {
                prop_assert!(map.origin((0, column)).is_none_or(|(source, line)| source == "a.js" && line > 0));
            }
        }
    }
}
