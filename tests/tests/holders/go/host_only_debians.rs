//! prometheus and etcd, stripped as Debian ships them.

use std::path::Path;

use super::*;

/// Ours are read between two of its own, which are the same unless it has collected meanwhile.
fn assert_sites(server: &Process, address: &str, directory: &Path) -> Result<()> {
    let served = || {
        std::fs::write(directory.join("heap"), request(address, "GET /debug/pprof/heap", "")?)?;
        top_lines(&directory.join("heap"), &["-sample_index=inuse_space", "-unit=B"])
    };
    let (ours, witness) = wait_until("a time with no collection", || {
        let before = served()?;
        let ours =
            Trace::attach(server.pid(), &["--track-free", "--format=json", "--holder-time=0"])?.stop()?;
        let ours = own_lines(&ours.success()?.json()?, "live_bytes");
        Ok((served()? == before).then_some((ours, before)))
    })?;
    assert!(witness.values().sum::<u64>() > 10 * MIB, "{witness:?}");
    assert_eq!(ours, witness);
    Ok(())
}

#[test]
fn prometheus_with_ever_new_series() -> Result<()> {
    const SERIES: usize = 10_000;
    let (exporter, directory, address) =
        (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?, free_address()?);
    let job = format!(
        "[{{job_name: a, scrape_interval: 1s, static_configs: [{{targets: ['{}']}}]}}]",
        exporter.local_addr()?
    );
    std::fs::write(directory.path().join("config"), format!("scrape_configs: {job}"))?;
    let mut command = Command::new("prometheus");
    command.args(["--config.file=config", "--storage.tsdb.path=data", "--web.listen-address", &address]);
    let server = Process::spawn(command.current_dir(&directory))?;
    let scrape = |round: usize| -> Result<()> {
        let (mut client, _) = exporter.accept()?;
        let _ = client.read(&mut [0; 4096])?;
        let body =
            String::from_iter((0..SERIES).map(|user| format!("requests{{user=\"{round}-{user}\"}} 1\n")));
        // It gives up on a scrape that has waited for a reading.
        let _ = write!(client, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        Ok(())
    };
    (0..2).try_for_each(scrape)?;
    let watch = Trace::start(heaptrace()?.args(["why", "--duration=1h", &server.pid().to_string()]))?;
    (2..12).try_for_each(scrape)?;
    let report = watch.stop()?.success()?.stdout;
    assert_answer(
        &report,
        &["more is held by ", "series.", "tsdb.", " allocated by github.com/prometheus/prometheus/"],
    );
    assert!(report.contains("tsdb.memSeries"), "{report}");
    drop(exporter);
    assert_sites(&server, &address, directory.path())
}

#[test]
fn etcd_with_a_long_log() -> Result<()> {
    let (directory, address, peers) =
        (tempfile::tempdir()?, free_address()?, format!("http://{}", free_address()?));
    let mut command = Command::new("etcd");
    for flag in ["listen-client-urls", "advertise-client-urls"] {
        command.arg(format!("--{flag}=http://{address}"));
    }
    command.args(
        ["listen-peer-urls=", "initial-advertise-peer-urls=", "initial-cluster=default="]
            .map(|it| format!("--{it}{peers}")),
    );
    let server = Process::spawn(command.args(["--data-dir=data", "--enable-pprof"]).current_dir(&directory))?;
    // In base 64, each is 300,000 bytes.
    let entry = format!(r#"{{"key": "a2V5", "value": "{}"}}"#, "eHh4".repeat(100_000));
    wait_until("etcd to serve", || Ok(request(&address, "POST /v3/kv/range", r#"{"key": "a2V5"}"#).ok()))?;
    (0..150).try_for_each(|_| request(&address, "POST /v3/kv/put", &entry).map(drop))?;
    let report = census(&server, &[])?;
    let log = &holders(&report)[0];
    assert!(log["path"].as_str().is_some_and(|it| it.ends_with(".ents")), "{}", summary(&report));
    assert!(log["element_type"] == "raftpb.Entry" && is_near(&log["bytes"], 150 * 300_000), "{log}");
    assert_sites(&server, &address, directory.path())
}
