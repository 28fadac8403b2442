//! A command line as reports show it: the program and its script. Any other argument may be a password.

use std::path::Path;

use crate::procfs::contents;

const LONGEST_SHOWN: usize = 1024;
const SCRIPT_EXTENSIONS: [&str; 13] =
    ["py", "js", "mjs", "cjs", "ts", "rb", "pl", "php", "lua", "sh", "jar", "java", "dll"];

/// How to find the script among an interpreter's arguments.
struct Interpreter {
    /// Without a version.
    names: &'static [&'static str],
    /// Options after which there is no script: the code comes from an argument or from the standard input.
    code: &'static [&'static str],
    /// Options whose value stands for the script.
    script: &'static [&'static str],
    /// Other options that have a value.
    valued: &'static [&'static str],
    /// Options of one letter can be joined, as in `-ec`.
    joins: bool,
}

const PLAIN: Interpreter = Interpreter { names: &[], code: &[], script: &[], valued: &[], joins: true };

const INTERPRETERS: [Interpreter; 9] = [
    Interpreter {
        names: &["python", "pypy"],
        code: &["-c"],
        script: &["-m"],
        valued: &["-W", "-X"],
        ..PLAIN
    },
    Interpreter {
        names: &["sh", "ash", "bash", "dash", "ksh", "zsh"],
        code: &["-c", "-s"],
        valued: &["-o", "-O"],
        ..PLAIN
    },
    Interpreter {
        names: &["node", "nodejs"],
        code: &["-e", "-p", "--eval", "--print"],
        valued: &["-r", "-C", "--require", "--import", "--loader"],
        ..PLAIN
    },
    Interpreter {
        names: &["java"],
        script: &["-jar", "-m", "--module"],
        valued: &[
            "-cp",
            "-classpath",
            "--class-path",
            "-p",
            "--module-path",
            "--add-modules",
            "--add-opens",
            "--add-exports",
        ],
        joins: false,
        ..PLAIN
    },
    Interpreter { names: &["ruby"], code: &["-e"], valued: &["-I", "-r", "-C", "-E"], ..PLAIN },
    Interpreter { names: &["perl"], code: &["-e", "-E"], valued: &["-I", "-M", "-m"], ..PLAIN },
    Interpreter {
        names: &["php"],
        code: &["-r", "-B", "-R", "-E", "-S", "--run"],
        script: &["-f"],
        valued: &["-c", "-d", "-t", "-z"],
        ..PLAIN
    },
    Interpreter { names: &["lua", "luajit"], code: &["-e"], valued: &["-l", "-j"], ..PLAIN },
    Interpreter { names: &["dotnet"], ..PLAIN },
];

/// The first argument may be a whole line, as it is in a core and in a process that has set its title.
pub fn shown(arguments: &[impl AsRef<str>], executable: &Path) -> String {
    let arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
    let words = if contents::are_shown() { arguments } else { program_and_script(&arguments, executable) };
    let line = words.join(" ");
    let line = line.trim();
    match line.floor_char_boundary(LONGEST_SHOWN) {
        cut if cut < line.len() => format!("{}…", &line[..cut]),
        _ => line.into(),
    }
}

fn program_and_script<'a>(arguments: &[&'a str], executable: &Path) -> Vec<&'a str> {
    let Some((first, rest)) = arguments.split_first() else { return Vec::new() };
    // A space ends the program's name, unless the executable's path has it too.
    let ends = first.match_indices(char::is_whitespace).map(|(at, _)| at).chain([first.len()]);
    let mut starts = ends.map(|end| &first[..end]);
    let word = starts.next().unwrap_or_default();
    let program = starts.find(|start| executable.ends_with(start.trim_start_matches("./"))).unwrap_or(word);

    let name = program.rsplit('/').next().unwrap_or_default();
    let name = name.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default();
    let script = INTERPRETERS.iter().find(|it| it.names.contains(&name)).and_then(|interpreter| match &first
        [program.len()..]
    {
        "" => interpreter.script(rest, true),
        line => interpreter.script(&line.split_whitespace().collect::<Vec<_>>(), false),
    });
    [program.trim_end_matches(':')].into_iter().chain(script.into_iter().flatten()).collect()
}

impl Interpreter {
    /// In doubt there is none. Unless `are_whole`, an argument with spaces has become several.
    fn script<'a>(&self, arguments: &[&'a str], are_whole: bool) -> Option<Vec<&'a str>> {
        let (mut arguments, mut may_be_value) = (arguments.iter().copied(), false);
        loop {
            let argument = arguments.next().filter(|it| !["-", "--"].contains(it) && !it.starts_with('@'))?;
            if !argument.starts_with(['-', '+']) {
                let is_script = |(_, extension)| SCRIPT_EXTENSIONS.contains(&extension);
                return (!may_be_value || argument.rsplit_once('.').is_some_and(is_script))
                    .then(|| vec![argument]);
            }
            may_be_value = !are_whole;
            match self.option(argument) {
                Some((option, _)) if self.code.contains(&option) => return None,
                Some((option, value)) => {
                    let value = Some(value).filter(|value| !value.is_empty()).or_else(|| arguments.next())?;
                    if self.script.contains(&option) {
                        return Some(vec![option, value]);
                    }
                }
                None => may_be_value |= argument.starts_with("--") && !argument.contains('='),
            }
        }
    }

    /// The first listed option in an argument, and the value that is attached to it.
    fn option<'a>(&self, argument: &'a str) -> Option<(&'static str, &'a str)> {
        let listed = || [self.code, self.script, self.valued].into_iter().flatten().copied();
        if !self.joins || argument.starts_with("--") {
            let (name, value) = argument.split_once('=').unwrap_or((argument, ""));
            return Some((listed().find(|option| *option == name)?, value));
        }
        argument.char_indices().skip(1).find_map(|(at, _)| {
            let mut letters = listed().filter(|option| option.len() == 2);
            letters.find_map(|option| Some((option, argument[at..].strip_prefix(&option[1..])?)))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each line, with `|` between its arguments, and what is kept of it.
    const LINES: [(&str, &str); 21] = [
        ("/usr/bin/mysql|-pSECRET|SECRET.py", "/usr/bin/mysql"),
        ("/opt/my app/server|SECRET", "/opt/my app/server"),
        ("postgres: SECRET db [local] idle", "postgres"),
        ("python3.13t|-u|-X|SECRET|/usr/bin/gunicorn|SECRET", "python3.13t /usr/bin/gunicorn"),
        ("python|-Werror|app.py", "python app.py"),
        ("python|-Bm|shop.server|SECRET", "python -m shop.server"),
        ("python|-mshop", "python -m shop"),
        ("python|-uc|SECRET.py", "python"),
        ("python|-|SECRET", "python"),
        ("bash|+o|SECRET|-eu|./start|SECRET", "bash ./start"),
        ("sh|-ec|SECRET", "sh"),
        ("sh|-s|SECRET", "sh"),
        ("perl|-Mstrict|-lne1|SECRET", "perl"),
        ("node|--expose-gc|app.js|SECRET", "node app.js"),
        ("node|--max-old-space-size=64|-r|SECRET|server", "node server"),
        ("node|--title|SECRET|app.js", "node"),
        ("node|--eval=1|SECRET", "node"),
        ("java|-Dkey=a SECRET|-Xmx1g|-jar|shop.jar|SECRET", "java -jar shop.jar"),
        ("java|-Dkey=a SECRET|-cp|lib/*|shop.Main|SECRET", "java shop.Main"),
        ("java|@options|SECRET", "java"),
        ("php|-d|SECRET|index.php", "php index.php"),
    ];

    fn kept(arguments: &[&str]) -> String {
        program_and_script(arguments, Path::new("/opt/my app/server")).join(" ")
    }

    #[test]
    fn the_program_and_its_script_are_kept() {
        for (line, expected) in LINES {
            assert_eq!(kept(&line.split('|').collect::<Vec<_>>()), expected);
        }
        assert_eq!(kept(&["python3 -u app.py --key SECRET"]), "python3 app.py");
        assert_eq!(kept(&["/opt/my app/server SECRET"]), "/opt/my app/server");
    }

    #[test]
    fn a_line_that_has_lost_its_boundaries_gives_nothing_away() {
        for (line, _) in LINES {
            assert!(!kept(&[&line.replace('|', " ")]).contains("SECRET"), "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_after_a_script_is_kept(
            program in "python3|java|node|sh|perl|app|é é|",
            options in prop::collection::vec("[-+]{1,2}[ceéuXm=]{0,3}", 0..4),
        ) {
            let mut arguments = vec![program.as_str()];
            arguments.extend(options.iter().map(String::as_str).chain(["a.py", "b.py", "SECRET"]));
            prop_assert!(!kept(&arguments).contains("SECRET"));
        }
    }
}
