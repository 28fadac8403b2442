//! `heaptrace top` in tmux, which is the witness of the screen and of the terminal's state.

use std::fs;

use anyhow::Context;
use heaptrace_tests::user::ONLY_PTRACE;
use heaptrace_tests::{heaptrace, heaptrace_path, run, wait_until};
use tempfile::TempDir;

use super::host_only_listen::{address_in, metrics_after};
use super::*;

/// Records the terminal's modes before and after heaptrace, its pid and its status.
const SCRIPT: &str = r#"ulimit -c 0; stty -g >before
sh -c 'echo $$ >pid; exec "$@" 2>stderr' sh "$@"; status=$?
stty -g >after; echo "status $status"; read -r _"#;

/// A tmux server of the test's own, with one window of 80 by 24.
struct Top {
    _server: Process,
    directory: TempDir,
}

impl Top {
    fn start(target: &Target, options: &[&str]) -> Result<Self> {
        Self::run(&[&["-p", &target.pid().to_string()], options].concat())
    }

    fn run(arguments: &[&str]) -> Result<Self> {
        Self::run_under(&[], arguments)
    }

    fn run_under(wrapper: &[&str], arguments: &[&str]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let mut server = Command::new("tmux");
        server.current_dir(&directory).env("LC_ALL", "C.UTF-8").args([
            "-S",
            "socket",
            "-f",
            "/dev/null",
            "-D",
        ]);
        let top = Self { _server: Process::spawn(&mut server)?, directory };
        wait_until("tmux to listen", || Ok(top.tmux(&["-N", "set", "-g", "status", "off"]).ok()))?;
        let binary = heaptrace_path()?.display().to_string();
        let session = ["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", SCRIPT, "sh"];
        top.tmux(&[&session[..], wrapper, &[&binary, "top", "--interval", "200ms"], arguments].concat())?;
        top.wait_for("No events lost")?;
        assert_eq!(top.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"])?, "1 0\n");
        Ok(top)
    }

    fn tmux(&self, arguments: &[&str]) -> Result<String> {
        let mut tmux = Command::new("tmux");
        tmux.current_dir(&self.directory).env_remove("TMUX").args(["-u", "-S", "socket"]).args(arguments);
        Ok(run(&mut tmux)?.success()?.stdout)
    }

    fn press(&self, keys: &str) -> Result<()> {
        self.tmux(&["send-keys"].into_iter().chain(keys.split(' ')).collect::<Vec<_>>()).map(drop)
    }

    fn until(&self, what: &str, holds: impl Fn(&[&str]) -> bool) -> Result<String> {
        let mut screen = String::new();
        let seen = wait_until(what, || {
            screen = self.tmux(&["capture-pane", "-p"])?;
            Ok(holds(&screen.lines().collect::<Vec<_>>()).then_some(()))
        });
        seen.with_context(|| format!("{screen}\n{}", self.file("stderr").unwrap_or_default()))?;
        Ok(screen)
    }

    fn wait_for(&self, text: &str) -> Result<String> {
        self.until(text, |lines| lines.iter().any(|line| line.contains(text)))
    }

    /// Waits until the table's first rows hold these texts.
    fn wait_for_rows(&self, texts: &[&str]) -> Result<String> {
        self.until(&format!("the rows {texts:?}"), |lines| {
            texts
                .iter()
                .enumerate()
                .all(|(row, text)| lines.get(5 + row).is_some_and(|line| line.contains(text)))
        })
    }

    fn file(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.directory.path().join(name))?)
    }

    /// Waits for heaptrace to end with `status`, checks the terminal, and returns all that it shows.
    fn ended(&self, status: i32) -> Result<String> {
        let has_ended = |lines: &[&str]| lines.iter().any(|line| line.starts_with("status "));
        assert_has(&self.until("its status", has_ended)?, &format!("status {status}\n"));
        assert_eq!(self.file("after")?, self.file("before")?);
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"])?, "0 1\n");
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-"])
    }
}

#[test]
fn with_no_probes_the_screen_and_the_metrics_are_the_same() -> Result<()> {
    let mut target = Target::start()?;
    let pid = target.pid().to_string();
    let top = Top::run_under(&ONLY_PTRACE, &["-p", &pid, "--fast", "--sample-bytes", "0", "--listen", "0"])?;
    target.order("a")?;
    top.wait_for("4.1 MiB live in 1,004 blocks")?;
    top.wait_for_rows(&["keep_large  watched.c:12", "keep_small", "churn"])?;
    let page = metrics_after(&address_in(&top.file("stderr")?)?, ALLOCATED.0)?;
    assert_has(&page, r#"function="keep_small",location="watched.c:14"} 100000"#);
    top.press("q")?;
    top.ended(0).map(drop)
}

#[test]
fn sites_are_ranked_sorted_filtered_and_follow_a_resize() -> Result<()> {
    let mut target = Target::start()?;
    let top = Top::start(&target, &[])?;
    top.wait_for("No allocation was seen")?;
    target.order("a")?;
    top.wait_for("4.1 MiB live in 1,004 blocks")?;
    let screen = top.wait_for_rows(&["keep_large  watched.c:12", "keep_small", "churn"])?;
    let lines: Vec<&str> = screen.lines().collect();
    assert_has(lines[0], &format!("watched (pid {})", target.pid()));
    assert_eq!(lines[5].split_whitespace().take(3).collect::<Vec<_>>(), ["4.0", "MiB", "97.7%"], "{screen}");
    assert!(lines[5].contains(" +") && lines[5].contains("B/s"), "no growth in:\n{screen}");
    assert_has(&screen, "> keep_large  watched.c:12");
    assert_has(lines[23], "s save");

    top.press("Down")?;
    top.wait_for("> keep_small  watched.c:14")?;
    top.press("Enter")?;
    top.wait_for("97.7 KiB allocated in 1,000 calls")?;
    top.press("Enter Right Right")?;
    assert_has(&top.wait_for_rows(&["keep_small", "keep_large"])?, "▼BLOCKS");

    top.press("/ l a r g x BSpace Enter")?;
    assert_has(&top.wait_for("1 site matching \"larg\"; 2 with 97.7 KiB hidden")?, "keep_large");
    top.press("Escape")?;
    top.wait_for_rows(&["keep_small", "keep_large", "churn"])?;

    for (width, height, has_allocated) in [(140, 40, true), (44, 10, false), (80, 24, false)] {
        top.tmux(&["resize-window", "-x", &width.to_string(), "-y", &height.to_string()])?;
        top.until(&format!("a screen of {width} by {height}"), |lines| {
            lines.len() == height
                && lines[height - 1].contains("q quit")
                && lines[3].chars().count() == width
                && lines[4].contains("ALLOCATED") == has_allocated
                && lines[5].contains("keep_small")
        })?;
    }
    top.press("q")?;
    assert_has(&top.ended(0)?, "4.1 MiB live in 1,004 blocks after");
    Ok(())
}

#[test]
fn pause_holds_the_screen_while_the_trace_goes_on_and_save_keeps_it() -> Result<()> {
    let mut target = Target::start()?;
    let top = Top::start(&target, &["--listen", "0"])?;
    target.order("a")?;
    top.wait_for("4.1 MiB live in 1,004 blocks")?;
    top.press("p")?;
    top.wait_for("PAUSED")?;
    target.order("a")?;
    metrics_after(&address_in(&top.file("stderr")?)?, 2 * ALLOCATED.0)?;
    top.press("s")?;
    assert_has(&top.wait_for("-1.json")?, "4.1 MiB live in 1,004 blocks");
    top.press("p")?;
    top.wait_for("8.2 MiB live in 2,008 blocks")?;
    top.press("s")?;
    top.wait_for("-2.json")?;
    for number in [1, 2] {
        let saved = top.directory.path().join(format!("heaptrace-{}-{number}.json", target.pid()));
        let report = run(heaptrace()?.args(["report", "--format", "json"]).arg(saved))?.success()?.json()?;
        assert_eq!(report["totals"]["live_bytes"], number * LIVE.1);
    }
    Ok(())
}

#[test]
fn hostile_names_stay_text_and_sampling_is_shown() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut target = Target::hostile(directory.path())?;
    let top = Top::start(&target, &["--sample-bytes", "2"])?;
    target.order("h")?;
    let screen = top.wait_for(r#"> f<script>"} 1\n\u{1b}]2;owned"#)?;
    for text in [r"\u{1b}]2;own\u{7} (pid", "estimates: sampled per 2 B", "~777 B"] {
        assert_has(&screen, text);
    }
    top.press("Enter ?")?;
    top.wait_for("Figures are estimates")?;
    top.press("C-c")?;
    top.ended(0)?;
    assert!(!top.tmux(&["display", "-p", "#{pane_title}"])?.contains("own"));
    Ok(())
}

#[test]
fn signals_give_the_terminal_back() -> Result<()> {
    let mut target = Target::start()?;
    for (signal, status) in [("INT", 0), ("TERM", 0), ("HUP", 0), ("QUIT", 131), ("ABRT", 134)] {
        let top = Top::start(&target, &[])?;
        run(Command::new("sh").args(["-c", "kill -s $0 $1", signal, top.file("pid")?.trim()]))?.success()?;
        top.ended(status).context(signal)?;
    }
    target.order("a")
}

#[test]
fn the_targets_exit_ends_it_with_the_report() -> Result<()> {
    let mut target = Target::start()?;
    let top = Top::start(&target, &["--no-track-free"])?;
    target.order("a")?;
    top.wait_for("4.1 MiB allocated in 3,004 calls")?;
    target.0.finish()?.success()?;
    assert_has(&top.ended(0)?, "keep_large");
    assert_has(&top.file("stderr")?, "its last process exited");
    Ok(())
}

#[test]
fn a_failure_gives_the_terminal_back() -> Result<()> {
    let target = Target::start()?;
    let top = Top::start(&target, &["-o", "/dev/full"])?;
    top.press("q")?;
    top.ended(1)?;
    assert_has(&top.file("stderr")?, "No space left");
    Ok(())
}

#[test]
fn the_report_is_still_saved_when_the_terminal_vanishes() -> Result<()> {
    let mut target = Target::start()?;
    let top = Top::start(&target, &["-o", "last.json"])?;
    target.order("a")?;
    let pid = top.file("pid")?;
    top.tmux(&["kill-pane"])?;
    let saved: serde_json::Value =
        serde_json::from_str(&wait_until("the report", || Ok(top.file("last.json").ok()))?)?;
    assert_eq!(saved["totals"]["live_bytes"], LIVE.1);
    wait_until("heaptrace to end", || Ok(fs::read_link(format!("/proc/{}/exe", pid.trim())).err().map(drop)))
}

#[test]
fn it_refuses_a_pipe_and_a_command() -> Result<()> {
    let target = Target::start()?;
    let done = run(heaptrace()?.args(["top", "-p", &target.pid().to_string()]))?.exited_with(1)?;
    assert_has(&done.stderr, "top needs a terminal");
    assert_has(&done.stderr, "--interval");
    assert!(done.stdout.is_empty() && !done.stderr.contains("Tracing"), "{done:?}");
    assert_has(&run(heaptrace()?.args(["top", "--", "true"]))?.exited_with(2)?.stderr, "use -p");
    Ok(())
}

#[test]
fn a_preloaded_command_is_shown_and_keeps_off_the_terminal() -> Result<()> {
    let script = "cat; echo from the command; until [ -e stop ]; do sleep 0.1; done; exit 5";
    let top = Top::run(&["--preload", "--", "sh", "-c", script])?;
    top.wait_for("sleep")?;
    fs::write(top.directory.path().join("stop"), "")?;
    assert!(!top.ended(5)?.contains("\nfrom the command"));
    let said = top.file("stderr")?;
    let output =
        said.lines().find_map(|line| line.strip_prefix("The command's output goes to ")?.strip_suffix('.'));
    let output = output.context(said.clone())?;
    assert_eq!(fs::read_to_string(output)?, "from the command\n");
    Ok(fs::remove_file(output)?)
}

#[test]
fn an_empty_view_tells_of_resident_growth() -> Result<()> {
    let mut target = heaptrace_tests::counted::start("unseen_growth.c", &["silent"]).map(Target)?;
    let top = Top::start(&target, &[])?;
    top.wait_for("idle")?;
    target.0.send("")?;
    top.wait_for("No allocation was seen, but resident memory grew by 16.").map(drop)
}
