//! The layouts in which traces are published. Each is a preset of the flags that a user could give.

use regex_lite::Regex;
use um_core::{Error, Result};

use super::flags::{Flags, Format, simplify};
use super::header::Sample;
use super::rows::Row;
use super::values::{most, number};

pub(super) struct Layout {
    pub name: &'static str,
    /// The columns' names, as the publisher gives them.
    pub columns: &'static str,
    flags: &'static str,
    /// A pattern for a row with no header, with commas between its fields and `#` for a number.
    row: &'static str,
    /// Whether rows that fit the pattern can hardly be anything else.
    is_sure: fn(&[Row]) -> bool,
}

const LAYOUTS: &[Layout] = &[
    Layout {
        name: "msr",
        columns: "Timestamp,Hostname,DiskNumber,Type,Offset,Size,ResponseTime",
        flags: "column=Hostname,DiskNumber,Offset keys=addresses size=Size op=Type",
        row: "#,[^,]+,#,(Read|Write),#,#,#",
        is_sure: |rows| in_sectors(rows, 5),
    },
    Layout {
        name: "spc",
        columns: "ASU,LBA,Size,Opcode,Timestamp",
        flags: "column=ASU,LBA unit=512 size=Size op=Opcode",
        row: r"#,#,#,[RrWw],#\.#(,.*)?",
        is_sure: |rows| in_sectors(rows, 2) && !in_sectors(rows, 1),
    },
    Layout {
        name: "arc",
        columns: "block,blocks,ignored,request",
        flags: "column=block unit=512 count=blocks page-size=512",
        row: r"#,[1-9]\d*,#,#",
        is_sure: |rows| {
            let place = |row: &Row| Some((number(row.get(2))?, u128::from(number(row.get(3))?)));
            let follows = |a: &Row, b| place(a).map(|(_, n)| (0, n + 1)) == place(b);
            rows.len() > 1 && rows.windows(2).all(|pair| follows(&pair[0], &pair[1]))
        },
    },
    Layout {
        name: "alibaba",
        columns: "device_id,opcode,offset,length,timestamp",
        flags: "column=device_id,offset keys=addresses size=length op=opcode",
        row: r"#,[RW],#,#,\d{16}",
        is_sure: |rows| in_sectors(rows, 2) && in_sectors(rows, 3),
    },
    Layout {
        name: "tencent",
        columns: "Timestamp,Offset,Size,IOType,VolumeID",
        flags: "column=VolumeID,Offset unit=512 count=Size op=IOType ops=0=read,1=write",
        row: r"\d{10},#,#,[01],#",
        is_sure: |_| false,
    },
    Layout {
        name: "twitter",
        columns: "timestamp,key,key_size,value_size,client_id,operation,TTL",
        flags: "column=key keys=text op=operation separator=, commas-in=key",
        row: "#,.+,#,#,#,(gets?|set|add|replace|cas|append|prepend|delete|incr|decr),#",
        is_sure: |rows| rows.iter().any(|row| number(row.get(1)).is_none()),
    },
    Layout {
        name: "cachelib",
        columns: "key,op,size,op_count,key_size",
        flags: "column=key keys=text op=op repeat=op_count",
        row: "[^,]+,(GET|SET|DELETE)(_LEASE)?,#,#,#(,#)?",
        is_sure: |_| true,
    },
    Layout {
        name: "mooncake",
        columns: "timestamp,input_length,output_length,hash_ids",
        flags: "column=hash_ids",
        row: r"#,#,#,\[.*\]",
        is_sure: |_| true,
    },
    Layout {
        name: "lackey",
        columns: "op,address,size",
        flags: "column=address base=16 size=size op=op ops=I=read separator=space,comma",
        row: r"[ILSM] +[0-9a-f]+,#",
        is_sure: |_| true,
    },
    Layout {
        name: "pin",
        columns: "ip,op,address",
        flags: "column=address op=op",
        row: r"0x\w+:,[RW],0x\w+",
        is_sure: |_| true,
    },
    // Pin has two tools called pinatrace.
    Layout {
        name: "pin",
        columns: "ip,op,address,size,value",
        flags: "column=address size=size op=op",
        row: r"0x\w+:,[RW],0x\w+,#,(0|0x\w+)",
        is_sure: |_| true,
    },
];

/// Whether a column holds bytes that make whole sectors.
fn in_sectors(rows: &[Row], at: usize) -> bool {
    rows.iter().all(|row| number(row.get(at)).is_some_and(|bytes| bytes % 512 == 0))
}

/// The format that the flags name, unless they name a layout.
pub(super) fn format(flags: &Flags) -> Result<Option<Format>> {
    let name = flags.get("format").filter(|_| named(flags).next().is_none());
    name.map(str::parse).transpose().map_err(|error| {
        let mut names = Vec::from_iter(LAYOUTS.iter().map(|layout| layout.name));
        names.dedup();
        Error::invalid(format!("{error}, {}", names.join(", ")))
    })
}

fn named(flags: &Flags) -> impl Iterator<Item = &'static Layout> {
    let name = flags.get("format").map(simplify);
    LAYOUTS.iter().filter(move |layout| Some(layout.name) == name.as_deref())
}

/// The layout that is named or that fits, and whether to use it rather than suggest it.
pub(super) fn choose(sample: &Sample, flags: &Flags) -> Option<(&'static Layout, bool)> {
    let fits = |layout: &&Layout| sample.width > 1 && layout.fits(sample);
    let found = || LAYOUTS.iter().find(fits).map(|layout| (layout, layout.is_meant(sample, flags)));
    named(flags).find(fits).or(named(flags).next()).map(|layout| (layout, true)).or_else(found)
}

impl Layout {
    /// Whether the header has all of its names or, with no header, most rows have its pattern.
    fn fits(&self, Sample { names, rows, .. }: &Sample) -> bool {
        if !names.is_empty() {
            let has = |column| names.iter().any(|name| simplify(name) == simplify(column));
            // Three names could be anyone's.
            return self.columns.split(',').count() > 3 && self.columns.split(',').all(has);
        }
        let pattern = Regex::new(&format!("^{}$", self.row.replace('#', r"\d+"))).expect("tested");
        most(rows.iter(), |row| pattern.is_match(&Vec::from_iter(row.values()).join(",")))
    }

    /// Whether to use it unasked. The user's flags may say only what it says too.
    fn is_meant(&self, sample: &Sample, user: &Flags) -> bool {
        let own = self.under(&Flags::default());
        let key = own.get("column").and_then(|columns| columns.rsplit(',').next()).unwrap_or("");
        let place = self.columns.split(',').position(|name| name == key).map(|at| at + 1);
        let agrees = |(flag, value): (&String, &String)| match (&**flag, &sample.names[..]) {
            ("column", []) => value.trim().parse().ok() == place,
            ("column", _) => simplify(value) == simplify(key),
            ("keys", _) => {
                own.get("keys").unwrap_or("addresses") == value && own.get("unit").is_none()
            }
            (flag, _) => flag == "ops",
        };
        user.0.iter().all(agrees) && (!sample.names.is_empty() || (self.is_sure)(&sample.rows))
    }

    /// Its flags, wherever the user's do not say otherwise. Only one who named it can set its key.
    pub fn under(&self, user: &Flags) -> Flags {
        let pairs = self.flags.split(' ').filter_map(|pair| pair.split_once('='));
        let own = pairs.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let holds = |(flag, _): &(String, _)| flag != "column" || user.get("format").is_some();
        Flags(own.chain(user.0.clone().into_iter().filter(holds)).collect())
    }

    /// Gives a table its names, unless it has them.
    pub fn name_columns(&self, sample: &mut Sample) {
        if sample.names.is_empty() || !(sample.is_json() || self.fits(sample)) {
            sample.names = self.columns.split(',').map(String::from).collect();
            sample.width = sample.width.max(sample.names.len());
        }
    }
}
