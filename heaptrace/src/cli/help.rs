//! The list of commands in `--help`, in groups by what people come to do. clap has only one flat list.

use clap::Command;

const GROUPS: [(&str, &[&str]); 5] = [
    ("Commands", &["why", "doctor"]),
    ("Commands that read what a process or a core file holds", &["objects", "arenas", "scan"]),
    ("Commands that follow allocations, or show a saved trace", &["top", "log", "report"]),
    ("Commands for a trace in the background", &["on", "off", "dump", "reset", "status", "stop"]),
    ("Commands for setting up", &["library", "completions"]),
];

/// It hides the commands from clap's own list, so man pages and completions must not be made from the result.
pub fn with_groups(main: Command) -> Command {
    let (header, literal) = (main.get_styles().get_header(), main.get_styles().get_literal());
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n\n");
    for (title, names) in GROUPS {
        template += &format!("{header}{title}:{header:#}\n");
        for command in names.iter().filter_map(|name| main.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            template += &format!("  {literal}{:<11}{literal:#}  {about}\n", command.get_name());
        }
        template.push('\n');
    }
    main.help_template(template + "{all-args}{after-help}").mut_subcommands(|command| command.hide(true))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn the_help_lists_every_command_once_and_why_first() {
        let (main, help) = (Cli::command(), with_groups(Cli::command()).render_help().to_string());
        let lines = help.lines().skip_while(|it| *it != "Commands:").take_while(|it| *it != "Options:");
        let lines = Vec::from_iter(lines.filter_map(|it| it.strip_prefix("  ")));
        assert!(lines.iter().all(|it| it.len() <= 98), "the list is not wrapped, and too wide:\n{help}");

        let mut listed = Vec::from_iter(lines.iter().filter_map(|it| it.split(' ').next()));
        assert_eq!(listed.first(), Some(&"why"), "{help}");
        let mut all =
            Vec::from_iter(main.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name));
        listed.sort_unstable();
        all.sort_unstable();
        assert_eq!(listed, all);
    }
}
