//! Debian's own stripped programs, attached while they run.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, wait_until};

#[track_caller]
fn assert_whole_stacks(profile: &Profile) {
    assert!(profile.totals.count > 10_000 && profile.lost_events == 0, "{profile}");
    assert!(profile.complete_share() >= 0.99, "{:.4} complete: {profile}", profile.complete_share());
    for site in profile.sites.iter().filter(|site| site.complete) {
        let first = site.functions.last().map_or("", String::as_str);
        let started = site.functions.iter().rev().take(3).any(|name| name.contains("start_main"));
        assert!(started || first.contains("clone") || first == "thread_start", "{site}");
    }
}

fn trace_script(command: &mut Command) -> Result<Profile> {
    let mut target = ready(command)?;
    let trace = Attach::Best.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    Profile::of(trace.stop()?)
}

#[test]
fn host_only_python_has_whole_stacks() -> Result<()> {
    let script = "
import json, re, sys
print('ready', flush=True)
sys.stdin.readline()
for n in range(1500):
    text = json.dumps({'n': n, 'words': sorted((str(k * n) for k in range(10)), key=lambda w: w[::-1])})
    json.loads(re.sub(r'\\d{3}', lambda match: match[0] * 2, text))
print('done', flush=True)
sys.stdin.read()";
    assert_whole_stacks(&trace_script(
        Command::new("/usr/bin/python3").args(["-c", script]).env("PYTHONMALLOC", "malloc"),
    )?);
    Ok(())
}

#[test]
fn host_only_perl_has_whole_stacks() -> Result<()> {
    let script = r#"
$| = 1; print "ready\n"; <STDIN>;
for my $n (1 .. 3000) {
    my %seen = map { ("key $_ $n" => [ ($_) x 3 ]) } 1 .. 5;
    (my $text = join ",", sort { $b cmp $a } keys %seen) =~ s/(\d+)/eval "$1 + 1"/e;
}
print "done\n"; <STDIN>;"#;
    assert_whole_stacks(&trace_script(Command::new("/usr/bin/perl").args(["-e", script]))?);
    Ok(())
}

#[test]
fn host_only_redis_has_whole_stacks() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = Command::new("redis-server");
    command.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(&directory);
    let server = Process::spawn(&mut command)?;
    let mut client = wait_until("redis", || Ok(UnixStream::connect(directory.path().join("socket")).ok()))?;
    let mut replies = BufReader::new(client.try_clone()?).lines();
    client.write_all(b"PING\r\n")?;
    assert_eq!(replies.next().transpose()?.as_deref(), Some("+PONG"));
    let trace = Attach::Best.trace(&server, &["--track-free"])?;
    for n in 0..2000 {
        client.write_all(
            format!("SET key{n} {n:0200}\r\nRPUSH list {n}\r\nZADD ranks {n} m{n}\r\n").as_bytes(),
        )?;
        for reply in replies.by_ref().take(3) {
            assert!(!reply?.starts_with('-'));
        }
    }
    let profile = Profile::of(trace.stop()?)?;
    assert_whole_stacks(&profile);
    assert!(profile.totals.live_bytes > Some(2000 * 200), "{profile}");
    Ok(())
}

/// The leak arrives by several stacks and through a wrapper, among the interpreter's own allocations.
#[test]
fn host_only_a_leak_in_a_c_library_of_python_leads_the_report() -> Result<()> {
    let library = program("leaky_library.c").flags(["-shared", "-fPIC", "-DLEAK=parse_record"]).build()?;
    let script = "
import ctypes, sys
parse = ctypes.CDLL(sys.argv[1]).parse_record
print('ready', flush=True)
sys.stdin.readline()
for n in range(256):
    line = parse(1024)
    list(map(parse, [1024]))
    sorted([1024], key=lambda size: parse(size))
    next(parse(size) for size in [1024])
    passing = bytearray(50_000)
print(line, flush=True)
sys.stdin.read()";
    let mut target = ready(Command::new("/usr/bin/python3").args(["-c", script]).arg(library))?;
    let trace = Trace::attach(target.pid(), &["--track-free"])?;
    target.send("")?;
    let line = target.stdout.line()?;
    let report = trace.stop()?.success()?.stdout;
    let answer = format!("parse_record at leaky_library.c:{line}");
    assert!(report.lines().take(2).any(|line| line.contains(&answer)), "{report}");
    assert_eq!(report.matches("1.0 MiB live in 1,024 blocks").count(), 1, "{report}");
    assert!(report.contains("stacks"), "{report}");
    Ok(())
}
