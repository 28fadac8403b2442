//! What a trace says on stderr while it runs.

use std::io::{IsTerminal, Write};

use heaptrace_profile::Sampling;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::units::{bytes, count, duration};
use heaptrace_trace::tracer::{Scope, Status, Tracer};

use super::say;

/// The line that tells scripts that every call from now on is counted.
pub(crate) fn announcement(tracer: &Tracer, scope: &Scope) -> String {
    let options = tracer.options();
    let describe = |target: &heaptrace_trace::tracer::Target| {
        let details = std::iter::once(target.name.as_str()).chain(target.allocators.iter().copied());
        format!("{} ({})", target.pid, details.collect::<Vec<_>>().join(", "))
    };
    let whom = match scope {
        Scope::Host { cgroup, name } => {
            let named = name.iter().map(|name| format!(" named {}", name.display()));
            let within = cgroup.iter().map(|path| format!(" in {}", path.display()));
            format!("every process{}", named.chain(within).collect::<String>())
        }
        _ => {
            let is_named =
                |pid| !options.tree || !matches!(scope, Scope::Processes(pids) if !pids.contains(&pid));
            let (named, others): (Vec<_>, Vec<_>) =
                tracer.targets().iter().partition(|target| is_named(target.pid));
            let more = match scope {
                Scope::Processes(_) if options.tree => format!(" and its descendants ({} now)", others.len()),
                Scope::Processes(_) if options.follow_forks => {
                    " and the children that it starts from now on".into()
                }
                _ if options.follow_forks => " and its children".into(),
                _ => String::new(),
            };
            format!("pid {}{more}", named.into_iter().map(describe).collect::<Vec<_>>().join(", "))
        }
    };
    let what = match (options.measure(), options.track_free) {
        (Measure::AddressSpace, _) => "address space growth",
        (Measure::Pages, _) => "page faults",
        (Measure::Blocks, true) => "allocations and frees",
        (Measure::Blocks, false) => "allocations",
    };
    let mut line = format!("Tracing {what} of {whom}");
    match options.sampling {
        Some(Sampling::OnlyNth(n)) => line += &format!(", sampling 1 in {}", count(n)),
        Some(Sampling::SampleBytes(mean)) => line += &format!(", sampling once per {}", bytes(mean)),
        None => {}
    }
    if let Some(limit) = options.max_overhead {
        line += &format!(", with an overhead limit of {limit}% of a CPU");
    }
    if options.preload {
        line += ", through the preloaded library";
    } else if options.is_gated() {
        line += if scope.is_system_wide() { ". Their" } else { ". Its" };
        line += " allocator is patched until the trace ends";
    } else if scope.is_system_wide()
        && (options.measure() != Measure::Blocks || matches!(scope, Scope::Host { cgroup: None, name: None }))
    {
        line += ". This slows every process on the host";
    }
    line + "."
}

/// Shows notes as they arise and, on a terminal, a status line that it erases when dropped.
pub(crate) struct StatusLine {
    draws: bool,
    is_drawn: bool,
    notes_shown: usize,
    advised: bool,
    estimated: bool,
}

impl StatusLine {
    /// A launched command shares the terminal, so it gets no status line.
    pub fn new(tracer: &Tracer, scope: &Scope) -> Self {
        let is_terminal =
            std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let draws = is_terminal && !matches!(scope, Scope::Launched { .. });
        Self {
            draws,
            is_drawn: false,
            notes_shown: 0,
            advised: false,
            estimated: tracer.options().sampling.is_some(),
        }
    }

    pub fn show(&mut self, status: &Status) {
        for note in &status.notes[self.notes_shown..] {
            self.erase();
            say(note);
        }
        self.notes_shown = status.notes.len();
        if let Some(advice) = status.advice.filter(|_| !self.advised && self.draws) {
            self.erase();
            say(&format!("The trace costs about {:.0}% of a CPU. {advice}", status.overhead_percent));
            self.advised = true;
        }
        if self.draws && status.ended.is_none() && is_in_foreground() {
            let width =
                rustix::termios::tcgetwinsize(std::io::stderr()).map_or(0, |size| usize::from(size.ws_col));
            let line: String =
                self.line(status).chars().take(if width > 0 { width - 1 } else { 79 }).collect();
            let _ = write!(std::io::stderr(), "\r{line}\x1b[K");
            self.is_drawn = true;
        }
    }

    fn line(&self, status: &Status) -> String {
        let (totals, about) = (&status.totals, if self.estimated { "~" } else { "" });
        let mut parts = vec![duration(status.elapsed)];
        parts.extend((status.lost_events > 0).then(|| format!("LOST {} events", count(status.lost_events))));
        parts.push(match totals.live_bytes.zip(totals.live_count) {
            Some((live, blocks)) => format!("live {about}{} in {} blocks", bytes(live), count(blocks)),
            None => format!("allocated {about}{}", bytes(totals.alloc_bytes)),
        });
        parts.push(format!("{about}{} calls", count(totals.alloc_count)));
        parts.push(format!("cost {:.1}% of a CPU", status.overhead_percent));
        let away = status.limit.and_then(|limit| limit.seconds_away);
        parts.extend(
            away.map(|seconds| format!("memory limit in {}", heaptrace_report::ending::roughly(seconds))),
        );
        parts.join(" | ")
    }

    pub fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}

fn is_in_foreground() -> bool {
    rustix::termios::tcgetpgrp(std::io::stderr()).map_or(true, |group| group == rustix::process::getpgrp())
}
