//! Keeps memory in each container and kind of variable. Prints each variable's usable bytes as JSON, and waits for its
//! input to end.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, RwLock, Weak};

const COUNT: u64 = 3000;

unsafe extern "C" {
    fn malloc_usable_size(block: *mut u8) -> usize;
}

struct Counting;

// SAFETY: it passes each call on as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the block has just come from malloc.
        unsafe {
            let block = System.alloc(layout);
            IN_USE.fetch_add(malloc_usable_size(block), Relaxed);
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives a block of this allocator's.
        unsafe {
            IN_USE.fetch_sub(malloc_usable_size(block), Relaxed);
            System.dealloc(block, layout);
        }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static IN_USE: AtomicUsize = AtomicUsize::new(0);

pub struct Session {
    pub token: String,
}

trait Sink: Send + Sync {
    fn write(&self, session: Session);
}

#[derive(Default)]
struct Recorder {
    lines: Mutex<VecDeque<Session>>,
}

impl Sink for Recorder {
    fn write(&self, session: Session) {
        self.lines.lock().unwrap().push_back(session);
    }
}

struct State {
    observers: Mutex<Vec<Weak<Session>>>,
    shared: Mutex<Vec<Arc<Session>>>,
    by_age: RwLock<BTreeMap<u64, Session>>,
    sink: Box<dyn Sink>,
}

static SESSIONS: LazyLock<Mutex<HashMap<u64, Session>>> = LazyLock::new(Mutex::default);
static STATE: OnceLock<Arc<State>> = OnceLock::new();

fn measure(path: &str, size: usize, mut keep: impl FnMut(u64, Session)) -> String {
    let before = IN_USE.load(Relaxed);
    (0..COUNT).for_each(|key| keep(key, Session { token: "x".repeat(size) }));
    format!("{path:?}: {}", IN_USE.load(Relaxed) - before)
}

fn main() {
    let (observers, shared, by_age) = Default::default();
    let state = STATE.get_or_init(|| Arc::new(State { observers, shared, by_age, sink: Box::new(Recorder::default()) }));
    let mut pending = Vec::new();
    let truth = [
        measure("holders::SESSIONS", 1200, |key, session| drop(SESSIONS.lock().unwrap().insert(key, session))),
        measure("holders::STATE.by_age", 900, |key, session| drop(state.by_age.write().unwrap().insert(key, session))),
        measure("holders::STATE.shared", 700, |_, session| state.shared.lock().unwrap().push(Arc::new(session))),
        measure("holders::STATE.sink.lines", 500, |_, session| state.sink.write(session)),
        measure("holders::main::pending", 300, |_, session| pending.push(Box::new(session))),
    ];
    state.observers.lock().unwrap().extend(state.shared.lock().unwrap().iter().map(Arc::downgrade));
    println!("{{{}}}", truth.join(", "));
    std::io::stdin().lines().for_each(drop);
    std::hint::black_box(&pending);
}
