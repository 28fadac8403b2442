//! A target is found by whatever the user knows of it.

use heaptrace_tests::{heaptrace_path, run};

use super::*;

/// The first line of a short `why`.
fn headline(command: &mut Command) -> Result<String> {
    Ok(run(command.arg("--duration=0.1"))?.success()?.stdout.lines().next().unwrap_or_default().into())
}

fn why(words: &[&str]) -> Result<Command> {
    let mut command = heaptrace()?;
    command.arg("why").args(words);
    Ok(command)
}

#[test]
fn a_unit_is_found_by_its_name_and_traced_by_it() -> Result<()> {
    let (short, unit) = (unique("shop"), unique("shop") + ".service");
    let mut service = Service::start(&unit, &["heap"])?;
    let path = service.group.directory.to_string_lossy().into_owned();
    let inner = path.trim_start_matches("/sys/fs/cgroup").trim_start_matches("/memory").to_owned() + "/";
    for words in
        [&[&*short][..], &[&format!(" {} ", unit.to_uppercase())], &["--unit", &short], &["--cgroup", &inner]]
    {
        let line = headline(&mut why(words)?)?;
        assert!(line.starts_with(&format!("{unit}: ")), "{words:?}: {line}");
    }
    for words in [["--unit", &short], ["--cgroup", &path]] {
        let trace = Trace::start(heaptrace()?.args(words).args([
            "--track-free",
            "--format=json",
            "--max-overhead=0",
        ]))?;
        service.grow()?;
        assert_eq!(trace.stop()?.success()?.json()?["sites"][0]["live_bytes"], GROWTH / 2, "{words:?}");
    }
    Ok(())
}

#[test]
fn a_container_is_found_by_its_id_or_by_the_name_that_its_engine_has_saved() -> Result<()> {
    let id = format!("{:08x}", std::process::id()).replacen('0', "c", 1).repeat(8);
    let _service = Service::start(&format!("docker-{id}.scope"), &[])?;
    assert!(headline(&mut why(&[&id[..10]])?)?.starts_with(&format!("container {}: ", &id[..12])));
    let script = r#"mkdir -p /var/lib && mount -t tmpfs none /var/lib && mkdir -p /var/lib/docker/containers/$0 &&
        echo '{"Name": "/my-shop"}' >/var/lib/docker/containers/$0/config.v2.json && exec "$@""#;
    let mut with_engine = Command::new("unshare");
    with_engine.args(["--mount", "sh", "-c", script, &id]).arg(heaptrace_path()?).args([
        "why",
        "--container",
        "my-shop",
    ]);
    assert!(headline(&mut with_engine)?.starts_with("container my-shop: "));
    Ok(())
}

#[test]
fn a_program_is_found_by_its_name_and_an_ambiguous_or_unknown_name_is_refused() -> Result<()> {
    let name = unique("a-long-name-of-");
    let name = String::from_iter(name.chars().rev());
    let start = || ready(program("hoards.c").named(&name).command()?.args(["", "", "workers"]));
    let first = start()?;
    let line = headline(&mut why(&[&name])?)?;
    assert!(line.contains(&format!("(pid {}) and 4 more", first.pid())), "{line}");
    let typo = run(&mut why(&[&name.replacen('-', "_", 1)])?)?.exited_with(1)?.stderr;
    assert!(typo.contains(&format!("the closest name is `{name}`")), "{typo}");
    let second = start()?;
    let listed = run(&mut why(&[&name])?)?.exited_with(1)?.stderr;
    assert!(
        listed.contains("2 things")
            && [first, second]
                .iter()
                .all(|it| listed.lines().any(|line| line.starts_with(&format!("  -p {} ", it.pid())))),
        "{listed}"
    );
    for (words, problem) in [
        (&["no-such-thing"][..], "no running process, unit or container is named"),
        (&["--unit", "no-such-thing"], "has no process"),
        (&["--container", "no-such-thing"], "no running container"),
        (&["--cgroup", "/no-such-thing"], "there is no cgroup"),
    ] {
        assert!(run(&mut why(words)?)?.exited_with(1)?.stderr.contains(problem), "{words:?}");
    }
    Ok(())
}
