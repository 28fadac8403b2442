//! Changes a running process through ptrace: writes its code, and has one of its threads make system calls.
//!
//! heaptrace may be killed between any two steps, and the kernel then lets every thread go. So each step
//! leaves the process in a state in which it can run for ever.

#[cfg(not(target_arch = "x86_64"))]
mod arm64;
mod borrow;
mod exempt;
mod exit;
mod halt;
mod startup;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(not(target_arch = "x86_64"))]
use self::arm64 as arch;
pub use self::borrow::{Borrowed, Gadgets};
pub use self::exit::{Exiting, Exits};
pub use self::halt::Halted;
pub use self::startup::Startup;
#[cfg(target_arch = "x86_64")]
use self::x86 as arch;
pub use super::seccomp::{Call, Sysno};
