//! A heap profile as Go writes one: gzipped protocol buffers with four sample types.

pub(super) mod proto;
pub mod served;

use std::hash::BuildHasher;
use std::io::{self, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use foldhash::quality::FixedState;
use heaptrace_profile::text::printable;
use heaptrace_profile::{Frame, Metric, Profile, Sampling, Site};
use prost::Message;

use super::summary;

const SAMPLE_TYPES: [(Metric, &str, &str); 4] = [
    (Metric::AllocCount, "alloc_objects", "count"),
    (Metric::AllocBytes, "alloc_space", "bytes"),
    (Metric::LiveCount, "inuse_objects", "count"),
    (Metric::LiveBytes, "inuse_space", "bytes"),
];

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    pack(&Builder::build(profile), out)
}

fn pack(message: &proto::Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut packed = GzEncoder::new(out, Compression::fast());
    packed.write_all(&message.encode_to_vec())?;
    packed.try_finish()
}

/// Inside the call instruction, should pprof be asked to look it up again. A runtime's frame has none, yet Alloy
/// tells stacks apart by their addresses alone. So it gets one that stands for its function and line.
fn address(frame: &Frame) -> u64 {
    match frame.runtime() {
        Some(_) => FixedState::default().hash_one(frame) >> 16,
        None => frame.address.saturating_sub(1),
    }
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
    fn build(profile: &'a Profile) -> proto::Profile {
        Self::start(profile).finish()
    }

    /// With a sample for each site.
    fn start(profile: &'a Profile) -> Self {
        let mut builder = Self::default();
        builder.string("");
        builder.header(profile);
        let names: HashMap<u32, &str> = profile.processes.iter().map(|p| (p.pid, &*p.name)).collect();
        for site in &profile.sites {
            let mut labels = vec![builder.label("pid", &site.pid.to_string())];
            labels.extend(names.get(&site.pid).map(|name| builder.label("process", name)));
            builder.sample(site, site.common_frames(profile.view.group_by), labels);
        }
        builder
    }

    /// pprof takes the first mapping for the program, and Parca wants them numbered in order.
    fn finish(mut self) -> proto::Profile {
        let proto::Profile { mappings, locations, strings, .. } = &mut self.message;
        mappings.sort_by_key(|mapping| strings[mapping.file as usize].contains(".so"));
        let mut new_ids = vec![0; mappings.len() + 1];
        for (mapping, id) in mappings.iter_mut().zip(1..) {
            new_ids[std::mem::replace(&mut mapping.id, id) as usize] = id;
        }
        locations.iter_mut().for_each(|location| location.mapping_id = new_ids[location.mapping_id as usize]);
        self.message
    }

    fn sample(&mut self, site: &Site, frames: &'a [Arc<Frame>], labels: Vec<proto::Label>) {
        let calls = frames.split_inclusive(|frame| !frame.inlined);
        let sample = proto::Sample {
            location_ids: calls.map(|frames| self.location(frames)).collect(),
            values: SAMPLE_TYPES.map(|(metric, ..)| signed(site.totals.get(metric))).into(),
            labels,
        };
        self.message.samples.push(sample);
    }

    fn comment(&mut self, text: &str) {
        let index = self.string(text);
        self.message.comments.push(index);
    }

    fn header(&mut self, profile: &Profile) {
        for (metric, name, unit) in SAMPLE_TYPES {
            let sample_type = self.value_type(name, unit);
            if metric == profile.view.ranked_by {
                self.message.default_sample_type = sample_type.name;
            }
            self.message.sample_types.push(sample_type);
        }
        let capture = &profile.method.capture;
        self.message.period_type = Some(self.value_type("space", "bytes"));
        self.message.period =
            if let Some(Sampling::SampleBytes(rate)) = capture.sampling { signed(rate) } else { 1 };
        self.message.time_nanos = signed(capture.started_unix_ms).saturating_mul(1_000_000);
        self.message.duration_nanos = signed(capture.duration_ms).saturating_mul(1_000_000);
        let mut comments =
            [summary::warnings(profile), summary::omissions(profile), summary::remarks(profile)].concat();
        if !profile.method.tracked_frees {
            comments.push("inuse_objects and inuse_space were not measured, and read as zero.".into());
        }
        comments.iter().for_each(|comment| self.comment(comment));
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
            address: address(&frames[0]),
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
        mapping.limit = mapping.limit.max(frame.address.max(address(frame)).saturating_add(1));
        mapping.has_filenames |= frame.file.is_some();
        mapping.has_line_numbers |= frame.line.is_some();
        mapping.has_inline_frames |= frame.inlined;
        mapping.id
    }
}
