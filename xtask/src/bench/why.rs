//! What `why` and `--resident` cost. Watched and unwatched windows of one process take turns.

use std::time::Duration;

use anyhow::{Result, ensure};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, counted};

use super::fast::Pairs;
use super::workload::Workload;
use super::{Bench, row, verdict};

fn attach(bench: &Bench, command: &str, pid: u32) -> Result<Trace> {
    Trace::start(bench.heaptrace().args([command, "--format=json", "-p", &pid.to_string()]))
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut redis = Workload::Redis.start()?;
    redis.warm_up(Duration::from_secs(1))?;
    // The load begins just after the attach, so `why` has probed the allocator, and must take its probes out again.
    for (command, window_ms, most) in [("why", 5000, 10.0), ("--resident", 1000, 2.0)] {
        let pairs = Pairs::measure(bench, |is_watched| {
            let trace = is_watched.then(|| attach(bench, command, redis.process.pid())).transpose()?;
            let time = redis.work(Duration::from_millis(bench.size(window_ms, 200)))?;
            if let Some(profile) = trace.map(|trace| Profile::of(trace.stop()?)).transpose()? {
                ensure!(
                    profile.json["first_touch"] == true && profile.json["overhead"].is_object(),
                    "{profile}"
                );
            }
            Ok(time)
        })?;
        verdict(
            &format!("{command} on redis-server"),
            pairs.describe(),
            &format!("under {most}%"),
            pairs.percent().median() < most,
        );
    }
    redis.end()?;

    let (mut target, idle) = (counted::start("bench/faults.c", &[])?, counted::start("bench/faults.c", &[])?);
    let fault = |target: &mut Process| {
        Ok::<f64, anyhow::Error>(target.send("").and_then(|()| target.stdout.line())?.parse()?)
    };
    for (label, pid) in [
        ("--resident, on a loop of faults", target.pid()),
        ("the same loop, while another is traced", idle.pid()),
    ] {
        let pairs = Pairs::measure(bench, |is_traced| {
            let trace = is_traced.then(|| attach(bench, "--resident", pid)).transpose()?;
            let time = fault(&mut target)?;
            if let Some(profile) = trace.map(|trace| Profile::of(trace.stop()?)).transpose()? {
                ensure!(
                    profile.lost_events == 0 && (profile.totals.count >= 12 * 4096) == (pid == target.pid()),
                    "{profile}"
                );
            }
            Ok(time)
        })?;
        row(label, pairs.describe());
    }
    Ok(())
}
