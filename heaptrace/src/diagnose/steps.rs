//! What to do next about each kind of memory. A step is offered only in a form that can work here.

use heaptrace_heap::glibc::{self, Part, own_statistics};
use heaptrace_heap::inspect::Reading;
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Access, Kind};

use super::causes::Found;
use super::verdict::Evidence;

impl Evidence<'_> {
    pub(super) fn steps(&self, kind: Kind, found: Option<&Found>) -> Vec<String> {
        let (pid, reading) = self.largest(kind);
        let of_allocator = |part| {
            let statistics = reading.and_then(|it| it.statistics.as_ref());
            statistics.map(|it| glibc::steps(part, it, self.access)).unwrap_or_default()
        };
        let tree = if self.end.len() > 1 { " --tree" } else { "" };
        let stacks = found
            .map(|_| self.access.step("See the whole stacks", &format!("-p {} --resident{tree}", self.pid)));
        let step = |text: &str| std::iter::once(text.to_owned()).chain(stacks.clone()).collect();
        match kind {
            Kind::InUse => self.steps_for_blocks(found),
            Kind::HeldFree => of_allocator(Part::HeldFree),
            Kind::Stacks => [of_allocator(Part::Stacks), Vec::from_iter(stacks)].concat(),
            Kind::RuntimeHeap => Vec::from_iter(
                self.heap().map(|(pid, heap)| heap.step(pid, self.memory.growth_of(kind), self.access)),
            ),
            Kind::Mapped => step(
                &self.access.step("See who maps it, if the mappings are new", &format!("-p {pid} --growth")),
            ),
            Kind::Shared => step(
                "It stays until its last mapping, descriptor and name are gone: see ipcs -m and /dev/shm.",
            ),
            Kind::CopyOnWrite => step(
                "The copies last until one side of the fork ends: end it sooner, or write less to older memory (in Python, gc.freeze()).",
            ),
            Kind::Reclaimable => {
                step("Nothing needs doing: the kernel takes these pages when memory is short.")
            }
            Kind::Files => step(&self.fate_of_files()),
            Kind::Steady | Kind::Sockets | Kind::Kernel | Kind::Processes | Kind::Swap => Vec::new(),
        }
    }

    /// It needs only the right to ptrace, which reading the allocator has shown.
    pub(super) fn objects(&self) -> Option<String> {
        let (pid, reading) = self.largest(Kind::InUse);
        let has_glibc = !reading?.statistics.as_ref()?.arenas.is_empty();
        has_glibc.then(|| glibc::objects_step(pid))
    }

    fn steps_for_blocks(&self, found: Option<&Found>) -> Vec<String> {
        let ((pid, reading), objects) = (self.largest(Kind::InUse), self.objects());
        let can_probe = *self.access == Access::Granted;
        let mut steps = Vec::from_iter(objects.clone().filter(|_| !can_probe));
        let whole_stacks =
            |access: &Access| access.step("See the whole stacks", &format!("-p {pid} --track-free"));
        if !can_probe && self.blocks.is_some() {
            // The preloaded library waits in it.
            steps.push(whole_stacks(&Access::Granted));
        } else {
            steps.extend(found.is_none_or(|it| it.cause.first_touch).then(|| {
                let purpose = "See who keeps it, with a small patch in the process";
                self.access.step(purpose, &format!("why -p {} --fast", self.pid))
            }));
            steps.push(match objects {
                Some(_) => self.access.step(
                    "Tell a leak from a cache (this pauses it)",
                    &format!("-p {pid} --track-free --check-leaks"),
                ),
                None => whole_stacks(self.access),
            });
        }
        let own = reading.filter(|it| !it.has_allocator).and_then(Reading::allocator);
        steps.extend(own.and_then(|name| {
            Some(format!("The statistics of {name} tell in use from free: {}", own_statistics(name)?))
        }));
        steps
    }

    /// The bytes of files that are locked, and of those others that have no copy on a disk.
    pub(super) fn kept_files(&self) -> Option<[u64; 2]> {
        let mappings = self.largest(Kind::Files).1?.mappings.as_ref()?;
        Some([mappings.locked_files, mappings.files_in_memory + mappings.program_data])
    }

    fn fate_of_files(&self) -> String {
        let noticeable = (self.memory.of(Kind::Files)[1] / 10).max(1 << 20);
        match self.kept_files() {
            Some([locked, _]) if locked >= noticeable => glibc::locked_step(locked),
            Some([_, unbacked]) if unbacked >= noticeable => format!(
                "Of the mapped files, {} is in tmpfs or is programs' written data, which the kernel cannot drop.",
                bytes(unbacked)
            ),
            Some(_) => "The kernel drops a file's pages when memory is short, so this causes no kill.".into(),
            None => "The kernel drops a file's pages when memory is short, unless they are locked.".into(),
        }
    }
}
