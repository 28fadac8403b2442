//! Real programs under load, patched while they run.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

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
