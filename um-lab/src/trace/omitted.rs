//! Columns that a reading leaves out, but that may be a request's length or say whose page it is.
//!
//! They are watched through the whole trace, and stop it at the first row that they would change.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::column::{Column, Role, labels};
use super::rows::Row;
use super::values::{most, number};

#[derive(Default)]
pub(super) struct Omitted {
    /// Each possible length's position, whether it may be in bytes, and the flags to offer.
    lengths: Vec<(usize, bool, String)>,
    owners: Vec<usize>,
    owners_problem: String,
    /// A hash of whose each page would be.
    owned: HashMap<u64, u64>,
    hasher: RandomState,
    /// What is said of columns that have no name to judge them by.
    pub warning: Option<String>,
}

impl Omitted {
    /// `keys` ends with the column of the pages, and `unit` is the bytes in one of an address. Only
    /// a `ranged` request could still be given a length.
    pub fn new(
        rest: &[&Column<'_>],
        keys: &[&Column<'_>],
        unit: Option<u64>,
        ranged: bool,
    ) -> Self {
        let (key, mut omitted) = (keys[keys.len() - 1], Self::default());
        let (mut owners, mut unknown) = (Vec::new(), Vec::new());
        for &column in rest {
            let mut watch =
                |in_bytes| omitted.lengths.push((column.at, in_bytes, offer(column, unit)));
            let is_likely = ranged && looks_like_lengths(column, key, unit.is_some());
            match column.role {
                Role::Size | Role::OtherSize
                    if ranged && (unit.is_some() || key.role == Role::Block) =>
                {
                    watch(true)
                }
                Role::Owner => owners.push(column),
                _ if column.values.len() > 4 && column.numbers().is_sorted_by(|a, b| a < b) => {}
                Role::Count if ranged || column.name.contains("count") => watch(false),
                Role::Key => owners.push(column),
                Role::Block if key.name.contains("offset") => owners.push(column),
                Role::Size
                    if is_likely && key.role == Role::Id && column.name.starts_with("len") =>
                {
                    watch(true)
                }
                Role::Unknown if is_likely && (key.name.is_empty() || key.role == Role::Block) => {
                    watch(true)
                }
                _ if !key.name.is_empty() => {}
                _ if column.varies()
                    && column.could_be_key()
                    && !(column.is_sorted() && column.values.len() > 2) =>
                {
                    unknown.push(column)
                }
                _ => {}
            }
        }
        let (left_out, all) = (labels(&owners), labels(&[&owners, keys].concat()));
        omitted.owners = owners.iter().map(|column| column.at).collect();
        omitted.owners_problem = format!(
            "this page came earlier with another value in column {left_out}; pass --column {all} \
             if those are different pages, or --ignore {left_out} if they are one"
        );
        let unknown = Some(labels(&unknown)).filter(|list| !list.is_empty());
        omitted.warning = unknown.map(|list| {
            format!(
                "it has no header to explain column {list}; add a device to --column, name others \
                 with --size, --count or --op, or pass --ignore {list}"
            )
        });
        omitted
    }

    /// `fits` says whether that many of the key's units stay in the row's page.
    pub fn check_lengths(&self, row: &Row, fits: impl Fn(u64) -> bool) -> Result<(), String> {
        let matters =
            |at, in_bytes| number(row.get(at)).is_some_and(|n| n > 1 && !(in_bytes && fits(n)));
        let found = self.lengths.iter().find(|(at, in_bytes, _)| matters(*at, *in_bytes));
        found.map_or(Ok(()), |(.., problem)| Err(problem.clone()))
    }

    pub fn check_owner(&mut self, row: &Row, id: u64) -> Result<(), String> {
        if self.owners.is_empty() {
            return Ok(());
        }
        let owner = self.hasher.hash_one(Vec::from_iter(self.owners.iter().map(|at| row.get(*at))));
        let is_same = *self.owned.entry(id).or_insert(owner) == owner;
        if is_same { Ok(()) } else { Err(self.owners_problem.clone()) }
    }
}

/// Sizes are mostly multiples of 8 and counts are small; either tends to follow its key.
fn looks_like_lengths(column: &Column<'_>, key: &Column<'_>, addresses: bool) -> bool {
    let in_eights = |column: &Column<'_>| most(column.numbers(), |value| value % 8 == 0);
    let under = |limit| {
        column.values.iter().all(|text| text.parse().is_ok_and(|n: u64| 0 < n && n <= limit))
    };
    let follows = column.at == key.at + 1;
    match addresses {
        true => under(64) || under(1 << 26) && (follows || in_eights(column)),
        false => {
            under(64) && follows
                || under(1 << 26) && in_eights(column) && (column.varies() || in_eights(key))
        }
    }
}

fn offer(Column { label, .. }: &Column<'_>, unit: Option<u64>) -> String {
    let readings = match unit {
        Some(1) => {
            format!("--size {label} if it is bytes, --size {label} --size-unit 512 if sectors")
        }
        Some(_) => {
            format!("--size {label} if it is bytes, --count {label} if it counts as the keys do")
        }
        None => format!(
            "--count {label} if it counts pages, --unit 512 --count {label} if both count sectors, \
             --unit 512 --size {label} if it is bytes at a sector"
        ),
    };
    format!(
        "column {label} is left out, but as a size or count it would change the result; pass \
         {readings}, --repeat {label} if it repeats the row, or --ignore {label}"
    )
}
