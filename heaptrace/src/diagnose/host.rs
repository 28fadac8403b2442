//! Ranks the services of a host by their cgroups' figures. It reads no process's memory.

use std::collections::BTreeMap;

use heaptrace_os::cgroup::Service;
use heaptrace_os::procfs;
use heaptrace_os::{process, resident};
use heaptrace_profile::Kind;
use heaptrace_profile::service::{Charge, Estimates, Summary};

use crate::args::target::Target;

/// The charges when each service was first seen, by the arguments that choose it.
#[derive(Default)]
pub struct Host(BTreeMap<String, Charge>);

impl Host {
    /// The most urgent first.
    pub fn rank(&mut self) -> Vec<Summary> {
        let services = Service::innermost();
        let mut all = Vec::new();
        let mut others = procfs::pids();
        for service in services {
            let target = Target::of_service(service);
            let Target::Service(service, Some(group)) = &target else { continue };
            let Some(figures) = group.figures() else { continue };
            others.retain(|pid| service.pids.binary_search(pid).is_err());
            all.push(Summary {
                name: target.name().unwrap_or_default(),
                target: target.arguments(),
                processes: service.pids.len() as u64,
                end: Charge::new(&figures, &Estimates::default()),
                kills: group.kills().unwrap_or(0),
                ..Summary::default()
            });
        }
        all.extend(others.into_iter().filter(|pid| *pid != std::process::id()).filter_map(of_process));
        let first = |it: &Summary| (it.target.clone(), self.0.get(&it.target).unwrap_or(&it.end).clone());
        self.0 = all.iter().map(first).collect();
        all.iter_mut().for_each(|it| it.start = self.0[&it.target].clone());
        Summary::sort(&mut all);
        all
    }
}

/// One that is in no memory cgroup has only its resident memory.
fn of_process(pid: u32) -> Option<Summary> {
    let (counters, name) = (resident::counters(pid)?, process::Status::read(pid).ok()?.name);
    let parts = [
        (Kind::Anonymous, counters.anonymous),
        (Kind::Files, counters.files),
        (Kind::Shared, counters.shared),
    ];
    let end = Charge {
        bytes: counters.bytes(),
        working_set_bytes: counters.bytes(),
        parts: parts.into(),
        ..Charge::default()
    };
    Some(Summary {
        name: format!("{name} (pid {pid})"),
        target: format!("-p {pid}"),
        processes: 1,
        end,
        ..Summary::default()
    })
}
