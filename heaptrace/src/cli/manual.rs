//! `heaptrace completions` and `heaptrace man-pages`: what shells and `man` need, made from the help.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use heaptrace_os::files::{Draft, Place};

use super::Cli;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace completions bash   for ~/.local/share/bash-completion/completions/heaptrace
  heaptrace completions zsh    for a file named _heaptrace on $fpath
  heaptrace completions fish   for ~/.config/fish/completions/heaptrace.fish")]
pub struct CompletionsArgs {
    /// The shell to write for
    shell: Shell,
}

#[derive(clap::Args)]
pub struct PagesArgs {
    /// Where to write the pages
    directory: PathBuf,
}

pub fn completions(args: CompletionsArgs) -> Result<ExitCode> {
    // The generator panics if a write fails, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "heaptrace", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(args: PagesArgs) -> Result<ExitCode> {
    let mut main = Cli::command().disable_help_subcommand(true);
    main.build();
    for command in documented(&main) {
        let name = command.get_display_name().unwrap_or(command.get_name());
        let path = args.directory.join(format!("{name}.1"));
        save(&path, &page(command)?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn documented(main: &Command) -> impl Iterator<Item = &Command> {
    [main].into_iter().chain(main.get_subcommands().filter(|command| !command.is_hide_set()))
}

fn save(path: &Path, page: &[u8]) -> std::io::Result<()> {
    let (directory, name) = Place::find(path, None)?.into_file()?;
    let mut draft = Draft::new(&directory)?;
    draft.file.write_all(page)?;
    draft.set_mode(0o644)?;
    draft.publish(name).map(drop)
}

fn page(command: &Command) -> std::io::Result<Vec<u8>> {
    let source = concat!("heaptrace ", env!("CARGO_PKG_VERSION"));
    let (man, mut out) = (Man::new(command.clone()).source(source).manual("heaptrace manual"), Vec::new());
    man.render_title(&mut out)?;
    man.render_name_section(&mut out)?;
    // Lines whose spacing matters, which the generator would fill like prose.
    let verbatim = |title: &str, text: &str, out: &mut Vec<u8>| {
        let mut roff = Roff::new();
        roff.control("SH", [title]).control("nf", []);
        for line in text.lines() {
            roff.text([roman(line.trim_start())]);
        }
        roff.control("fi", []).to_writer(out)
    };
    let usage = command.clone().render_usage().to_string();
    verbatim("SYNOPSIS", usage.trim_start_matches("Usage:"), &mut out)?;
    man.render_description_section(&mut out)?;
    man.render_options_section(&mut out)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut out)?;
    }

    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]);
    for (example, purpose) in examples(command) {
        roff.control("TP", []).text([clap_mangen::roff::bold(example)]).text([roman(purpose)]);
    }
    roff.control("SH", ["EXIT STATUS"]).text([roman(
        "0 when done, 1 on failure, 2 for wrong usage. A trace of a command exits with that command's status.",
    )]);
    roff.control("SH", ["SEE ALSO"])
        .text([roman("heaptrace(1), and the manual in /usr/share/doc/heaptrace.")]);
    roff.to_writer(&mut out)?;
    Ok(out)
}

/// Each example of a command's help, and what it is for.
fn examples(command: &Command) -> Vec<(String, String)> {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let lines = help.lines().map(str::trim).filter(|line| line.starts_with("heaptrace "));
    let parts = lines.map(|line| line.split_once("  ").unwrap_or((line, "")));
    parts.map(|(example, purpose)| (example.into(), purpose.trim().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let main = Cli::command();
        for command in documented(&main) {
            let examples = examples(command);
            assert!(!examples.is_empty(), "`{}` has no examples", command.get_name());
            for (example, _) in examples {
                let words = example.split_whitespace().take_while(|word| !["|", ">"].contains(word));
                main.clone().try_get_matches_from(words).unwrap_or_else(|error| panic!("{example}: {error}"));
            }
        }
    }
}
