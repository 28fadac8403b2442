//! Merges the stacks that belong together, and matches them with those of an earlier profile.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use crate::frame::Place;
use crate::history::Exited;
use crate::stacks::wrappers::Wrappers;
use crate::{Estimate, Frame, GroupBy, Metric, Profile, Selection, Share, Site, Totals};

/// Stacks that read as one entry.
pub(super) struct Group<'a> {
    /// Whether the stacks pass `--filter`.
    pub wanted: bool,
    /// Each site with the index of its caller. Empty when only the earlier profile has the group.
    members: Vec<(&'a Site, usize)>,
    pub earlier: Totals,
    pub earlier_estimate: Option<Estimate>,
    /// When two runs are compared, the groups of one caller in one program have the same number.
    pub whole_caller: usize,
}

/// The stack that stands for a group at the peak.
#[derive(Clone, Copy)]
pub(super) struct PeakStack<'a> {
    pub site: &'a Site,
    pub caller: usize,
    pub call_percent: Option<u8>,
}

fn library_call((site, caller): (&Site, usize)) -> Option<String> {
    site.frames.get(caller)?.language()?;
    Site { frames: site.frames[..=caller].to_vec(), caller, ..Site::default() }
        .library_call(|name| name.into())
}

impl<'a> Group<'a> {
    pub fn sites(&self) -> impl Iterator<Item = &'a Site> {
        self.members.iter().map(|(site, _)| *site)
    }

    /// The member that held most at the peak, if any held something.
    pub fn heaviest_at_peak(&self) -> Option<PeakStack<'a>> {
        let held = self.members.iter().filter(|(site, _)| site.bytes_at_peak > 0);
        let &(site, caller) = held.max_by_key(|(site, _)| site.bytes_at_peak)?;
        Some(PeakStack {
            site,
            caller,
            call_percent: self.call_percent((site, caller), |it| it.bytes_at_peak),
        })
    }

    /// [`crate::Merged::call_percent`] for the member that is `shown`.
    fn call_percent(&self, shown: (&Site, usize), figure: impl Fn(&Site) -> u64) -> Option<u8> {
        let percent_of = |site: &Site| site.merged.and_then(|it| it.call_percent);
        if self.members.len() == 1 {
            return percent_of(shown.0);
        }
        let call = library_call(shown)?;
        let (mut same, mut all) = (0u128, 0u128);
        for &(site, caller) in self.members.iter().filter(|(site, _)| figure(site) > 0) {
            all += u128::from(figure(site));
            if library_call((site, caller)).as_ref() == Some(&call) {
                same += u128::from(figure(site)) * u128::from(percent_of(site).unwrap_or(100));
            }
        }
        u8::try_from(same.checked_div(all)?).ok().filter(|percent| *percent < 100)
    }

    /// The sum of the members, with the heaviest one's stack.
    pub fn merge(&self, metric: Metric) -> Option<Site> {
        let weight = |site: &Site| metric.rank(site.merged.as_ref().map_or(&site.totals, |m| &m.heaviest));
        let &(heaviest, caller) = self
            .members
            .iter()
            .max_by(|(a, _), (b, _)| weight(a).cmp(&weight(b)).then_with(|| b.frames.cmp(&a.frames)))?;
        let mut merged = Site { caller, ..heaviest.clone() };
        for (site, _) in self.members.iter().filter(|(site, _)| !std::ptr::eq(*site, heaviest)) {
            merged.add(site);
        }
        if let Some(sum) = &mut merged.merged {
            sum.call_percent = self.call_percent((heaviest, caller), |site| site.totals.get(metric));
        }
        if self.members.iter().any(|(site, _)| site.pid != heaviest.pid) {
            let mut shares = BTreeMap::<u32, Totals>::new();
            self.members
                .iter()
                .for_each(|(site, _)| shares.entry(site.pid).or_default().absorb(&site.totals));
            merged.by_process = shares.into_iter().map(|(pid, totals)| Share { pid, totals }).collect();
            merged.by_process.sort_by_key(|share| Reverse(metric.rank(&share.totals)));
        }
        Some(merged)
    }
}

impl Selection {
    /// Each entry that [`Self::select_across_processes`] would make, unranked, with the sites that it sums.
    pub fn entries<'a>(&'a self, profile: &'a Profile) -> Vec<(Site, Vec<&'a Site>)> {
        let exited = Exited::of(profile);
        let entry = |group: Group<'a>| {
            let mut sum = group.merge(profile.view.ranked_by)?;
            sum.trend = profile.trend_of_site(&sum, &exited);
            if let Some(whole) = &sum.whole_caller {
                (sum.base, sum.estimate) = (Some(whole.base), whole.estimate);
            }
            Some((sum, group.sites().collect()))
        };
        let by_program = self.group_by == GroupBy::Caller;
        group(profile, None, false, by_program, self).into_iter().filter_map(entry).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner<'a> {
    Pid(u32),
    Name(&'a str),
    Only,
}

#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    owner: Owner<'a>,
    wanted: bool,
    places: Box<[u32]>,
    whole_caller: usize,
}

/// Numbers the distinct places, so that a stack's key is small and quick to hash.
struct Places<'a> {
    exact: bool,
    /// When two runs are compared, the build ids that both have.
    shared_builds: Option<BTreeSet<&'a str>>,
    /// When two runs are compared, the calls of a function with no name are one place.
    by_function: bool,
    numbers: HashMap<Place<'a>, u32>,
    seen: HashMap<*const Frame, u32>,
}

impl<'a> Places<'a> {
    /// Those of a stack, or of its caller alone. A stack that never leaves the wrappers has no known caller to share
    /// with another.
    fn of(&mut self, site: &'a Site, caller: Option<usize>) -> Box<[u32]> {
        let telling = match caller {
            Some(caller) if !self.exact => &site.frames[caller..=caller],
            _ => &site.frames[..],
        };
        telling.iter().map(|frame| self.number(frame)).collect()
    }

    fn number(&mut self, frame: &'a Arc<Frame>) -> u32 {
        *self.seen.entry(Arc::as_ptr(frame)).or_insert_with(|| {
            let place = match &self.shared_builds {
                Some(shared) => {
                    let both_have_build = frame.build_id.as_deref().is_some_and(|id| shared.contains(id));
                    frame.place_across_runs(both_have_build, self.by_function)
                }
                None if self.exact => Place::Exact(frame),
                None => frame.place(),
            };
            let next = self.numbers.len() as u32;
            *self.numbers.entry(place).or_insert(next)
        })
    }
}

/// Earlier releases did not save where a function with no name starts.
fn knows_function_starts(profile: &Profile) -> bool {
    let frames = profile.sites.iter().flat_map(|site| &site.frames);
    let mut nameless = frames.filter(|frame| frame.function.is_none() && frame.offset.is_some()).peekable();
    nameless.peek().is_none() || nameless.any(|frame| frame.function_offset.is_some())
}

/// With `across_runs`, pids and addresses of `earlier` need not be those of `profile`.
pub(super) fn group<'a>(
    profile: &'a Profile,
    earlier: Option<&'a Profile>,
    across_runs: bool,
    by_program: bool,
    selection: &'a Selection,
) -> Vec<Group<'a>> {
    let both = || [profile].into_iter().chain(earlier);
    let mut wrappers = Wrappers::learn(&selection.wrappers, both().flat_map(|profile| &profile.sites));
    // Stacks that were merged when they were saved cannot be told apart again.
    let by_caller =
        selection.group_by == GroupBy::Caller || both().any(|p| p.view.group_by == GroupBy::Caller);
    let shared_builds = earlier.filter(|_| across_runs).map(|earlier| profile.builds_shared_with(earlier));
    let by_function = across_runs && both().all(knows_function_starts);
    let [mut places, mut callers] = [by_caller, true].map(|by_caller| Places {
        exact: !by_caller,
        shared_builds: shared_builds.clone(),
        by_function: by_function && by_caller,
        numbers: HashMap::default(),
        seen: HashMap::default(),
    });
    let mut passes = HashMap::<*const Frame, bool>::default();
    let by_pid = !across_runs || earlier.is_some_and(|earlier| profile.is_same_trace(earlier));
    let alone = both().all(|profile| profile.processes.len() <= 1);

    let [mut index, mut whole_callers] = [(); 2].map(|()| HashMap::<Key, usize>::default());
    let mut groups = Vec::new();
    for (source, is_earlier) in both().zip([false, true]) {
        let names: HashMap<u32, &str> = source.processes.iter().map(|p| (p.pid, &*p.name)).collect();
        for site in &source.sites {
            let owner = |by_program: bool| match site.program.as_deref().or(names.get(&site.pid).copied()) {
                Some(name) if by_pid && (by_program || site.pid == 0) => Owner::Name(name),
                _ if by_pid => Owner::Pid(site.pid),
                Some(name) if !alone => Owner::Name(name),
                _ => Owner::Only,
            };
            let wanted = selection.filter.as_deref().is_none_or(|text| {
                site.frames.iter().any(|frame| {
                    *passes.entry(Arc::as_ptr(frame)).or_insert_with(|| frame.label_contains(text))
                })
            });
            let caller = wrappers.caller(&site.frames);
            let key = |by_program, places, whole_caller| Key {
                owner: owner(by_program),
                wanted,
                places,
                whole_caller,
            };
            let next = whole_callers.len();
            let whole_caller = match across_runs {
                true => *whole_callers.entry(key(true, callers.of(site, caller), 0)).or_insert(next),
                false => 0,
            };
            let key = match site.whole_caller.as_ref().filter(|_| by_program) {
                // The comparison has told which are one caller, by rules that need both profiles.
                Some(whole) => Key { owner: Owner::Only, ..key(true, Box::default(), whole.number) },
                None => key(by_program, places.of(site, caller), whole_caller),
            };
            let at = *index.entry(key).or_insert_with(|| {
                let earlier = Totals::zero(profile.method.tracked_frees);
                groups.push(Group {
                    wanted,
                    members: Vec::new(),
                    earlier,
                    earlier_estimate: None,
                    whole_caller,
                });
                groups.len() - 1
            });
            let group = &mut groups[at];
            if is_earlier {
                group.earlier.absorb(&site.totals);
                group.earlier_estimate = Estimate::combine(group.earlier_estimate, site.estimate);
            } else {
                group.members.push((site, caller.unwrap_or(0)));
            }
        }
    }
    groups
}
