//! The two sources that gates can pass their calls to.

use heaptrace_common::state::Config;

use super::patcher::{Outlet, Patcher};
use crate::recording::Process;
use crate::source::Source;
use crate::source::bpf::Bpf;
use crate::source::recorder::Recorder;
use crate::source::uprobes::calibrate;

pub trait Backend: Source {
    fn config(&self) -> &Config;

    /// The samples that were dropped because a gate had no room for their blocks.
    fn unkept_samples(&self) -> u64;

    /// What the gates themselves have cost so far.
    fn set_cost_in_targets(&mut self, nanoseconds: u64);

    /// The first processes have their gates.
    fn attached(&self, _: &mut Patcher) {}

    /// This one has its gates, for the code that it has now.
    fn patched(&self, _: &Process) {}
}

impl Backend for Bpf {
    fn config(&self) -> &Config {
        &self.config
    }

    fn unkept_samples(&self) -> u64 {
        self.programs.unkept_samples()
    }

    fn set_cost_in_targets(&mut self, nanoseconds: u64) {
        self.cost_in_targets_ns = nanoseconds;
    }

    fn attached(&self, patcher: &mut Patcher) {
        if let (Outlet::Probes(attacher), prices) = (patcher.outlet.clone(), self.meter.prices.clone()) {
            patcher.detacher.spawn(move || calibrate::measure_into(&attacher, &prices));
        }
    }
}

impl Backend for Recorder {
    fn config(&self) -> &Config {
        self.config()
    }

    fn unkept_samples(&self) -> u64 {
        self.unkept_samples()
    }

    fn set_cost_in_targets(&mut self, nanoseconds: u64) {
        self.cost_in_targets_ns = nanoseconds;
    }

    fn patched(&self, process: &Process) {
        self.shared.describe_runtime(process);
    }
}
