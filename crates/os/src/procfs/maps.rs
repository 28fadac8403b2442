//! The mappings of a process, from `/proc/PID/maps`.

use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use heaptrace_common::preload::{REQUESTS_KEY, SESSION_KEY};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    /// Major and minor.
    pub device: (u32, u32),
    /// Zero for anonymous memory.
    pub inode: u64,
    /// A path to show, not to open: the file may be gone, or in another mount namespace.
    /// Empty, or a label such as `[heap]`, for anonymous memory.
    pub path: PathBuf,
    pub deleted: bool,
}

impl Mapping {
    pub fn range(&self) -> std::ops::Range<u64> {
        self.start..self.end
    }

    /// By its name, it is of a file that exists only in memory.
    pub fn is_shared_memory(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        let starts = ["/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "/anon_hugepage", "[anon_shmem:"];
        self.shared && starts.iter().any(|start| path.starts_with(start.as_bytes()))
    }

    /// The key, less its low byte, of a segment that heaptrace's preloaded library has attached.
    pub fn agent_key(&self) -> Option<i32> {
        let key = i32::from_str_radix(self.path.to_str()?.strip_prefix("/SYSV")?, 16).ok()? & !0xff;
        [REQUESTS_KEY, SESSION_KEY].contains(&key).then_some(key)
    }

    /// The memory that a patched process records into. It is known by its size.
    pub fn is_recorders(&self) -> bool {
        self.shared
            && self.end - self.start == heaptrace_common::recorder::SHARED_BYTES
            && self.path == std::path::Path::new("/dev/zero")
    }

    /// The process shares it with heaptrace, so it is none of the program's own memory.
    pub fn is_heaptraces(&self) -> bool {
        self.agent_key().is_some() || self.is_recorders()
    }
}

/// The one that holds `address`, of mappings that are in order.
pub fn at(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    mappings.get(mappings.partition_point(|it| it.end <= address)).filter(|it| it.start <= address)
}

pub fn parse(listing: impl BufRead) -> io::Result<Vec<Mapping>> {
    listing.split(b'\n').map(|line| parse_line(&line?)).collect()
}

pub fn parse_line(line: &[u8]) -> io::Result<Mapping> {
    let bad = |field: &str| {
        let line = line.escape_ascii();
        io::Error::new(io::ErrorKind::InvalidData, format!("bad {field} in the mapping `{line}`"))
    };
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut next = |name| fields.next().and_then(|f| str::from_utf8(f).ok()).ok_or_else(|| bad(name));
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let pair = |text: &str, between| text.split_once(between).and_then(|(a, b)| hex(a).zip(hex(b)));

    let range = pair(next("range")?, '-').filter(|(start, end)| start <= end);
    let (start, end) = range.ok_or_else(|| bad("range"))?;
    let &[read, write, execute, share] = next("permissions")?.as_bytes() else {
        return Err(bad("permissions"));
    };
    let offset = hex(next("offset")?).ok_or_else(|| bad("offset"))?;
    let (major, minor) = pair(next("device")?, ':').ok_or_else(|| bad("device"))?;
    let inode = next("inode")?.parse().map_err(|_| bad("inode"))?;
    let (path, deleted) = split_deleted(fields.next().unwrap_or_default().trim_ascii_start());
    Ok(Mapping {
        start,
        end,
        readable: read == b'r',
        writable: write == b'w',
        executable: execute == b'x',
        shared: share == b's',
        offset,
        device: (major as u32, minor as u32),
        inode,
        path,
        deleted,
    })
}

/// Takes off the mark that the kernel adds to the path of an unlinked file.
pub fn split_deleted(path: &[u8]) -> (PathBuf, bool) {
    let kept = path.strip_suffix(b" (deleted)");
    (OsStr::from_bytes(kept.unwrap_or(path)).into(), kept.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_lines_parse() {
        let listing = b"55d0-55e0 r-xp 00002000 fe:01 1234      /opt/my app/caf\xe9 (deleted)\n\
                        7f00-7f10 rw-s 00000000 00:00 0 \n\
                        7ff0-7ff8 ---p 00000000 00:00 0         [anon:two words]\n";
        let [code, shared, named] = parse(&listing[..]).unwrap().try_into().unwrap();
        assert_eq!(code.path.as_os_str().as_bytes(), b"/opt/my app/caf\xe9");
        assert_eq!((code.start, code.end, code.offset), (0x55d0, 0x55e0, 0x2000));
        assert_eq!((code.device, code.inode), ((0xfe, 1), 1234));
        assert!(code.deleted && code.executable && !code.writable);
        assert!(shared.shared && shared.path.as_os_str().is_empty());
        assert_eq!(named.path, std::path::Path::new("[anon:two words]"));
    }

    #[test]
    fn broken_lines_name_their_field() {
        for (line, field) in [
            ("", "range"),
            ("20-10 r-xp 0 0:0 0", "range"),
            ("10-20 rx 0 0:0 0", "permissions"),
            ("10-20 r-xp z 0:0 0", "offset"),
            ("10-20 r-xp 0 00 0", "device"),
            ("10-20 r-xp 0 0:0", "inode"),
        ] {
            let error = parse_line(line.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(&format!("bad {field}")), "{error}");
        }
    }
}
