//! The input is a list of changes to a real core, so that it gets past the search for the arenas.

#![no_main]

use std::collections::HashMap;
use std::sync::LazyLock;

const PACKED: [&[u8]; 2] = [
    include_bytes!("../../tests/samples/cores/aarch64.core.zst"),
    include_bytes!("../../tests/samples/cores/armhf.core.zst"),
];

/// Each core, and the offsets of its uncommon words: headers, links and counts rather than payload.
static SAMPLES: LazyLock<[(Vec<u8>, Vec<usize>); 2]> = LazyLock::new(|| {
    PACKED.map(|packed| {
        let core = zstd::decode_all(packed).unwrap();
        let mut places = HashMap::<_, Vec<usize>>::new();
        for (index, word) in core.chunks_exact(4).enumerate() {
            places.entry(word).or_default().push(index * 4);
        }
        let mut uncommon: Vec<usize> = places.into_values().flat_map(|all| all.into_iter().take(8)).collect();
        uncommon.sort_unstable();
        (core, uncommon)
    })
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, kept, changes @ ..] = input else { return };
    let (core, places) = &SAMPLES[usize::from(choice & 1)];
    let mut core = core.clone();
    for [high, low, word @ ..] in changes.as_chunks::<10>().0 {
        let at = places[usize::from(u16::from_be_bytes([*high, *low])) % places.len()];
        core[at..].iter_mut().zip(word).for_each(|(byte, change)| *byte ^= change);
    }
    if choice & 2 != 0 {
        core.truncate(core.len() / 256 * usize::from(*kept));
    }
    heaptrace_fuzz::examine(&core, false);
});
