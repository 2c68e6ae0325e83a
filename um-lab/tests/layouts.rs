//! Traces as they are published and as researchers write them: each is read right, or refused with
//! the flags that read it right.

use std::io::Cursor;

use um_lab::{Capacity, Replay, Results, Trace};

/// Replays with flags written as on the command line.
fn read(bytes: impl Into<Vec<u8>>, flags: &str) -> um_lab::Result<Results> {
    let mut trace = Trace::from_reader("sample", Cursor::new(bytes.into()));
    let mut replay = Replay::new().policy("lru").capacity(Capacity::Pages(1));
    for flag in flags.split("--").skip(1) {
        match flag.trim().split_once(' ') {
            Some(("page-size", bytes)) => replay = replay.page_size(bytes.parse().unwrap()),
            Some((name, value)) => trace = trace.flag(name, value),
            None => trace = trace.addresses(),
        }
    }
    replay.run(trace)
}

/// Checks the requests, the distinct pages, and words of the line on how it was read.
#[track_caller]
fn assert_read(bytes: impl Into<Vec<u8>>, flags: &str, counts: (u64, u64), said: &str) {
    let results = read(bytes, flags).unwrap_or_else(|error| panic!("{said}: {error}"));
    let reading = &results.reading;
    assert_eq!((results.outcomes[0].requests, results.distinct_pages), counts, "{reading}");
    assert!(reading.contains(said), "no {said:?} in: {reading}");
}

#[track_caller]
fn assert_refused(bytes: impl Into<Vec<u8>>, flags: &str, phrases: &[&str]) {
    let error = read(bytes, flags).expect_err(phrases[0]).to_string();
    for phrase in phrases {
        assert!(error.contains(phrase), "no {phrase:?} in: {error}");
    }
}

/// Each layout's name, rows, requests and distinct pages.
const PUBLISHED: [(&str, &str, (u64, u64)); 10] = [
    (
        "msr",
        "128166372003061629,hm,0,Read,4096,12288,41\n128166372003061700,hm,1,Write,4096,512,9\n\
         128166372003061800,hm,0,Read,11776,1024,7\n",
        (6, 4),
    ),
    ("spc", "0,20,8192,r,0.5\n1,20,512,W,0.75\n0,24,4096,R,0.9\n", (5, 4)),
    ("arc", "40 3 0 7\n42 2 0 8\n9 1 0 9\n", (6, 5)),
    ("alibaba", "3,R,8192,8192,1577808000000626\n4,W,8192,512,1577808000000700\n", (3, 3)),
    (
        "twitter",
        "0,a:b:1,5,80,2,get,0\n0,a:b,c,5,9,1,set,60\n1,a:b:1,5,0,2,delete,0\n1,a:b:1,5,0,2,gets,0\n\
         2,a:b,d,5,9,1,incr,0\n",
        (4, 3),
    ),
    (
        "cachelib",
        "op_time,key,key_size,op,op_count,size,cache_hits,ttl\n5,9f0c,4,GET_LEASE,3,0,0,0\n\
         5,771,4,SET,1,9,0,60\n6,88,4,DELETE,1,0,0,0\n",
        (4, 2),
    ),
    (
        "mooncake",
        "{\"timestamp\": 0, \"input_length\": 900, \"output_length\": 3, \"hash_ids\": [4, 5]}\n\
         {\"timestamp\": 7, \"input_length\": 9, \"output_length\": 3, \"hash_ids\": [4, 6, 7]}\n",
        (5, 4),
    ),
    (
        "lackey",
        "==77== Lackey, an example tool\n==77== \nI  04001000,3\n M 04001ffe,4\n S 10000010,8\n\
         ==77== Executed: 12\n",
        (4, 3),
    ),
    ("pin", "0x4005d0: W 0x7ffd00001008\n0x4005d4: R 0x7ffd00001ff8\n#eof\n", (2, 1)),
    (
        "pin",
        "#\n# Memory Access Trace\n#\n0x4005d0: W     0x601ffc  8      0x1f\n\
         0x4005d4: R     0x602010  4         0\n",
        (3, 2),
    ),
];

#[test]
fn published_layouts_are_detected_or_named() {
    for (name, text, counts) in PUBLISHED {
        assert_read(text, "", counts, &format!("read as {name} with"));
        assert_read(text, &format!("--format {name}"), counts, name);
    }
    let (_, msr, counts) = PUBLISHED[0];
    assert_read(
        msr,
        "--column 5 --addresses",
        counts,
        "--column Hostname,DiskNumber,Offset --size Size",
    );
    let header = "Timestamp,Hostname,DiskNumber,Type,Offset,Size,ResponseTime\n";
    assert_read(format!("{header}{msr}"), "", counts, "1 of title or header");
    assert_read(format!("t,h,d,rw,at,n,took\n{msr}"), "--format msr", counts, "msr");
    assert_read(msr, "--column 2,3,5 --addresses --size 6 --op 4", counts, "csv");
    assert_read(PUBLISHED[2].1, "--page-size 4096", (3, 2), "arc");
    assert_read(PUBLISHED[7].1, "--ops I=skip", (3, 3), "1 of other operations");
}

#[test]
fn a_layout_that_could_be_another_is_only_suggested() {
    let tencent = "1538323200,16,16,0,7\n1538323200,16,8,1,9\n";
    assert_refused(tencent, "", &["ambiguous", "--format tencent"]);
    assert_refused(tencent, "--column 2", &["line 1: column 3", "--format tencent"]);
    assert_read(tencent, "--format tencent", (3, 3), "--unit 512");
    assert_read("op,address,size\nr,4000,8\nr,10,8\n", "", (2, 1), "read as csv");
    assert_refused("40 3 0 7\n42 2 0 1\n", "", &["ambiguous", "--format arc"]);
    assert_refused("1,8192,4096,R,0.5\n1,4096,4096,R,0.6\n", "", &["ambiguous", "--format spc"]);
}

#[test]
fn a_size_count_or_device_that_would_change_the_result_is_asked_about() {
    for (text, given, line, then, counts) in [
        ("lba,size\n8,8192\n16,512\n", "--column lba", 2, "--unit 512 --size size", (3, 2)),
        ("sector,len\n8,16\n16,1\n", "--column sector", 2, "--unit 512 --count len", (3, 2)),
        ("page,num_pages\n1,1\n2,3\n", "", 3, "--count num_pages", (4, 4)),
        ("page,length\n1,1\n2,3\n", "", 3, "--count length", (4, 4)),
        ("first_block,n\n1,2\n", "--column 1", 2, "--count n", (2, 2)),
        ("key,count\na,1\nb,3\n", "", 3, "--repeat count", (4, 2)),
        ("addr,buffer_size\n0,8\n0,8192\n", "", 3, "--ignore buffer_size", (2, 1)),
        ("0.1 800 16 R\n0.2 808 8 W\n", "--column 2", 1, "--unit 512 --count 3", (3, 2)),
        ("R 4090 12\nW 0 4\n", "--column 2 --addresses", 1, "--size 3", (3, 2)),
        ("disk,offset,size\n0,0,8192\n1,4096,1\n", "", 3, "--column disk,offset", (3, 3)),
        ("pid,vpn\n1,7\n2,7\n", "", 3, "--ignore pid", (2, 1)),
        ("layer,expert\n0,3\n0,4\n1,3\n", "--column expert", 4, "--column layer,expert", (3, 3)),
        ("key,offset\na,0\nb,0\n", "", 3, "--column key,offset", (2, 2)),
    ] {
        assert_refused(text, given, &[then, &format!("line {line}:")]);
        assert_read(text, &format!("{given} {then}"), counts, "");
    }
    assert_read("pid,vpn,count\n1,7,1\n2,8,1\n1,7,1\n", "", (3, 2), "--column vpn (page ids)");
    assert_read("1 7 1500\n2 8 333\n3 7 1500\n", "--column 2", (3, 2), "");
    let late = format!("page,count\n{}7,2\n", "7,1\n".repeat(999));
    assert_refused(late, "", &["line 1001:", "--count count"]);
    let late = "{\"page\": 1}\n".repeat(200) + "{\"page\": 1, \"disk\": 2}";
    assert!(read(late, "").unwrap().warnings[0].contains("\"disk\""));
    let results = read("1,7,0\n2,7,1\n3,7,0\n", "--column 2").unwrap();
    assert!(results.warnings[0].contains("column 3; add a device"), "{:?}", results.warnings);
}

#[test]
fn a_counter_or_a_size_is_never_taken_for_the_key() {
    let counted =
        "7 0.25 http://a.example/x -\n8 0.5 http://a.example/y -\n9 0.7 http://a.example/x -\n";
    assert_refused(counted, "", &["--column 1 or --column 3"]);
    assert_read(counted, "--column 3", (3, 2), "text keys");
    assert_refused("/a.png,512\n/b.png,512\n", "", &["--column 1 or --column 2"]);
    assert_refused("id,block\n1,9\n2,4\n3,9\n", "", &["--column id or --column block"]);
    assert_refused("id,item\n1,/a\n1,/b\n2,/a\n", "", &["--column id or --column item"]);
    let named = "{\"id\": \"r-7\", \"blocks\": [3]}\n{\"id\": \"r-2\", \"blocks\": [3]}\n";
    assert_refused(named, "", &["--column id or --column blocks"]);
    assert_read("hit,9\nmiss,4\nhit,7\n", "", (3, 3), "--column 2");
    assert_refused("sda,9\nsdb,4\nsda,7\n", "", &["--column 1 or --column 2"]);
    assert_refused("1,pear\n2,fig\n3,pear\n", "", &["--column 1 or --column 2"]);
    assert_read("day,url\n1 Mar 2024,/a\n2 Mar 2024,/a\n", "", (2, 1), "--column url");
    let twins = "{\"_id\": 1, \"id\": 7}\n{\"_id\": 2, \"id\": 7}\n";
    assert_refused(twins, "", &["--column _id or --column id"]);
    assert_read(twins, "--column _id", (2, 2), "--column _id");
    assert_read("gemm,0\nrelu,8\n", "--addresses", (2, 1), "--column 2");
    assert_read(",0\n0,7\n1,7\n", "--column 2", (2, 1), "1 of title or header");
    let ragged = "1 x 9\n2 y 9 0 8\n3 x 9\n4 x 9\n";
    assert_refused(ragged, "--column 2", &["line 2:", "--header 0"]);
    assert_read(ragged, "--column 2 --header 0", (4, 2), "none");
    assert_read("2024-03-01T10:00:00,9\n2024-03-01T10:00:01,9\n", "", (2, 1), "--column 2");
}

#[test]
fn keys_may_be_hex_text_or_lists() {
    let hashes = "ab000000000000000000000000000001\n1b000000000000000000000000000001\n";
    for (text, flags, counts, said) in [
        ("bed\nace\n10\n2f\nbed\n", "", (5, 4), "hex page ids); lines skipped: none"),
        ("bed R\nace W\n2f R\n", "", (3, 3), "--op 2"),
        ("/x?a=1\n/x?a=2\n/x?a=1\n", "", (3, 2), "text keys"),
        ("[4, 5, 4]\n", "", (3, 2), "lists"),
        ("URL\n/x\n/y\n", "", (2, 2), "1 of title or header"),
        ("apple\npear\napple\n", "", (3, 2), "none"),
        (&hashes.repeat(2), "", (4, 2), "text keys"),
        ("new york\nold, \"york\nnew york\n", "--separator none", (3, 2), "text keys"),
        ("-5\n7\n-5\n07\n", "--keys text", (4, 3), "text keys"),
        ("10\n20\n", "--base 16 --addresses --page-size 32", (2, 2), "hex addresses"),
        ("a,b\nx,yz\nxy,z\n", "--column a,b", (2, 2), "--column a,b"),
        ("d,page\n0,4294967296\n1,0\n0,0\n", "--column d,page", (3, 3), ""),
        (
            "{\"layer\": 0, \"top\": [1, 2]}\n{\"layer\": 1, \"top\": [2]}\n",
            "--column layer,top",
            (3, 3),
            "lists",
        ),
        ("step,top\n0,\"[1, 2]\"\n1,[]\n2,[2]\n", "--column top", (3, 2), "1 of size 0"),
        ("{\"key\": [\"a\", \"b\"]}\n{\"key\": [\"a\"]}\n", "", (3, 2), "lists"),
        (
            "{\"key\": 1000000000000000000001}\n{\"key\": 1000000000000000000002}\n",
            "",
            (2, 2),
            "text",
        ),
    ] {
        assert_read(text, flags, counts, said);
    }
    assert_refused("[0, 7]\n[1, 7]\n", "", &["--column list"]);
    assert_read(*b"/caf\xe9\n/caf\xe8\n", "", (2, 2), "text keys");
    assert_refused("resource\n/x\n/y\n", "", &["line 1:", "--header 1 or --header 0"]);
    assert_read("resource\n/x\n/y\n", "--header 1", (2, 2), "--column resource");
    assert_read("resource\n/x\n/y\n", "--header 0", (3, 3), "none");
    assert_refused(format!("{}1f\n", "10\n".repeat(500)), "", &["line 501:", "--base 16"]);
}

#[test]
fn keys_that_look_like_addresses_are_not_taken_for_ids() {
    let text = "0x7ffc0000a000 R\n0x7ffc0000a008 W\n";
    assert_refused(text, "", &["--addresses", "--keys ids"]);
    assert_read(text, "--addresses", (2, 1), "(addresses)");
    assert_read(text, "--keys ids", (2, 2), "(page ids)");
    assert!(read("1048576\n1048640\n", "").unwrap().warnings[0].contains("--addresses"));
}

#[test]
fn a_delete_frees_the_page_and_is_no_request() {
    let text = "page,op\n1,w\n2,r\n9,delete\n1,delete\n3,r\n2,r\n1,r\n";
    for (policy, depth) in [("lru", 0), ("belady", 0), ("nvidia", 0), ("lru", 1), ("belady", 1)] {
        let replay = Replay::new().policy(policy).capacity(Capacity::Pages(2)).depth(depth);
        let results = replay.run(Trace::from_reader("sample", text.as_bytes())).unwrap();
        let outcome = &results.outcomes[0];
        assert_eq!(
            (outcome.requests, outcome.misses, results.distinct_pages),
            (5, 4, 3),
            "{policy}"
        );
        assert_eq!(outcome.evictions, 1, "{policy}");
        assert!(policy == "nvidia" || outcome.bytes_to_host == 0);
        assert!(results.reading.contains("2 deleting"));
    }
    // Only pages that it covers whole.
    let trimmed = "offset,size,op\n0,12288,r\n100,8192,trim\n0,12288,r\n";
    let replay = Replay::new().policy("lru").capacity(Capacity::Pages(3));
    assert_eq!(
        replay.run(Trace::from_reader("", trimmed.as_bytes())).unwrap().outcomes[0].misses,
        4
    );
}

#[test]
fn operations_in_code_need_their_meanings() {
    let text = "0 1000\n1 2000\n2 3000\n0 4000\n";
    assert_refused(text, "--column 2 --op 1", &["line 1:", "--ops"]);
    let results = read(text, "--column 2 --op 1 --ops 0=read,1=write,*=skip").unwrap();
    assert_eq!((results.outcomes[0].requests, results.outcomes[0].bytes_to_host), (3, 2 << 20));
}

#[test]
fn kernel_logs_are_read_whichever_tool_printed_them() {
    for prefix in [
        "4,88,1200,-;",
        "[  12.000345] ",
        "<4>[12.000345][ T871] ",
        "kern  :warn  : [Fri Mar  1 10:00:00 2024] ",
        "2024-03-01T10:00:00,000345+00:00 ",
        "Mar 01 10:00:00 node kernel: ",
        "{\"PRIORITY\":\"4\",\"MESSAGE\":\"",
        "",
    ] {
        let fault =
            |page, access| format!("f,7f00000{page}000,99,0,{access},2,1,0,0,0,127,1,0,1,63");
        let mut messages = vec!["usb 1-1: mode f, speed s, slot b,x".to_owned(); 200];
        messages.extend(["s,".into(), fault("0a", 2), fault("0b", 1), fault("0a", 1), "b,".into()]);
        let end = if prefix.starts_with('{') { "\"}" } else { "" };
        let log: String = messages.iter().map(|text| format!("{prefix}{text}{end}\n")).collect();
        assert_read(
            &*log,
            "",
            (3, 2),
            "uvm-eval (addresses); lines skipped: 200 of other messages",
        );
        assert_eq!(read(&*log, "").unwrap().outcomes[0].bytes_to_host, 4096);
        assert_refused(format!("{log}{prefix}f,7f00"), "", &["line 206:", "truncated"]);
        let lossy = read(format!("{log}{prefix}** 9 printk messages dropped **\n"), "").unwrap();
        assert!(lossy.warnings[0].contains("line 206"));
    }
}

fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn binary_ids_are_read_and_never_taken_for_records() {
    let ids = [7u64, 300, 7, 9, 300, 2];
    let wide = ids.map(u64::to_le_bytes).concat();
    let narrow = ids.map(|id| (id as u32).to_le_bytes()).concat();
    let addresses = ids.map(|id| (0x7f00_0000_0000 + id).to_le_bytes()).concat();
    for (bytes, format) in
        [(&wide, "--format u64"), (&narrow, "--format u32"), (&addresses, "--format u64")]
    {
        assert_refused(&**bytes, "", &["binary", format]);
        assert_read(&**bytes, format, (6, 4), &format[9..]);
    }
    assert_refused(&wide[..44], "--format u64", &["offset 40", "truncated"]);

    assert_read(npy("<i8", "(6,)", &wide), "", (6, 4), "npy");
    assert_read(npy("<u4", "(6, 1)", &narrow), "", (6, 4), "npy");
    assert_read(npy(">u2", "(2,)", &[0, 1, 0, 2]), "--addresses --page-size 4", (2, 1), "npy");
    assert_refused(npy("<i8", "(7,)", &wide), "", &["gives 7 items, and it holds 6"]);
    assert_refused(npy("<i8", "(2, 3)", &wide), "", &["(2, 3)", "one-dimensional"]);
    assert_refused(npy("<f8", "(6,)", &wide), "", &["<f8", "integers"]);
    assert_refused(npy("|i1", "(2,)", &[1, 255]), "", &["item 1 is negative"]);

    let record = |(id, size): (u64, u32)| {
        [&[0; 4][..], &id.to_le_bytes(), &size.to_le_bytes(), &[255; 8]].concat()
    };
    let records = [(5, 40), (6, 0), (5, 40)].map(record).concat();
    assert_read(&*records, "", (2, 1), "1 of size 0");
    assert_read(records, "--ignore size", (3, 2), "none");
}

#[test]
fn bad_flags_name_themselves() {
    for flags in [
        "--unit 0",
        "--keys words",
        "--base 8",
        "--header x",
        "--header 9",
        "--separator ab",
        "--size 2",
        "--count 3",
        "--ops 1=erase --op 2",
        "--ops 1=write",
        "--ignore c",
    ] {
        assert_refused("page,b\n1,1\n", flags, &[flags.split(' ').next().unwrap()]);
    }
    assert_refused("1\n", "--colum 1", &["no flag \"colum\""]);
    assert_refused("1\n", "--format xml", &["oracleGeneral", "msr"]);
    assert_refused("key,n\na,99999999\n", "--repeat n", &["line 2:", "4194304"]);
}

#[test]
fn a_columns_name_stays_text_in_flags_and_reports() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.html");
    let trace = Trace::from_reader("sample", &b"t,<b>$(page)\x1b\n1,2\n2,3\n"[..]).column("2");
    let results = Replay::new().policy("lru").report(&path).run(trace).unwrap();
    assert!(results.reading.contains("--column _b___page__ "), "{}", results.reading);
    assert!(std::fs::read_to_string(path).unwrap().contains(&results.reading));
}
