//! The `tokenmill` program.

fn main() -> std::process::ExitCode {
    tokenmill_cli::run(std::env::args_os()).into()
}
