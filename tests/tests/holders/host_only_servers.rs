//! Software that others wrote.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::crates::tokio_service;
use heaptrace_tests::{Trace, heaptrace};

use super::*;

#[test]
fn flask_under_gunicorn() -> Result<()> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new("/usr/bin/python3");
    command.args([
        "-B",
        "/usr/bin/gunicorn",
        "--preload",
        "-w",
        "4",
        "-b",
        &address.to_string(),
        "shop.views:app",
    ]);
    let mut server = Process::spawn(command.current_dir(program_source("")))?;
    (0..4).try_for_each(|_| server.stderr.wait_for_text("Booting worker").map(drop))?;
    let ask = || -> Result<()> {
        let (mut client, mut reply) = (TcpStream::connect(address)?, String::new());
        client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        client.read_to_string(&mut reply)?;
        ensure!(reply.ends_with("500"), "{reply}");
        Ok(())
    };
    (0..200).try_for_each(|_| ask())?;
    let trace = Trace::start(heaptrace()?.args(["why", &server.pid().to_string()]))?;
    (0..400).try_for_each(|_| ask())?;
    let report = trace.stop()?.success()?.stdout;
    assert_answer(&report, &["more is held by shop.views.catalog.cache, a dict of ", " Product"]);
    assert!(
        !report.lines().nth(1).unwrap_or_default().contains("views.py:29"),
        "the innocent line is named:\n{report}"
    );

    let family = census(&server, &["--tree"])?;
    let cache = holder(&family, "shop.views.catalog.cache");
    let products = cache["types"].as_array().context("no types")?.iter().find(|it| it["name"] == "Product");
    assert_eq!(products.context("no products")?["count"], 300_000);
    // All five map it, and it counts once.
    assert!(is_near(&holder(&family, "shop.views.model")["bytes"], 40 << 20), "{}", summary(&family));
    assert!(objects(&server, &["--tree"])?.stdout.starts_with("python3 (5 processes): "));
    let alone = objects(&server, &[])?.stdout;
    assert!(alone.lines().next().is_some_and(|line| line.contains("--tree reads them too")), "{alone}");
    Ok(())
}

#[test]
fn pandas() -> Result<()> {
    let script = "import json, numpy, pandas, sys
frames = [pandas.DataFrame({'price': numpy.ones(200_000), 'note': [f'{day} {n}' for n in range(200_000)]}) for day in range(5)]
matrix = numpy.ones((3000, 1000))
corner = matrix[:10]
print(json.dumps({'frames': int(sum(it.memory_usage(deep=True).sum() for it in frames)), 'matrix': matrix.nbytes}), flush=True)
sys.stdin.read()";
    let (process, truth) = start_idle(Command::new("/usr/bin/python3").args(["-c", script]))?;
    assert_holders(&census(&process, &[])?, "__main__.", &truth);
    assert_answer(&objects(&process, &[])?.stdout, &["__main__.frames, a list of 5 DataFrame."]);
    Ok(())
}

#[test]
fn redis() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = Command::new("redis-server");
    command.args(["--port", "0", "--save", "", "--unixsocket", "socket", "--enable-debug-command", "local"]);
    let server = Process::spawn(command.current_dir(&directory))?;
    let mut client = wait_until("redis", || Ok(UnixStream::connect(directory.path().join("socket")).ok()))?;
    client.write_all(b"DEBUG POPULATE 300000 key 100\r\nINFO memory\r\n")?;
    let mut lines = BufReader::new(&client).lines().map_while(Result::ok);
    let used: u64 =
        lines.find_map(|line| line.strip_prefix("used_memory:")?.parse().ok()).context("no figure")?;
    let report = census(&server, &[])?;
    let first = &holders(&report)[0];
    assert!(
        first["path"].to_string().starts_with("\"server") && is_near(&first["bytes"], used),
        "{used}\n{}",
        summary(&report)
    );
    Ok(())
}

#[test]
fn a_suspended_task_of_tokio() -> Result<()> {
    let mut service = Process::spawn(&mut Command::new(tokio_service()?))?;
    let mut client = TcpStream::connect(service.stdout.line()?)?;
    let mut replies = BufReader::new(client.try_clone()?).lines();
    for _ in 0..400 {
        client.write_all(format!("keep{:30000}\n", "").as_bytes())?;
        replies.next().context("no reply")??;
    }
    let truth = [("tokio_service::serve::transcript", 12_000_000), ("tokio_service::SESSIONS", 4_000_000)];
    assert_holders(
        &census(&service, &["--no-stop"])?,
        "",
        &truth.map(|(path, bytes)| (path.into(), bytes)).into(),
    );
    Ok(())
}
