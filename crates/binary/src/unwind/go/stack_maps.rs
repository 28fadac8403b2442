//! The layout of a frame of Go's at one instruction: its size, and which of its words the collector would follow.

use std::ops::Range;

use heaptrace_os::files::ReadAt;

use super::{Function, Functions, field};

/// No frame has more words or more variables.
const MOST: u32 = 1 << 22;

/// Offsets are from the frame's stack pointer.
#[derive(Default)]
pub struct StackFrame {
    /// The distance to the caller's stack pointer.
    pub size: u64,
    /// `None` while the return address is still in its register.
    pub return_address_at: Option<u64>,
    /// The words that are live pointers, arguments included. `None` if the compiler does not tell.
    pub pointers: Option<Vec<u64>>,
    /// The variables whose addresses are taken, each with the size of its part that has pointers. They are live only
    /// while something points to them.
    pub objects: Vec<(Range<u64>, u64)>,
}

impl Functions {
    /// The frame that goes on at `address`. `None` if that is not Go's code.
    pub fn stack_frame(&self, address: u64) -> Option<StackFrame> {
        const MAP_INDEX: usize = 1;
        let (function, [arguments, locals, objects]) = (self.holding(address)?, [0, 1, 2]);
        let pushed = self.value(&function, field::FRAME_SIZES, address)? as u64;
        let (size, return_address_at) =
            if self.arm64 { (pushed, (pushed > 0).then_some(0)) } else { (pushed + 8, Some(pushed)) };
        // The caller's frame pointer is saved just above the locals.
        let (locals_end, arguments_start) = (pushed.saturating_sub(8), pushed + 8);
        let index = self.value_in(&function, MAP_INDEX, address.max(function.entry + 1) - 1).unwrap_or(0);
        let pointers = || {
            let (words, own) = self.bitmap(&function, locals, index)?;
            let start = locals_end.checked_sub(8 * words)?;
            let passed = self.bitmap(&function, arguments, index).unwrap_or_default().1;
            Some(Vec::from_iter(
                own.iter().map(|it| start + it).chain(passed.iter().map(|it| arguments_start + it)),
            ))
        };
        let object = |at: u64| {
            let [offset, size, pointer_bytes]: [i32; 3] = self.read_data(at)?;
            let start =
                if offset < 0 { locals_end } else { arguments_start }.checked_add_signed(offset.into())?;
            Some((start..start + u64::try_from(size).ok()?, pointer_bytes.unsigned_abs().into()))
        };
        let objects = self.data(&function, objects).and_then(|at| {
            let count = self.read_data::<u32>(at)?.min(MOST);
            (0..count.into()).map(|index: u64| object(at + 8 + 16 * index)).collect()
        });
        Some(StackFrame {
            size,
            return_address_at,
            pointers: pointers(),
            objects: objects.unwrap_or_default(),
        })
    }

    /// How many words one of the function's bitmaps covers, and the offsets of those that are set.
    fn bitmap(&self, function: &Function, number: usize, index: usize) -> Option<(u64, Vec<u64>)> {
        let (at, (file, start)) = (self.data(function, number)?, self.trees.as_ref()?);
        let [count, words]: [u32; 2] = self.read_data(at)?;
        let size =
            (words <= MOST && (index < count as usize || words == 0)).then_some(words.div_ceil(8) as usize)?;
        let bytes = file.bytes_at(start + at + 8 + (index * size) as u64, size).ok()?;
        let set = (0..words as usize).filter(|word| bytes[word / 8] >> (word % 8) & 1 != 0);
        Some((words.into(), set.map(|word| 8 * word as u64).collect()))
    }
}
