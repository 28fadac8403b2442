//! The preloaded library, used by a user with no privilege.

mod budgets;
mod commands;
mod exact;
mod filters;
mod host_only_programs;
mod log;
mod unharmed;
mod users;
mod waiting;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, Program, Trace, in_guest};

const PROGRAM: &str = "preloaded.c";
const REPORT: &str = "report.json";

/// A target whose library waits, and that is ready.
fn start_waiting(user: &User, program: &Program, scenario: &[&str]) -> Result<Process> {
    ready(user.waiting(user.install(program)?)?.args(scenario))
}

/// Has a target that works for ever do one round.
fn work(target: &mut Process) -> Result<()> {
    target.send("")?;
    target.stdout.wait_for("worked").map(drop)
}

fn attach(user: &User, target: &Process, args: &[&str]) -> Result<Trace> {
    let mut heaptrace = user.heaptrace();
    // Root gets the probes unless it asks.
    heaptrace.args((user.uid == 0).then_some("--preload"));
    let trace = Trace::start(heaptrace.args(["--format=json", "-p", &target.pid().to_string()]).args(args))?;
    ensure!(trace.stderr.text().contains("through the preloaded library"), "{}", trace.stderr.text());
    Ok(trace)
}

/// Traces a waiting target from the line that starts it until it has printed its counts.
fn watch(program: &Program, scenario: &[&str], args: &[&str]) -> Result<(Counts, Profile)> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, program, scenario)?;
    // A service waits half a second at most for room in its ring. An emulated heaptrace can take longer than that,
    // so there the ring must hold all that is sent meanwhile.
    let ring = in_guest().then_some("--buffer-size=256m");
    let trace = attach(&user, &target, &[args, ring.as_slice()].concat())?;
    let (counts, profile) = (Counts::after_work(&mut target)?, Profile::of(trace.stop()?)?);
    target.finish()?.success().map(|_| (counts, profile))
}

/// `heaptrace --preload --track-free ARGS -- PROGRAM`, with the profile in [`REPORT`].
fn launcher(user: &User, args: &[&str], program: impl AsRef<Path>) -> Command {
    let mut command = user.heaptrace();
    command.args(["--preload", "--track-free", "-o", REPORT]).args(args).arg("--").arg(program.as_ref());
    command
}

fn report(user: &User) -> Result<Profile> {
    Profile::from_json(serde_json::from_slice(&std::fs::read(user.path(REPORT))?)?)
}

/// Launches a scenario of [`PROGRAM`], which is then ready.
fn launch(user: &User, args: &[&str], scenario: &[&str]) -> Result<Process> {
    ready(launcher(user, args, user.install(&program(PROGRAM))?).args(scenario))
}

/// The C library allocates for itself too, so only the sites in the counts are compared.
fn check_own_sites(counts: &Counts, profile: &Profile) -> Result<()> {
    let is_own = |name: &String| counts.sites.contains_key(name);
    ensure!(!counts.sites.is_empty() && profile.lost_events == 0, "{profile}");
    let own = profile.sites.iter().filter(|site| site.functions.first().is_some_and(is_own));
    counts.check_sites(own).with_context(|| profile.to_string())
}

/// Plays a scenario as a command, and checks its own sites.
fn check_launched(user: &User, scenario: &[&str]) -> Result<Profile> {
    let mut heaptrace = launch(user, &[], scenario)?;
    let counts = Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success()?;
    let profile = report(user)?;
    check_own_sites(&counts, &profile).map(|()| profile)
}

fn shares_a_ring(pid: u32) -> Result<bool> {
    Ok(std::fs::read_to_string(format!("/proc/{pid}/maps"))?.contains("/SYSV687473"))
}
