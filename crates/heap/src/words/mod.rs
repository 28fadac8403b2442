//! Counts the words of a core or of any file.

mod file;
mod rank;
mod source;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use heaptrace_os::memory::Buffer;

pub use self::file::ScannedFile;
use self::source::Values;
pub use self::source::{Member, Window, Words};
use crate::Progress;
use crate::work::each_word;

#[derive(Debug, PartialEq, Eq)]
pub struct Ranking {
    /// Values with their exact counts: the most frequent first, and of equals the lowest.
    pub top: Vec<(u64, u64)>,
    /// How many values were counted.
    pub total: u64,
    /// Objects left out because the file does not hold their member.
    pub unreadable: u64,
}

/// One occurrence of a word.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    /// In memory for a core, else in the file.
    pub address: u64,
    /// The word with its neighbours; `None` where the file does not hold one.
    pub words: Vec<Option<u64>>,
}

impl Words<'_> {
    /// The `size` most frequent words, or values of `member`.
    pub fn rank(&self, member: Option<Member>, size: usize, progress: &Progress) -> Result<Ranking> {
        if let Some(member) = member {
            ensure!(member.first_word != 0, "zero starts no object; search for another word");
            ensure!(matches!(member.size, 1 | 2 | 4 | 8), "a member has 1, 2, 4 or 8 bytes");
        }
        let values = Values { words: self, member, unreadable: 0.into() };
        let (top, total) = rank::rank(&values, size, rank::Budget::default(), progress)?;
        Ok(Ranking { top, total, unreadable: values.unreadable.into_inner() })
    }

    /// The first `size` occurrences of a word that is not zero, each with `before` and `after` neighbours.
    pub fn find(
        &self,
        word: u64,
        (before, after): (u16, u16),
        size: usize,
        progress: &Progress,
    ) -> Result<Vec<Place>> {
        let (mut addresses, mut buffer, step) = (Vec::new(), Buffer::default(), self.word_size());
        progress.begin("searching", self.pieces.len() as u64);
        for piece in &self.pieces {
            each_word(self.machine, self.read(*piece, usize::MAX, &mut buffer)?, |index, found| {
                if found == word && addresses.len() < size {
                    addresses.push(piece.address + (index * step) as u64);
                }
            });
            progress.advance(1);
            if addresses.len() == size {
                break;
            }
        }
        let place = |address: u64| {
            let neighbour =
                |index: i64| self.number_at(address.checked_add_signed(index * step as i64)?, step);
            Place { address, words: (-i64::from(before)..=after.into()).map(neighbour).collect() }
        };
        Ok(addresses.into_iter().map(place).collect())
    }
}
