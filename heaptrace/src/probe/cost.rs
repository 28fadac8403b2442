//! Estimates the CPU time that tracing takes from the target.
//!
//! The probes count their hits and time a sample of their own runs. They cannot time the trap that
//! leads to them, so heaptrace measures that on a few instructions of its own.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use heaptrace_common::probe::{Cookie, Function, Role};
use heaptrace_common::state::Counters;

use super::attach::{Attacher, Attachment, Reach};
use super::{Probe, ReturnProbe};
use crate::target::maps;
use crate::target::module::Module;

/// Nanoseconds for each thing that [`Counters`] counts.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub emulated: f64,
    pub stepped: f64,
    pub returned: f64,
    pub system_call: f64,
}

impl Default for Prices {
    /// Typical of a virtual machine. They stand until the measurement is done.
    fn default() -> Self {
        Self { emulated: 400.0, stepped: 4000.0, returned: 300.0, system_call: 50.0 }
    }
}

impl Prices {
    pub fn total_ns(&self, counters: &Counters) -> f64 {
        counters.emulated_hits as f64 * self.emulated
            + counters.stepped_hits as f64 * self.stepped
            + counters.return_hits as f64 * self.returned
            + counters.system_calls as f64 * self.system_call
            + counters.busy_ns as f64
    }

    /// Also returns the probes that it used, for the caller to take out.
    pub fn measure(attacher: &Attacher) -> Result<(Self, Attachment)> {
        let module = Module::new(std::fs::File::open("/proc/self/exe")?, "heaptrace".into(), None)?;
        let mappings = maps::read(Path::new("/proc/self"))?;
        let idle = Cookie::new(Role::Idle, Function::Free);
        let probe = |function: extern "C" fn(), cookie| {
            let address = function as usize as u64;
            let mapping = mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&address));
            let mapping = mapping.context("heaptrace cannot find its own code")?;
            anyhow::Ok(Probe {
                offset: address - mapping.start + mapping.offset,
                cookie,
                lead: 0,
                return_probe: ReturnProbe::Never,
                description: String::new(),
            })
        };
        let probes =
            [probe(emulated, idle)?, probe(stepped, idle)?, probe(returning, idle.with(Cookie::RETURNS))?];
        let tid = rustix::thread::gettid().as_raw_pid() as u32;
        let attachment = attacher.attach(&module, &probes, Reach::Thread(tid))?;
        let [emulated, stepped, returning] = [emulated, stepped, returning].map(|f| time(|| black_box(f)()));
        Ok((
            Self { emulated, stepped, returned: (returning - emulated).max(0.0), ..Self::default() },
            attachment,
        ))
    }
}

/// The time of a system call that does nothing. Its rise is what `--growth` costs every process.
pub fn time_system_call() -> f64 {
    time(|| {
        black_box(rustix::process::getppid());
    })
}

/// The best of several rounds, in nanoseconds a call.
fn time(call: impl Fn()) -> f64 {
    const CALLS: u32 = 100;
    let round = |_| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / f64::from(CALLS)
    };
    (0..5).map(round).fold(f64::INFINITY, f64::min)
}

/// Defines a function of exactly these instructions.
macro_rules! instructions {
    ($name:ident, $x86:literal, $arm64:literal) => {
        // SAFETY: each body returns at once, and changes no register that its caller relies on.
        #[unsafe(naked)]
        extern "C" fn $name() {
            cfg_select! {
                target_arch = "x86_64" => std::arch::naked_asm!($x86),
                target_arch = "aarch64" => std::arch::naked_asm!($arm64),
                _ => std::arch::naked_asm!("bx lr"),
            }
        }
    };
}

instructions!(emulated, "push rax; pop rax; ret", "adr x9, .; ret");
instructions!(returning, "push rcx; pop rcx; ret", "adr x10, .; ret");
instructions!(stepped, "test rax, rax; ret", "mov x9, x0; ret");
