//! A library that waits serves its own user, and nobody else.

use anyhow::Result;
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::{NOBODY, User};
use heaptrace_tests::{Trace, run, wait_until};

use super::{PROGRAM, attach, start_waiting, work};

#[test]
fn on_dump_and_off() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["forever"])?;
    let pid = target.pid().to_string();
    let order = |args: &[&str]| run(user.heaptrace().args(args).args(["-p", &pid]));
    let mut play = || -> Result<Vec<Option<u64>>> {
        let mut live = Vec::new();
        for args in [&["on", "--track-free"][..], &["off"], &["on"]] {
            order(args)?.success()?;
            work(&mut target)?;
            live.push(Profile::of(order(&["dump", "--format=json"])?)?.totals.live_bytes);
        }
        Ok(live)
    };
    let live = play();
    order(&["stop"])?.success()?;
    assert_eq!(live?, [Some(1000), Some(1000), Some(2000)]);
    Ok(())
}

#[test]
fn another_user_and_a_second_trace_are_refused() -> Result<()> {
    let (user, other) = (User::new(NOBODY)?, User::new(NOBODY - 1)?);
    let mut target = start_waiting(&user, &program(PROGRAM), &["work"])?;
    let pid = target.pid().to_string();
    let refusal =
        |user: &User| run(user.heaptrace().args(["--preload", "--duration=1", "-p", &pid]))?.exited_with(1);
    assert!(refusal(&other)?.stderr.contains("sudo"));
    let segments = std::fs::read_to_string("/proc/sysvipc/shm")?;
    let fields = segments.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    // Marked for removal, and for its owner alone.
    assert_eq!(fields.filter(|it| it[4] == pid).map(|it| it[2]).collect::<Vec<_>>(), ["1600"]);

    assert!(run(user.heaptrace().args(["doctor", "-p", &pid]))?.success()?.stdout.contains("it waits"));
    let trace = attach(&user, &target, &["--track-free"])?;
    assert!(refusal(&user)?.stderr.contains("twice"));
    Counts::after_work(&mut target)?.check(&Profile::of(trace.stop()?)?)
}

#[test]
fn root_may_use_it_too() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["work"])?;
    let trace = attach(&User::new(0)?, &target, &["--track-free"])?;
    Counts::after_work(&mut target)?.check(&Profile::of(trace.stop()?)?)
}

#[test]
fn host_only_root_does_not_wake_it_unasked() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["forever"])?;
    for command in ["--track-free", "why"] {
        let pid = target.pid().to_string();
        let trace = Trace::start(User::new(0)?.heaptrace().args([command, "-p", &pid]))?;
        work(&mut target)?;
        assert!(!super::shares_a_ring(target.pid())?, "{command}");
        trace.stop()?.success()?;
    }
    Ok(())
}

#[test]
fn a_command_can_be_traced_again_once_its_trace_is_over() -> Result<()> {
    let user = User::nobody()?;
    let mut launched = super::launch(&user, &["--duration=100ms"], &["forever"])?;
    launched.stderr.wait_for_text("waiting for the command")?;
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", launched.pid()))?;
    let trace = Trace::start(user.heaptrace().args(["--preload", "--format=json", "-p", children.trim()]))?;
    work(&mut launched)?;
    assert_eq!(Profile::of(trace.stop()?)?.totals.count, 101);
    Ok(())
}

#[test]
fn a_process_without_it_gets_the_remedy() -> Result<()> {
    let user = User::new(NOBODY)?;
    let target = ready(user.command(user.install(&program(PROGRAM))?).arg("work"))?;
    for flags in [&["--preload"][..], &[]] {
        let refused =
            run(user.heaptrace().args(flags).args(["-p", &target.pid().to_string()]))?.exited_with(1)?;
        assert!(refused.stderr.contains("LD_PRELOAD=$(heaptrace library)"), "{}", refused.stderr);
    }
    Ok(())
}

/// The workers share their master's segment for attach requests.
#[test]
fn workers_are_traced_apart_or_together() -> Result<()> {
    let user = User::nobody()?;
    let mut master = start_waiting(&user, &program(PROGRAM), &["with-worker"])?;
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", master.pid()))?;
    let (parent, worker) = (master.pid(), children.trim().parse::<u32>()?);
    for (pid, flags, expected) in [
        (worker, &[][..], vec![worker]),
        (parent, &[], vec![parent]),
        (parent, &["--tree"], vec![parent, worker]),
    ] {
        let trace =
            Trace::start(user.heaptrace().args(["--format=json", "-p", &pid.to_string()]).args(flags))?;
        work(&mut master)?;
        let profile = Profile::of(trace.stop()?)?;
        let mut pids: Vec<u32> = profile.through("keep").map(|site| site.pid).collect();
        pids.sort_by_key(|pid| *pid != parent);
        assert!(pids == expected && profile.totals.count == 101 * pids.len() as u64, "{profile}");
    }
    Ok(())
}

#[test]
fn new_children_are_followed_if_asked_for() -> Result<()> {
    for (flags, children) in [(&["--follow-forks"][..], 10), (&[], 0)] {
        let (_, profile) = super::watch(&program(PROGRAM), &["forks"], flags)?;
        assert_eq!(profile.sites.iter().filter(|site| site.max_size == 4321).count(), children, "{profile}");
        assert_eq!(profile.notes("--follow-forks"), children == 0, "{profile}");
    }
    Ok(())
}

#[test]
fn a_new_program_is_asked_again_and_the_gap_is_told_of() -> Result<()> {
    let user = User::nobody()?;
    let path = user.install(&program("exact_lifetimes.c"))?;
    let mut target = ready(user.waiting(&path)?.arg("exec").env("NEXT_IMAGE", &path))?;
    let mut trace = attach(&user, &target, &["--track-free"])?;
    let mut counts = Counts::after_work(&mut target)?.with_live(Some(0));
    target.stdout.wait_for("ready")?;
    trace.stderr.wait_for_text("may be missing")?;
    counts.sites.extend(Counts::after_work(&mut target)?.sites);
    counts.check(&Profile::of(trace.stop()?)?)
}

#[test]
fn host_only_it_is_served_over_http() -> Result<()> {
    use std::io::{Read, Write};
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program(PROGRAM), &["forever"])?;
    let trace = attach(&user, &target, &["--track-free", "--listen=0"])?;
    work(&mut target)?;
    let announced = trace.stderr.text();
    let port: String = announced
        .split("127.0.0.1:")
        .nth(1)
        .unwrap_or_default()
        .chars()
        .take_while(char::is_ascii_digit)
        .collect();
    wait_until("the block in the metrics", || {
        let (mut stream, mut page) =
            (std::net::TcpStream::connect(format!("127.0.0.1:{port}"))?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        Ok(page
            .lines()
            .any(|line| line.contains("live_bytes") && line.contains("keep") && line.ends_with(" 1000"))
            .then_some(()))
    })
}
