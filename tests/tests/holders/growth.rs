//! `why`, `--base`, and the holder of a trace's site.

use anyhow::Result;
use heaptrace_tests::{Trace, heaptrace, run};

use super::*;

/// Each line of input adds so many thousand bytes to the small variable, or as garbage.
const SERVICE: &str = "import gc, sys
gc.disable()
model = [bytes(999) + b'.' for _ in range(30_000)]
seen = []
def remember(count):
    for _ in range(count): seen.append(bytes(999) + b'.')
def drop(count):
    for _ in range(count): cycle = [bytes(999) + b'.']; cycle.append(cycle)
print('ready')
for line in sys.stdin:
    (drop if '-' in line else remember)(abs(int(line))); print('done')";

fn grow(process: &mut Process, count: i32) -> Result<()> {
    process.send(&count.to_string())?;
    process.stdout.wait_for("done").map(drop)
}

fn why(process: &Process, flags: &[&str]) -> Result<Command> {
    let mut command = heaptrace()?;
    command.args(["why", &process.pid().to_string()]).args(flags);
    Ok(command)
}

fn while_it_grows(process: &mut Process, mut command: Command, count: i32) -> Result<Finished> {
    let trace = Trace::start(&mut command)?;
    grow(process, count)?;
    trace.stop()?.success()
}

#[test]
fn host_only_why_names_the_largest_holder_and_then_the_one_that_grew() -> Result<()> {
    let mut process = python_code(SERVICE)?;
    let steady = run(&mut why(&process, &["--duration=0.2"])?)?.success()?.stdout;
    assert_answer(
        &steady,
        &["MiB is held by __main__.model, a list of 30,000 bytes objects. No growth stood out"],
    );
    assert!(steady.contains("--base before.json"), "{steady}");
    let command = why(&process, &["--format=json"])?;
    let verdict = while_it_grows(&mut process, command, 5000)?.json()?["verdict"].take();
    let first = &holders(&verdict)[0];
    assert!(first["path"] == "__main__.seen" && is_near(&first["growth_bytes"], 5_200_000), "{verdict:#}");
    let summary = verdict["summary"].as_str().unwrap_or_default();
    assert!(
        summary.starts_with("5.0 MiB more is held by __main__.seen") && summary.contains("at <string>:6"),
        "{summary}"
    );
    Ok(())
}

#[test]
fn host_only_growing_garbage_is_no_holder() -> Result<()> {
    let mut process = python_code(SERVICE)?;
    let command = why(&process, &["--format=json"])?;
    let verdict = while_it_grows(&mut process, command, -10_000)?.json()?["verdict"].take();
    assert!(
        verdict["kind"] == "garbage" && verdict["summary"].to_string().contains("more is garbage"),
        "{verdict:#}"
    );
    Ok(())
}

#[test]
fn host_only_a_base_shows_slow_growth_across_a_restart() -> Result<()> {
    let (directory, first) = (tempfile::tempdir()?, python_code(SERVICE)?);
    let [of_why, of_objects] =
        ["why.json", "objects.json.gz"].map(|name| directory.path().join(name).display().to_string());
    run(&mut why(&first, &["--duration=0.1", "-o", &of_why])?)?.success()?;
    objects(&first, &["-o", &of_objects])?;
    assert_answer(&objects(&first, &["--base", &of_why])?.stdout, &["no holder has grown much"]);
    let mut second = python_code(SERVICE)?;
    grow(&mut second, 300)?;
    for base in [&of_why, &of_objects] {
        let answer =
            ["Since the base of ", "KiB more is held by __main__.seen, a list of 300 bytes objects."];
        assert_answer(&objects(&second, &["--base", base])?.stdout, &answer);
        assert_answer(
            &run(&mut why(&second, &["--duration=0.1", "--base", base])?)?.success()?.stdout,
            &answer,
        );
        let report = census(&second, &["--base", base])?;
        assert!(is_near(&holders(&report)[0]["growth_bytes"], 312_000), "{}", holders(&report)[0]);
        assert_eq!(holder(&report, "__main__.model")["growth_bytes"], 0);
    }
    Ok(())
}

/// What `objects --base` says once the program has run one more statement.
fn after(start: &str, change: &str) -> Result<String> {
    let mut process =
        python_code(&format!("{start}\nprint('ready'); input()\n{change}\nprint('done'); input()"))?;
    let directory = tempfile::tempdir()?;
    let base = directory.path().join("base.json").display().to_string();
    objects(&process, &["-o", &base])?;
    grow(&mut process, 0)?;
    Ok(objects(&process, &["--base", &base])?.stdout)
}

#[test]
fn host_only_memory_that_only_gets_another_holder_is_no_growth() -> Result<()> {
    let start = "class S: pass\ns = S(); s.rows = ['%01000d' % n for n in range(20_000)]";
    assert_answer(&after(start, "current = s.rows")?, &["no holder has grown much"]);
    assert_answer(
        &after(start, "index = dict(enumerate(s.rows))")?,
        &["it may have moved from another holder"],
    );
    Ok(())
}

#[test]
fn host_only_an_entry_that_grows_is_not_taken_for_its_large_neighbour() -> Result<()> {
    let start = "config = {'model': ['%01000d' % n for n in range(20_000)], 'history': []}";
    assert_answer(
        &after(start, "config['history'] += [bytes(9999) + b'.' for _ in range(200)]")?,
        &["more is held by one of __main__.config[…], mostly as bytes objects; --show-contents"],
    );
    Ok(())
}

#[test]
fn host_only_so_is_that_of_another_script_but_not_of_another_version() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (base, script) = (directory.path().join("base.json"), directory.path().join("shop-3f2a.py"));
    std::fs::write(&script, "print('ready', flush=True); input()")?;
    let process = heaptrace_tests::counted::ready(Command::new("/usr/bin/python3").arg(script))?;
    let mut saved = census(&process, &[])?;
    for (command, status) in [("python3 /old/shop-9c1.py", 0), ("python3 billing.py", 1)] {
        saved["reading"]["command"] = command.into();
        std::fs::write(&base, saved.to_string())?;
        for words in [&["why", "--duration=0.1"][..], &["objects"]] {
            let mut heaptrace = heaptrace()?;
            heaptrace.args(words).args(["-p", &process.pid().to_string(), "--base"]).arg(&base);
            let said = run(&mut heaptrace)?.exited_with(status)?.stderr;
            assert_eq!(said.contains("the base is of `python3 billing.py`"), status == 1, "{said}");
        }
    }
    Ok(())
}

#[test]
fn host_only_the_base_of_another_program_is_refused() -> Result<()> {
    let (directory, process) = (tempfile::tempdir()?, python_code(SERVICE)?);
    let (base, mut saved) = (directory.path().join("base.json"), census(&process, &[])?);
    saved["reading"]["name"] = "nginx".into();
    std::fs::write(&base, saved.to_string())?;
    for command in ["why", "objects"] {
        let arguments = [command, "-p", &process.pid().to_string(), "--base"];
        let said = run(heaptrace()?.args(arguments).arg(&base))?.exited_with(1)?.stderr;
        assert!(said.contains("the base is of `nginx`, not of `python"), "{said}");
    }
    Ok(())
}

#[test]
fn a_bad_base_is_refused_before_anything_is_read() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let trace = heaptrace_tests::workspace().join("tests/data/profile-v1.json");
    for (name, text, cause) in [
        ("empty", "", "empty"),
        ("text", "Process: 1", "not the JSON"),
        ("trace", &std::fs::read_to_string(trace)?, "has no holders"),
    ] {
        let base = directory.path().join(name);
        std::fs::write(&base, text)?;
        for command in ["why", "objects"] {
            let said = run(heaptrace()?.args([command, "-p", "4194305", "--base"]).arg(&base))?
                .exited_with(1)?
                .stderr;
            assert!(said.contains(cause) && said.contains("-o FILE.json"), "{said}");
        }
    }
    Ok(())
}

#[test]
fn host_only_a_trace_gives_the_line_and_the_variable() -> Result<()> {
    let mut process = python_code(SERVICE)?;
    let mut trace = |flags: &[&str]| {
        let mut command = heaptrace()?;
        command.args(["--track-free", "-p", &process.pid().to_string()]).args(flags);
        while_it_grows(&mut process, command, 500)
    };
    assert_answer(
        &trace(&["--holder-time=1m"])?.stdout,
        &["remember at <string>:6", "It is held by __main__.seen."],
    );
    assert_eq!(
        trace(&["--holder-time=1m", "--format=json"])?.json()?["sites"][0]["held_by"],
        "__main__.seen"
    );
    assert!(!trace(&["--holder-time=0"])?.stdout.contains("held by"));
    let hurried = trace(&["--holder-time=0.001ms"])?;
    assert!(
        !hurried.stdout.contains("held by") && hurried.stderr.contains("--holder-time allows longer"),
        "{hurried:?}"
    );
    Ok(())
}
