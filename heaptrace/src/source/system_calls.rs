//! Records the system calls that change the address space.

use anyhow::Result;
use heaptrace_common::rule::Rule;

use super::bpf::Bpf;
use super::bpf::cost::time_system_call;
use super::{Control, Source};
use crate::caveat::Caveat;
use crate::recording::{Event, Feedback, Processes, SourceReport};

pub struct SystemCalls(Bpf);

impl SystemCalls {
    pub fn new(bpf: Bpf) -> Self {
        Self(Bpf { needs_every_tracepoint: true, ..bpf })
    }

    fn attach(&mut self) -> Result<()> {
        let before = time_system_call();
        self.0.programs.watch_system_calls()?;
        // The difference is too small to trust when it comes out lower still.
        let added = (time_system_call() - before).max(10.0);
        self.0.meter.prices.lock().into_iter().for_each(|mut prices| prices.system_call = added);
        Ok(())
    }
}

impl Feedback for SystemCalls {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        self.0.rule(space, pc, find)
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Caveat> {
        self.0.notify(event, processes)
    }
}

impl Source for SystemCalls {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        self.0.follow(pid)
    }

    fn control(&mut self, control: Control<'_>, processes: &Processes) -> Result<Vec<Caveat>> {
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
