//! What a trace says on stderr while it runs.

use std::io::{IsTerminal, Write};

use heaptrace_profile::Sampling;
use heaptrace_profile::units::{bytes, count, duration};
use heaptrace_trace::tracer::{CallSource, Children, Mode, Plan, Scope, Status, Target, Tracer};

use crate::say;

/// The line that tells scripts that every call from now on is counted.
pub fn announcement(tracer: &Tracer) -> String {
    let Plan { scope, mode, cost_limit, .. } = tracer.plan();
    let what = match mode {
        Mode::Growth(_) => "address space growth",
        Mode::Resident => "page faults",
        _ if mode.tracks_frees() => "allocations and frees",
        _ => "allocations",
    };
    let sampling = match mode.sampling() {
        Some(Sampling::OnlyNth(n)) => format!(", sampling 1 in {}", count(n)),
        Some(Sampling::SampleBytes(mean)) => format!(", sampling once per {}", bytes(mean)),
        None => String::new(),
    };
    let limit = cost_limit.at_once.map(|limit| format!(", with an overhead limit of {limit}% of a CPU"));
    let effect = match (mode, scope) {
        (Mode::Calls { source: CallSource::Library(_), .. }, _) => ", through the preloaded library",
        (_, Scope::Host { .. }) if mode.is_gated() => ". Their allocator is patched until the trace ends",
        _ if mode.is_gated() => ". Its allocator is patched until the trace ends",
        (Mode::Growth(_) | Mode::Resident, Scope::Host { .. })
        | (_, Scope::Host { cgroup: None, name: None }) => ". This slows every process on the host",
        _ => "",
    };
    format!(
        "Tracing {what} of {}{sampling}{}{effect}.",
        subject(scope, tracer.targets()),
        limit.unwrap_or_default()
    )
}

fn subject(scope: &Scope, targets: &[Target]) -> String {
    let mut named = targets.to_vec();
    let more = match (scope, scope.children()) {
        (Scope::Host { cgroup, name }, _) => {
            let named = name.iter().map(|name| format!(" named {}", name.display()));
            let within = cgroup.iter().map(|path| format!(" in {}", path.display()));
            return format!("every process{}", named.chain(within).collect::<String>());
        }
        (_, Children::None) => String::new(),
        (Scope::Launched { .. }, _) => " and its children".into(),
        (_, Children::New) => " and the children that it starts from now on".into(),
        (Scope::Processes(running), Children::All) => {
            named.retain(|target| running.pids.contains(&target.pid));
            format!(" and its descendants ({} now)", targets.len() - named.len())
        }
    };
    let describe = |target: &Target| {
        format!("{} ({})", target.pid, [&[target.name.as_str()], &target.allocators[..]].concat().join(", "))
    };
    format!("pid {}{more}", named.iter().map(describe).collect::<Vec<_>>().join(", "))
}

/// Shows notes as they arise and, on a terminal, a status line that it erases when dropped.
#[derive(Default)]
pub struct StatusLine {
    draws: bool,
    is_drawn: bool,
    notes_shown: usize,
    advised: bool,
    estimated: bool,
}

impl StatusLine {
    /// A launched command shares the terminal, so it gets no status line.
    pub fn new(plan: &Plan) -> Self {
        let is_terminal =
            std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let (draws, estimated) =
            (is_terminal && plan.scope.launched_pid().is_none(), plan.mode.sampling().is_some());
        Self { draws, estimated, ..Self::default() }
    }

    pub fn show(&mut self, status: &Status) {
        for note in &status.notes[self.notes_shown..] {
            self.erase();
            say(&heaptrace_report::notes::sentence(note));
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
