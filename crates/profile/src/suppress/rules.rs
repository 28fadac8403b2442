//! LeakSanitizer's suppression files, and what their patterns match.

use anyhow::{Result, bail, ensure};

/// The patterns of `leak:PATTERN` lines, in order.
#[derive(Clone, Debug, Default)]
pub struct Suppressions {
    pub(super) patterns: Vec<String>,
}

impl Suppressions {
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Adds the lines of one file. Like LeakSanitizer, it refuses a line of any other kind.
    pub fn add(&mut self, text: &str) -> Result<()> {
        ensure!(!text.contains('\0'), "it is not plain text; save it as UTF-8");
        for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
            let line = line.trim();
            match line.strip_prefix("leak:") {
                _ if line.is_empty() || line.starts_with('#') => {}
                Some("") => bail!("line {number} has no pattern; put a name after `leak:`, or `*` for all"),
                Some(pattern) => self.patterns.push(pattern.into()),
                None if line == "{" => bail!(
                    "line {number} starts a suppression of valgrind's; write one of its `fun:NAME` lines as `leak:NAME`"
                ),
                None => {
                    bail!("line {number} is `{line:.60}`; write `leak:PATTERN`, or start a comment with `#`")
                }
            }
        }
        Ok(())
    }

    /// The index of the first pattern that matches.
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.patterns.iter().position(|pattern| matches(pattern, name))
    }
}

/// A pattern may match any part of the name, unless `^` ties it to the start or `$` to the end. `*` is any text.
///
/// As in LeakSanitizer, each piece between stars takes the first place where it fits, so `a$` does not match `aba`.
/// What follows a `$` is ignored.
fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, is_at_end) = pattern.split_once('$').map_or((pattern, false), |(before, _)| (before, true));
    let (pattern, is_at_start) = pattern.strip_prefix('^').map_or((pattern, false), |after| (after, true));
    let mut pieces = pattern.split('*');
    let first = pieces.clone().next().unwrap_or_default();
    if name.is_empty() || (is_at_start && !name.starts_with(first)) {
        return false;
    }
    let rest = pieces.try_fold(name, |rest, piece| rest.split_once(piece).map(|(_, after)| after));
    rest.is_some_and(|rest| !is_at_end || rest.is_empty() || pattern.ends_with('*'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn parse(text: &str) -> Result<Vec<String>> {
        let mut suppressions = Suppressions::default();
        suppressions.add(text).map(|()| suppressions.patterns)
    }

    #[test]
    fn patterns_match_as_leak_sanitizers_do() {
        for pattern in
            ["load", "^cache", "^*load", "int)$", "cache*(*)$", "^cache::load(int)$", "*", "lo*$", ")$x"]
        {
            assert!(matches(pattern, "cache::load(int)"), "{pattern}");
        }
        for pattern in ["Load", "^load", "load$", "int*cache", "c.che", " load", "$", "^$", "c$"] {
            assert!(!matches(pattern, "cache::load(int)"), "{pattern}");
        }
        assert!(!matches("*", "") && !matches("a$", "aba") && matches("b*a$", "aba"));
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, words) in [
            ("# ok\r\nrace:f\r\n", "line 2 is `race:f`"),
            ("leak:a\n\nleak: \n", "line 3 has no pattern"),
            ("{\n  name\n  Memcheck:Leak\n}", "valgrind"),
            ("l\0e\0a\0k\0", "UTF-8"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn how_a_file_was_saved_changes_nothing(
            lines in prop::collection::vec(("[ \t]{0,2}", "[a-z*^$#:é]([a-z *]{0,5}[a-z$])?", "[ \t\u{a0}]{0,2}", 0..3), 0..6),
            end in "\n|\r\n|\r",
            ends_last: bool,
        ) {
            let saved = lines.iter().map(|(before, pattern, after, kind)| match kind {
                0 => format!("{before}leak:{pattern}{after}"),
                1 => format!("{before}#leak:{pattern}{after}"),
                _ => format!("{before}{after}"),
            });
            let text = saved.collect::<Vec<_>>().join(&end) + if ends_last { &end } else { "" };
            let patterns: Vec<_> = lines.into_iter().filter(|line| line.3 == 0).map(|line| line.1).collect();
            prop_assert_eq!(parse(&text).unwrap(), patterns);
        }

        #[test]
        fn a_name_matches_itself_with_any_part_starred(head in "[abé]{0,4}", middle in "[abé]{0,4}", tail in "[cd]") {
            let name = format!("{head}{middle}{tail}");
            let (whole, longer) = (format!("^{head}*{tail}$"), format!("{name}*{tail}"));
            prop_assert!(matches(&whole, &name) && matches(&middle, &name) && !matches(&longer, &name));
        }

        #[test]
        fn any_text_gives_patterns_or_names_a_line(text in "(leak:|[a*^$#{é \r\n]){0,20}", name in "[aé]{0,5}") {
            match parse(&text) {
                Ok(patterns) => {
                    let is_sound = |it: &String| !it.is_empty() && (!matches(it, &name) || !name.is_empty());
                    prop_assert!(patterns.iter().all(is_sound));
                }
                Err(error) => prop_assert!(error.to_string().starts_with("line ")),
            }
        }
    }
}
