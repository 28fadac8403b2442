//! `heaptrace scan`: the most frequent words of a core or of any file.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use heaptrace_heap::Names;
use heaptrace_heap::words::{Member, ScannedFile, Window, Words};
use heaptrace_os::process::contents;
use heaptrace_profile::text::printable;
use heaptrace_profile::units;

use crate::args::core_file::SearchArgs;
use crate::args::refuse_if;
use crate::progress;
use crate::say;

/// Stands for a word that only `--show-contents` shows.
const TEXT: &str = "(text)";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace scan core.1234                the ten commonest words
  heaptrace scan core.1234 -n 30 -o gdb   thirty, as commands for gdb")]
pub struct Args {
    /// A core file, or any other file
    file: PathBuf,
    /// How many words to list
    #[arg(short = 'n', long, value_name = "N", default_value = "10", value_parser = parse_small::<usize>)]
    size: usize,
    /// What to print
    #[arg(short, long, value_enum, default_value_t = Output::Human)]
    output: Output,
    /// Start at this byte of the file
    #[arg(short = 's', long, value_name = "N", default_value = "0", value_parser = parse_amount)]
    offset: u64,
    /// Read at most N words
    #[arg(short, long, value_name = "N", value_parser = parse_amount)]
    limit: Option<u64>,
    /// Print the time taken
    #[arg(short, long)]
    time: bool,
    /// Look at the objects that start with this word, in decimal or as 0x55d0c0de
    #[arg(short, long, value_name = "WORD", value_parser = parse_word)]
    find: Option<u64>,
    /// With --find: show N words on each side of each occurrence [default: 3 after it]
    #[arg(short, long, value_name = "N", requires = "find", conflicts_with_all = ["member_offset", "member_type"])]
    #[arg(value_parser = parse_small::<u16>)]
    around: Option<u16>,
    /// With --find: rank the values of the member at this byte offset
    #[arg(long = "memberOffset", alias = "member-offset", value_name = "N", requires = "find")]
    #[arg(value_parser = parse_amount)]
    member_offset: Option<u64>,
    /// The member's type [default: one word]
    #[arg(
        long = "memberType",
        alias = "member-type",
        value_name = "TYPE",
        value_enum,
        requires = "member_offset"
    )]
    member_type: Option<MemberType>,
    /// Take the file's bytes as they are, even if it is a core or is compressed
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    search: SearchArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Output {
    /// Each word, its count, and what it points at
    Human,
    /// Commands to pipe into gdb
    Gdb,
}

#[derive(Clone, Copy, ValueEnum)]
enum MemberType {
    Uint8 = 1,
    Uint16 = 2,
    Uint32 = 4,
    Uint64 = 8,
}

fn parse_amount(text: &str) -> Result<u64, String> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).map_err(|error| error.to_string()),
        None => units::parse_size(text),
    }
}

fn parse_small<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    parse_amount(text)?.try_into().map_err(|_| "that is too many".into())
}

fn parse_word(text: &str) -> Result<u64, String> {
    let plain =
        text.starts_with("0x") || text.starts_with("0X") || text.bytes().all(|byte| byte.is_ascii_digit());
    match parse_amount(text) {
        Ok(0) => Err("zero starts no object; take a word from the list that `scan` prints".into()),
        Ok(word) if plain => Ok(word),
        _ => Err("write the word in decimal, or in hex as 0x000055d0c0de1d48".into()),
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let started = Instant::now();
    let window = Window { offset: args.offset, limit: args.limit };
    let input = ScannedFile::input(&args.file, window, args.raw)?;
    refuse_if!(
        args.offset > input.size(),
        "--offset {} is past the file's {} bytes",
        args.offset,
        input.size()
    );
    let mut out = BufWriter::new(std::io::stdout().lock());
    let file = ScannedFile::new(input, std::mem::take(&mut args.search).into(), args.raw)?;
    list(&args, &file.words(window), file.names().as_ref(), &mut out)?;
    out.flush()?;
    file.warnings().iter().for_each(|warning| say(&format!("warning: {warning}")));
    if args.time {
        let comment = if args.output == Output::Gdb { "# " } else { "" };
        writeln!(out, "{comment}Done in {}", units::duration(started.elapsed()))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn list(args: &Args, words: &Words, names: Option<&Names>, out: &mut impl Write) -> Result<()> {
    if words.count() == 0 {
        say(&format!("There is no whole word to count in {}.", args.file.display()));
        return Ok(());
    }
    if words.left_over > 0 {
        say(&format!("note: {} bytes after the last whole word are not counted", words.left_over));
    }
    let size = args.member_type.map_or(words.word_size(), |kind| kind as usize);
    let member = match (args.find, args.member_offset) {
        (Some(word), None) => return list_places(args, word, words, out),
        (Some(first_word), Some(offset)) => Some(Member { first_word, offset, size }),
        (None, _) => None,
    };
    let ranking = progress::showing(|progress| words.rank(member, args.size, progress))?;
    if ranking.unreadable > 0 {
        say(&format!(
            "warning: the member of {} objects lies outside the file's contents",
            ranking.unreadable
        ));
    } else if let (Some(member), 0) = (member, ranking.total) {
        say(&format!("The word {:#018x} does not occur.", member.first_word));
    }
    if args.output == Output::Gdb {
        for (word, count) in ranking.top {
            writeln!(out, "p {count}")?;
            match is_withheld(word, words) {
                true => writeln!(out, "# {TEXT}")?,
                false => writeln!(out, "x {word:#018x}\ninfo symbol {word:#018x}")?,
            }
        }
        return Ok(());
    }
    let values: Vec<u64> = ranking.top.iter().map(|(word, _)| *word).collect();
    let mut names = names.map(|names| names.describe(&values)).unwrap_or_default().into_iter();
    for (word, count) in ranking.top {
        let name = names.next().flatten().map(|name| format!(" {}", printable(&name)));
        writeln!(out, "{} : {count}{}", shown(word, words), name.unwrap_or_default())?;
    }
    Ok(())
}

fn is_withheld(word: u64, words: &Words) -> bool {
    !contents::are_shown() && words.is_text(word)
}

fn shown(word: u64, words: &Words) -> String {
    if is_withheld(word, words) { format!("{TEXT:18}") } else { format!("{word:#018x}") }
}

fn list_places(args: &Args, word: u64, words: &Words, out: &mut impl Write) -> Result<()> {
    let (before, after) = args.around.map_or((0, 3), |count| (count, count));
    let places = progress::showing(|progress| words.find(word, (before, after), args.size, progress))?;
    if places.is_empty() && args.size > 0 {
        say(&format!("The word {word:#018x} does not occur."));
    }
    for place in places {
        if args.output == Output::Gdb {
            let start = place.address.saturating_sub(u64::from(before) * words.word_size() as u64);
            writeln!(out, "x/{}a {start:#018x}", place.words.len())?;
            continue;
        }
        for word in place.words {
            write!(out, "{} ", word.map_or("?".repeat(18), |word| shown(word, words)))?;
        }
        writeln!(out, "at {:#x}", place.address)?;
    }
    Ok(())
}
