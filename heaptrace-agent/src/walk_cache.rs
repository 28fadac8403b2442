//! Spares a walk that would repeat an earlier one.
//!
//! A walk follows from its first registers, the return addresses, and the saved frame pointers that it uses. If all of
//! those are what they were, it is the same walk. Comparing them needs no rule, and no read waits for another.
//!
//! Walks that start alike and then part would keep replacing each other. So their entry becomes a branch: it names the word
//! in which they differ, and that word's value leads to an entry for each.

use core::sync::atomic::Ordering::Relaxed;

use heaptrace_common::mix;
use heaptrace_common::preload::{Channel, WalkEntry};
use heaptrace_common::rule::{Base, Registers, Rule};

use crate::stack::Stack;

/// In place of an entry's length.
const BRANCH: u16 = u16::MAX;
const MOST_BRANCHES: usize = 4;

pub struct CachedWalk<'a> {
    entry: &'a WalkEntry,
    stack: Stack,
    key: u64,
    fp: u64,
    may_branch: bool,
}

impl<'a> CachedWalk<'a> {
    /// `context` stands for whatever else the walk depends on.
    #[inline(always)]
    pub fn new(channel: &'a Channel, stack: Stack, at: &Registers, context: u64) -> Option<Self> {
        stack.is_own().then_some(())?;
        let (mut key, mut branches) = (mix(mix(context, at.pc), at.sp), 0);
        loop {
            let entry = &channel.walks[(key >> 40) as usize % channel.walks.len()];
            let may_branch = branches < MOST_BRANCHES;
            if entry.length.load(Relaxed) != BRANCH || entry.key.load(Relaxed) != key || !may_branch {
                return Some(Self { entry, stack, key, fp: at.fp, may_branch });
            }
            // SAFETY: the stack has been checked.
            (key, branches) =
                (mix(key, unsafe { stack.word(entry.places[0].load(Relaxed).into()) }), branches + 1);
        }
    }

    #[inline(always)]
    fn digest(&self, places: impl Iterator<Item = u16>, needs_fp: bool, hash: u64) -> u64 {
        let first = self.key ^ hash ^ if needs_fp { mix(1, self.fp) } else { 0 };
        // Two sums take turns, so that each product has time to finish.
        let mut sums = (first, 0);
        for place in places {
            // SAFETY: `new` has checked the stack.
            let word = unsafe { self.stack.word(place.into()) };
            sums = (sums.1, sums.0.wrapping_add(word).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        }
        mix(sums.0, sums.1)
    }

    /// The hash that the walk would give.
    #[inline(always)]
    pub fn look_up(&self) -> Option<u64> {
        let WalkEntry { check, hash, length, needs_fp, places, .. } = self.entry;
        let (hash, places) = (hash.load(Relaxed), places.get(..length.load(Relaxed).into())?);
        let digest =
            self.digest(places.iter().map(|place| place.load(Relaxed)), needs_fp.load(Relaxed) != 0, hash);
        (digest == check.load(Relaxed)).then_some(hash)
    }

    pub fn keep(&self, dependencies: &Dependencies, hash: u64) {
        let Some(places) = dependencies.places.get(..dependencies.length) else { return };
        // SAFETY: `new` has checked the stack.
        let byte = |place: &u16| mix(0, unsafe { self.stack.word((*place).into()) }) >> 56;
        let first_words = places.iter().take(8).rev().fold(0, |bytes, place| bytes << 8 | byte(place));
        let differences = self.entry.first_words.load(Relaxed) ^ first_words;
        let is_rival = self.entry.key.load(Relaxed) == self.key && differences != 0;
        self.entry.key.store(self.key, Relaxed);
        self.entry.first_words.store(first_words, Relaxed);
        if let Some(place) =
            places.get(differences.trailing_zeros() as usize / 8).filter(|_| is_rival && self.may_branch)
        {
            self.entry.places[0].store(*place, Relaxed);
            return self.entry.length.store(BRANCH, Relaxed);
        }
        self.entry.places.iter().zip(places).for_each(|(to, place)| to.store(*place, Relaxed));
        self.entry.length.store(places.len() as u16, Relaxed);
        self.entry.needs_fp.store(dependencies.needs_fp.into(), Relaxed);
        self.entry.hash.store(hash, Relaxed);
        self.entry.check.store(self.digest(places.iter().copied(), dependencies.needs_fp, hash), Relaxed);
    }
}

/// The words that a walk has depended on so far.
pub struct Dependencies {
    places: [u16; 110],
    /// Past the end, once the walk cannot be kept.
    length: usize,
    needs_fp: bool,
    /// Where the frame pointer was last restored from.
    fp_offset: Option<u64>,
}

impl Dependencies {
    pub fn new() -> Self {
        Self { places: [0; _], length: 0, needs_fp: false, fp_offset: None }
    }

    pub fn invalidate(&mut self) {
        self.length = self.places.len() + 1;
    }

    #[inline(always)]
    fn add(&mut self, offset: u64) {
        match (self.places.get_mut(self.length), u16::try_from(offset / size_of::<usize>() as u64)) {
            (Some(slot), Ok(place)) => (*slot, self.length) = (place, self.length + 1),
            _ => self.invalidate(),
        }
    }

    /// Notes a [quick step](Rule::quick_step).
    #[inline(always)]
    pub fn step(&mut self, rule: Rule, (pc_offset, fp_offset): (u64, Option<u64>)) {
        if rule.is(Base::Fp) {
            match self.fp_offset {
                Some(offset) => self.add(offset),
                None => self.needs_fp = true,
            }
        }
        self.add(pc_offset);
        self.fp_offset = fp_offset.or(self.fp_offset);
    }
}
