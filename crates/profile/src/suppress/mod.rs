//! Takes the stacks that `--suppress` names out of a profile, and counts them.

mod peak;
mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_common::probe::Function;
use serde::{Deserialize, Serialize};

pub use self::peak::PeakBounds;
pub use self::rules::Suppressions;
use super::{Checked, Frame, GroupBy, LostBlocks, Note, Profile, Site, Sums, Totals};

/// An allocator's function. Others take the nearest name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Called {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    PosixMemalign,
    Valloc,
}

impl Called {
    pub fn of(function: Function) -> Option<Self> {
        Some(match function {
            Function::Malloc => Self::Malloc,
            Function::Calloc => Self::Calloc,
            Function::Realloc => Self::Realloc,
            Function::Memalign => Self::Memalign,
            Function::PosixMemalign => Self::PosixMemalign,
            Function::Valloc => Self::Valloc,
            Function::Free => return None,
        })
    }

    /// As the first frame of a sanitizer's stack has it.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Malloc => &["malloc", "__interceptor_malloc"],
            Self::Calloc => &["calloc", "__interceptor_calloc"],
            Self::Realloc => &["realloc", "__interceptor_realloc"],
            Self::Memalign => {
                &["memalign", "__interceptor_memalign", "aligned_alloc", "__interceptor_aligned_alloc"]
            }
            Self::PosixMemalign => &["posix_memalign", "__interceptor_posix_memalign"],
            Self::Valloc => &["valloc", "__interceptor_valloc"],
        }
    }
}

/// What was taken out. Its unreachable figures include the blocks of other sites that only these point to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Suppressed {
    pub stacks: u64,
    #[serde(flatten)]
    pub totals: Sums,
    /// Every pattern, used or not.
    pub patterns: Vec<PatternUse>,
    /// That of the stacks which are left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak: Option<PeakBounds>,
}

/// The stacks that a pattern was the first to match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PatternUse {
    pub pattern: String,
    pub stacks: u64,
    #[serde(flatten)]
    pub totals: Sums,
}

struct Matcher<'a> {
    rules: &'a Suppressions,
    group_by: GroupBy,
    frames: HashMap<*const Frame, Option<usize>>,
    calls: HashMap<Called, Option<usize>>,
}

impl Matcher<'_> {
    /// The pattern that matches nearest to the allocator.
    fn find(&mut self, site: &Site) -> Option<usize> {
        let (rules, frames) = (self.rules, site.common_frames(self.group_by));
        let is_whole = self.group_by == GroupBy::Stack || site.merged.is_none();
        // A sanitizer replaces `operator new`, so its stacks have neither that function's library nor `malloc`.
        let is_new =
            |frame: &Arc<Frame>| frame.function.as_deref().is_some_and(|it| it.starts_with("operator new"));
        let (news, callers) = frames.split_at(frames.iter().take_while(|frame| is_new(frame)).count());
        let by_call = |call: Called| call.names().iter().find_map(|name| rules.find(name));
        let called = site.called.filter(|_| is_whole && news.is_empty());
        let by_frame = |frame: &Frame| {
            let module = frame.module.as_deref().map(|path| path.strip_suffix(" (deleted)").unwrap_or(path));
            let names =
                [module.or(Some("<unknown module>")), frame.function.as_deref(), frame.file.as_deref()];
            names.into_iter().flatten().find_map(|name| rules.find(name))
        };
        called
            .and_then(|call| *self.calls.entry(call).or_insert_with(|| by_call(call)))
            .or_else(|| news.iter().find_map(|frame| rules.find(frame.function.as_deref()?)))
            .or_else(|| {
                callers
                    .iter()
                    .find_map(|it| *self.frames.entry(Arc::as_ptr(it)).or_insert_with(|| by_frame(it)))
            })
    }
}

impl Suppressions {
    fn matcher(&self, group_by: GroupBy) -> Matcher<'_> {
        Matcher { rules: self, group_by, frames: HashMap::default(), calls: HashMap::default() }
    }

    pub fn matches(&self, stack: &Site) -> bool {
        self.matcher(GroupBy::Stack).find(stack).is_some()
    }
}

impl Profile {
    pub fn has_suppressed(&self) -> bool {
        self.suppressed.as_ref().is_some_and(|gone| gone.stacks > 0)
    }

    /// Takes the sites that match out of the list, the totals and the history. `peak` stays that of all.
    pub fn suppress(&mut self, rules: &Suppressions) {
        if rules.is_empty() {
            return;
        }
        self.method.untraced_programs.retain(|program| rules.find(program).is_none());
        if let Some(gaps) = &mut self.method.gaps {
            gaps.retain(|gap| gap.program.iter().chain(&gap.path).all(|name| rules.find(name).is_none()));
        }
        let mut matcher = rules.matcher(self.view.group_by);
        let matches: Vec<Option<usize>> = self.sites.iter().map(|site| matcher.find(site)).collect();
        let peak = self.peak_without(&matches);
        let (lost_blocks, mut held) = (self.lost_blocks.take(), Checked::default());
        for graph in lost_blocks.iter().flatten() {
            held.absorb(&self.forgive_held(graph, &matches));
        }

        let unused = |pattern: &String| PatternUse {
            pattern: pattern.clone(),
            stacks: 0,
            totals: Totals::zero(self.method.tracked_frees).into(),
        };
        let mut patterns: Vec<PatternUse> = rules.patterns.iter().map(unused).collect();
        let mut by_process = HashMap::<u32, Totals>::default();
        for (site, found) in std::mem::take(&mut self.sites).into_iter().zip(matches) {
            let Some(used) = found.map(|index| &mut patterns[index]) else {
                self.sites.push(site);
                continue;
            };
            used.stacks = used.stacks.saturating_add(site.stacks());
            used.totals.absorb(&site.totals);
            used.totals.checked.absorb(&site.checked);
            for share in site.shares() {
                by_process.entry(share.pid).or_default().absorb(&share.totals);
            }
            self.measured.history.iter_mut().for_each(|history| history.remove(&site));
        }
        for process in &mut self.processes {
            process.totals.remove(&by_process.remove(&process.pid).unwrap_or_default());
        }

        let mut gone =
            Suppressed { totals: Totals::zero(self.method.tracked_frees).into(), ..Suppressed::default() };
        gone.totals.checked = held;
        patterns.iter().for_each(|used| gone.add(used.stacks, &used.totals));
        self.totals.remove(&gone.totals);
        self.totals.checked.remove(&gone.totals.checked);
        self.notes.extend(self.suppression_notes(&gone, &patterns, lost_blocks.is_some()));
        if gone.stacks > 0 {
            (self.view.change, self.sizes) = Default::default();
            // A selection sums these again from the sites.
            if self.view.omitted.is_empty() {
                (self.estimate, self.view.incomplete) = Default::default();
            }
        }
        let all = self.suppressed.get_or_insert_default();
        all.add(gone.stacks, &gone.totals);
        all.patterns.extend(patterns);
        all.peak = peak;
    }

    /// For LeakSanitizer a suppressed block is a root. So what it points to is no leak, wherever that was allocated.
    fn forgive_held(&mut self, graph: &LostBlocks, matches: &[Option<usize>]) -> Checked {
        let mut is_reached: Vec<bool> = graph
            .blocks
            .iter()
            .map(|block| block.is_some_and(|it| matches[it.site as usize].is_some()))
            .collect();
        let mut pending: Vec<u32> = (0..).zip(&is_reached).filter_map(|(at, is)| is.then_some(at)).collect();
        let mut forgiven = Checked::default();
        while let Some(block) = pending.pop() {
            let first = graph.pointers.partition_point(|[from, _]| *from < block);
            for &[_, to] in graph.pointers[first..].iter().take_while(|[from, _]| *from == block) {
                if std::mem::replace(&mut is_reached[to as usize], true) {
                    continue;
                }
                pending.push(to);
                if let Some(held) = graph.blocks[to as usize] {
                    let figures = Checked::unreachable(held.count, held.bytes);
                    self.sites[held.site as usize].checked.remove(&figures);
                    forgiven.absorb(&figures);
                }
            }
        }
        forgiven
    }

    fn suppression_notes(
        &self,
        gone: &Suppressed,
        patterns: &[PatternUse],
        has_pointers: bool,
    ) -> impl Iterator<Item = Note> + use<> {
        let leaked_bytes = gone.totals.checked.unreachable_bytes.filter(|bytes| *bytes > 0);
        let may_be_held = leaked_bytes.is_some() && self.totals.checked.unreachable_bytes > Some(0);
        let sum = Note::Suppressed {
            stacks: gone.stacks,
            bytes: gone.totals.live_bytes.unwrap_or(gone.totals.alloc_bytes),
            measure: self.measure(),
            is_live: gone.totals.live_bytes.is_some(),
            is_estimate: self.has_estimates(),
            leaked_bytes,
            used_patterns: patterns.iter().filter(|used| used.stacks > 0).count() as u64,
            patterns: patterns.len() as u64,
        };
        let notes = [
            Some(sum),
            (!self.view.omitted.is_empty()).then_some(Note::SuppressMissesSites),
            (self.view.group_by == GroupBy::Caller).then_some(Note::SuppressSeesCallers),
            (!has_pointers && may_be_held).then_some(Note::SuppressLacksPointers),
        ];
        notes.into_iter().flatten()
    }
}

impl Suppressed {
    fn add(&mut self, stacks: u64, sums: &Sums) {
        self.stacks = self.stacks.saturating_add(stacks);
        self.totals.absorb(sums);
        self.totals.checked.absorb(&sums.checked);
    }
}
