//! `heaptrace arenas`, with the target's own `mallinfo2` as the witness.

mod blocks;
mod command;
mod figures;
mod harmless;
mod lists;
mod refusals;
mod resident;
mod trace;
mod unnoticed;

use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::{Finished, Process, Program, heaptrace, run, wait_until};
use serde_json::Value;

const MIB: u64 = 1 << 20;

fn program() -> Program {
    Program::c("arenas.c").flags(["-O1", "-s", "-fno-builtin"]).with_chosen_glibc()
}

struct Target(Process);

impl Target {
    fn new(commands: &[&str]) -> Result<Self> {
        Self::start(&mut program().command()?, commands)
    }

    fn start(command: &mut Command, commands: &[&str]) -> Result<Self> {
        let mut target = Self(Process::spawn(command)?);
        target.0.stdout.wait_for("ready")?;
        target.obey(commands)?;
        Ok(target)
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        self.0.send(command)?;
        self.0.stdout.line()
    }

    fn obey(&mut self, commands: &[&str]) -> Result<()> {
        commands.iter().try_for_each(|command| {
            let answer = self.ask(command)?;
            ensure!(answer == "ok", "`{command}` was answered with `{answer}`");
            Ok(())
        })
    }

    fn info(&mut self) -> Result<Value> {
        Ok(serde_json::from_str(&self.ask("info")?)?)
    }

    fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = heaptrace()?;
        command.args(["arenas", "-p", &self.0.pid().to_string()]).args(arguments);
        Ok(command)
    }

    fn arenas(&self, arguments: &[&str]) -> Result<Finished> {
        run(&mut self.command(arguments)?)
    }

    fn reading(&self) -> Result<Value> {
        self.arenas(&["--format", "json"])?.success()?.json()
    }

    /// Reads the target, and checks every figure against its own.
    #[track_caller]
    fn agreed(&mut self) -> Result<Value> {
        let (own, reading) = (self.info()?, self.reading()?);
        assert_agrees(&reading, &own);
        Ok(reading)
    }

    fn status(&self, field: &str) -> Result<String> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.pid()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(value.unwrap_or_default().into())
    }

    fn wait_for_state(&self, state: &str) -> Result<()> {
        wait_until(&format!("the state {state}"), || Ok((self.status("State")? == state).then_some(())))
    }
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
fn assert_agrees(reading: &Value, own: &Value) {
    // Before mallinfo2 the fields were ints, which wrap.
    let mask = u64::MAX >> (64 - number(&own["bits"]));
    for field in [
        "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks",
        "keepcost",
    ] {
        assert_eq!(
            number(&reading["mallinfo"][field]) & mask,
            number(&own[field]),
            "{field}: {own}\n{reading:#}"
        );
    }
    assert_eq!(reading["exact"], true, "{reading:#}");
    assert_eq!(reading["notes"], serde_json::json!([]), "{reading:#}");
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}
