//! What the holders add to a verdict.

use heaptrace_profile::Kind;
use heaptrace_profile::diagnosis::{Course, Diagnosis, NOTICEABLE};
use heaptrace_profile::holders::{Holder, Holdings, Leader, Runtime};
use heaptrace_profile::unread_runtimes::UnreadRuntime;

use super::Evidence;
use super::causes::Found;
use crate::holders::{finding, is_growth, since_base, unknown, unread_runtime};
use crate::words::time;

/// A steady process's largest holder is named from this size on, and from a tenth of the whole.
const LARGE: u64 = 1 << 20;

/// What a verdict says of the holders.
#[derive(Default)]
pub(super) struct Naming<'a> {
    /// The sentences that come before the others, and those after them.
    pub before: Option<String>,
    pub after: Option<String>,
    /// The one whose growth is the answer.
    pub grown: Option<&'a Holder>,
    /// It takes the place of the diagnosis's.
    pub kind: Option<Kind>,
    pub is_by_growth: bool,
    pub steps: Vec<String>,
    pub found: Vec<Found>,
}

impl<'a> Evidence<'a> {
    /// The holders tell of this kind.
    pub(super) fn has_objects(&self, kind: Kind) -> bool {
        kind == Kind::InUse || (kind == Kind::RuntimeHeap && self.heap().is_some_and(|it| self.is_read(it)))
    }

    /// The runtime that heaptrace cannot read, if its heap may be the answer.
    pub(super) fn unread_runtime(&self, diagnosis: &Diagnosis) -> Option<&'static UnreadRuntime> {
        let (_, size) =
            diagnosis.parts.first().filter(|(kind, _)| [Kind::InUse, Kind::Mapped].contains(kind))?;
        unread_runtime(self.holdings?, self.has_base || diagnosis.course != Course::Steady, *size)
    }

    pub(super) fn naming(&self, diagnosis: &Diagnosis) -> Naming<'a> {
        let is_collected = diagnosis.parts.first().is_some_and(|(kind, _)| self.is_collected_heap(*kind));
        if let Some(unknown) = self.holdings.filter(|_| is_collected).and_then(unknown) {
            return Naming { after: Some(unknown), ..Naming::default() };
        }
        let Some(holdings) = self.holdings.filter(|it| it.reading.processes > 0) else {
            return Naming::default();
        };
        if let Some(naming) = self.naming_in_collected(holdings, diagnosis) {
            return naming;
        }
        let of_objects = diagnosis
            .parts
            .iter()
            .filter(|(kind, _)| self.has_objects(*kind))
            .map(|(_, bytes)| bytes)
            .sum::<u64>();
        let leads = diagnosis.parts.first().is_some_and(|(kind, _)| self.has_objects(*kind))
            && diagnosis.counts.is_empty();
        // In Go, for one, a pool moves its objects from one list to another at each collection.
        let most =
            if holdings.collector.is_some() { 2 * holdings.live_growth().max(0) as u64 } else { u64::MAX };
        let figure = |by_growth| {
            holdings
                .leader(by_growth)
                .map_or(0, |(_, it)| it.figure(by_growth).min(if by_growth { most } else { u64::MAX }))
        };
        if self.has_base {
            let mut naming =
                if is_growth(holdings) { named(holdings, true, true) } else { Naming::default() };
            naming.kind = naming
                .kind
                .or(kind_of(holdings).filter(|_| is_growth(holdings) && diagnosis.kind == Kind::Steady));
            return Naming {
                before: Some(since_base(&holdings.reading, naming.before)),
                is_by_growth: true,
                ..naming
            };
        }
        if diagnosis.course != Course::Steady {
            let explains = of_objects > 0 && figure(true) >= of_objects / 5;
            let leads = leads
                || (diagnosis.parts.first().is_some_and(|(kind, _)| self.has_objects(*kind))
                    && diagnosis.course != Course::GrowsSlowly);
            return if explains {
                let mut naming = named(holdings, true, leads);
                // The holders are read before the probes go in, and after they are out.
                let began = holdings.reading.base.as_ref().map_or(0, |it| it.unix_ms);
                let apart = holdings.reading.unix_ms.saturating_sub(began);
                if figure(true) > self.memory.growth() / 10 * 11
                    && apart > self.elapsed.as_millis() as u64 / 10 * 11
                {
                    let sentences = naming.before.iter_mut().chain(&mut naming.after);
                    sentences.for_each(|it| {
                        *it += &format!(
                            " That growth took {}, since the holders are read before the watch and after it.",
                            time(apart)
                        )
                    });
                }
                naming
            } else {
                Naming { is_by_growth: true, ..Naming::default() }
            };
        }
        let is_large = figure(false) >= LARGE.max(self.memory.total()[1] / 10);
        let mut naming = if is_large { named(holdings, false, leads) } else { Naming::default() };
        // New objects can fill memory that a runtime had free.
        if figure(true) >= NOTICEABLE.max(diagnosis.least)
            && !matches!(holdings.leader(true), Some((Leader::Garbage | Leader::Unreached, _)))
        {
            naming.after = finding(holdings, true).map(|it| format!("Yet {it}")).or(naming.after);
        }
        naming
    }
}

fn named(holdings: &Holdings, by_growth: bool, leads: bool) -> Naming<'_> {
    let (leader, sentences) =
        (holdings.leader(by_growth).map(|(leader, _)| leader), finding(holdings, by_growth));
    let holder = if let Some(Leader::Holder(holder)) = leader { Some(holder) } else { None };
    let kind = (leads && leader == Some(Leader::Garbage)).then_some(Kind::Garbage);
    // With no variable to name, the code says more.
    let leads = leads && leader != Some(Leader::Unreached) && holder.is_none_or(|it| !it.is_unnamed);
    let (before, after) = if leads { (sentences, None) } else { (None, sentences) };
    Naming {
        before,
        after,
        grown: holder.filter(|_| by_growth),
        kind,
        is_by_growth: by_growth,
        ..Naming::default()
    }
}

/// Of what has grown most.
fn kind_of(holdings: &Holdings) -> Option<Kind> {
    Some(match holdings.leader(true)?.0 {
        Leader::Holder(Holder { runtime: Runtime::Native, .. }) | Leader::Unreached => Kind::InUse,
        Leader::Holder(_) => Kind::RuntimeHeap,
        Leader::Garbage => Kind::Garbage,
    })
}
