//! A Kotlin class's source map, in the format of JSR 45. The compiler numbers the lines of inlined functions on from the end
//! of the file, and the map says where each came from.

use std::ops::Range;

#[derive(Debug, Default)]
pub struct SourceMap {
    /// Where the code was written.
    origins: Stratum,
    /// Which line of the class's own file called it.
    calls: Stratum,
}

#[derive(Debug, Default)]
struct Stratum {
    files: Vec<File>,
    runs: Vec<Run>,
}

#[derive(Debug)]
struct File {
    id: u32,
    name: String,
    class: String,
}

/// Lines of the class that come from successive lines of one file, `step` from each.
#[derive(Debug)]
struct Run {
    lines: Range<u32>,
    step: u32,
    file: u32,
    first: u32,
}

#[derive(Debug, PartialEq)]
pub struct Origin<'a> {
    /// With slashes between its parts.
    pub class: &'a str,
    pub file: &'a str,
    pub line: u32,
}

impl Run {
    /// `FIRST[#FILE][,COUNT]:START[,STEP]`. With no file it has that of the run before.
    fn parse(text: &str, last_file: u32) -> Option<Self> {
        fn with_number(text: &str, mark: char, otherwise: u32) -> Option<(&str, u32)> {
            text.split_once(mark)
                .map_or(Some((text, otherwise)), |(head, tail)| Some((head, tail.parse().ok()?)))
        }
        let (input, output) = text.split_once(':')?;
        let ((input, count), (start, step)) = (with_number(input, ',', 1)?, with_number(output, ',', 1)?);
        let ((first, file), start) = (with_number(input, '#', last_file)?, start.parse::<u32>().ok()?);
        Some(Self {
            lines: start..start.checked_add(count.checked_mul(step)?)?,
            step,
            file,
            first: first.parse().ok()?,
        })
    }
}

impl Stratum {
    fn find(&self, line: u32) -> Option<Origin<'_>> {
        let run = self.runs.iter().find(|run| run.lines.contains(&line))?;
        let file = self.files.iter().find(|file| file.id == run.file)?;
        let line = run.first.checked_add((line - run.lines.start) / run.step)?;
        Some(Origin { class: &file.class, file: &file.name, line })
    }
}

impl SourceMap {
    pub const START: &str = "SMAP\n";
    pub const END: &str = "*E\n";

    pub fn parse(text: &str) -> Option<Self> {
        let (mut map, mut lines) = (Self::default(), text.strip_prefix(Self::START)?.lines());
        let (mut name, mut section) = ("", "");
        while let Some(line) = lines.next() {
            if line.starts_with('*') {
                (name, section) = (line.strip_prefix("*S ").unwrap_or(name), line);
                continue;
            }
            let stratum = match name {
                "Kotlin" => &mut map.origins,
                "KotlinDebug" => &mut map.calls,
                _ => continue,
            };
            if section == "*L" {
                stratum.runs.push(Run::parse(line, stratum.runs.last().map_or(0, |run| run.file))?);
            } else if section == "*F" {
                let (id, name) = line.trim_start_matches("+ ").split_once(' ')?;
                let class = if line.starts_with('+') { lines.next()? } else { "" };
                stratum.files.push(File { id: id.parse().ok()?, name: name.into(), class: class.into() });
            }
        }
        Some(map)
    }

    pub fn origin(&self, line: u32) -> Option<Origin<'_>> {
        self.origins.find(line)
    }

    /// `None` unless the line is an inlined function's.
    pub fn call(&self, line: u32) -> Option<Origin<'_>> {
        self.calls.find(line)
    }
}

/// The inlined functions whose code is running, outermost first, each with the position of its mark. The compiler marks each by
/// a variable, and each lambda that was passed to one by another. `variables` are those in scope, in the order of their numbers.
pub fn inlined_functions<'a>(variables: impl Iterator<Item = &'a str>) -> Vec<(usize, &'a str)> {
    let mut open = Vec::new();
    for (at, variable) in variables.enumerate() {
        if let Some(function) = variable.strip_prefix("$i$f$") {
            open.extend(function.split('\\').next().map(|name| (at, name)));
        } else if let Some(callee) = variable.strip_prefix("$i$a$-").and_then(|rest| rest.split('-').next()) {
            open.truncate(open.iter().rposition(|(_, name)| *name == callee).unwrap_or(open.len()));
        }
    }
    open
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MAP: &str = "SMAP\nA.kt\nKotlin\n*S Kotlin\n*F\n+ 1 A.kt\nAKt\n+ 2 B.kt\nb/BKt\n*L\n1#1,14:1\n4#2,2:15\n30:17\n\
                       *S KotlinDebug\n*F\n+ 1 A.kt\nAKt\n*L\n9#1:15,3\n*E\n";

    #[test]
    fn a_line_past_the_end_has_its_origin_and_its_call() {
        let map = SourceMap::parse(MAP).unwrap();
        let seen = |line| (map.origin(line).map(|it| (it.file, it.line)), map.call(line).map(|it| it.line));
        assert_eq!(seen(14), (Some(("A.kt", 14)), None));
        assert_eq!(seen(16), (Some(("B.kt", 5)), Some(9)));
        assert_eq!(seen(17), (Some(("B.kt", 30)), Some(9)));
        assert_eq!(seen(18), (None, None));
    }

    #[test]
    fn a_lambda_is_part_of_the_function_that_passed_it() {
        let function = |variables: &'static str| inlined_functions(variables.split(' '));
        assert_eq!(function("n $i$f$fill $i$f$map"), [(1, "fill"), (2, "map")]);
        assert_eq!(function("$i$f$fill $i$f$map $i$f$mapTo $i$a$-map-AKt$fill$1"), [(0, "fill")]);
        assert_eq!(function("n"), []);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_map_names_only_its_own_files(
            at in 0..MAP.len(),
            damage in "[0-9#,:*+ \n]{0,4}|4294967295",
            line in 0..40u32,
        ) {
            let text = [&MAP[..at], &damage, &MAP[at + 1..]].concat();
            if let Some(map) = SourceMap::parse(&text) {
                prop_assert!(map.origin(line).into_iter().chain(map.call(line)).all(|it| text.contains(it.file)));
            }
        }
    }
}
