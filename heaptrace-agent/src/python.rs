//! Walks the frames of CPython's current thread, by the layout that the collector has found.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use heaptrace_common::event::{Header, ending};
use heaptrace_common::python::{
    self as records, ABSENT, Code, FILE_BYTES, Frame, Interpreter, LINES_BYTES, Layout, NAME_BYTES, Part,
};
use heaptrace_common::{MAX_FRAMES, mix, preload};

use crate::calls::Traced;
use crate::linux::{self, PAGE, elf};
use crate::ring::words;
use crate::session::Session;
use crate::walk::sent;

/// Neither takes a lock or needs the GIL.
static THIS_THREAD: AtomicUsize = AtomicUsize::new(0);
static IS_FINALIZING: AtomicUsize = AtomicUsize::new(0);

pub fn find_functions() {
    let finalizing = [c"Py_IsFinalizing", c"_Py_IsFinalizing"].into_iter().find_map(elf::find_anywhere);
    IS_FINALIZING.store(finalizing.unwrap_or(0), Relaxed);
    THIS_THREAD.store(elf::find_anywhere(c"PyGILState_GetThisThreadState").unwrap_or(0), Relaxed);
}

#[inline(always)]
pub fn is_there(session: &Session) -> bool {
    cfg!(target_pointer_width = "64") && session.channel.interpreter[0].load(Acquire) != 0
}

fn thread_state(traced: &Traced, interpreter: &Interpreter) -> Option<u64> {
    static LOOKED_AGAIN: AtomicBool = AtomicBool::new(false);
    // The program has loaded Python as a plug-in.
    if THIS_THREAD.load(Relaxed) == 0 && !LOOKED_AGAIN.swap(true, Relaxed) {
        find_functions();
    }
    let call = |function: &AtomicUsize| {
        let address = function.load(Relaxed);
        let is_loaded = (interpreter.start..interpreter.end).contains(&(address as u64)) && address != 0;
        // SAFETY: the function takes nothing, and its library is still where it was.
        is_loaded.then(|| unsafe { core::mem::transmute::<usize, extern "C" fn() -> usize>(address)() })
    };
    // Python then frees the states of its other threads, which may still run.
    if call(&IS_FINALIZING)? as u32 != 0 && traced.thread.tid.get() != linux::pid() {
        return None;
    }
    call(&THIS_THREAD).filter(|state| *state != 0).map(|state| state as u64)
}

/// A thread's own frames and their code last while it is in this call. This guards against a signal handler's
/// finding a frame that is half made.
#[inline(always)]
fn is_readable(start: u64, bytes: u64) -> bool {
    let (first, last) = (start as usize / PAGE, start.saturating_add(bytes.max(1) - 1) as usize / PAGE);
    let is_known = first == last && READABLE[first % READABLE.len()].load(Relaxed) == !first;
    start.is_multiple_of(8) && (is_known || are_readable(first, last))
}

/// The complements of the numbers of pages that have been found readable.
static READABLE: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];

#[inline(never)]
fn are_readable(first: usize, last: usize) -> bool {
    for page in first..=last {
        let known = &READABLE[page % READABLE.len()];
        if known.load(Relaxed) != !page {
            if !linux::is_readable(page * PAGE) {
                return false;
            }
            known.store(!page, Relaxed);
        }
    }
    true
}

/// A structure that has been found readable.
#[derive(Clone, Copy)]
struct Object {
    address: u64,
    words: u32,
}

impl Object {
    #[inline(always)]
    fn at(address: u64, bytes: u32) -> Option<Self> {
        (bytes as usize <= LINES_BYTES && is_readable(address, bytes.into()))
            .then_some(Self { address, words: bytes.div_ceil(8) })
    }

    /// A field, in the low bits. Zero past the end.
    #[inline(always)]
    fn field(self, offset: u32) -> u64 {
        if offset / 8 >= self.words {
            return 0;
        }
        // SAFETY: the word is aligned, and within the pages that were checked.
        unsafe { (self.address as *const u64).add(offset as usize / 8).read_volatile() >> (offset % 8 * 8) }
    }
}

/// Adds the frames to the hash of the native stack. Gives their number and how they end, unless there are none.
#[inline(never)]
pub fn walk(
    traced: &Traced,
    header: Header,
    hash: &mut u64,
    mut keep: impl FnMut(usize, Frame),
) -> Option<(usize, u32)> {
    /// The least of the owners that the evaluator's own frames have.
    const EVALUATOR: u8 = 3;
    /// From 3.14 on, a reference to the code has a flag in its lowest bit.
    const TAG: u64 = 1;
    let session = traced.session;
    let interpreter: Interpreter = preload::load(&session.channel.interpreter);
    let layout = &interpreter.layout;
    let pointer = |base: u64, offset: u32| Some(Object::at(base.wrapping_add(offset.into()), 8)?.field(0));
    let mut next = pointer(thread_state(traced, &interpreter)?, layout.thread_frame)?;
    if layout.cframe_frame != ABSENT {
        next = pointer(next, layout.cframe_frame)?;
    }
    let limit = (2 * session.settings.stack_depth as usize + 2).min(MAX_FRAMES);
    let (mut count, mut last) = (0, (0, 0));
    let ending = loop {
        if next == 0 {
            break ending::ROOT;
        }
        if count >= limit {
            break ending::DEPTH;
        }
        let Some(object) = Object::at(next, layout.frame_bytes) else { break ending::STUCK };
        let mut frame = Frame { code: 0, instruction: 0, is_entry: 1 };
        if layout.frame_owner == ABSENT || (object.field(layout.frame_owner) as u8) < EVALUATOR {
            let code = object.field(layout.frame_code) & !TAG;
            if code != last.0 {
                match identify(session, &interpreter, header, code) {
                    Ok(id) => last = (code, id),
                    Err(ending) => break ending,
                }
            }
            let base = if layout.code_instructions == ABSENT { 0 } else { code };
            let is_entry = match layout.frame_is_entry {
                ABSENT => layout.frame_owner == ABSENT,
                offset => object.field(offset) as u8 != 0,
            };
            let instruction = object.field(layout.frame_instruction).wrapping_sub(base) as i32;
            frame = Frame { code: last.1, instruction, is_entry: is_entry.into() };
        }
        *hash = mix(*hash ^ frame.code, u64::from(frame.instruction as u32) << 1 | u64::from(frame.is_entry));
        keep(count, frame);
        (count, next) = (count + 1, object.field(layout.frame_previous));
    };
    *hash = mix(*hash, ending.into());
    (count > 0 || ending != ending::ROOT).then_some((count, ending))
}

/// The id of a code object that the collector has, or how the walk ends.
///
/// A code object can die, and another take its address and those of its parts. Only their contents tell the two
/// apart. So an object is trusted for a thousandth of the time that it has lasted.
#[inline(always)]
fn identify(session: &Session, interpreter: &Interpreter, header: Header, code: u64) -> Result<u64, u32> {
    const LONGEST_TRUST_NS: u64 = 2_000_000;
    let layout = &interpreter.layout;
    let object = Object::at(code, layout.code_bytes).filter(|it| it.field(8) == interpreter.code_type);
    let object = object.ok_or(ending::STUCK)?;
    let (name, file, lines) =
        (object.field(layout.code_name), object.field(layout.code_file), object.field(layout.code_lines));
    let key = mix(
        code ^ name.rotate_left(21),
        file ^ lines.rotate_left(42) ^ object.field(layout.code_first_line) << 32,
    );
    let table = &session.channel.known_code;
    let [check, id, first_seen_ns, trusted_until_ns] = &table[(key >> 32) as usize % table.len()];
    let (known, now_ns) = (id.load(Acquire), header.time_ns);
    if check.load(Relaxed) ^ known == key && now_ns < trusted_until_ns.load(Relaxed) {
        return Ok(known);
    }
    let found = describe(session, layout, header, object).ok_or(ending::LOST)?;
    if check.swap(key ^ found, Relaxed) != key ^ found {
        id.store(found, Release);
        first_seen_ns.store(now_ns, Relaxed);
    }
    let trust_ns = (now_ns.saturating_sub(first_seen_ns.load(Relaxed)) >> 10).min(LONGEST_TRUST_NS);
    trusted_until_ns.store(now_ns + trust_ns, Relaxed);
    Ok(found)
}

/// Hashes what names a code object's frames, and sends that if it is new. `None` if there is no room.
#[inline(never)]
fn describe(session: &Session, layout: &Layout, header: Header, object: Object) -> Option<u64> {
    const ROOM: [usize; 3] = [NAME_BYTES, FILE_BYTES, LINES_BYTES];
    const MOST_HASHED_BYTES: u32 = 256;
    let mut code = Code {
        header: Header { kind: records::CODE, flags: 0, ..header },
        first_line: object.field(layout.code_first_line) as i32,
        first_traceable: object.field(layout.code_first_traceable) as i32,
        ..Code::default()
    };
    let mut id =
        mix(u64::from(layout.frame_instruction ^ layout.code_bytes << 8) << 32, code.first_line as u64);
    let mut contents = [Object { address: 0, words: 0 }; 3];
    for (index, offset) in [layout.code_name, layout.code_file, layout.code_lines].into_iter().enumerate() {
        let address = object.field(offset);
        let found = Object::at(address, size_of::<records::ObjectHead>() as u32).and_then(|head| {
            let head = core::array::from_fn(|word| head.field(8 * word as u32));
            let (start, part) = layout.contents(address, &head, index < 2);
            Some((Object::at(start, part.bytes.min(ROOM[index] as u32))?, part))
        });
        (contents[index], code.parts[index]) =
            found.unwrap_or((contents[index], Part { object: address, bytes: 0, width: 0 }));
        // What is not hashed is told apart by its address, and so is what could not be read.
        let Part { bytes, width, .. } = code.parts[index];
        id = mix(
            id,
            if width != 0 && bytes <= MOST_HASHED_BYTES {
                bytes.into()
            } else {
                address ^ u64::from(bytes) << 40
            },
        );
        for at in (0..bytes.min(MOST_HASHED_BYTES)).step_by(8) {
            id = mix(id, contents[index].field(at) << (8 * 8u32.saturating_sub(bytes - at)));
        }
    }
    code.id = id | 1;
    if sent(session, code.id).load(Acquire) != code.id {
        let (head, starts) = (words(&code), [0, NAME_BYTES, NAME_BYTES + FILE_BYTES]);
        let word = |index: usize| match index.checked_sub(head.len()).map(|index| index * 8) {
            None => head[index],
            Some(at) => {
                let part = usize::from(at >= starts[1]) + usize::from(at >= starts[2]);
                contents[part].field((at - starts[part]) as u32)
            }
        };
        session.send(head.len() + starts[2] / 8 + contents[2].words as usize, word).then_some(())?;
        sent(session, code.id).store(code.id, Release);
    }
    Some(code.id)
}
