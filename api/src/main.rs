//! Prints the public items in a file of rustdoc's JSON for `api/check`: one a line, with the
//! members and impls of each type or trait indented under it.

use std::collections::HashSet;
use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: um-api FILE.json")?;
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    let modules = api.items().filter(|item| item.to_string().starts_with("pub mod "));
    let modules: HashSet<_> = modules.map(|module| module.id()).collect();
    for item in api.items() {
        let member = item.parent_id().is_some_and(|parent| !modules.contains(&parent));
        println!("{}{item}", if member { "    " } else { "" });
    }
    Ok(())
}
