//! The files that `heaptrace report` reads. [`recognise`] is the one place that tells them apart.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;
use heaptrace_profile::Profile;
use heaptrace_profile::limits::{Limits, UNPACKED, USUAL_PACKING};

/// How much of a file's start decides what it is.
const HEAD: u64 = 64 << 10;

enum Kind {
    Profile,
    Gzip,
    /// Or any other text, in which a log may yet start.
    Log,
    /// Not readable. The words complete "it is".
    Other(&'static str),
}

fn recognise(head: &[u8]) -> Kind {
    match head.trim_ascii_start() {
        [0x1f, 0x8b, ..] => Kind::Gzip,
        [b'{', ..] if memchr::memmem::find(head, b"\"format_version\"").is_some() => Kind::Profile,
        _ if heaptrace_trace::calllog::read::is_log(head) => Kind::Log,
        [] | [b'{', ..] => Kind::Profile,
        [0x7f, b'E', b'L', b'F', ..] => {
            Kind::Other("a program or a core file (for a core, see `heaptrace objects`)")
        }
        [b'<', ..] => Kind::Other("HTML or SVG, which is for a browser"),
        _ if head.len() as u64 == HEAD && !head.contains(&0) => Kind::Log,
        _ => Kind::Other("not a heaptrace profile, nor a log"),
    }
}

/// Reads a file, or the standard input for `-`.
pub fn read(path: &Path, limits: Limits) -> Result<Profile> {
    let profile = if path == Path::new("-") {
        parse(&mut io::stdin(), false, limits)
    } else {
        File::open(path).map_err(Into::into).and_then(|mut file| parse(&mut file, false, limits))
    };
    profile.with_context(|| format!("cannot read `{}`", path.display()))
}

/// A file of text, which may be gzipped, or the standard input for `-`.
pub fn open_text(path: &Path) -> Result<impl Read> {
    let file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut file = BufReader::new(file);
    let is_packed = matches!(recognise(io::BufRead::fill_buf(&mut file)?), Kind::Gzip);
    let text: Box<dyn Read> = if is_packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(BufReader::new(heaptrace_profile::text::decoded(text)))
}

fn parse(source: &mut dyn Read, unpacked: bool, limits: Limits) -> Result<Profile> {
    let (mut source, mut head) = (heaptrace_profile::text::decoded(source), Vec::new());
    match source.by_ref().take(HEAD).read_to_end(&mut head) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => bail!(error),
        Err(_) if !matches!(recognise(&head), Kind::Log) => bail!("it is truncated; copy it again"),
        _ => {}
    }
    let head = &head[..];
    let whole = BufReader::with_capacity(HEAD as usize, head.chain(source));
    let what = match recognise(head) {
        Kind::Profile => return heaptrace_profile::load::load(whole, limits),
        Kind::Log => return heaptrace_trace::calllog::read::read(whole, limits),
        Kind::Gzip if !unpacked => {
            let packed_bytes = &Cell::new(0);
            let packed = Watched(whole, |length| {
                packed_bytes.set(packed_bytes.get() + length);
                Ok(())
            });
            let mut bytes = 0u64;
            let mut text = Watched(MultiGzDecoder::new(BufReader::new(packed)), |length| {
                bytes += length;
                Ok(limits.check(UNPACKED, bytes.saturating_sub(USUAL_PACKING * packed_bytes.get()))?)
            });
            return parse(&mut text, true, limits);
        }
        Kind::Other(what) if !unpacked => what,
        _ => "compressed, but not JSON (a pprof file is for `go tool pprof`)",
    };
    bail!("it is {what}; `report` reads what a trace saves with -o FILE.json, and what `log` writes")
}

/// Tells the function the length of each read, and fails if that does.
struct Watched<R, F: FnMut(u64) -> io::Result<()>>(R, F);

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(length as u64).map(|()| length)
    }
}
