//! The manual agrees with the program: its commands parse, its flags exist, and its links lead somewhere.
//!
//! The end-to-end test `host_only_manual` runs the commands.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Command, CommandFactory, Parser};

use super::Cli;

/// The programs whose flags the manual may name outside a command of heaptrace.
const OTHER_PROGRAMS: [&str; 9] =
    ["cargo", "docker", "podman", "kubectl", "systemctl", "node", "go", "gdb", "curl"];

struct Page {
    path: PathBuf,
    text: String,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

impl Page {
    fn read(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).unwrap(), path }
    }

    fn all() -> Vec<Self> {
        let entries = ["", "docs", "docs/internals"].map(|it| fs::read_dir(root().join(it)).unwrap());
        let paths = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|it| it == "md")).map(Self::read).collect()
    }

    fn for_users() -> Vec<Self> {
        let is_for_users = |it: &Self| {
            let is_in_docs = it.path.parent().is_some_and(|it| it.ends_with("docs"));
            it.path.ends_with("README.md") || (is_in_docs && !it.path.ends_with("development.md"))
        };
        Self::all().into_iter().filter(is_for_users).collect()
    }

    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    /// The lines of its shell and YAML blocks, and the code within its sentences and tables.
    fn code(&self) -> Vec<String> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        let blocks = blocks.filter_map(|it| it.strip_prefix("sh\n").or(it.strip_prefix("yaml\n")));
        let (blocks, prose) = (String::from_iter(blocks).replace("\\\n", " "), self.prose());
        blocks.lines().chain(prose.split('`').skip(1).step_by(2)).map(String::from).collect()
    }

    /// As GitHub makes them of the headings.
    fn anchors(&self) -> Vec<String> {
        let of = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
        };
        self.prose().lines().filter(|it| it.starts_with('#')).map(of).collect()
    }
}

/// The command of heaptrace in a line of shell, if it has one. It may run in a container.
fn command(line: &str) -> Option<Vec<String>> {
    let line = line.replace("$(heaptrace library)", "library.so").replace("$(pidof nginx)", "1");
    let words = shlex::split(&line)?;
    let is_program = |it: &String| ["heaptrace", "/heaptrace", "heaptrace:0.1.0"].contains(&it.as_str());
    let start = words.iter().rposition(is_program)?;
    let is_argument = |it: &&String| !["|", "&", "&&"].contains(&it.as_str()) && !it.contains('>');
    let arguments = words[start..].iter().take_while(is_argument);
    let arguments = Vec::from_iter(arguments.map(|it| if it == "PID" { "1" } else { it }.to_string()));
    let is_named_only = words[0] == "cargo" || words[..start].iter().any(|it| it == "tag");
    (arguments.len() > 1 && !is_named_only).then_some(arguments)
}

/// The flags of a command and of those below it, as they are typed.
fn flags(command: &Command) -> Vec<String> {
    let shown = command.get_arguments().filter(|it| !it.is_hide_set());
    let own = shown.filter_map(|it| {
        it.get_long().map(|long| format!("--{long}")).or(it.get_short().map(|short| format!("-{short}")))
    });
    own.chain(command.get_subcommands().flat_map(flags)).collect()
}

fn built() -> Command {
    let mut main = Cli::command();
    main.build();
    main
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_ascii_alphanumeric() && it != '-')
}

#[test]
fn every_command_of_the_manual_parses() {
    let (mut parsed, mut refused) = (0, Vec::new());
    for page in Page::for_users() {
        for words in page.code().iter().filter_map(|line| command(line)) {
            match Cli::try_parse_from(&words).map_err(|error| error.kind()) {
                Ok(_) | Err(ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) => parsed += 1,
                // A sentence may name a command alone.
                Err(ErrorKind::MissingRequiredArgument) if words.len() == 2 => {}
                Err(kind) => refused.push(format!("{kind:?}: {words:?} in {}", page.path.display())),
            }
        }
    }
    assert!(refused.is_empty() && parsed > 60, "{parsed} parsed, but not:\n{}", refused.join("\n"));
}

#[test]
fn every_flag_that_the_manual_names_exists() {
    let (known, mut unknown) = (flags(&built()), Vec::new());
    for page in Page::for_users() {
        let is_of_another = |line: &str| {
            let line = line.trim_start_matches("sudo ");
            OTHER_PROGRAMS.iter().any(|it| line.starts_with(&format!("{it} ")))
        };
        // The flags within a command of heaptrace are checked when that is parsed.
        for line in page.code().iter().filter(|it| command(it).is_none() && !is_of_another(it)) {
            let named = words(line).filter(|it| it.starts_with("--") && it.len() > 2);
            let wrong = named.filter(|flag| !known.iter().any(|it| it == flag));
            unknown.extend(wrong.map(|flag| format!("{flag} in {}", page.path.display())));
        }
    }
    assert_eq!(unknown, [""; 0]);
}

#[test]
fn every_command_and_every_flag_is_in_the_manual() {
    let (main, code) = (built(), Vec::from_iter(Page::for_users().iter().flat_map(Page::code)));
    let named = BTreeSet::from_iter(code.iter().flat_map(|it| words(it)));
    let commands = main.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    let all = commands.map(|it| it.get_name().to_string()).chain(flags(&main));
    let missing = BTreeSet::from_iter(all.filter(|it| !named.contains(it.as_str())));
    assert!(missing.is_empty(), "the manual lacks {missing:?}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut followed, mut broken) = (0, Vec::new());
    for page in Page::all() {
        let prose = page.prose();
        for link in prose.split("](").skip(1).filter_map(|it| it.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let has_anchor = || Page::read(path.clone()).anchors().iter().any(|it| it == anchor);
            if path.exists() && (anchor.is_empty() || has_anchor()) {
                followed += 1;
            } else {
                broken.push(format!("{link} in {}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty() && followed > 60, "{followed} followed, but not:\n{}", broken.join("\n"));
}
