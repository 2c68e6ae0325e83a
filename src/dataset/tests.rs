use proptest::prelude::*;

use super::*;

const VALUES: [f64; 6] = [0.0, 1.0, 2.0, 100.0, 128.0, 254.0];

fn encoded(element: Element) -> Vec<u8> {
    let encode = |value: f64| match element {
        Element::U8 => vec![value as u8],
        Element::F16 => half::f16::from_f64(value).to_le_bytes().to_vec(),
        Element::Bf16 => half::bf16::from_f64(value).to_le_bytes().to_vec(),
        Element::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    VALUES.into_iter().flat_map(encode).collect()
}

fn npy_with(header: &str, element: Element) -> Vec<u8> {
    let length = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), &encoded(element)].concat()
}

fn npy(descr: &str, order: &str, shape: &str, element: Element) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}  \n");
    npy_with(&header, element)
}

/// Tensors given as name, type and shape, each holding `VALUES` as `element`.
fn tensors(tensors: &[(&str, &str, &str)], element: Element) -> Vec<u8> {
    let data = encoded(element);
    let mut header = String::from(r#"{"__metadata__":{"format":"pt"}"#);
    for (i, (name, dtype, shape)) in tensors.iter().enumerate() {
        let offsets = [i * data.len(), (i + 1) * data.len()];
        header += &format!(
            r#","{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets:?}}}"#
        );
    }
    header.push('}');
    [&header.len().to_le_bytes(), header.as_bytes(), &data.repeat(tensors.len())].concat()
}

fn vecs(prefixes: [i32; 2], element: Element) -> Vec<u8> {
    let data = encoded(element);
    let (first, second) = data.split_at(data.len() / 2);
    [&prefixes[0].to_le_bytes(), first, &prefixes[1].to_le_bytes(), second].concat()
}

fn fbin(rows: u32, columns: u32) -> Vec<u8> {
    [&rows.to_le_bytes()[..], &columns.to_le_bytes(), &encoded(Element::F32)].concat()
}

fn good_files() -> Vec<(&'static str, Element, Vec<u8>)> {
    use Element::*;
    let header = br#"{"shape":(2L,3L),"fortran_order":False,"descr":"<f4"}"#;
    let version_2 = [b"\x93NUMPY\x02\x00", &[header.len() as u8, 0, 0, 0][..], header];
    vec![
        ("a.npy", U8, npy("'|u1'", "False", "(2, 3)", U8)),
        ("a.npy", F16, npy("'<f2'", "False", "(2, 3)", F16)),
        ("my data.NPY", F64, npy("'<f8'", "False", "(2, 3)", F64)),
        ("a.npy", F32, [version_2.concat(), encoded(F32)].concat()),
        ("a.fvecs", F32, vecs([3, 3], F32)),
        ("a.BVecs", U8, vecs([3, 3], U8)),
        ("a.fbin", F32, fbin(2, 3)),
        ("a.u8bin", U8, [&fbin(2, 3)[..8], &encoded(U8)].concat()),
        ("a.safetensors", Bf16, tensors(&[("b", "BF16", "[6]"), ("w", "BF16", "[2,3]")], Bf16)),
    ]
}

fn read(name: &str, bytes: &[u8], tensor: Option<&str>) -> Result<(Dataset, Vec<f64>)> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    let dataset = Dataset::open(path, tensor)?;
    let values = dataset.read_rows(0..dataset.rows())?;
    assert_eq!(dataset.read_rows(1..dataset.rows())?, values[dataset.columns()..]);
    let past = dataset.read_rows(0..dataset.rows() + 1).unwrap_err();
    assert_eq!(past.kind(), ErrorKind::OutOfBounds);
    Ok((dataset, values))
}

#[test]
fn every_format_gives_the_same_table() {
    for (name, element, bytes) in good_files() {
        let (dataset, values) = read(name, &bytes, None).unwrap();
        assert_eq!((dataset.element(), dataset.rows(), dataset.columns()), (element, 2, 3));
        assert_eq!(dataset.offset() + dataset.bytes(), bytes.len() as u64);
        assert_eq!(values, VALUES, "{name}");
    }
}

#[test]
fn a_single_column_reads_the_same_in_fortran_order() {
    let file = npy("'<f4'", "True", "(6, 1)", Element::F32);
    assert_eq!(read("a.npy", &file, None).unwrap().1, VALUES);
}

#[test]
fn tensors_are_chosen_by_name_or_listed() {
    let file = tensors(&[("a", "F32", "[2,3]"), ("b", "F32", "[3,2]")], Element::F32);
    assert_eq!(read("m.safetensors", &file, Some("b")).unwrap().0.rows(), 3);
    for (name, cause) in [(None, "--tensor"), (Some("c"), "no tensor \"c\"")] {
        let message = read("m.safetensors", &file, name).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("b [3, 2] F32"), "{message}");
    }
    let message = read("a.fbin", &fbin(2, 3), Some("b")).unwrap_err().to_string();
    assert!(message.contains("only .safetensors"), "{message}");
}

#[test]
fn bad_files_are_refused_with_their_name_and_cause() {
    use Element::F32;
    for (name, bytes, cause) in [
        ("a.npy", vec![], "empty"),
        ("a.csv", vec![1], "unknown format"),
        ("a.npy", b"1,2,3\n4,5,6\n".to_vec(), "not a .npy"),
        ("a.npy", b"PK\x03\x04....".to_vec(), ".npz"),
        ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "limit"),
        ("a.npy", npy("'<f4'", "True", "(2, 3)", F32), "Fortran"),
        ("a.npy", npy("'>f4'", "False", "(2, 3)", F32), "big-endian"),
        ("a.npy", npy("'<U1'", "False", "(2, 3)", F32), "\"<U1\" is not supported"),
        ("a.npy", npy("[('x', '<f4')]", "False", "(2, 3)", F32), "structured"),
        ("a.npy", npy("'|O'", "False", "(2,)", F32), "ragged"),
        ("a.npy", npy("'<c8'", "False", "(3,)", F32), "complex"),
        ("a.npy", npy("'<f4'", "True", "(1, 2, 3)", F32), "Fortran"),
        ("a.npy", npy("'<f4'", "False", "(2, 0)", F32), "empty"),
        ("a.npz", npy("'<f4'", "False", "(2, 3)", F32), "no .npz archive"),
        ("a.u8bin", fbin(2, 3), "2 rows of 3 u8 values, which end at byte 14"),
        ("a.parquet", b"PAR1".to_vec(), "Python"),
        ("a.npy", npy("'<f4'", "False", "(0, 3)", F32), "empty"),
        ("a.npy", npy("'<f4'", "False", "(-2, 3)", F32), "damaged"),
        ("a.npy", npy("'<f4'", "False", "(4294967296, 4294967296)", F32), "overflows"),
        ("a.npy", npy_with(&"{'shape':(".repeat(5000), F32), "damaged"),
        ("a.fvecs", vecs([3, 2], F32), "row 1 gives its dimension as 2"),
        ("a.fvecs", vecs([-3, 3], F32), "dimension as -3"),
        ("a.fbin", fbin(1, 3), "but the file has 32"),
        ("a.fbin", fbin(u32::MAX, u32::MAX), "overflows"),
        ("a.safetensors", b"version https://git-lfs".to_vec(), "LFS"),
        ("a.safetensors", vec![0xff; 16], "not a .safetensors"),
        ("a.safetensors", tensors(&[("a", "F8_E5M2", "[2,12]")], F32), "F8_E5M2"),
        ("a.safetensors", tensors(&[("a", "F32", "[6]"), ("b", "I32", "[6]")], F32), "b [6] I32"),
        ("a.safetensors", tensors(&[("a", "F32", "[2,4]")], F32), "damaged"),
    ] {
        let error = read(name, &bytes, None).unwrap_err();
        let message = error.to_string();
        assert!(error.is_bad_input() && message.contains(name), "{message}");
        assert!(message.contains(cause), "expected {cause:?} in: {message}");
    }
}

fn npz(members: &[(&str, Vec<u8>)], method: zip::CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        let options = zip::write::SimpleFileOptions::default().compression_method(method);
        archive.start_file(*name, options.large_file(true)).unwrap();
        std::io::Write::write_all(&mut archive, bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn an_array_of_any_rank_is_a_table_of_its_first_axis() {
    for (shape, axes, rows, columns) in
        [("(6,)", &[6][..], 6, 1), ("(1, 2, 3)", &[1, 2, 3], 1, 6), ("()", &[], 1, 1)]
    {
        let (table, values) =
            read("a.npy", &npy("'<f4'", "False", shape, Element::F32), None).unwrap();
        assert_eq!((table.shape(), table.rows(), table.columns()), (axes, rows, columns));
        assert_eq!(values, VALUES[..rows * columns]);
    }
}

#[test]
fn an_archive_gives_the_array_that_is_named_or_the_only_table() {
    let array = |descr, shape| npy(descr, "False", shape, Element::F32);
    let members = [
        ("names.npy", array("'|O'", "(2,)")),
        ("x.npy", array("'<f4'", "(2, 3)")),
        ("y.npy", array("'<f4'", "(6,)")),
    ];
    for method in [zip::CompressionMethod::Stored, zip::CompressionMethod::Deflated] {
        let file = npz(&members, method);
        for (name, rows) in [(None, 2), (Some("y"), 6)] {
            let (table, values) = read("a.npz", &file, name).unwrap();
            assert_eq!((table.rows(), values), (rows, VALUES.to_vec()));
        }
        for (name, cause) in
            [("z", "x [2, 3] <f4"), ("names", "\"names\": it holds Python objects")]
        {
            let message = read("a.npz", &file, Some(name)).unwrap_err().to_string();
            assert!(message.contains("a.npz") && message.contains(cause), "{message}");
        }
        // Whichever byte of a compressed archive is hit, the rows are right or refused.
        for at in (0..file.len()).filter(|_| method == zip::CompressionMethod::Deflated) {
            let mut damaged = file.clone();
            damaged[at] ^= 4;
            if let Ok((_, values)) = read("a.npz", &damaged, Some("x")) {
                assert_eq!(values, VALUES, "byte {at}");
            }
        }
    }
}

/// A folder of `.fbin` shards, in which each row has one value.
fn shards(files: &[(&str, &[f32])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, values) in files {
        let header = [values.len() as u32, 1];
        let bytes: [&[u8]; 2] = [bytemuck::cast_slice(&header), bytemuck::cast_slice(values)];
        std::fs::write(folder.path().join(name), bytes.concat()).unwrap();
    }
    folder
}

#[test]
fn shards_are_one_table_in_natural_order() {
    let folder = shards(&[
        ("a_10.fbin", &[4.0]),
        ("a_9.fbin", &[2.0, 3.0]),
        ("a_002.fbin", &[1.0]),
        ("a_5.fbin", &[]),
        ("b[1].fbin", &[5.0]),
        ("._a_9.fbin", &[9.0]),
        ("a_1.json", &[9.0]),
    ]);
    std::fs::write(folder.path().join("a_6.fbin"), "").unwrap();
    let values = |names: &[&str]| {
        let paths = Vec::from_iter(names.iter().map(|name| folder.path().join(name)));
        let table = Dataset::open_shards(&paths, None).unwrap();
        table.read_rows(0..table.rows()).unwrap()
    };
    assert_eq!(values(&[""]), [1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(values(&["a_*"]), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(values(&["a_10.fbin", "a_5.fbin", "a_9.fbin"]), [2.0, 3.0, 4.0]);
    assert_eq!(values(&["b[1].fbin", "a_10.fbin"]), [5.0, 4.0]);
    let table = Dataset::open(folder.path(), None).unwrap();
    assert_eq!(table.read_rows(2..4).unwrap(), [3.0, 4.0]);
    assert_eq!(table.shards().nth(1), Some((&*folder.path().join("a_9.fbin"), 1..3)));
}

#[test]
fn bad_shards_are_named() {
    let folder = shards(&[("a_1.fbin", &[1.0]), ("empty_1.fbin", &[]), ("empty_2.fbin", &[])]);
    std::fs::write(folder.path().join("a_2.fbin"), fbin(2, 3)).unwrap();
    std::fs::write(folder.path().join("b.npy"), npy("'<i4'", "False", "(6, 1)", Element::F32))
        .unwrap();
    std::os::unix::fs::symlink("nowhere", folder.path().join("lost.fbin")).unwrap();
    for (names, cause) in [
        (&["a_*"][..], "a_2.fbin has rows of shape [3] and type f32, and"),
        (&["a_1.fbin", "b.npy"], "b.npy has rows of shape [1] and type i32"),
        (&[""], "both .fbin and .npy"),
        (&["c_*"], "has no file that ends in"),
        (&["empty_*"], "no shard has a row"),
        (&["l*"], "lost.fbin"),
        (&["a_[1"], "no pattern"),
        (&[], "list of shards is empty"),
    ] {
        let paths = Vec::from_iter(names.iter().map(|name| folder.path().join(name)));
        let error = Dataset::open_shards(&paths, None).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn many_shards_map_as_one_buffer_that_notices_a_replaced_file() {
    let values = Vec::from_iter((0..100 * 333).map(|value| value as f32));
    let names = Vec::from_iter((0..100).map(|shard| format!("{shard}.fbin")));
    let folder = shards(&Vec::from_iter(names.iter().map(String::as_str).zip(values.chunks(333))));
    let manager =
        crate::Builder::new().backend(crate::Backend::Sim).budget(1 << 16).build().unwrap();
    let buffer = Dataset::open(folder.path(), None).unwrap().map(&manager).unwrap();
    let mut copy = manager.alloc(buffer.len()).unwrap();
    copy.copy_from(&buffer, &manager.stream().unwrap()).unwrap();
    let bytes: &[u8] = bytemuck::cast_slice(&values);
    assert!(copy.to_vec().unwrap() == bytes);
    // SAFETY: nothing changes the files meanwhile.
    assert!(*unsafe { buffer.read_mapped(1332..5000) }.unwrap() == bytes[1332..5000]);

    std::fs::rename(folder.path().join("0.fbin"), folder.path().join("99.fbin")).unwrap();
    let error = buffer.to_vec().unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("99.fbin"), "{error}");
}

#[test]
fn a_cut_anywhere_is_noticed() {
    for (name, _, bytes) in good_files() {
        // Cutting a file of prefixed rows between two of them leaves a valid file.
        let between_rows = |cut| name.to_lowercase().ends_with("vecs") && cut == bytes.len() / 2;
        for cut in (1..bytes.len()).filter(|&cut| !between_rows(cut)) {
            let error = Dataset::from_header(name.as_ref(), &bytes[..cut], cut as u64, None);
            assert!(error.unwrap_err().to_string().contains("truncated"), "{name} at {cut}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_header_never_points_outside_its_file(
        file in prop::sample::select(good_files()),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let (name, _, mut bytes) = file;
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        let length = bytes.len() as u64;
        match Dataset::from_header(name.as_ref(), &bytes[..], length, None) {
            Ok(table) => prop_assert!(table.bytes() > 0 && table.offset() + table.bytes() <= length),
            Err(error) => prop_assert!(error.is_bad_input()),
        }
    }
}
