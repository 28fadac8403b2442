//! Python's roots: the modules, and then the frames of the threads. The user's own come first among each.

use heaptrace_profile::holders::Runtime;
use heaptrace_profile::python::is_users;

use super::classes::Base;
use super::{FRAME, MODULE, PythonHeap};
use crate::census::{Context, Owner, Root, Segment};

const OWN_MODULES: u32 = 0;
const OTHER_MODULES: u32 = 1;
/// One more for each frame inward. The inner ones come and go, and must not take the credit from those that last.
const OWN_FRAMES: u32 = 10;
const OTHER_FRAMES: u32 = 500;
const DEEPEST: u32 = 400;

/// `sys.modules` is among the first words of an interpreter's state.
const SEARCHED: u64 = 16 << 10;
const MOST_LISTED: usize = 1 << 14;
const MODULE_DICT: u64 = 16;
const THREAD_NEXT: u64 = 8;

impl PythonHeap<'_> {
    pub(super) fn python_roots(&mut self, context: &mut Context) -> Vec<Root> {
        let (mut roots, offsets) = (Vec::new(), self.offsets);
        let interpreters = list(context, self.interpreters, offsets.interpreter_next.into());
        for &interpreter in &interpreters {
            roots.extend(self.modules_of(context, interpreter).unwrap_or_default());
        }
        for interpreter in interpreters {
            for thread in
                list(context, interpreter.wrapping_add(offsets.interpreter_threads.into()), THREAD_NEXT)
            {
                for (depth, (address, code)) in (0..DEEPEST).zip(self.frames_of_thread(context, thread)) {
                    let (rank, owner) = if is_users(&code.file) {
                        (OWN_FRAMES, Owner::User)
                    } else {
                        (OTHER_FRAMES, Owner::Library)
                    };
                    roots.push(Root {
                        step: code.step,
                        address,
                        hint: FRAME,
                        runtime: Runtime::Python,
                        rank: rank + depth,
                        owner,
                    });
                }
            }
        }
        roots
    }

    /// The modules with their names. One is listed when its import is over, so it comes before those that import its
    /// variables. Only the main one is listed at the start.
    fn module_list(&mut self, context: &mut Context, interpreter: u64) -> Option<Vec<(String, u64)>> {
        let mut modules = (0..SEARCHED).step_by(8).find_map(|offset| {
            let dict =
                context.reader.field(interpreter, offset).filter(|it| self.native.zones.contains(*it))?;
            let first = self.is(context, dict, Base::Dict).then(|| self.entries(context, dict, 8))?;
            let is_it =
                first.into_iter().any(|(name, value)| name == "sys" && self.is(context, value, Base::Module));
            is_it.then(|| self.entries(context, dict, 1 << 20))
        })?;
        modules.sort_by_key(|(name, _)| name == "__main__" || name == "__mp_main__");
        Some(modules)
    }

    fn modules_of(&mut self, context: &mut Context, interpreter: u64) -> Option<Vec<Root>> {
        let modules = self.module_list(context, interpreter)?;
        let root = |(name, module): (String, u64)| {
            let dict = self
                .is(context, module, Base::Module)
                .then(|| context.reader.field(module, MODULE_DICT))??;
            (self.is(context, dict, Base::Dict) && self.modules.insert(module)).then_some(())?;
            let mut first = self.entries(context, dict, 16).into_iter();
            let file =
                first.find(|(key, _)| key == "__file__").and_then(|(_, file)| self.text(context, file, 1000));
            let is_own = name == "__main__" || file.is_some_and(|file| is_users(&file));
            let (rank, owner) =
                if is_own { (OWN_MODULES, Owner::User) } else { (OTHER_MODULES, Owner::Library) };
            let step = context.labels.step(Segment::Scope(name.as_str().into()));
            self.modules.insert(dict);
            self.module_names.insert(dict, name);
            Some(Root { step, address: module, hint: MODULE, runtime: Runtime::Python, rank, owner })
        };
        Some(modules.into_iter().filter_map(root).collect())
    }
}

/// The members of a linked list whose first is at `head`.
fn list(context: &mut Context, head: u64, next: u64) -> Vec<u64> {
    let first = context.reader.word(head);
    let all = std::iter::successors(first, |at| context.reader.field(*at, next));
    let mut seen = foldhash::HashSet::default();
    all.take_while(|at| *at != 0 && seen.insert(*at)).take(MOST_LISTED).collect()
}
