//! Measures what a trap costs on this machine, by probing a few instructions of heaptrace's own.

use std::hint::black_box;
use std::sync::Mutex;

use anyhow::{Context, Result};
use heaptrace_common::probe::{Cookie, Function, Role};
use heaptrace_os::elf::Module;
use heaptrace_os::procfs::Proc;

use super::attach::{Attacher, Attachment, Reach};
use crate::probe::{Probe, ReturnProbe};
use crate::source::bpf::cost::{Prices, time};

/// If it fails, the prices stay as they are.
pub fn measure_into(attacher: &Attacher, prices: &Mutex<Prices>) {
    if let Ok((measured, _probes)) = measure(attacher) {
        prices.lock().into_iter().for_each(|mut prices| *prices = measured);
    }
}

/// Also returns the probes that it used, which are slow to take out.
fn measure(attacher: &Attacher) -> Result<(Prices, Attachment)> {
    let module = Module::new(std::fs::File::open(Proc::own().executable())?, "heaptrace".into(), None)?;
    let mappings = Proc::own().mappings()?;
    let probe = |function: extern "C" fn()| {
        let address = function as usize as u64;
        let mapping = mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&address));
        let mapping = mapping.context("heaptrace cannot find its own code")?;
        anyhow::Ok(Probe {
            offset: address - mapping.start + mapping.offset,
            cookie: Cookie::new(Role::Idle, Function::Free),
            lead: 0,
            return_probe: ReturnProbe::Never,
            description: String::new(),
        })
    };
    let probes = [probe(emulated)?, probe(stepped)?];
    let tid = rustix::thread::gettid().as_raw_pid() as u32;
    let attachment = attacher.attach(&module, &probes, Reach::Thread(tid))?;
    let [emulated, stepped] = [emulated, stepped].map(|f| time(|| black_box(f)()));
    Ok((Prices { emulated, stepped, ..Prices::default() }, attachment))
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
instructions!(stepped, "test rax, rax; ret", "mov x9, x0; ret");
