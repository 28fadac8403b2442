//! The verdict of `why`. Where resident memory grew little, it says what was measured and what a short watch can miss.

use std::collections::BTreeSet;
use std::time::Duration;

use heaptrace_profile::diagnosis::{Count, Course, Diagnosis, MUCH, Measurements, diagnose};
use heaptrace_profile::holders::Holder;
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{Heap, Kind, MemoryPoint, Profile, Site, Verdict};

use super::Evidence;
use super::causes::{self, Found};
use super::screen::author;
use super::variables::Naming;
use crate::collector;
use crate::holders::{finding, runs};
use crate::kinds::Named;
use crate::table::change;
use crate::words::{share, time};

/// A verdict as it is put together.
#[derive(Default)]
struct Draft<'a> {
    /// The holder whose growth is the answer.
    holder: Option<&'a Holder>,
    sentences: Vec<String>,
    steps: Vec<String>,
    found: Vec<Found>,
}

impl Evidence<'_> {
    /// `history` is the memory at each full reading. Also says whether the allocator's trace shows the answer.
    pub fn verdict(&self, history: Vec<MemoryPoint>) -> (Verdict, bool) {
        let mut growing = self.blocks.map(|it| causes::of(it, Kind::InUse, |_| true).0).unwrap_or_default();
        growing.retain(|it| it.is_growing);
        let measured = Measurements {
            memory: self.memory.clone(),
            history,
            counts: Count::all(self.first, self.end),
            growing_callers: growing.iter().map(|it| it.cause.bytes).collect(),
            traced_bytes: None,
        };
        growing.retain(|it| measured.is_net_growth(it.cause.bytes));
        let diagnosis = diagnose(&measured);
        let is_plain = matches!(diagnosis.course, Course::Grows | Course::FillsFreeMemory);
        let runtime = self.unread_runtime(&diagnosis);
        let naming = if runtime.is_some() { Naming::default() } else { self.naming(&diagnosis) };
        let is_named = naming.before.is_some();
        let mut draft = Draft {
            holder: naming.grown.filter(|_| !self.has_base),
            sentences: Vec::from_iter(naming.before),
            steps: naming.steps,
            found: naming.found,
        };
        if naming.kind == Some(Kind::Garbage) && draft.steps.is_empty() {
            draft.steps = self.steps(Kind::Garbage, None);
        }
        if is_plain {
            self.growth(&mut draft, &diagnosis);
        } else {
            self.quiet(&mut draft, &diagnosis, &measured.counts, growing);
        }
        let Draft { mut sentences, mut steps, found, .. } = draft;
        sentences.extend(naming.after);
        // Another trace would name the same functions of the runtime.
        if let Some(runtime) =
            runtime.filter(|_| found.first().is_none_or(|it| it.runtime.is_some() || it.cause.first_touch))
        {
            sentences.insert(0, runs(runtime));
            steps.retain(|_| !is_plain);
            steps.insert(0, format!("To look inside its heap, use {}.", runtime.tool));
        }
        let mut holdings = self.holdings.cloned().unwrap_or_default();
        let (mut kind, mut is_by_growth) = (naming.kind.unwrap_or(diagnosis.kind), naming.is_by_growth);
        if let Some((fullness, step)) = holdings.collector.as_ref().and_then(collector::fullness) {
            let largest = finding(&holdings, false).filter(|_| !is_named);
            (kind, is_by_growth) = (Kind::RuntimeHeap, is_by_growth && is_named);
            sentences.splice(..0, [fullness].into_iter().chain(largest));
            steps.insert(0, step);
        }
        holdings.rank(is_by_growth);
        let mut seen = BTreeSet::new();
        steps.retain(|step| seen.insert(step.clone()));
        let is_touched = |profile: &Profile| {
            let totals = &profile.totals;
            totals
                .checked
                .resident_bytes
                .is_none_or(|resident| resident >= totals.live_bytes.unwrap_or(0) / 4 * 3)
        };
        let is_of_blocks = !found.is_empty()
            && found.iter().all(|it| !it.cause.first_touch)
            && (!is_plain || self.blocks.is_some_and(is_touched));
        let has_rate = matches!(diagnosis.course, Course::Grows | Course::GrowsSlowly);
        let per_second = |amount: u64| amount as f64 / self.elapsed.as_secs_f64();
        let mut verdict = Verdict {
            pid: self.pid,
            kind,
            summary: sentences.join(" "),
            next_steps: steps,
            bytes_per_second: if has_rate { per_second(self.memory.growth()) } else { 0.0 },
            sure_from_bytes_per_second: per_second(diagnosis.least),
            counts: measured.counts.iter().map(|it| (key(it.kind), [it.start, it.end])).collect(),
            causes: found.into_iter().map(|it| it.cause).collect(),
            service: Default::default(),
            holdings,
        };
        if let Some(service) = self.service {
            self.widen(&mut verdict, service, &diagnosis);
        }
        (verdict, is_of_blocks)
    }

    fn growth(&self, draft: &mut Draft, diagnosis: &Diagnosis) {
        let growth = self.memory.growth();
        let is_all = self.ranking(diagnosis).parts.iter().all(|(kind, _)| *kind == Kind::Anonymous);
        for (rank, &(kind, amount)) in diagnosis.parts.iter().enumerate() {
            let mut found = self.causes(kind, amount);
            found.retain(|it| it.cause.bytes >= amount / 20);
            found.truncate(if rank == 0 { 3 } else { 1 });
            let lead = match rank {
                0 if amount > growth + growth / 10 => format!("{} more", bytes(amount)),
                0 if !is_all => {
                    format!("{} of the processes' own growth of {}", share(amount, growth), bytes(growth))
                }
                0 => format!("{} of the growth", share(amount, growth)),
                _ => format!("Another {}", bytes(amount)),
            };
            let is_touch = kind == Kind::InUse
                && draft.holder.is_none_or(|it| it.is_unnamed)
                && found.first().is_some_and(|it| it.cause.first_touch && it.runtime.is_none());
            self.add_part(draft, &lead, (kind, amount), found);
            draft.sentences.extend(is_touch.then(|| "Other code may be what keeps it; --fast tells.".into()));
            if let Some(new) =
                self.memory.new_shared_bytes.filter(|new| kind == Kind::Shared && *new < amount / 2)
            {
                draft.sentences.push(format!(
                    "Only {} of that is new: the rest was in memory already, and is now mapped here.",
                    bytes(new)
                ));
            }
        }
        let mut others = diagnosis.counts.clone();
        others.retain(|it| diagnosis.parts.iter().all(|(kind, _)| *kind != it.kind));
        self.add_counts(draft, "Meanwhile its", &others);
    }

    fn add_part(&self, draft: &mut Draft, lead: &str, (kind, amount): (Kind, u64), found: Vec<Found>) {
        let mut is_clear = true;
        if let Some(holder) = draft.holder.filter(|it| !it.is_unnamed && self.has_objects(kind)) {
            let held = |site: &Site| site.held_by.as_ref() == Some(&holder.path);
            let mut allocated = self.blocks.map(|it| causes::of(it, kind, held).0).unwrap_or_default();
            let is_named = |new: &Found| {
                draft.found.iter().any(|it| it.cause.caller == new.cause.caller && !it.cause.first_touch)
            };
            allocated.retain(|it| it.cause.bytes >= holder.amount.figure(true) / 100 && !is_named(it));
            let is_touch = found.first().is_none_or(|it| it.cause.first_touch);
            // Any line may be the first to touch a page that the holder's objects then fill.
            is_clear =
                !is_touch || found.get(1).is_none_or(|next| next.cause.bytes < found[0].cause.bytes / 3);
            if !is_clear && !allocated.is_empty() && draft.found.is_empty() {
                draft.sentences.push(format!("The trace saw some of that {}.", author(&allocated[0].cause)));
            }
        }
        let by = found.first().filter(|_| is_clear).map(|it| it.by(amount)).unwrap_or_default();
        draft.sentences.push(format!("{lead} is {}{by}.", self.meaning(kind)));
        draft.steps.extend(self.steps(kind, found.first().map(|it| &it.cause)));
        draft.found.extend(found);
    }

    fn add_counts(&self, draft: &mut Draft, lead: &str, risen: &[Count]) {
        let went = |it: &Count| {
            let [start, end] = [it.start, it.end].map(if it.kind == Kind::Swap { bytes } else { count });
            format!("{} went from {start} to {end}", name(it.kind))
        };
        if !risen.is_empty() {
            draft
                .sentences
                .push(format!("{lead} {}.", Vec::from_iter(risen.iter().map(went)).join(", and its ")));
            draft.steps.extend(risen.iter().map(|it| self.step_for_count(it.kind)));
        }
    }

    /// `growing` are the callers that keep more and more blocks.
    fn quiet(&self, draft: &mut Draft, diagnosis: &Diagnosis, counts: &[Count], growing: Vec<Found>) {
        self.add_counts(draft, "Its", &diagnosis.counts);
        let blind_spot = format!(
            "a watch of {} can miss growth under {}, or growth that comes in bursts.",
            time(self.elapsed.as_millis() as u64),
            hourly(diagnosis.least, self.elapsed)
        );
        if let (Course::GrowsSlowly, &[(kind, amount)]) = (diagnosis.course, &diagnosis.parts[..]) {
            let mut found = if kind == Kind::InUse { growing } else { self.causes(kind, amount) };
            found.retain(|it| kind == Kind::InUse || it.cause.bytes >= amount / 4);
            let amount = amount.max(found.first().map_or(0, |it| it.cause.bytes));
            let lead =
                format!("It grows slowly, by {}: {} more", hourly(amount, self.elapsed), bytes(amount));
            self.add_part(draft, &lead, (kind, amount), found);
        } else if !diagnosis.counts.is_empty() {
            draft.sentences.push(format!("In resident memory, {blind_spot}"));
        } else if draft.holder.is_some() && diagnosis.course == Course::Steady {
            return draft
                .sentences
                .push("Resident memory has not grown, since the heap had room for that.".into());
        } else {
            let part = |(kind, size): &(Kind, u64)| format!("{} is {}", bytes(*size), self.meaning(*kind));
            let contents = Vec::from_iter(diagnosis.parts.iter().map(part)).join(", and ");
            let measured = format!("{}, and {blind_spot}", self.measured(diagnosis, counts));
            draft.sentences.push(match diagnosis.kind {
                Kind::HeldFree => format!("{contents}. {measured}"),
                _ => format!("{measured} Now {contents}."),
            });
            for &(kind, _) in diagnosis.parts.iter().filter(|(_, size)| *size >= MUCH) {
                draft.steps.extend(match (kind, self.objects()) {
                    (Kind::InUse, Some(objects)) => vec![objects],
                    (Kind::InUse, None) if !self.memory.unsplit => Vec::new(),
                    _ => self.steps(kind, None),
                });
            }
        }

        if let Some(heap) = self.heap().filter(|it| !self.is_read(*it) && *it != Heap::CodeCache) {
            draft.sentences.push(format!(
                "A leak can fill {} unseen, since heaptrace sees only its size.",
                heap.meaning()
            ));
        }
        let lengths =
            [("10m", 600), ("2h", 7200), ("24h", 86_400)].map(|(it, s)| (it, Duration::from_secs(s)));
        if let Some((word, length)) = lengths.into_iter().find(|(_, length)| *length > 2 * self.elapsed) {
            let (rate, target) = (hourly(diagnosis.least, length), self.target);
            draft.steps.push(format!(
                "To be sure of growth down to {rate}, watch for longer: heaptrace why {target} --duration {word}"
            ));
        }
        if !self.has_base && self.holdings.is_some_and(|it| it.reading.processes > 0) {
            draft.steps.extend(self.steps_for_base());
        }
    }

    pub(super) fn steps_for_base(&self) -> [String; 2] {
        let target = self.target;
        [
            format!(
                "To find a slow leak with nothing left running, save the holders now: heaptrace why {target} --duration 1s -o before.json"
            ),
            format!("Hours later, see which has grown: heaptrace why {target} --base before.json"),
        ]
    }

    /// The start of a sentence.
    fn measured(&self, diagnosis: &Diagnosis, counts: &[Count]) -> String {
        let shrank = diagnosis.shrank.map(|kind| format!("It shrank, mostly in {}", kind.meaning()));
        let heap = if self.memory.unsplit { "heap" } else { "heap in use" };
        let [sockets, threads] = [Kind::Sockets, Kind::Stacks].map(|kind| {
            let count = counts.iter().find(|it| it.kind == kind);
            count.map_or("not counted".into(), |it| format!("{:+}", it.end as i64 - it.start as i64))
        });
        let (state, in_use) =
            (shrank.unwrap_or("No growth stood out".into()), change(self.memory.of(Kind::InUse)));
        format!("{state} ({heap} {in_use}, sockets {sockets}, threads {threads})")
    }
}

/// Of a count.
fn name(kind: Kind) -> &'static str {
    match kind {
        Kind::Stacks => "threads",
        Kind::Kernel => "other descriptors",
        _ => kind.meaning(),
    }
}

/// The same in JSON.
fn key(kind: Kind) -> String {
    if kind == Kind::Swap { "swapped_bytes".into() } else { name(kind).replace(' ', "_") }
}

/// Slow leaks are spoken of by the hour.
pub(super) fn hourly(amount: u64, time: Duration) -> String {
    format!("{}/h", bytes((amount as f64 * 3600.0 / time.as_secs_f64()) as u64))
}
