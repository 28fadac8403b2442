//! Whether `heaptrace log` keeps up with a thread that does nothing but allocate.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heaptrace_tests::Trace;

use super::workload::Workload;
use super::{Bench, Samples, row, verdict};

struct Round {
    calls_per_second: f64,
    bytes_per_second: f64,
    /// Of writing as many bytes to a file, and doing nothing else.
    plain_bytes_per_second: f64,
    /// From the last call until the file has it.
    lag: Duration,
    lost: u64,
}

pub fn run(bench: &Bench) -> Result<()> {
    let pairs = format!("run {}", bench.size(2000, 50));
    let orders =
        [("malloc alone", format!("hold {}", bench.size(1_000_000, 5000))), ("malloc and free", pairs)];
    for ((name, _), rounds) in orders.iter().zip(bench.interleave(&orders, |(_, order)| round(bench, order))?)
    {
        let each = |figure: fn(&Round) -> f64| rounds.iter().map(figure).collect::<Samples>();
        row(
            &format!("{name}: thousand calls a second"),
            format!("{:.0}", each(|it| it.calls_per_second / 1e3)),
        );
        row("  MB of log a second", format!("{:.0}", each(|it| it.bytes_per_second / 1e6)));
        row("  MB a second by plain writes", format!("{:.0}", each(|it| it.plain_bytes_per_second / 1e6)));
        row("  ms from the last call to its line", format!("{:.0}", each(|it| it.lag.as_secs_f64() * 1e3)));
        let lost = each(|it| it.lost as f64);
        verdict("  records lost", format!("{lost:.0}"), "none", lost.max() == 0.0);
    }
    Ok(())
}

fn round(bench: &Bench, order: &str) -> Result<Round> {
    let (mut target, scratch) = (Workload::PLAIN_LOOP.start()?, tempfile::tempdir()?);
    let (path, pid) = (scratch.path().join("calls.log"), target.process.pid().to_string());
    let log = Trace::start(bench.heaptrace().args(["log", "-p", &pid, "-o"]).arg(&path))?;
    let started = Instant::now();
    target.order(order)?;
    let (busy, ended) = (started.elapsed(), std::time::SystemTime::now());
    log.stop()?.success()?;
    let stat = path.metadata()?;

    // The log is gigabytes long, and xtask is not optimized.
    let grep = |flags: &[&str]| {
        anyhow::Ok(
            heaptrace_tests::run(Command::new("grep").env("LC_ALL", "C").args(flags).arg(&path))?.stdout,
        )
    };
    let calls: u64 = grep(&["-cF", "+ "])?.trim().parse()?;
    let whole_stacks: u64 = grep(&["-cF", "(level1+"])?.trim().parse()?;
    let lost: u64 = grep(&["-F", "# LOST "])?
        .lines()
        .filter_map(|line| line.split(' ').nth(2)?.parse::<u64>().ok())
        .sum();
    ensure!(
        calls + lost >= target.operations && (whole_stacks + lost) * 100 >= target.operations * 99,
        "{} allocations left {calls} records, {whole_stacks} whole stacks and {lost} lost",
        target.operations
    );
    std::fs::remove_file(&path)?;
    let (mut plain, piece, started) = (File::create(&path)?, vec![b'x'; 256 << 10], Instant::now());
    (0..stat.len().div_ceil(piece.len() as u64)).try_for_each(|_| plain.write_all(&piece))?;
    let lag = stat.modified()?.duration_since(ended).unwrap_or_default();
    Ok(Round {
        calls_per_second: (calls + lost) as f64 / busy.as_secs_f64(),
        bytes_per_second: stat.len() as f64 / (busy + lag).as_secs_f64(),
        plain_bytes_per_second: stat.len() as f64 / started.elapsed().as_secs_f64(),
        lag,
        lost,
    })
}
