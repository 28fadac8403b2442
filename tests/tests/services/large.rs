//! A very large cgroup gets its answer in bounded memory. Making these takes minutes in a guest.

use heaptrace_tests::require_guest;

use super::*;

fn check(way: &str, kind: &str, parts: &[&str]) -> Result<()> {
    require_guest()?;
    let (mut service, own) = (Service::start("large", &[way])?, Cgroup::new("heaptrace")?);
    service.grow()?;
    let mut why = own.command(heaptrace_tests::heaptrace_path()?);
    why.args(["why", "--duration=2", "--format=json", "--cgroup"]).arg(&service.group.directory);
    let begun = std::time::Instant::now();
    let verdict = heaptrace_tests::run(&mut why)?.success()?.json()?["verdict"].take();
    let peak: u64 = std::fs::read_to_string(own.directory.join("memory.peak"))?.trim().parse()?;
    println!("{way}: {:.0?} and {} MiB: {}", begun.elapsed(), peak / MIB, verdict["summary"]);
    service.assert_says(&verdict, kind, parts);
    assert!(peak < 256 * MIB, "{peak}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn a_thousand_processes() -> Result<()> {
    check("crowd", "processes", &["There are 1,000 processes of hoards"])
}

#[test]
#[ignore = "runs in a guest"]
fn a_hundred_thousand_sockets() -> Result<()> {
    check("idle_sockets", "sockets", &["hoards (pid PID) has", "Unix sockets", "No growth stood out"])
}

/// Two in three are empty. The guest needs `--memory 5G`.
#[test]
#[ignore = "runs in a guest"]
fn a_million_files() -> Result<()> {
    require_guest()?;
    heaptrace_tests::run(Command::new("mount").args([
        "-t",
        "tmpfs",
        "-o",
        "nr_inodes=2m",
        "none",
        "/dev/shm",
    ]))?
    .success()?;
    check("million", "tmpfs", &["files in SHM/"])
}
