//! What to do next about each kind of memory. A step is offered only in a form that can work here.

use heaptrace_profile::arenas::{Jemalloc, Statistics, own_statistics};
use heaptrace_profile::reading::{Known, Reading};
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Access, Cause, Heap, Kind};

use super::{Evidence, has_unread_jemalloc};
use crate::kinds::{Named, own_tool, tool};

/// glibc keeps up to 40 MiB of the stacks of joined threads, and a stack is usually 8 MiB.
const CACHED_STACKS: u64 = 5;

/// A next step that is a trace with these arguments, or else why there can be none.
fn trace_step(access: &Access, purpose: &str, arguments: &str) -> String {
    match access {
        Access::Granted => format!("{purpose}: heaptrace {arguments}"),
        Access::BySudo => format!("{purpose}: sudo heaptrace {arguments}"),
        Access::Denied(reason) => format!("A trace would tell more, but {reason}."),
    }
}

impl Evidence<'_> {
    pub(crate) fn steps(&self, kind: Kind, cause: Option<&Cause>) -> Vec<String> {
        let (pid, Some(reading)) = self.largest(kind) else { return Vec::new() };
        let step = match kind {
            Kind::InUse => return self.steps_for_blocks(pid, reading, cause),
            Kind::Mapped if has_unread_jemalloc(reading) => {
                return self.steps_for_blocks(pid, reading, cause);
            }
            Kind::Reclaimable if !self.is_allocators_free(kind) => {
                "Nothing needs doing: the kernel takes these pages when memory is short.".into()
            }
            Kind::HeldFree | Kind::Reclaimable => {
                return reading.statistics.iter().flat_map(|it| for_free_memory(it)).collect();
            }
            Kind::RuntimeHeap if self.is_collected_heap(kind) && self.has_objects(kind) => {
                return Vec::from_iter(self.step_for_go(pid));
            }
            Kind::RuntimeHeap => {
                return Vec::from_iter(self.heap().map(|heap| self.step_for_heap(pid, heap)));
            }
            Kind::Steady
            | Kind::Sockets
            | Kind::Kernel
            | Kind::Processes
            | Kind::Swap
            | Kind::Goroutines
            | Kind::PageCache
            | Kind::Tmpfs
            | Kind::Anonymous
            | Kind::Heaptrace
            | Kind::Unexplained => return Vec::new(),
            Kind::Garbage => {
                "Look for a gc.disable() or a high gc.set_threshold(). Call gc.collect() now and then, or \
                 break the cycles."
                    .into()
            }
            Kind::Stacks => match reading.split.ended_stacks as u64 {
                ended if ended > CACHED_STACKS.max(reading.threads) => format!(
                    "Look for threads that are never joined or detached: {ended} have ended and left their stacks."
                ),
                _ => format!("Look for threads that never end: there are {}.", reading.threads),
            },
            Kind::Mapped => trace_step(
                self.access,
                "See who maps it, if the mappings are new",
                &format!("-p {pid} --growth"),
            ),
            Kind::Shared => {
                "It stays until its last mapping, descriptor and name are gone: see ipcs -m and /dev/shm."
                    .into()
            }
            Kind::CopyOnWrite => {
                "The copies last until one side of the fork ends: end it sooner, or write less to older \
                 memory (in Python, gc.freeze())."
                    .into()
            }
            Kind::Files => self.fate_of_files(),
        };
        let untraced = (kind == Kind::Mapped && self.pages.is_none()).then_some("See who touches it");
        let tree = if self.end.len() > 1 { " --tree" } else { "" };
        let trace = |purpose| trace_step(self.access, purpose, &format!("-p {} --resident{tree}", self.pid));
        [step].into_iter().chain(cause.map(|_| "See the whole stacks").or(untraced).map(trace)).collect()
    }

    /// The allocator holds it free. jemalloc's muzzy pages are reclaimable as well.
    pub(crate) fn is_allocators_free(&self, kind: Kind) -> bool {
        let jemalloc = self.largest(kind).1.and_then(|it| it.statistics.as_ref()?.jemalloc.as_ref());
        let [_, _, muzzy, _] = jemalloc.map(|it| it.free_resident_bytes).unwrap_or_default();
        kind == Kind::HeldFree || (kind == Kind::Reclaimable && muzzy > self.memory.of(kind)[1] / 2)
    }

    /// It needs only the right to ptrace, which reading the allocator has shown.
    pub(crate) fn objects(&self) -> Option<String> {
        let (pid, reading) = self.largest(Kind::InUse);
        let statistics = reading?.statistics.as_ref()?;
        let has_glibc = !statistics.arenas.is_empty() && !statistics.has_unread_jemalloc;
        has_glibc.then(|| format!("See what the blocks are (this pauses it): heaptrace objects -p {pid}"))
    }

    /// Where it needs no probes, `--fast` takes no more than the right that reading the allocator has shown.
    fn access_to_patch(&self, reading: &Reading) -> &Access {
        if cfg!(target_arch = "x86_64") && reading.known >= Known::Malloc {
            &Access::Granted
        } else {
            self.access
        }
    }

    fn steps_for_blocks(&self, pid: u32, reading: &Reading, cause: Option<&Cause>) -> Vec<String> {
        let (objects, can_probe) = (self.objects(), *self.access == Access::Granted);
        let mut steps = Vec::from_iter(objects.clone().filter(|_| !can_probe));
        let trace = format!("-p {pid} --track-free");
        if !can_probe && self.blocks.is_some() {
            // Otherwise the preloaded library waits in it.
            let flag = if self.is_patched { " --fast" } else { "" };
            steps.push(trace_step(&Access::Granted, "See the whole stacks", &(trace + flag)));
        } else {
            if cause.is_none_or(|cause| cause.first_touch) {
                let purpose = "See who keeps it, with a small patch in the process";
                steps.push(trace_step(
                    self.access_to_patch(reading),
                    purpose,
                    &format!("why {} --fast", self.target),
                ));
            }
            steps.push(match objects {
                Some(_) => trace_step(
                    self.access,
                    "Tell a leak from a cache (this pauses it)",
                    &(trace + " --check-leaks"),
                ),
                None => trace_step(self.access, "See the whole stacks", &trace),
            });
        }
        let unread =
            reading.allocator.filter(|_| reading.known < Known::Malloc || has_unread_jemalloc(reading));
        if let Some((name, how)) = unread.zip(unread.and_then(own_statistics)) {
            steps.push(format!("The statistics of {name} tell in use from free: {how}"));
        }
        steps
    }

    fn step_for_heap(&self, pid: u32, heap: Heap) -> String {
        let (purpose, growth) =
            (format!("See what fills {}", heap.meaning()), self.memory.growth_of(Kind::RuntimeHeap));
        if heap != Heap::Python {
            return format!(
                "{purpose}: {}",
                if self.holdings.is_some() { own_tool(heap, pid) } else { tool(heap, pid) }
            );
        }
        // At the default rate, a trace of the same length would have too few samples of slow growth.
        let rate = match (growth / (64 * 1024)).next_power_of_two() {
            kib @ ..256 if growth > 0 => format!(" --sample-bytes {}k", kib.max(4)),
            _ => String::new(),
        };
        let purpose = purpose + ", with a small patch in the process";
        let access = self.end.get(&pid).map_or(self.access, |reading| self.access_to_patch(reading));
        trace_step(access, &purpose, &format!("-p {pid} --track-free --fast{rate}"))
    }

    pub(super) fn step_for_count(&self, kind: Kind) -> String {
        let count = |reading: Option<&Reading>| reading.and_then(|it| it.count(kind)).unwrap_or(0);
        let gain = |pid: &&u32| count(self.end.get(pid)).saturating_sub(count(self.first.get(pid)));
        let pid = self.end.keys().max_by_key(gain).unwrap_or(&self.pid);
        match kind {
            Kind::Sockets | Kind::Kernel => format!(
                "Each open descriptor holds memory in the kernel. Look for what is never closed: ls -l /proc/{pid}/fd"
            ),
            Kind::Stacks => format!("Look for threads that never end: ls /proc/{pid}/task"),
            Kind::Processes => "Look for children that never end.".into(),
            _ => trace_step(self.access, "See who allocates it", &format!("-p {} --track-free", self.pid)),
        }
    }

    fn fate_of_files(&self) -> String {
        let noticeable = (self.memory.of(Kind::Files)[1] / 10).max(1 << 20);
        match self.kept_files() {
            Some([locked, _]) if locked >= noticeable => format!(
                "{} of it is locked (mlock), so the kernel cannot drop it: lock less, or allow for it.",
                bytes(locked)
            ),
            Some([_, unbacked]) if unbacked >= noticeable => format!(
                "Of the mapped files, {} is in tmpfs or is programs' written data, which the kernel cannot drop.",
                bytes(unbacked)
            ),
            Some(_) => "The kernel drops a file's pages when memory is short, so this causes no kill.".into(),
            None => "The kernel drops a file's pages when memory is short, unless they are locked.".into(),
        }
    }
}

fn for_free_memory(statistics: &Statistics) -> Vec<String> {
    if let Some(jemalloc) = &statistics.jemalloc {
        return for_jemalloc(jemalloc, &statistics.command);
    }
    let mut steps = vec![match statistics.resident.as_ref().map(|it| (it, bytes(it.trimmable_bytes))) {
        Some((split, size)) if split.trimmable_bytes >= split.held_free_bytes / 4 => {
            format!("Have the program call malloc_trim(0): it would give back about {size}.")
        }
        Some((split, size)) if split.is_heap_locked() => format!(
            "malloc_trim(0) would give back only about {size}, since the heap is locked (mlock). malloc will reuse it."
        ),
        Some((_, size)) => format!(
            "malloc_trim(0) would give back only about {size}: the rest shares its pages with blocks in use, or is in \
             a thread's cache or arena top. malloc will reuse it."
        ),
        None => {
            "Have the program call malloc_trim(0), which gives back the whole pages in free chunks.".into()
        }
    }];
    let free = statistics.arenas.iter().map(|it| it.free_resident_bytes.unwrap_or(it.free_bytes));
    let arenas = free.len();
    if arenas > 2 && free.clone().fold(0, u64::saturating_add) / 2 > free.max().unwrap_or(0) {
        steps.push(format!(
            "It is spread over {arenas} arenas, which cannot lend to one another: restart with MALLOC_ARENA_MAX=2."
        ));
    }
    steps
}

/// What would give its free memory back, the most effective first.
fn for_jemalloc(jemalloc: &Jemalloc, command: &str) -> Vec<String> {
    let [waste, dirty, muzzy, _] = jemalloc.free_resident_bytes;
    let program = command.split(' ').next().unwrap_or_default();
    let start_with = |setting: &str| match &jemalloc.settings_variable {
        Some(variable) => format!("start it with {variable}={setting}"),
        None => format!("start it with {setting} in MALLOC_CONF, whose name may have a prefix in this build"),
    };
    // redis starts and stops the background threads by its own setting, whatever the environment says.
    let (defragment, purge) = match program.contains("redis") || program.contains("valkey") {
        true => (
            "CONFIG SET activedefrag yes moves the rest together, if the build has it, and takes CPU time from \
             requests; else restart",
            "send MEMORY PURGE, during which requests wait, or CONFIG SET jemalloc-bg-thread yes".into(),
        ),
        false => (
            "jemalloc reuses them for blocks of the same size, and only a restart gives them back",
            format!("call mallctl(\"arena.4096.purge\"), or {}", start_with("background_thread:true")),
        ),
    };
    let drop_muzzy = start_with("muzzy_decay_ms:0");
    let mut steps = vec![
        (waste, format!("free slots in slabs that still have blocks in use: {defragment}")),
        (dirty, format!("dirty pages, which an idle jemalloc keeps: {purge}")),
        (muzzy, format!("muzzy pages, which the kernel can take: to drop them at once, {drop_muzzy}")),
    ];
    steps.retain(|(size, _)| *size > (waste + dirty + muzzy) / 10);
    steps.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
    steps.into_iter().map(|(size, step)| format!("{} is {step}.", bytes(size))).collect()
}
