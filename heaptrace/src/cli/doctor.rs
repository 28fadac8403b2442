//! `heaptrace doctor`: what works on this machine, and how to fix what does not.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use heaptrace_os::memory::LiveProcess;
use heaptrace_os::own::privilege;
use heaptrace_os::process::launch::Launched;
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::text::printable;
use heaptrace_trace::source::bpf::{features, host};
use heaptrace_trace::source::preload::{self, ControlSegment, library};
use heaptrace_trace::source::uprobes::attach::Tracefs;
use heaptrace_trace::tracer::{
    CallSource, Children, Detail, Mode, Plan, Record, ReturnProbe, Scope, Sizes, Tracer, examine,
};
use rustix::thread::CapabilitySet;

use self::Severity::{Fail, Warn};
use crate::args::pids::{self, PidList, TakesPids};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  heaptrace doctor           can this machine trace?
  heaptrace doctor -p 1234   can that process be traced?")]
pub struct Args {
    /// Also check this process, without attaching to it
    #[arg(short, long, takes_pids())]
    pid: Vec<PidList>,
    /// Be the process that the trial traces
    #[arg(long, hide = true)]
    allocate: bool,
}

const TRIAL_SIZE: u64 = 1_234_567;
const TRIAL_CALLS: u64 = 10;

/// How grave it is if a check goes wrong.
#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Warn,
    Fail,
}

struct Findings {
    failed: bool,
}

impl Findings {
    fn check(&mut self, severity: Severity, subject: &str, outcome: Result<impl Into<String>>) -> Result<()> {
        self.failed |= outcome.is_err() && severity == Fail;
        let (verdict, detail) = match outcome {
            Ok(detail) => ("ok", detail.into()),
            Err(error) => (if severity == Fail { "FAIL" } else { "warn" }, super::explain(&error)),
        };
        let line = format!("{verdict:<5} {subject:<15} {}", printable(&detail));
        Ok(writeln!(std::io::stdout(), "{}", line.trim_end())?)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let pid = pids::one(&args.pid)?;
    if args.allocate {
        for _ in 0..TRIAL_CALLS {
            std::mem::forget(std::hint::black_box(Vec::<u8>::with_capacity(TRIAL_SIZE as usize)));
        }
        return Ok(ExitCode::SUCCESS);
    }
    let mut findings = Findings { failed: false };
    let needs_no_probes =
        host::check().is_err() && pid.is_some_and(|pid| preload::check_waiting(pid).is_ok());
    for need in host::requirements() {
        let outcome = need.problem.map_or(Ok(need.found), |problem| Err(anyhow!(problem)));
        findings.check(if needs_no_probes { Warn } else { Fail }, need.name, outcome)?;
    }
    findings.check(Warn, "return probes", host::check_return_probes(None).map(|()| "safe under seccomp"))?;
    if !findings.failed && !needs_no_probes {
        let (severity, links) = if features::has_links() {
            (Warn, "links, and tracefs for commands, children, --comm and --cgroup")
        } else {
            (Fail, "tracefs, since this kernel has no links for uprobes")
        };
        findings.check(Warn, "attached by", Ok(links))?;
        findings.check(severity, "tracefs", Tracefs::open().map(|_| "children can be followed"))?;
        findings.check(Fail, "trial trace", trial())?;
    }
    let path = ControlSegment::create().and_then(|_| library::path());
    findings.check(Warn, "--preload", path.map(|path| format!("needs no probe, with {}", path.display())))?;
    if let Some(pid) = pid.filter(|pid| preload::is_loaded(*pid) == Some(true)) {
        findings.check(Warn, "library", preload::check_waiting(pid).map(|()| "it waits in the target"))?;
    }
    findings.check(Warn, "ptrace", ptrace(pid))?;
    if let Some(pid) = pid.filter(|_| !needs_no_probes) {
        check_target(&mut findings, pid)?;
    }
    Ok(ExitCode::from(u8::from(findings.failed)))
}

fn check_target(findings: &mut Findings, pid: u32) -> Result<()> {
    let found = match examine(pid) {
        Ok(found) => found,
        Err(error) => return findings.check(Fail, "target", Err::<&str, _>(error)),
    };
    findings.check(Fail, "target", Ok(found.command))?;
    let safety = found.safety.map(|()| "its allocator's code is the file's, so probes are safe there");
    findings.check(Fail, "safety", safety)?;
    findings.check(Fail, "allocator", found.allocators)?;
    let patching = found.patching.context("--fast cannot patch it");
    findings.check(Warn, "--fast", patching.map(|()| "its allocator can be patched"))?;
    found.caveats.iter().try_for_each(|it| {
        findings.check(Warn, "coverage", Err::<&str, _>(anyhow!(heaptrace_report::notes::sentence(it))))
    })
}

/// Whether that process can be read, or else whether any can.
fn ptrace(pid: Option<u32>) -> Result<&'static str> {
    if let Some(pid) = pid {
        return LiveProcess::open(pid)
            .map(|_| "heaptrace may read the process's memory, as `arenas` and `objects` do");
    }
    let scope = procfs::sysctl("kernel.yama.ptrace_scope").unwrap_or(0);
    ensure!(scope != 3, "switched off until a reboot, so `arenas` and `objects` need a core file");
    let limit = match scope {
        1 | 2 => "Yama keeps `arenas` and `objects` from reading a process",
        _ => "`arenas` and `objects` can read only this user's processes",
    };
    ensure!(
        privilege::held().contains(CapabilitySet::SYS_PTRACE),
        "{limit}; {}",
        privilege::remedy("CAP_SYS_PTRACE")
    );
    Ok("`arenas` and `objects` can read a process")
}

/// Traces a copy of heaptrace that makes a known set of allocations.
fn trial() -> Result<String> {
    let program = Proc::of(std::process::id()).executable();
    let mut child = Launched::start_as(&[program.into(), "doctor".into(), "--allocate".into()], None)?;
    let mode = Mode::Calls {
        source: CallSource::probes(Some(ReturnProbe::Needed)),
        record: Record::AllocationsAndFrees(None),
        sizes: Sizes { min: Some(TRIAL_SIZE), max: Some(TRIAL_SIZE) },
    };
    let profile = crate::session::block_on(async {
        let tracer = Tracer::start(Plan::new(Scope::launched(&child, Children::None), mode))?;
        child.release()?;
        let _ = tokio::time::timeout(Duration::from_secs(60), tracer.ended()).await;
        tracer.close().await?;
        tracer.profile_with(Duration::ZERO, Detail::Totals).await
    })?;
    let seen = profile.totals.live_count.unwrap_or(0);
    ensure!(
        seen == TRIAL_CALLS,
        "the probes counted {seen} of {TRIAL_CALLS} blocks; do not trust traces on this kernel, and use `heaptrace arenas`"
    );
    ensure!(
        profile.sites.iter().all(|site| site.complete),
        "the counts are right, but the stacks are cut short; read traces by their first frames"
    );
    let price = |name: &str| {
        profile
            .method
            .internal
            .as_ref()
            .and_then(|internal| internal.counters.get(name).copied())
            .unwrap_or(0)
    };
    Ok(format!(
        "exact, with whole stacks; a probe hit costs {} ns, or {} ns if single-stepped",
        price("ns_per_emulated_hit"),
        price("ns_per_stepped_hit")
    ))
}
