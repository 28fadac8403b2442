//! What a long `why` takes once it has settled, beside `top` on the same process.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use heaptrace_tests::cgroup::Cgroup;
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, Trace};

use super::{Bench, cpu_ns, row};

const MIB: f64 = (1 << 20) as f64;
/// In each the target leaks 12 MiB. These come at once, and then one follows in each minute.
const FIRST_ROUNDS: usize = 85;

pub fn run(bench: &Bench) -> Result<()> {
    let (group, user) = (Cgroup::new("overnight.service")?, User::with_only_ptrace()?);
    group.limit(4 << 30)?;
    let mut target = ready(group.command(program("hoards.c").build()?).args(["", "", "heap"]))?;
    let top = Process::spawn(Command::new("top").args(["-b", "-d1", "-p", &target.pid().to_string()]))?;
    let mut watches = Vec::new();
    for (label, mut why) in [("root and probes", bench.heaptrace()), ("only SYS_PTRACE", user.heaptrace())] {
        let file = user.path(format!("{label}.txt"));
        why.args(["why", "--duration=12h", "--cgroup"]).arg(&group.directory).arg("-o").arg(&file);
        watches.push((label, Trace::start(&mut why)?, file));
    }
    let mut leak = |rounds, pause| {
        (0..rounds).try_for_each(|_| {
            target.send("").and_then(|()| target.stdout.wait_for("done")).map(|_| std::thread::sleep(pause))
        })
    };
    let minute = Duration::from_secs(bench.size(60, 1));
    leak(FIRST_ROUNDS, Duration::from_millis(100))?;
    let pids = Vec::from_iter([top.pid()].into_iter().chain(watches.iter().map(|it| it.1.pid())));
    let used = || pids.iter().map(|pid| cpu_ns(*pid)).collect::<Result<Vec<_>>>();
    for (period, minutes) in [("the first 16 minutes", 16), ("the next 5 minutes", 5)] {
        let before = used()?;
        leak(minutes, minute)?;
        let ns = minute.as_nanos() as f64 * minutes as f64;
        let percent = Vec::from_iter(used()?.iter().zip(before).map(|(now, then)| 100.0 * (now - then) / ns));
        row(&format!("{period}: top"), format!("{:.3}% of a CPU", percent[0]));
        for ((label, watch, _), own) in watches.iter().zip(&percent[1..]) {
            let [now, peak] = [watch.memory("VmRSS")?, watch.memory("VmHWM")?].map(|it| it as f64 / MIB);
            row(
                &format!("{period}: {label}"),
                format!(
                    "{own:.2}% of a CPU, {:.1} times top's; {now:.0} MiB, {peak:.0} at most",
                    own / percent[0]
                ),
            );
        }
    }
    for (_, watch, file) in watches {
        watch.stop()?.success()?;
        let report = std::fs::read_to_string(file)?;
        ensure!(report.lines().nth(1).is_some_and(|it| it.contains("held by kept")), "{report}");
    }
    Ok(())
}
