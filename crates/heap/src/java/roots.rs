//! Static fields, threads with their thread-locals and their stacks, and what native code keeps.

use std::ops::Range;
use std::time::{Duration, Instant};

use heaptrace_binary::runtime::hotspot::{Stacks, Variable};
use heaptrace_binary::runtime::peek::Peek;
use heaptrace_profile::JavaAuthor;
use heaptrace_profile::holders::Runtime;

use super::classes::source_name;
use super::fields::declared;
use super::vm::Vm;
use super::{JavaHeap, Slot, Target, Way, loaders, rank};
use crate::census::{Context, Owner, Root, Segment, Step};
use crate::reader::Reader;

/// A thread tells where its stack ends only while it is outside Java code, which it is now and then.
const WAIT_FOR_THREADS: Duration = Duration::from_millis(20);
const LARGEST_STACK: u64 = 8 << 20;

fn root(step: Step, slot: u64, way: Way, rank: u32) -> Root {
    let owner =
        if [rank::OWN_FIELDS, rank::OWN_LOCALS].contains(&rank) { Owner::User } else { Owner::Library };
    Root { step, address: slot, hint: way.into(), runtime: Runtime::Java, rank, owner }
}

fn place(context: &mut Context, name: &str) -> Step {
    context.labels.step(Segment::Place(name.into()))
}

impl JavaHeap {
    pub(super) fn all_roots(&mut self, context: &mut Context) -> Vec<Root> {
        let mut roots = self.roots_of_classes(context);
        let (threads, handles) = (threads(&self.vm, &mut context.reader), place(context, "JNI handles"));
        let step = context.labels.step(Segment::Field("<thread>".into()));
        for &thread in &threads {
            let (field, reader) = (thread.wrapping_add(self.vm.offsets.thread_object), &mut context.reader);
            let slot =
                if self.vm.get(&["OopHandle::_obj"]).is_some() { reader.long(field, 0) } else { Some(field) };
            roots.extend(slot.map(|slot| root(step, slot, Way::handle(Target::Root), rank::THREAD_LOCALS)));
        }
        let slots = jni_handles(&self.vm, &mut context.reader, &threads).into_iter();
        roots.extend(slots.map(|slot| {
            root(handles, slot, Way { slot: Slot::MaybeWide, target: Target::Plain }, rank::HANDLES)
        }));
        roots.extend(self.roots_of_stacks(context, &threads));
        roots
    }

    fn roots_of_classes(&mut self, context: &mut Context) -> Vec<Root> {
        let (mut roots, system) = (Vec::new(), place(context, "the JVM's classes and constants"));
        let [of_loaders, way] = [Target::Root, Target::Plain].map(Way::handle);
        self.disposable.clear();
        self.current.clear();
        for loader in loaders::list(&self.vm, &mut context.reader) {
            if loader.is_disposable {
                self.disposable.insert(loader.address, loader.into());
                continue;
            }
            self.current.insert(loader.address);
            let step = context.labels.step(Segment::Field(format!("<{}>", loader.type_name).into()));
            roots.extend((loader.handle != 0).then(|| root(step, loader.handle, of_loaders, rank::LOADERS)));
            for (class, name) in &loader.classes {
                let [Some(mirror), constants] = self.handles_of(&mut context.reader, *class) else {
                    continue;
                };
                roots.extend(constants.map(|slot| root(system, slot, way, rank::SYSTEM)));
                if context
                    .reader
                    .short(*class, self.vm.offsets.class_static_references)
                    .is_none_or(|count| count == 0)
                {
                    roots.push(root(system, mirror, of_loaders, rank::SYSTEM));
                    continue;
                }
                let rank = match JavaAuthor::of(name) {
                    JavaAuthor::User => rank::OWN_FIELDS,
                    JavaAuthor::Library => rank::LIBRARIES,
                    JavaAuthor::Jdk => rank::JDK,
                };
                roots.push(root(
                    context.labels.step(Segment::Scope(source_name(name).into())),
                    mirror,
                    of_loaders,
                    rank,
                ));
            }
        }
        roots
    }

    /// Where the pointers to a class's mirror and to the objects among its constants are.
    pub(super) fn handles_of(&self, reader: &mut Reader, class: u64) -> [Option<u64>; 2] {
        let offsets = &self.vm.offsets;
        [
            &[offsets.class_mirror][..],
            &[offsets.class_constants, offsets.pool_cache, offsets.cache_references],
        ]
        .map(|path| path.iter().try_fold(class, |at, offset| reader.long(at, *offset).filter(|it| *it != 0)))
    }

    /// The static fields of a class that are references. One that has a `ThreadLocal` gives that its name.
    pub(super) fn static_fields(
        &mut self,
        context: &mut Context,
        class: u64,
        mirror: u64,
    ) -> Vec<(u64, Step)> {
        let reader = &mut context.reader;
        if reader.int(class, self.vm.offsets.class_shape).is_none_or(|shape| shape.cast_signed() < 0)
            || reader.short(class, self.vm.offsets.class_static_references) == Some(0)
        {
            return Vec::new();
        }
        let mut fields = Vec::new();
        for field in
            declared(&self.vm, reader, class, true).into_iter().flatten().filter(|it| it.is_reference())
        {
            fields.push((field.offset, context.labels.attribute(Step::SAME, &field.name)));
            if field.signature.ends_with("ThreadLocal;")
                && let Some(hash) = self
                    .vm
                    .pointer(&mut context.reader, mirror, field.offset)
                    .and_then(|it| self.thread_local_hash(context, it))
                && let Some(name) = super::classes::name_of(&self.vm, &mut context.reader, class)
            {
                let step = context
                    .labels
                    .step(Segment::Frame(format!("{}.{}", source_name(&name), field.name).into()));
                let step = context.labels.then(step, Segment::Field(".get()".into()));
                self.thread_locals.insert(hash, (step, JavaAuthor::of(&name)));
            }
        }
        fields
    }

    /// It tells one `ThreadLocal` from another, wherever they move.
    pub(super) fn thread_local_hash(&mut self, context: &mut Context, object: u64) -> Option<u32> {
        self.primitive(context, object, "threadLocalHashCode").map(|it| it as u32)
    }

    fn roots_of_stacks(&mut self, context: &mut Context, threads: &[u64]) -> Vec<Root> {
        let (peek, mut roots) = (Peek::Memory(context.reader.memory), Vec::new());
        let mut stacks = Stacks::new(&self.vm.layout, &peek);
        for (range, is_exact) in used_stacks(&self.vm, &mut context.reader, threads) {
            context.reader.forget();
            let bytes = context.reader.bytes(range.start, (range.end - range.start) as usize);
            let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
            for ((slot, word), variable) in
                range.clone().step_by(8).zip(&words).zip(stacks.variables(range.start, &words))
            {
                let halves =
                    [*word as u32, (word >> 32) as u32].map(|half| self.vm.narrow.map(|it| it.expand(half)));
                let halves =
                    halves.map(|it| it.filter(|_| variable.as_ref().is_some_and(|it| it.is_compiled)));
                let found = match self.vm.reserved.contains(word) {
                    true => [Some((slot, Slot::MaybeWide)), None],
                    false => [0, 1].map(|half| {
                        halves[half]
                            .filter(|it| self.vm.reserved.contains(it))
                            .map(|_| (slot + 4 * half as u64, Slot::MaybeField))
                    }),
                };
                for (address, slot) in found.into_iter().flatten() {
                    let (step, rank) = name_of_local(context, variable.as_ref(), is_exact);
                    roots.push(root(step, address, Way { slot, target: Target::Plain }, rank));
                }
            }
        }
        roots
    }
}

fn name_of_local(context: &mut Context, variable: Option<&Variable>, is_exact: bool) -> (Step, u32) {
    let Some(Variable { method, name, .. }) = variable.filter(|_| is_exact) else {
        return (place(context, "the stacks of threads"), rank::STACKS);
    };
    let (class, own_name) = method.rsplit_once('.').unwrap_or_default();
    let frame =
        context.labels.step(Segment::Frame(format!("{}.{own_name}.<locals>", source_name(class)).into()));
    let step = name.as_ref().map_or(frame, |name| context.labels.attribute(frame, name));
    (step, if JavaAuthor::of(method) == JavaAuthor::User { rank::OWN_LOCALS } else { rank::LIBRARY_LOCALS })
}

fn threads(vm: &Vm, reader: &mut Reader) -> Vec<u64> {
    let listed = |reader: &mut Reader| {
        let list = vm.field(reader, 0, &["ThreadsSMRSupport::_java_thread_list"])?;
        let (first, count) = (
            vm.field(reader, list, &["ThreadsList::_threads"])?,
            reader.int(list, vm.get(&["ThreadsList::_length"])?)?,
        );
        Some((0..u64::from(count).min(1 << 17)).map_while(|index| reader.long(first, 8 * index)).collect())
    };
    reader.forget();
    match vm.get(&["JavaThread::_next"]) {
        Some(next) => {
            let first = vm.field(reader, 0, &["Threads::_thread_list"]);
            reader.linked(first, next)
        }
        None => listed(reader).unwrap_or_default(),
    }
}

/// Each with whether all of it is in use. Otherwise it goes on into frames that have returned.
fn used_stacks(vm: &Vm, reader: &mut Reader, threads: &[u64]) -> Vec<(Range<u64>, bool)> {
    /// The state of a thread that runs Java code.
    const IN_JAVA: u32 = 8;
    let (offsets, begun, state) =
        (&vm.offsets, Instant::now(), vm.get(&["JavaThread::_thread_state"]).unwrap_or(0));
    let bounds = |thread: &u64| {
        let base = reader.long(*thread, offsets.thread_stack_base)?;
        Some((
            *thread,
            base.checked_sub(reader.long(*thread, offsets.thread_stack_bytes)?.min(LARGEST_STACK))?..base,
        ))
    };
    let (mut running, mut stacks) = (Vec::from_iter(threads.iter().filter_map(bounds)), Vec::new());
    loop {
        running.retain(|(thread, range)| {
            reader.forget_page(thread.wrapping_add(offsets.thread_anchor));
            let of_core = reader
                .memory
                .threads()
                .iter()
                .filter(|_| !reader.is_live)
                .filter_map(|it| it.stack_pointer)
                .find(|it| range.contains(it));
            let top = reader.long(*thread, offsets.thread_anchor).filter(|it| range.contains(it)).or(of_core);
            // The return address into the last frame, and its frame pointer, are just below.
            stacks.extend(top.map(|top| ((top & !7).saturating_sub(16)..range.end, true)));
            top.is_none() && reader.int(*thread, state) == Some(IN_JAVA)
        });
        if running.is_empty() || !reader.is_live || begun.elapsed() > WAIT_FOR_THREADS {
            break;
        }
        std::thread::yield_now();
    }
    stacks.extend(running.into_iter().filter_map(|(_, range)| {
        Some((reader.memory.touched(range.clone()).first()?.start..range.end, false))
    }));
    stacks
}

/// The slots of the global references, and of the threads' local ones.
fn jni_handles(vm: &Vm, reader: &mut Reader, threads: &[u64]) -> Vec<u64> {
    const BLOCK: u64 = 64;
    let mut slots = Vec::new();
    // The storage has a name and an array of blocks, in either order. The array starts with its room and its length.
    let storage = reader.long(vm.offsets.global_handles, 0).unwrap_or(0);
    let array = [0, 8].into_iter().find_map(|offset| {
        let array = reader.long(storage, offset)?;
        let (room, count) = (reader.long(array, 0)?, reader.long(array, 8)?);
        (room.is_power_of_two() && room < 1 << 24 && count <= room).then_some((array, count))
    });
    for index in 0..array.map_or(0, |(_, count)| count) {
        let block = array.and_then(|(array, _)| reader.long(array, 24 + 8 * index)).unwrap_or(0);
        let used = reader.long(block, 8 * BLOCK).unwrap_or(0);
        slots.extend((0..BLOCK).filter(|it| used >> it & 1 != 0).map(|it| block.wrapping_add(8 * it)));
    }
    for thread in threads {
        let first = reader.long(*thread, vm.offsets.thread_handles);
        for block in reader.linked(first, vm.offsets.handles_next) {
            let count = reader.int(block, vm.offsets.handles_count).map_or(0, |it| u64::from(it).min(32));
            slots.extend((0..count).map(|it| block.wrapping_add(8 * it)));
            if count < 32 {
                break;
            }
        }
    }
    slots
}
