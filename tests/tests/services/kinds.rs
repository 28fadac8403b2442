//! Each part of a cgroup's charge gets its verdict, and the name of what is behind it.

use heaptrace_tests::user::User;
use heaptrace_tests::{heaptrace_path, run};

use super::*;

fn bytes(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// Also checks that the parts add up, and that the reading has left no page cache.
#[track_caller]
fn check(ways: &[&str], kind: &str, parts: &[&str]) -> Result<Value> {
    let mut service = Service::start("kinds", ways)?;
    let watch = Trace::start(service.why()?.args(["--format=json", "--duration=1h"]))?;
    service.grow()?;
    let (cache, before) = (service.group.cache()?, service.group.current()?);
    let verdict = watch.stop()?.success()?.json()?["verdict"].take();
    service.assert_says(&verdict, kind, parts);
    let (after, end) = (service.group.current()?, &verdict["service"]["cgroup"]["end"]);
    let explained = end["parts"].as_object().into_iter().flatten().filter(|(kind, _)| *kind != "unexplained");
    // The kernel charges and counts ahead in batches for each CPU.
    let slack = std::thread::available_parallelism()?.get() as u64 * MIB / 2;
    let sum: u64 = explained.map(|(_, it)| bytes(it)).sum();
    // The kernel may take page cache back at any time, so the total that was reported lies between the test's two.
    let current = bytes(&end["bytes"]);
    assert!(
        (before.min(after).saturating_sub(slack)..before.max(after) + slack).contains(&current),
        "{before} {after}: {end}"
    );
    assert!(sum.abs_diff(current) <= slack.max(current / 33), "{end}");
    assert!(service.group.cache()? <= cache + slack, "{cache}: {end}");
    Ok(verdict)
}

#[track_caller]
fn assert_near(figure: &Value, truth: u64) {
    assert!(bytes(figure).abs_diff(truth) <= truth / 10, "{figure} is not {truth}");
}

#[test]
fn the_heap_has_its_variable_and_its_line() -> Result<()> {
    check(&["heap"], "in_use", &["held by kept", "remember at hoards.c"]).map(drop)
}

/// A guest has no disk.
#[test]
fn host_only_page_cache_has_its_files_and_their_writer() -> Result<()> {
    let words = ["is page cache: DISK/app.log, which hoards (pid PID) writes", " it back", "Kubernetes"];
    let cgroup = &check(&["log"], "page_cache", &words)?["service"]["cgroup"];
    assert_near(&cgroup["page_cache"][0]["bytes"], bytes(&cgroup["end"]["parts"]["page_cache"]));
    let words = ["files in DISK/.", "hoards (pid PID) and its children have written"];
    check(&["closed"], "page_cache", &words).map(drop)
}

#[test]
fn tmpfs_has_its_files_and_who_has_them_open() -> Result<()> {
    for (way, name) in [
        ("shm", "is in tmpfs: SHM/blob."),
        ("sessions", "files in SHM/."),
        ("deleted", "the deleted file SHM/scratch, which hoards (pid PID) has open"),
        ("memfd", "memfd:frames, which hoards (pid PID) has open"),
    ] {
        assert_near(&check(&[way], "tmpfs", &[name])?["service"]["cgroup"]["tmpfs"][0]["bytes"], GROWTH);
    }
    Ok(())
}

#[test]
fn sockets_have_their_process_their_number_and_their_state() -> Result<()> {
    for (way, words) in [
        ("tcp", "hoards (pid PID) has 200 TCP sockets in ESTABLISHED, with"),
        ("close_wait", "hoards (pid PID) has 1,500 TCP sockets in CLOSE_WAIT"),
        ("unix", "hoards (pid PID) has 200 Unix sockets, with"),
        ("pipes", "pipes, with 24.0 MiB that the other end has not taken"),
    ] {
        check(&[way], "sockets", &[words])?;
    }
    Ok(())
}

#[test]
fn page_tables_have_their_process() -> Result<()> {
    check(&["tables"], "kernel", &["mostly page tables, of which hoards (pid PID) has 24."]).map(drop)
}

/// tmpfs keeps no entry for a file that does not exist.
#[test]
fn host_only_directory_entries_have_their_usual_cause() -> Result<()> {
    check(&["lookups"], "kernel", &["directory entries", "files that do not exist"]).map(drop)
}

#[test]
fn processes_and_threads_that_pile_up_have_who_starts_them() -> Result<()> {
    let workers = "The processes of worker went from 4 to 16, and hoards (pid PID) starts them";
    check(&["workers"], "processes", &[workers])?;
    check(&["zombies"], "processes", &["to 40; they have ended, and hoards (pid PID) has not waited"])?;
    check(&["threads"], "stacks", &["The threads named poller went from 0 to", "in hoards (pid PID)"])
        .map(drop)
}

#[test]
fn a_mixture_names_both_and_the_larger_first() -> Result<()> {
    check(&["memfd", "heap"], "tmpfs", &["memfd:frames", "held by kept"])?;
    check(&["pipes", "heap"], "sockets", &["pipes", "held by kept"])?;
    check(&["shm", "close_wait"], "tmpfs", &["SHM/blob", "CLOSE_WAIT"]).map(drop)
}

#[test]
fn host_only_a_leak_comes_before_the_page_cache_beside_it() -> Result<()> {
    check(&["log", "heap"], "in_use", &["DISK/app.log", "held by kept"]).map(drop)
}

#[test]
fn shared_memory_that_a_child_has_filled_is_no_file_in_tmpfs() -> Result<()> {
    let verdict = check(&["buffers"], "shared", &["shared memory"])?;
    assert!(bytes(&verdict["service"]["cgroup"]["end"]["parts"]["tmpfs"]) < MIB, "{}", verdict["service"]);
    Ok(())
}

#[test]
fn a_pid_gets_the_same_answers() -> Result<()> {
    for (way, kind, words) in [("memfd", "tmpfs", "memfd:frames"), ("workers", "processes", "from 4 to 16")] {
        let mut service = Service::start("pid", &[way])?;
        let verdict = service.verdict(heaptrace()?.arg("why").arg(service.expand("PID")))?;
        service.assert_says(&verdict, kind, &[words]);
    }
    Ok(())
}

#[test]
fn another_cgroups_files_are_not_blamed_and_what_has_stopped_growing_is_found() -> Result<()> {
    let (mut service, mut other) = (Service::start("own", &["shm"])?, Service::start("other", &["shm"])?);
    service.grow().and(other.grow()).and(other.grow())?;
    let verdict =
        run(service.why()?.args(["--duration=0.2", "--format=json"]))?.success()?.json()?["verdict"].take();
    service.assert_says(&verdict, "tmpfs", &["is in tmpfs: SHM/blob.", "No growth stood out"]);
    // The file outlasts its writer.
    service.process.close_stdin();
    service.process.wait()?;
    let report = run(service.why()?.arg("--duration=0.2"))?.success()?.stdout;
    assert!(report.lines().nth(1).is_some_and(|it| it.contains(&service.expand("SHM/blob"))), "{report}");
    Ok(())
}

#[test]
fn the_right_to_ptrace_is_enough() -> Result<()> {
    for (way, kind, words) in
        [("deleted", "tmpfs", "SHM/scratch"), ("unix", "sockets", "200 Unix sockets, with")]
    {
        let (mut service, user) = (Service::start("ptrace", &[way])?, User::with_only_ptrace()?);
        let verdict =
            service.verdict(user.heaptrace().args(["why", "--cgroup"]).arg(&service.group.directory))?;
        service.assert_says(&verdict, kind, &[words]);
    }
    Ok(())
}

#[test]
fn a_steady_service_whose_cgroup_is_hidden_has_the_verdict_of_its_processes() -> Result<()> {
    let group = Cgroup::new(&(unique("hidden") + ".service"))?;
    let hide = ["--mount", "sh", "-c", r#"mount -t tmpfs none /sys/fs/cgroup && exec "$@""#, "sh"];
    let mut target =
        ready(group.command("unshare").args(hide).arg(program("hoards.c").build()?).args(["", "", "heap"]))?;
    target.send("").and_then(|()| target.stdout.wait_for("done"))?;
    let mut why = Command::new("unshare");
    why.args(hide).arg(heaptrace_path()?).args(["why", "--duration=0.2", "--unit", &unique("hidden")]);
    let report = run(&mut why)?.success()?.stdout;
    assert!(report.lines().nth(1).is_some_and(|it| it.contains("held by kept")), "{report}");
    assert!(report.contains("no memory cgroup"), "{report}");
    Ok(())
}

#[test]
fn host_only_only_growth_that_the_kernel_cannot_drop_has_a_time_to_the_limit() -> Result<()> {
    for (way, has_time) in [("heap", true), ("lookups", false)] {
        let mut service = Service::start("limit", &[way])?;
        service.group.limit(1024 * MIB)?;
        let watch = Trace::start(service.why()?.arg("--duration=1h"))?;
        service.grow()?;
        let report = watch.stop()?.success()?.stdout;
        assert!(report.contains("of a limit of 1.0 GiB"), "{report}");
        assert_eq!(report.contains("reaches the limit in"), has_time, "{report}");
    }
    Ok(())
}
