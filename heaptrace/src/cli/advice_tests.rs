//! Every command and flag that a message or a help text names is one that heaptrace takes.

use std::path::Path;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use super::Cli;

/// The lines of the source, less its comments and tests, with continued strings joined.
fn lines(directory: &Path) -> Vec<String> {
    let of = |path: &Path| {
        if path.is_dir() {
            return lines(path);
        }
        let is_source =
            path.extension().is_some_and(|it| it == "rs") && !path.to_string_lossy().ends_with("tests.rs");
        let text = if is_source { std::fs::read_to_string(path).unwrap() } else { String::new() };
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines().map(str::trim_start);
        let code = code.filter(|line| !line.starts_with("//")).collect::<Vec<_>>().join("\n");
        code.replace("\\\n", "").lines().map(String::from).collect()
    };
    std::fs::read_dir(directory).unwrap().flat_map(|entry| of(&entry.unwrap().path())).collect()
}

fn source() -> Vec<String> {
    ["src", "../crates"]
        .iter()
        .flat_map(|path| lines(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path)))
        .collect()
}

/// The arguments at the start of `text`, with a number in place of whatever stands for a value.
fn arguments(text: &str) -> Vec<String> {
    let ends = ["`", "\"", ")", ";", ", ", ". ", "  ", " |", " >", " &", r"\n"];
    let end = ends.iter().filter_map(|end| text.find(end)).min().unwrap_or(text.len());
    let command = text[..end].trim_end_matches('.').replace("$(pidof ", "{").replace("$(pgrep ", "{");
    let words = command.split('\'').enumerate().flat_map(|(part, text)| match part % 2 {
        0 => text.split_whitespace().collect(),
        _ => vec![text],
    });
    let is_placeholder = |word: &str| word.starts_with('{') || ["PID", "PORT"].contains(&word);
    words.map(|word| if is_placeholder(word) { "1" } else { word }.into()).collect()
}

#[test]
fn every_command_that_is_named_parses() {
    let (cli, mut parsed, mut refused) = (Cli::command(), 0, Vec::new());
    for line in source().iter().filter(|line| !line.contains("[OPTIONS]")) {
        for words in line.replace("_heaptrace", "").split("heaptrace ").skip(1).map(arguments) {
            if !words
                .first()
                .is_some_and(|first| first.starts_with('-') || cli.find_subcommand(first).is_some())
            {
                continue;
            }
            match Cli::try_parse_from([&["heaptrace".into()], &words[..]].concat())
                .map_err(|error| error.kind())
            {
                Ok(_) | Err(ErrorKind::DisplayHelp) => parsed += 1,
                // A sentence may name a command alone.
                Err(ErrorKind::MissingRequiredArgument) if words.len() == 1 => {}
                Err(kind) => refused.push(format!("{kind:?}: {words:?} in {line}")),
            }
        }
    }
    assert!(refused.is_empty() && parsed > 50, "{parsed} parsed, but not:\n{}", refused.join("\n"));
}

#[test]
fn every_flag_that_is_named_exists() {
    const OF_OTHER_PROGRAMS: [&str; 9] = [
        "perf-basic-prof",
        "interpreted-frames-native-stack",
        "mount-proc",
        "port",
        "ppid",
        "profile",
        "inspect",
        "max-old-space-size",
        "max-semi-space-size",
    ];
    let mut cli = Cli::command();
    cli.build();
    let all = cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments);
    let known: Vec<&str> = all
        .flat_map(|it| it.get_long().into_iter().chain(it.get_all_aliases().unwrap_or_default()))
        .collect();
    let source = source();
    let named = source.iter().flat_map(|line| line.split([' ', '`', '('])).filter_map(|word| {
        // A flag that is a string of its own is data, and no part of a sentence.
        let word = word.strip_prefix('"').filter(|rest| !rest.contains('"')).unwrap_or(word);
        let name = word.strip_prefix("--")?.split(|it: char| !it.is_ascii_lowercase() && it != '-').next()?;
        name.starts_with(|it: char| it.is_ascii_lowercase()).then_some(name)
    });
    let unknown: Vec<_> =
        named.filter(|name| !known.contains(name) && !OF_OTHER_PROGRAMS.contains(name)).collect();
    assert_eq!(unknown, [""; 0]);
}
