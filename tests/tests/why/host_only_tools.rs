//! Follows the advice that names another tool: it must show, or change, what the advice says.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{ready, start};
use heaptrace_tests::{Process, run};
use serde_json::Value;

use super::{GROWTH, MIB, target, watch};

fn verdict(target: &mut Process) -> Result<Value> {
    Ok(watch(target, &["why", "--format=json"])?.json()?["verdict"].take())
}

/// Runs the part of a next step that starts and ends with these words, as a shell command.
fn follow(verdict: &Value, start: &str, end: &str) -> Result<String> {
    let steps = verdict["next_steps"].to_string();
    let rest = &steps[steps.find(start).with_context(|| format!("no {start} in {verdict:#}"))?..];
    let command = &rest[..rest.find(end).context(steps.clone())? + end.len()];
    Ok(run(Command::new("sh").args(["-c", command]))?.success()?.stdout)
}

#[test]
fn ls_shows_the_sockets_and_the_threads_that_piled_up() -> Result<()> {
    let mut target = start("creeps.c", &["sockets"])?;
    assert_eq!(follow(&verdict(&mut target)?, "ls -l /proc", "/fd")?.matches("socket:").count(), 206);
    let mut target = start("creeps.c", &["threads"])?;
    let verdict = verdict(&mut target)?;
    assert_eq!(verdict["counts"]["threads"], serde_json::json!([1, 13]), "{verdict:#}");
    assert_eq!(follow(&verdict, "ls /proc", "/task")?.lines().count(), 13);
    Ok(())
}

#[test]
fn children_that_pile_up_are_counted() -> Result<()> {
    let verdict = verdict(&mut start("creeps.c", &["children"])?)?;
    assert_eq!(verdict["counts"]["processes"], serde_json::json!([1, 13]), "{verdict:#}");
    assert!(verdict["next_steps"].to_string().contains("children that never end"), "{verdict:#}");
    Ok(())
}

#[test]
fn ipcs_lists_the_segments() -> Result<()> {
    let mut target = target(&["system_v"])?;
    let listed = follow(&verdict(&mut target)?, "ipcs", "-m")?;
    assert!(listed.matches(&format!(" {MIB} ")).count() as u64 >= GROWTH / MIB, "{listed}");
    Ok(())
}

#[test]
fn gc_freeze_keeps_a_collection_from_copying_a_forked_heap() -> Result<()> {
    let script = "import gc, os, sys\n\
                  kept = [[] for _ in range(500_000)]\n\
                  if sys.argv[1] == 'freeze': gc.freeze()\n\
                  if os.fork(): os.wait(); os._exit(0)\n\
                  print('ready'); input(); gc.collect(); print('done'); sys.stdin.read()";
    let forked = |way| verdict(&mut ready(Command::new("/usr/bin/python3").args(["-uc", script, way]))?);
    let (plain, frozen) = (forked("plain")?, forked("freeze")?);
    assert!(
        plain["kind"] == "copy_on_write" && plain["next_steps"].to_string().contains("gc.freeze()"),
        "{plain:#}"
    );
    assert_eq!(frozen["kind"], "steady", "{frozen:#}");
    Ok(())
}
