//! Python's frames, with `traceback` as the witness.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{Attach, program, ready};
use heaptrace_tests::profile::{Profile, Site};
use heaptrace_tests::{Process, Trace, heaptrace, program_source, run, runtime, wait_until};
use serde_json::{Value, json};

const SCRIPT: &str = "python_lines.py";

/// By the size of their blocks.
type Counts = BTreeMap<u64, Value>;

fn python() -> Command {
    runtime("/usr/bin/python3")
}

fn play(mut python: Command, scenario: &str) -> Result<Process> {
    ready(python.arg("-B").arg(program_source(SCRIPT)).arg(scenario))
}

fn counts_after_work(target: &mut Process) -> Result<Counts> {
    target.send("")?;
    Ok(serde_json::from_str(&target.stdout.line()?)?)
}

fn watch(python: Command, scenario: &str, args: &[&str]) -> Result<(Counts, Profile)> {
    let mut target = play(python, scenario)?;
    let trace = Attach::Best.trace(&target, &[&["--track-free"], args].concat())?;
    Ok((counts_after_work(&mut target)?, Profile::of(trace.stop()?)?))
}

fn python_frames(frames: &[Value]) -> Value {
    let own = frames.iter().filter(|frame| frame["module"] == "[python]");
    own.map(|frame| json!([frame["function"], frame["file"], frame["line"]])).collect()
}

fn of_size(profile: &Profile, size: u64) -> impl Iterator<Item = &Site> {
    profile.sites.iter().filter(move |site| [site.min_size, site.max_size] == [size; 2])
}

fn check((counts, profile): (Counts, Profile)) -> Result<Profile> {
    ensure!(counts.len() >= 3 && profile.lost_events == 0, "{profile}");
    for (size, entry) in counts {
        for site in of_size(&profile, size) {
            let seen = python_frames(site.frames());
            ensure!(
                seen == entry["frames"] && site.complete,
                "{size}:\n  own {}\ntraced {seen}\n{site}",
                entry["frames"]
            );
        }
        let live: u64 = of_size(&profile, size).flat_map(|site| site.totals.live_count).sum();
        ensure!(live == entry["count"], "{live} blocks of {size} are live: {entry}");
    }
    Ok(profile)
}

#[test]
fn every_line_has_its_frames_and_its_count() -> Result<()> {
    let profile = check(watch(python(), "everything", &["--min-size", "70000"])?)?;
    let called_back = of_size(&profile, 70_008).next().context("no site")?;
    let place = |name: &str| called_back.functions.iter().position(|function| function.contains(name));
    assert!(place("compare") < place("qsort") && place("qsort") < place("called_back"), "{called_back}");
    Ok(())
}

#[test]
fn so_it_has_through_a_gate() -> Result<()> {
    check(watch(python(), "everything", &["--min-size", "70000", "--fast", "--sample-bytes", "0"])?).map(drop)
}

#[test]
fn so_it_has_through_the_preloaded_library() -> Result<()> {
    let mut python = python();
    python.env("LD_PRELOAD", run(heaptrace()?.arg("library"))?.success()?.stdout.trim());
    check(watch(python, "everything", &["--min-size", "70000", "--preload"])?).map(drop)
}

#[test]
fn host_only_so_it_has_among_all_the_interpreters_calls() -> Result<()> {
    let mut python = python();
    python.env("PYTHONMALLOC", "malloc");
    check(watch(python, "two_lines", &[])?).map(drop)
}

#[test]
fn host_only_a_child_has_them_from_its_first_call() -> Result<()> {
    check(watch(
        python(),
        "forked",
        &["--follow-forks", "--fast", "--sample-bytes", "0", "--min-size", "70000"],
    )?)
    .map(drop)
}

#[test]
fn host_only_debians_shared_library() -> Result<()> {
    let embedded = program("embedded_python.c").flags(["-l:libpython3.11.so.1.0"]);
    check(watch(embedded.command()?, "everything", &["--min-size", "70000"])?)?;
    check_small_objects(watch(embedded.command()?, "small_objects", &["--fast", "--sample-bytes", "64k"])?)
}

#[test]
fn host_only_debians_shared_library_with_a_variable_copied_into_the_program() -> Result<()> {
    for variable in ["PyCode_Type", "_PyRuntime"] {
        let flags = [&format!("-DCOPIED={variable}"), "-fno-pic", "-no-pie", "-l:libpython3.11.so.1.0"];
        // A position-independent program has such copies on x86_64 only.
        let is_movable = cfg!(target_arch = "x86_64") && variable == "_PyRuntime";
        let flags = flags.into_iter().filter(|flag| !is_movable || !flag.contains("no-pi"));
        let embedded = program("embedded_python.c").flags(flags);
        let relocations = run(Command::new("readelf").arg("-rW").arg(embedded.build()?))?.success()?.stdout;
        assert!(relocations.lines().any(|it| it.contains("_COPY") && it.contains(variable)), "{relocations}");
        check(watch(embedded.command()?, "everything", &["--min-size", "70000"])?)?;
        check_small_objects(watch(
            embedded.command()?,
            "small_objects",
            &["--fast", "--sample-bytes", "64k"],
        )?)?;

        let script = "kept = [bytes(1000 + n) for n in range(5000)]; print('ready', flush=True); input()";
        let target = ready(embedded.command()?.args(["-c", script]))?;
        let report =
            run(heaptrace()?.args(["why", "--duration=0.2", &target.pid().to_string()]))?.success()?.stdout;
        assert!(report.contains("__main__.kept"), "{report}");
    }
    Ok(())
}

#[test]
fn host_only_a_state_is_that_of_the_thread_that_runs_it() -> Result<()> {
    let library =
        program("builds/borrowed_states.c").flags(["-shared", "-fPIC"]).named("libworker.so").build()?;
    let minor: u32 =
        run(python().args(["-c", "import sys; print(sys.version_info[1])"]))?.stdout.trim().parse()?;
    let agent = run(heaptrace()?.arg("library"))?.success()?.stdout;
    for way in ["probes", "recorder", "preload"] {
        let mut command = python();
        command.envs((way == "preload").then_some(("LD_PRELOAD", agent.trim())));
        let mut target =
            ready(command.arg("-B").arg(program_source("builds/borrowed_states.py")).arg(&library))?;
        let trace = match way {
            "probes" => Attach::Best.trace(&target, &["--track-free"])?,
            "recorder" => Attach::Recorder.trace(&target, &["--track-free"])?,
            _ => Attach::Best.trace(&target, &["--track-free", "--preload"])?,
        };
        target.send("")?;
        target.stdout.wait_for("done")?;
        let profile = Profile::of(trace.stop()?)?;
        let functions = |size| {
            let frames = python_frames(profile.site_of_size(size)?.frames());
            anyhow::Ok(Value::from_iter(
                frames.as_array().into_iter().flatten().map(|frame| frame[0].clone()),
            ))
        };
        // Nothing on the stack tells whose a state is in 3.9, and from 3.13 the recorder cannot safely look.
        let is_known = minor > 9 && (minor < 13 || way != "recorder");
        assert_eq!(profile.notes("could not be found"), !is_known, "{way}: {profile}");
        if is_known {
            assert_eq!(functions(70_033)?, json!(["in_worker", "<module>"]), "{way}: {profile}");
        }
        assert_eq!(functions(80_033)?, json!(["in_main", "<module>"]), "{way}: {profile}");
    }
    Ok(())
}

fn check_small_objects((counts, profile): (Counts, Profile)) -> Result<()> {
    let truth = counts[&400]["count"].as_u64().context("no count")?;
    let in_scenario = || profile.through("small_objects");
    let kept: u64 = of_size(&profile, 400).flat_map(|site| site.totals.live_count).sum();
    ensure!(kept.abs_diff(truth) < truth / 6, "{kept} for {truth}: {profile}");
    // These pass through pymalloc to malloc, and have one chance all the same.
    let large: u64 = in_scenario()
        .filter(|site| (3000..3100).contains(&site.max_size))
        .map(|site| site.totals.count)
        .sum();
    let small: u64 =
        in_scenario().filter(|site| (300..399).contains(&site.max_size)).map(|site| site.totals.count).sum();
    ensure!((340_000..460_000).contains(&(large + small).div_ceil(2)), "{large} and {small}: {profile}");
    let passing: u64 =
        in_scenario().filter(|site| site.max_size < 399).flat_map(|site| site.totals.live_bytes).sum();
    ensure!(passing < 12_000_000 && !profile.notes("pools"), "{passing}: {profile}");
    Ok(())
}

#[test]
fn host_only_small_objects_are_sampled_by_fast() -> Result<()> {
    check_small_objects(watch(python(), "small_objects", &["--fast", "--sample-bytes", "64k"])?)
}

#[test]
fn small_objects_of_a_command_are_all_seen() -> Result<()> {
    let mut command = heaptrace()?;
    command.args([
        "--fast",
        "--track-free",
        "--sample-bytes",
        "0",
        "--min-size",
        "401",
        "--max-size",
        "401",
        "--format",
        "json",
        "--",
    ]);
    command
        .arg(python().get_program())
        .args(["-c", "import os\nn = 368\nkept = [bytes(n) for _ in range(500)]\nos._exit(0)"]);
    let profile = Profile::of(run(&mut command)?)?;
    assert_eq!(profile.totals_through("<module>").live_count, Some(500), "{profile}");
    Ok(())
}

#[test]
fn host_only_reports_lead_with_the_line_and_fold_the_interpreter() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [saved, log] = ["heap.json", "calls.log"].map(|name| directory.path().join(name));
    let mut target = play(python(), "two_lines")?;
    let trace = Trace::attach(target.pid(), &["--track-free", "-o", &saved.to_string_lossy()])?;
    let line = counts_after_work(&mut target)?[&70_002]["frames"][0][2].clone();
    trace.stop()?.success()?;
    let mut target = play(python(), "two_lines")?;
    let trace = Trace::start(heaptrace()?.args(["log", "-p", &target.pid().to_string(), "-o"]).arg(&log))?;
    counts_after_work(&mut target)?;
    trace.stop()?.success()?;

    let report = |file, args: &[&str]| {
        anyhow::Ok(run(heaptrace()?.arg("report").arg(file).args(args))?.success()?.stdout)
    };
    for file in [&saved, &log] {
        let text = report(file, &["--max-entries", "3"])?;
        assert!(
            text.lines()
                .nth(1)
                .is_some_and(|answer| answer.contains(&format!("two_lines at {SCRIPT}:{line}"))),
            "{text}"
        );
        assert!(
            !text.contains("Py_RunMain") && report(file, &["--full-stacks"])?.contains("Py_RunMain"),
            "{text}"
        );
    }
    assert!(report(&saved, &["--format", "folded"])?.contains(&format!(";two_lines ({SCRIPT}:{line}) ")));
    Ok(())
}

#[test]
fn host_only_the_end_of_tracemalloc_takes_the_gate_out_and_that_is_said() -> Result<()> {
    let script = "
import sys, tracemalloc
tracemalloc.start()
print('ready', flush=True)
for order in sys.stdin:
    getattr(tracemalloc, order.strip())()
    print('done', flush=True)";
    for (order, is_wrong) in [("stop", true), ("clear_traces", false)] {
        let mut target = ready(python().args(["-c", script]))?;
        let trace = Attach::Best.trace(&target, &["--fast", "--track-free"])?;
        target.send(order)?;
        target.stdout.wait_for("done")?;
        let profile = Profile::of(trace.stop()?)?;
        assert_eq!(profile.notes("Calls are missing"), is_wrong, "{profile}");
        target.finish()?.success()?;
    }
    Ok(())
}

#[test]
fn host_only_a_subinterpreters_frames_come_before_its_callers() -> Result<()> {
    let script = r#"
import sys
interpreters = __import__('_interpreters' if sys.version_info >= (3, 13) else '_xxsubinterpreters')
inner = interpreters.create()
def call(): interpreters.run_string(inner, "def leak(n): return bytes(n)\nkept = leak(70_000)")
print('ready', flush=True)
sys.stdin.readline()
kept = bytes(80_000)
call()
print('done', flush=True)
sys.stdin.read()"#;
    let mut target = ready(python().args(["-c", script]))?;
    let trace = Attach::Best.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    let profile = Profile::of(trace.stop()?)?;
    let frames = python_frames(profile.site_of_size(70_033)?.frames());
    let lines: Vec<_> =
        frames.as_array().into_iter().flatten().map(|frame| json!([frame[0], frame[2]])).collect();
    assert_eq!(json!(lines), json!([["leak", 1], ["<module>", 2], ["call", 5], ["<module>", 9]]));
    Ok(())
}

#[test]
fn host_only_growth_has_them_too() -> Result<()> {
    let mut target = play(python(), "small_objects")?;
    let trace = Attach::Best.trace(&target, &["--growth"])?;
    counts_after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.totals_through("small_objects").live_bytes > Some(70 << 20), "{profile}");
    Ok(())
}

#[test]
fn host_only_debians_python_as_an_unknown_version_has_a_note_and_no_line() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (mut file, copy) = (std::fs::read("/usr/bin/python3")?, directory.path().join("altered"));
    let symbols = run(Command::new("nm").args(["-D", "/usr/bin/python3"]))?.success()?.stdout;
    let version =
        symbols.lines().find_map(|line| line.strip_suffix(" R Py_Version")).context("no version")?;
    // Debian's is not position-independent, and its constants lie this far above their offsets.
    let minor = usize::from_str_radix(version, 16)? - 0x40_0000 + 2;
    assert_eq!(std::mem::replace(&mut file[minor], 99), 11);
    std::fs::write(&copy, file)?;
    run(Command::new("install").arg(&copy).arg(directory.path().join("python3")))?.success()?;
    let (_, profile) = watch(Command::new(directory.path().join("python3")), "two_lines", &[])?;
    assert!(profile.notes("version 3.99") && profile.totals.live_bytes > Some(61 * 70_000), "{profile}");
    assert!(profile.sites.iter().all(|site| python_frames(site.frames()) == json!([])), "{profile}");
    Ok(())
}

#[test]
fn host_only_debians_gunicorn_with_four_running_workers() -> Result<()> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new("/usr/bin/python3");
    command.args([
        "-B",
        "/usr/bin/gunicorn",
        "-w",
        "4",
        "-b",
        &address.to_string(),
        "leaky_wsgi:application",
    ]);
    let server = Process::spawn(command.current_dir(program_source("")))?;
    let ask = || -> Result<()> {
        let (mut client, mut reply) =
            (wait_until("gunicorn", || Ok(TcpStream::connect(address).ok()))?, String::new());
        client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        client.read_to_string(&mut reply)?;
        ensure!(reply.ends_with("ok"), "{reply}");
        Ok(())
    };
    let workers = wait_until("four workers with numpy", || {
        let listed = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.pid()))?;
        let has_numpy = |pid: &&str| {
            std::fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains("_mt19937"))
        };
        Ok((listed.split_whitespace().filter(has_numpy).count() == 4).then_some(listed))
    })?;
    let trace =
        Trace::start(heaptrace()?.args(["--fast", "--track-free", "--max-entries", "0", "-p", &workers]))?;
    (0..1500).try_for_each(|_| ask())?;
    let report = trace.stop()?.success()?.stdout;
    let answer = report.lines().nth(1).unwrap_or_default();
    assert!(answer.contains("application at leaky_wsgi.py:10, calling ones in numpy, in "), "{report}");
    assert!(answer > "50" && !report.contains("grew outside"), "{report}");
    assert!(
        report
            .lines()
            .filter(|line| line.starts_with('#'))
            .take(8)
            .any(|line| line.contains("leaky_wsgi.py:12")),
        "{report}"
    );
    Ok(())
}
