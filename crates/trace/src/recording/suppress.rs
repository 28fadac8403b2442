//! The peak without the suppressed stacks, which a profile's figures cannot give afterwards.
//!
//! Only names tell which stacks those are, and naming is slow unless many are named at once. So the sites' changes are
//! kept for a while, and then summed.

use heaptrace_binary::symbols::Symbolizer;
use heaptrace_profile::{Site, Suppressions};

use super::{Position, Process, Recording, frames};
use crate::ledger::Timeline;

const MOST_CHANGES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct PeakOfRest {
    rules: Suppressions,
    symbolizer: Symbolizer,
    /// By a site's label. Zero is that of the sites from before, which all count.
    is_suppressed: Vec<bool>,
    /// The stacks that have the next labels, back to back, and the length of each.
    positions: Vec<Position>,
    lengths: Vec<usize>,
    held: u64,
    pub bytes: u64,
}

impl PeakOfRest {
    /// For the site that was added last.
    pub fn add_site(&mut self, process: &mut Process) {
        let Some(path) = process.paths.last() else { return };
        Timeline::label(
            &mut process.ledger,
            process.paths.len(),
            (self.is_suppressed.len() + self.lengths.len()) as u32,
        );
        self.positions
            .extend(path.frames.iter().map(|position| process.positions[*position as usize].clone()));
        self.lengths.push(path.frames.len());
    }

    pub fn leaves_out(&self, label: u32) -> bool {
        self.is_suppressed.get(label as usize) == Some(&true)
    }
}

impl Recording {
    pub fn leave_out_of_peak(&mut self, rules: Suppressions) {
        let timeline = &mut self.ledger.timeline;
        let (held, bytes) = (timeline.held(), timeline.peak_bytes());
        timeline.changes = Some(Vec::new());
        self.peak_of_rest =
            Some(PeakOfRest { rules, is_suppressed: vec![false], held, bytes, ..Default::default() });
    }

    /// Sums the changes that are kept, if they are many or if the peak `is_wanted`.
    pub fn settle_peak(&mut self, is_wanted: bool) {
        let Some((peak, changes)) = self.peak_of_rest.as_mut().zip(self.ledger.timeline.changes.as_mut())
        else {
            return;
        };
        if !is_wanted && changes.len().max(peak.positions.len()) < MOST_CHANGES {
            return;
        }
        let mut named = frames::name(&std::mem::take(&mut peak.positions), &mut peak.symbolizer).into_iter();
        for length in peak.lengths.drain(..) {
            let frames = named.by_ref().take(length).flatten().collect();
            peak.is_suppressed.push(peak.rules.matches(&Site { frames, ..Site::default() }));
        }
        for (label, bytes) in changes.drain(..) {
            if !peak.leaves_out(label) {
                peak.held = peak.held.saturating_add_signed(bytes);
                peak.bytes = peak.bytes.max(peak.held);
            }
        }
    }
}
