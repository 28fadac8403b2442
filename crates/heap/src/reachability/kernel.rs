//! The pointers that a process has given the kernel to keep, and will get back with an event.

use heaptrace_os::procfs::Proc;

/// The words in `/proc` that such a pointer follows, each with the pointer's radix.
const EPOLL: &[(&str, u32)] = &[("data:", 16)];
const IO_URING: &[(&str, u32)] = &[("user_data:", 10), ("user_data=", 10), (": 0x", 16)];
const TIMERS: &[(&str, u32)] = &[("/", 16)];

/// `directory` is that of a living thread in `/proc`. What cannot be read has no pointers.
pub fn kernel_pointers(proc: &Proc) -> Vec<u64> {
    let mut pointers = numbers_after(&proc.timers(), TIMERS);
    for fd in proc.descriptors().unwrap_or_default() {
        let labels = match proc.descriptor(fd).read_link().unwrap_or_default().to_str() {
            Some("anon_inode:[eventpoll]") => EPOLL,
            Some("anon_inode:[io_uring]") => IO_URING,
            _ => continue,
        };
        pointers.extend(numbers_after(&proc.descriptor_info(fd), labels));
    }
    pointers
}

fn numbers_after(text: &str, labels: &[(&str, u32)]) -> Vec<u64> {
    let after = |&(label, radix): &(&str, u32)| {
        let number = move |rest: &str| {
            let digits = rest.trim_start().split(|letter: char| !letter.is_digit(radix)).next()?;
            u64::from_str_radix(digits, radix).ok()
        };
        text.split(label).skip(1).filter_map(number).collect::<Vec<_>>()
    };
    labels.iter().flat_map(after).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rings_entries_and_buffers_are_found() {
        let info = "SQEs:\t1\n    0: opcode:READ, fd:3, flags:0, off:0, user_data:94000000000016\nUserBufs:\t1\n    \
                    0: 0x55aa00001000/4096\nCqOverflowList:\n  user_data=77, res=0, flags=0\n";
        assert_eq!(numbers_after(info, IO_URING), [94_000_000_000_016, 77, 0x55aa_0000_1000]);
    }
}
