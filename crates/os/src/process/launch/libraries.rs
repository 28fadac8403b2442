//! Predicts the files that a command will map. A file that is missed is probed a moment after it is
//! mapped instead, and the report says so.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::ReadCache;
use object::read::elf::{ElfFile, ProgramHeader};

use super::find_program;
use crate::elf::NativeHeader;
use crate::own::user::User;

/// Programs that run one of their arguments.
const RUNNERS: &[&str] = &[
    "sh", "bash", "dash", "env", "nice", "nohup", "setsid", "setarch", "stdbuf", "taskset", "time",
    "timeout", "unshare",
];
const MOST_PROGRAMS: usize = 8;

pub fn expected(program: &Path, arguments: &[OsString], user: Option<&User>) -> Vec<PathBuf> {
    let mut programs = vec![program.to_owned()];
    let mut files = Vec::new();
    let mut line: Vec<Vec<u8>> = arguments[1..].iter().map(|argument| argument.as_bytes().into()).collect();
    let mut next = 0;
    while let Some(program) = programs.get(next).filter(|_| next < MOST_PROGRAMS).cloned() {
        next += 1;
        let named = match script_commands(&program) {
            Some(commands) => commands,
            None if RUNNERS.iter().any(|runner| program.ends_with(runner)) => std::mem::take(&mut line),
            None => Vec::new(),
        };
        let words = named.iter().flat_map(|text| text.split(|byte| b" \t\n;&|()'\":".contains(byte)));
        for word in words.map(|word| word.strip_prefix(b"LD_PRELOAD=").unwrap_or(word)) {
            programs.extend(
                find_program(OsStr::from_bytes(word))
                    .filter(|path| path.is_file() && !programs.contains(path)),
            );
        }
        files.extend(linked_libraries(&program, user));
        files.push(program);
    }
    files
}

/// The parts of a script that are likely to name programs. `None` if the file is no script.
fn script_commands(script: &Path) -> Option<Vec<Vec<u8>>> {
    let mut text = Vec::new();
    script.is_file().then(|| File::open(script))?.ok()?.take(64 << 10).read_to_end(&mut text).ok()?;
    if text.contains(&0) {
        return None;
    }
    let lines = || text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_start);
    let interpreter = lines().take(1).filter_map(|line| line.strip_prefix(b"#!"));
    let replacements = lines().filter_map(|line| line.strip_prefix(b"exec "));
    let first_words = lines().filter_map(|line| line.split(u8::is_ascii_whitespace).next());
    let paths = first_words.filter(|word| word.contains(&b'/') && !word.starts_with(b"#"));
    Some(interpreter.chain(replacements).chain(paths).map(Vec::from).collect())
}

/// Asks the program's loader, which knows every search rule and runs none of the program's code.
fn linked_libraries(program: &Path, user: Option<&User>) -> Vec<PathBuf> {
    let Some(loader) = loader_of(program) else { return Vec::new() };
    // A loader from anywhere else could be any program at all.
    let trusted =
        |path: PathBuf| ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|top| path.starts_with(top));
    if !loader.canonicalize().is_ok_and(trusted) {
        return vec![loader];
    }
    let mut command = Command::new(&loader);
    command.arg("--list").arg(program).stdin(Stdio::null());
    if let Some(user) = user {
        command.gid(user.gid).uid(user.uid);
    }
    let listing = command.output().map(|output| output.stdout).unwrap_or_default();
    listing.split(|byte| *byte == b'\n').filter_map(listed_path).chain([loader]).collect()
}

/// From `name => path (0x...)` or `path (0x...)`.
fn listed_path(line: &[u8]) -> Option<PathBuf> {
    let line = line[..memchr::memmem::rfind(line, b" (0x")?].trim_ascii_start();
    let path = memchr::memmem::find(line, b" => ").map_or(line, |arrow| &line[arrow + 4..]);
    path.contains(&b'/').then(|| OsStr::from_bytes(path).into())
}

pub(super) fn loader_of(program: &Path) -> Option<PathBuf> {
    let cache = ReadCache::new(program.is_file().then(|| File::open(program))?.ok()?);
    let elf = ElfFile::<NativeHeader, _>::parse(&cache).ok()?;
    let mut headers = elf.elf_program_headers().iter();
    headers
        .find_map(|header| header.interpreter(elf.endian(), &cache).ok()?)
        .map(|path| OsStr::from_bytes(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaders_listing_gives_paths() {
        for (line, path) in [
            ("\tlibc.so.6 => /my libs/libc.so.6 (0x00007f)", Some("/my libs/libc.so.6")),
            ("\t./libpreload.so (0x00007f)", Some("./libpreload.so")),
            ("\tlinux-vdso.so.1 (0x00007f)", None),
            ("\tlibgone.so => not found", None),
        ] {
            assert_eq!(listed_path(line.as_bytes()), path.map(PathBuf::from));
        }
    }
}
