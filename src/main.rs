fn main() -> std::process::ExitCode {
    nvmerail::cli::main()
}
