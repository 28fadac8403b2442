//! `DEBUGINFOD_URLS`, with elfutils' server and with ones that fail.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, run, wait_until};

use super::mock::{Mock, absent, reply};
use super::{Build, FILES, assert_named, assert_nameless, frames_mut, notes};

const REPORT: &str = "report heap.json --format json";

impl Build {
    fn asking(&self, urls: &str, args: &str) -> Result<Command> {
        let mut command = self.heaptrace(args)?;
        command.env("DEBUGINFOD_URLS", urls);
        Ok(command)
    }

    fn server(&self) -> Result<Mock> {
        let entry = |file| Ok((self.id(file)?, fs::read(self.path("full").join(file))?));
        Mock::serving(FILES.into_iter().map(entry).collect::<Result<_>>()?)
    }

    fn cached(&self) -> Result<usize> {
        Ok(self.shell("mkdir -p cache; find cache -type f")?.lines().count())
    }
}

#[test]
fn a_real_server_names_a_trace_and_a_saved_profile() -> Result<()> {
    // The server listens on every address, so this thread and its children get a network of their own.
    // SAFETY: it takes no pointer.
    ensure!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, std::io::Error::last_os_error());
    let build = Build::after("cp full/app twin; dwz -m full/shared -M /nowhere full/app twin")?.save()?;
    build.shell("ip link set lo up")?;
    let url = "http://127.0.0.1:8002";
    let elfutils = |program: &str, cache: &str| {
        let mut command = Command::new(program);
        command.env_clear().env("DEBUGINFOD_CACHE_PATH", build.path(cache));
        command
    };
    let server =
        Process::spawn(elfutils("debuginfod", "own").args(["-d", ":memory:", "-F"]).arg(build.path("full")))?;
    let find = |cache: &str, file: &str| {
        run(elfutils("debuginfod-find", cache)
            .env("DEBUGINFOD_URLS", url)
            .arg("debuginfo")
            .arg(build.id(file)?))
    };
    for file in ["app", "libpart.so", "full/shared"] {
        wait_until("the server to know the file", || {
            build.shell("rm -rf theirs")?;
            Ok(find("theirs", file)?.status.success().then_some(()))
        })?;
    }

    let traced = run(&mut build.asking(url, "--track-free --format json -- ./app")?)?;
    assert!(traced.stderr.contains(&format!("of debug symbols for app from {url}.")), "{}", traced.stderr);
    assert_named(&Profile::of(traced)?)?;
    build.shell("rm -r cache")?;
    assert_named(&Profile::of(run(&mut build.asking(url, REPORT)?)?)?)?;
    assert_eq!(build.cached()?, 3);

    drop(server);
    let from_cache = Profile::of(run(&mut build.asking(url, REPORT)?)?)?;
    assert_named(&from_cache)?;
    assert!(!from_cache.notes("debuginfod"), "{from_cache}");
    let theirs = find("cache", "app")?.success()?.stdout;
    assert_eq!(fs::read(theirs.trim())?, fs::read(build.path("full/app"))?);
    assert_nameless(&Profile::of(build.run(REPORT)?)?)
}

#[test]
fn servers_that_fail_are_asked_once_and_the_next_one_answers() -> Result<()> {
    let build = Build::new()?.save()?;
    let (absent, _port) = absent()?;
    let trickling = Mock::start(|_, stream| {
        reply(stream, 200, 1 << 20, &[]);
        while stream.write_all(&[0]).is_ok() {
            std::thread::sleep(Duration::from_millis(50));
        }
    })?;
    let cut_short = Mock::start(|_, stream| reply(stream, 200, 1000, b"\x7fELF"))?;
    let (silent, empty, good) = (Mock::silent()?, Mock::serving(Vec::new())?, build.server()?);
    let with_password = absent.replace("//", "//me:secret@");
    let urls = [&with_password, &silent.url, &trickling.url, &cut_short.url, &empty.url, &good.url];
    let urls = urls.map(String::as_str).join(" ");
    let finished = run(build.asking(&urls, REPORT)?.env("DEBUGINFOD_TIMEOUT", "3"))?;
    assert!(
        finished.stderr.contains("(waiting for ") && finished.stderr.contains(" B of 1.0 MiB)"),
        "{finished:?}"
    );
    assert!(!finished.stdout.contains("secret") && !finished.stderr.contains("secret"), "{finished:?}");
    let profile = Profile::of(finished)?;
    assert_named(&profile)?;
    assert_eq!([&silent, &trickling, &cut_short, &empty, &good].map(|it| it.asked().len()), [1, 1, 1, 2, 2]);
    for (url, why) in
        [(&absent, "refused"), (&silent.url, "TIMEOUT"), (&trickling.url, "TIMEOUT"), (&cut_short.url, "")]
    {
        let is_it = |note: &&str| note.contains(&format!("{url} was given up")) && note.contains(why);
        assert_eq!(notes(&profile).into_iter().filter(is_it).count(), 1, "{url}: {profile}");
    }
    assert!(!profile.notes(&format!("{} ", empty.url)), "{profile}");
    Ok(())
}

#[test]
fn slow_refusals_add_up_to_one_timeout() -> Result<()> {
    let build = Build::new()?.save()?;
    build.edit("many.json", |profile| {
        frames_mut(profile)
            .zip(0..)
            .for_each(|(frame, number)| frame["build_id"] = format!("{number:040x}").into());
    })?;
    let slow = Mock::start(|_, stream| {
        std::thread::sleep(Duration::from_millis(400));
        reply(stream, 404, 0, &[]);
    })?;
    let mut command = build.asking(&slow.url, "report many.json --format json")?;
    let profile = Profile::of(run(command.env("DEBUGINFOD_TIMEOUT", "1"))?)?;
    assert!(profile.notes("was given up") && slow.asked().len() <= 3, "{:?}: {profile}", slow.asked());
    Ok(())
}

#[test]
fn the_limits_on_one_file_hold() -> Result<()> {
    let build = Build::new()?.save()?;
    let (silent, good) = (Mock::silent()?, build.server()?);
    for (server, variable, requests) in [(&silent, "DEBUGINFOD_MAXTIME", 1), (&good, "DEBUGINFOD_MAXSIZE", 2)]
    {
        let profile = Profile::of(run(build.asking(&server.url, REPORT)?.env(variable, "1"))?)?;
        assert_nameless(&profile)?;
        assert!(profile.notes(variable) && server.asked().len() == requests, "{profile}");
    }
    let refused = run(build.asking(&good.url, REPORT)?.env("DEBUGINFOD_TIMEOUT", "soon"))?.exited_with(2)?;
    assert!(refused.stderr.contains("DEBUGINFOD_TIMEOUT is `soon`"), "{refused:?}");
    let profile =
        Profile::of(run(build.asking(&good.url, REPORT)?.env("DEBUGINFOD_CACHE_PATH", "app/cache"))?)?;
    assert!(profile.notes("cannot be written") && build.cached()? == 0, "{profile}");
    Ok(())
}

#[test]
fn a_wrong_file_is_neither_used_nor_kept() -> Result<()> {
    let build = Build::new()?.save()?;
    let (app, library) = (build.id("app")?, build.id("libpart.so")?);
    let other = fs::read(build.path("full/libpart.so"))?;
    let wrong = Mock::serving(vec![(app.clone(), other), (library.clone(), b"<html>Log in</html>".into())])?;
    let profile = Profile::of(run(&mut build.asking(&wrong.url, REPORT)?)?)?;
    assert_nameless(&profile)?;
    assert!(profile.notes("for app and libpart.so: what it sent is not of that build"), "{profile}");
    assert_eq!(build.cached()?, 0);

    // Nor is one that another client left, nor elfutils' mark of a miss that has expired.
    build.shell(&format!(
        "cd cache; mkdir {app} {library}; cp ../full/libpart.so {app}/debuginfo; touch -d -11min {library}/debuginfo"
    ))?;
    assert_named(&Profile::of(run(
        &mut build.asking(&format!("{} {}", wrong.url, build.server()?.url), REPORT)?
    )?)?)
}

#[test]
fn what_root_puts_in_a_users_cache_is_that_users() -> Result<()> {
    let build = Build::new()?;
    build.shell("chmod 755 .; mkdir home; chown 12345:54321 home")?;
    let mut command = build.asking(&build.server()?.url, "--track-free --format json -- ./app")?;
    command.env_remove("DEBUGINFOD_CACHE_PATH").env_remove("XDG_CACHE_HOME").env("HOME", build.path("home"));
    assert_named(&Profile::of(run(&mut command)?)?)?;
    let file = build.path(&format!("home/.cache/debuginfod_client/{}/debuginfo", build.id("app")?));
    for path in file.ancestors().take(4) {
        let stat = path.metadata()?;
        assert_eq!((stat.uid(), stat.gid()), (12345, 54321), "{path:?}");
    }
    Ok(())
}

#[test]
fn another_users_link_does_not_lead_root_elsewhere() -> Result<()> {
    let build = Build::new()?.save()?;
    let (server, app) = (build.server()?, build.id("app")?);
    for link in ["cache".into(), format!("cache/{app}")] {
        build.shell(&format!(
            "rm -rf cache; mkdir -p system $(dirname {link}); ln -s $PWD/system {link}; chown -h 12345 {link}"
        ))?;
        let profile = Profile::of(run(&mut build.asking(&server.url, REPORT)?)?)?;
        assert!(profile.notes("is a symbolic link of another user"), "{profile}");
        assert_eq!(build.shell("ls -A system")?, "");
    }
    Ok(())
}

#[test]
fn escapes_in_a_password_are_decoded() -> Result<()> {
    let build = Build::new()?.save()?;
    let server = build.server()?;
    run(&mut build.asking(&server.url.replace("//", "//me%40work:p%40ss%2F%25@"), REPORT)?)?.success()?;
    let login = build.shell("printf %s me@work:p@ss/% | base64")?;
    assert!(server.was_sent(&format!("authorization: Basic {}", login.trim())));
    Ok(())
}

#[test]
fn the_old_cache_is_used_where_it_exists() -> Result<()> {
    let build = Build::new()?.save()?;
    let (server, app) = (build.server()?, build.id("app")?);
    let old = "home/.debuginfod_client_cache";
    build.shell(&format!("mkdir -p {old}/{app}; cp full/app {old}/{app}/debuginfo"))?;
    let mut command = build.asking(&server.url, REPORT)?;
    command.env_remove("DEBUGINFOD_CACHE_PATH").env("XDG_CACHE_HOME", build.path("cache"));
    assert_named(&Profile::of(run(command.env("HOME", build.path("home")))?)?)?;
    assert_eq!((server.asked(), build.cached()?), (vec![build.id("libpart.so")?], 0));
    Ok(())
}

#[test]
fn a_miss_is_remembered_as_elfutils_remembers_it() -> Result<()> {
    let build = Build::new()?.save()?;
    let (empty, failing) = (Mock::serving(Vec::new())?, Mock::start(|_, stream| reply(stream, 503, 0, &[]))?);
    let requests_after = |script: &str, urls: &str| {
        let before = build.shell(script).map(|_| empty.asked().len())?;
        run(&mut build.asking(urls, REPORT)?)?.success().map(|_| empty.asked().len() - before)
    };
    assert_eq!(requests_after("", &format!("{} {}", empty.url, failing.url))?, 2);
    assert_eq!(requests_after("", &empty.url)?, 2, "a server's failure is no miss");
    assert_eq!(requests_after("touch -d -9min cache/*/debuginfo", &empty.url)?, 0);
    assert_eq!(requests_after("touch -d -11min cache/*/debuginfo", &empty.url)?, 2);
    assert_eq!(requests_after("", &empty.url)?, 0);

    let mut theirs = Command::new("debuginfod-find");
    theirs.env_clear().env("DEBUGINFOD_CACHE_PATH", build.path("cache")).env("DEBUGINFOD_URLS", &empty.url);
    run(theirs.arg("debuginfo").arg(build.id("app")?))?.exited_with(1)?;
    assert_eq!(empty.asked().len(), 6);
    assert_eq!(requests_after("echo 0 >cache/cache_miss_s", &empty.url)?, 2);
    Ok(())
}

#[test]
fn ctrl_c_skips_the_downloads_and_keeps_the_report() -> Result<()> {
    let (build, silent) = (Build::new()?, Mock::silent()?);
    let mut trace = Trace::start(&mut build.asking(&silent.url, "--track-free --format json -- ./app")?)?;
    trace.stderr.wait_for("Press Ctrl-C to have the report without")?;
    let profile = Profile::of(trace.stop()?)?;
    assert_nameless(&profile)?;
    assert!(profile.notes("downloads were skipped"), "{profile}");
    Ok(())
}

#[test]
fn nothing_that_holds_up_a_target_or_a_log_downloads() -> Result<()> {
    let build = Build::new()?;
    let server = build.server()?;
    let mut target = Process::spawn(&mut heaptrace_tests::Program::c("orders.c").flags(["-s"]).command()?)?;
    target.stdout.wait_for("ready")?;
    target.send("keep 10")?;
    target.stdout.wait_for("done")?;
    let pid = target.pid();
    for args in [
        format!("objects -p {pid}"),
        format!("arenas -p {pid}"),
        // It reads the idle program's symbols and patches it, and has no frame to name.
        format!("-p {pid} --fast --duration 0.1"),
        "log --format json -o calls.jsonl -- ./app".into(),
    ] {
        run(&mut build.asking(&server.url, &args)?)?.success()?;
        assert!(server.asked().is_empty(), "{args}");
    }
    assert_named(&Profile::of(run(&mut build.asking(&server.url, "report calls.jsonl --format json")?)?)?)
}
