//! `--listen`, read by pprof, promtool and clients that misbehave.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::Context;
use heaptrace_tests::{Trace, heaptrace, patience, run, wait_until};

use super::*;

/// The address in heaptrace's `Serving` line.
pub fn address_in(stderr: &str) -> Result<String> {
    let rest = stderr.split("Serving http://").nth(1).with_context(|| format!("no address in:\n{stderr}"))?;
    Ok(rest.split('/').next().unwrap_or_default().into())
}

pub fn listen(target: &Target, options: &[&str]) -> Result<(Trace, String)> {
    let trace = Trace::attach(target.pid(), &[&["--listen", "0", "--format", "json"], options].concat())?;
    let address = address_in(&trace.stderr.text())?;
    Ok((trace, address))
}

fn send(address: &str, request: &str) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(patience()))?;
    stream.write_all(request.as_bytes())?;
    Ok(stream)
}

/// The status and the body.
pub fn get(address: &str, path: &str) -> Result<(u16, String)> {
    let mut answer = Vec::new();
    send(address, &format!("GET {path} HTTP/1.0\r\n\r\n"))?.read_to_end(&mut answer)?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").context("no answer")?;
    Ok((head.split(' ').nth(1).context("no status")?.parse()?, body.into()))
}

fn values(page: &str, name: &str) -> Vec<u64> {
    let lines = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect()
}

/// The page, once it has counted that many allocations. promtool must find no fault in it.
pub fn metrics_after(address: &str, allocations: u64) -> Result<String> {
    let page = wait_until(&format!("{allocations} allocations in the metrics"), || {
        let (_, page) = get(address, "/metrics")?;
        Ok((values(&page, "heaptrace_allocations_total") == [allocations]).then_some(page))
    })?;
    let mut promtool = Process::spawn(Command::new("promtool").args(["check", "metrics"]))?;
    promtool.write(page.as_bytes())?;
    promtool.finish()?.success()?;
    Ok(page)
}

fn pprof(address: &str, words: &str) -> Result<heaptrace_tests::Finished> {
    pprof_of(&format!("http://{address}/debug/pprof/heap"), words)
}

pub fn pprof_of(url: &str, words: &str) -> Result<heaptrace_tests::Finished> {
    let home = tempfile::tempdir()?;
    let mut go = Command::new("go");
    go.current_dir(&home).env("HOME", home.path()).args(["tool", "pprof"]).args(words.split(' '));
    run(go.env("TZ", "UTC").arg(url))
}

#[test]
fn metrics_and_pprof_show_what_the_program_did() -> Result<()> {
    let mut target = Target::start()?;
    let (trace, address) = listen(&target, &["--track-free"])?;
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    metrics_after(&address, 0)?;
    target.order("a")?;

    let page = metrics_after(&address, ALLOCATED.0)?;
    assert_eq!(values(&page, "heaptrace_allocated_bytes_total"), [ALLOCATED.1]);
    assert_eq!(values(&page, "heaptrace_live_blocks"), [LIVE.0]);
    assert_eq!(values(&page, "heaptrace_process_live_bytes"), [LIVE.1]);
    assert_eq!(values(&page, "heaptrace_site_live_bytes"), [4 << 20, 100_000, 0]);
    assert_eq!(values(&page, "heaptrace_lost_events_total"), [0]);
    assert_has(&page, r#"process="watched",function="keep_small",location="watched.c:14"} 100000"#);

    for (options, total) in [
        ("inuse_space -unit=B", format!("{}B", LIVE.1)),
        ("alloc_space -unit=B", format!("{}B", ALLOCATED.1)),
        ("inuse_objects", LIVE.0.to_string()),
        ("alloc_objects", ALLOCATED.0.to_string()),
    ] {
        let top = pprof(&address, &format!("-top -nodefraction=0 -sample_index={options}"))?.success()?;
        assert_has(&top.stdout, &format!("100% of {total} total"));
        assert_has(&top.stdout, "keep_small");
    }
    assert_has(&pprof(&address, "-top -seconds=1")?.stderr, "-diff_base");
    assert_eq!(get(&address, "/debug/pprof/allocs")?.0, 200);
    assert_eq!(get(&address, "/other")?.0, 404);
    assert_eq!(trace.stop()?.success()?.json()?["totals"]["live_bytes"], LIVE.1);
    Ok(())
}

#[test]
fn a_web_page_cannot_read_loopback() -> Result<()> {
    let target = Target::start()?;
    let (_trace, address) = listen(&target, &[])?;
    let ours = [address.as_str(), "localhost", "LocalHost:8080", "[::1]:9466"].map(|host| (host, "200"));
    let others =
        ["site.test", "localhost.site.test:9466", "127.0.0.1.site.test", ""].map(|host| (host, "403"));
    for (host, status) in ours.into_iter().chain(others) {
        for path in ["/", "/metrics", "/debug/pprof/heap", "/debug/pprof/allocs"] {
            let mut answer = [0; 12];
            send(&address, &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n"))?
                .read_exact(&mut answer)?;
            assert_eq!(&answer[9..], status.as_bytes(), "{host}{path}");
        }
    }
    Ok(())
}

#[test]
fn no_served_address_is_one_of_the_targets() -> Result<()> {
    let mut target = Target::start()?;
    let (_trace, address) = listen(&target, &["--track-free"])?;
    target.order("a")?;
    metrics_after(&address, ALLOCATED.0)?;
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", target.pid()))?;
    let ranges = maps.lines().filter_map(|line| line.split(' ').next()?.split_once('-'));
    let ranges: Vec<_> = ranges.filter_map(|(start, end)| Some(hex(start)?..hex(end)?)).collect();
    for page in ["heap", "allocs"] {
        let raw = pprof_of(&format!("http://{address}/debug/pprof/{page}"), "-raw")?.success()?.stdout;
        let served: Vec<u64> =
            raw.split([' ', '/']).filter_map(|word| hex(word.strip_prefix("0x")?)).collect();
        assert!(served.len() > 8 && ranges.len() > 8 && raw.contains("keep_small"), "{raw}");
        assert!(!served.iter().any(|at| ranges.iter().any(|range| range.contains(at))), "{raw}\n{maps}");
    }
    Ok(())
}

#[test]
fn series_are_bounded_and_hostile_names_stay_text() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut target = Target::hostile(directory.path())?;
    let (_trace, address) = listen(&target, &["--track-free"])?;
    target.order("h")?;
    target.order("m")?;
    let page = metrics_after(&address, 257)?;
    assert_eq!(values(&page, "heaptrace_site_live_bytes"), [&[777][..], &[8; 49]].concat());
    assert_eq!(values(&page, "heaptrace_omitted_sites"), [207]);
    assert_eq!(values(&page, "heaptrace_omitted_site_live_bytes"), [207 * 8]);
    assert_has(&page, r#"function="f<script>\"} 1\\n\\u{1b}]2;owned\\u{7}\\;'#xy""#);

    let traces = pprof(&address, "-traces")?.success()?.stdout;
    assert_has(&traces, r"\u{1b}]2;owned");
    assert!(!page.contains('\x1b') && !traces.contains('\x1b'));
    Ok(())
}

#[test]
fn what_was_not_measured_is_absent_and_sampling_is_named() -> Result<()> {
    let target = Target::start()?;
    let (_trace, address) = listen(&target, &["--only-nth", "10"])?;
    let page = metrics_after(&address, 0)?;
    assert!(!page.contains("_live_"), "{page}");
    assert_has(&page, r#"sampling="only-nth=10""#);
    Ok(())
}

#[test]
fn a_process_that_exited_holds_nothing() -> Result<()> {
    let (mut gone, mut stays) = (Target::start()?, Target::start()?);
    let (_trace, address) = listen(&stays, &["--track-free", "-p", &gone.pid().to_string()])?;
    gone.order("a")?;
    stays.order("h")?;
    metrics_after(&address, ALLOCATED.0 + 1)?;
    gone.0.finish()?.success()?;
    let page = wait_until("one process in the metrics", || {
        let (_, page) = get(&address, "/metrics")?;
        Ok((values(&page, "heaptrace_process_live_bytes") == [777]).then_some(page))
    })?;
    assert_eq!(values(&page, "heaptrace_live_bytes"), [777]);
    assert_eq!(values(&page, "heaptrace_allocated_bytes_total"), [ALLOCATED.1 + 777]);
    assert_has(&pprof(&address, "-top -unit=B")?.success()?.stdout, "100% of 777B total");
    Ok(())
}

#[test]
fn a_port_in_use_is_found_before_anything_runs() -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let port = taken.local_addr()?.port().to_string();
    let done = run(heaptrace()?.args(["--listen", &port, "--", "echo", "ran"]))?.exited_with(1)?;
    assert_has(&done.stderr, &format!("cannot listen on 127.0.0.1:{port}"));
    assert_has(&done.stderr, "choose another port");
    assert!(!done.stderr.contains("Tracing") && done.stdout.is_empty(), "{done:?}");

    let done = run(heaptrace()?.args(["--listen", "65536", "--", "true"]))?.exited_with(2)?;
    assert_has(&done.stderr, "write a port");
    let done = run(heaptrace()?.args(["log", "--listen", "0", "--", "true"]))?.exited_with(2)?;
    assert_has(&done.stderr, "no profile to serve");
    Ok(())
}

#[test]
fn stalled_clients_hold_up_neither_the_trace_nor_others() -> Result<()> {
    let mut target = Target::start()?;
    let (trace, address) = listen(&target, &["--track-free"])?;
    let requests = [
        "",
        "GET /metrics HTT",
        "GET /debug/pprof/heap HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "\0\u{1}junk\r\n",
    ];
    let stalled = (0..200).map(|n| send(&address, requests[n % 4])).collect::<Result<Vec<_>>>()?;
    target.order("a")?;
    metrics_after(&address, ALLOCATED.0)?;

    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", trace.pid()))?.flatten();
    let links = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    let sockets = links.filter(|link| link.to_string_lossy().starts_with("socket:")).count();
    assert!((20..80).contains(&sockets), "{sockets} sockets");

    let profile = trace.stop()?.success()?.json()?;
    assert_eq!([&profile["totals"]["live_bytes"], &profile["lost"]["events"]], [LIVE.1, 0]);
    drop(stalled);
    Ok(())
}

#[test]
fn many_clients_share_one_profile_a_second() -> Result<()> {
    let target = Target::start()?;
    let (_trace, address) = listen(&target, &["--track-free"])?;
    let start = Instant::now();
    let client = || {
        (0..10).try_for_each(|_| {
            // One that leaves before its answer, and one that stays.
            send(&address, "GET /debug/pprof/heap HTTP/1.0\r\n\r\n")?;
            assert_eq!(get(&address, "/metrics")?.0, 200);
            anyhow::Ok(())
        })
    };
    std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(client)).into_iter().try_for_each(|c| c.join().unwrap())
    })?;
    let taken = values(&get(&address, "/metrics")?.1, "heaptrace_snapshots_total")[0];
    assert!(taken <= start.elapsed().as_secs() + 1, "{taken} profiles in {:?}", start.elapsed());
    Ok(())
}

/// Runs the commands of a background trace, and stops it when dropped.
struct Background {
    pid: u32,
    state: tempfile::TempDir,
}

impl Background {
    fn run(&self, words: &str) -> Result<heaptrace_tests::Finished> {
        let mut command = heaptrace()?;
        command.env("HEAPTRACE_STATE_DIR", self.state.path().join("state")).args(words.split(' '));
        run(command.args(["-p", &self.pid.to_string()]))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.run("stop");
    }
}

#[test]
fn a_background_trace_serves_until_it_stops() -> Result<()> {
    let mut target = Target::start()?;
    let trace = Background { pid: target.pid(), state: tempfile::tempdir()? };
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let refused = |words: &str| {
        let done = trace.run(&format!("{words} --listen {}", taken.local_addr()?))?.exited_with(1)?;
        assert_has(&done.stderr, "choose another port");
        anyhow::Ok(())
    };
    refused("on")?;
    let address = address_in(&trace.run("on --track-free --listen 0")?.success()?.stderr)?;
    target.order("a")?;
    refused("on --force")?;
    assert_eq!(values(&metrics_after(&address, ALLOCATED.0)?, "heaptrace_live_bytes"), [LIVE.1]);
    assert_has(&trace.run("status")?.success()?.stdout, &address);

    trace.run("off")?.success()?;
    wait_until("the metrics to show that it is off", || {
        Ok((values(&get(&address, "/metrics")?.1, "heaptrace_recording") == [0]).then_some(()))
    })?;
    trace.run(&format!("on --force --listen {address}"))?.success()?;
    target.order("h")?;
    metrics_after(&address, 1)?;
    trace.run("stop")?.success()?;
    TcpListener::bind(&address).map(drop).context("the port is still taken")
}
