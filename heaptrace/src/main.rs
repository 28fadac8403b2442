fn main() -> std::process::ExitCode {
    // Only this crate is compiled with the flag that links statically.
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    heaptrace_os::own::use_builtin_resolver();
    heaptrace::main()
}
