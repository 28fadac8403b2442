//! The verdict when resident memory grew little or not at all: what was measured, and what a watch so short can miss.

use std::cmp::Reverse;
use std::time::Duration;

use heaptrace_profile::units::bytes;
use heaptrace_profile::{Kind, MemoryPoint, Metric, Verdict};
use heaptrace_report::summary::{signed, time};

use super::causes::{self, Found};
use super::counts::Count;
use super::verdict::{Evidence, NOTICEABLE, by};

/// From this much on, free memory that is most of a steady process is the answer.
const MUCH_FREE: u64 = 8 << 20;
/// The probes' own work adds nothing to these, so a small rise is the program's.
const OWN_KINDS: [Kind; 5] = [Kind::Stacks, Kind::Shared, Kind::Mapped, Kind::RuntimeHeap, Kind::InUse];

/// It rose between three or more readings, also in the second half of the watch, and fell between none.
fn keeps_rising(readings: &[MemoryPoint], kind: Kind) -> bool {
    const LEAST_RISES: usize = 3;
    let half = readings.last().map_or(0, |last| last.at_ms / 2);
    let rises = || readings.array_windows().filter(|[from, to]| to.of(kind) > from.of(kind));
    readings.is_sorted_by_key(|it| it.of(kind))
        && rises().count() >= LEAST_RISES
        && rises().any(|[_, to]| to.at_ms > half)
}

impl Evidence<'_> {
    pub(super) fn quiet(&self) -> Verdict {
        let (grown, slow, largest) = (self.grown_counts(), self.slow_growth(), self.largest_kinds());
        let is_free =
            largest.first().is_some_and(|&(kind, size)| kind == Kind::HeldFree && size >= MUCH_FREE);
        let parts: Vec<String> = largest
            .iter()
            .map(|(kind, size)| format!("{} is {}", bytes(*size), self.meaning(*kind)))
            .collect();
        let contents = format!("{}.", parts.join(", and "));
        let mut verdict = self.plain(if is_free { Kind::HeldFree } else { Kind::Steady });
        let (mut sentences, steps) = (Vec::new(), &mut verdict.next_steps);
        if let Some(first) = grown.first() {
            verdict.kind = first.kind;
            let changes: Vec<String> = grown.iter().map(Count::change).collect();
            sentences.push(format!("Its {}.", changes.join(", and its ")));
            steps.extend(grown.iter().map(|it| self.step_for(it)));
        }
        if let Some((kind, found)) = slow {
            let amount = self.memory.growth_of(kind).max(found.first().map_or(0, |it| it.cause.bytes));
            sentences.push(format!(
                "It grows slowly, by {}: {} more is {}{}.",
                hourly(amount, self.elapsed),
                bytes(amount),
                self.meaning(kind),
                found.first().map(|it| by(it, amount)).unwrap_or_default()
            ));
            steps.extend(self.steps(kind, found.first()));
            verdict.kind = grown.first().map_or(kind, |it| it.kind);
            verdict.bytes_per_second = self.per_second(self.memory.growth());
            verdict.causes = found.into_iter().map(|it| it.cause).collect();
        } else if !grown.is_empty() {
            sentences.push(format!("In resident memory, {}", self.blind_spot()));
        } else {
            let measured = format!("{}, and {}", self.measured(), self.blind_spot());
            sentences =
                if is_free { vec![contents, measured] } else { vec![measured, format!("Now {contents}")] };
            for &(kind, _) in largest.iter().filter(|(_, size)| *size >= MUCH_FREE) {
                steps.extend(match (kind, self.objects()) {
                    (Kind::InUse, Some(objects)) => vec![objects],
                    (Kind::InUse, None) if !self.memory.unsplit => Vec::new(),
                    _ => self.steps(kind, None),
                });
            }
        }
        steps.extend(self.longer_watch());
        Verdict { summary: sentences.join(" "), ..verdict }
    }

    /// The two largest, if they are much of the whole.
    fn largest_kinds(&self) -> Vec<(Kind, u64)> {
        let mut kinds: Vec<(Kind, u64)> = self.memory.end.iter().map(|(kind, size)| (*kind, *size)).collect();
        kinds.sort_by_key(|(_, size)| Reverse(*size));
        kinds.truncate(2);
        kinds.retain(|(_, size)| *size >= self.memory.total()[1] / 9);
        kinds
    }

    /// A kind that rose from reading to reading, or blocks of a site that still grows.
    fn slow_growth(&self) -> Option<(Kind, Vec<Found>)> {
        let (mut sites, _) =
            self.blocks.map(|blocks| causes::of(blocks, Kind::InUse, |_| true)).unwrap_or_default();
        // New blocks that take the place of older ones look like growth to a trace that began later.
        let is_net =
            |it: &Found| self.memory.unsplit || self.memory.growth_of(Kind::InUse) >= it.cause.bytes / 2;
        sites.retain(|it| it.is_growing && is_net(it));
        let is_rising =
            |kind: &Kind| keeps_rising(self.readings, *kind) || (*kind == Kind::InUse && !sites.is_empty());
        let kind = OWN_KINDS.into_iter().filter(is_rising).max_by_key(|kind| self.memory.growth_of(*kind))?;
        if kind != Kind::InUse {
            let amount = self.memory.growth_of(kind);
            sites = self.causes(kind, amount);
            sites.retain(|it| it.cause.bytes >= amount / 4);
        }
        Some((kind, sites))
    }

    /// The start of a sentence.
    fn measured(&self) -> String {
        let change = |[start, end]: [u64; 2]| end as i64 - start as i64;
        let [start, end] = self.memory.total();
        let state = match self.memory.start.keys().min_by_key(|kind| change(self.memory.of(**kind))) {
            Some(kind) if start.saturating_sub(end) > NOTICEABLE.max(start / 50) => {
                format!("It shrank, mostly in {}", kind.meaning())
            }
            _ => "No growth stood out".into(),
        };
        let heap = if self.memory.unsplit { "heap" } else { "heap in use" };
        let mut figures =
            vec![format!("{heap} {}", signed(Metric::LiveBytes, change(self.memory.of(Kind::InUse))))];
        let counts = self.counts();
        for (kind, name) in [(Kind::Sockets, "sockets"), (Kind::Stacks, "threads")] {
            figures.push(match counts.iter().find(|it| it.kind == kind) {
                Some(count) => format!("{name} {:+}", change([count.start, count.end])),
                None => format!("{name} not counted"),
            });
        }
        format!("{state} ({})", figures.join(", "))
    }

    /// The end of a sentence.
    fn blind_spot(&self) -> String {
        format!(
            "a watch of {} can miss growth under {}, or growth that comes in bursts.",
            time(self.elapsed.as_millis() as u64),
            hourly(self.least(), self.elapsed)
        )
    }

    fn longer_watch(&self) -> Option<String> {
        let lengths =
            [("10m", 600), ("2h", 7200), ("24h", 86_400)].map(|(it, s)| (it, Duration::from_secs(s)));
        let (word, length) = lengths.into_iter().find(|(_, length)| *length > 2 * self.elapsed)?;
        Some(format!(
            "To be sure of growth down to {}, watch for longer: heaptrace why -p {} --duration {word}",
            hourly(self.least(), length),
            self.pid
        ))
    }
}

/// Slow leaks are spoken of by the hour.
fn hourly(amount: u64, time: Duration) -> String {
    format!("{}/h", bytes((amount as f64 * 3600.0 / time.as_secs_f64()) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rise_that_goes_on_counts() {
        let rises = |sizes: [u64; 7]| {
            let reading =
                |(s, size): (u64, u64)| MemoryPoint { at_ms: s * 1000, bytes: [(Kind::InUse, size)].into() };
            keeps_rising(
                &Vec::from_iter([0, 1, 2, 4, 8, 15, 30].into_iter().zip(sizes).map(reading)),
                Kind::InUse,
            )
        };
        assert!(rises([0, 1, 2, 4, 8, 15, 30]) && rises([0, 0, 0, 0, 1, 2, 4]));
        assert!(!rises([5; 7]) && !rises([0, 0, 0, 9, 9, 9, 9]), "no growth, and one step");
        assert!(!rises([0, 1, 2, 4, 8, 8, 8]) && !rises([0, 3, 1, 4, 2, 5, 6]), "warming up, and noise");
    }
}
