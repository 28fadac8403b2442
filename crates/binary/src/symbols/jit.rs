//! The map in which a JIT names its code: lines of `START SIZE NAME`, with the numbers in hex.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use heaptrace_os::elf::FileId;
use heaptrace_os::files::root;
use rustix::fs::{Mode, OFlags};

use super::{Symbol, calls_within};

const MAX_LINE: u64 = 64 << 10;

/// Only so much of a map is read, from its end, where the lines that count most are.
const MAX_MAP: u64 = 512 << 20;

/// The names that one process's JIT gives to its code.
#[derive(Debug)]
pub struct JitMap {
    /// Held in place of the root, since a container's mounts come apart when it stops.
    tmp: Option<File>,
    name: String,
    uid: u32,
    read: Mutex<Answers>,
}

/// What the map said when it was last read.
#[derive(Debug, Default)]
struct Answers {
    version: Option<FileId>,
    by_address: HashMap<u64, Option<Symbol>>,
}

impl JitMap {
    /// `root` is the process's root directory and `inner_pid` its pid in its own namespace.
    /// Reads nothing yet: the map may appear later, and is still found after the process exits.
    pub fn new(root: Option<Arc<File>>, inner_pid: u32, uid: u32) -> Self {
        let tmp = root::locate(root.as_deref(), Path::new("/tmp"));
        Self { tmp, name: format!("perf-{inner_pid}.map"), uid, read: Mutex::default() }
    }

    /// The function before each of the sorted `return_addresses`.
    pub(super) fn symbols(&self, return_addresses: &[u64]) -> Vec<Option<Symbol>> {
        let mut read = self.read.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = self.open() {
            let version = FileId::of(&file).ok();
            if version != read.version || return_addresses.iter().any(|at| !read.by_address.contains_key(at))
            {
                let found = scan(tail(file), return_addresses);
                let by_address = return_addresses.iter().copied().zip(found).collect();
                *read = Answers { version, by_address };
            }
        }
        return_addresses.iter().map(|at| read.by_address.get(at).cloned().flatten()).collect()
    }

    /// Anyone can write to `/tmp`, so only a file of the process's user or of root is believed.
    fn open(&self) -> Option<File> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let located =
            File::from(rustix::fs::openat(self.tmp.as_ref()?, &self.name, flags, Mode::empty()).ok()?);
        [0, self.uid].contains(&located.metadata().ok()?.uid()).then(|| root::open_regular(&located))?
    }
}

fn tail(mut file: File) -> impl BufRead {
    let length = file.metadata().map_or(0, |stat| stat.len());
    let cut = length > MAX_MAP && file.seek(SeekFrom::Start(length - MAX_MAP)).is_ok();
    let mut map = BufReader::with_capacity(64 << 10, file.take(length.min(MAX_MAP)));
    if cut {
        // A failure here shows again at the next read.
        let _ = map.skip_until(b'\n');
    }
    map
}

/// A JIT reuses its memory, so a later line overrides an earlier one.
fn scan(mut map: impl BufRead, return_addresses: &[u64]) -> Vec<Option<Symbol>> {
    let mut found = vec![None; return_addresses.len()];
    let mut line = Vec::new();
    while map.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        // A line with no end is too long, or still being written.
        if line.last() != Some(&b'\n') {
            if !map.skip_until(b'\n').is_ok_and(|length| length > 0) {
                break;
            }
        } else if let Some((start, size, name)) = parse(&line) {
            for slot in &mut found[calls_within(return_addresses, start, size)] {
                *slot = Some(Symbol { name: String::from_utf8_lossy(name).into_owned(), start });
            }
        }
        line.clear();
    }
    found
}

fn parse(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut number = || {
        let digits = str::from_utf8(fields.next()?).ok()?;
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    Some((start, size, fields.next().map(<[u8]>::trim_ascii).filter(|name| !name.is_empty())?))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn names(found: Vec<Option<Symbol>>) -> Vec<String> {
        found.into_iter().map(|symbol| symbol.map(|symbol| symbol.name).unwrap_or_default()).collect()
    }

    #[test]
    fn reads_the_jvm_node_and_python_and_skips_broken_lines() {
        let long = format!("4000 10 {} 4000 10 tail\n", "x".repeat(MAX_LINE as usize - 9));
        let map = "0x0000000000001000 0x0000000000000020 void Cache.put(int, long)\n\
                   2000 1f JS:*grow /srv/my app.js:3:14\n\
                   3000 b py::load:/srv/app.py\n\
                   4000 10\n4000 zz name\n\n4000 10 \nffffffffffffffff 10 end\n"
            .to_owned()
            + &long
            + "4000 10 half writ";
        let found = names(scan(map.as_bytes(), &[0x1000, 0x1020, 0x1021, 0x2001, 0x300a, 0x4008]));
        let java = "void Cache.put(int, long)";
        assert_eq!(found, ["", java, "", "JS:*grow /srv/my app.js:3:14", "py::load:/srv/app.py", ""]);
    }

    #[test]
    fn follows_a_map_that_appears_grows_and_goes_but_no_link() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("tmp")).unwrap();
        let path = root.path().join("tmp/perf-7.map");
        let uid = rustix::process::getuid().as_raw();
        let map = JitMap::new(Some(Arc::new(File::open(root.path()).unwrap())), 7, uid);
        let name = || names(map.symbols(&[0x18])).concat();
        fs::write(root.path().join("secret"), "10 10 secret\n").unwrap();
        std::os::unix::fs::symlink("../secret", &path).unwrap();
        assert_eq!(name(), "");
        fs::remove_file(&path).unwrap();
        fs::write(&path, "10 10 old\n").unwrap();
        assert_eq!(name(), "old");
        fs::write(&path, "10 10 old\n14 10 new\n").unwrap();
        assert_eq!(name(), "new");
        fs::remove_file(&path).unwrap();
        assert_eq!(name(), "new");
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn the_last_line_that_covers_a_call_names_it(lines in prop::collection::vec((0..50u64, 0..20u64), 0..12)) {
            let map: String =
                lines.iter().enumerate().map(|(n, (start, size))| format!("{start:x} {size:x} f{n}\n")).collect();
            let addresses: Vec<u64> = (1..80).collect();
            let last = |at: &u64| lines.iter().rposition(|&(start, size)| (start..start + size).contains(&(at - 1)));
            let expected: Vec<_> = addresses.iter().map(|at| last(at).map_or(String::new(), |n| format!("f{n}"))).collect();
            prop_assert_eq!(names(scan(map.as_bytes(), &addresses)), expected);
        }
    }
}
