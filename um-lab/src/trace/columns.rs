//! Settles what each column of a table means, from the flags and the sample, or asks.

use um_core::{Error, Result};

use super::flags::{Flags, simplify};
use super::header::Sample;
use super::lines::{at_line, excerpt};
use super::requests::Op;
use super::values::{self, Role, is_bare_hex, is_numeric, is_time, most, number, role};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    Decimal,
    Hex,
    Text,
}

pub(super) struct Columns {
    /// The column of the pages, and those that say whose pages they are.
    pub key: usize,
    pub owners: Vec<usize>,
    pub spelling: Spelling,
    /// Whether a row's key is a JSON list of keys.
    pub lists: bool,
    pub addresses: bool,
    /// The bytes in one of the key.
    pub unit: u64,
    /// The column of a request's length, and the bytes or ids in one of that.
    pub length: Option<(usize, u64)>,
    pub repeat: Option<usize>,
    pub op: Option<usize>,
    /// What words of the operation mean here. `*` is any other.
    pub ops: Vec<(String, Op)>,
    /// Columns that were left out and may be a length or an owner. They stop the reading at the
    /// first row where that would change the result.
    pub unused_lengths: Vec<(usize, Role)>,
    pub unused_owners: Vec<usize>,
    /// What a flag would call each column.
    pub labels: Vec<String>,
    /// The flags that give this reading.
    pub flags: String,
    pub warnings: Vec<String>,
}

impl Sample {
    fn values(&self, at: usize) -> impl Iterator<Item = &str> + Clone {
        self.rows.iter().map(move |row| row.get(at))
    }

    fn numbers(&self, at: usize) -> impl Iterator<Item = u64> + Clone {
        self.values(at).map(|text| number(text).or(u64::from_str_radix(text, 16).ok()).unwrap_or(0))
    }

    fn varies(&self, at: usize) -> bool {
        self.values(at).any(|text| text != self.rows[0].get(at))
    }

    /// Whether a column rises from row to row, as a counter or a time does.
    fn rises(&self, at: usize) -> bool {
        self.rows.len() > 4 && self.numbers(at).is_sorted_by(|a, b| a < b)
    }

    fn holds_ops(&self, at: usize) -> bool {
        most(self.values(at), |word| values::op(word).is_some())
    }

    fn role(&self, at: usize) -> Role {
        self.names.get(at).map_or(Role::Unknown, |name| role(name))
    }

    /// Its name, with nothing that a shell or a terminal would act on, or else its number.
    fn label(&self, at: usize) -> String {
        let name =
            self.names.get(at).filter(|name| name.contains(char::is_alphabetic) && name.len() < 64);
        let is_unique = |name: &&String| {
            self.names.iter().filter(|other| other.eq_ignore_ascii_case(name)).count() == 1
        };
        name.filter(is_unique)
            .map_or((at + 1).to_string(), |name| name.replace(|c: char| !c.is_alphanumeric(), "_"))
    }

    fn list(&self, columns: &[usize]) -> String {
        let name = |at: &usize| {
            self.names.get(*at).map_or(format!("column {}", at + 1), |name| excerpt(name))
        };
        columns.iter().take(12).map(name).collect::<Vec<_>>().join(", ")
    }

    fn filter(&self, test: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.width).filter(|at| test(*at)).collect()
    }

    /// The columns that a flag names.
    pub fn find(&self, flags: &Flags, flag: &str) -> Result<Vec<usize>> {
        let Some(list) = flags.get(flag) else { return Ok(Vec::new()) };
        let named = |text: &str| {
            self.filter(|at| {
                self.names.get(at).is_some_and(|name| simplify(name) == simplify(text))
            })
        };
        let one = |text: &str| match (&named(text)[..], text.trim().parse()) {
            ([at], _) => Ok(*at),
            // JSON keys have no order.
            ([], Ok(number))
                if (1..=self.width).contains(&number) && !self.separators.is_empty() =>
            {
                Ok(number - 1)
            }
            (found, _) => Err(at_line(
                self.line,
                format!(
                    "there is {} column {}; pass --{flag} with {}a name (found: {})",
                    if found.is_empty() { "no" } else { "more than one" },
                    excerpt(text),
                    if self.separators.is_empty() {
                        String::new()
                    } else {
                        format!("a number from 1 to {} or ", self.width)
                    },
                    self.list(&self.filter(|_| true))
                ),
            )),
        };
        let is_one_name =
            self.names.iter().any(|name| name.contains(',') && simplify(name) == simplify(list));
        let is_list = matches!(flag, "column" | "ignore") && !is_one_name;
        list.split(|c| is_list && c == ',').map(one).collect()
    }

    /// The only column that could hold the pages.
    fn guess_key(&self, flags: &Flags, taken: &[usize]) -> Result<usize> {
        let is_label =
            |at| !self.varies(at) && self.rows.len() > 1 && !is_numeric(self.rows[0].get(at));
        let possible = self.filter(|at| {
            let is_other = self.holds_ops(at)
                || most(self.values(at), |text| text.is_empty() || is_time(text));
            !(taken.contains(&at) || is_other || is_label(at))
        });
        let with = |roles: &[Role]| {
            self.filter(|at| roles.contains(&self.role(at)) && !taken.contains(&at))
        };
        let addresses =
            if flags.addresses() == Some(true) { with(&[Role::Address]) } else { Vec::new() };
        let named = [addresses, with(&[Role::Id, Role::Address]), with(&[Role::Key])];
        let named = named.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
        let mut rivals = possible.clone();
        rivals.retain(|at| {
            matches!(self.role(*at), Role::Key | Role::Block | Role::Unknown)
                && !self.numbers(*at).is_sorted()
                || self.role(*at) == Role::Key
        });
        let found = match (&named[..], &possible[..]) {
            _ if self.names == ["list"] && self.rows.len() > 1 && self.separators.is_empty() => {
                vec![0]
            }
            _ if self.width == 1 => return Ok(0),
            // An `id` that rises may number the rows.
            ([at], _)
                if simplify(&self.names[*at]) == "id"
                    && !rivals.is_empty()
                    && self.numbers(*at).is_sorted_by(|a, b| a < b) =>
            {
                [named, rivals].concat()
            }
            ([at], _) => return Ok(*at),
            ([], [at]) if self.names.is_empty() => return Ok(*at),
            ([], []) => self.filter(|_| true),
            ([], _) => possible,
            _ => named,
        };
        let each: Vec<String> =
            found.iter().take(12).map(|at| format!("--column {}", self.label(*at))).collect();
        Err(at_line(
            self.line,
            format!(
                "the page column is ambiguous: it could be any of {}; pass {}, or several columns with \
             commas, and --size or --count if a row covers many pages",
                self.list(&found),
                each.join(" or ")
            ),
        ))
    }

    /// One stray word must stay an error, and not turn a decimal column into hex or text.
    fn spelling(&self, key: usize, addresses: bool, flags: &Flags) -> Spelling {
        let lettered = self.values(key).filter(|text| is_bare_hex(text)).count();
        let is_lettered = lettered * 4 >= self.rows.len()
            && lettered >= self.rows.len().min(if addresses { 2 } else { 3 });
        let is_long = |text: &str| {
            text.len() > 16 && is_bare_hex(text)
                || text.len() > 20 && text.chars().all(char::is_alphanumeric)
        };
        match flags.get("base") {
            _ if flags.get("keys") == Some("text") => Spelling::Text,
            Some(base) => {
                if base == "16" {
                    Spelling::Hex
                } else {
                    Spelling::Decimal
                }
            }
            None if !addresses
                && most(self.values(key), |text| {
                    is_long(text) || !(is_numeric(text) || is_bare_hex(text) || text.is_empty())
                }) =>
            {
                Spelling::Text
            }
            None if is_lettered => Spelling::Hex,
            None => Spelling::Decimal,
        }
    }

    /// Whether a column with no name looks like the lengths of the requests in `key`.
    fn looks_like_lengths(&self, at: usize, key: usize, addresses: bool) -> bool {
        let in_eights = |at| most(self.numbers(at), |value| value % 8 == 0);
        let under = |limit| {
            self.values(at).all(|text| number(text).is_some_and(|n| (1..=limit).contains(&n)))
        };
        !self.rises(at)
            && (under(1 << 26)
                && (addresses && at == key + 1
                    || in_eights(at) && (addresses || self.varies(at) || in_eights(key)))
                || under(64) && (addresses || at == key + 1))
    }
}

impl Columns {
    pub fn new(sample: &Sample, flags: &Flags) -> Result<Self> {
        let one = |flag| sample.find(flags, flag).map(|found| found.first().copied());
        let (mut size, count, repeat, mut op) =
            (one("size")?, one("count")?, one("repeat")?, one("op")?);
        let mut taken = sample.find(flags, "ignore")?;
        taken.extend([size, count, repeat, op].iter().flatten());
        let mut owners = sample.find(flags, "column")?;
        let place =
            owners.iter().rposition(|at| matches!(sample.role(*at), Role::Address | Role::Id));
        let key = place.or(owners.len().checked_sub(1)).map(|at| owners.remove(at));
        let key = key.map_or_else(|| sample.guess_key(flags, &taken), Ok)?;
        taken.extend(owners.iter().chain([&key]));
        let (unit, name) = (flags.bytes("unit"), sample.role(key));
        let addresses = flags.addresses().unwrap_or(name == Role::Address);
        let lists = sample
            .values(key)
            .all(|text| text.starts_with('[') && text.ends_with(']') || text.is_empty())
            && flags.get("keys") != Some("text");
        let lists = lists
            && sample
                .values(key)
                .any(|text| serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_ok());
        let spelling = sample.spelling(key, addresses, flags);
        let refuse = |problem: &str| Err(at_line(sample.line, problem));
        if size.is_some() && (count.is_some() || !addresses)
            || spelling == Spelling::Text && (addresses || count.is_some())
        {
            return refuse(
                "these flags do not go together: --size needs --addresses or --unit, --count stands in its place, and text keys take none of them",
            );
        }

        let mut rest = sample.filter(|at| !taken.contains(&at));
        let among = |rest: &[usize], role| {
            rest.iter().copied().filter(|at| sample.role(*at) == role).collect::<Vec<_>>()
        };
        // Beside sectors, a "size" may be in sectors or in bytes.
        match among(&rest, Role::Size)[..] {
            _ if !addresses || unit.is_some() || size.or(count).is_some() => {}
            [only] => size = Some(only),
            [a, b, ..] => {
                return refuse(&format!(
                    "the size column is ambiguous; pass --size {} or --size {}",
                    sample.label(a),
                    sample.label(b)
                ));
            }
            [] => {}
        }
        // Flags count only in a column whose name says what is flagged.
        let is_flag = |at: usize| {
            sample
                .names
                .get(at)
                .map(|name| simplify(name))
                .is_some_and(|name| name.ends_with("write") || name == "rw")
        };
        let mut warnings = Vec::new();
        let named_ops = among(&rest, Role::Op);
        let has_ops = |at: &usize| {
            sample.values(*at).any(|word| {
                values::op(word).is_some()
                    || is_flag(*at)
                        && FLAG_OPS.split([',', '=']).any(|flag| flag.eq_ignore_ascii_case(word))
            })
        };
        op = op.or_else(|| match sample.names[..] {
            [] => rest.iter().copied().find(|at| sample.holds_ops(*at)),
            _ => named_ops
                .iter()
                .copied()
                .find(has_ops)
                .or(named_ops.first().copied().filter(|_| flags.get("ops").is_some())),
        });
        if let (None, Some(at)) = (op, named_ops.first()) {
            warnings.push(format!(
                "the column {} does not hold r or w, so every request counts as a read; --op {} --ops 0=read,1=write says what its values mean",
                sample.list(&[*at]),
                sample.label(*at)
            ));
        } else if op.is_none() && flags.get("ops").is_some() {
            return refuse("--ops needs a column of operations; name it with --op");
        }
        let ops = [flags.get("ops"), op.filter(|at| is_flag(*at)).map(|_| FLAG_OPS)];
        let ops = ops
            .into_iter()
            .flatten()
            .flat_map(|list| list.split(','))
            .map(parse_op)
            .collect::<Result<_>>()?;
        rest.retain(|at| ![size, op].contains(&Some(*at)));

        let (mut unused_lengths, mut unused_owners, mut unexplained) =
            (Vec::new(), Vec::new(), Vec::new());
        let is_ranged = spelling != Spelling::Text && size.or(count).is_none();
        for at in rest.into_iter().filter(|at| !sample.rises(*at) || sample.role(*at) == Role::Size)
        {
            match sample.role(at) {
                Role::Size | Role::OtherSize if is_ranged && (addresses || name == Role::Block) => {
                    unused_lengths.push((at, Role::Size))
                }
                Role::Count
                    if is_ranged
                        || repeat.is_none() && simplify(&sample.names[at]).contains("count") =>
                {
                    unused_lengths.push((at, Role::Count))
                }
                Role::Owner => unused_owners.push(at),
                Role::Key | Role::Block
                    if addresses
                        && name == Role::Address
                        && simplify(&sample.names[key]).contains("offset") =>
                {
                    unused_owners.push(at)
                }
                _ if !sample.names.is_empty() => {}
                _ if is_ranged && sample.looks_like_lengths(at, key, addresses) => {
                    unused_lengths.push((at, Role::Size))
                }
                _ if sample.varies(at)
                    && !most(sample.values(at), is_time)
                    && !(is_numeric(sample.rows[0].get(at))
                        && sample.rows.len() > 2
                        && sample.numbers(at).is_sorted()) =>
                {
                    unexplained.push(at)
                }
                _ => {}
            }
        }
        let join = |columns: &[usize]| {
            columns.iter().map(|at| sample.label(*at)).collect::<Vec<_>>().join(",")
        };
        if !unexplained.is_empty() {
            warnings.push(format!(
                "it has no header, and these are left out: {}; add a device to --column, name others with --size, --count or --op, or pass --ignore {}",
                sample.list(&unexplained),
                join(&unexplained)
            ));
        }
        if flags.addresses().is_none()
            && name == Role::Unknown
            && spelling != Spelling::Text
            && most(sample.numbers(key), |value| (1 << 16..1 << 48).contains(&value))
        {
            let is_hex =
                spelling == Spelling::Hex || sample.values(key).all(|text| text.starts_with("0x"));
            let problem = "the keys look like byte addresses; pass --addresses if they are, or --keys ids if each is a page";
            match sample.numbers(key).filter(|value| value % 4 == 0).count() * 4
                >= sample.rows.len() * 3
            {
                true if is_hex => return refuse(problem),
                aligned if aligned || is_hex => warnings.push(problem.to_owned()),
                _ => {}
            }
        }

        let mut said = format!("--column {}", join(&[&owners[..], &[key]].concat()));
        for (flag, at) in [("size", size), ("count", count), ("repeat", repeat), ("op", op)] {
            said.extend(at.map(|at| format!(" --{flag} {}", sample.label(at))));
        }
        for flag in ["unit", "size-unit"] {
            said.extend(flags.bytes(flag).map(|bytes| format!(" --{flag} {bytes}")));
        }
        let unit = unit.unwrap_or(1);
        let length = size
            .map(|at| (at, flags.bytes("size-unit").unwrap_or(1)))
            .or(count.map(|at| (at, unit)));
        let labels = (0..sample.width).map(|at| sample.label(at)).collect();
        Ok(Self {
            key,
            owners,
            spelling,
            lists,
            addresses,
            unit,
            length,
            repeat,
            op,
            ops,
            unused_lengths,
            unused_owners,
            labels,
            flags: said,
            warnings,
        })
    }
}

const FLAG_OPS: &str = "0=read,false=read,no=read,1=write,true=write,yes=write";

fn parse_op(pair: &str) -> Result<(String, Op)> {
    let parsed = pair
        .rsplit_once('=')
        .and_then(|(word, op)| Some((word.trim().into(), values::op(op.trim())?)));
    parsed.ok_or_else(|| {
        Error::invalid(format!(
            "--ops takes pairs like 0=read,1=write,2=delete,*=skip, not {}",
            excerpt(pair)
        ))
    })
}
