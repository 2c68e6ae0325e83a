//! Finding a dataset's files, and their order.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::header::format_of;
use crate::{Error, ErrorKind, Result};

/// A run of digits by its length without leading zeros and then its digits, or a run of other bytes.
type Run<'a> = (bool, usize, &'a [u8]);

fn runs(path: &Path) -> impl Iterator<Item = Run<'_>> {
    let runs =
        path.as_os_str().as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| match run[0].is_ascii_digit() {
        true => {
            let number = &run[run.iter().take_while(|digit| **digit == b'0').count()..];
            (false, number.len(), number)
        }
        false => (true, 0, run),
    })
}

/// Sorts as people count: `part_9` comes before `part_10`.
fn sort_naturally(paths: &mut [PathBuf]) {
    paths.sort_by(|a, b| runs(a).cmp(runs(b)).then_with(|| a.cmp(b)));
}

/// The files that some files, folders and patterns name, in the order of their rows. Of folders and
/// patterns, only those files count that are not hidden and have one of `formats` as their extension.
///
/// A list keeps its order, unless it is a series whose names differ only in their numbers.
pub fn find(paths: &[impl AsRef<Path>], formats: &[&str]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::from_iter(paths.iter().map(|path| path.as_ref().to_owned()));
    let words = |path| runs(path).filter(|run| run.0);
    let Some(first) = paths.first() else {
        return Err(Error::invalid("the list of shards is empty"));
    };
    if paths.iter().all(|path| words(path).eq(words(first))) {
        sort_naturally(&mut paths);
    }
    let found: Result<Vec<_>> = paths.into_iter().map(|path| expand(path, formats)).collect();
    Ok(found?.concat())
}

fn expand(path: PathBuf, formats: &[&str]) -> Result<Vec<PathBuf>> {
    let shown = path.display();
    let unlisted =
        |cause| Error::with_source(ErrorKind::InvalidInput, format!("cannot list {shown}"), cause);
    let pattern = path.to_str().filter(|text| text.contains(['*', '?', '[']) && !path.exists());
    let listed: std::io::Result<Vec<PathBuf>> = match pattern {
        Some(pattern) => glob::glob(pattern)
            .map_err(|cause| Error::invalid(format!("{shown} is no file and no pattern: {cause}")))?
            .map(|found| found.map_err(std::io::Error::from))
            .collect(),
        None if path.is_dir() => {
            path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        }
        None => return Ok(vec![path]),
    };
    let mut files = listed.map_err(unlisted)?;
    // A link that leads nowhere stays, so that a missing shard is an error.
    files.retain(|file| {
        !file.file_name().unwrap_or_default().as_bytes().starts_with(b".")
            && formats.contains(&format_of(file).as_str())
            && !file.is_dir()
    });
    match Vec::from_iter(BTreeSet::from_iter(files.iter().map(|file| format_of(file)))).as_slice() {
        [] => Err(Error::invalid(format!(
            "{shown} has no file that ends in .{}",
            formats.join(", .")
        ))),
        [_] => {
            sort_naturally(&mut files);
            Ok(files)
        }
        [one, other, ..] => Err(Error::invalid(format!(
            "{shown} has both .{one} and .{other} files; choose with a pattern such as *.{one}"
        ))),
    }
}
