//! Refuses a `-o FILE` that would lose an input, or hold another format than its name says.
//!
//! It goes by a command's own arguments and formats, so a new command or format needs nothing here.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, ValueEnum};
use heaptrace_os::files::{is_same, root};
use heaptrace_report::{Format, extension};

const OUTPUT: &str = "dump_file";

/// Extensions of formats that no command writes.
const OTHER_FORMATS: &str = "avif bmp eps gif ico jpeg jpg pdf png ps svgz tif tiff webp \
    csv db doc docx ods odt parquet ppt pptx rtf sqlite toml tsv xhtml xls xlsx xml yaml yml \
    callgrind cpuprofile dot gv heapprofile heapsnapshot hprof jfr massif nettrace pftrace speedscope";
const OTHER_PACKING: &str = "7z br bz2 lz4 lzma rar tar tgz xz zip zst zstd";

pub fn check(command: &Command, matches: &ArgMatches) -> Result<(), clap::Error> {
    if let Some((name, matches)) = matches.subcommand() {
        return command.find_subcommand(name).map_or(Ok(()), |command| check(command, matches));
    }
    let Ok(Some(path)) = matches.try_get_one::<PathBuf>(OUTPUT) else { return Ok(()) };
    let problem = wrong_format(path, command, matches).or_else(|| lost_input(path, matches));
    problem.map_or(Ok(()), |problem| {
        Err(clap::Error::raw(ErrorKind::ValueValidation, format!("-o `{}` {problem}\n", path.display())))
    })
}

fn wrong_format(path: &Path, command: &Command, matches: &ArgMatches) -> Option<String> {
    let extension = extension(path)?;
    let is_in = |list: &str| list.split(' ').any(|it| it == extension);
    if is_in(OTHER_PACKING) {
        return Some(format!(
            "names a .{extension} file, which heaptrace cannot pack; leave that extension out"
        ));
    }
    let option = command.get_arguments().find(|it| it.get_id() == "format")?;
    let formats: Vec<String> = option.get_possible_values().iter().map(|it| it.get_name().into()).collect();
    let is_wrong = match Format::of_file(path).and_then(|format| format.to_possible_value()) {
        Some(named) => !formats.iter().any(|format| format == named.get_name()),
        None => is_in(OTHER_FORMATS),
    };
    (is_wrong && matches.value_source("format") != Some(ValueSource::CommandLine)).then(|| {
        let extensions: Vec<_> = formats.iter().map(|it| format!(".{}", it.replace("text", "txt"))).collect();
        format!(
            "names a .{extension} file, which this command cannot write; use one of {}, or give --format",
            extensions.join(", ")
        )
    })
}

fn lost_input(path: &Path, matches: &ArgMatches) -> Option<String> {
    let is_stream = ["-", "stdout", "stderr"].iter().any(|name| path == Path::new(name));
    let output = fs::metadata(path).ok().filter(|stat| stat.is_file() && !is_stream)?;
    let is_output = |stat: Metadata| is_same(&stat, &output);
    let remedy = "name another file with -o";
    for id in matches.ids().map(clap::Id::as_str).filter(|id| *id != OUTPUT) {
        let paths = matches.try_get_many::<PathBuf>(id).ok().flatten().into_iter().flatten();
        // The words of a command to launch.
        let words = matches.try_get_many::<OsString>(id).ok().flatten().filter(|_| id == "command");
        for input in paths.map(PathBuf::as_path).chain(words.into_iter().flatten().map(Path::new)) {
            let file = if input == Path::new("-") { Path::new("/dev/stdin") } else { input };
            if fs::metadata(file).is_ok_and(is_output) {
                return Some(format!("would overwrite the input `{}`; {remedy}", input.display()));
            }
        }
    }
    // Executables, libraries and debug files are read without being named. heaptrace writes no such file.
    let mut head = Vec::new();
    root::open_regular(&root::locate(None, path)?)?.take(4).read_to_end(&mut head).ok()?;
    (head == b"\x7fELF" || head.starts_with(b"#!"))
        .then(|| format!("would overwrite a program, a library or a core; {remedy}"))
}
