//! Several processes in one command.

use anyhow::Result;
use heaptrace_tests::{Process, heaptrace, run};
use serde_json::Value;

use super::{Target, assert_agrees, assert_contains};

#[test]
fn each_process_is_read_and_a_bad_pid_stops_none() -> Result<()> {
    let mut targets = [Target::new(&["mix 100 1"])?, Target::new(&["mix 900 2"])?];
    let own = [targets[0].info()?, targets[1].info()?];
    let [a, b] = targets.each_ref().map(|target| target.0.pid().to_string());
    for (words, status) in [
        (vec!["-p", &format!("{a},{b}")], 0),
        (vec!["-p", &a, &b], 0),
        (vec!["-p", &format!("{a}\n{b}")], 0),
        (vec!["-p", &a, "-p", &b, "-p", &a], 0),
        (vec!["-p", &a, "4194305", &b], 1),
    ] {
        let finished =
            run(heaptrace()?.args(["arenas", "--format=json"]).args(&words))?.exited_with(status)?;
        let readings: Vec<Value> =
            finished.stdout.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        assert_eq!(readings.len(), 2, "{words:?}");
        readings.iter().zip(&own).for_each(|(reading, own)| assert_agrees(reading, own));
        assert_eq!(finished.stderr.contains("there is no process 4194305"), status == 1, "{words:?}");
    }
    let alone = targets.each_ref().map(|target| target.arenas(&["--brief"]).unwrap().stdout);
    assert_eq!(
        run(heaptrace()?.args(["arenas", "--brief", "-p", &a, &b]))?.success()?.stdout,
        alone.join("\n")
    );
    Ok(())
}

#[test]
fn a_watch_goes_on_when_one_process_exits() -> Result<()> {
    let (leaving, staying) = (Target::new(&["mix 100 1"])?, Target::new(&["mix 100 2"])?);
    let [a, b] = [&leaving, &staying].map(|target| target.0.pid());
    let mut watch =
        Process::spawn(heaptrace()?.args(["arenas", "--interval=50ms", "-p", &format!("{a},{b}")]))?;
    watch.stdout.wait_for("    Pid     Time")?;
    assert!(watch.stdout.line()?.starts_with(&format!("{a:>7} ")));
    assert!(watch.stdout.line()?.starts_with(&format!("{b:>7} ")));
    leaving.0.finish()?;
    watch.stdout.wait_for(&format!("Process {a} ("))?;
    watch.stdout.wait_for(&format!("{b:>7}  "))?;
    watch.signal(libc::SIGINT)?;
    let finished = watch.finish()?.success()?;
    assert_contains(&finished.stderr, &format!("Process {a} has exited."));
    assert_contains(&finished.stdout, &format!("Process {b} ("));
    Ok(())
}
