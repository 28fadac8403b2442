//! A heap profile as Go writes one: gzipped protocol buffers with four sample types.

mod proto;

use std::io::{self, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;

use super::summary;
use crate::model::{Frame, Metric, Profile, Sampling};
use crate::text::printable;

const SAMPLE_TYPES: [(Metric, &str, &str); 4] = [
    (Metric::AllocCount, "alloc_objects", "count"),
    (Metric::AllocBytes, "alloc_space", "bytes"),
    (Metric::LiveCount, "inuse_objects", "count"),
    (Metric::LiveBytes, "inuse_space", "bytes"),
];

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    builder.string("");
    builder.header(profile);
    let names: HashMap<u32, &str> = profile.processes.iter().map(|p| (p.pid, &*p.name)).collect();
    for site in &profile.sites {
        let calls = site.common_frames(profile.view.group_by).split_inclusive(|frame| !frame.inlined);
        let mut labels = vec![builder.label("pid", &site.pid.to_string())];
        labels.extend(names.get(&site.pid).map(|name| builder.label("process", name)));
        let sample = proto::Sample {
            location_ids: calls.map(|frames| builder.location(frames)).collect(),
            values: SAMPLE_TYPES.map(|(metric, ..)| signed(site.totals.get(metric))).into(),
            labels,
        };
        builder.message.samples.push(sample);
    }
    // pprof takes the first mapping for the program.
    let proto::Profile { mappings, strings, .. } = &mut builder.message;
    mappings.sort_by_key(|mapping| strings[mapping.file as usize].contains(".so"));

    let mut packed = GzEncoder::new(out, Compression::fast());
    packed.write_all(&builder.message.encode_to_vec())?;
    packed.try_finish()
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

#[derive(Default)]
struct Builder<'a> {
    message: proto::Profile,
    strings: HashMap<String, i64>,
    functions: HashMap<(i64, i64), u64>,
    /// By module, build id and load address.
    mappings: HashMap<(i64, i64, u64), usize>,
    locations: HashMap<&'a [Arc<Frame>], u64>,
}

impl<'a> Builder<'a> {
    fn header(&mut self, profile: &Profile) {
        for (metric, name, unit) in SAMPLE_TYPES {
            let sample_type = self.value_type(name, unit);
            if metric == profile.view.ranked_by {
                self.message.default_sample_type = sample_type.name;
            }
            self.message.sample_types.push(sample_type);
        }
        let capture = &profile.capture;
        self.message.period_type = Some(self.value_type("space", "bytes"));
        self.message.period =
            if let Some(Sampling::SampleBytes(rate)) = capture.sampling { signed(rate) } else { 1 };
        self.message.time_nanos = signed(capture.started_unix_ms).saturating_mul(1_000_000);
        self.message.duration_nanos = signed(capture.duration_ms).saturating_mul(1_000_000);
        let mut comments =
            [summary::warnings(profile), summary::omissions(profile), summary::remarks(profile)].concat();
        if !profile.tracked_frees {
            comments.push("inuse_objects and inuse_space were not measured, and read as zero.".into());
        }
        self.message.comments = comments.iter().map(|comment| self.string(comment)).collect();
    }

    fn value_type(&mut self, name: &str, unit: &str) -> proto::ValueType {
        proto::ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn label(&mut self, key: &str, text: &str) -> proto::Label {
        proto::Label { key: self.string(key), text: self.string(text) }
    }

    /// pprof prints these on terminals as they are.
    fn string(&mut self, text: &str) -> i64 {
        if let Some(index) = self.strings.get(text) {
            return *index;
        }
        let index = self.message.strings.len() as i64;
        self.message.strings.push(printable(text).into());
        self.strings.insert(text.into(), index);
        index
    }

    /// `frames` are those of one return address, and never empty.
    fn location(&mut self, frames: &'a [Arc<Frame>]) -> u64 {
        if let Some(id) = self.locations.get(frames) {
            return *id;
        }
        let id = self.message.locations.len() as u64 + 1;
        let location = proto::Location {
            id,
            mapping_id: self.mapping(&frames[0]),
            // Inside the call instruction, should pprof be asked to look it up again.
            address: frames[0].address.saturating_sub(1),
            lines: frames.iter().map(|frame| self.line(frame)).collect(),
        };
        self.message.locations.push(location);
        self.locations.insert(frames, id);
        id
    }

    fn line(&mut self, frame: &Frame) -> proto::Line {
        let (name, file) =
            (self.string(&frame.label()), self.string(frame.file.as_deref().unwrap_or_default()));
        let functions = &mut self.message.functions;
        let function_id = *self.functions.entry((name, file)).or_insert_with(|| {
            functions.push(proto::Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        proto::Line { function_id, line: frame.line.unwrap_or(0).into() }
    }

    /// A mapping runs from its module's load address to just past the last frame in it.
    fn mapping(&mut self, frame: &Frame) -> u64 {
        let Some(module) = &frame.module else { return 0 };
        let (file, build_id) =
            (self.string(module), self.string(frame.build_id.as_deref().unwrap_or_default()));
        let start = frame.offset.map_or(0, |offset| frame.address.saturating_sub(offset));
        let mappings = &mut self.message.mappings;
        let at = *self.mappings.entry((file, build_id, start)).or_insert_with(|| {
            let id = mappings.len() as u64 + 1;
            mappings.push(proto::Mapping {
                id,
                start,
                file,
                build_id,
                has_functions: true,
                ..Default::default()
            });
            mappings.len() - 1
        });
        let mapping = &mut mappings[at];
        mapping.limit = mapping.limit.max(frame.address.saturating_add(1));
        mapping.has_filenames |= frame.file.is_some();
        mapping.has_line_numbers |= frame.line.is_some();
        mapping.has_inline_frames |= frame.inlined;
        mapping.id
    }
}
