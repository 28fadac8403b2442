//! Sorts blocks into groups: by class where a vtable tells it, else by size and kind of content.

use std::collections::BTreeMap;

use heaptrace_profile::census::{EXAMPLES, Group, Kind};
use heaptrace_profile::units;

use super::signature::Bucket;
use crate::Names;
use crate::names::Vtable;

/// A size that holds less than this share of the heap is merged with its neighbours, up to the next
/// power of two. Otherwise buffers of every length would hide as thousands of small groups.
const OWN_GROUP_SHARE: u64 = 100;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Class(String),
    /// The vtable's place.
    Nameless(String),
    Size(Kind, u64),
    Band(Kind, u32),
}

/// The groups, and the group of each bucket.
pub(super) fn group(names: &Names, buckets: Vec<Bucket>) -> (Vec<Group>, Vec<u32>) {
    let classes = classes(names, &buckets);
    let mut keys: Vec<Key> = (buckets.iter().map(|bucket| bucket.signature))
        .map(|signature| match classes.get(&signature.vtable) {
            Some(Key::Class(name)) if signature.array => Key::Class(format!("{name}[]")),
            Some(class) => class.clone(),
            None => Key::Size(signature.content, signature.size),
        })
        .collect();

    let mut bytes = BTreeMap::new();
    for (key, bucket) in keys.iter().zip(&buckets) {
        *bytes.entry(key.clone()).or_insert(0) += bucket.count * bucket.signature.size;
    }
    let least = bytes.values().sum::<u64>() / OWN_GROUP_SHARE;
    for key in &mut keys {
        if let Key::Size(kind, size) = *key
            && bytes[key] < least
        {
            *key = Key::Band(kind, size.ilog2());
        }
    }

    let mut numbers: BTreeMap<&Key, u32> = keys.iter().map(|key| (key, 0)).collect();
    numbers.values_mut().zip(0..).for_each(|(number, next)| *number = next);
    let mut groups = vec![Group { min_size: u64::MAX, ..Group::default() }; numbers.len()];
    for (key, mut bucket) in keys.iter().zip(buckets) {
        let (group, size) = (&mut groups[numbers[key] as usize], bucket.signature.size);
        (group.min_size, group.max_size) = (group.min_size.min(size), group.max_size.max(size));
        group.examples.append(&mut bucket.examples);
        group.examples.sort_by_key(|example| example.address);
        group.examples.truncate(EXAMPLES);
    }
    numbers.keys().zip(&mut groups).for_each(|(key, group)| label(key, group));
    (groups, keys.iter().map(|key| numbers[key]).collect())
}

/// The class of each first word that really is a vtable pointer.
fn classes(names: &Names, buckets: &[Bucket]) -> BTreeMap<u64, Key> {
    let mut words: Vec<u64> = buckets.iter().map(|bucket| bucket.signature.vtable).collect();
    words.sort_unstable();
    words.dedup();
    let (mut classes, mut nameless) = (BTreeMap::new(), Vec::new());
    for word in words {
        match names.vtable(word) {
            Vtable::Of(name) => _ = classes.insert(word, Key::Class(name)),
            Vtable::Nameless => nameless.push(word),
            Vtable::No => {}
        }
    }
    for (&word, symbol) in nameless.iter().zip(names.symbols(&nameless)) {
        let class = match symbol {
            // Any other symbol is a table of functions that happens to follow two zeros.
            Some(symbol) => symbol.name.strip_prefix("vtable for ").map(|name| Key::Class(name.into())),
            None => Some(Key::Nameless(names.place(word).unwrap_or_else(|| format!("{word:#x}")))),
        };
        classes.extend(class.map(|class| (word, class)));
    }
    classes
}

fn label(key: &Key, group: &mut Group) {
    (group.kind, group.description) = match key {
        Key::Class(name) => {
            group.name = Some(name.clone());
            (Kind::Class, name.clone())
        }
        Key::Nameless(place) => (Kind::Class, format!("class with its vtable at {place}")),
        Key::Size(kind, _) | Key::Band(kind, _) => {
            let (least, most) = (units::count(group.min_size), units::count(group.max_size));
            let sizes = if least == most { least } else { format!("{least} to {most}") };
            let content = format!("{kind:?}").to_lowercase();
            (*kind, format!("{content} ({sizes} B)"))
        }
    };
}
