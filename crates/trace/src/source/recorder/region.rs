//! The memory that a process and its forked children record into. heaptrace cannot map it, and so reads and writes it as a file.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use bytemuck::Pod;
use heaptrace_common::preload::{Channel, ControlBlock, RULE_BUCKETS, Ring, Settings, Wakeup};
use heaptrace_common::python::Interpreter;
use heaptrace_common::recorder::{CHANNEL, RING, RING_WORDS, SHARED_BYTES};
use heaptrace_common::rule::{Bucket, Rule};
use heaptrace_os::files::{self, ReadAt};
use heaptrace_os::process::maps::{self, Mapping};
use heaptrace_os::procfs::{self, Proc};

use crate::gate::recorder::HEARTBEAT;
use crate::source::preload::reader::{Cursors, Reader};

macro_rules! in_channel {
    ($field:ident) => {
        CHANNEL + offset_of!(Channel, $field) as u64
    };
}

pub struct Region {
    pub inode: u64,
    /// It can be read after its processes have exited, which takes root. Otherwise `file` is the memory of one of them.
    pub outlasts_processes: bool,
    file: Mutex<File>,
    /// Where it begins in `file`.
    start: u64,
    /// A copy of the channel's, by the bucket's index.
    rules: Mutex<foldhash::HashMap<usize, Bucket>>,
}

/// What the processes have counted.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub lost_events: u32,
    pub busy_ns: u64,
    pub unkept_samples: u32,
    pub has_left_out_children: bool,
    pub is_closed: bool,
}

/// heaptrace's copy of a ring.
#[derive(Default)]
pub struct RingCopy {
    words: Vec<AtomicU64>,
    cursors: [AtomicU64; 3],
    pub reader: Reader,
}

impl RingCopy {
    pub fn new() -> Self {
        let words = std::iter::repeat_with(AtomicU64::default).take(RING_WORDS).collect();
        Self { words, cursors: Default::default(), reader: Reader::of_copy() }
    }
}

impl Region {
    pub fn open(pid: u32, memory: &File, address: u64, settings: &Settings) -> Result<Self> {
        let proc = Proc::live(pid).context("it has exited")?;
        let mappings = proc.mappings()?;
        let mapping = maps::at(&mappings, address)
            .filter(|it| it.is_recorders())
            .context("it has no memory in which to record calls")?;
        // The process may have put any file that it can read in that place.
        let is_anonymous = |file: &File| {
            file.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 0 && it.len() == SHARED_BYTES)
        };
        let located = files::root::locate(None, &proc.mapped_file(mapping.range())).filter(is_anonymous);
        let own =
            located.and_then(|it| File::options().read(true).write(true).open(procfs::fd_path(&it)).ok());
        let (outlasts_processes, start) = (own.is_some(), if own.is_some() { 0 } else { address });
        let file = own.map_or_else(|| memory.try_clone(), Ok)?.into();
        let region = Self { inode: mapping.inode, outlasts_processes, file, start, rules: Mutex::default() };
        // A page fault in the middle of a record would hold up all that come after it.
        region.file().write_all_at(&vec![0; 8 * RING_WORDS], start + RING)?;
        region.write(0, settings)?;
        Ok(region)
    }

    pub fn is_among(&self, mappings: &[Mapping]) -> bool {
        mappings.iter().any(|it| it.is_recorders() && it.inode == self.inode)
    }

    fn file(&self) -> std::sync::MutexGuard<'_, File> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For when the process that it was read through has gone.
    pub fn read_through(&self, memory: File) {
        *self.file() = memory;
    }

    fn read<T: Pod>(&self, offset: u64) -> io::Result<T> {
        self.file().value_at(self.start + offset)
    }

    fn write<T: Pod>(&self, offset: u64, value: &T) -> io::Result<()> {
        self.file().write_all_at(bytemuck::bytes_of(value), self.start + offset)
    }

    /// False once it cannot be read, or another trace has put its own in its place.
    pub fn is_of(&self, token: u64) -> bool {
        self.read::<u64>(offset_of!(Settings, token) as u64).is_ok_and(|found| found == token)
    }

    pub fn set_recording(&self, what: u64) {
        let _ = self.write(offset_of!(ControlBlock, recording) as u64, &what);
    }

    pub fn set_short_copies(&self, suffice: bool) {
        let _ = self.write(in_channel!(short_copies), &u32::from(suffice));
    }

    /// Its first word says that it is there, and so is written last.
    pub fn set_interpreter(&self, interpreter: Interpreter) {
        let at = in_channel!(interpreter);
        if self.read::<u64>(at).is_ok_and(|seed| seed == 0) {
            let _ = self
                .write(at, &Interpreter { seed: 0, ..interpreter })
                .and(self.write(at, &interpreter.seed));
        }
    }

    fn with_bucket<T>(&self, key: u64, work: impl FnOnce(usize, &Bucket) -> T) -> T {
        let index = (key >> (64 - RULE_BUCKETS.trailing_zeros())) as usize;
        work(index, self.rules.lock().unwrap_or_else(PoisonError::into_inner).entry(index).or_default())
    }

    pub fn has_rules(&self) -> bool {
        !self.rules.lock().unwrap_or_else(PoisonError::into_inner).is_empty()
    }

    pub fn rule(&self, key: u64) -> Option<Rule> {
        self.with_bucket(key, |_, bucket| bucket.find(key))
    }

    pub fn install(&self, key: u64, rule: Rule) {
        self.with_bucket(key, |index, bucket| {
            bucket.install(key, rule, key);
            let _ = self.write(in_channel!(rules) + (index * size_of::<Bucket>()) as u64, &bucket.words());
        });
    }

    /// Also tells the calls that have stopped waiting for room that it is worth it again.
    pub fn beat(&self, heartbeat: u32) -> io::Result<()> {
        const _: () = assert!(offset_of!(Wakeup, is_stalled) == offset_of!(Wakeup, heartbeat) + 4);
        self.write(HEARTBEAT, &[heartbeat, 0])
    }

    pub fn beat_alone(&self, heartbeat: u32) -> io::Result<()> {
        self.write(HEARTBEAT, &heartbeat)
    }

    pub fn counts(&self) -> io::Result<Counts> {
        let [left_out, unkept_samples]: [u32; 2] =
            self.read(offset_of!(ControlBlock, children_left_out) as u64)?;
        Ok(Counts {
            lost_events: self.read::<u64>(in_channel!(lost_events))? as u32,
            busy_ns: self.read(in_channel!(busy_ns))?,
            unkept_samples,
            has_left_out_children: left_out != 0,
            is_closed: self.read::<u32>(in_channel!(is_closed))? != 0,
        })
    }

    /// Gives each new record to `take`. False if the ring's head makes no sense.
    pub fn empty(&self, copy: &mut RingCopy, take: impl FnMut(&[u64])) -> io::Result<bool> {
        let (head, [own_head, tail, given_up]) = (self.read::<u64>(in_channel!(head))?, &mut copy.cursors);
        let (mut position, given_up_before) = (*tail.get_mut(), *given_up.get_mut());
        if head == position || head.wrapping_sub(position) > RING_WORDS as u64 {
            return Ok(head == position);
        }
        while position < head {
            let first = position as usize % RING_WORDS;
            let words = &mut copy.words[first..RING_WORDS.min(first + (head - position) as usize)];
            position += words.len() as u64;
            // SAFETY: no other reference to the words exists, and any bits are valid in them.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words)) };
            self.file().read_exact_at(bytes, self.start + RING + 8 * first as u64)?;
        }
        *own_head.get_mut() = head;
        let cursors = Cursors { head: own_head, tail, given_up };
        let is_sound = copy.reader.read(Ring::new(&copy.words), &cursors, Instant::now(), take);
        if *given_up.get_mut() != given_up_before {
            self.write(in_channel!(given_up), given_up.get_mut())?;
        }
        self.write(in_channel!(tail), tail.get_mut()).map(|()| is_sound)
    }
}
