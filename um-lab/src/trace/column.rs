//! One column of a table's first rows: what its name and its values say that it holds.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::flags::simplify;
use super::values::{self, is_bare_hex, is_numeric, is_time, is_words, most, number};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Id,
    /// A key of any spelling.
    Key,
    /// A place in sectors or blocks, whose size only the user knows.
    Block,
    Address,
    Size,
    /// A number of pages, blocks or repeats.
    Count,
    /// Perhaps the size of the request, or perhaps of something else.
    OtherSize,
    Op,
    /// What the pages may belong to: a device, a file, a process or a layer.
    Owner,
    Unknown,
}

/// Patterns for simplified names. The first that matches holds.
const ROLES: [(Role, &str); 12] = [
    (Role::Id, "page(id|number|num|no|index)?|id|obj(ect)?id|vpn"),
    (Role::Key, "(cache)?key|ur[li]|hashids|obj(ect)?(name)?"),
    (Role::Block, "(start(ing)?|first)?(s?lba|lbn|sector|block|blk)(id|no|num|number)?"),
    (Role::Block, "(start|first)(page)?|(logicalblock|sector)address"),
    (Role::Address, ".*addr|.*address.*|va|(byte|io|file)?offset|ptr|pointer"),
    (Role::Size, "(access|request|req|io|transfer)?size|n?bytes|length|len|size(in)?bytes"),
    (Role::Count, "(op|block|blk|page|sector)?(count|cnt)|repeats?|nlb|nrsect(or)?"),
    (Role::Count, ".*(blocks|blks|sectors|pages)|(size|length|len).*[km]i?b"),
    (Role::OtherSize, ".*(size|bytes|length|len)"),
    (Role::Op, "op(eration|code)?|rw(bs)?|(read|is)?write|(access|io|op|req|request)?type"),
    (Role::Op, "access|kind|mode|cmd|command|method"),
    (
        Role::Owner,
        "(dev|device|disk|drive|vol|volume|lun|asu|host|file|path|inode|ino|layer|table|tensor|\
         buffer|pid|asid|process|tenant|namespace|ns|major|minor)\
         (id|idx|index|no|num|number|name)?",
    ),
];

pub(super) fn role(name: &str) -> Role {
    static PATTERNS: LazyLock<[(Role, Regex); 12]> = LazyLock::new(|| {
        ROLES.map(|(role, names)| (role, Regex::new(&format!("^({names})$")).expect("tested")))
    });
    let name = simplify(name);
    PATTERNS.iter().find(|(_, names)| names.is_match(&name)).map_or(Role::Unknown, |row| row.0)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    Decimal,
    Hex,
    Text,
}

pub(super) struct Column<'a> {
    pub at: usize,
    /// Its simplified name; empty if it has none.
    pub name: String,
    /// What a flag would call it: its name with nothing that a shell would act on, or its number.
    pub label: String,
    pub role: Role,
    pub values: Vec<&'a str>,
}

impl Column<'_> {
    pub fn most(&self, test: impl Fn(&str) -> bool) -> bool {
        most(self.values.iter().copied(), test)
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        self.values.iter().map(move |text| number(text).or(hex(text)).unwrap_or(0))
    }

    pub fn varies(&self) -> bool {
        self.values.iter().any(|text| *text != self.values[0])
    }

    /// Whether it holds numbers that never fall, as a counter or a time does.
    pub fn is_sorted(&self) -> bool {
        self.most(is_numeric) && self.numbers().is_sorted()
    }

    /// Whether it holds words such as `hit` or a kernel's name, fewer than `other` has values.
    pub fn annotates(&self, other: &Self) -> bool {
        let distinct = |column: &Self| BTreeSet::from_iter(&column.values).len();
        let is_disk = |text: &str| text.len() == 3 && text.starts_with("sd");
        self.values.iter().all(|text| is_words(text) && !is_disk(text))
            && distinct(self) < distinct(other)
    }

    pub fn holds_lists(&self) -> bool {
        self.most(|text| serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_ok())
    }

    pub fn holds_ops(&self) -> bool {
        self.most(|word| values::op(word).is_some())
    }

    /// Whether it is more than a time, an operation or the same word in every row.
    pub fn could_be_key(&self) -> bool {
        (self.varies() || self.values.len() == 1 || is_numeric(self.values[0]))
            && !self.holds_ops()
            && !self.most(|text| text.is_empty() || is_time(text))
    }

    /// One stray word must stay an error, and not turn a decimal column into hex or text.
    pub fn spelling(&self, addresses: bool) -> Spelling {
        let is_text = |text: &str| match is_bare_hex(text) {
            true => text.len() > 16,
            false => !text.is_empty() && (!is_numeric(text) || is_long_number(text)),
        };
        let lettered = self.values.iter().filter(|text| is_bare_hex(text)).count();
        let (rows, least) = (self.values.len(), if addresses { 2 } else { 3 });
        match () {
            _ if !addresses && self.most(is_text) => Spelling::Text,
            _ if lettered * 4 >= rows && lettered >= rows.min(least) => Spelling::Hex,
            _ => Spelling::Decimal,
        }
    }
}

fn is_long_number(text: &str) -> bool {
    text.len() > 20 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The columns as a flag's value.
pub(super) fn labels(columns: &[&Column<'_>]) -> String {
    columns.iter().map(|column| &*column.label).collect::<Vec<_>>().join(",")
}
