//! Sums the stacks that the page would show in the same way.
//!
//! A profile tells stacks apart by what the page leaves out: return addresses, and an interpreter's own frames.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use heaptrace_profile::{Frame, Profile, Site};

use super::names::parts;

/// The site's stack as the page shows it, without figures.
pub fn shown_stack(site: &Site, full_stacks: bool) -> Site {
    let Site { caller, complete, incomplete, merged, .. } = *site;
    let mut stack =
        Site { frames: site.frames.clone(), caller, complete, incomplete, merged, ..Site::default() };
    if !full_stacks {
        stack.fold_machinery();
    }
    stack
}

/// Each stack comes with the number of its caller's entry. Those of different processes stay apart.
pub fn sum<'a>(
    profile: &Profile,
    stacks: impl Iterator<Item = (&'a Site, usize)>,
    full_stacks: bool,
) -> Vec<(Cow<'a, Site>, usize)> {
    let (mut looks, mut known) = (HashMap::default(), HashMap::<*const Frame, u32>::default());
    let (mut index, mut sums) = (HashMap::<_, usize>::default(), Vec::<(Cow<Site>, usize)>::new());
    for (site, entry) in stacks {
        let stack = shown_stack(site, full_stacks);
        let number = |frame: &Arc<Frame>| {
            *known.entry(Arc::as_ptr(frame)).or_insert_with(|| {
                let next = looks.len() as u32;
                *looks.entry(parts(frame)).or_insert(next)
            })
        };
        let frames: Box<[u32]> = stack.frames.iter().map(number).collect();
        let key = (entry, site.pid, frames, stack.caller, site.incomplete_cause());
        let at = *index.entry(key).or_insert(sums.len());
        match sums.get_mut(at) {
            Some((sum, _)) => add(sum.to_mut(), site),
            None => sums.push((Cow::Borrowed(site), entry)),
        }
    }
    profile.renew_trends(sums.iter_mut().filter_map(|(site, _)| match site {
        Cow::Owned(sum) => Some(sum),
        Cow::Borrowed(_) => None,
    }));
    sums
}

/// The sum is still one stack.
fn add(sum: &mut Site, site: &Site) {
    let (merged, change) = (sum.merged, sum.change.zip(site.change).map(|(ours, theirs)| ours.plus(theirs)));
    sum.add(site);
    (sum.merged, sum.change) = (merged, change);
}
