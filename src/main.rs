fn main() -> std::process::ExitCode {
    nvmerail::main()
}
