//! The settings and the figures of Go's collector, as the process has them now.

use heaptrace_os::cgroup::Groups;
use heaptrace_os::process::Status;
use heaptrace_profile::collector::Collector;
use heaptrace_profile::holders::Holdings;

use super::process::Process;
use super::word;
use crate::reader::Reader;

pub(super) struct Controller {
    percent: i32,
    limit: i64,
    goal_at: u64,
    /// The address of the count of bytes that the last collection marked.
    pub marked_at: u64,
}

impl Process {
    /// `runtime.gcController` has no descriptor. It starts with GOGC, GOMEMLIMIT, and the least goal, which is 4 MiB at
    /// a GOGC of 100.
    pub(super) fn controller(&self, reader: &mut Reader) -> Option<Controller> {
        let (start, percent, limit) =
            self.image.variables(&["runtime.gcinit", "runtime.gcControllerCommit"]).find_map(|start| {
                let percent = i32::from_le_bytes(reader.array(start)?);
                let (limit, least) = (word(reader, start + 8)?.cast_signed(), word(reader, start + 16)?);
                (limit > 0 && least == (4u64 << 20).wrapping_mul(i64::from(percent) as u64) / 100)
                    .then_some((start, percent, limit))
            })?;
        // The bytes that were marked come ten words after the goal.
        let goal_at = start + 8 * [13, 6, 9][(self.image.program.minor as usize - 19).min(2)];
        Some(Controller { percent, limit, goal_at, marked_at: goal_at + 80 })
    }

    pub(super) fn collector(
        &self,
        reader: &mut Reader,
        holdings: &Holdings,
        all_bytes: u64,
    ) -> Option<Collector> {
        let Controller { percent, limit, goal_at, marked_at } = self.controller(reader)?;
        let (goal, marked) = (word(reader, goal_at)?, word(reader, marked_at)?);
        let (memory, limit) = (reader.memory, (limit < i64::MAX).then_some(limit as u64));
        let (garbage_bytes, live_bytes) =
            (holdings.garbage.bytes, all_bytes.saturating_sub(holdings.garbage.bytes));
        let pid = memory.pid().filter(|_| reader.is_live);
        let touched = self.spans.arenas().filter(|_| pid.is_some()).flat_map(|arena| memory.touched(arena));
        // A page that was only read is present, and no memory.
        let anonymous =
            pid.and_then(|pid| Status::read(pid).ok()).map_or(0, |it| it.sizes.anonymous + it.sizes.swapped);
        let resident = touched.map(|run| run.end - run.start).sum::<u64>().min(anonymous);
        Some(Collector {
            live_bytes,
            garbage_bytes,
            free_bytes: resident.saturating_sub(live_bytes + garbage_bytes),
            untouched_bytes: pid.map_or(0, |_| (live_bytes + garbage_bytes).saturating_sub(resident)),
            marked_bytes: marked,
            goal_bytes: (percent >= 0).then_some(goal).into_iter().chain(limit).min(),
            gogc: percent.try_into().ok(),
            gomemlimit: limit,
            cgroup_limit: pid.and_then(|pid| Groups::around(pid).tightest()).map(|it| it.limit),
            ..Collector::default()
        })
    }
}
