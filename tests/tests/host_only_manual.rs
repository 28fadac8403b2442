//! Runs the commands in the `sh` blocks of the manual, page by page and in their order.
//!
//! The manual's process 4242 is the leaking example, its `./app` a program that leaks nothing, and its `core` a core of
//! the former. Commands on anything else, such as a unit or the whole host, are only parsed, in `cli/manual_tests.rs`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::cores::gcore;
use heaptrace_tests::{Process, Program, heaptrace_path, run, wait_until, workspace};

const PID: &str = "4242";
const ON_FILES: [&str; 9] =
    ["report", "scan", "objects", "arenas", "doctor", "status", "completions", "--help", "--version"];
/// `top` needs a terminal, the example has no pool, and its core has no vtable at the manual's address.
const ONLY_PARSED: [&str; 3] = ["top", "--pool-alloc", "--find"];

fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = vec![workspace().join("README.md")];
    for entry in fs::read_dir(workspace().join("docs"))? {
        pages.push(entry?.path());
    }
    pages.retain(|path| path.extension().is_some_and(|it| it == "md") && !path.ends_with("development.md"));
    pages.sort();
    Ok(pages)
}

fn commands(page: &str) -> Vec<String> {
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|it| it.strip_prefix("sh\n"));
    let text = String::from_iter(blocks).replace("\\\n", " ");
    let lines = text.lines().filter_map(|it| it.trim_start_matches("sudo ").split(" #").next());
    lines.filter(|it| it.starts_with("heaptrace ")).map(String::from).collect()
}

/// The same command on the test's own process, for a moment and on a free port. `None` if it has another target.
fn adapted(command: &str, pid: u32) -> Option<String> {
    let mut words = Vec::from_iter(command.split_whitespace());
    let has = |word: &str| words.contains(&word);
    let is_ours = has(PID) || has("./app") || (ON_FILES.contains(&words[1]) && !has("-p"));
    if !is_ours || ONLY_PARSED.into_iter().any(has) {
        return None;
    }
    let waits =
        has(PID) && (words[1].starts_with('-') || ["why", "log"].contains(&words[1]) || has("--interval"));
    if waits && !has("--duration") {
        words.extend(["--duration", "1s"]);
    }
    let pid = pid.to_string();
    let rest = words.windows(2).map(|pair| match pair {
        ["--duration", _] => "200ms",
        ["--interval", _] => "100ms",
        ["--listen", _] => "0",
        [_, PID] => &pid,
        _ => pair[1],
    });
    Some(Vec::from_iter(["./heaptrace"].into_iter().chain(rest)).join(" "))
}

#[test]
fn the_commands_of_the_manual_run() -> Result<()> {
    let (directory, example) = (tempfile::tempdir()?, workspace().join("examples/leaky_server.c"));
    let here = directory.path();
    let mut server = Process::spawn(&mut Program::c(example).flags(["-O2", "-g"]).command()?)?;
    let maps = format!("/proc/{}/maps", server.pid());
    wait_until("the first allocation", || Ok(fs::read_to_string(&maps)?.contains("[heap]").then_some(())))?;
    fs::rename(gcore(&server, here)?, here.join("core"))?;
    symlink(heaptrace_path()?, here.join("heaptrace"))?;
    symlink(Program::c("tidy_app.c").flags(["-O1", "-g"]).build()?, here.join("app"))?;
    fs::create_dir(here.join("build"))?;
    fs::write(here.join("leaks.supp"), "leak:^/usr/bin/\n")?;

    let mut ran = 0;
    for page in pages()? {
        for command in commands(&fs::read_to_string(&page)?) {
            let Some(line) = adapted(&command, server.pid()) else { continue };
            let mut shell = Command::new("bash");
            // A background trace ends by itself when this directory goes.
            shell.env("HEAPTRACE_STATE_DIR", here.join("state")).env_remove("DEBUGINFOD_URLS");
            run(shell.current_dir(here).args(["-o", "pipefail", "-c", &line]))
                .and_then(|it| it.success())
                .with_context(|| format!("`{command}` in {}", page.display()))?;
            ran += 1;
        }
    }
    ensure!(ran >= 30, "only {ran} commands were found");
    ensure!(server.is_running()?, "the example has died");
    Ok(())
}
