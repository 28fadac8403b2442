//! What the parts of a service beyond its resident memory add to a verdict.

use heaptrace_profile::service::{
    Cgroup, Files, Incomplete, KernelPart, Owner, Population, Queues, Service, Sockets, growth,
};
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Kind, Profile};

use crate::kinds::Named;

/// What a directory entry takes.
const ENTRY_BYTES: u64 = 192;

/// The sentences on one part, and what to do about it.
#[derive(Default)]
pub(super) struct Finding {
    pub sentences: Vec<String>,
    pub steps: Vec<String>,
}

/// `amount` is the part's growth or its size.
pub(super) fn finding(service: &Service, kind: Kind, amount: u64, by_growth: bool) -> Finding {
    let lead = format!("{}{}", bytes(amount), if by_growth { " more" } else { "" });
    match (kind, &service.cgroup) {
        (Kind::Sockets, _) => sockets(service, &lead, by_growth),
        (Kind::PageCache, Some(cgroup)) => page_cache(cgroup, &lead, amount, by_growth),
        (Kind::Tmpfs, Some(cgroup)) => tmpfs(cgroup, &lead, amount, by_growth),
        (Kind::Kernel, Some(cgroup)) => kernel(cgroup, &lead, amount, by_growth),
        (Kind::Anonymous, _) => Finding {
            sentences: vec![format!("{lead} is memory of processes in its cgroup that the watch did not read.")],
            steps: vec!["See which service or process has it: heaptrace why".into()],
        },
        _ => Finding {
            sentences: vec![format!("{lead} is charged to the cgroup, and the kernel does not say for what.")],
            steps: vec!["That can be huge pages, or pages that are on their way to swap: see the cgroup's memory.stat.".into()],
        },
    }
}

pub(super) fn owner(Owner { pid, name }: &Owner) -> String {
    format!("{name} (pid {pid})")
}

/// `/var/log/app.log, which app (pid 7) writes`.
pub(super) fn describe(files: &Files) -> String {
    let (about, deleted) = (
        if files.is_estimate { "about " } else { "" },
        files.is_deleted && !files.path.starts_with("memfd:"),
    );
    let what = match (files.count, deleted, &*files.path) {
        (1, false, path) => path.into(),
        (1, true, path) => format!("the deleted file {path}"),
        (many, _, "") => format!("{} memfds or deleted files", count(many)),
        (many, _, path) if !path.ends_with('/') => format!("{path} ({about}{} of them)", count(many)),
        (many, _, path) => {
            format!("{about}{} {}files in {path}", count(many), if deleted { "deleted " } else { "" })
        }
    };
    let user = match (files.writers.first(), files.readers.first()) {
        (Some(writer), _) if !files.is_deleted && files.path.starts_with('/') => {
            format!(", which {} writes", owner(writer))
        }
        (Some(user), _) | (_, Some(user)) => format!(", which {} has open", owner(user)),
        _ => String::new(),
    };
    what + &user
}

/// It ends a sentence on `amount` bytes.
fn of_files(files: &[Files], amount: u64, by_growth: bool) -> String {
    let part = |it: &Files| {
        let about = if it.is_size {
            "up to "
        } else if it.is_estimate {
            "about "
        } else {
            ""
        };
        format!("{about}{} is {}", bytes(it.figure(by_growth)), describe(it))
    };
    let mut large = files.iter().filter(|it| it.figure(by_growth) >= amount / 10).take(2);
    match (large.next(), large.next()) {
        (None, _) => {
            let found = files
                .first()
                .filter(|it| it.figure(by_growth) >= 1 << 20)
                .map(|it| format!("; of the rest, {}", part(it)));
            format!(", and heaptrace could not find most of the files{}", found.unwrap_or_default())
        }
        (Some(only), None) if only.figure(by_growth) >= amount / 10 * 8 && !only.is_size => {
            format!(": {}", describe(only))
        }
        (Some(first), second) => format!(
            "; of that, {}{}",
            part(first),
            second.map(|it| format!(", and {}", part(it))).unwrap_or_default()
        ),
    }
}

fn page_cache(cgroup: &Cgroup, lead: &str, amount: u64, by_growth: bool) -> Finding {
    let (end, files) = (&cgroup.end, &cgroup.page_cache);
    let mut sentences = vec![format!("{lead} is page cache{}.", of_files(files, amount, by_growth))];
    let is_open = files.first().is_some_and(|it| !it.writers.is_empty() || !it.readers.is_empty());
    let transfers = [(&cgroup.writer, "written"), (&cgroup.reader, "read")].into_iter();
    let busiest =
        transfers.filter_map(|(it, verb)| Some((it.as_ref()?, verb))).max_by_key(|((_, bytes), _)| *bytes);
    if let Some(((who, moved), verb)) = busiest.filter(|((_, moved), _)| !is_open && *moved >= amount / 4) {
        sentences.push(format!("Meanwhile {} and its children have {verb} {}.", owner(who), bytes(*moved)));
    }
    let all = end.of(Kind::PageCache).saturating_add(end.of(Kind::Files));
    sentences.push(match (end.unevictable_cache_bytes > all / 4, end.dirty_bytes > all / 4) {
        (true, _) => format!(
            "The kernel cannot take back {} of the cache, which is locked or in ramfs.",
            bytes(end.unevictable_cache_bytes)
        ),
        (_, true) => format!(
            "The kernel can take it back, once it has written {} of it to disk.",
            bytes(end.dirty_bytes.min(all))
        ),
        _ => "The kernel takes it back when memory is short, so it causes no kill.".into(),
    });
    sentences.push(format!(
        "The working set that Kubernetes shows is {}, and includes {} of the cache.",
        bytes(end.working_set_bytes),
        bytes(end.active_cache_bytes)
    ));
    let step = "The page cache needs no remedy. To keep it out of the cgroup's figures, have the program call \
                posix_fadvise(POSIX_FADV_DONTNEED).";
    Finding {
        sentences,
        steps: Vec::from_iter((end.unevictable_cache_bytes <= all / 4).then(|| step.into())),
    }
}

fn tmpfs(cgroup: &Cgroup, lead: &str, amount: u64, by_growth: bool) -> Finding {
    let first = cgroup.tmpfs.first();
    let step = match first.filter(|it| it.is_deleted).and_then(|it| it.writers.first().or(it.readers.first())) {
        Some(user) => format!("A file with no name lasts until it is closed. Look for what is never closed: ls -l /proc/{}/fd", user.pid),
        None if first.is_none_or(|it| it.figure(by_growth) < amount / 10) => {
            "It may be shared memory whose pages nothing maps at present. As root, heaptrace can tell: see also ipcs -m.".into()
        }
        None if first.is_some_and(|it| !it.path.starts_with('/')) => "A segment lasts until it is removed. List them: ipcs -m".into(),
        None => "Files in tmpfs outlast the process that wrote them. Have the program remove them, or write them to a disk.".into(),
    };
    let sentences = vec![
        format!("{lead} is in tmpfs{}.", of_files(&cgroup.tmpfs, amount, by_growth)),
        "Without swap, the kernel cannot take that back.".into(),
    ];
    Finding { sentences, steps: vec![step] }
}

/// `200 pipes with 1.0 MiB unread`.
pub(super) fn state((name, queues): (&String, &Queues)) -> String {
    let plural = if queues.count == 1 { "" } else { "s" };
    let what = match name.split_once(' ') {
        _ if name == "pipe" => format!("pipe{plural}"),
        Some((protocol, state)) if state.starts_with(char::is_uppercase) => {
            format!("{protocol} socket{plural} in {state}")
        }
        Some((protocol, state)) => format!("{state} {protocol} socket{plural}"),
        None => format!("{name} socket{plural}"),
    };
    let queued = [
        (queues.unread_bytes, "that it has not read"),
        (queues.unsent_bytes, "that the other end has not taken"),
    ];
    let (most, whose) = queued.into_iter().max().unwrap_or_default();
    let queue = (most >= 64 << 10).then(|| format!(", with {} {whose}", bytes(most)));
    format!("{} {what}{}", count(queues.count), queue.unwrap_or_default())
}

/// The state that takes most memory.
fn main_state(sockets: &Sockets) -> Option<(&String, &Queues)> {
    let weight = |it: &Queues| {
        it.count.saturating_mul(3000).saturating_add(it.unread_bytes).saturating_add(it.unsent_bytes)
    };
    sockets.states.iter().max_by_key(|(_, it)| weight(it))
}

/// `app (pid 7) has 200 TCP sockets in CLOSE_WAIT`, and the step that fits.
pub(super) fn who_has_sockets(service: &Service) -> Option<(String, String)> {
    let sockets = service.sockets.first()?;
    let (name, queues) = main_state(sockets)?;
    let (pid, waiting) = (sockets.owner.pid, queues.unread_bytes.max(queues.unsent_bytes));
    let step = match waiting > queues.count.saturating_mul(4096) {
        _ if name.ends_with("CLOSE_WAIT") => {
            "In CLOSE_WAIT the other end has hung up. Look for the code that never closes its end.".into()
        }
        true if queues.unread_bytes == waiting => {
            "The program reads more slowly than data arrives. Look for a reader that is stuck.".into()
        }
        true => "The other ends do not read. Look for a reader that is stuck, or a write with no time limit."
            .into(),
        false => format!("Look for what is never closed: ls -l /proc/{pid}/fd"),
    };
    Some((format!("{} has {}", owner(&sockets.owner), state((name, queues))), step))
}

fn sockets(service: &Service, lead: &str, by_growth: bool) -> Finding {
    let (who, step) = who_has_sockets(service).unzip();
    let mut sentences = vec![format!(
        "{lead} is in sockets and pipes{}.",
        who.map(|it| format!(": {it}")).unwrap_or_default()
    )];
    let figure = |ends: [u64; 2]| if by_growth { growth(ends) } else { ends[1] };
    let is_uncharged =
        |it: &Cgroup| it.version == 1 && figure(it.of(Kind::Sockets)) < figure(service.socket_bytes) / 2;
    if service.cgroup.as_ref().is_some_and(is_uncharged) {
        sentences.push(
            "A cgroup of version 1 is not charged for those queues, so they count against the host.".into(),
        );
    }
    Finding { sentences, steps: Vec::from_iter(step) }
}

fn kernel(cgroup: &Cgroup, lead: &str, amount: u64, by_growth: bool) -> Finding {
    let figure = |ends: [u64; 2]| if by_growth { growth(ends) } else { ends[1] };
    let of = |part| figure([&cgroup.start, &cgroup.end].map(|it| it.kernel.get(&part).copied().unwrap_or(0)));
    let [entries, missing] =
        [0, 1].map(|at| figure([&cgroup.start, &cgroup.end].map(|it| it.host_entries[at])));
    let parts = [KernelPart::Other, KernelPart::DirectoryEntries, KernelPart::PageTables, KernelPart::Stacks];
    let largest = parts.into_iter().max_by_key(|it| of(*it)).unwrap_or(KernelPart::Other);
    // Version 1 does not tell slab apart, but the host counts its directory entries.
    let seems_entries =
        cgroup.version == 1 && entries.saturating_mul(ENTRY_BYTES) >= amount / if by_growth { 8 } else { 2 };
    let (what, cause, step) = match largest {
        KernelPart::PageTables => (
            format!("page tables{}", cgroup.page_tables.as_ref().map(|(who, size)| format!(", of which {} has {}", owner(who), bytes(*size))).unwrap_or_default()),
            "The usual cause is memory that many processes map, or a large mapping that is touched here and there. The kernel cannot take them back.".into(),
            "Use huge pages for large shared memory, or fewer processes, or unmap what is no longer used.",
        ),
        KernelPart::Stacks => ("the stacks of threads".into(), "Each thread has one.".into(), "Look for threads that never end."),
        KernelPart::Other if !seems_entries => (
            "slab that the kernel does not name".into(),
            "The usual causes are open descriptors, files in tmpfs, mappings, epoll or inotify watches, and BPF maps.".into(),
            "See which of the kernel's caches grows: slabtop",
        ),
        _ => (
            format!("directory entries and inodes{}", if largest == KernelPart::Other { ", to judge by the host's count of those" } else { "" }),
            format!(
                "The usual cause is a program that {}. The kernel takes them back when memory is short, but for those of open files and of tmpfs.",
                if missing > entries / 2 { "looks up ever new names of files that do not exist" } else { "makes or looks at very many files" }
            ),
            "To see the names that it looks up, run strace -f -e trace=%file on it for a moment. That slows it.",
        ),
    };
    Finding {
        sentences: vec![format!("{lead} is the kernel's own memory, mostly {what}."), cause],
        steps: vec![step.into()],
    }
}

/// `what` is `processes` or `threads`.
pub(super) fn population(population: &Population, what: &str) -> Finding {
    let Population { name, started_by, count: [start, end], zombies, .. } = population;
    let course = match population.gain() {
        0 => format!("There are {} {what} of {name}", count(*end)),
        _ => format!("The {what} of {name} went from {} to {}", count(*start), count(*end)),
    };
    let course = if what == "threads" { course.replace(" threads of ", " threads named ") } else { course };
    let (starter, step) = match started_by {
        Some(parent) if what == "threads" => (
            format!(", in {}", owner(parent)),
            format!("Look for threads that never end: ls /proc/{}/task", parent.pid),
        ),
        Some(parent) if *zombies > end / 2 => (
            format!("; they have ended, and {} has not waited for them", owner(parent)),
            "Have the parent wait for its children. In a container, run an init as pid 1.".into(),
        ),
        Some(parent) => (
            format!(", and {} starts them", owner(parent)),
            format!(
                "Look for a limit on workers, or for children that never end: ps -o pid,etime,comm --ppid {}",
                parent.pid
            ),
        ),
        None => (
            "; what started them has ended, or is outside the service".into(),
            "Look for what starts them, such as a timer or a health check.".into(),
        ),
    };
    Finding { sentences: vec![format!("{course}{starter}.")], steps: vec![step] }
}

pub(super) fn omission(incomplete: &Incomplete) -> String {
    match incomplete {
        Incomplete::Files { kind, seen } => {
            format!("The search for the files in {} was cut short after {} of them, so others may hold more.", kind.meaning(), count(*seen))
        }
        Incomplete::Directories { count: many } => format!("{} directories may not be listed, so their files are missing.", count(*many)),
        Incomplete::Descriptors { processes } => {
            format!("The open files and sockets of {} are missing, since listing them needs their user or CAP_SYS_PTRACE.", crate::words::processes(*processes))
        }
        Incomplete::SampledDescriptors => "Only a sample of its descriptors was looked at, so the figures of sockets are estimates, and an open file may be missing.".into(),
        Incomplete::SocketStates => "The list of sockets was cut short, so some have no state and no queues.".into(),
        Incomplete::Queues => "What waits in pipes and Unix sockets counts as the kernel's own memory; reading it needs CAP_SYS_PTRACE.".into(),
        Incomplete::Cgroup => "It has no memory cgroup that heaptrace can see, so page cache, tmpfs and the kernel's memory are missing.".into(),
    }
}

/// `is_latest` says that the report is of the run that goes on.
pub fn add_restarts(profile: &mut Profile, restarts: u64, is_latest: bool) {
    let was_killed = profile.endings.iter().any(|it| it.out_of_memory);
    let Some(verdict) = profile.verdict.as_mut().filter(|_| restarts > 0) else { return };
    let times = if restarts == 1 { "once".into() } else { format!("{} times", count(restarts)) };
    let run = match (was_killed, is_latest) {
        (true, _) => "the last run that ended in a kill",
        (_, true) => "its latest run",
        _ => "the run in which it grew most",
    };
    verdict.summary += &format!(" The service started again {times} during the watch, and this is {run}.");
    verdict.service.restarts = restarts;
}
