//! The holders in the formats of stacks.

use anyhow::Result;
use heaptrace_tests::{Browser, Program, run};

use super::*;

#[test]
fn host_only_every_format_has_the_figures_of_the_json() -> Result<()> {
    let ((process, _), directory) =
        (start_idle(&mut Program::cxx("holders.cpp").flags(["-g", "-O2"]).command()?)?, tempfile::tempdir()?);
    let bytes = holder(&census(&process, &["--no-stop"])?, "g_server.sessions")["bytes"].to_string();
    let write = |name: &str| {
        let path = directory.path().join(name);
        objects(&process, &["--no-stop", "-o", &path.display().to_string()]).map(|_| path)
    };
    let folded = std::fs::read_to_string(write("heap.folded")?)?;
    assert!(folded.starts_with(&format!("g_server;g_server.sessions {bytes}\n")), "{folded}");
    assert!(std::fs::read_to_string(write("heap.svg")?)?.contains("g_server.plugin-&gt;lines"));
    let top = run(Command::new("go").args(["tool", "pprof", "-top", "-unit=B"]).arg(write("heap.pb.gz")?))?
        .success()?
        .stdout;
    assert!(
        top.lines().any(|line| line.trim_start().starts_with(&format!("{bytes}B"))
            && line.ends_with(" g_server.sessions")),
        "{top}"
    );
    let mut page = Browser::open(&write("heap.html")?)?;
    page.click(".site", "g_server.sessions")?;
    let text = page.eval("document.body.innerText")?.to_string();
    assert_eq!(page.texts("#sites-title, #sites th.left")?, ["Holders", "Holder"]);
    let wrong = ["site", "caller", "its stack", "live bytes", "0 b each"];
    assert!(!wrong.iter().any(|words| text.to_lowercase().contains(words)), "{text}");
    assert!(
        text.contains("is held by g_server.sessions, an unordered_map") && text.contains("g_server.by_age"),
        "{text}"
    );
    assert_eq!(page.complaints()?, [""; 0]);
    Ok(())
}

#[test]
fn host_only_a_name_from_the_target_stays_text() -> Result<()> {
    let process = python_code(
        "Odd = type('<b>\\x1b[2J&', (), {})\nkept = [Odd() for _ in range(100_000)]\nprint('ready'); input()",
    )?;
    for format in ["text", "svg", "html"] {
        let report = objects(&process, &["--format", format])?.stdout;
        assert!(
            report.contains("kept")
                && !report.contains('\x1b')
                && (format == "text" || !report.contains("<b>\\")),
            "{format}"
        );
    }
    Ok(())
}
