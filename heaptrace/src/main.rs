fn main() -> std::process::ExitCode {
    heaptrace::main()
}
