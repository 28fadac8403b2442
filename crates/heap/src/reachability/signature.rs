//! What a block looks like: a C++ object, text, pointers, zeros or other data.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use heaptrace_os::memory::{Cpu, Machine};
use heaptrace_os::process::contents;
use heaptrace_profile::census::{EXAMPLES, Example, Kind};

use super::blocks::Blocks;
use crate::Names;
use crate::text::{excerpt, starts_with_text};

/// How many signatures a thread finds again without hashing them in full.
const RECENT: usize = 256;

/// What can be told about a block without looking anything up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Signature {
    /// What may be a vtable pointer, or zero.
    pub vtable: u64,
    /// It follows the element count that `new[]` stores, and the second element has it too.
    pub array: bool,
    pub size: u64,
    pub content: Kind,
}

/// The blocks of one signature that one thread met.
pub(super) struct Bucket {
    pub number: u32,
    pub signature: Signature,
    pub count: u64,
    pub examples: Vec<Example>,
}

/// The signatures that one thread has met.
pub(super) struct Classifier<'a> {
    machine: Machine,
    names: &'a Names<'a>,
    blocks: &'a Blocks,
    /// How many buckets all the threads have.
    numbered: &'a AtomicU32,
    pub buckets: Vec<Bucket>,
    by_signature: HashMap<Signature, usize>,
    recent: [usize; RECENT],
}

impl<'a> Classifier<'a> {
    pub fn new(machine: Machine, names: &'a Names, blocks: &'a Blocks, numbered: &'a AtomicU32) -> Self {
        let (buckets, by_signature) = Default::default();
        Self { machine, names, blocks, numbered, buckets, by_signature, recent: [0; RECENT] }
    }

    /// Refines `content` by the block's start, of which `head` may be any amount.
    #[inline(always)]
    pub fn classify(&self, block: &Range<u64>, head: &[u8], mut content: Kind) -> Signature {
        let (size, first) = (block.end - block.start, self.machine.word(head).unwrap_or(0));
        let (mut vtable, mut array) = (0, false);
        if first == 0 {
            // Neither a vtable, a count nor text.
        } else if self.names.module_at(first).is_some() {
            vtable = first;
        } else if let Some(element) = self.array_element(size, head) {
            (vtable, array) = (element, true);
        } else if !self.blocks.is_near(first) && starts_with_text(head) {
            content = Kind::Text;
        }
        Signature { vtable, array, size, content }
    }

    /// The word that starts both the first and the second element of an array from `new[]`. Their
    /// count comes first, and on 32-bit arm their size before that.
    #[inline(always)]
    fn array_element(&self, size: u64, head: &[u8]) -> Option<u64> {
        let word = self.machine.word_size;
        let cookie = if self.machine.cpu == Cpu::Arm { 2 * word } else { word };
        let at = |offset: usize| self.machine.word(head.get(offset..)?);
        let count = at(cookie - word).filter(|count| (2..size / 4).contains(count))?;
        let first = at(cookie).filter(|first| self.names.module_at(*first).is_some())?;
        let widest = usize::try_from((size - cookie as u64) / count).ok()? & !(word - 1);
        let repeats = |stride: usize| stride > 0 && at(cookie + stride) == Some(first);
        (repeats(widest) || repeats(widest.saturating_sub(word))).then_some(first)
    }

    /// Returns the number of the signature's bucket.
    #[inline(always)]
    pub fn count(&mut self, signature: Signature, address: u64, head: &[u8]) -> u32 {
        let recent = &mut self.recent[((signature.vtable ^ signature.size) >> 3)
            .wrapping_mul(5)
            .wrapping_add(signature.content as u64) as usize
            % RECENT];
        if self.buckets.get(*recent).is_none_or(|bucket| bucket.signature != signature) {
            *recent = *self.by_signature.entry(signature).or_insert_with(|| {
                let number = self.numbered.fetch_add(1, Relaxed);
                self.buckets.push(Bucket { number, signature, count: 0, examples: Vec::new() });
                self.buckets.len() - 1
            });
        }
        let bucket = &mut self.buckets[*recent];
        bucket.count += 1;
        if bucket.examples.len() < EXAMPLES {
            let text = contents::are_shown().then(|| excerpt(head, signature.content)).flatten();
            bucket.examples.push(Example { address, text });
        }
        bucket.number
    }
}
