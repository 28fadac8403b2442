//! The files behind a cgroup's page cache or tmpfs, each by itself or a directory of them together.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Owner;

const MOST_ENTRIES: usize = 10;
const MOST_OWNERS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Files {
    /// As the processes see it. That of a directory ends in a slash.
    pub path: String,
    pub count: u64,
    /// In memory.
    pub bytes: u64,
    pub growth_bytes: u64,
    /// The figures are scaled up from a sample of the files.
    pub is_estimate: bool,
    /// heaptrace may not see which pages are cached, so the figures are the files' sizes.
    pub is_size: bool,
    /// It has no name left, and lasts until it is closed.
    pub is_deleted: bool,
    /// Some of the processes that have it open, likewise.
    pub writers: BTreeSet<Owner>,
    pub readers: BTreeSet<Owner>,
}

impl Files {
    pub fn figure(&self, by_growth: bool) -> u64 {
        if by_growth { self.growth_bytes } else { self.bytes }
    }

    /// A file or a directory that has a seventh of the whole gets an entry. What is left of a directory has one together.
    pub fn summarize(mut files: Vec<Self>, by_growth: bool) -> Vec<Self> {
        files.retain(|it| it.figure(by_growth) > 0);
        let (least, mut entries) = (files.iter().map(|it| it.figure(by_growth)).sum::<u64>() / 7, Vec::new());
        let (deleted, named) = files.into_iter().partition(|it| it.is_deleted);
        for files in [deleted, named] {
            Self::split(
                files,
                0,
                &|all| all.iter().map(|it| it.figure(by_growth)).sum::<u64>() >= least,
                &mut entries,
            );
        }
        entries.sort_by_key(|it| Reverse(it.figure(by_growth)));
        entries.truncate(MOST_ENTRIES);
        entries
    }

    /// The paths have their first `known` bytes in common.
    fn split(files: Vec<Self>, known: usize, is_large: &dyn Fn(&[Self]) -> bool, entries: &mut Vec<Self>) {
        let mut below = BTreeMap::<String, Vec<Self>>::new();
        for file in files {
            let end = file.path[known..].find('/').map_or(file.path.len(), |at| known + at + 1);
            below.entry(file.path[..end].into()).or_default().push(file);
        }
        let mut rest = Vec::new();
        for (path, files) in below {
            match is_large(&files) {
                true if path.len() > known && path.ends_with('/') => {
                    Self::split(files, path.len(), is_large, entries)
                }
                true => entries.extend(files.into_iter().reduce(Self::join)),
                false => rest.extend(files),
            }
        }
        entries.extend(rest.into_iter().map(Self::directory_if_sampled).reduce(Self::join));
    }

    fn directory_if_sampled(mut self) -> Self {
        if self.count > 1 && self.is_estimate {
            self.path.truncate(self.path.rfind('/').map_or(self.path.len(), |at| at + 1));
        }
        self
    }

    fn join(mut self, other: Self) -> Self {
        if self.path != other.path {
            let same = self.path.bytes().zip(other.path.bytes()).take_while(|(a, b)| a == b).count();
            let end = self.path.as_bytes()[..same].iter().rposition(|it| *it == b'/');
            self.path.truncate(end.map_or(0, |at| at + 1));
        }
        let owners = |a: BTreeSet<Owner>, b| a.into_iter().chain(b).take(MOST_OWNERS).collect();
        Self {
            count: self.count + other.count,
            bytes: self.bytes + other.bytes,
            growth_bytes: self.growth_bytes + other.growth_bytes,
            is_estimate: self.is_estimate || other.is_estimate,
            is_size: self.is_size || other.is_size,
            writers: owners(self.writers, other.writers),
            readers: owners(self.readers, other.readers),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn summary(files: impl IntoIterator<Item = (String, u64)>) -> Vec<(String, u64, u64)> {
        let file = |(path, bytes)| Files { path, count: 1, bytes, ..Files::default() };
        let entries = Files::summarize(files.into_iter().map(file).collect(), false);
        entries.into_iter().map(|it| (it.path, it.count, it.bytes)).collect()
    }

    #[test]
    fn a_large_file_stands_alone_and_small_ones_go_by_their_directory() {
        let small = (0..100).map(|it| (format!("/var/cache/{}/{it}", it % 20), 3));
        let entries = summary(small.chain([("/var/log/é.log".into(), 500), ("/var/log/è.log".into(), 1)]));
        let expected = [("/var/log/é.log", 1, 500), ("/var/cache/", 100, 300), ("/var/log/è.log", 1, 1)];
        assert_eq!(entries, expected.map(|(path, count, bytes)| (path.to_owned(), count, bytes)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_byte_is_lost_or_counted_twice(files in prop::collection::vec(("[/éèa]{0,5}", 1..99u64), 0..10)) {
            let all: u64 = files.iter().map(|it| it.1).sum();
            prop_assert_eq!(summary(files).iter().map(|it| it.2).sum::<u64>(), all);
        }
    }
}
