//! The fifteen lines, the flags, and the kinds of target.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::{copy_executable, heaptrace, heaptrace_path, run, wait_until};

use super::{Target, assert_agrees, assert_contains, number, program};

const BUSY_HEAP: &[&str] =
    &["mix 1000 1", "thread mix 1000 2", "allocate 2 300000", "allocate 50 24", "free 1 50"];
const NOBODY: u32 = 65534;

#[test]
fn the_fifteen_lines_come_first() -> Result<()> {
    let path = program().build()?;
    let mut target = Target::start(Command::new(&path).arg("two\nlines\x1b"), BUSY_HEAP)?;
    let own = target.info()?;
    let field = |name: &str| number(&own[name]);
    let total = field("arena") + field("hblkhd");
    let used = total - field("fordblks");
    let expected = |size: fn(u64) -> String| {
        [
            format!("Process cmd:    {} two\\nlines\\u{{1b}}", path.display()),
            format!("Process pid:    {}", target.0.pid()),
            "Threads:        2".into(),
            "Arenas:         2".into(),
            format!("Total memory:   {}", size(total)),
            format!("Avail memory:   {}", size(field("fordblks"))),
            format!("Used memory:    {}", size(used)),
            format!("Used memory%:   {:.2}%", 100.0 * used as f64 / total as f64),
            format!("Free chunks:    {}", field("ordblks")),
            format!("Fastbin chunks: {}", field("smblks")),
            format!("Fastbin memory: {}", size(field("fsmblks"))),
            format!("Mmapped chunks: {}", field("hblks")),
            format!("Mmapped memory: {}", size(field("hblkhd"))),
            format!("Trim threshold: {}", size(131_072)),
            format!("Mmap threshold: {}", size(131_072)),
        ]
    };
    let text = target.arenas(&["--show-contents"])?.success()?.stdout;
    assert_eq!(text.lines().take(15).collect::<Vec<_>>(), expected(|bytes| bytes.to_string()));
    for part in [
        "Free resident",
        "Tcache: ",
        "Releasable top: ",
        "Free chunks up to",
        "Held free by malloc",
        "Verdict: ",
    ] {
        assert_contains(&text, part);
    }

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", target.0.pid()))?;
    let libc = maps.lines().find(|line| line.contains("/libc.so")).unwrap().split('-').next().unwrap();
    let offset = number(&target.reading()?["found"]["mp"]) - u64::from_str_radix(libc, 16)?;
    for offset in [offset.to_string(), format!("{offset:#x}")] {
        let old_habits = target
            .arenas(&[
                "--show-contents",
                "--brief",
                "-H",
                "-t",
                "ptmalloc",
                "-D",
                "-I",
                "0x10",
                "-P",
                &offset,
            ])?
            .success()?;
        assert_eq!(
            old_habits.stdout.lines().collect::<Vec<_>>(),
            expected(|bytes| format!("{:.1}K", bytes as f64 / 1024.0))
        );
        assert_contains(&old_habits.stderr, "main_arena at 0x");
    }
    Ok(())
}

#[test]
fn a_static_stripped_program() -> Result<()> {
    let reading = Target::start(&mut program().flags(["-static"]).command()?, BUSY_HEAP)?.agreed()?;
    assert!(number(&reading["tcache"]["chunks"]) > 100 && reading["tcache"]["threads"] == 2, "{reading:#}");
    Ok(())
}

#[test]
fn a_process_whose_main_thread_has_exited() -> Result<()> {
    let mut target = Target::new(&["mix 500 1", "hand-over", "mix 500 2"])?;
    target.wait_for_state("Z")?;
    assert_eq!(target.agreed()?["threads"], 1);
    Ok(())
}

#[test]
fn a_container_whose_libc_is_deleted() -> Result<()> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let libc = maps
        .lines()
        .find_map(|line| line.split_whitespace().last().filter(|path| path.ends_with("/libc.so.6")));
    let directory = tempfile::tempdir()?;
    let script = r#"mount -t tmpfs none "$1" && cp "$2" "$1" && LD_LIBRARY_PATH=$1 exec "$3""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--kill-child", "sh", "-c", script, "sh"]).arg(directory.path());
    let mut outer = Target::start(command.arg(libc.unwrap()).arg(program().build()?), BUSY_HEAP)?;
    let pid = wait_until("the contained process", || {
        let parent = format!("PPid:\t{}\n", outer.0.pid());
        let is_child = |pid: &String| {
            std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|s| s.contains(&parent))
        };
        Ok(std::fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .find(is_child))
    })?;
    std::fs::remove_file(format!("/proc/{pid}/root{}/libc.so.6", directory.path().display()))?;
    let reading = run(heaptrace()?.args(["arenas", "--format=json", "-p", &pid]))?.success()?.json()?;
    assert_agrees(&reading, &outer.info()?);
    assert_contains(reading["found"]["file"].as_str().unwrap(), &directory.path().to_string_lossy());
    Ok(())
}

/// Copies of heaptrace and of the target that any user can run, and a way to run them as nobody.
pub struct Unprivileged(tempfile::TempDir);

impl Unprivileged {
    pub fn new() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        std::fs::set_permissions(directory.path(), PermissionsExt::from_mode(0o755))?;
        copy_executable(&heaptrace_path()?, &directory.path().join("heaptrace"))?;
        copy_executable(&program().build()?, &directory.path().join("target"))?;
        Ok(Self(directory))
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.path().join(name));
        command.uid(NOBODY).gid(NOBODY).current_dir("/");
        command
    }
}

#[test]
fn ptrace_rights_are_enough_and_are_needed() -> Result<()> {
    let nobody = Unprivileged::new()?;
    let read = |target: &Target| {
        run(nobody.command("heaptrace").args(["arenas", "--format=json", "-p", &target.0.pid().to_string()]))
    };
    let mut own = Target::start(&mut nobody.command("target"), BUSY_HEAP)?;
    let reading = read(&own)?.success()?.json()?;
    assert_agrees(&reading, &own.info()?);
    assert!(number(&reading["resident"]["in_use_bytes"]) > 0, "{reading:#}");
    assert_contains(
        &read(&Target::new(&[])?)?.exited_with(1)?.stderr,
        "not allowed to read the memory of process",
    );
    Ok(())
}

#[test]
fn host_only_a_core_from_gcore() -> Result<()> {
    let mut target = Target::new(BUSY_HEAP)?;
    let (live, own) = (target.reading()?, target.info()?);
    let directory = tempfile::tempdir()?;
    let core = directory.path().join("core");
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-p", &target.0.pid().to_string(), "-ex"])
        .arg(format!("gcore {}", core.display()));
    run(&mut gdb)?.success()?;
    let reading = run(heaptrace()?.args(["arenas", "--format=json"]).arg(&core))?.success()?.json()?;
    assert_agrees(&reading, &own);
    for field in ["pid", "threads", "tcache", "free_by_size", "found"] {
        assert_eq!(reading[field], live[field], "{field}");
    }
    assert!(reading["resident"].is_null());
    assert_contains(&run(heaptrace()?.arg("arenas").arg(&core))?.success()?.stdout, "that malloc took");

    // gdb read every page, which must not make them count as resident.
    assert_eq!(target.reading()?["resident"]["held_free_bytes"], live["resident"]["held_free_bytes"]);

    let file = std::fs::OpenOptions::new().write(true).open(&core)?;
    file.set_len(file.metadata()?.len() / 2)?;
    assert_contains(&run(heaptrace()?.arg("arenas").arg(&core))?.exited_with(1)?.stderr, "truncated");
    Ok(())
}

#[test]
fn host_only_a_core_that_malloc_does_not_fill_is_not_cleared_of_a_leak() -> Result<()> {
    let (target, directory) = (Target::new(&["fill 1 100", "map 30000000"])?, tempfile::tempdir()?);
    let core = heaptrace_tests::cores::gcore(&target.0, directory.path())?;
    let reading = run(heaptrace()?.args(["arenas", "--format=json"]).arg(&core))?.success()?.json()?;
    assert!(number(&reading["outside_malloc_bytes"]).abs_diff(30_000_000) < 1_000_000, "{reading:#}");
    assert_eq!(reading["verdict"]["part"], "anonymous");
    let census = run(heaptrace()?.arg("objects").arg(&core))?.success()?;
    assert_contains(&census.stderr, "MiB is in anonymous mappings that glibc's malloc did not make");
    Ok(())
}
