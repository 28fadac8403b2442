//! Boots one guest, under software emulation and with no network device.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use heaptrace_tests::{Process, Toolchain, guest::answer_requests};

use super::Machine;
use super::image::Image;
use super::system::{Arch, Release, System};
use crate::cache;
use crate::debian::Archive;

/// The taint flags for a bad page, an oops and a warning.
const KERNEL_FAULTS: u32 = 1 << 5 | 1 << 7 | 1 << 9;

/// The watchdogs are off because a busy host can stall a guest's CPU for long.
const KERNEL_ARGUMENTS: &str = "loglevel=3 panic=-1 oops=panic mitigations=off cryptomgr.notests \
    nowatchdog no_timer_check rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1";

/// Runs the `/job` script of `overlay`, and returns its exit status.
pub fn boot(system: System, machine: &Machine, overlay: &Path, toolchain: Toolchain) -> Result<u8> {
    let image = Image::prepare(system, &machine.packages)?;
    let scratch = tempfile::tempdir()?;
    let (initramfs, host) = (scratch.path().join("initramfs"), scratch.path().join("host"));
    image.write_initramfs(overlay, &initramfs)?;
    fs::create_dir(&host)?;

    let (emulator, board, cpu, console, bus) = match system.arch {
        Arch::X86_64 => ("x86_64", "pc", "Nehalem", "ttyS0", "pci"),
        // Return addresses are signed, as on current servers, but with a cipher that is cheap to emulate.
        Arch::Aarch64 => ("aarch64", "virt", "max,pauth-impdef=on,sve=off,sme=off", "ttyAMA0", "pci"),
        Arch::Armhf => ("arm", "virt", "cortex-a15", "ttyAMA0", "device"),
    };
    let mut qemu = qemu(emulator)?;
    qemu.args(["-accel", "tcg,thread=multi", "-machine", board, "-cpu", cpu, "-smp", "2"]);
    qemu.args(["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"]);
    qemu.args(["-serial", "stdio", "-m", &machine.memory]);
    qemu.arg("-kernel").arg(machine.kernel.as_ref().unwrap_or(&image.kernel)).arg("-initrd").arg(&initramfs);
    // Private BPF stacks are a hazard only where one run of a probe can preempt another.
    let preemption = if system.release == Release::TrixieBackports { "preempt=full" } else { "" };
    let clock = if system.arch == Arch::X86_64 { clock_arguments() } else { String::new() };
    qemu.arg("-append").arg(format!("console={console} {KERNEL_ARGUMENTS} {preemption} {clock}"));
    for (tag, directory) in [("host", Some(&host)), ("share", machine.share.as_ref())] {
        let Some(directory) = directory else { continue };
        let path = directory.to_string_lossy().replace(',', ",,");
        // With `mapped-xattr` or `passthrough` the host would need extended attributes or root.
        qemu.arg("-fsdev").arg(format!("local,id={tag},path={path},security_model=none"));
        qemu.arg("-device").arg(format!("virtio-9p-{bus},fsdev={tag},mount_tag={tag}"));
    }
    let end_with_parent = || {
        // SAFETY: this request takes no pointers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { qemu.pre_exec(end_with_parent) };

    let mut guest = Process::spawn_as_is(qemu.stdin(Stdio::null()).stderr(Stdio::piped()))?;
    let deadline = Instant::now() + Duration::from_secs(machine.timeout);
    while guest.is_running()? {
        ensure!(Instant::now() < deadline, "still running after {} s: see --timeout", machine.timeout);
        answer_requests(&host, toolchain)?;
        std::thread::sleep(Duration::from_millis(50));
    }
    guest.finish()?.success()?;
    let status = fs::read_to_string(host.join("status"));
    job_status(&status.context("the guest stopped before its job ended: its console, above, says why")?)
}

/// Tells an x86 guest the rate of its time stamp counter, which is the host's. On a busy host the guest's own measurement
/// can be wrong by a factor of 60, and it then falls back to a timer that is slow to emulate.
#[cfg(target_arch = "x86_64")]
fn clock_arguments() -> String {
    // Of three readings, the one that was least interrupted.
    let read = || {
        let readings = [(); 3].map(|()| {
            // SAFETY: every x86_64 processor has this instruction.
            let (time, ticks) = (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
            (time.elapsed(), time, ticks)
        });
        readings[0].min(readings[1]).min(readings[2])
    };
    let (_, start, first) = read();
    std::thread::sleep(Duration::from_millis(100));
    let (_, end, last) = read();
    format!("tsc=reliable tsc_early_khz={}", u128::from(last - first) * 1_000_000 / (end - start).as_nanos())
}

#[cfg(not(target_arch = "x86_64"))]
fn clock_arguments() -> String {
    String::new()
}

fn job_status(line: &str) -> Result<u8> {
    let Some((status, taint)) = line.trim().split_once(' ') else {
        bail!("the guest left the status {line:?}")
    };
    ensure!(
        taint.parse::<u32>()? & KERNEL_FAULTS == 0,
        "the guest's kernel reported a fault (taint {taint})"
    );
    Ok(status.parse()?)
}

/// Debian trixie's qemu, with its own libraries. Installing qemu can conflict with what a machine
/// has (a backported `qemu-utils` does), and this way every machine runs the same version.
fn qemu(emulator: &str) -> Result<Command> {
    let host = Arch::host()?;
    let packages = ["qemu-system-arm", "qemu-system-x86"];
    let tree = cache::once("qemu", packages, |tree| {
        Archive::open("trixie", host.names().debian)?.unpack_with_dependencies(&packages, &[], tree)
    })?;
    let libraries = tree.join("usr/lib").join(host.names().gnu);
    let loader = if host == Arch::X86_64 { "ld-linux-x86-64.so.2" } else { "ld-linux-aarch64.so.1" };
    let mut command = Command::new(libraries.join(loader));
    command.env("QEMU_MODULE_DIR", libraries.join("qemu")).arg("--library-path").arg(&libraries);
    command.arg(tree.join(format!("usr/bin/qemu-system-{emulator}")));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(tree.join(firmware));
    }
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_fault_fails_a_job_that_passed() {
        assert_eq!(job_status("3 0\n").unwrap(), 3);
        assert!(job_status("0 512\n").is_err());
        assert!(job_status("").is_err());
    }
}
