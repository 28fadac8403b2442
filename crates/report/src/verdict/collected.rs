//! What the heap of Go, of a JVM or of V8 adds to a verdict.

use heaptrace_profile::diagnosis::{Course, Diagnosis};
use heaptrace_profile::explanation::Explanation;
use heaptrace_profile::holders::{Holdings, Leader, Runtime};
use heaptrace_profile::units::bytes;
use heaptrace_profile::{Heap, Kind, Note, Profile, Site, Totals};

use super::Evidence;
use super::causes::{self, Found};
use super::summary::hourly;
use super::variables::Naming;
use crate::collector;
use crate::holders::{finding, outrun, since_base};
use crate::kinds::own_tool;

/// Growth since a base is an answer from this size on. Requests that are under way have as much.
const LEAST_SINCE_BASE: u64 = 256 << 10;

impl<'a> Evidence<'a> {
    pub(super) fn is_collected_heap(&self, kind: Kind) -> bool {
        kind == Kind::RuntimeHeap && matches!(self.heap(), Some(Heap::Go | Heap::Java | Heap::V8))
    }

    /// Its objects have been read.
    pub(super) fn is_read(&self, heap: Heap) -> bool {
        let heap = if heap == Heap::Metaspace { Heap::Java } else { heap };
        heap == Heap::Python
            || self
                .holdings
                .and_then(|it| it.collector.as_ref())
                .is_some_and(|it| it.heap == heap && it.live_bytes > 0)
    }

    /// `None` unless such a heap is the answer.
    pub(super) fn naming_in_collected(
        &self,
        holdings: &'a Holdings,
        diagnosis: &Diagnosis,
    ) -> Option<Naming<'a>> {
        let (collector, base) =
            (holdings.collector.as_ref().filter(|it| self.is_read(it.heap))?, holdings.reading.base.as_ref());
        let is_of_loaders = self.heap() == Some(Heap::Metaspace) && !collector.loaders.is_empty();
        let leads = diagnosis.parts.first().is_some_and(|(kind, grown)| {
            // A leak into pages that were resident already can dwarf what has grown beside it. One that is
            // only as large may be that very growth, as when buffers leak.
            let is_dwarfed = base.is_some()
                && diagnosis.course == Course::Grows
                && holdings.live_growth() / 2 > *grown as i64;
            self.is_collected_heap(*kind) || is_dwarfed || (*kind == Kind::RuntimeHeap && is_of_loaders)
        });
        // A reading that was outrun can show growth that is none, or hide some.
        if let Some(outrun) = outrun(holdings, true).filter(|_| leads || diagnosis.course != Course::Grows) {
            let step = format!(
                "The runtime's own tool can tell: {}",
                own_tool(collector.heap, self.largest(Kind::RuntimeHeap).0)
            );
            return Some(Naming { before: Some(outrun), steps: vec![step], ..Naming::default() });
        }
        let growth = match diagnosis.course {
            _ if self.has_base => {
                let grown = holdings.reading.resident_bytes.saturating_sub(base?.resident_bytes);
                holdings.explain_growth(grown, LEAST_SINCE_BASE)
            }
            Course::Grows if !leads => return naming_of_buffers(holdings, diagnosis),
            Course::Grows => {
                base.and(holdings.explain_growth(self.memory.growth_of(Kind::RuntimeHeap), diagnosis.least))
            }
            _ => base.and(holdings.explain_growth(0, diagnosis.least)),
        };
        let is_quiet = diagnosis.course != Course::Grows && diagnosis.counts.is_empty() && !self.has_base;
        let is_large = is_quiet && collector.resident_bytes() >= (self.memory.total()[1] / 3).max(8 << 20);
        let size = holdings
            .explain_size()
            .filter(|it| is_large && (diagnosis.course == Course::Steady || *it != Explanation::LiveData));
        if base.is_none() && diagnosis.course == Course::Grows {
            return self.naming_from_one_reading(holdings);
        }
        let (explanation, by_growth) = (growth.or(size)?, growth.is_some());
        let mut sentences =
            collector::explanation(holdings, explanation, by_growth, finding(holdings, by_growth))?;
        // A small leak can stand beside a heap that is still filling with garbage.
        let rest =
            self.memory.growth_of(Kind::RuntimeHeap).saturating_sub(holdings.live_growth().max(0) as u64);
        if by_growth
            && !self.has_base
            && rest > 3 * holdings.live_growth().max(0) as u64
            && !matches!(explanation, Explanation::NotLive(_))
            && !is_of_loaders
        {
            sentences += &format!(" The other {} of the growth is garbage or free.", bytes(rest));
        }
        let mut steps = collector::steps(collector, explanation);
        let is_garbage = collector.heap != Heap::Go && matches!(explanation, Explanation::NotLive(_));
        if is_garbage && by_growth && !self.has_base {
            sentences += &format!(
                " A leak of under {} would not show in this watch.",
                hourly(diagnosis.least, self.elapsed)
            );
            steps.extend(self.steps_for_base());
        } else if collector.heap != Heap::Go && !is_garbage {
            steps.push(format!(
                "See all that it holds, by type: heaptrace objects -p {}",
                self.largest(Kind::RuntimeHeap).0
            ));
        }
        let (kind, found, line) = match explanation {
            Explanation::Goroutines(_) => (Some(Kind::Goroutines), Vec::new(), None),
            Explanation::NotLive(kind) => (Some(kind), Vec::new(), None),
            Explanation::LiveData => {
                let (leader, amount) = holdings.leader(by_growth)?;
                // The other flows tell of malloc's blocks.
                let Leader::Holder(holder) = leader else { return None };
                (holder.runtime != Runtime::Native).then_some(())?;
                let is_held = |site: &Site| site.held_by.as_ref() == Some(&holder.path);
                // A short watch may have too few samples of the growth.
                let recent = by_growth
                    .then(|| self.sampled(is_held, true))
                    .filter(|(_, all)| *all >= amount.figure(true) / 3);
                let (what, figure) = if recent.is_some() {
                    ("that", amount.figure(true))
                } else {
                    ("what it holds", amount.bytes)
                };
                let (own, all) = recent.unwrap_or_else(|| self.sampled(is_held, false));
                let line =
                    own.first().map(|Found { cause, .. }| match cause.bytes >= (all / 2).max(figure / 3) {
                        true => format!(" Most of {what} was allocated by {}.", cause.caller),
                        false => format!(
                            " About {} of {what} was allocated by {}.",
                            bytes(cause.bytes),
                            cause.caller
                        ),
                    });
                (by_growth.then_some(Kind::RuntimeHeap), own, line)
            }
        };
        let (first, rest) = sentences.split_at(sentences.find(". ").map_or(sentences.len(), |at| at + 1));
        let sentences = format!("{first}{}{rest}", line.unwrap_or_default());
        Some(Naming {
            before: Some(if self.has_base {
                since_base(&holdings.reading, Some(lowercase(&sentences)))
            } else {
                sentences
            }),
            kind,
            is_by_growth: by_growth && (!is_garbage || self.has_base),
            grown: match holdings.leader(true) {
                Some((Leader::Holder(holder), _))
                    if kind == Some(Kind::RuntimeHeap) && collector.heap != Heap::Go =>
                {
                    Some(holder)
                }
                _ => None,
            },
            steps,
            found,
            ..Naming::default()
        })
    }

    /// As when the process has ended during the watch.
    fn naming_from_one_reading(&self, holdings: &Holdings) -> Option<Naming<'a>> {
        let (found, all) = self.sampled(|_| true, true);
        let line = found.first().filter(|it| it.cause.bytes >= all / 3).map(|Found { cause, .. }| {
            format!(
                "By Go's last samples, about {} more was allocated by {} and still live. ",
                bytes(cause.bytes),
                cause.caller
            )
        });
        let (resident, largest) =
            (bytes(holdings.reading.resident_bytes), finding(holdings, false)?.replace(" is ", " was "));
        let before = format!(
            "{}Its variables could be read only once, at {resident} resident, when {largest}",
            line.unwrap_or_default()
        );
        Some(Naming { before: Some(before), found, ..Naming::default() })
    }

    /// The largest callers among the `wanted` sites of the runtime's samples, and the bytes of all those sites.
    fn sampled(&self, wanted: impl Fn(&Site) -> bool, by_growth: bool) -> (Vec<Found>, u64) {
        let Some(samples) = self.samples else { return (Vec::new(), 0) };
        let figures = |site: &Site| {
            let live_bytes =
                if by_growth { Some(site.change?.live_bytes?.max(0) as u64) } else { site.totals.live_bytes };
            Some(Site { totals: Totals { live_bytes, ..site.totals }, change: None, ..site.clone() })
        };
        let sites = samples.sites.iter().filter(|site| wanted(site)).filter_map(figures).collect();
        let (mut found, all) =
            causes::of(&Profile { sites, ..samples.header() }, Kind::RuntimeHeap, |_| true);
        found.retain(|it| it.cause.bytes >= all / 20);
        (found, all)
    }

    /// The step that leads to the lines of Go's heap, if there is one.
    pub(super) fn step_for_go(&self, pid: u32) -> Option<String> {
        self.samples?.notes.iter().find_map(|note| match note {
            Note::GoSamples { is_from_start: true, .. } => Some(format!("See the whole stacks: heaptrace -p {pid} --track-free")),
            Note::GoSamplingOff { .. } => Some(format!(
                "See the lines that allocate, by turning Go's sampling on for a while: heaptrace why -p {pid} --fast"
            )),
            _ => None,
        })
    }
}

/// A direct buffer's memory comes from malloc, and goes back only when the collector finds its small object.
fn naming_of_buffers<'a>(holdings: &Holdings, diagnosis: &Diagnosis) -> Option<Naming<'a>> {
    let (_, grown) = diagnosis.parts.first().filter(|(kind, _)| *kind == Kind::InUse)?;
    let unused = holdings.unused_buffer_bytes();
    let is_answer = unused >= grown / 4 * 3 && holdings.live_growth() < (grown / 4) as i64;
    is_answer.then(|| Naming {
        before: Some(format!(
            "The growth is garbage, not a leak: {} is in direct buffers that are no longer used, and wait for the collector.",
            bytes(unused)
        )),
        kind: Some(Kind::Garbage),
        is_by_growth: true,
        steps: vec!["For a collection at a lower size, set -XX:MaxDirectMemorySize. It is as large as -Xmx by default.".into()],
        ..Naming::default()
    })
}

fn lowercase(sentence: &str) -> String {
    let first = sentence.floor_char_boundary(1);
    sentence[..first].to_lowercase() + &sentence[first..]
}
