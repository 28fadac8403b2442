//! Arena statistics in place of a trace that cannot run.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use heaptrace_heap::arenas::{self, Options};
use heaptrace_os::memory::LiveProcess;
use heaptrace_report::arenas::Report;
use heaptrace_report::{Format, ReportOptions};
use heaptrace_trace::source::bpf::host;
use heaptrace_trace::tracer::{Scope, Unavailable};

use crate::reports::destination::Destination;
use crate::say;

/// Shows arena statistics if `error` says that no probe can run. The status is still a failure.
pub fn fall_back(error: anyhow::Error, scope: &Scope, report: &ReportOptions) -> Result<ExitCode> {
    let (Scope::Processes(running), true) = (scope, error.is::<Unavailable>()) else { return Err(error) };
    say(&format!("heaptrace: {error:#}"));
    // Whatever expects a profile must not get something else.
    let is_for_reading = report.format() == Format::Text && report.dump_file.is_none();
    let mut out = Destination::open(Some(Path::new(if is_for_reading { "stdout" } else { "stderr" })))?;
    for &pid in &running.pids {
        let read =
            |stop| arenas::of_process(&mut LiveProcess::open(pid)?, Options { stop, ..Options::default() });
        match read(true).or_else(|_| read(false)) {
            Ok(statistics) => {
                say(&format!(
                    "No trace was made. These are the arena statistics (heaptrace arenas -p {pid}):"
                ));
                let reading = Report::new(statistics, host::access());
                // The status must show the failure even if the reader has gone.
                if let Err(error) = out.write(|out| reading.write_text(false, false, out)) {
                    say(&format!("heaptrace: {error:#}"));
                }
            }
            Err(error) => {
                say(&format!("No trace was made, and there are no arena statistics either: {error:#}"))
            }
        }
    }
    Ok(ExitCode::FAILURE)
}
