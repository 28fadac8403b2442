//! Where a log goes, and what happens when it cannot.

use std::io::{BufRead, BufReader, PipeReader, Read};
use std::process::Stdio;

use heaptrace_tests::{heaptrace_path, in_guest};

use super::*;

/// A log whose output nobody reads yet.
fn start_piped(target: &Process, options: &[&str]) -> Result<(Process, PipeReader)> {
    let (reader, writer) = std::io::pipe()?;
    let mut log =
        Process::spawn_as_is(log_command(target)?.args(options).stdout(writer).stderr(Stdio::piped()))?;
    log.stderr.wait_for("Tracing")?;
    Ok((log, reader))
}

/// The sum of the marks that give this cause.
fn lost(log: &str, cause: &str) -> usize {
    let marks =
        log.lines().filter(|line| line.contains(cause)).filter_map(|line| line.strip_prefix("# LOST "));
    marks.filter_map(|rest| rest.split(' ').next()?.parse::<usize>().ok()).sum()
}

#[test]
fn descriptor_1022_is_used_if_it_is_open() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut shell = Command::new("bash");
    shell.args(["-c", r#"exec "$0" log -- "$1" 1022>calls.log"#]).current_dir(&scratch);
    let done = run(shell.arg(heaptrace_path()?).arg(known_calls().build()?))?.success()?;
    let log = fs::read_to_string(scratch.path().join("calls.log"))?;
    assert_eq!(calls(&log), done.stdout.lines().collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_slow_reader_costs_lines_that_are_counted_in_place() -> Result<()> {
    let mut target = start_target()?;
    let (mut log, reader) = start_piped(&target, &["--buffer-size", "256k"])?;
    // Far more than the pipe and the queue hold, and the target still gets through it.
    for _ in 0..60 {
        order(&mut target, "churn 250")?;
    }
    log.signal(libc::SIGINT)?;
    // By then every call has met the full queue, however far behind the collector was.
    log.stderr.wait_for("Writing the rest")?;
    let reading = std::thread::spawn(|| std::io::read_to_string(reader));
    assert_has(&log.finish()?.success()?.stderr, "marked in the log");
    let text = reading.join().unwrap()?;
    assert!(lost(&text, "too slow") > 0);
    assert_eq!(calls(&text).len() + lost(&text, ""), 30_000);
    assert!(text.find("# LOST") > text.find("+ malloc") && text.rfind("# LOST") < text.find("+ FINI"));
    assert_eq!(report(&text)?["lost"]["events"], lost(&text, ""));
    Ok(())
}

#[test]
fn what_the_kernel_drops_is_marked_where_it_happened() -> Result<()> {
    let mut target = start_target()?;
    let mut log = Trace::start(log_command(&target)?.args(["--buffer-size", "256k", "--stack-depth", "0"]))?;
    order(&mut target, "keep 1")?;
    log.stdout.wait_for("+ malloc 100")?;
    log.suspend()?;
    let pairs = if in_guest() { 5000 } else { 20_000 };
    order(&mut target, &format!("churn {pairs}"))?;
    log.signal(libc::SIGCONT)?;
    log.stdout.wait_for("+ malloc 64")?;
    order(&mut target, "drop 1")?;
    let text = log.stop()?.success()?.stdout;
    assert!(lost(&text, "kernel") > 0 && !text.contains("DOUBLE"));
    assert_eq!(calls(&text).len() + lost(&text, ""), 2 * pairs + 2);
    let places =
        [text.find("+ malloc 64"), text.find("# LOST"), text.rfind("# LOST"), text.find("+ free -100")];
    assert!(places.is_sorted() && places[0].is_some(), "{places:?}");
    Ok(())
}

#[test]
fn a_closed_pipe_ends_the_log_even_of_an_idle_target() -> Result<()> {
    let mut target = start_target()?;
    let (log, reader) = start_piped(&target, &[])?;
    BufReader::new(reader).read_line(&mut String::new())?;
    log.finish()?.success()?;
    order(&mut target, "churn 5")
}

#[test]
fn a_stuck_reader_can_be_given_up() -> Result<()> {
    let mut target = start_target()?;
    let (mut log, mut reader) = start_piped(&target, &[])?;
    reader.read_exact(&mut [0])?;
    order(&mut target, "churn 2000")?;
    log.signal(libc::SIGINT)?;
    log.stderr.wait_for("Writing the rest")?;
    log.signal(libc::SIGINT)?;
    assert_has(&log.finish()?.exited_with(1)?.stderr, "cut short");
    Ok(())
}

#[test]
fn a_full_disk_ends_the_log_and_leaves_the_target_running() -> Result<()> {
    let (mut target, scratch) = (start_target()?, tempfile::tempdir()?);
    let script = r#"mount -t tmpfs -o size=64k none "$1" && exec "$0" log -p "$2" -o "$1/calls.log""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(heaptrace_path()?).arg(scratch.path());
    let log = Trace::start(command.arg(target.pid().to_string()))?;
    order(&mut target, "churn 2000")?;
    assert_has(&log.finish()?.exited_with(1)?.stderr, "No space left");
    order(&mut target, "churn 5")
}

#[test]
fn a_log_that_cannot_start_leaves_the_old_file() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "kept")?;
    let attempt = |words: &[&str]| run(heaptrace()?.args(["log", "-o"]).arg(file.path()).args(words));
    assert_has(&attempt(&["-p", "4194305"])?.exited_with(1)?.stderr, "no process");
    attempt(&["-p", "4194305", "--only-nth", "5"])?.exited_with(2)?;
    attempt(&[])?.exited_with(2)?;
    assert_eq!(fs::read_to_string(&file)?, "kept");
    Ok(())
}

#[test]
fn a_command_that_cannot_run_leaves_the_older_log() -> Result<()> {
    let older = tempfile::NamedTempFile::new()?;
    fs::write(&older, "older")?;
    run(heaptrace()?.args(["log", "-o"]).arg(older.path()).args(["--", "/etc/passwd"]))?.exited_with(1)?;
    assert_eq!(fs::read_to_string(&older)?, "older");
    Ok(())
}
