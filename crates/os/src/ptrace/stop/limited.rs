//! A stop for reading. Its tracer is a thread of its own, which ends it on time whatever the reader is doing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::bpf_registers::RegisterReader;
use super::{Activity, Effect, Plan, Stop, ThreadState};
use crate::machine::{Machine, Thread};
use crate::ptrace::tracer::{NoSuspend, Tracer, receive};

/// About what it takes to let one thread go.
const TO_RELEASE_A_THREAD: Duration = Duration::from_micros(30);

/// What a reader needs of a stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Memory that holds still.
    Memory,
    /// That, and the registers of every thread.
    Registers,
}

pub(crate) struct LimitedStop {
    release: Option<mpsc::Sender<()>>,
    tracer: Option<Tracer<(StopOutcome, Activity)>>,
    _no_suspend: NoSuspend,
}

impl LimitedStop {
    /// Gives the threads too, or why they did not stop. Those that were spared may lack their registers.
    pub fn new(
        pid: u32,
        machine: Machine,
        need: Need,
        plan: Plan,
        activity: Activity,
    ) -> Result<(Self, Result<Vec<Thread>>)> {
        let _no_suspend = NoSuspend::begin();
        let ((release, released), (report, reported)) = (mpsc::channel::<()>(), mpsc::channel());
        let tracer = Tracer::spawn("heaptrace", move |_| {
            let mut outcome = StopOutcome::default();
            let (mut stop, reader) = match prepare(pid, machine, need, plan, activity) {
                Ok(prepared) => prepared,
                Err(error) => {
                    let _ = report.send(Err(error));
                    return (outcome, Activity::default());
                }
            };
            // The release is part of the pause, and this thread may be slow to wake for it.
            let to_release = TO_RELEASE_A_THREAD * stop.states.len() as u32;
            stop.plan.limit = plan.limit.map(|limit| limit.saturating_sub(limit / 25 + to_release));
            let threads = hold(&mut stop, reader.as_ref());
            if threads.is_ok() & report.send(threads).is_ok() {
                let limit = stop.plan.limit.filter(|_| !stop.threads.is_empty()).unwrap_or(Duration::MAX);
                outcome.still = released.recv_timeout(limit.saturating_sub(stop.pause()))
                    != Err(RecvTimeoutError::Timeout)
                    && stop.spared.values().all(|look| stop.pause() < limit && look.has_slept());
            }
            outcome.pause = stop.release(true);
            (outcome, std::mem::take(&mut stop.activity))
        });
        let tracer = Some(tracer.context("cannot start a thread")?);
        let stop = Self { release: Some(release), tracer, _no_suspend };
        Ok((stop, receive(pid, &reported).unwrap_or_else(|| Err(anyhow!("the thread that stops it failed")))))
    }

    /// Lets the threads go. The outcome is not still if the limit has done that already.
    pub fn end(&mut self) -> Option<(StopOutcome, Activity)> {
        self.release = None;
        self.tracer.take().map(Tracer::finish)
    }
}

impl Drop for LimitedStop {
    fn drop(&mut self) {
        self.end();
    }
}

fn prepare(
    pid: u32,
    machine: Machine,
    need: Need,
    mut plan: Plan,
    activity: Activity,
) -> Result<(Stop, Option<RegisterReader>)> {
    if need == Need::Memory {
        return Ok((Stop::prepare(pid, plan, activity)?, None));
    }
    plan.sleepers = Some(Effect::Repaired);
    let mut first = Stop::prepare(pid, Plan { expected: Duration::ZERO, ..plan }, activity)?;
    let may_be_spared =
        |look: &ThreadState| look.effect > Effect::Repaired || first.activity.is_transferring(look.tid);
    let reader = first.states.values().any(may_be_spared).then(|| RegisterReader::load(machine)).flatten();
    // Loading takes a while, after which the first looks are out of date.
    Ok((Stop::prepare(pid, plan, std::mem::take(&mut first.activity))?, reader))
}

fn hold(stop: &mut Stop, reader: Option<&RegisterReader>) -> Result<Vec<Thread>> {
    stop.hold()?;
    let mut threads: Vec<_> = stop.threads.iter().map(|it| it.tracee.thread(&it.registers)).collect();
    for look in stop.spared.values() {
        let read = reader.filter(|_| !stop.is_overdue()).and_then(|reader| reader.thread(look.tid));
        threads.push(read.unwrap_or_else(|| look.thread()));
    }
    Ok(threads)
}

/// What happened between a stop and its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct StopOutcome {
    pub pause: Duration,
    /// No thread ran, so all that was read belongs to one moment.
    pub still: bool,
}
