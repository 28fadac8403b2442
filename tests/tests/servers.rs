//! Debian's nginx and redis, from their first call to their last, beside a preloaded counter.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use heaptrace_tests::counted::program;
use heaptrace_tests::profile::{Profile, Totals};
use heaptrace_tests::{Trace, heaptrace, wait_until};
use tempfile::TempDir;

fn launch(directory: &TempDir, server: &[&str]) -> Result<Trace> {
    let counts = directory.path().join("counts");
    File::create(&counts)?;
    let mut command = heaptrace()?;
    command.args(["--track-free", "-o", "report.json", "--"]).args(server).current_dir(directory);
    command.env("LD_PRELOAD", program("count_calls.c").flags(["-shared", "-fPIC"]).build()?);
    Trace::start(command.env("CALL_COUNTS", counts))
}

/// Checks the calls and the bytes of every process, and that there are so many.
fn checked_report(directory: &TempDir, processes: usize) -> Result<Profile> {
    let profile =
        Profile::from_json(serde_json::from_slice(&fs::read(directory.path().join("report.json"))?)?)?;
    let listed = profile.json["processes"].as_array().context("no processes")?;
    assert_eq!((listed.len(), profile.lost_events), (processes, 0), "{profile}");
    for process in listed {
        let mut words = [[0; 8]; 2];
        let place = 16 * process["pid"].as_u64().context("no pid")?;
        File::open(directory.path().join("counts"))?.read_exact_at(words.as_flattened_mut(), place)?;
        let Totals { count, bytes, .. } = Totals::from_json(&process["totals"])?;
        assert_eq!([count, bytes], words.map(u64::from_ne_bytes), "{process} in {profile}");
    }
    assert!(profile.complete_share() >= 0.99, "{profile}");
    Ok(profile)
}

#[test]
fn host_only_each_worker_of_nginx_has_exact_counts() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let configuration = format!(
        "daemon off; worker_processes 3; pid pid; error_log stderr notice; events {{}}
         http {{ access_log off; {} server {{ listen {address} reuseport; return 200 $pid; }} }}",
        paths.concat()
    );
    fs::write(directory.path().join("nginx.conf"), configuration)?;
    let prefix = directory.path().to_string_lossy();
    let trace = launch(&directory, &["/usr/sbin/nginx", "-e", "stderr", "-p", &prefix, "-c", "nginx.conf"])?;
    let mut served = std::collections::BTreeMap::<u32, u64>::new();
    while served.len() < 3 || served.values().sum::<u64>() < 200 {
        let mut client = wait_until("nginx", || Ok(TcpStream::connect(address).ok()))?;
        client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut reply = String::new();
        client.read_to_string(&mut reply)?;
        *served.entry(reply.lines().last().context("no reply")?.parse()?).or_default() += 1;
    }
    trace.signal(libc::SIGQUIT)?;
    trace.finish()?.success()?;
    let profile = checked_report(&directory, 4)?;
    for (worker, requests) in served {
        // Each connection gets one pool as it is accepted, which goes when it is closed.
        let sites = profile.through("ngx_event_accept").filter(|site| site.pid == worker);
        let pools: Totals = sites
            .filter(|site| site.frame("ngx_create_pool").is_some() && site.max_size == 512)
            .map(|site| site.totals)
            .sum();
        assert_eq!((pools.count, pools.live_count), (requests, Some(0)), "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_redis_has_exact_counts_with_jemalloc() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let trace = launch(&directory, &["redis-server", "--port", "0", "--save", "", "--unixsocket", "socket"])?;
    let mut client = wait_until("redis", || Ok(UnixStream::connect(directory.path().join("socket")).ok()))?;
    let mut replies = BufReader::new(client.try_clone()?).lines();
    let sets = (0..500).map(|n| format!("SETRANGE key{n} 7000 x\r\n"));
    for request in sets.chain((0..200).map(|n| format!("DEL key{n}\r\n"))) {
        client.write_all(request.as_bytes())?;
        assert!(replies.next().context("no reply")??.starts_with(':'));
    }
    client.write_all(b"SHUTDOWN NOSAVE\r\n")?;
    trace.finish()?.success()?;
    let profile = checked_report(&directory, 1)?;
    assert!(profile.json["processes"][0]["allocators"].to_string().contains("jemalloc"), "{profile}");
    let values = profile.through("setrangeCommand").filter(|site| (7001..7100).contains(&site.min_size));
    let values: Totals = values.map(|site| site.totals).sum();
    assert_eq!((values.count, values.live_count), (500, Some(300)), "{profile}");
    Ok(())
}
