//! The input is a core file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| heaptrace_fuzz::examine(bytes, true));
