fn main() -> std::process::ExitCode {
    heaptrace::cli::main()
}
