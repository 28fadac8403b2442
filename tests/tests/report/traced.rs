//! Reports of real traces: history, peak, ages, intervals and comparisons across runs.

use heaptrace_tests::{Process, Program, Trace, wait_until};

use super::*;

const CACHE_BYTES: u64 = 40 * 50_000;
const SPIKE_BYTES: u64 = 4 << 20;

fn start(options: &[&str]) -> Result<(Process, Trace)> {
    let mut target = Process::spawn(&mut Program::c("trends.c").flags(["-g", "-O1"]).command()?)?;
    target.stdout.wait_for("ready")?;
    let trace = Trace::attach(target.pid(), options)?;
    target.send("go")?;
    Ok((target, trace))
}

fn record(options: &[&str]) -> Result<Value> {
    let (mut target, trace) = start(&[options, &["--format", "json"]].concat())?;
    target.stdout.wait_for("steady")?;
    trace.stop()?.success()?.json()
}

fn called_by<'a>(profile: &'a Value, function: &str) -> &'a Value {
    let mut sites = profile["sites"].as_array().unwrap().iter();
    let site = sites.find(|site| site["frames"][number(&site["caller"]) as usize]["function"] == function);
    site.unwrap_or_else(|| panic!("no site of {function} in {profile:#}"))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

fn sum(list: &Value, of: impl Fn(&Value) -> &Value) -> u64 {
    list.as_array().unwrap().iter().filter_map(|item| of(item).as_u64()).sum()
}

fn assert_history_adds_up(profile: &Value, figure: &str) {
    let total = profile["history"]["bytes"].as_array().unwrap();
    assert!((32..=64).contains(&total.len()), "{} points", total.len());
    assert_eq!(total.last(), Some(&profile["totals"][figure]));
    for (at, bytes) in total.iter().enumerate() {
        assert_eq!(*bytes, sum(&profile["sites"], |site| &site["history"][at]), "point {at}");
    }
}

#[test]
fn a_leak_is_told_from_a_cache_a_spike_and_scratch_space() -> Result<()> {
    let profile = record(&["--track-free"])?;
    let [leak, cache, spike, scratch] =
        ["leak_request", "fill_cache", "spike", "use_scratch"].map(|name| called_by(&profile, name));
    assert_eq!([&leak["trend"]["kind"], &cache["trend"]["kind"]], ["growing", "levelled"], "{leak}\n{cache}");
    assert_history_adds_up(&profile, "live_bytes");

    // The spike lasts microseconds, in the fortieth round.
    assert_eq!(profile["peak"]["bytes"], SPIKE_BYTES + CACHE_BYTES + 40 * 100);
    assert_eq!(
        [spike, cache, leak, scratch].map(|site| number(&site["bytes_at_peak"])),
        [SPIKE_BYTES, CACHE_BYTES, 4000, 0]
    );
    // A few are held up between their two calls.
    assert!(number(&scratch["temporary_count"]) > number(&scratch["alloc_count"]) / 2, "{scratch}");
    assert_eq!([&leak["temporary_count"], &cache["temporary_count"]], [0, 0]);

    assert_eq!(cache["live_sizes"], json!([{ "from": 32768, "count": 40, "bytes": CACHE_BYTES }]));
    assert_eq!(sum(&profile["sizes"], |bucket| &bucket["bytes"]), profile["totals"]["alloc_bytes"]);
    assert_eq!(sum(&leak["ages"]["buckets"], |bucket| &bucket["count"]), leak["live_count"]);

    let saved = Saved::new(&profile)?;
    let text = saved.report("")?.stdout;
    let answer = text.lines().nth(1).unwrap();
    for part in ["from fill_cache at trends.c:", "(levelled off after", "/s: leak_request at trends.c:"] {
        assert_has(answer, part);
    }
    assert_has(&text, "4.0 MiB  spike at trends.c:");
    assert_has(&text, "blocks  use_scratch at trends.c:");

    let old = saved.report("--format json --min-age 2s")?.json()?;
    assert_eq!(called_by(&old, "fill_cache")["live_bytes"], CACHE_BYTES);
    let kept = number(&called_by(&old, "leak_request")["live_count"]);
    assert!((40..number(&leak["live_count"])).contains(&kept), "{kept} of {leak}");
    assert_eq!(old["totals"]["live_bytes"], CACHE_BYTES + kept * 100);
    assert_has(&saved.report("--min-age 1d")?.stdout, "No live block is older than");
    Ok(())
}

#[test]
fn without_frees_the_history_is_of_bytes_allocated() -> Result<()> {
    let profile = record(&[])?;
    assert_history_adds_up(&profile, "alloc_bytes");
    assert!(profile["peak"].is_null() && called_by(&profile, "leak_request")["trend"].is_null());
    assert_has(
        &Saved::new(&profile)?.try_report("in.json --min-age 1")?.exited_with(1)?.stderr,
        "--track-free",
    );
    Ok(())
}

#[test]
fn each_interval_adds_a_report_with_the_change() -> Result<()> {
    let (_target, mut trace) =
        start(&["--track-free", "--interval", "200ms", "--format", "json", "--filter", "leak_"])?;
    let mut before = 0;
    let mut compared = 0;
    while compared < 3 {
        let report: Value = serde_json::from_str(&trace.stdout.line()?)?;
        let now = sum(&report["sites"], |site| &site["live_bytes"]);
        if before > 0 {
            assert_eq!(report["sites"][0]["change"]["live_bytes"], now - before);
            compared += 1;
        }
        before = now;
    }

    let (_target, mut trace) = start(&["--track-free", "--interval", "200ms", "--filter", "leak_"])?;
    trace.stdout.wait_for("====")?;
    assert_has(&trace.stdout.wait_for("#1 ")?, "blocks (+");
    Ok(())
}

#[test]
fn a_killed_run_keeps_its_last_profile_which_serves_as_the_base_of_another_run() -> Result<()> {
    let saved = Saved::new(&record(&["--track-free"])?)?;
    let path = saved.path("base.json");
    let (_target, mut trace) = start(&["--track-free", "--interval", "100ms", "-o", path.to_str().unwrap()])?;
    let read = || Ok::<Value, anyhow::Error>(serde_json::from_slice(&std::fs::read(&path)?)?);
    wait_until("a profile with a full cache", || {
        let full = path.exists() && number(&read()?["totals"]["live_bytes"]) > CACHE_BYTES;
        Ok(full.then_some(()))
    })?;
    trace.signal(libc::SIGKILL)?;
    trace.wait()?;

    let (base, now) = (read()?, saved.report("--format json")?.json()?);
    let leaked = |profile| number(&called_by(profile, "leak_request")["live_bytes"]);
    let (from, to, words) = match leaked(&base) < leaked(&now) {
        true => (&base, &now, "in.json --base base.json --format json"),
        false => (&now, &base, "base.json --base in.json --format json"),
    };
    let grown = saved.try_report(words)?.success()?.json()?;
    assert_eq!(leaked(&grown), leaked(to) - leaked(from));
    assert_eq!(
        grown["sites"].as_array().unwrap().iter().filter(|site| number(&site["live_bytes"]) > 64).count(),
        1
    );
    Ok(())
}

#[test]
fn a_report_that_cannot_be_saved_goes_to_stderr() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("heap.html");
    let (mut target, trace) = start(&["--track-free", "-o", path.to_str().unwrap()])?;
    target.stdout.wait_for("steady")?;
    directory.close()?;
    let done = trace.stop()?.exited_with(1)?;
    for part in ["leak_request at trends.c:", "went to stderr as text", "heap.html"] {
        assert_has(&done.stderr, part);
    }
    Ok(())
}
