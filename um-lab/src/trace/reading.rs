//! Settles what each column of a table means, from the flags and the first rows, or asks.

use super::column::{Column, Role, Spelling, labels, role};
use super::flags::{Flags, simplify};
use super::header::Sample;
use super::lines::excerpt;
use super::omitted::Omitted;
use super::requests::Op;
use super::values::{self, is_numeric, most};

/// A problem, without its line.
type Result<T> = std::result::Result<T, String>;

/// They count only in a column whose name says what is flagged.
const FLAG_OPS: &str = "0=read,false=read,no=read,1=write,true=write,yes=write";

pub(super) struct Reading {
    /// The column of the pages, and those that say whose pages they are.
    pub key: usize,
    pub owners: Vec<usize>,
    pub spelling: Spelling,
    /// Whether a row's key is a JSON list of keys.
    pub lists: bool,
    /// The bytes in one of the key, if it is an address.
    pub unit: Option<u64>,
    /// The column of a request's length, and the bytes or ids in one of that.
    pub length: Option<(usize, u64)>,
    pub repeat: Option<usize>,
    pub op: Option<usize>,
    /// What words of the operation mean here. `*` is any other.
    pub ops: Vec<(String, Op)>,
    pub omitted: Omitted,
    /// The flags that give this reading, and what its keys are.
    pub said: String,
    pub warnings: Vec<String>,
}

impl Reading {
    pub fn new(sample: &Sample, flags: &Flags) -> Result<Self> {
        let all = columns(sample);
        let named = |flag| find(&all, sample, flags, flag);
        let one = |flag| named(flag).map(|found| found.first().copied());
        let (size, count, repeat, op) = (one("size")?, one("count")?, one("repeat")?, one("op")?);
        let (mut keys, mut taken) = (named("column")?, named("ignore")?);
        taken.extend([size, count, repeat, op].into_iter().flatten().chain(keys.clone()));
        let mut rest: Vec<_> =
            all.iter().filter(|one| taken.iter().all(|t| t.at != one.at)).collect();
        keys.sort_by_key(|column| matches!(column.role, Role::Address | Role::Id));
        let key = keys.pop().map_or_else(|| guess_key(&rest, sample, flags), Ok)?;
        let owners = keys.iter().map(|column| column.at).collect();
        keys.push(key);
        rest.retain(|column| column.at != key.at);

        let addresses = flags.addresses().unwrap_or(key.role == Role::Address);
        let unit = addresses.then(|| flags.bytes("unit").unwrap_or(1));
        let lists = key.holds_lists();
        let (spelling, lists) = match (flags.get("keys"), flags.get("base")) {
            (Some("text"), _) => (Spelling::Text, false),
            (_, Some("16")) => (Spelling::Hex, lists),
            (_, Some(_)) => (Spelling::Decimal, lists),
            _ => (key.spelling(addresses), lists),
        };
        let is_text = spelling == Spelling::Text;
        if size.is_some() && (count.is_some() || !addresses)
            || is_text && (addresses || count.is_some())
        {
            let rule = "--size needs --addresses or --unit, and --count stands in its place";
            return Err(format!("{rule}; text keys take none of them"));
        }
        let with =
            |role| rest.iter().copied().filter(|column| column.role == role).collect::<Vec<_>>();
        let size = match with(Role::Size)[..] {
            // Beside sectors, a "size" may be in sectors or in bytes.
            _ if unit != Some(1) || size.or(count).is_some() => size,
            [a, b, ..] => Err(format!(
                "the size is ambiguous; pass --size {} or --size {}",
                a.label, b.label
            ))?,
            ref sizes => sizes.first().copied(),
        };
        let mut warnings = Vec::from_iter(check_ids(key, spelling, flags)?);
        let op = op.or_else(|| guess_op(&rest, flags));
        match (op, with(Role::Op).first()) {
            (None, Some(Column { label, .. })) => warnings.push(format!(
                "the column {label:?} does not hold r or w, so every request counts as a read; \
                 --ops 0=read,1=write says what such values mean"
            )),
            (None, _) if flags.get("ops").is_some() => {
                Err("--ops needs a column; name it with --op")?
            }
            _ => {}
        }
        let ops = flags.get("ops").into_iter().chain(op.filter(|op| is_flag(op)).map(|_| FLAG_OPS));
        let ops = ops.flat_map(|list| list.split(',')).map(parse_op).collect::<Result<_>>()?;
        rest.retain(|column| [size, op].iter().flatten().all(|used| used.at != column.at));
        let mut omitted = Omitted::new(&rest, &keys, unit, !is_text && size.or(count).is_none());
        warnings.extend(omitted.warning.take());

        let mut said = format!("--column {}", labels(&keys));
        for (flag, column) in [("size", size), ("count", count), ("repeat", repeat), ("op", op)] {
            said.extend(column.map(|column| format!(" --{flag} {}", column.label)));
        }
        for flag in ["unit", "size-unit"] {
            said.extend(flags.bytes(flag).map(|bytes| format!(" --{flag} {bytes}")));
        }
        let hex = if spelling == Spelling::Hex { "hex " } else { "" };
        said += &match () {
            _ if lists => " (lists of keys)".into(),
            _ if is_text => " (text keys)".into(),
            _ => format!(" ({hex}{})", if addresses { "addresses" } else { "page ids" }),
        };
        let length = size.map(|size| (size.at, flags.bytes("size-unit").unwrap_or(1)));
        let length = length.or(count.map(|count| (count.at, unit.unwrap_or(1))));
        let (key, [repeat, op]) = (key.at, [repeat, op].map(|column| Some(column?.at)));
        Ok(Self {
            key,
            owners,
            spelling,
            lists,
            unit,
            length,
            repeat,
            op,
            ops,
            omitted,
            said,
            warnings,
        })
    }
}

fn columns(Sample { names, rows, width, .. }: &Sample) -> Vec<Column<'_>> {
    let column = |at: usize| {
        let name = names.get(at).map_or(String::new(), |name| simplify(name));
        let is_unique = || names.iter().filter(|other| **other == names[at]).count() == 1;
        let label = match name.contains(char::is_alphabetic) && names[at].len() < 64 && is_unique()
        {
            true => names[at].replace(|c: char| !c.is_alphanumeric(), "_"),
            false => (at + 1).to_string(),
        };
        let values = rows.iter().map(|row| row.get(at)).collect();
        Column { at, role: role(&name), name, label, values }
    };
    (0..*width).map(column).collect()
}

fn list(columns: &[&Column<'_>], sample: &Sample) -> String {
    let name =
        |at: usize| sample.names.get(at).map_or(format!("column {}", at + 1), |name| excerpt(name));
    columns.iter().take(12).map(|column| name(column.at)).collect::<Vec<_>>().join(", ")
}

/// The columns that a flag names.
fn find<'a>(
    all: &'a [Column<'a>],
    sample: &Sample,
    flags: &Flags,
    flag: &str,
) -> Result<Vec<&'a Column<'a>>> {
    let Some(text) = flags.get(flag) else { return Ok(Vec::new()) };
    let one = |text: &str| {
        let name = simplify(text);
        let mut named =
            Vec::from_iter(all.iter().filter(|one| !name.is_empty() && one.name == name));
        if named.len() > 1 && sample.names.iter().any(|name| name == text) {
            named.retain(|one| sample.names[one.at] == text);
        }
        let numbered = text.trim().parse().ok().and_then(|n: usize| all.get(n.checked_sub(1)?));
        let (how_many, numbers) = match (&named[..], numbered) {
            ([column], _) => return Ok(*column),
            // JSON keys have no order.
            _ if sample.is_json() => ("no single", String::new()),
            ([], Some(column)) => return Ok(column),
            ([], None) => ("no", format!("a number from 1 to {} or ", all.len())),
            _ => ("more than one", "a number or ".into()),
        };
        let (text, found) = (excerpt(text), list(&Vec::from_iter(all), sample));
        Err(format!(
            "there is {how_many} column {text}; pass --{flag} with {numbers}a name \
             (found: {found}), or another --separator or --header"
        ))
    };
    let is_list =
        matches!(flag, "column" | "ignore") && !sample.names.iter().any(|name| name == text);
    text.split(|c| is_list && c == ',').map(one).collect()
}

/// The only column that could hold the pages.
fn guess_key<'a>(
    rest: &[&'a Column<'a>],
    sample: &Sample,
    flags: &Flags,
) -> Result<&'a Column<'a>> {
    let those = |test: &dyn Fn(&Column<'_>) -> bool| {
        Vec::from_iter(rest.iter().copied().filter(|one| test(one)))
    };
    let named = [
        those(&|one| one.role == Role::Address && flags.addresses() == Some(true)),
        those(&|one| matches!(one.role, Role::Id | Role::Address)),
        those(&|one| one.role == Role::Key),
    ];
    let named = named.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
    let mut possible = those(&|one| one.could_be_key());
    possible.retain(|one| flags.addresses() != Some(true) || one.spelling(false) != Spelling::Text);
    // Beside a counter, words are the keys.
    if let [only] = those(&|one| one.could_be_key() && one.most(is_numeric))[..]
        && !only.is_sorted()
    {
        possible.retain(|one| !one.annotates(only));
    }
    let rivals = those(&|one| match one.role {
        Role::Block | Role::Unknown => {
            one.could_be_key() && !one.is_sorted() && !named.iter().any(|id| one.annotates(id))
        }
        role => role == Role::Key || one.holds_lists(),
    });
    // An `id` may name the row itself.
    let names_rows =
        |id: &Column<'_>| id.is_sorted() && id.varies() || id.spelling(false) == Spelling::Text;
    let found = match (&named[..], &possible[..], rest) {
        // Arrays may be rows of columns, or lists of keys.
        (.., [only]) if only.name == "list" && sample.is_json() && only.values.len() > 1 => {
            rest.into()
        }
        (.., [only]) => return Ok(only),
        ([id], ..) if id.name == "id" && names_rows(id) && !rivals.is_empty() => {
            [named, rivals].concat()
        }
        ([only], ..) => return Ok(only),
        ([], [only], _) if sample.names.is_empty() => return Ok(only),
        ([], [], _) => rest.into(),
        ([], ..) => possible,
        _ => named,
    };
    let each = found.iter().take(12).map(|column| format!("--column {}", column.label));
    Err(format!(
        "the page column is ambiguous: it could be any of {}; pass {}, or several columns with \
         commas, and --size or --count if a row covers many pages",
        list(&found, sample),
        each.collect::<Vec<_>>().join(" or ")
    ))
}

/// Refuses ids that look very like byte addresses, and warns of those that look somewhat so.
fn check_ids(key: &Column<'_>, spelling: Spelling, flags: &Flags) -> Result<Option<String>> {
    let is_unsaid = flags.addresses().is_none() && key.role == Role::Unknown;
    if !is_unsaid
        || spelling == Spelling::Text
        || !most(key.numbers(), |n| (1 << 16..1 << 48).contains(&n))
    {
        return Ok(None);
    }
    let is_hex = spelling == Spelling::Hex || key.most(|text| text.starts_with("0x"));
    let is_aligned = key.numbers().filter(|n| n % 4 == 0).count() * 4 >= key.values.len() * 3;
    let doubt =
        "the keys look like byte addresses; pass --addresses, or --keys ids if each is a page";
    if is_hex && is_aligned {
        Err(doubt.into())
    } else {
        Ok((is_hex || is_aligned).then(|| doubt.into()))
    }
}

fn is_flag(column: &Column<'_>) -> bool {
    column.name.ends_with("write") || column.name == "rw"
}

fn guess_op<'a>(rest: &[&'a Column<'a>], flags: &Flags) -> Option<&'a Column<'a>> {
    let is_op = |column: &Column<'_>, word: &str| {
        let mut flags = FLAG_OPS.split([',', '=']).filter(|_| is_flag(column));
        values::op(word).is_some() || flags.any(|flag| flag.eq_ignore_ascii_case(word))
    };
    let mut named = rest.iter().copied().filter(|column| column.role == Role::Op);
    let understood =
        named.clone().find(|column| column.values.iter().any(|word| is_op(column, word)));
    let unnamed = rest.iter().copied().find(|column| column.name.is_empty() && column.holds_ops());
    understood.or(unnamed).or(flags.get("ops").and(named.next()))
}

fn parse_op(pair: &str) -> Result<(String, Op)> {
    let (word, meaning) = pair.rsplit_once('=').unwrap_or_default();
    let problem = || format!("--ops takes pairs like 0=read,1=write,2=delete,*=skip, not {pair:?}");
    Ok((word.trim().into(), values::op(meaning.trim()).ok_or_else(problem)?))
}
