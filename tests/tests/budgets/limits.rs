//! `--max-leaked` and `--max-peak`: the exit status and the account.

use std::process::{Command, Stdio};

use anyhow::Result;
use heaptrace_tests::{Process, Trace, run};
use serde_json::Value;

use super::{Job, assert_has, suite, words};

#[test]
fn the_leak_is_blamed_and_not_the_table_and_a_saved_profile_is_judged_alike() -> Result<()> {
    let job = Job::new()?;
    let options = "--check-leaks --max-leaked 0 --max-peak 6M -o all.json";
    let traced = job.trace(options, &[&suite()?, "table", "leak", "spike"])?.exited_with(3)?;
    let over =
        "Over budget: 97.7 KiB (100,000 bytes) leaked, and --max-leaked allows 0 B.\n  97.7 KiB from leak at";
    assert_has(&traced.stderr, &[over, "Within budget: 5.1 MiB (5,342,880 bytes) held at the peak"]);

    let saved = job.run("report all.json --max-leaked 0 --max-entries 1")?.exited_with(3)?;
    let head = saved.stdout.lines().take(2).collect::<String>();
    assert_has(&head, &["100,000 bytes", "leak at leaky_suite.c"]);
    assert!(!head.contains("set_up") && saved.stderr.contains(over), "{head}\n{}", saved.stderr);
    for (arguments, status, said) in [
        ("all.json --max-leaked 100000 --max-peak 5342880", 0, "Within budget"),
        ("all.json --max-leaked 99999 --filter set_up", 3, "from leak at"),
        ("all.json --max-peak 5342879 -o top.json --max-entries 1 --filter set_up", 3, "4.0 MiB from filled"),
        ("top.json --max-leaked 99999", 3, "100,000 bytes"),
        ("all.json --base all.json --max-leaked 0", 0, "0 B more live than in the base"),
        ("all.json --base all.json --max-peak 1G", 2, "no peak"),
        ("all.json --max-leaked lots", 2, "not a size"),
    ] {
        assert_has(&job.run(&format!("report {arguments}"))?.exited_with(status)?.stderr, &[said]);
    }

    // A reader that leaves early is no failure, and must not turn one into a success.
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let mut report = job.heaptrace()?;
    report.args(words("report all.json --max-leaked 0")).stdout(writer).stderr(Stdio::piped());
    Process::spawn_as_is(&mut report)?.finish()?.exited_with(3)?;

    let mut damaged = job.json("all.json")?;
    damaged["lost"]["events"] = Value::from(2);
    job.write("lossy.json", damaged.to_string())?;
    assert_has(&job.run("report lossy.json --max-leaked 1G")?.exited_with(1)?.stderr, &["events were lost"]);
    Ok(())
}

#[test]
fn a_commands_own_failure_comes_first_and_a_budget_implies_tracking_frees() -> Result<()> {
    let traced = Job::new()?.trace("--max-leaked 1M", &[&suite()?, "table", "leak", "spike", "fail"])?;
    assert_has(
        &traced.exited_with(7)?.stderr,
        &["Over budget: 1.1 MiB (1,148,576 bytes) still live", "from set_up"],
    );
    Ok(())
}

#[test]
fn figures_that_are_missing_or_too_coarse_do_not_pass() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    job.trace("-o busy.json", &[&suite, "leak"])?.success()?;
    for option in ["--max-leaked", "--max-peak"] {
        let said = job.run(&format!("report busy.json {option} 1G"))?.exited_with(1)?.stderr;
        assert_has(&said, &["Cannot tell", "--track-free"]);
    }
    let sampled = job.trace("--sample-bytes 1G --max-leaked 2G", &[&suite, "ring"])?;
    assert_has(&sampled.exited_with(1)?.stderr, &["Cannot tell", "sample more often"]);
    Ok(())
}

#[test]
fn dump_and_why_have_budgets_too() -> Result<()> {
    let job = Job::new()?;
    job.write("known", "leak:set_up\n")?;
    let mut target = Process::spawn(Command::new(suite()?).args(words("line table leak line leak line")))?;
    target.stdout.wait_for("ready")?;
    let (pid, state) = (target.pid(), job.path("state"));
    let ask = |line: &str| {
        run(job.heaptrace()?.env("HEAPTRACE_STATE_DIR", &state).args(words(&format!("{line} -p {pid}"))))
    };
    let mut step = || target.send("").and_then(|()| target.stdout.wait_for("ready"));

    ask("on --track-free")?.success()?;
    let why =
        Trace::start(job.heaptrace()?.args(words(&format!("why -p {pid} --duration 1h --max-leaked 0"))))?;
    step()?;
    assert_has(&why.stop()?.exited_with(3)?.stderr, &["Over budget"]);
    let first = ask("dump --suppress known --max-leaked 100000")?.success()?;
    assert_has(&first.stdout, &["97.7 KiB live in 100 blocks", "Suppressed: 1 stack with 1.0 MiB live"]);
    step()?;
    let second = ask("dump --suppress known --max-leaked 100000 --format json")?.exited_with(3)?;
    assert_has(&second.stderr, &["200,000 bytes", "from leak at"]);
    let profile = second.json()?;
    assert!(profile["view"]["change"]["live_bytes"] == 100_000, "{profile}");
    assert!(profile["sites"][0]["change"]["live_bytes"] == 100_000, "{profile}");
    ask("stop")?.success().map(drop)
}

#[test]
fn the_peak_is_of_the_processes_that_ran_at_once() -> Result<()> {
    let job = Job::new()?;
    let script = format!("{0} table; {0} table; {0} table; {0} table; {0} table; {0} spike", suite()?);
    for source in ["", "--preload"] {
        let options = format!("{source} --min-size 500k --max-peak 4M -o all.json");
        let said = job.trace(&options, &["sh", "-c", &script])?.success()?.stderr;
        assert_has(&said, &["4.0 MiB (4,194,304 bytes) held at the peak"]);
        let profile = job.json("all.json")?;
        let sites = profile["sites"].as_array().into_iter().flatten();
        assert_eq!(sites.filter_map(|site| site["bytes_at_peak"].as_u64()).sum::<u64>(), 4 << 20);
        assert_eq!(profile["totals"]["live_bytes"], 5 << 20);
    }
    Ok(())
}

#[test]
fn the_peak_is_judged_without_the_suppressed_stacks() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    job.write("spike", "leak:filled\n")?;
    job.write("table", "leak:set_up\n")?;
    // Beside the spike, two tables are held one after the other.
    let command = ["sh", "-c", r#""$0" spike; "$0" table; "$0" table"#, &suite];
    for (source, limit, status) in [("", 1 << 20, 0), ("--preload", (1 << 20) - 1, 3)] {
        let options = format!("{source} --min-size 500k --suppress spike --max-peak {limit}");
        let said = job.trace(&options, &command)?.exited_with(status)?.stderr;
        assert_has(&said, &["(1,048,576 bytes) held at the peak without the suppressed"]);
    }
    // A saved profile does not tell that the two were never held at once.
    job.trace("--min-size 500k --track-free -o all.json", &command)?.success()?;
    for (options, status) in
        [("spike --max-peak 1023k", 3), ("spike --max-peak 1M", 1), ("spike --max-peak 2M", 0)]
    {
        job.run(&format!("report all.json --suppress {options}"))?.exited_with(status)?;
    }
    job.run("report all.json --suppress table --max-peak 4095k")?.exited_with(3).map(drop)
}

#[test]
fn a_peak_leads_only_with_its_own_stack() -> Result<()> {
    let job = Job::new()?;
    job.trace("--track-free -o all.json", &[&suite()?, "leak", "spike"])?.success()?;
    job.trace("--track-free -o small.json", &[&suite()?, "leak"])?.success()?;
    let answer = |options: &str| -> Result<String> {
        Ok(job.run(&format!("report all.json {options}"))?.success()?.stdout.lines().take(2).collect())
    };
    assert_has(&answer("")?, &["a peak of 4.1 MiB", "from filled"]);
    job.write("known", "leak:filled\n")?;
    assert!(!answer("--suppress known")?.contains("peak") && !answer("--filter leak")?.contains("peak"));
    job.run("report all.json --max-entries 1 -o cut.json")?.success()?;
    assert_eq!(job.json("cut.json")?["sites"][0]["bytes_at_peak"], 4 << 20);
    assert_has(
        &job.run("report all.json --base small.json")?.stdout,
        &["The peak went from 97.7 KiB to 4.1 MiB"],
    );
    Ok(())
}
