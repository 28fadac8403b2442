//! How a trace ends, and what it shows on the way.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::Stdio;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, wait_until};

const PROGRAM: &str = "exact_lifetimes.c";

#[test]
fn a_duration_ends_the_trace_and_leaves_the_target() -> Result<()> {
    let mut target = start(PROGRAM, &["in-first"])?;
    let finished = Attach::Best.trace(&target, &["--duration", "0.5"])?.finish()?;
    assert!(finished.elapsed >= Duration::from_millis(500));
    // Off a terminal there is no status line.
    assert!(!finished.stderr.contains(['\r', '\x1b']), "{:?}", finished.stderr);
    let profile = Profile::of(finished)?;
    assert!(
        profile.sites.is_empty() && profile.json["capture"]["duration_ms"].as_u64() >= Some(500),
        "{profile}"
    );
    Counts::after_work(&mut target).map(drop)
}

#[test]
fn sigterm_writes_the_report_to_its_file() -> Result<()> {
    let (mut target, directory) = (start(PROGRAM, &["in-first"])?, tempfile::tempdir()?);
    let path = directory.path().join("heap.json");
    let trace = Trace::start(Attach::Best.command(target.pid(), &["--track-free", "-o"])?.arg(&path))?;
    let counts = Counts::after_work(&mut target)?;
    trace.signal(libc::SIGTERM)?;
    assert_eq!(trace.finish()?.success()?.stdout, "");
    counts.check(&Profile::from_json(serde_json::from_slice(&std::fs::read(path)?)?)?)
}

#[test]
fn the_changes_of_interval_reports_add_up() -> Result<()> {
    let mut target = start(PROGRAM, &["in-first"])?;
    let trace = Attach::Best.trace(&target, &["--track-free", "--interval", "0.2"])?;
    let reports = || -> Vec<Profile> {
        let text = trace.stdout.text();
        let values = serde_json::Deserializer::from_str(&text).into_iter().map_while(Result::ok);
        values.flat_map(Profile::from_json).collect()
    };
    wait_until("a first report", || Ok(reports().pop()))?;
    let counts = Counts::after_work(&mut target)?;
    let full = || reports().iter().filter(|report| report.totals == counts.totals()).count();
    wait_until("two reports of all the work", || Ok((full() >= 2).then_some(())))?;
    let reports = reports();
    let changes: Vec<i64> = (reports.iter().flat_map(|report| &report.sites))
        .map(|site| site.json["change"]["live_bytes"].as_i64().context(format!("no change in {}", site.json)))
        .collect::<Result<_>>()?;
    assert_eq!(u64::try_from(changes.iter().sum::<i64>()).ok(), counts.totals().live_bytes, "{changes:?}");
    assert_eq!(changes.last(), Some(&0));
    counts.check(&reports[reports.len() - 1])?;
    trace.stop()?.success().map(drop)
}

#[test]
fn an_interval_report_in_text_shows_the_change() -> Result<()> {
    let mut target = start(PROGRAM, &["in-first"])?;
    let mut trace = Trace::attach(target.pid(), &["--track-free", "--interval", "0.2"])?;
    Counts::after_work(&mut target)?;
    trace.stdout.wait_for_text("(+0 B) live in 25 blocks (+0)").map(drop)
}

#[test]
fn a_reader_that_stalls_does_not_keep_the_probes_in() -> Result<()> {
    for flags in [&["--duration", "0.5"][..], &[]] {
        let target = start(PROGRAM, &["in-first"])?;
        let (_reader, mut writer) = std::io::pipe()?;
        // SAFETY: the call takes no pointers.
        let room = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
        writer.write_all(&vec![b'\n'; room.try_into()?])?;
        let mut command = Attach::Best.command(target.pid(), &["--interval", "0.01"])?;
        let mut trace = Process::spawn_as_is(command.args(flags).stdout(writer).stderr(Stdio::piped()))?;
        trace.stderr.wait_for("Tracing")?;
        if flags.is_empty() {
            let threads = format!("/proc/{}/task", trace.pid());
            let writes = |thread: std::fs::DirEntry| {
                let call = std::fs::read_to_string(thread.path().join("syscall")).unwrap_or_default();
                call.starts_with(&format!("{} ", libc::SYS_write))
            };
            wait_until("a write", || Ok(std::fs::read_dir(&threads)?.flatten().any(writes).then_some(())))?;
            trace.signal(libc::SIGTERM)?;
        }
        trace.stderr.wait_for("Writing the rest of the report")?;
        wait_until("the probes to go", || Ok(patched_libc_offsets(target.pid())?.is_empty().then_some(())))?;
        trace.signal(libc::SIGINT)?;
        assert!(trace.finish()?.exited_with(1)?.stderr.contains("cut short"));
    }
    Ok(())
}

#[test]
fn only_blocks_older_than_min_age_are_live() -> Result<()> {
    // On a slow machine the young block ages before the report; then try again with more time.
    for seconds in [1, 4, 16, 64] {
        let min_age = Duration::from_secs(seconds);
        let mut target = start("exact_calls.c", &["old-and-young"])?;
        let trace = Attach::Best.trace(&target, &["--track-free", "--min-age", &seconds.to_string()])?;
        let before_old = Instant::now();
        target.send("")?;
        target.stdout.wait_for("ready")?;
        std::thread::sleep(min_age + Duration::from_millis(50));
        let before_young = Instant::now();
        let mut counts = Counts::after_work(&mut target)?;
        let profile = Profile::of(trace.stop()?)?;
        if before_young.elapsed() < min_age {
            let young = &mut counts.sites.get_mut("by_calloc").context("no young block")?.totals;
            (young.live_count, young.live_bytes) = (Some(0), Some(0));
            let age = profile.site_of_size(111)?.json["ages"]["oldest_ms"].as_u64().context("no age")?;
            assert!((min_age..=before_old.elapsed()).contains(&Duration::from_millis(age)), "{age}");
            return counts.check(&profile);
        }
    }
    anyhow::bail!("no report came within a minute")
}

/// The end of a terminal that shows, without blocking, what is written to the other.
fn terminal() -> Result<(File, File)> {
    let (mut screen, mut device) = (0, 0);
    let mut size = libc::winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are null or to locals, and on success both descriptors are new and ours.
    unsafe {
        ensure!(libc::openpty(&mut screen, &mut device, null_mut(), null_mut(), &raw mut size) == 0);
        libc::fcntl(screen, libc::F_SETFL, libc::O_NONBLOCK);
        Ok((File::from_raw_fd(screen), File::from_raw_fd(device)))
    }
}

#[test]
fn a_terminal_shows_a_live_status_line() -> Result<()> {
    let (mut target, (mut screen, device)) = (start(PROGRAM, &["in-first"])?, terminal()?);
    let mut command = Attach::Best.command(target.pid(), &["--track-free"])?;
    let heaptrace = Process::spawn_as_is(command.env("TERM", "xterm").stdout(Stdio::piped()).stderr(device))?;
    let mut shown = Vec::new();
    let mut wait_for = |text: &str| {
        let seen = wait_until(text, || {
            // This fails when it has read all that there is.
            let _ = screen.read_to_end(&mut shown);
            let shown = String::from_utf8_lossy(&shown);
            Ok(shown.split(['\r', '\n']).find(|line| line.contains(text)).map(String::from))
        });
        seen.with_context(|| format!("{:?}", String::from_utf8_lossy(&shown)))
    };
    wait_for("Tracing")?;
    assert_eq!(Counts::after_work(&mut target)?.totals().live_bytes, Some(3700));
    let status = wait_for("3.6 KiB")?;
    assert!(status.contains('%'), "no cost in {status:?}");
    assert_eq!(shown.iter().filter(|&&byte| byte == b'\n').count(), 1, "the status line scrolls");
    heaptrace.signal(libc::SIGINT)?;
    let report = heaptrace.finish()?.success()?.stdout;
    assert!(report.contains("3.6 KiB live in 25 blocks") && !report.contains(['\r', '\x1b']), "{report:?}");
    Ok(())
}
