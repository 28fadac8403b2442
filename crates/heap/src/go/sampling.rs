//! Reads the samples and the goroutines of a running process, which takes no census, and turns the sampling on.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use heaptrace_binary::runtime::go::Author;
use heaptrace_common::sampling::{next_distance, scale};
use heaptrace_os::files::ReadAt;
use heaptrace_os::memory::LiveProcess;
use heaptrace_profile::Site;
use heaptrace_profile::goroutines::{self, Goroutines};

use super::process::Process;
use super::samples::{Earlier, Figures, recount};
use super::stacks::Unwinder;
use super::word;
use crate::Names;
use crate::native::Files;
use crate::reader::Reader;

/// Go's default, in bytes between samples.
const USUAL_RATE: u64 = 512 << 10;

/// What the runtime's samples say.
pub struct Samples {
    /// The mean of the bytes between two. Zero if sampling is off, and then there are no sites.
    pub rate: u64,
    /// It has been on since the process started.
    pub is_from_start: bool,
    pub sites: Vec<Site>,
}

/// A Go process. If this has turned its sampling on, dropping it turns that off again.
pub struct Sampler {
    pub pid: u32,
    /// It can call C.
    pub has_cgo: bool,
    /// When it was opened.
    pub was_sampling: bool,
    /// Its memory, which no later process or program has, and the address of the rate.
    written: Option<(File, u64)>,
    earlier: Option<Earlier>,
}

impl Samples {
    /// Counts as live only the sampled blocks that each site still lists.
    pub fn recount(&mut self) {
        self.sites.iter_mut().for_each(|site| recount(site, self.rate));
    }
}

impl Sampler {
    /// `None` unless the process is Go's and may be read. It fails for one whose runtime is not known.
    pub fn open(pid: u32) -> Option<Result<Self>> {
        let mut sampler = Self { pid, has_cgo: false, was_sampling: false, written: None, earlier: None };
        let found = sampler.try_with(|_, process, reader| {
            let rate = process.rate_variable().and_then(|it| word(reader, it));
            Ok((process.image.program.has_cgo(), rate > Some(0)))
        });
        Some(found.transpose()?.map(|found| {
            (sampler.has_cgo, sampler.was_sampling) = found;
            sampler
        }))
    }

    fn try_with<T>(
        &self,
        action: impl FnOnce(&LiveProcess, &mut Process, &mut Reader) -> Result<T>,
    ) -> Result<Option<T>> {
        let Ok(mut live) = LiveProcess::open(self.pid) else { return Ok(None) };
        if live.bring_in_nothing().is_err() {
            return Ok(None);
        }
        let mut reader = Reader::new(&live, true)?;
        let process = Process::find(&Names::new(&live), &mut Files::default(), &mut reader);
        process.map(|process| action(&live, &mut process?, &mut reader)).transpose()
    }

    fn with<T>(
        &self,
        action: impl FnOnce(&LiveProcess, &mut Process, &mut Reader) -> Result<T>,
    ) -> Result<T> {
        self.try_with(action)?
            .with_context(|| format!("process {} has exited, or runs another program", self.pid))
    }

    /// If sampling is off, this writes Go's default to `runtime.MemProfileRate`, as any program may at any time.
    pub fn turn_on(&mut self) -> Result<()> {
        self.written = self.with(|live, process, reader| {
            let address = process.rate_variable().context("its rate of sampling cannot be found")?;
            let memory = live.proc().writable_memory()?;
            if memory.value_at::<u64>(address)? != 0 {
                return Ok(None);
            }
            memory.write_all_at(&USUAL_RATE.to_le_bytes(), address)?;
            let distance = || next_distance(scale(USUAL_RATE), RandomState::new().hash_one(()) as u32);
            for (at, value) in process.fair_start(reader, USUAL_RATE, distance) {
                let _ = memory.write_all_at(&value.to_le_bytes(), at);
            }
            Ok(Some((memory, address)))
        })?;
        if self.has_turned_on() {
            self.earlier = self.with(|_, process, reader| Ok(process.samples_so_far(reader)))?;
        }
        Ok(())
    }

    pub fn has_turned_on(&self) -> bool {
        self.written.is_some()
    }

    pub fn samples(&self, figures: Figures) -> Result<Samples> {
        let (pid, has_turned_on) = (self.pid, self.has_turned_on());
        self.with(|_, process, reader| {
            let rate = process.rate_variable().and_then(|it| word(reader, it));
            let rate = rate.context("its rate of sampling cannot be found")?.cast_signed().max(0) as u64;
            let sites = if rate == 0 {
                Some(Vec::new())
            } else {
                process.sites(reader, pid, rate, figures, self.earlier.as_ref())
            };
            let sites = sites.context("its samples are damaged or in swap")?;
            Ok(Samples { rate, is_from_start: !has_turned_on && process.has_profile(), sites })
        })
    }

    /// The program's own, with their stacks alone.
    pub fn goroutines(&self) -> Result<Vec<Goroutines>> {
        self.with(|_, process, reader| {
            let mut unwinder =
                Unwinder::new(process, reader).context("its goroutines have unknown fields")?;
            let mut groups = process.groups(&mut unwinder, reader);
            groups.retain(|it| it.author != Author::Runtime);
            Ok(goroutines::ranked(process.describe(reader, &groups)))
        })
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // The program may have chosen a rate of its own since.
        if let Some((memory, address)) = &self.written
            && memory.value_at(*address).is_ok_and(|rate: u64| rate == USUAL_RATE)
        {
            let _ = memory.write_all_at(&[0; 8], *address);
        }
    }
}
