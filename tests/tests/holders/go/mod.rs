//! Go. The witnesses are `runtime.ReadMemStats`, and `go tool pprof` on the process's own profiles.

mod host_only_debians;
mod lines;
mod variables;
mod verdicts;

use heaptrace_tests::Program;

use super::*;

const STRIPPED: [&str; 3] = ["-trimpath", "-buildmode=pie", "-ldflags=-s -w"];
const MIB: u64 = 1 << 20;

/// The linker turns its sampling off.
fn plain() -> Program {
    Program::go("holders.go")
}

/// As most services are shipped.
fn stripped_with_samples() -> Program {
    plain().flags(STRIPPED).flags(["holders_profile.go"])
}

fn start_in(program: &Program, mode: &str) -> Result<(Process, Truth)> {
    start(program.command()?.args(mode.split(' ')))
}

/// The runtime's own figures, after a collection if that is the `order`.
fn ask(process: &mut Process, order: &str) -> Result<Value> {
    process.send(order)?;
    Ok(serde_json::from_str(&process.stdout.line()?)?)
}

fn number(figure: &Value) -> u64 {
    figure.as_u64().unwrap_or_else(|| panic!("{figure} is no number"))
}

/// Of the program's line that has this comment.
fn line_of(comment: &str) -> Result<usize> {
    let source = std::fs::read_to_string(program_source("holders.go"))?;
    let index = source.lines().position(|line| line.ends_with(comment));
    Ok(index.unwrap_or_else(|| panic!("no line {comment}")) + 1)
}

/// Has the process write its profiles to `directory`, and gives the flat figure of each line in one of them.
fn pprof(
    process: &mut Process,
    directory: &std::path::Path,
    profile: &str,
    flags: &[&str],
) -> Result<BTreeMap<String, u64>> {
    process.signal(libc::SIGUSR1)?;
    process.stdout.wait_for("written")?;
    top_lines(&directory.join(profile), flags)
}

/// By `function:line`.
fn top_lines(profile: &std::path::Path, flags: &[&str]) -> Result<BTreeMap<String, u64>> {
    let mut tool = Command::new("go");
    tool.args(["tool", "pprof", "-top", "-lines", "-symbolize=none", "-nodefraction=0", "-nodecount=0"]);
    let table = run(tool.args(flags).arg(profile))?.success()?.stdout;
    let mut lines = BTreeMap::new();
    for row in table.lines().skip_while(|row| !row.contains("flat%")).skip(1) {
        let words = Vec::from_iter(
            row.trim_end_matches(" (inline)").trim_end_matches(" (partial-inline)").split_whitespace(),
        );
        let (flat, place): (u64, _) = (words[0].trim_end_matches('B').parse()?, words[words.len() - 1]);
        let name = format!(
            "{}:{}",
            words[5..words.len() - 1].join(" "),
            place.rsplit(':').next().unwrap_or_default()
        );
        *lines.entry(name).or_default() += flat;
    }
    lines.retain(|_, flat| *flat > 0);
    Ok(lines)
}

/// The same of a profile of ours.
fn own_lines(profile: &Value, figure: &str) -> BTreeMap<String, u64> {
    let mut lines = BTreeMap::new();
    for site in profile["sites"].as_array().into_iter().flatten().filter(|site| site["heap"] == "go") {
        let frame = &site["frames"][0];
        let name = format!("{}:{}", frame["function"].as_str().unwrap_or_default(), frame["line"]);
        *lines.entry(name).or_default() += number(&site[figure]);
    }
    lines.retain(|_, flat| *flat > 0);
    lines
}

fn traced(process: &Process, flags: &[&str]) -> Result<Finished> {
    run(heaptrace()?.args(["--track-free", "-p", &process.pid().to_string()]).args(flags))?.success()
}
