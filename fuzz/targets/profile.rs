#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    heaptrace_fuzz::profile(input);
});
