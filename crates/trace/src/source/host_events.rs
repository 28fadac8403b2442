//! Records what the kernel reports for the whole host: the system calls that change an address space, or page faults.

use anyhow::Result;
use heaptrace_common::rule::Rule;
use heaptrace_profile::Note;

use super::bpf::Bpf;
use super::bpf::cost::time_system_call;
use super::{Control, Source};
use crate::recording::{Event, Feedback, Processes, SourceReport};

pub struct HostEvents(Bpf, Watched);

#[derive(Clone, Copy)]
pub enum Watched {
    SystemCalls,
    Faults,
}

/// What the event and the program's first steps add to a fault of any process. The benchmark `why` measures it.
const NS_PER_FAULT: f64 = 600.0;

impl HostEvents {
    pub fn new(bpf: Bpf, watched: Watched) -> Self {
        let needs_every_tracepoint = bpf.needs_every_tracepoint || matches!(watched, Watched::SystemCalls);
        Self(Bpf { needs_every_tracepoint, ..bpf }, watched)
    }

    fn attach(&mut self) -> Result<()> {
        let added = match self.1 {
            Watched::Faults => self.0.programs.watch_faults().map(|()| NS_PER_FAULT)?,
            Watched::SystemCalls => {
                let before = time_system_call();
                self.0.programs.watch_system_calls()?;
                // The difference is too small to trust when it comes out lower still.
                (time_system_call() - before).max(10.0)
            }
        };
        self.0.meter.prices.lock().into_iter().for_each(|mut prices| prices.system_call = added);
        Ok(())
    }
}

impl Feedback for HostEvents {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.0.rule(space, pc, find)
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note> {
        self.0.notify(event, processes)
    }
}

impl Source for HostEvents {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.0.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        let caveats = self.0.control(control, processes)?;
        if let Control::Attach(_) = control {
            self.attach()?;
        }
        Ok(caveats)
    }

    fn lost_events(&self) -> u64 {
        self.0.lost_events()
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.0.recent_cost(now_ns)
    }

    fn report(&self) -> SourceReport {
        self.0.report()
    }
}
