//! The files in `packaging`, given to systemd and Prometheus, and read as Parca and Alloy read them.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use heaptrace_tests::cgroup::Cgroup;
use heaptrace_tests::{Trace, heaptrace_path, run, wait_until, workspace};
use serde_json::Value;

use super::host_only_listen::{address_in, get, listen, metrics_after, pprof_of};
use super::*;

fn shipped(name: &str) -> std::path::PathBuf {
    workspace().join("packaging").join(name)
}

#[test]
fn systemd_accepts_the_unit() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let unit = fs::read_to_string(shipped("heaptrace@.service"))?;
    let unit = unit.replace("/usr/bin/heaptrace", &heaptrace_path()?.to_string_lossy());
    fs::write(directory.path().join("heaptrace@.service"), unit)?;
    fs::write(directory.path().join("app.service"), "[Service]\nExecStart=/bin/true\n")?;
    let mut verify = Command::new("systemd-analyze");
    verify.current_dir(&directory).args(["verify", "--man=no", "./heaptrace@app.service"]);
    // A misspelt setting is only a warning.
    assert_eq!(run(&mut verify)?.success()?.stderr, "");
    Ok(())
}

/// Runs the unit's own command line.
#[test]
fn the_units_command_traces_every_process_of_a_service() -> Result<()> {
    let name = format!("app{}", std::process::id());
    let group = Cgroup::new(&format!("{name}.service"))?;
    let (directory, mut main, mut worker) = (tempfile::tempdir()?, Target::start()?, Target::start()?);
    group.add(main.pid()).and(group.add(worker.pid()))?;

    let unit = fs::read_to_string(shipped("heaptrace@.service"))?;
    let setting = |prefix| unit.lines().find_map(|line| line.strip_prefix(prefix)).context(prefix);
    let command = |service: &str| {
        let line = setting("ExecStart=")?.replace("%i", service).replace("%S/heaptrace", ".");
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg(format!("exec {}", line.replace("/usr/bin/heaptrace", "\"$0\"")))
            .arg(heaptrace_path()?);
        shell.current_dir(&directory);
        shell.env("LISTEN", "0").env("OPTIONS", setting("Environment=\"OPTIONS=")?.trim_end_matches('"'));
        anyhow::Ok(shell)
    };
    assert_has(&run(&mut command("absent")?)?.exited_with(1)?.stderr, "`absent.service` has no process");

    let trace = Trace::start(&mut command(&name)?)?;
    main.order("a")?;
    worker.order("a")?;
    let (_, page) = get(&address_in(&trace.stderr.text())?, "/metrics")?;
    for target in [&main, &worker] {
        assert_has(&page, &format!("pid=\"{}\",process=\"watched\",function=\"keep_large\"", target.pid()));
    }
    trace.signal(libc::SIGTERM)?;
    trace.finish()?.success()?;
    let saved: Value = serde_json::from_slice(&fs::read(directory.path().join(name + ".json"))?)?;
    assert_eq!(saved["processes"].as_array().map(Vec::len), Some(2));
    Ok(())
}

#[test]
fn prometheus_scrapes_with_the_shipped_configuration() -> Result<()> {
    let checked = run(Command::new("promtool").args(["check", "config"]).arg(shipped("prometheus.yml")))?;
    assert_has(&checked.success()?.stdout, "3 rules found");

    let directory = tempfile::tempdir()?;
    let mut target = Target::hostile(directory.path())?;
    let (_trace, address) = listen(&target, &["--track-free"])?;
    for order in ["a", "h", "m"] {
        target.order(order)?;
    }
    metrics_after(&address, ALLOCATED.0 + 257)?;

    let config = fs::read_to_string(shipped("prometheus.yml"))?;
    assert_has(&config, "127.0.0.1:9466");
    let config =
        config.replace("127.0.0.1:9466", &address).replace("scrape_interval: 30s", "scrape_interval: 2s");
    fs::write(directory.path().join("prometheus.yml"), config)?;
    fs::copy(shipped("heaptrace.rules.yml"), directory.path().join("heaptrace.rules.yml"))?;
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]);
    let mut server = Process::spawn(server.current_dir(&directory))?;
    let listening = server.stderr.wait_for_text("Listening on")?;
    let web = listening.rsplit("address=").next().unwrap_or_default().trim().to_owned();

    let query = |expression: &str| {
        wait_until(expression, || {
            let (_, body) = get(&web, &format!("/api/v1/query?query={expression}"))?;
            let mut answer: Value = serde_json::from_str(&body).unwrap_or_default();
            Ok(answer.pointer_mut("/data/result/0").map(Value::take))
        })
    };
    assert_eq!(query("up")?["value"][1], "1");
    let live = (LIVE.1 + 777 + 256 * 8).to_string();
    assert_eq!(query("heaptrace_live_bytes")?["value"][1], live);
    assert_eq!(
        query("sum(heaptrace_site_live_bytes)%2Bsum(heaptrace_omitted_site_live_bytes)")?["value"][1],
        live
    );
    let labels = &query("heaptrace_site_live_bytes%3D%3D777")?["metric"];
    assert_eq!(labels["function"], r#"f<script>"} 1\n\u{1b}]2;owned\u{7}\;'#xy"#);
    assert_eq!(labels["process"], r#"a"b\n\u{1b}]2;own\u{7}"#);
    Ok(())
}

/// What Parca and Alloy both scrape, unless a configuration turns it off or gives another path.
const DEFAULT_PROFILES: [(&str, &str); 5] = [
    ("memory", "/debug/pprof/allocs"),
    ("block", "/debug/pprof/block"),
    ("goroutine", "/debug/pprof/goroutine"),
    ("mutex", "/debug/pprof/mutex"),
    ("process_cpu", "/debug/pprof/profile?seconds=29"),
];

/// The paths that a collector would ask for. `heading` gives the text that starts a profile's settings.
fn scraped_paths(file: &str, heading: fn(&str) -> String) -> Result<Vec<String>> {
    let config = fs::read_to_string(shipped(file))?;
    let path = |(name, default): (&str, &str)| {
        let settings = config.split_once(&heading(name)).and_then(|(_, rest)| rest.split('}').next());
        let words = settings.unwrap_or_default().split(|c: char| c.is_whitespace() || "=:,\"".contains(c));
        let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
        let setting = |key: &str| words.chunks(2).find(|pair| pair[0] == key).map(|pair| pair[1]);
        (setting("enabled") != Some("false")).then(|| setting("path").unwrap_or(default).to_owned())
    };
    Ok(DEFAULT_PROFILES.into_iter().filter_map(path).collect())
}

#[test]
fn collectors_ask_only_for_what_is_served_and_get_the_time_of_the_snapshot() -> Result<()> {
    let parca = scraped_paths("parca.yaml", |name| format!(" {name}: {{"))?;
    let alloy = scraped_paths("pyroscope.alloy", |name| format!("profile.{name} {{"))?;
    assert_eq!(parca, alloy);
    let [path] = &parca[..] else { panic!("only one profile is served, not {parca:?}") };

    let mut target = Target::start()?;
    let (_trace, address) = listen(&target, &["--track-free"])?;
    for path in [path, "/debug/pprof/heap"] {
        let asked = UNIX_EPOCH.elapsed()?;
        target.order("h")?;
        // Clients share a snapshot for a while.
        let (raw, taken) = wait_until("a profile that is dated after the request", || {
            let raw = pprof_of(&format!("http://{address}{path}"), "-raw")?.success()?.stdout;
            let time = raw.lines().find_map(|line| line.strip_prefix("Time: ")).context("it has no time")?;
            let seconds = run(Command::new("date").args(["+%s.%N", "-d", time.trim_end_matches(" UTC")]))?;
            let taken = Duration::from_secs_f64(seconds.success()?.stdout.trim().parse()?);
            Ok((taken > asked && raw.contains("placeholder")).then_some((raw, taken)))
        })?;
        assert!(taken <= UNIX_EPOCH.elapsed()? && !raw.contains("Duration:"), "{raw}");
    }
    Ok(())
}
