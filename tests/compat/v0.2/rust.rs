//! A program that uses what release 0.2 added to `um` and `um-lab`. It is frozen: every later
//! release must compile it and pass it as it is.

#![allow(deprecated)]

use std::collections::HashMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use um::policy::{Origin, Page, Policy};
use um::sim::launch;
use um::{
    Backend, Builder, Dataset, Device, Element, ErrorKind, Lease, LeaseMut, ManagedBuffer, Manager,
    Pack, Result, SharedBuffer, Stream, Waits,
};
use um_lab::{Capacity, Format, Replay, Trace, WarmUp};

const PAGE: u64 = 64 << 10;
const BUDGET: u64 = 16 * PAGE;
/// Four budgets of them.
const WORDS: usize = BUDGET as usize;
const ROW: usize = 128;

fn builder() -> Builder {
    Builder::new().backend(Backend::Sim).budget(BUDGET).page_size(PAGE)
}

/// Has kernels set each word to the number of its row.
fn number_rows(data: &mut ManagedBuffer<u32>, stream: &Stream) -> Result<()> {
    for first in (0..data.len()).step_by(64 * ROW) {
        let mut lease = data.lease_mut(first..first + 64 * ROW, stream)?;
        launch(stream, &mut lease, move |words| {
            words.iter_mut().zip(first..).for_each(|(word, at)| *word = (at / ROW) as u32);
        })?;
    }
    Ok(())
}

fn has_numbered_rows(words: &[u32]) -> bool {
    words.iter().copied().eq((0..WORDS).map(|at| (at / ROW) as u32))
}

fn words_of(bytes: &[u8]) -> Vec<u32> {
    bytes.chunks(4).map(|word| u32::from_le_bytes(word.try_into().unwrap())).collect()
}

#[test]
fn rows_by_index() -> Result<()> {
    let manager = builder().build()?;
    let (mut table, stream) = (manager.alloc(WORDS)?, manager.stream()?);
    number_rows(&mut table, &stream)?;
    let (rows, mut out) = ([8191, 3, 8191], manager.alloc::<u32>(3 * ROW)?);
    let expected = [[8191; ROW], [103; ROW], [8191; ROW]].concat();

    let mut written = table.lease_rows_mut(ROW, &[3], &stream)?;
    launch(&stream, &mut written, |all| all[3 * ROW..4 * ROW].fill(103))?;
    written.release()?;
    let (tell, told) = std::sync::mpsc::channel();
    launch(&stream, &table.lease_rows(ROW, &rows, &stream)?, move |all| {
        tell.send((all.len(), rows.map(|row| all[row * ROW]))).unwrap();
    })?;
    assert_eq!(told.recv().unwrap(), (WORDS, [8191, 103, 8191]));

    let mut read = vec![0; 3 * ROW];
    table.read_rows(ROW, &rows, &mut read)?;
    table.gather(ROW, &rows, &mut out, &stream)?;
    assert!(read == expected && out.to_vec()? == expected);
    let mut lease = out.lease_mut(.., &stream)?;
    // SAFETY: there is room for a row under our lease on this stream.
    unsafe { table.gather_to_ptr(ROW, &[5], lease.as_mut_ptr(), &stream)? };
    lease.release()?;
    assert_eq!(out.read(ROW - 1..=ROW)?[..], [5, 103]);

    let beyond = table.gather(ROW, &[0, 8192, 0], &mut out, &stream).unwrap_err();
    assert_eq!((beyond.kind(), out.read(..)?[0]), (ErrorKind::OutOfBounds, 5));
    let shared: SharedBuffer<u32> = table.into_shared();
    let reading: Lease<'static, u32> = shared.lease_rows(ROW, &[3], &stream)?;
    let refused: Result<LeaseMut<'static, u32>> = shared.lease_rows_mut(ROW, &[3], &stream);
    assert_eq!((reading.len(), refused.unwrap_err().kind()), (WORDS, ErrorKind::Conflict));
    assert!((1..=BUDGET).contains(&manager.chunk_size(Device(0))?));
    Ok(())
}

#[test]
fn pages_spill_past_the_host_limit() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let manager =
        builder().pack(Pack::Off).host_limit(8 * PAGE).spill_dir(folder.path()).build()?;
    let (mut data, stream) = (manager.alloc(WORDS)?, manager.stream()?);
    number_rows(&mut data, &stream)?;
    let earlier: Waits = manager.waits();
    assert!(has_numbered_rows(&data.to_vec()?));
    let (stats, waits) = (manager.stats(), manager.waits());
    assert!(stats.bytes_to_disk > 0 && stats.bytes_from_disk > 0 && stats.host_bytes <= 8 * PAGE);
    assert!(waits.host >= earlier.host && waits.device >= earlier.device);
    assert_eq!((manager.spill_dir(), Waits::default().host), (Some(folder.path()), Duration::ZERO));
    Ok(())
}

#[test]
fn packing_changes_no_byte() -> Result<()> {
    for (name, pack) in [("auto", Pack::Auto), ("on", Pack::On), ("off", Pack::Off)] {
        assert_eq!((name.parse::<Pack>()?, pack.to_string()), (pack, name.into()));
        let manager = builder().pack(pack).build()?;
        let (mut data, stream) = (manager.alloc(WORDS)?, manager.stream()?);
        number_rows(&mut data, &stream)?;
        assert!(has_numbered_rows(&data.to_vec()?));
        let stats = manager.stats();
        let saved =
            stats.bytes_saved_on_link + stats.bytes_saved_on_device + stats.bytes_saved_on_host;
        match pack {
            Pack::On => assert!(stats.packs > 0),
            Pack::Off => assert_eq!((stats.packs, stats.unpacks, saved), (0, 0, 0)),
            _ => {}
        }
        assert!(stats.peak_resident_bytes <= BUDGET);
    }
    assert_eq!(Pack::default(), Pack::Auto);
    Ok(())
}

#[test]
fn files_are_written() -> Result<()> {
    let (folder, manager) = (tempfile::tempdir().unwrap(), builder().build()?);
    let path = folder.path().join("result");
    let mut result = manager.create_file::<u32>(&path, b"headings", WORDS)?;
    number_rows(&mut result, &manager.stream()?)?;
    result.flush()?;
    let bytes = std::fs::read(&path).unwrap();
    assert!(bytes.starts_with(b"headings") && has_numbered_rows(&words_of(&bytes[8..])));
    drop(result);
    manager.map_file_mut::<u32>(&path, 12, 1)?.write(..)?[0] = 7;
    assert_eq!(words_of(&std::fs::read(&path).unwrap()[8..20]), [0, 7, 0]);
    Ok(())
}

fn save(manager: &Manager, path: &std::path::Path, rows: &[[i16; 2]]) -> Result<()> {
    let mut bytes = Dataset::create(manager, path, Element::I16, &[rows.len(), 2])?;
    let values = rows.iter().flatten().flat_map(|value| value.to_le_bytes());
    bytes.copy_from_slice(&values.collect::<Vec<_>>())?;
    bytes.flush()
}

#[test]
fn datasets_are_written_and_read_in_shards() -> Result<()> {
    let (folder, manager) = (tempfile::tempdir().unwrap(), builder().build()?);
    let paths = ["a.npy", "b.npy"].map(|name| folder.path().join(name));
    save(&manager, &paths[0], &[[1, 2]])?;
    save(&manager, &paths[1], &[[3, 4], [5, 6]])?;
    Dataset::open_shards(&paths[..1], None)?.map_mut(&manager)?.write(..)?[0] = 9;

    let all = Dataset::open_shards(&paths, None)?;
    assert_eq!((all.element(), all.shape()), (Element::I16, &[3, 2][..]));
    assert!(all.shards().eq([(&*paths[0], 0..1), (&*paths[1], 1..3)]));
    assert_eq!(all.map(&manager)?.to_vec()?, [9, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0]);

    use Element::{Bool, Complex64, Complex128, I8, I32, I64, U16, U32, U64};
    let path = folder.path().join("c.npy");
    let elements = [Bool, I8, U16, I32, U32, I64, U64, Complex64, Complex128];
    for (element, bytes) in elements.into_iter().zip([1, 1, 2, 4, 4, 8, 8, 8, 16]) {
        assert_eq!(Dataset::create(&manager, &path, element, &[3, 1])?.len(), 3 * bytes);
        assert_eq!(Dataset::open_shards(&[&path], None)?.element(), element);
    }
    Ok(())
}

/// Notes what it hears of pages, by their offsets in their buffer.
#[derive(Default)]
struct Listener {
    pages: Vec<Page>,
    origins: HashMap<Page, Origin>,
    heard: Arc<Mutex<Vec<(&'static str, u64)>>>,
}

impl Listener {
    fn hear(&self, what: &'static str, page: Page) {
        self.heard.lock().unwrap().push((what, self.origins[&page].offset));
    }
}

impl Policy for Listener {
    fn locate(&mut self, page: Page, origin: Origin) {
        assert_eq!(origin, Origin::new(origin.buffer, origin.offset));
        self.origins.insert(page, origin);
    }

    fn will_write(&mut self, page: Page) {
        self.hear("will write", page);
    }

    fn mark_dirty(&mut self, page: Page, dirty: bool) {
        self.hear(if dirty { "dirty" } else { "clean" }, page);
    }

    fn insert(&mut self, page: Page) {
        self.pages.push(page);
    }

    fn remove(&mut self, page: Page) {
        self.pages.retain(|other| *other != page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.pages.iter().copied().find(|page| evictable(*page))
    }
}

#[test]
fn a_policy_hears_where_pages_belong_and_which_are_written() -> Result<()> {
    let heard = Arc::<Mutex<Vec<_>>>::default();
    let shared = heard.clone();
    let listener = move || Listener { heard: shared.clone(), ..Listener::default() };
    let manager = builder().prefetch("none").custom_policy("listener", listener).build()?;
    let (mut data, stream) = (manager.alloc::<u8>(BUDGET as usize)?, manager.stream()?);
    let page = PAGE as usize;
    data.lease(..page, &stream)?.release()?;
    data.lease_mut(2 * page..3 * page, &stream)?.release()?;
    let heard = heard.lock().unwrap().clone();
    assert!(heard.contains(&("will write", 2)) && heard.contains(&("dirty", 2)), "{heard:?}");
    assert!(!heard.contains(&("will write", 0)) && manager.stats().policy_errors == 0);
    Ok(())
}

fn lru() -> Replay {
    Replay::new().policy("lru").capacity(Capacity::Pages(2))
}

fn counts(replay: Replay, trace: Trace) -> um_lab::Result<(u64, u64)> {
    let outcome = replay.run(trace)?.outcomes.remove(0);
    Ok((outcome.requests, outcome.misses))
}

#[test]
fn traces_are_read_as_they_are_told_to() -> um_lab::Result<()> {
    let ids = [1u64, 2, 1, 3, 2];
    let wide: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    let narrow: Vec<u8> = ids.iter().flat_map(|id| (*id as u32).to_le_bytes()).collect();
    let header = format!("{:117}\n", "{'descr': '<u8', 'fortran_order': False, 'shape': (5,), }");
    let npy = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &wide].concat();
    for (format, bytes) in [(Format::U64, wide), (Format::U32, narrow), (Format::Npy, npy)] {
        let trace = Trace::from_reader("ids", std::io::Cursor::new(bytes)).format(format);
        assert_eq!(counts(lru(), trace)?, (5, 4));
    }
    let table = Trace::from_reader("table", &b"at,times\n1,3\n2,1\n"[..]).column("at");
    let results = lru().run(table.flag("repeat", "times"))?;
    assert!(results.outcomes[0].requests == 4 && !results.reading.is_empty());
    assert_eq!((results.why_no_times, results.outcomes[0].step_seconds), (None, None));
    assert!(results.outcomes[0].remaps <= results.outcomes[0].misses);
    Ok(())
}

#[test]
fn replay_warms_up_packs_and_times_a_step() -> um_lab::Result<()> {
    let ids = || Trace::from_pages([1, 2, 1, 3, 2]);
    assert_eq!(counts(lru().warm_up(WarmUp::Requests(2)), ids())?, (3, 2));
    assert_eq!(counts(lru().warm_up(WarmUp::Percent(40.0)), ids())?, (3, 2));
    assert_eq!("40%".parse::<WarmUp>()?, WarmUp::Percent(40.0));

    let file = tempfile::NamedTempFile::new().unwrap();
    let manager = builder().pack(Pack::Off).record(file.path()).build()?;
    let (mut data, stream) = (manager.alloc(WORDS)?, manager.stream()?);
    (0..4).try_for_each(|_| number_rows(&mut data, &stream))?;
    manager.finish_recording()?;
    let moved = |ratio| -> um_lab::Result<u64> {
        let results = Replay::new().pack_ratio(ratio).run(Trace::open(file.path())?)?;
        Ok(results.outcomes[0].bytes_to_device)
    };
    assert!(moved(0.5)? < moved(1.0)?);

    let program = format!("a 1 4194304\n{}", "k 1000 1\nstep\n".repeat(6));
    let trace = Trace::from_reader("job", std::io::Cursor::new(program)).format(Format::Launches);
    let replay = Replay::new().policy("auto").capacity(Capacity::Pages(64));
    assert!(replay.run(trace)?.outcomes[0].step_seconds.is_some_and(|step| step > 0.0009));
    Ok(())
}

/// The rest only has to compile.
#[allow(dead_code)]
fn shapes() {
    fn plain<T: Copy + Debug + Send + Sync>() {}
    fn named<T: Display + Eq + Hash>() {}
    plain::<(Pack, Waits, Origin, WarmUp)>();
    named::<Pack>();
}
