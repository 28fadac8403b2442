//! Safe forms of the kernel's helpers, and the fields of a task.

use core::ffi::c_void;

use aya_ebpf::helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

use crate::maps::{config, load, offset};

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn random_word() -> u64 {
    u64::from(random()) << 32 | u64::from(random())
}

/// Reads kernel memory, or gives zero.
#[inline(always)]
pub fn read<T: Default>(base: u64, offset: u32) -> T {
    let mut value = T::default();
    read_into(&mut value, base.wrapping_add(offset.into()));
    value
}

/// Fills `value`, which is plain integers, from kernel memory.
#[inline(always)]
pub fn read_into<T>(value: &mut T, address: u64) {
    // SAFETY: the helper checks the source and writes at most `value`.
    unsafe {
        helpers::generated::bpf_probe_read_kernel((&raw mut *value).cast(), size_of::<T>() as u32, address as _)
    };
}

/// Fills `value`, which is plain integers, from the target. It fails rather than fault a page in.
#[inline(always)]
pub fn read_user<T>(value: &mut T, address: u64) -> bool {
    // SAFETY: the helper checks the source and writes at most `value`.
    unsafe {
        helpers::generated::bpf_probe_read_user((&raw mut *value).cast(), size_of::<T>() as u32, address as _)
            == 0
    }
}

/// Like [`read_user`], for the first `bytes` of `value`.
#[inline(always)]
pub fn read_user_part<T>(value: &mut T, bytes: u32, address: u64) -> bool {
    let bytes = u64::from(load(&bytes));
    // SAFETY: the helper checks the source and writes at most `value`.
    bytes <= size_of::<T>() as u64
        && unsafe { helpers::generated::bpf_probe_read_user((&raw mut *value).cast(), bytes as u32, address as _) == 0 }
}

/// Like [`read_user`], but stops after a zero byte, and ends a full `buffer` with one. Returns the bytes written.
#[inline(always)]
pub fn read_user_string<T>(buffer: &mut T, address: u64) -> Option<u64> {
    let (destination, room) = ((&raw mut *buffer).cast(), size_of::<T>() as u32);
    // SAFETY: the helper checks the source and writes at most `buffer`.
    u64::try_from(unsafe { helpers::generated::bpf_probe_read_user_str(destination, room, address as _) })
        .ok()
}

#[inline(always)]
pub fn user_word(address: u64) -> Option<u64> {
    let mut word = 0;
    read_user(&mut word, address).then_some(word)
}

/// The address of the `pt_regs` with which the running thread entered the kernel.
#[inline(always)]
pub fn user_registers() -> u64 {
    // SAFETY: the second helper takes the task that the first gives.
    unsafe { helpers::generated::bpf_task_pt_regs(helpers::generated::bpf_get_current_task_btf()) as u64 }
}

/// Its elements are never read: visiting each is a loop. The loader gives it its length.
#[map]
static TURNS: Array<u64> = Array::with_max_entries(1, 0);

/// Calls the function `body` up to `times` times, until it returns one. The verifier checks it only once.
/// `times` must not exceed [`heaptrace_common::MOST_REPEATS`]. Mark `body` `#[inline(always)]`.
#[inline(always)]
pub fn repeat<T, F: Fn(u32, &mut T) -> i64 + Copy>(times: u32, _body: F, state: &mut T) {
    /// The callbacks cannot be handed `body`, since BPF has no indirect calls. Its type says it all.
    #[inline(always)]
    fn body<F: Copy>() -> F {
        const { assert!(size_of::<F>() == 0) };
        // SAFETY: `F` has no bytes, and this copies the value that `repeat` was given.
        unsafe { core::mem::zeroed() }
    }

    extern "C" fn turn<T, F: Fn(u32, &mut T) -> i64 + Copy>(index: u32, state: &mut T) -> i64 {
        body::<F>()(index, state)
    }

    extern "C" fn visit<T, F: Fn(u32, &mut T) -> i64 + Copy>(
        _map: *const c_void,
        index: &u32,
        _element: *const c_void,
        (times, state): &mut (u64, &mut T),
    ) -> i64 {
        if u64::from(*index) < *times { body::<F>()(*index, state) } else { 1 }
    }

    if config!(loops_over_map) == 0 {
        // SAFETY: the helper passes `state` to `turn`, whose type matches, and keeps neither.
        unsafe { helpers::bpf_loop(times, turn::<T, F> as *mut c_void, (&raw mut *state).cast(), 0) };
    } else {
        let mut limited = (u64::from(times), state);
        let (map, visit) = (&raw const TURNS, visit::<T, F> as *mut c_void);
        // SAFETY: likewise for `limited` and `visit`.
        unsafe { helpers::bpf_for_each_map_elem(map as _, visit, (&raw mut limited).cast(), 0) };
    }
}

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { helpers::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(read(self.0, offset!(task_leader)))
    }

    #[inline(always)]
    pub fn is_leader(self) -> bool {
        self.leader().0 == self.0
    }

    #[inline(always)]
    pub fn mm(self) -> u64 {
        read(self.0, offset!(task_mm))
    }

    #[inline(always)]
    pub fn name(self) -> [u64; 2] {
        read(self.0, offset!(task_comm))
    }

    #[inline(always)]
    pub fn signal(self) -> u64 {
        read(self.0, offset!(task_signal))
    }

    /// Every thread of the process has begun to exit.
    #[inline(always)]
    pub fn group_is_dead(self) -> bool {
        read::<u32>(self.signal(), offset!(signal_live)) == 0
    }

    /// The whole process is exiting, or about to.
    #[inline(always)]
    pub fn group_is_exiting(self) -> bool {
        const SIGNAL_GROUP_EXIT: u32 = 4;
        read::<u32>(self.signal(), offset!(signal_flags)) & SIGNAL_GROUP_EXIT != 0
    }

    /// The thread's id in heaptrace's pid namespace, or zero if it is outside.
    #[inline(always)]
    pub fn local_id(self) -> u32 {
        /// The size of a `struct upid`: a number and a pointer to its namespace.
        const UPID_BYTES: u32 = 16;
        if config!(pid_namespace) == 0 {
            return read(self.0, offset!(task_pid));
        }
        let pid: u64 = read(self.0, offset!(task_thread_pid));
        let deepest: u32 = read(pid, offset!(pid_level));
        for level in 1..=32 {
            if level > deepest {
                break;
            }
            let upid = offset!(pid_numbers) + level * UPID_BYTES;
            if read::<u32>(read(pid, upid + 8), offset!(namespace_inode)) == config!(pid_namespace) {
                return read(pid, upid);
            }
        }
        0
    }
}
