//! Python under uWSGI, and in PyInstaller's bundles.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use heaptrace_tests::counted::program;

use super::*;

#[test]
fn uwsgi_with_threads_and_an_application_in_a_second_interpreter() -> Result<()> {
    const REQUESTS: u64 = 60;
    let directory = tempfile::tempdir()?;
    let (socket, application) = (directory.path().join("socket"), source("application.py"));
    let mut command = Command::new("uwsgi");
    command
        .args(["--plugin", "python3", "--threads", "4", "--manage-script-name", "--http-socket"])
        .arg(&socket);
    command.args(["first", "second"].map(|name| format!("--mount=/{name}={}", application.display())));
    let mut server = Process::spawn(command.arg("--disable-logging").env("PYTHONDONTWRITEBYTECODE", "1"))?;
    server.stderr.wait_for("spawned uWSGI worker 1")?;
    let seen = Seen::during(server.pid(), &[], || {
        // A thread keeps its client until the request is whole, so each round needs every thread.
        for _ in 0..REQUESTS / 4 {
            let mut clients = (0..4).map(|_| UnixStream::connect(&socket)).collect::<Result<Vec<_>, _>>()?;
            for client in clients.iter_mut().rev() {
                let mut reply = String::new();
                client.write_all(b"GET /second HTTP/1.0\r\n\r\n")?;
                client.read_to_string(&mut reply)?;
                anyhow::ensure!(reply.ends_with("ok"), "{reply}");
            }
        }
        Ok(())
    })?;
    let expected =
        [marked("remember", "application.py", "leaks")?, marked("application", "application.py", "calls")?];
    let mut count = 0;
    for site in seen.profile.sites.iter().filter(|site| site.max_size == 70_034) {
        let frames: Vec<_> = from_caller(site).into_iter().filter(|frame| frame.contains(".py:")).collect();
        assert_eq!(frames, expected, "{site}");
        count += site.totals.count;
    }
    assert!(count == REQUESTS && !seen.profile.notes("could not be found"), "{}", seen.profile);
    Ok(())
}

fn check_bundle(command: &mut Command) -> Result<()> {
    let seen = Seen::of(command)?;
    seen.assert_blames(&format!("{}, calling loads in json", marked("remember", "parses.py", "leaks")?));
    let is_bundled = |frame: &serde_json::Value| {
        frame["module"].as_str().is_some_and(|it| it.contains("/_internal/") && it.contains("/_json."))
    };
    assert!(seen.heaviest()?.frames().iter().any(is_bundled), "{}", seen.text);
    Ok(())
}

#[test]
fn a_bundle_laid_out_as_pyinstallers() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let script = "mkdir _internal; cp /usr/lib/*/libpython3.11.so.1.0 /usr/lib/python3.11/lib-dynload/_json.* _internal";
    shell(directory.path(), script)?;
    let (mut python, bundle) = (
        program("embedded_python.c").flags(["-l:libpython3.11.so.1.0"]).command()?,
        directory.path().join("_internal"),
    );
    python.args(["-S", "-B"]).args(["as_bundled.py", "parses.py"].map(source)).arg(&bundle);
    check_bundle(python.env("LD_LIBRARY_PATH", &bundle))
}

#[test]
#[ignore = "cargo xtask builds"]
fn pyinstaller() -> Result<()> {
    let (directory, mut pyinstaller) = (tempfile::tempdir()?, tool("python/bin/python")?);
    pyinstaller
        .args(["-m", "PyInstaller", "--log-level=ERROR"])
        .arg(source("parses.py"))
        .current_dir(&directory);
    anyhow::ensure!(pyinstaller.status()?.success(), "{pyinstaller:?} failed");
    check_bundle(&mut Command::new(directory.path().join("dist/parses/parses")))
}
