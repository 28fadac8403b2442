//! Takes the census of a heap again if its old objects were moved meanwhile, as a full collection does.

use anyhow::Result;

use super::{Context, Heap, Options, OutOfTime, Outcome, take};
use crate::Progress;
use crate::bitmap::Marks;

const TRIES: usize = 6;
const MOST_OUTRUN: usize = 2;

pub(crate) trait MovingHeap: Heap {
    /// Settles which objects count as old, and has the reader watch the collector. With `is_still`, all of them do.
    fn begin(&mut self, context: &mut Context, is_still: bool);

    /// Old objects may have been moved since then.
    fn is_disturbed(&mut self, context: &mut Context) -> bool;
}

/// If it gives up, the outcome is that of the try that reached most, and says that it is outrun.
pub(crate) fn take_moving(
    heap: &mut impl MovingHeap,
    context: &mut Context,
    options: Options,
    progress: &Progress,
) -> Result<Outcome> {
    let (mut best, mut sizes, mut outrun) = (None::<Outcome>, Vec::new(), 0);
    for tries_left in (0..TRIES).rev() {
        // One that collects without rest, as just before it runs out of memory, has next to nothing left to move.
        let is_last = tries_left == 0 || outrun == MOST_OUTRUN;
        (context.changed, context.unread) = (0, 0);
        heap.begin(context, is_last);
        let outcome = match take(heap, context, options, Marks::default(), progress) {
            Err(error) if error.is::<OutOfTime>() && best.is_some() => break,
            outcome => outcome?,
        };
        // Two readings that lost their way do not lose the same amount.
        let size = outcome.collectable_bytes;
        let is_confirmed = sizes.iter().any(|it: &u64| it.abs_diff(size) <= size / 50);
        let is_largest = sizes.iter().all(|it| *it <= size + size / 50);
        if !outcome.is_outrun && !is_last && (!heap.is_disturbed(context) || (is_confirmed && is_largest)) {
            return Ok(outcome);
        }
        outrun += usize::from(outcome.is_outrun);
        sizes.extend((!outcome.is_outrun).then_some(size));
        best = Some(best.filter(|it| it.collectable_bytes > size).unwrap_or(outcome));
        if is_last {
            break;
        }
    }
    best.map(|it| Outcome { is_outrun: true, ..it }).ok_or(OutOfTime.into())
}
