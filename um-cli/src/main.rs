//! The `um` executable.

fn main() -> std::process::ExitCode {
    um_cli::main(std::env::args_os()).into()
}
