//! The C programs for `um exec` pass with no pager, so a failure under one is the pager's.

use std::process::Command;

fn run(settings: &str, arguments: &[&str]) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../exec/driver");
    let mut command = Command::new(um_standin::compile_c(folder, &[]));
    command.env("LD_LIBRARY_PATH", um_standin::library_dir()).env("UM_STANDIN", settings);
    let output = command.args(arguments).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{out}{err}", output.status);
    out
}

#[test]
fn all_pass_however_they_find_the_driver() {
    let names = run("", &["--list"]);
    let names: Vec<_> = names.lines().collect();
    for (way, settings) in [("name", "seed=none"), ("lookup-per-thread", "seed=1")] {
        let out = run(settings, &[&["--by", way], &names[..]].concat());
        assert_eq!(out.matches(": ok\n").count(), names.len(), "{out}");
    }
    for way in ["lookup", "old-lookup", "name-per-thread"] {
        assert_eq!(run("", &["--by", way, "launch_forms"]), "launch_forms: ok\n");
    }
}
