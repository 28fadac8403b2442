//! The sentences on how the targets ended, and on their cgroup's limit.

use std::time::Duration;

use heaptrace_profile::units::{bytes, count, duration};
use heaptrace_profile::{Ending, Profile};

const SHOWN: usize = 3;

pub fn roughly(seconds: f64) -> String {
    match seconds / 86_400.0 {
        days @ 2.0..1000.0 => format!("{days:.0} days"),
        1000.0.. => "years".into(),
        _ => duration(Duration::try_from_secs_f64(seconds.round().max(1.0)).unwrap_or_default()),
    }
}

fn signal_name(number: u8) -> String {
    let named = [
        (libc::SIGHUP, "HUP"),
        (libc::SIGINT, "INT"),
        (libc::SIGILL, "ILL"),
        (libc::SIGTRAP, "TRAP"),
        (libc::SIGSYS, "SYS"),
        (libc::SIGABRT, "ABRT"),
        (libc::SIGBUS, "BUS"),
        (libc::SIGKILL, "KILL"),
        (libc::SIGSEGV, "SEGV"),
        (libc::SIGPIPE, "PIPE"),
        (libc::SIGTERM, "TERM"),
    ];
    let name =
        named.iter().find(|(known, _)| *known == i32::from(number)).map(|(_, name)| format!(" (SIG{name})"));
    format!("signal {number}{}", name.unwrap_or_default())
}

fn sentence(profile: &Profile, ending: &Ending) -> String {
    let how = match (ending.status, ending.signal, profile.limit) {
        (_, _, Some(limit)) if ending.out_of_memory => {
            format!("was killed for memory (OOM), under a cgroup limit of {}", bytes(limit.bytes))
        }
        _ if ending.out_of_memory => "was killed for memory (OOM)".into(),
        (_, Some(signal), _) => format!("was ended by {}", signal_name(signal)),
        (Some(0), ..) => "exited normally, with code 0".into(),
        (Some(status), ..) => format!("exited with status {status}"),
        _ => "has ended".into(),
    };
    let last = ending.resident_bytes.map(|size| format!("; it last had {} resident", bytes(size)));
    format!("Process {} ({}) {how}{}.", ending.pid, ending.name, last.unwrap_or_default())
}

pub fn is_crash(ending: &Ending) -> bool {
    let faults = [libc::SIGSYS, libc::SIGTRAP, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT];
    ending.signal.is_some_and(|signal| faults.contains(&signal.into()))
}

/// A line for each of the first few processes that were not seen to exit by themselves.
pub fn deaths(endings: &[Ending]) -> Vec<String> {
    let mut deaths: Vec<&Ending> = endings.iter().filter(|ending| ending.status.is_none()).collect();
    deaths.sort_by_key(|ending| (!is_crash(ending), rank(ending)));
    let line = |Ending { pid, name, signal, .. }: &Ending| match signal {
        Some(signal) => format!("Process {pid} ({name}) died of {} during the trace.", signal_name(*signal)),
        None => format!("Process {pid} ({name}) ended during the trace, and only its parent was told how."),
    };
    deaths.into_iter().take(SHOWN).map(line).collect()
}

/// What belongs in a headline: a kill for memory, or a bad end of the last process.
pub fn urgent(profile: &Profile) -> Option<String> {
    let is_over = profile.processes.iter().all(|process| process.exited);
    let worst = profile.endings.iter().min_by_key(|ending| rank(ending))?;
    (worst.out_of_memory || (is_over && (worst.signal.is_some() || worst.status > Some(0))))
        .then(|| sentence(profile, worst))
}

fn rank(ending: &Ending) -> impl Ord + use<> {
    (!ending.out_of_memory, ending.signal.is_none(), ending.status == Some(0))
}

/// The other ends, the worst first, and the limit.
pub fn remarks(profile: &Profile) -> Vec<String> {
    let mut endings: Vec<&Ending> = profile.endings.iter().collect();
    endings.sort_by_key(|ending| rank(ending));
    let rest = &endings[usize::from(urgent(profile).is_some())..];
    let mut lines: Vec<String> = rest.iter().take(SHOWN).map(|ending| sentence(profile, ending)).collect();
    lines.extend(
        (rest.len() > SHOWN).then(|| format!("{} more have ended.", count((rest.len() - SHOWN) as u64))),
    );
    if let Some(limit) = profile.limit.filter(|_| profile.processes.iter().any(|process| !process.exited)) {
        let away = limit
            .seconds_away
            .map(|seconds| format!("; at this rate it reaches the limit in about {}", roughly(seconds)));
        let has_charge = profile.verdict.as_ref().and_then(crate::verdict::shown_cgroup).is_some();
        let whose = if has_charge { "Without the caches that the kernel can drop, its" } else { "Its" };
        lines.push(format!(
            "{whose} cgroup uses {} of a limit of {}{}.",
            bytes(limit.used_bytes),
            bytes(limit.bytes),
            away.unwrap_or_default()
        ));
    }
    lines
}
