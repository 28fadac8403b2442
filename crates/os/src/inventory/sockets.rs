//! The states of sockets and pipes, and what waits in their queues.
//!
//! The kernel lists TCP and UDP sockets. It has no such list of queues for pipes and Unix sockets, so for a sample of those
//! heaptrace copies the descriptor for a moment. A network socket is never copied, since that would give it heaptrace's
//! traffic class.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use foldhash::HashSet;
use heaptrace_profile::service::{Incomplete, Queues, Sockets, growth};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::descriptors::{Descriptor, Descriptors};
use super::members::Members;
use crate::procfs::Proc;

/// About what the kernel's objects for one take: the socket or the pipe, its inode, its directory entry and its file.
const NETWORK_BYTES: u64 = 3400;
const LOCAL_BYTES: u64 = 2280;
/// Of the pipes of a service, and of its Unix sockets.
const SAMPLES: usize = 2048;
const MOST_ENTRIES: usize = 10;
const TCP_STATES: [&str; 11] = [
    "ESTABLISHED",
    "SYN_SENT",
    "SYN_RECV",
    "FIN_WAIT1",
    "FIN_WAIT2",
    "TIME_WAIT",
    "CLOSE",
    "CLOSE_WAIT",
    "LAST_ACK",
    "LISTEN",
    "CLOSING",
];

#[derive(Default)]
pub struct SocketTable {
    /// By pid and state: the bytes that they take, and the part of those that a cgroup counts as kernel memory.
    rows: BTreeMap<(u32, String), (Queues, u64, u64)>,
    pub incomplete: BTreeSet<Incomplete>,
}

impl SocketTable {
    pub fn read(open: &Descriptors, deadline: Instant) -> Self {
        let (mut table, mut listed, mut namespaces) = (Self::default(), HashSet::default(), BTreeSet::new());
        table.add_sampled(open.pipes.values().copied().collect(), |_| "pipe".into());
        for proc in
            BTreeSet::from_iter(open.sockets.values().map(|it| it.pid)).into_iter().filter_map(Proc::live)
        {
            let protocols = [("tcp", "TCP"), ("tcp6", "TCP"), ("udp", "UDP"), ("udp6", "UDP")];
            let is_new = namespaces.insert(proc.namespace("net"));
            for (name, protocol) in protocols.into_iter().filter(|_| is_new) {
                let Ok(file) = File::open(proc.path("net").join(name)) else { continue };
                for line in BufReader::new(file).lines().map_while(Result::ok).skip(1) {
                    if Instant::now() > deadline {
                        table.incomplete.insert(Incomplete::SocketStates);
                        break;
                    }
                    let Some((inode, state, queues)) = parse(&line) else { continue };
                    if let Some(descriptor) = open.sockets.get(&inode).filter(|_| listed.insert(inode)) {
                        let state = if protocol == "TCP" { format!("TCP {state}") } else { protocol.into() };
                        table.add(descriptor.pid, state, queues, NETWORK_BYTES, 0);
                    }
                }
            }
        }
        let rest = open.sockets.iter().filter(|(inode, _)| !listed.contains(*inode)).map(|(_, it)| *it);
        table.add_sampled(rest.collect(), protocol);
        for ((pid, _), (queues, bytes, kernel)) in &mut table.rows {
            let weight = open.weights.get(pid).unwrap_or(&1.0);
            for figure in
                [&mut queues.count, &mut queues.unread_bytes, &mut queues.unsent_bytes, bytes, kernel]
            {
                *figure = (*figure as f64 * weight).round() as u64;
            }
        }
        table
    }

    /// `each` is what one object takes, and `in_kernel` the part of the queues that counts as kernel memory.
    fn add(&mut self, pid: u32, state: String, more: Queues, each: u64, in_kernel: u64) {
        let (queues, bytes, kernel) = self.rows.entry((pid, state)).or_default();
        queues.count += more.count;
        queues.unread_bytes += more.unread_bytes;
        queues.unsent_bytes += more.unsent_bytes;
        *bytes += more.count * each + more.unread_bytes + more.unsent_bytes;
        *kernel += more.count * each + in_kernel;
    }

    /// One descriptor stands for each run of a process's. Its place moves from run to run, since ends come in pairs.
    fn add_sampled(&mut self, mut all: Vec<Descriptor>, kind: impl Fn(Descriptor) -> String) {
        all.sort_unstable_by_key(|it| (it.pid, it.fd));
        let length = all.len().div_ceil(SAMPLES).max(1);
        for (index, run) in all.chunk_by(|a, b| a.pid == b.pid).flat_map(|it| it.chunks(length)).enumerate() {
            let (sample, count) = (run[index % run.len()], run.len() as u64);
            let kind = kind(sample);
            let queued = match &*kind {
                "pipe" => queued(sample, libc::FIONREAD),
                // Whoever sends is charged, until the other end has read.
                "Unix" => queued(sample, libc::TIOCOUTQ),
                _ => Ok(0),
            };
            if matches!(queued, Err(Errno::PERM | Errno::NOSYS | Errno::ACCESS)) {
                self.incomplete.insert(Incomplete::Queues);
            }
            let unsent_bytes = queued.unwrap_or(0) * count;
            let each = if kind.starts_with("TCP") { NETWORK_BYTES } else { LOCAL_BYTES };
            self.add(sample.pid, kind, Queues { count, unread_bytes: 0, unsent_bytes }, each, unsent_bytes);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.rows.values().map(|(_, bytes, _)| bytes).sum()
    }

    pub fn kernel_bytes(&self) -> u64 {
        self.rows.values().map(|(.., kernel)| kernel).sum()
    }

    pub fn since(&self, first: &Self, members: &Members) -> Vec<Sockets> {
        let mut all = BTreeMap::<u32, Sockets>::new();
        for (at, table) in [first, self].into_iter().enumerate() {
            for ((pid, state), (queues, bytes, _)) in &table.rows {
                let sockets = all
                    .entry(*pid)
                    .or_insert_with(|| Sockets { owner: members.owner(*pid), ..Sockets::default() });
                sockets.count[at] += queues.count;
                sockets.bytes[at] += bytes;
                sockets.states.extend((at == 1).then(|| (state.clone(), *queues)));
            }
        }
        let mut all = Vec::from_iter(all.into_values().filter(|it| it.count[1] > 0));
        all.sort_by_key(|it| Reverse((growth(it.bytes) >> 14, it.bytes[1])));
        all.truncate(MOST_ENTRIES);
        all
    }
}

/// A line of `/proc/net/tcp` or its like gives the inode, the state and the queues.
fn parse(line: &str) -> Option<(u64, &'static str, Queues)> {
    let mut fields = line.split_ascii_whitespace().skip(3);
    let hex = |field: &str| u32::from_str_radix(field, 16).ok().map(u64::from);
    let state = *TCP_STATES.get((hex(fields.next()?)? as usize).checked_sub(1)?)?;
    let (unsent, unread) = fields.next()?.split_once(':')?;
    // A listener's figures are connections.
    let [unsent_bytes, unread_bytes] = if state == "LISTEN" { [0; 2] } else { [hex(unsent)?, hex(unread)?] };
    Some((fields.nth(4)?.parse().ok()?, state, Queues { count: 1, unread_bytes, unsent_bytes }))
}

/// Of a socket that is in none of those tables.
fn protocol(Descriptor { pid, fd }: Descriptor) -> String {
    let mut name = [0; 32];
    let length = rustix::fs::getxattr(Proc::of(pid).descriptor(fd), "system.sockprotoname", &mut name[..])
        .unwrap_or(0);
    match String::from_utf8_lossy(&name[..length]).trim_end_matches('\0') {
        "" => "other".into(),
        name if name.starts_with("UNIX") => "Unix".into(),
        name if name.starts_with("TCP") => "TCP unlisted".into(),
        name => name.trim_end_matches("v6").into(),
    }
}

fn queued(Descriptor { pid, fd }: Descriptor, request: libc::Ioctl) -> Result<u64, Errno> {
    let process = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    let copy: OwnedFd = pidfd_getfd(process, fd as i32, PidfdGetfdFlags::empty())?;
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests write one int, and change nothing in the file.
    unsafe { libc::ioctl(copy.as_raw_fd(), request, &raw mut bytes) };
    Ok(bytes.max(0) as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_gives_its_inode_state_and_queues() {
        let line = |state| {
            format!(
                "  1: 0100007F:1F90 0100007F:C350 {state} 00000010:00000400 00:00000000 00000000  33  0 5150 1 0 20 4 30 10 -1"
            )
        };
        let queues = Queues { count: 1, unread_bytes: 1024, unsent_bytes: 16 };
        assert_eq!(parse(&line("08")), Some((5150, "CLOSE_WAIT", queues)));
        assert_eq!(parse(&line("0A")), Some((5150, "LISTEN", Queues { count: 1, ..Queues::default() })));
        assert_eq!([parse(&line("00")), parse(&line("0D"))], [None; 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_short_line_gives_nothing(fields in prop::collection::vec("[0-9A-F:]{1,17}", 0..10)) {
            prop_assert_eq!(parse(&fields.join(" ")), None);
        }
    }
}
