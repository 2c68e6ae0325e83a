//! Every format, as people really save it, gives the clean file's result; bad files say what is wrong.

use std::io::{self, Cursor, Read, Write};

use um_core::ErrorKind;
use um_lab::{Capacity, Format, Outcome, Replay, Trace};

const PAGES: [u64; 12] = [1, 2, 3, 4, 1, 2, 26, 1, 2, 3, 4, 26];

/// The pages as text, in two xz streams.
const XZ: &[u8] = include_bytes!("data/pages.txt.xz");

fn trace(bytes: impl Into<Vec<u8>>) -> Trace {
    Trace::from_reader("sample", Cursor::new(bytes.into()))
}

fn replay() -> Replay {
    Replay::new().policy("lru").policy("belady").capacity(Capacity::Pages(3)).page_size(4096)
}

fn outcomes(trace: Trace) -> Vec<Outcome> {
    replay().run(trace).unwrap().outcomes
}

#[track_caller]
fn assert_clean(trace: Trace, label: &str) {
    let results = replay().run(trace).unwrap_or_else(|error| panic!("{label:?}: {error}"));
    let counts: Vec<_> =
        results.outcomes.iter().map(|outcome| (outcome.requests, outcome.misses)).collect();
    assert_eq!(counts, [(12, 10), (12, 7)], "{label:?}");
}

#[track_caller]
fn assert_refused(trace: Trace, phrases: &[&str]) {
    let error = replay().run(trace).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    for phrase in phrases.iter().chain(&["sample: "]) {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}

/// `head`, then `row` for each page, with `{}` its id, `{x}` its address in hex and `{n}` a count.
fn file(head: &str, row: &str) -> String {
    let fill = |(n, page): (usize, u64)| {
        let row = row.replace("{x}", &format!("{:x}", 0x7fb1_4400_0000 + page * 4096 + 8));
        row.replace("{}", &page.to_string()).replace("{n}", &n.to_string())
    };
    head.to_owned() + &PAGES.into_iter().enumerate().map(fill).collect::<String>()
}

fn oracle_general() -> Vec<u8> {
    // The next uses point far past the end, as in a file that was cut.
    let record = |id: u64| {
        [&[7, 0, 0, 0][..], &id.to_le_bytes(), &[1, 0, 0, 0], &999i64.to_le_bytes()].concat()
    };
    PAGES.into_iter().flat_map(record).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn clean_files() -> [Vec<u8>; 5] {
    [
        file("", "{}\n").into(),
        file("time,address,size,op\n", "{n},0x{x},8,r\n").into(),
        file("", "{\"t\": {n}, \"page\": {}}\n").into(),
        file(
            "4,1,5,-;uvm range destroy\n",
            "4,{n},5,-;s,\n4,{n},6,-;f,{x},99,0,1,2\n4,{n},7,-;b,\n",
        )
        .into(),
        oracle_general(),
    ]
}

#[test]
fn every_format_is_detected_plain_and_compressed() {
    assert_clean(Trace::from_pages(PAGES), "list");
    assert_clean(trace(XZ), "xz");
    for bytes in clean_files() {
        let label = String::from_utf8_lossy(&bytes).into_owned();
        let (front, back) = bytes.split_at(bytes.len() / 2);
        assert_clean(trace([gzip(front), gzip(back)].concat()), &label);
        assert_clean(trace(zstd::encode_all(&bytes[..], 1).unwrap()), &label);
        assert_clean(trace(bytes), &label);
    }
}

#[test]
fn text_is_read_whatever_saved_it() {
    for bytes in &clean_files()[..4] {
        let text = str::from_utf8(bytes).unwrap();
        let utf16 = |order: fn(u16) -> [u8; 2]| {
            format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
        };
        for variant in [
            format!("\u{feff}{text}").into_bytes(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            text.replace('\n', "  \n\n# a comment, with 2 fields\n \t\n").into(),
            text.trim_end().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_clean(trace(variant.clone()), &String::from_utf8_lossy(&variant));
        }
    }
}

#[test]
fn tables_are_read_however_they_are_laid_out() {
    for (head, row) in [
        ("", "{}\n*\n"),
        ("", "  {}  # inline\n"),
        ("", "{}.0\n"),
        ("", "{},\n"),
        ("", "R {}\n"),
        ("Page trace of run 7\n", "{}\n"),
        ("lba\n", "{}\n"),
        ("Trace, March 2024\n\nTIME;Page ID\n", "{n};{}\n"),
        ("2024 paging trace\nrows,12\ntime,page\n", "{n},{}\n"),
        ("Page,trace\n\ntime,id,note\n", "{n},{},x\n"),
        ("sep=;\n\"time\"; \"id\"\n", "\"0,{n}\"; \"{}\"\n"),
        ("note\tpage\n", "\t{}\n"),
        ("time   page\n", " {n}   {}\n"),
        ("note page time\n", "\"\"  {} {n}\n"),
        ("# time page\n", "{n} {}\n"),
        ("time,page\nms,-\n", "{n},{}\n"),
        ("time,page\n", "#N/A,{}\n"),
        ("time|page\n", "{n} | {}\n"),
        (",page,\n", "{n},{},\n,,\n"),
        ("note,page\n", "\"a, \"\"b\"\";\nc\",{}\n"),
        ("page,size\n", "{},1000000\n"),
        ("time,page\n", "{n},{}\ntime,page\n"),
        ("Virtual Address,Size (bytes)\n", "{x},1KiB\n"),
        ("[\n", "{\"Addr\": \"0x{x}\", \"size\": 4},\n"),
        ("", "{\n  \"id\": {},\n  \"more\": {\n    \"a\": 1\n  }\n}\n"),
    ] {
        assert_clean(trace(file(head, row)), &file(head, row));
    }
}

#[test]
fn flags_choose_the_column_and_its_meaning() {
    assert_clean(trace(file("", "{n},{}\n")).column("2"), "by number");
    assert_clean(trace(file("page,Block No\n", "{n},{}\n")).column("block no"), "by name");
    assert_clean(trace(file("", "0x{x}\n")).addresses(), "addresses");
    assert_clean(trace(file("id,addr\n", "{n},0x{x}\n")).addresses(), "the address column");
    assert_clean(trace(file("", "{\"a\": {n}, \"b\": {}}\n")).column("B"), "a JSON key");
    assert_clean(trace(oracle_general()).format("ORACLEgeneral".parse().unwrap()), "format");
}

#[test]
fn ranges_are_split_and_writes_are_copied_back() {
    let csv = "address,size,rw\n4095,2,W\n8192,12288,read\n0,0,r\n0x5000,4096,0\n";
    let lru = &outcomes(trace(csv))[0];
    assert_eq!((lru.requests, lru.misses, lru.evictions, lru.bytes_to_host), (6, 6, 3, 2 * 4096));
}

#[test]
fn exponents_are_read_where_no_digit_is_lost() {
    let results =
        replay().run(trace("100000\n1e+05\n1.000000000000000000e+05\n1.00001E+05\n")).unwrap();
    assert_eq!((results.outcomes[0].requests, results.distinct_pages), (4, 2));
}

#[test]
fn an_access_column_of_codes_is_ignored_with_a_warning() {
    let results = replay().run(trace(file("page,op\n", "{},28\n"))).unwrap();
    assert!(results.warnings[0].contains("\"op\" does not hold r or w"));
}

#[test]
fn lines_are_found_across_refills_of_the_buffer() {
    let text: String = (0..40_000).map(|n| format!("{}\r\n", 1_000_000 + n % 7)).collect();
    assert_eq!(outcomes(trace(text.clone()))[0].requests, 40_000);
    assert_refused(trace(text + "oops\r\n"), &["line 40001:"]);
}

#[test]
fn an_ambiguous_column_is_refused() {
    for text in [
        file("", "{n},{}\n"),
        file("a,b\n", "{n},{}\n"),
        file("id,page\n", "{n},{}\n"),
        file("time,op\n", "{n},r\n"),
    ] {
        assert_refused(trace(text), &["line 1:", "ambiguous", "--column"]);
    }
    assert_refused(trace(file("", "{\"a\": 1, \"b\": {}}\n")), &["ambiguous", "\"a\", \"b\""]);
    for column in ["0", "3", "c"] {
        assert_refused(trace(file("a,b\n", "{n},{}\n")).column(column), &["no column", "1 to 2"]);
    }
    assert_refused(trace(oracle_general()).column("1"), &["leave out --column"]);
}

#[test]
fn an_empty_trace_is_refused() {
    for text in
        ["", "\u{feff}", "\n\n", "# nothing\n", "page\n", "time,page\n", "[\n]\n", "4,1,5,-;s,\n"]
    {
        assert_refused(trace(text), &["empty"]);
        assert_refused(trace(gzip(text.as_bytes())), &["empty"]);
    }
}

#[test]
fn a_malformed_line_is_refused_with_its_number() {
    for (text, line, problem) in [
        ("1\n2\nabc\n4\n", 3, "\"abc\" is not a valid page id"),
        ("1\n2\n12e\n4\n", 3, "\"12e\""),
        ("#REF!\n1\n2\n", 1, "\"#REF!\""),
        ("1\n1.23E+05\n", 2, "\"1.23E+05\""),
        ("1\n1.55e+01\n", 2, "\"1.55e+01\""),
        ("-5\n1\n2\n", 1, "\"-5\""),
        ("1\n1.000\n2\n", 2, "\"1.000\""),
        ("1\n18446744073709551616\n", 2, "2^64 - 1"),
        ("1\n2\n1,234\n5\n", 3, "\"1,234\""),
        ("t,page\n0,1\n1\n2,3\n", 3, "page id is missing"),
        ("t,page\n0,x\n1,2\n2,3\n", 2, "\"x\""),
        ("t,page\n0,1\n1,2,345\n2,3\n", 3, "has 3 fields"),
        ("t,page\n0,1\n\"1,2\n2,3\n", 3, "quote"),
        ("page,op\n1,r\n2,x\n", 3, "r or w"),
        ("addr,size\n1,1\n2,-4\n", 3, "valid size"),
        ("addr,size\n1,1\n0xffffffffffffffff,2\n", 3, "last address"),
        ("addr,size\n1,1\n0,1000000000000000\n", 3, "limit of 4194304 pages"),
        ("{\"page\": 1}\n{\"page\": 2", 2, "truncated JSON"),
        ("{\"page\": 1}\n{\"page\": null}\n", 2, "missing"),
        ("{\"page\": 1}\n{\"page\": 1.5}\n", 2, "\"1.5\""),
        ("4,1,5,-;s,\n4,2,5,-;f,7fb1\n", 2, "truncated"),
        ("4,1,5,-;s,\n4,2,\n", 2, "not a kernel log record"),
    ] {
        assert_refused(trace(text), &[&format!("line {line}:"), problem]);
    }
}

#[test]
fn damaged_binary_files_are_refused_with_their_offset() {
    assert_refused(trace(&oracle_general()[..100]), &["offset 96", "truncated"]);
    for packed in [gzip(&oracle_general()), zstd::encode_all(&oracle_general()[..], 1).unwrap()] {
        assert_refused(trace(&packed[..packed.len() - 9]), &["truncated or damaged", "offset"]);
    }
    assert_refused(trace(&XZ[..XZ.len() - 9]), &["truncated or damaged"]);
    assert_refused(trace([&[0; 257][..], b"ustar"].concat()), &["tar archive"]);
    assert_refused(trace([1u8, 2, 3, 200].repeat(50)), &["neither text nor"]);
    assert_refused(trace(file("", "{}\n")).format(Format::Um), &["not a um recording"]);
}

#[test]
fn endless_input_past_a_limit_is_refused() {
    let endless =
        |head: &'static [u8], byte| Trace::from_reader("sample", head.chain(io::repeat(byte)));
    assert_refused(endless(b"1\n", b'7'), &["line 2:", "limit of 65536 bytes"]);
    assert_refused(endless(b"{\"page\": ", b' '), &["line 1:", "limit"]);
    assert_refused(endless(b"", 0), &["neither text nor"]);
}

#[test]
fn no_mutation_of_a_file_panics() {
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    for clean in clean_files() {
        for _ in 0..150 {
            let mut bytes = clean.clone();
            for _ in 0..=random(4) {
                let at = random(bytes.len());
                bytes[at] = b"\n\r\t ,;\"'#{}[]-.0x9\0\xc3\xff"[random(21)];
            }
            bytes.truncate(bytes.len() - random(bytes.len()) * random(2));
            if let Err(error) = replay().run(trace(bytes.clone())) {
                assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}: {bytes:?}");
            }
        }
    }
}
