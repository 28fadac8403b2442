//! Takes load addresses out of what is served: they would undo the target's address space randomization.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use heaptrace_profile::{Frame, Profile};

/// No process has an address with this bit.
const MADE_UP: u64 = 1 << 62;

/// Gives each frame an address that is made up. Collectors tell stacks apart by their addresses, so those stay
/// distinct, and the same from one profile to the next.
#[derive(Default)]
pub struct Disguise {
    /// Secret, so that an address cannot be found by trying them all.
    key: RandomState,
}

impl Disguise {
    pub fn apply(&self, profile: &mut Profile) {
        // It holds the originals, so that no two share a pointer.
        let mut done = HashMap::default();
        for frame in profile.sites.iter_mut().flat_map(|site| &mut site.frames) {
            let both = || (frame.clone(), Arc::new(self.frame(frame)));
            *frame = done.entry(Arc::as_ptr(frame)).or_insert_with(both).1.clone();
        }
    }

    fn frame(&self, frame: &Frame) -> Frame {
        let address = match frame.offset {
            // The file itself says where it is loaded.
            Some(offset) if offset == frame.address => offset,
            Some(offset) => {
                let module = FixedState::default().hash_one((&frame.module, &frame.build_id));
                (MADE_UP | module >> 34 << 32).wrapping_add(offset)
            }
            None => MADE_UP | self.key.hash_one(frame.address) >> 2,
        };
        let function = match &frame.function {
            Some(name) => Some(without_addresses(name)),
            // Its label would be its address.
            None => frame.offset.is_none().then(|| "[unknown code]".into()),
        };
        Frame { address, function, ..frame.clone() }
    }
}

/// A JVM names a lambda's class after its address, as in `Shop$$Lambda/0x00007f3c14000a00`.
fn without_addresses(name: &str) -> String {
    let mut parts = name.split("0x");
    let mut shown = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        shown.extend(if part.len() - rest.len() >= 12 { ["0x…", rest] } else { ["0x", part] });
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_stay_distinct_and_tell_nothing_of_where_they_were_loaded() {
        let disguise = Disguise::default();
        let in_file = |module: &str, base: u64| {
            let (module, offset) = (Some(module.into()), Some(0x1234));
            disguise.frame(&Frame { module, offset, address: base + 0x1234, ..Frame::default() })
        };
        assert_eq!(in_file("/a.so", 0x7f00_0000_0000), in_file("/a.so", 0x7e00_0000_0000));
        assert_ne!(in_file("/a.so", 1 << 40).address, in_file("/b.so", 1 << 40).address);
        assert_eq!(in_file("/a.so", 1 << 40).label(), "a.so+0x1234");

        let generated = |address| disguise.frame(&Frame { address, ..Frame::default() });
        assert_eq!(generated(0x7f00_0000_1000), generated(0x7f00_0000_1000));
        assert_ne!(generated(0x7f00_0000_1000).address, generated(0x7f00_0000_1001).address);
        assert!(generated(0x7f00_0000_1000).address >= MADE_UP);
        assert_eq!(generated(0x7f00_0000_1000).label(), "[unknown code]");
        assert_eq!(without_addresses("A$$Lambda/0x00007f3c14000a00.run<0x10>"), "A$$Lambda/0x….run<0x10>");
    }
}
