//! Keeps each process's code in step with the records, so that an address means what it meant at the time of a call.

use std::collections::VecDeque;

use heaptrace_os::own::descriptors;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::Note;

use super::files::Backing;
use super::{Event, Feedback, Files, MappingChange, MappingEvent, Notes, Processes};

pub(super) fn proc_of(pid: u32) -> Proc {
    Proc::live(pid).unwrap_or_else(|| Proc::of(pid))
}

#[derive(Default)]
pub(super) struct Mappings {
    pub files: Files,
    /// Those that wait for the records to catch up with them, oldest first.
    waiting: VecDeque<MappingEvent>,
}

impl Mappings {
    pub fn queue(&mut self, events: &mut Vec<MappingEvent>) {
        if !events.is_empty() {
            self.waiting.extend(events.drain(..));
            self.waiting.make_contiguous().sort_by_key(|mapping| mapping.time_ns);
        }
    }

    /// Applies the mappings up to `time_ns`.
    pub fn apply(
        &mut self,
        time_ns: u64,
        processes: &mut Processes,
        notes: &mut Notes,
        source: &mut dyn Feedback,
    ) {
        while let Some(MappingEvent { time_ns, pid, change }) =
            self.waiting.pop_front_if(|mapping| mapping.time_ns <= time_ns)
        {
            match (change, processes.get_mut(&pid)) {
                (MappingChange::Lost, _) => self.inspect_again(time_ns, processes, notes, source),
                (_, None) => {}
                (MappingChange::Cleared, Some(process)) => {
                    (process.code, process.allocators, process.caveats, process.jit) = Default::default();
                    process.root = self.files.root(&proc_of(pid)).or(process.root.take());
                }
                (MappingChange::Mapped(mapping), Some(process)) => {
                    let proc = if mapping.inode == 0 { Proc::of(pid) } else { proc_of(pid) };
                    let backing = self.files.open(&proc, process.root.as_ref(), &mapping, false);
                    process.code.map(&mapping, backing.clone());
                    if let Backing::File(file) = backing {
                        process.note_file(&file);
                        notes.add(source.notify(Event::FileMapped { pid, file: &file, time_ns }, processes));
                    }
                    if mapping.inode != 0
                        && let Err(error) = descriptors::check()
                    {
                        notes.add([Note::NewCodeUnreadable { error: error.to_string() }]);
                    }
                }
            }
        }
    }

    /// After mappings were lost, `/proc` is the best that is left.
    fn inspect_again(
        &mut self,
        time_ns: u64,
        processes: &mut Processes,
        notes: &mut Notes,
        source: &mut dyn Feedback,
    ) {
        notes.add([Note::MappingsLost]);
        processes.values_mut().for_each(|process| drop(process.inspect(&mut self.files)));
        for (&pid, process) in processes.iter() {
            for file in process.code.files() {
                notes.add(source.notify(Event::FileMapped { pid, file, time_ns }, processes));
            }
        }
    }
}
