//! No budget is met by a trace that could not see enough, nor by what it saved.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::{Process, Trace};

use super::{Job, assert_has, launch, suite, words};

fn cannot_tell(job: &Job, arguments: &str, reason: &str) -> Result<()> {
    let said = job.run(&format!("report {arguments}"))?.exited_with(1)?.stderr;
    assert_has(&said, &["Cannot tell", reason]);
    Ok(())
}

#[test]
fn a_command_that_outlasts_its_trace_meets_no_budget() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    for (options, saved) in [
        ("--max-leaked 1G -o all.json", "all.json --max-peak 1G"),
        ("--preload --check-leaks --max-leaked 1G -o all.json", "all.json --max-leaked 1G"),
        ("log -o calls.log", "calls.log --max-leaked 1G"),
    ] {
        let command = ["sh", "-c", r#"trap "" INT; exec "$0" ring line"#, &suite];
        let mut trace = Trace::start(&mut launch(job.heaptrace()?, &words(options), &command))?;
        trace.stdout.wait_for("ready")?;
        trace.signal(libc::SIGINT)?;
        trace.stderr.wait_for(if options.starts_with("log") {
            "The log is over"
        } else {
            "The trace is over"
        })?;
        trace.finish()?.exited_with(i32::from(!options.starts_with("log")))?;
        cannot_tell(&job, saved, "cut short")?;
    }
    Ok(())
}

#[test]
fn an_attach_meets_one_unless_it_ends_before_its_time() -> Result<()> {
    let job = Job::new()?;
    let mut target = Process::spawn(Command::new(suite()?).arg("line"))?;
    target.stdout.wait_for("ready")?;
    let options = format!("-p {} --max-leaked 0", target.pid());
    let attach = |more: &str| Trace::start(job.heaptrace()?.args(words(&options)).args(words(more)));
    attach("")?.stop()?.success()?;
    attach("--duration 100ms")?.finish()?.success()?;
    assert_has(&attach("--duration 1h")?.stop()?.exited_with(1)?.stderr, &["cut short"]);
    Ok(())
}

#[test]
fn a_truncated_file_meets_none() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    job.trace("log -o whole.log", &[&suite, "ring"])?.success()?;
    job.run("report whole.log --max-leaked 1300")?.success()?;
    let log = std::fs::read_to_string(job.path("whole.log"))?;
    let last_call = log.rfind("+ malloc").unwrap_or_default();
    for part in [&log[..last_call], &log[..last_call + 5], &log[last_call..]] {
        job.write("part.log", part)?;
        cannot_tell(&job, "part.log --max-leaked 1G", "a part of the file is missing")?;
    }
    job.run("report whole.log -o whole.json")?.success()?;
    let profile = std::fs::read_to_string(job.path("whole.json"))?;
    job.write("part.json", profile.clone() + &profile[..100])?;
    cannot_tell(&job, "part.json --max-leaked 1G", "a part of the file is missing")
}

#[test]
fn host_only_python_meets_one_only_with_its_small_objects() -> Result<()> {
    let job = Job::new()?;
    job.write("known", "leak:^/usr/bin/\n")?;
    let python = |allocator: &str| {
        let mut heaptrace = job.heaptrace()?;
        heaptrace.env("PYTHONMALLOC", allocator);
        let options = words("--preload --stack-depth 2 --max-leaked 1G -o all.json");
        heaptrace_tests::run(&mut launch(heaptrace, &options, &["/usr/bin/python3", "-S", "-c", "pass"]))
    };
    python("malloc")?.success()?;
    assert_has(&python("pymalloc")?.exited_with(1)?.stderr, &["Python's small objects were left out"]);
    cannot_tell(&job, "all.json --max-peak 1G", "PYTHONMALLOC=malloc")?;
    job.run("report all.json --max-peak 1G --suppress known")?.success().map(drop)
}
