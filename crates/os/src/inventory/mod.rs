//! What some processes and their cgroup hold besides resident memory: children, sockets and files. Each search has a limit.

mod cached;
mod descriptors;
mod files;
mod members;
mod sockets;
mod walk;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use heaptrace_profile::diagnosis::MUCH;
use heaptrace_profile::service::{Cgroup, Charge, Estimates, Figures, Incomplete, Service, growth};
use heaptrace_profile::{Kind, MemoryHistory};

use self::descriptors::Descriptors;
use self::files::FileSearch;
use self::members::Members;
use self::sockets::SocketTable;
use crate::cgroup::Group;
use crate::procfs::{Proc, number_after};

/// For each of the searches of one reading.
const LIMIT: Duration = Duration::from_secs(3);
/// Less growth of a part is not worth a search for its files.
const WORTH_SEARCHING: u64 = 2 << 20;

/// Follows a service from a first reading to its latest.
pub struct Inventory {
    group: Option<Group>,
    /// heaptrace is charged to that cgroup too.
    is_inside: bool,
    first: Reading,
    /// The descriptors of the first reading were.
    was_sampled: bool,
    estimates: Estimates,
    /// The charge at the latest reading.
    read_at: u64,
    files: FileSearch,
    begun: Instant,
    pub service: Service,
}

#[derive(Default)]
struct Reading {
    members: Members,
    sockets: SocketTable,
}

impl Inventory {
    /// `cgroup` has the group's path.
    pub fn start(pids: &[u32], cgroup: Option<(Group, String)>) -> Self {
        let (group, path) = cgroup.unzip();
        let own = crate::cgroup::Groups::around(std::process::id()).all;
        let mut inventory = Self {
            is_inside: group.as_ref().is_some_and(|group| own.iter().any(|it| it.id == group.id)),
            files: FileSearch::new(group.as_ref().map(Group::ids).unwrap_or_default(), SystemTime::now()),
            group,
            first: Reading::default(),
            was_sampled: false,
            estimates: Estimates::default(),
            read_at: 0,
            begun: Instant::now(),
            service: Service::default(),
        };
        let (reading, descriptors) = inventory.take(pids);
        if let Some(start) = inventory.charge() {
            inventory.files.remember(&descriptors.files);
            inventory.read_at = start.bytes;
            let (version, mut history) =
                (inventory.group.as_ref().map_or(0, Group::version), MemoryHistory::default());
            history.add(0, start.parts.clone());
            let (path, end) = (path.unwrap_or_default(), start.clone());
            inventory.service.cgroup =
                Some(Cgroup { path, version, start, end, history, ..Cgroup::default() });
        }
        inventory.was_sampled = !descriptors.weights.is_empty();
        inventory.first = reading;
        inventory
    }

    fn take(&mut self, pids: &[u32]) -> (Reading, Descriptors) {
        let members = Members::read(pids, Instant::now() + LIMIT);
        let descriptors = Descriptors::read(&members, self.group.is_some(), Instant::now() + LIMIT);
        let sockets = SocketTable::read(&descriptors, Instant::now() + LIMIT);
        if self.group.is_some() {
            self.estimates =
                Estimates { sockets: sockets.kernel_bytes(), ..members.estimates(Instant::now() + LIMIT) };
        }
        (Reading { members, sockets }, descriptors)
    }

    /// As it stands now, with the estimates of the latest reading.
    pub fn charge(&self) -> Option<Charge> {
        let figures: Figures = self.group.as_ref()?.figures()?;
        let own = if self.is_inside { own_bytes() } else { [0; 2] };
        Some(Charge::new(&figures, &Estimates { own, ..self.estimates }))
    }

    /// Makes it the charge at the end.
    pub fn record(&mut self, charge: Charge) {
        if let Some(cgroup) = &mut self.service.cgroup {
            cgroup.history.add(self.begun.elapsed().as_millis() as u64, charge.parts.clone());
            cgroup.end = charge;
        }
    }

    /// The charge has grown since the latest reading, by much and by a quarter of all its growth.
    pub fn has_grown(&self) -> bool {
        let is_much =
            |it: &Cgroup| growth([self.read_at, it.end.bytes]) >= WORTH_SEARCHING.max(growth(it.total()) / 4);
        self.service.cgroup.as_ref().is_some_and(is_much)
    }

    /// Reads everything again. Nothing changes unless `is_valid` still holds afterwards.
    pub fn read(&mut self, pids: &[u32], is_last: bool, is_valid: impl FnOnce() -> bool) {
        let (now, descriptors) = self.take(pids);
        let mut service = Service {
            sockets: now.sockets.since(&self.first.sockets, &now.members),
            socket_bytes: [&self.first, &now].map(|it| it.sockets.bytes()),
            processes: now.members.programs_since(&self.first.members),
            threads: now.members.threads_since(&self.first.members),
            ..self.service.clone()
        };
        let mut incomplete =
            BTreeSet::from_iter(descriptors.incomplete().chain(now.sockets.incomplete.clone()));
        incomplete.extend(self.was_sampled.then_some(Incomplete::SampledDescriptors));
        let charge = self.charge();
        if let Some((cgroup, end)) = service.cgroup.as_mut().zip(charge.as_ref()) {
            [cgroup.reader, cgroup.writer] = now.members.busiest_since(&self.first.members);
            cgroup.page_tables = now.members.largest_page_tables();
            for (kind, found) in [(Kind::Tmpfs, &mut cgroup.tmpfs), (Kind::PageCache, &mut cgroup.page_cache)]
            {
                let grown =
                    Some(growth([cgroup.start.of(kind), end.of(kind)])).filter(|it| *it >= WORTH_SEARCHING);
                if grown.is_some() || (is_last && end.of(kind) >= MUCH.max(end.bytes / 10)) {
                    let wanted =
                        files::Wanted { kind, bytes: end.of(kind), grown, is_inside: self.is_inside };
                    *found = self.files.find(&wanted, &descriptors, &now.members, &mut incomplete);
                }
            }
        }
        service.incomplete = incomplete.into_iter().collect();
        if is_valid() {
            self.service = service;
            self.read_at = charge.as_ref().map_or(0, |it| it.bytes);
            charge.into_iter().for_each(|charge| self.record(charge));
        }
    }
}

/// heaptrace's anonymous memory, and its BPF maps and programs.
fn own_bytes() -> [u64; 2] {
    let own = Proc::own();
    let is_bpf = |fd: &u32| own.descriptor_starts_with(*fd, "anon_inode:bpf");
    let maps = own.descriptors().into_iter().flatten().filter(is_bpf);
    let info = BTreeSet::from_iter(maps.map(|fd| own.descriptor_info(fd)));
    [
        own.status().map_or(0, |it| it.sizes.anonymous),
        info.iter().filter_map(|it| number_after(it, "memlock:")).sum(),
    ]
}
