//! Prints a directory for `LD_LIBRARY_PATH`. The arguments name functions to leave out.

fn main() {
    let missing: Vec<String> = std::env::args().skip(1).collect();
    let missing: Vec<&str> = missing.iter().map(String::as_str).collect();
    println!("{}", um_standin::library_dir_without(&missing).display());
}
