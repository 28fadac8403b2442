//! The value of `-p`: pids with commas or white space between them, in one argument or several.
//!
//! A command declares `#[arg(short, long, takes_pids())] pid: Vec<PidList>`, and reads it with [`all`] or [`one`].

use std::str::FromStr;

use anyhow::Result;

use super::refuse_if;

/// The pids of one argument. There is at least one.
#[derive(Clone, Debug)]
pub struct PidList(pub(super) Vec<u32>);

impl FromStr for PidList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let pids = words.map(|word| {
            let pid = word.parse().ok().filter(|pid| *pid > 0);
            pid.ok_or_else(|| format!("`{word}` is not a pid; for a program's name, write -p $(pidof NAME)"))
        });
        let pids: Vec<u32> = pids.collect::<Result<_, _>>()?;
        if pids.is_empty() {
            return Err("no pid is given; if it comes from pidof or pgrep, no process has that name".into());
        }
        Ok(Self(pids))
    }
}

pub trait TakesPids {
    fn takes_pids(self) -> Self;
}

impl TakesPids for clap::Arg {
    /// When `$(pidof x)` finds nothing, `-p` has no value at all. That is the same mistake as an empty one.
    fn takes_pids(self) -> Self {
        self.value_name("PID").num_args(0..).default_missing_value("")
    }
}

/// The remedy, if a word that was refused looks like a pid with no `-p` before it.
pub fn lacks_flag(word: &str) -> Option<String> {
    word.parse::<PidList>().ok().map(|_| format!("for a process, write -p {word}"))
}

/// Each pid once, in the order given. Empty without `-p`.
pub fn all(lists: &[PidList]) -> Vec<u32> {
    let mut seen = foldhash::HashSet::default();
    lists.iter().flat_map(|list| &list.0).copied().filter(|pid| seen.insert(*pid)).collect()
}

/// For a command that takes one process. `None` without `-p`.
pub fn one(lists: &[PidList]) -> Result<Option<u32>> {
    let pids = all(lists);
    let (count, first) = (pids.len(), pids.first().copied());
    refuse_if!(
        count > 1,
        "-p names {count} processes, and this command takes one; run it for each, as in -p {}",
        pids[0]
    );
    Ok(first)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Args {
        #[arg(short, long, takes_pids())]
        pid: Vec<PidList>,
        #[arg(long)]
        flag: bool,
    }

    fn parse(words: &[&str]) -> Result<Vec<PidList>, String> {
        Args::try_parse_from(["heaptrace"].iter().chain(words))
            .map(|args| args.pid)
            .map_err(|it| it.to_string())
    }

    #[test]
    fn every_spelling_gives_the_same_list() {
        for words in [
            &["-p", "30,4,15"][..],
            &["-p", "30", "4", "15", "--flag"],
            &["-p", "30\n4\n15\n"],
            &["--pid=30, 4\t15,"],
            &["-p30", "-p", "4 30", "15"],
        ] {
            assert_eq!(all(&parse(words).unwrap()), [30, 4, 15], "{words:?}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for words in [&["-p"][..], &["-p", "--flag"], &["-p", ""], &["-p", " ,\n"], &["-p", "7", "-p"]] {
            assert!(parse(words).unwrap_err().contains("no pid is given"), "{words:?}");
        }
        for word in ["nginx", "0", "4294967296", "1.5"] {
            assert!(parse(&["-p", "7", word]).unwrap_err().contains(&format!("`{word}` is not a pid")));
        }
        assert_eq!(one(&parse(&["-p", "7", "7"]).unwrap()).unwrap(), Some(7));
        assert!(
            one(&parse(&["-p", "7", "8"]).unwrap()).unwrap_err().to_string().contains("names 2 processes")
        );
    }
}
