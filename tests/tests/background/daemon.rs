//! The daemon's start, its death, and what it holds.

use std::os::unix::net::UnixStream;

use heaptrace_tests::heaptrace_path;

use super::*;

fn signal(daemon: i32, number: i32) {
    // SAFETY: `kill` takes no pointers.
    assert_eq!(unsafe { libc::kill(daemon, number) }, 0);
}

#[test]
fn the_daemon_keeps_nothing_of_its_caller() -> Result<()> {
    let scene = Scene::new()?;
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$0" "$@" 7>&1 8>held"#]).arg(heaptrace_path()?);
    // This returns only once every copy of the pipes is closed.
    run(&mut scene.aim(shell, "on"))?.success()?;
    let at = PathBuf::from(format!("/proc/{}", scene.daemon()?));
    assert_eq!(fs::read_link(at.join("cwd"))?, PathBuf::from("/"));
    for fd in 0..3 {
        assert_eq!(fs::read_link(at.join(format!("fd/{fd}")))?, PathBuf::from("/dev/null"));
    }
    let mut open = fs::read_dir(at.join("fd"))?.flatten().flat_map(|fd| fs::read_link(fd.path()));
    assert!(!open.any(|path| path.ends_with("held")));
    let stat = fs::read_to_string(at.join("stat"))?;
    let fields: Vec<&str> = stat.split(' ').collect();
    assert_eq!((fields[5], fields[6]), (fields[0], "0"), "its own session, and no terminal: {stat}");
    Ok(())
}

#[test]
fn a_start_that_fails_is_reported_and_leaves_nothing() -> Result<()> {
    let mut scene = Scene::new()?;
    for command in ["off", "dump", "reset", "status", "stop"] {
        scene.refuses(command, "start one with `heaptrace on")?;
    }
    scene.run("on --min-size 9 --max-size 1")?.exited_with(2)?;
    scene.refuses("on --pool-alloc absent", "no function named absent")?;
    assert!(scene.sockets()?.is_empty());
    scene.target.close_stdin();
    scene.target.wait()?;
    scene.refuses("on", "there is no process")
}

#[test]
fn a_killed_daemon_blocks_nothing() -> Result<()> {
    let mut scene = Scene::traced("")?;
    for (number, reason) in [(libc::SIGKILL, "daemon was killed"), (libc::SIGTERM, "no background trace")] {
        let daemon = scene.daemon()?;
        signal(daemon, number);
        await_exit(daemon)?;
        wait_until("the probes to go", || Ok((patched_bytes(scene.target.pid())? == 0).then_some(())))?;
        scene.refuses("dump", reason)?;
        scene.run("on")?.success()?;
        scene.order("keep 3")?;
        assert_eq!(scene.counts()?, (3, None));
    }
    Ok(())
}

#[test]
fn a_stopped_daemon_is_named_and_obeys_nothing_later() -> Result<()> {
    let scene = Scene::traced("")?;
    let daemon = scene.daemon()?;
    signal(daemon, libc::SIGSTOP);
    let refused = scene.run("stop");
    signal(daemon, libc::SIGCONT);
    assert_has(&refused?.exited_with(1)?.stderr, &format!("kill -CONT {daemon}"));
    assert_eq!(scene.json("status")?["state"], "on");
    Ok(())
}

#[test]
fn an_interrupted_replacement_leaves_a_trace() -> Result<()> {
    let scene = Scene::traced("")?;
    let old = scene.daemon()?;
    // That holds the new daemon back until its caller is gone.
    signal(old, libc::SIGSTOP);
    let mut replacing = Process::spawn(&mut scene.aim(heaptrace()?, "on --force"))?;
    let children = format!("/proc/{0}/task/{0}/children", replacing.pid());
    let new = wait_until("the new daemon", || Ok(fs::read_to_string(&children)?.trim().parse::<i32>().ok()));
    replacing.signal(libc::SIGINT)?;
    replacing.wait()?;
    signal(old, libc::SIGCONT);
    let new = new?;
    wait_until("one daemon to go and the other to answer", || {
        let left = if has_exited(old) { new } else { old };
        Ok(((has_exited(old) || has_exited(new)) && scene.daemon().ok() == Some(left)).then_some(()))
    })
}

#[test]
fn of_two_starts_at_once_one_wins() -> Result<()> {
    let scene = Scene::new()?;
    let start = || Process::spawn(&mut scene.aim(heaptrace()?, "on"));
    let (first, second) = (start()?, start()?);
    let mut codes = [first.finish()?.status.code(), second.finish()?.status.code()];
    codes.sort();
    assert_eq!(codes, [Some(0), Some(1)]);
    assert_eq!(scene.json("status")?["state"], "on");
    Ok(())
}

#[test]
fn of_replacements_at_once_all_succeed_and_one_remains() -> Result<()> {
    let scene = Scene::traced("")?;
    let starts = [(); 3].map(|()| Process::spawn(&mut scene.aim(heaptrace()?, "on --force")));
    for start in starts {
        start?.finish()?.success()?;
    }
    assert_eq!(scene.json("status")?["state"], "on");
    scene.run("stop")?.success()?;
    assert_eq!(patched_bytes(scene.target.pid())?, 0);
    Ok(())
}

#[test]
fn a_daemon_whose_socket_is_deleted_or_replaced_ends() -> Result<()> {
    let scene = Scene::traced("")?;
    let daemon = scene.daemon()?;
    fs::remove_dir_all(scene.state())?;
    await_exit(daemon)?;
    assert_eq!(patched_bytes(scene.target.pid())?, 0);

    scene.run("on")?.success()?;
    let (old, socket) = (scene.daemon()?, scene.sockets()?.remove(0));
    // So that it finds another daemon's socket in the place of its own.
    signal(old, libc::SIGSTOP);
    let replaced = fs::remove_file(socket).map(|()| scene.run("on"));
    signal(old, libc::SIGCONT);
    replaced??.success()?;
    await_exit(old)?;
    assert_eq!(scene.json("status")?["state"], "on");
    Ok(())
}

#[test]
fn a_silent_or_confused_client_holds_up_no_other() -> Result<()> {
    use std::io::{Read, Write};
    let scene = Scene::traced("")?;
    let _silent = UnixStream::connect(&scene.sockets()?[0])?;
    let (mut confused, mut answer) = (UnixStream::connect(&scene.sockets()?[0])?, String::new());
    confused.write_all(b"hello\n")?;
    confused.read_to_string(&mut answer)?;
    assert_has(&answer, "does not know this request");
    scene.run("stop")?.success().map(drop)
}

/// A pid namespace of its own lets the script choose the next pid.
#[test]
fn a_reused_pid_is_another_process() -> Result<()> {
    const SCRIPT: &str = r#"set -e
        mkfifo in out
        start() { "$1" 500 "$2" <in >out & exec 3>in 4<out; read -r _ <&4; }
        start "$@"; "$0" on -p 500; echo keep 6 >&3; read -r _ <&4; exec 3>&- 4<&-; wait
        start "$@"; cat /proc/500/comm
        "$0" dump -p 500 || echo refused
        "$0" on -p 500; echo keep 2 >&3; read -r _ <&4
        "$0" dump -p 500 --format json
        "$0" dump -p 500 --format json --earlier
        "$0" stop -p 500; "$0" stop -p 500 --earlier"#;
    let scene = Scene::new()?;
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", SCRIPT]);
    command
        .arg(heaptrace_path()?)
        .arg(Program::c("with_pid.c").build()?)
        .arg(Program::c("orders.c").flags(["-g"]).build()?);
    let done = run(scene.prepare(&mut command))?.success()?;
    let ["orders", "refused", new, old] = done.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{done:?}")
    };
    assert_has(&done.stderr, "an earlier process with its pid left one");
    for (dump, calls) in [(new, 2), (old, 6)] {
        assert_eq!(serde_json::from_str::<Value>(dump)?["totals"]["alloc_count"], calls);
    }
    Ok(())
}
