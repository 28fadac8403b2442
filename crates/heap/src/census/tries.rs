//! Takes the census of a heap again if its old objects were moved meanwhile.

use anyhow::Result;

use super::{Context, Heap, Options, OutOfTime, Outcome, take};
use crate::Progress;
use crate::bitmap::Marks;

const TRIES: usize = 6;
const MOST_OUTRUN: usize = 2;
/// Of the readings that take no notice of the collector.
const BLIND_TRIES: usize = 3;

pub(crate) trait MovingHeap: Heap {
    /// Settles which objects count as old, and has the reader watch the collector. With `is_blind` all do, and it does not.
    fn begin(&mut self, context: &mut Context, is_blind: bool);

    /// What has happened to the old objects since then.
    fn disturbance(&mut self, context: &mut Context) -> Disturbance;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Disturbance {
    None,
    /// Some were moved. It is a matter of chance whether the reading has lost anything by that.
    Some,
    /// Any may have been moved to where another was.
    All,
}

/// If no reading can be trusted, the outcome is the one that agrees best with the others, and says that it is outrun.
pub(crate) fn take_moving(
    heap: &mut impl MovingHeap,
    context: &mut Context,
    options: Options,
    progress: &Progress,
) -> Result<Outcome> {
    let mut once = |is_blind| {
        (context.changed, context.unread) = (0, 0);
        heap.begin(context, is_blind);
        take(heap, context, options, Marks::default(), progress).map(|it| (it, heap.disturbance(context)))
    };
    let (mut doubtful, mut outrun) = (Vec::<Outcome>::new(), 0);
    for _ in 0..TRIES {
        let (outcome, disturbance) = match once(false) {
            Err(error) if error.is::<OutOfTime>() && !doubtful.is_empty() => return most_likely(doubtful),
            result => result?,
        };
        // A few lost references can lead to much, but then hardly to the same twice. Many lose a like share each time.
        let objects = outcome.types.iter().map(|it| it.tally.count).sum::<u64>();
        let is_confirmed = || {
            outcome.holdings.reading.changed_count <= objects / 500
                && doubtful.iter().any(|it| !it.is_outrun && distance(it, &outcome) == 0)
        };
        match disturbance {
            _ if outcome.is_outrun => outrun += 1,
            Disturbance::None => return Ok(outcome),
            Disturbance::Some if is_confirmed() => return Ok(outcome),
            _ => {}
        }
        doubtful.extend((disturbance != Disturbance::All).then_some(outcome));
        if outrun == MOST_OUTRUN {
            break;
        }
    }
    // One that collects without rest, as just before it runs out of memory, has next to nothing left to move.
    for _ in doubtful.iter().filter(|it| !it.is_outrun).count()..BLIND_TRIES {
        match once(true) {
            Err(error) if error.is::<OutOfTime>() => break,
            result => doubtful.push(result?.0),
        }
    }
    most_likely(doubtful)
}

/// By how many bytes the holders differ, beyond what a running program explains.
fn distance(a: &Outcome, b: &Outcome) -> u64 {
    let noise = a.collectable_bytes.max(b.collectable_bytes) / 200;
    let one_way = |a: &Outcome, b: &Outcome| {
        let large = a.holdings.holders.iter().filter(|it| it.amount.bytes > noise);
        let differences = large.map(|holder| {
            let other =
                b.holdings.holders.iter().find(|it| it.path == holder.path).map_or(0, |it| it.amount.bytes);
            holder.amount.bytes.saturating_sub(other).saturating_sub(noise.max(holder.amount.bytes / 40))
        });
        differences.sum::<u64>()
    };
    one_way(a, b) + one_way(b, a)
}

/// Among those that have reached nearly the most.
fn most_likely(mut all: Vec<Outcome>) -> Result<Outcome> {
    let most = all.iter().map(|it| it.collectable_bytes).max().unwrap_or(0);
    let candidates = (0..all.len()).filter(|it| all[*it].collectable_bytes >= most / 4 * 3);
    let best = candidates.min_by_key(|at| all.iter().map(|it| distance(it, &all[*at])).sum::<u64>());
    Ok(Outcome { is_outrun: true, ..all.swap_remove(best.ok_or(OutOfTime)?) })
}
