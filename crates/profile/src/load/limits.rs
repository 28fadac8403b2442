//! How much a file may ask of `report`. A small file can stand for a vast one, and within these limits
//! any report of it fits in 2 GB of address space.

use std::{fmt, io};

use crate::text::printable;
use crate::{Bucket, Frame, Site};

/// The most of one thing that a file may have.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    most: u64,
    /// Completes "it has".
    excess: &'static str,
}

const fn limit(most: u64, excess: &'static str) -> Limit {
    Limit { most, excess }
}

const SITES: Limit = limit(500_000, "over 500,000 sites");
const FRAMES: Limit = limit(20_000_000, "over 20 million frames in its stacks");
const MEMORY: Limit = limit(512 << 20, "over 512 MiB of sites, names and live blocks to hold");
/// A part is a site, all of a profile but its sites, or a record of a log.
pub const PART_BYTES: Limit = limit(32 << 20, "a site or a header of over 32 MiB");
pub const PART_VALUES: Limit = limit(1_000_000, "a site, a header or a record of over a million values");
pub const PROCESS_NAME: Limit = limit(4096, "a process whose name is over 4 KiB long");
pub const OTHER_LINES: Limit = limit(10_000_000, "over 10 million lines in a row with no record of a log");
/// Of what a gzip file unpacks to beyond [`USUAL_PACKING`] times its size.
pub const UNPACKED: Limit =
    limit(256 << 20, "gzip data that unpacks to over 256 MiB plus 200 times its size");
pub const USUAL_PACKING: u64 = 200;
pub const FLAME_GRAPH: Limit =
    limit(768 << 20, "over 768 MiB of stacks for an SVG to draw (HTML has no such limit)");

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Limits {
    #[default]
    Enforced,
    Lifted,
}

impl Limits {
    pub fn check(self, limit: Limit, amount: u64) -> Result<(), TooLarge> {
        if amount > limit.most && self == Self::Enforced { Err(TooLarge(limit)) } else { Ok(()) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TooLarge(Limit);

impl TooLarge {
    /// Ends every message.
    pub const REMEDY: &str = "if you trust the file and have the memory, add --no-limits";
}

impl fmt::Display for TooLarge {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "it has {}, which is past the limit; {}", self.0.excess, Self::REMEDY)
    }
}

impl std::error::Error for TooLarge {}

impl From<TooLarge> for io::Error {
    fn from(error: TooLarge) -> Self {
        Self::other(error)
    }
}

/// At least as many as this JSON has values.
pub fn count_values(json: &[u8]) -> u64 {
    json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() as u64
}

/// What a reader has kept of one profile so far.
#[derive(Default)]
pub struct Budget {
    pub limits: Limits,
    sites: u64,
    frames: u64,
    bytes: u64,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn add_bytes(&mut self, bytes: usize) -> Result<(), TooLarge> {
        self.bytes += bytes as u64;
        self.limits.check(MEMORY, self.bytes)
    }

    /// Reports keep a second copy, with its control characters spelled out.
    pub fn add_text(&mut self, text: &str) -> Result<(), TooLarge> {
        self.add_bytes(text.len() + printable(text).len())
    }

    /// For a frame that no earlier stack had.
    pub fn add_frame(&mut self, frame: &Frame) -> Result<(), TooLarge> {
        /// The frame, and its entries in the tables of a report.
        const FIXED_BYTES: usize = 400;
        let texts = [&frame.function, &frame.file, &frame.module, &frame.build_id];
        texts.into_iter().flatten().try_for_each(|text| self.add_text(text))?;
        self.add_bytes(FIXED_BYTES)
    }

    pub fn add_site(&mut self, site: &Site) -> Result<(), TooLarge> {
        self.sites += 1;
        self.frames += site.frames.len() as u64;
        self.limits.check(SITES, self.sites)?;
        self.limits.check(FRAMES, self.frames)?;
        let buckets =
            site.live_sizes.capacity() + site.ages.as_ref().map_or(0, |ages| ages.buckets.capacity());
        let words = site.frames.capacity() + site.history.capacity() + 2 * site.left_behind.capacity();
        self.add_bytes(size_of::<Site>() + 8 * words + size_of::<Bucket>() * buckets)
    }
}
