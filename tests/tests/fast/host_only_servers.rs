//! Real programs under load, patched while they run.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use heaptrace_tests::{Compiler, Program};

use super::*;

#[test]
fn the_first_line_names_what_grows_in_a_loaded_redis() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut server = Command::new("redis-server");
    let mut server = Process::spawn(
        server.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(&directory),
    )?;
    server.stdout.wait_for_text("eady to accept")?;
    let client = |program: &str, words: &str| {
        let mut command = Command::new(program);
        command.args(["-s", "socket"]).args(words.split(' ')).current_dir(&directory);
        command
    };
    let used = || -> Result<f64> {
        let info = run(&mut client("redis-cli", "info memory"))?.success()?.stdout;
        Ok(info
            .lines()
            .find_map(|line| line.strip_prefix("used_memory:"))
            .unwrap_or_default()
            .trim()
            .parse()?)
    };
    let _load = Process::spawn(&mut client("redis-benchmark", "-l -q -P 16 -c 4 -r 100 -t set,get"))?;
    let report = directory.path().join("report.json");
    let trace = Trace::start(
        heaptrace()?.args(["--fast", "--track-free", "-p", &server.pid().to_string(), "-o"]).arg(&report),
    )?;
    let before = used()?;
    // Each value, with its header, fills one of jemalloc's sizes, so redis counts what was asked for.
    run(&mut client("redis-benchmark", "-q -P 16 -n 50000 -r 100000000 setrange leak:__rand_int__ 8180 x"))?
        .success()?;
    let grown = used()? - before;
    trace.stop()?.success()?;
    let profile = Profile::from_json(serde_json::from_slice(&fs::read(&report)?)?)?;
    let live = profile.totals_through("setrangeCommand").live_bytes.unwrap_or(0) as f64;
    assert!((live / grown - 1.0).abs() < 0.2 && profile.complete_share() >= 0.99, "{grown}: {profile}");
    let text = run(heaptrace()?.arg("report").arg(&report))?.success()?.stdout;
    assert!(text.lines().take(2).any(|line| line.contains("setrangeCommand")), "{text}");
    Ok(())
}

#[test]
fn the_workers_of_nginx_free_all_that_a_request_takes() -> Result<()> {
    let (directory, address) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let configuration = format!(
        "daemon off; worker_processes 2; pid pid; error_log stderr; events {{}}
         http {{ access_log off; {} server {{ listen {address}; return 200 served; }} }}",
        paths.concat()
    );
    fs::write(directory.path().join("nginx.conf"), configuration)?;
    let mut command = heaptrace()?;
    command.args(FAST).args([
        "--sample-bytes",
        "4k",
        "--",
        "/usr/sbin/nginx",
        "-e",
        "stderr",
        "-c",
        "nginx.conf",
        "-p",
    ]);
    let trace = Trace::start(command.arg(directory.path()))?;
    for _ in 0..4000 {
        let (mut client, mut reply) =
            (wait_until("nginx", || Ok(TcpStream::connect(address).ok()))?, String::new());
        client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        client.read_to_string(&mut reply)?;
        assert!(reply.ends_with("served"), "{reply}");
    }
    trace.signal(libc::SIGQUIT)?;
    let profile = Profile::of(trace.finish()?)?;
    let requests = profile.totals_through("ngx_http_create_request");
    assert!(
        (3400..4600).contains(&requests.count) && requests.live_count == Some(0),
        "{requests:?}: {profile}"
    );
    assert!(profile.complete_share() >= 0.99, "{profile}");
    Ok(())
}

#[track_caller]
fn assert_near(estimate: Option<u64>, truth: u64, profile: &Profile) {
    assert!(estimate.unwrap_or(0).abs_diff(truth) < truth / 5, "{estimate:?} for {truth}: {profile}");
}

#[test]
fn a_tokio_service() -> Result<()> {
    let mut service = Process::spawn(&mut Command::new(heaptrace_tests::crates::tokio_service()?))?;
    let address = service.stdout.line()?;
    let trace =
        Trace::attach(service.pid(), &[FAST, &["--sample-bytes", "64k", "--stack-depth", "128"]].concat())?;
    let ask = || {
        let mut client = TcpStream::connect(&address)?;
        (0..1500).try_for_each(|_| client.write_all(b"hello\n").and_then(|()| client.read_exact(&mut [0; 6])))
    };
    std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(ask)).into_iter().try_for_each(|it| it.join().unwrap())
    })?;
    let profile = Profile::of(trace.stop()?)?;
    assert_near(profile.totals_through("tokio_service::remember_session").live_bytes, 60_000_000, &profile);
    assert!(profile.complete_share() >= 0.99, "{profile}");
    Ok(())
}

#[test]
fn postgresql_with_a_backend_for_each_client() -> Result<()> {
    let directory = tempfile::tempdir()?;
    run(Command::new("chown").arg("nobody").arg(directory.path()))?.success()?;
    let version =
        fs::read_dir("/usr/lib/postgresql")?.flatten().map(|entry| entry.path()).max().unwrap_or_default();
    let tool = |name: &str, words: &str| {
        let mut command = Command::new("setpriv");
        command
            .args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"])
            .arg(version.join("bin").join(name));
        command.args(words.split(' ')).env("PGHOST", directory.path()).current_dir(&directory);
        command
    };
    run(&mut tool("initdb", "-N -A trust -D data"))?.success()?;
    let mut server =
        Process::spawn(tool("postgres", "-D data -F -c listen_addresses= -k").arg(directory.path()))?;
    server.stderr.wait_for_text("ready to accept")?;
    run(&mut tool("pgbench", "-i -q postgres"))?.success()?;
    let trace = Trace::attach(server.pid(), &[FAST, &["--follow-forks", "--sample-bytes", "64k"]].concat())?;
    let load = run(&mut tool("pgbench", "-c 4 -t 300 postgres"))?.success()?.stdout;
    assert!(load.contains("1200/1200"), "{load}");
    let profile = Profile::of(trace.stop()?)?;
    let backends: std::collections::BTreeSet<u32> =
        profile.through("PostgresMain").map(|site| site.pid).collect();
    assert!(backends.len() >= 4 && profile.complete_share() >= 0.99, "{profile}");
    assert!(!is_patched(server.pid())?);
    server.signal(libc::SIGINT)?;
    server.finish()?.success().map(drop)
}

#[test]
fn a_jvm() -> Result<()> {
    let library = program("jni_leak.c").flags(["-shared", "-fPIC"]).build()?;
    let classes = Program::new(Compiler::Javac, "Leaks.java").build()?;
    let mut jvm = ready(
        Command::new("java").arg("-cp").arg(classes).arg("Leaks").arg(library).args(["leaks", "10000"]),
    )?;
    let trace = Trace::attach(jvm.pid(), &[FAST, &["--sample-bytes", "32k"]].concat())?;
    jvm.send("")?;
    jvm.stdout.line()?;
    let profile = Profile::of(trace.stop()?)?;
    assert_near(profile.totals_through("Java_Leaks_decode").live_bytes, 10_000 * (1032 + 1064), &profile);
    jvm.finish()?.success().map(drop)
}

#[test]
fn python() -> Result<()> {
    let script = "
import json, sys
print('ready', flush=True)
sys.stdin.readline()
kept = [bytes(len(json.loads(json.dumps(list(range(50))))) * 200) for n in range(30000)]
print(sum(map(sys.getsizeof, kept)), flush=True)
sys.stdin.read()";
    let mut python =
        ready(Command::new("/usr/bin/python3").args(["-c", script]).env("PYTHONMALLOC", "malloc"))?;
    let trace = Trace::attach(python.pid(), FAST)?;
    python.send("")?;
    let kept = python.stdout.line()?.parse()?;
    let profile = Profile::of(trace.stop()?)?;
    assert_near(profile.totals.live_bytes, kept, &profile);
    assert!(profile.complete_share() >= 0.99, "{profile}");
    python.finish()?.success().map(drop)
}
