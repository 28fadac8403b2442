//! Walks a thread's Python frames. The probes and the preloaded library run this same code, and differ only in
//! how they reach memory.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{
    ABSENT, CODE, Code, EVALUATOR_OWNS, FRAMES, Frame, Frames, Interpreter, Layout, ObjectHead, PART_BYTES,
    Part,
};
use crate::event::{Header, ending};
use crate::shared::{load, store, volatile};
use crate::{MAX_FRAMES, mix};

/// The process whose frames are walked, and the tables of what the collector knows of it.
///
/// A `read_` method is false if the memory is not there. A field comes in the low bits of a word, and is of the
/// structure that was read last. `PART` is an index in [`Code::parts`].
pub trait Target {
    fn read_frame(&mut self, layout: &Layout, address: u64) -> bool;
    fn frame_field(&self, offset: u32) -> u64;
    fn read_code(&mut self, layout: &Layout, address: u64) -> bool;
    fn code_field(&self, offset: u32) -> u64;
    /// Calls [`describe`], which is large and rarely needed, out of line.
    fn describe(&mut self, layout: &Layout) -> bool;
    fn read_head(&mut self, object: u64) -> Option<&ObjectHead>;
    fn read_part<const PART: usize>(&mut self, start: u64, bytes: u32) -> bool;
    /// It does not depend on what follows the part's end.
    fn part_word<const PART: usize>(&self, index: usize) -> u64;
    /// Where a code object is described.
    fn record(&mut self) -> &mut Code;
    /// Sends that with its parts, unless the collector has it. False if there is no room.
    fn send_record(&self) -> bool;
    fn known_code(&self, slot: u32) -> Option<&'static KnownCode>;
    /// `None` where a look at the code object costs no more than one at this.
    fn seen_frame(&mut self, slot: u32) -> Option<&mut SeenFrame>;
}

/// A code object can die, and another take its address and those of its parts. Only their contents tell the two
/// apart, and those are slow to read. So an object is trusted for a thousandth of the time that it has lasted.
#[repr(C)]
pub struct KnownCode {
    /// The object's key xor its id, so that a slot which two threads are writing matches no key.
    check: AtomicU64,
    id: AtomicU64,
    first_seen_ns: AtomicU64,
    trusted_until_ns: AtomicU64,
}

/// A frame that an earlier walk of the thread passed. One that is still at the same place, code and instruction gets
/// its id for as long as that is trusted, with no look at the code object.
#[repr(C)]
pub struct SeenFrame {
    check: u64,
    id: u64,
    trusted_until_ns: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Walk {
    /// The address of the next frame, or zero.
    pub frame: u64,
    pub count: u64,
    hash: u64,
    /// The code object that was identified last.
    code: u64,
    id: u64,
    trusted_until_ns: u64,
    /// It comes last, so that the frames can follow it.
    pub head: Frames,
}

impl Walk {
    /// `hash` is that of the native stack.
    #[inline(always)]
    pub fn begin(&mut self, header: &Header, hash: u64) {
        self.head.header = *header;
        (self.head.header.kind, self.head.header.flags) = (FRAMES, 0);
        self.head.ending = ending::ROOT.into();
        (self.count, self.code, self.hash) = (0, 0, hash);
    }

    /// The hash of the whole stack. `None` if the thread has no frames.
    #[inline(always)]
    pub fn finish(&self) -> Option<u64> {
        (self.count != 0 || self.head.ending != ending::ROOT.into())
            .then_some(mix(self.hash, self.head.ending))
    }

    /// Describes the next frame in `frame`, and moves to its caller. False if the walk ends before it.
    #[inline(always)]
    pub fn step(
        &mut self,
        target: &mut impl Target,
        python: &Interpreter,
        depth: u32,
        frame: &mut Frame,
    ) -> bool {
        /// From 3.14 on, a reference to the code has a flag in its lowest bit.
        const TAG: u64 = 1;
        if self.count >= u64::from((2 * depth + 2).min(MAX_FRAMES as u32)) {
            self.head.ending = ending::DEPTH.into();
            return false;
        }
        let layout = &python.layout;
        self.head.ending = ending::STUCK.into();
        if !target.read_frame(layout, self.frame) {
            return false;
        }
        *frame = Frame { code: 0, instruction: 0, is_entry: 1 };
        if layout.frame_owner == ABSENT || (target.frame_field(layout.frame_owner) as u8) < EVALUATOR_OWNS {
            let code = target.frame_field(layout.frame_code) & !TAG;
            let base = if layout.code_instructions == ABSENT { 0 } else { code };
            frame.instruction = target.frame_field(layout.frame_instruction).wrapping_sub(base) as i32;
            frame.is_entry = match layout.frame_is_entry {
                ABSENT => u32::from(layout.frame_owner == ABSENT),
                offset => u32::from(target.frame_field(offset) as u8 != 0),
            };
            let check = mix(mix(python.seed ^ self.frame, code), u64::from(frame.instruction as u32));
            if let Some(seen) = target.seen_frame((check >> 32) as u32)
                && seen.check == check
                && self.head.header.time_ns < seen.trusted_until_ns
            {
                (self.code, self.id, self.trusted_until_ns) = (code, seen.id, seen.trusted_until_ns);
            } else if code != self.code && !self.identify(target, python, code) {
                return false;
            } else if let Some(seen) = target.seen_frame((check >> 32) as u32) {
                *seen = SeenFrame { check, id: self.id, trusted_until_ns: self.trusted_until_ns };
            }
            frame.code = self.id;
        }
        let place = u64::from(frame.instruction as u32) << 1 | u64::from(frame.is_entry);
        self.hash = mix(self.hash ^ frame.code, place);
        (self.frame, self.count) = (target.frame_field(layout.frame_previous), self.count + 1);
        self.head.ending = ending::ROOT.into();
        true
    }

    /// Finds the id of a code object, and makes sure that the collector has that.
    #[inline(always)]
    fn identify(&mut self, target: &mut impl Target, python: &Interpreter, code: u64) -> bool {
        const TYPE_AT: u32 = 8;
        const SIZE_AT: u32 = 16;
        const LONGEST_TRUST_NS: u64 = 2_000_000;
        let layout = &python.layout;
        if !target.read_code(layout, code) || target.code_field(TYPE_AT) != python.code_type {
            return false;
        }
        let mut key = mix(python.seed ^ code, target.code_field(layout.code_name).rotate_left(21));
        key ^= target.code_field(layout.code_file) ^ target.code_field(layout.code_lines).rotate_left(42);
        key = mix(key, target.code_field(layout.code_first_line) << 32 ^ target.code_field(SIZE_AT));
        let Some(known) = target.known_code((key >> 32) as u32) else { return false };
        (self.code, self.id) = (code, load(&known.id, Acquire));
        self.trusted_until_ns = load(&known.trusted_until_ns, Relaxed);
        if load(&known.check, Relaxed) ^ self.id == key && self.head.header.time_ns < self.trusted_until_ns {
            return true;
        }
        target.record().header = self.head.header;
        if !target.describe(layout) {
            self.head.ending = ending::LOST.into();
            return false;
        }
        let now_ns = self.head.header.time_ns;
        self.id = target.record().id;
        if load(&known.check, Relaxed) != key ^ self.id {
            store(&known.check, key ^ self.id, Relaxed);
            store(&known.id, self.id, Release);
            store(&known.first_seen_ns, now_ns, Relaxed);
        }
        let age_ns = now_ns.saturating_sub(load(&known.first_seen_ns, Relaxed));
        self.trusted_until_ns = now_ns + (age_ns >> 10).min(LONGEST_TRUST_NS);
        store(&known.trusted_until_ns, self.trusted_until_ns, Relaxed);
        true
    }
}

/// Fills the record from the code object that was read last, and sends it. False if there is no room.
#[inline(always)]
pub fn describe(target: &mut impl Target, layout: &Layout) -> bool {
    let first_line = target.code_field(layout.code_first_line) as i32;
    let first_traceable = match layout.code_first_traceable {
        ABSENT => 0,
        offset => target.code_field(offset) as i32,
    };
    let record = target.record();
    (record.header.kind, record.first_line, record.first_traceable) = (CODE, first_line, first_traceable);
    record.id = mix(u64::from(layout.frame_instruction ^ layout.code_bytes << 8) << 32, first_line as u64);
    add_part::<0>(target, layout, layout.code_name);
    add_part::<1>(target, layout, layout.code_file);
    add_part::<2>(target, layout, layout.code_lines);
    target.record().id |= 1;
    target.send_record()
}

/// Reads the part that the code object has at `offset`, and adds it to the id.
#[inline(always)]
fn add_part<const PART: usize>(target: &mut impl Target, layout: &Layout, offset: u32) {
    const MOST_HASHED_WORDS: usize = 32;
    let object = target.code_field(offset);
    target.record().parts[PART] = Part { object, bytes: 0, width: 0 };
    if let Some(head) = target.read_head(object)
        && let (start, part) = layout.contents(object, head, PART < 2)
        && target.read_part::<PART>(start, part.bytes.min(PART_BYTES[PART] as u32))
    {
        target.record().parts[PART] = part;
    }
    // What is not hashed is told apart by its address, and so is what could not be read.
    let Code { id, parts, .. } = target.record();
    let (bytes, width) = (volatile(&parts[PART].bytes), volatile(&parts[PART].width));
    let is_hashed = width != 0 && bytes as usize <= MOST_HASHED_WORDS * 8;
    let mut id = mix(*id, if is_hashed { bytes.into() } else { object ^ u64::from(bytes) << 40 });
    for index in 0..MOST_HASHED_WORDS {
        // A fresh read each time leaves the verifier nothing to track.
        if index as u32 * 8 >= volatile(&target.record().parts[PART].bytes) {
            break;
        }
        id = mix(id, target.part_word::<PART>(index));
    }
    target.record().id = id;
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAME: u64 = 8;
    const CODE_OBJECT: u64 = 96;
    const NAME: u64 = 160;

    /// One frame, of a code object whose three parts are all one short string.
    struct Memory {
        words: [u64; 26],
        frame: u64,
        head: ObjectHead,
        record: Code,
        known: &'static KnownCode,
    }

    impl Memory {
        fn new() -> Self {
            let mut words = [0; _];
            words[1..4].copy_from_slice(&[0, CODE_OBJECT, 7]);
            words[12..17].copy_from_slice(&[1, 0xc0de, 0, NAME, 40]);
            words[22..].copy_from_slice(&[1, 0, 0x60, b'f'.into()]);
            let [check, id, first_seen_ns, trusted_until_ns] = Default::default();
            let known = Box::leak(Box::new(KnownCode { check, id, first_seen_ns, trusted_until_ns }));
            Self { words, frame: 0, head: [0; _], record: Code::default(), known }
        }

        fn word(&self, address: u64) -> u64 {
            self.words[address as usize / 8]
        }

        fn walk(&mut self, time_ns: u64) -> (Vec<Frame>, u64) {
            let layout = Layout {
                frame_code: 8,
                frame_instruction: 16,
                frame_is_entry: ABSENT,
                frame_owner: ABSENT,
                code_name: 24,
                code_file: 24,
                code_lines: 24,
                code_first_line: 32,
                code_instructions: ABSENT,
                ascii_bytes: 40,
                ..Layout::default()
            };
            let python = Interpreter { code_type: 0xc0de, layout, ..Interpreter::default() };
            let (mut walk, mut frame, mut frames) = (Walk::default(), Frame::default(), Vec::new());
            walk.begin(&Header { time_ns, ..Header::default() }, 0);
            walk.frame = FRAME;
            while walk.frame != 0 && walk.step(self, &python, 2, &mut frame) {
                frames.push(frame);
            }
            (frames, walk.head.ending)
        }
    }

    impl Target for Memory {
        fn read_frame(&mut self, _: &Layout, address: u64) -> bool {
            self.frame = address;
            address == FRAME
        }

        fn frame_field(&self, offset: u32) -> u64 {
            self.word(self.frame + u64::from(offset))
        }

        fn read_code(&mut self, _: &Layout, address: u64) -> bool {
            address == CODE_OBJECT
        }

        fn code_field(&self, offset: u32) -> u64 {
            self.word(CODE_OBJECT + u64::from(offset))
        }

        fn describe(&mut self, layout: &Layout) -> bool {
            describe(self, layout)
        }

        fn read_head(&mut self, object: u64) -> Option<&ObjectHead> {
            self.head = core::array::from_fn(|index| self.word(object + 8 * index as u64));
            Some(&self.head)
        }

        fn read_part<const PART: usize>(&mut self, _: u64, _: u32) -> bool {
            true
        }

        fn part_word<const PART: usize>(&self, _: usize) -> u64 {
            self.word(NAME + 40)
        }

        fn record(&mut self) -> &mut Code {
            &mut self.record
        }

        fn send_record(&self) -> bool {
            true
        }

        fn known_code(&self, _: u32) -> Option<&'static KnownCode> {
            Some(self.known)
        }

        fn seen_frame(&mut self, _: u32) -> Option<&mut SeenFrame> {
            None
        }
    }

    #[test]
    fn a_walk_says_how_it_ends() {
        for (word, value, count, ending) in [
            (1, 0, 1, ending::ROOT),
            (1, FRAME, 6, ending::DEPTH),
            (1, 64, 1, ending::STUCK),
            (13, 1, 0, ending::STUCK),
        ] {
            let mut memory = Memory::new();
            memory.words[word] = value;
            let (frames, found) = memory.walk(1);
            assert_eq!((frames.len(), found), (count, ending.into()));
            assert!(frames.iter().all(|it| (it.code, it.instruction) == (memory.record.id, 7)));
        }
    }

    #[test]
    fn code_is_trusted_for_a_thousandth_of_its_age() {
        let mut memory = Memory::new();
        let first = memory.walk(0).0[0].code;
        assert_eq!((memory.walk(1 << 20).0[0].code, memory.record.first_line), (first, 40));
        memory.words[25] = b'g'.into();
        assert_eq!(memory.walk((1 << 20) + 1023).0[0].code, first);
        assert_ne!(memory.walk((1 << 20) + 1024).0[0].code, first);
    }
}
