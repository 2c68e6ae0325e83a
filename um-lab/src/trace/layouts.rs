//! The layouts in which traces are published. Each is a preset of the flags that a user could give.

use regex_lite::Regex;

use super::flags::{Flags, simplify};
use super::rows::Row;
use super::values::number;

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

pub(super) const LAYOUTS: &[Layout] = &[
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

impl Layout {
    /// Whether the header has all of its names or, with no header, most rows have its pattern.
    pub fn fits(&self, names: &[String], rows: &[Row]) -> bool {
        if !names.is_empty() {
            let has = |column| names.iter().any(|name| simplify(name) == simplify(column));
            return self.columns.split(',').all(has);
        }
        let pattern = Regex::new(&format!("^{}$", self.row.replace('#', r"\d+"))).expect("tested");
        let fits = |row: &&Row| pattern.is_match(&row.values().collect::<Vec<_>>().join(","));
        rows.iter().filter(fits).count() * 2 > rows.len()
    }

    /// Whether to use it unasked, for a table that it fits. It must agree with the user's flags.
    pub fn is_meant(&self, names: &[String], rows: &[Row], user: &Flags) -> bool {
        let own = self.under(&Flags::default());
        let key = own.get("column").and_then(|columns| columns.rsplit(',').next()).unwrap_or("");
        let place = self.columns.split(',').position(|name| name == key).map(|at| at + 1);
        let is_key = |chosen: &str| match names {
            [] => chosen.trim().parse().ok() == place,
            _ => simplify(chosen) == simplify(key),
        };
        let says_more = |name: &String| !matches!(&**name, "column" | "keys" | "ops");
        user.get("column").is_none_or(is_key)
            && !user.0.keys().any(says_more)
            && user.get("keys").is_none_or(|keys| keys == "addresses" && own.get("unit").is_none())
            && (!names.is_empty() || (self.is_sure)(rows))
    }

    /// Its flags, wherever the user's do not say otherwise.
    pub fn under(&self, user: &Flags) -> Flags {
        let pairs = self.flags.split(' ').filter_map(|pair| pair.split_once('='));
        let own = pairs.map(|(name, value)| (name.to_owned(), value.to_owned()));
        Flags(own.chain(user.0.clone()).collect())
    }
}
