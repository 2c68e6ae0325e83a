//! A program written against release 0.1 of `um` and `um-lab`. It is frozen: every later release
//! must compile it and pass it as it is.

#![allow(deprecated)]

use std::fmt::Debug;
use std::sync::Arc;

use um::policy::{Page, Policy, Setting};
use um::prefetch::{Lookahead, Prefetcher};
use um::sim::{SimOptions, launch};
use um::{
    Advice, Backend, Builder, Dataset, Device, Element, Error, ErrorKind, EventKind, Location,
    ManagedBuffer, ManagedSlice, Manager, Pitched, Pod, Residence, Result, StaticBuffer, Stream,
};
use um_lab::{Capacity, CostModel, Format, Replay, Trace};

const PAGE: u64 = 4096;
const BUDGET: u64 = 16 * PAGE;
const WORDS: usize = 2 * BUDGET as usize / 4;

fn builder() -> Builder {
    Builder::new().backend(Backend::Sim).budget(BUDGET).page_size(PAGE)
}

fn last<T: Pod>(items: &ManagedSlice<T>) -> Result<T> {
    Ok(items.read(items.len() - 1..)?[0])
}

fn add_one(data: &mut ManagedBuffer<u32>, stream: &Stream) -> Result<()> {
    for chunk in data.chunks_mut(4, stream)?.bytes(PAGE) {
        launch(stream, &mut chunk?, |items| items.iter_mut().for_each(|item| *item += 1))?;
    }
    Ok(())
}

#[test]
fn settings() -> Result<()> {
    let manager = builder()
        .devices([0, 1])
        .device_budget(Device(1), 2 * BUDGET)
        .policy("lru")
        .prefetch("none")
        .depth(0)
        .seed(1)
        .host_limit(um::parse_size("64MiB")?)
        .pinned_limit(1 << 20)
        .synchronous(true)
        .simulator(SimOptions::default().protection_keys(false).sample_hits(0))
        .build()?;
    assert_eq!((manager.backend(), manager.policy(), manager.prefetcher()), ("sim", "lru", "none"));
    assert_eq!((manager.device_count(), manager.ordinals()), (2, &[0, 1][..]));
    assert_eq!((manager.page_size(), manager.is_exact()), (PAGE, true));
    assert_eq!(um::format_size(manager.host_limit()), "64 MiB");
    manager.set_budget(Device(0), 3 * BUDGET)?;
    assert_eq!((manager.budget(Device(0))?, manager.budget(Device(1))?), (3 * BUDGET, 2 * BUDGET));
    assert_eq!("cuda-managed".parse::<Backend>()?, Backend::CudaManaged);
    assert!(builder().build_explained()?.1.is_none());
    Ok(())
}

#[test]
fn a_buffer_is_like_a_vec() -> Result<()> {
    let manager = builder().build()?;
    let mut x = manager.alloc_from_iter(0..3u32)?;
    x.push(3)?;
    x.extend([4])?;
    x.extend_from_slice(&[5])?;
    x.resize(8, 9)?;
    x.truncate(7)?;
    x.write(..1)?[0] = 7;
    x.overwrite(1..3)?[1] = 8;
    x.slice_mut(3..4)?.fill(1)?;
    assert_eq!(x.try_clone()?.to_vec()?, [7, 0, 8, 1, 4, 5, 9]);

    let shared = x.cast::<[u8; 4]>().map_err(|(error, _)| error)?.into_shared();
    let view = shared.clone().write(..1)?;
    assert_eq!(shared.read(..).unwrap_err().kind(), ErrorKind::Conflict);
    drop(view);
    assert_eq!(last(&*shared.part(..3)?)?, 8u32.to_ne_bytes());
    assert_eq!(shared.read(..8).unwrap_err().kind(), ErrorKind::OutOfBounds);

    static COUNTS: StaticBuffer<u8> = StaticBuffer::new(3);
    um::set_global(manager)?;
    assert_eq!(COUNTS.get()?.manager(), um::global()?);
    Ok(())
}

#[test]
fn leases_beyond_the_budget() -> Result<()> {
    let manager = builder().build()?;
    let (stream, events) = (manager.stream()?, manager.events(1 << 12));
    let mut data = manager.alloc::<u32>(WORDS)?;
    let mut sum = manager.alloc::<u32>(1)?;
    add_one(&mut data, &stream)?;

    let (all, mut out) = manager.lease((data.request(..), sum.request_overwrite(..)), &stream)?;
    assert_eq!((all.range(), all.as_ptr()), (0..WORDS, data.device_ptr(Device(0))?.cast_const()));
    launch(all.stream(), (&all, &mut out), |(all, out)| out[0] = all.iter().sum())?;
    all.release()?;
    drop(out);
    manager.synchronize()?;

    assert_eq!(last(&sum)?, WORDS as u32);
    let stats = manager.stats();
    assert!(stats.evictions > 0 && stats.peak_resident_bytes <= BUDGET);
    assert!(events.try_iter().any(|event| event.kind == EventKind::Evict && event.bytes == PAGE));
    Ok(())
}

#[test]
fn advice_and_copies() -> Result<()> {
    let manager = builder().build()?;
    let stream = manager.stream_on(Device(0))?;
    let from = manager.alloc_from_slice(&[1u8, 2, 3, 4])?;
    let mut to = manager.alloc_always_mapped::<u8>(6, Device(0))?;
    to.copy_2d(&from, Pitched { width: 1, rows: 2, from_pitch: 2, to_pitch: 3 }, &stream)?;
    to.copy_batch(&from, &[(2..4, 4)], &stream)?;
    to.slice_mut(1..2)?.copy_from_slice_async(&[9], &stream)?;
    assert_eq!(to.to_vec()?, [1, 9, 0, 3, 3, 4]);

    let host = Advice::PreferredLocation(Location::Host);
    for advice in [Advice::ReadMostly, host, Advice::AccessedBy(Device(0)), Advice::Pin(Device(0))]
    {
        from.advise(.., advice)?;
        from.unadvise(.., advice)?;
    }
    from.evict(..)?;
    assert_eq!(from.residency(Device(0))?, [Residence::Elsewhere]);
    from.prefetch(.., Device(0))?;
    assert_eq!(from.residency(Device(0))?, [Residence::Resident]);
    Ok(())
}

#[test]
fn files_and_adopted_memory() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let (manager, folder) = (builder().build()?, tempfile::tempdir()?);
    let path = folder.path().join("rows.bvecs");
    std::fs::write(&path, [2, 0, 0, 0, 7, 8])?;
    let table = Dataset::open(&path, None)?;
    assert_eq!((table.element(), table.rows(), table.columns()), (Element::U8, 1, 2));
    assert_eq!(table.read_rows(0..1)?, [7.0, 8.0]);
    assert_eq!(table.map(&manager)?.write(..).unwrap_err().kind(), ErrorKind::ReadOnly);

    let mut mine = manager.adopt(vec![0u8; 2]).map_err(|(error, _)| error)?;
    mine.copy_from(&*manager.map_file::<u8>(&path, 4, 2)?, &manager.stream()?)?;
    assert_eq!(mine.into_vec().map_err(|(error, _)| error)?, [7, 8]);
    Ok(())
}

/// It has only the methods that a policy must have, and `configure`.
#[derive(Default)]
struct Oldest(Vec<Page>);

impl Policy for Oldest {
    fn configure(&mut self, setting: Setting) {
        self.0.reserve(setting.capacity);
    }

    fn insert(&mut self, page: Page) {
        self.0.push(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.iter().copied().find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        self.0.retain(|other| other.index() != page.index());
    }
}

struct Next(u64);

impl Prefetcher for Next {
    fn observe(&mut self, page: u64, _missed: bool) {
        self.0 = page + 1;
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        ahead.expect(self.0);
    }
}

#[test]
fn one_policy_runs_live_and_in_replay() -> um_lab::Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let live =
        builder().custom_policy("oldest", Oldest::default).custom_prefetch("next", || Next(0));
    let manager = live.record(file.path()).build()?;
    let (mut data, stream) = (manager.alloc(WORDS)?, manager.stream()?);
    (0..2).try_for_each(|_| add_one(&mut data, &stream))?;
    manager.finish_recording()?;

    let replay = Replay::new().custom_policy("oldest", Oldest::default);
    let outcomes =
        replay.custom_prefetch("next", || Next(0)).run(Trace::open(file.path())?)?.outcomes;
    let stats = manager.stats();
    assert_eq!((outcomes[0].misses, outcomes[0].prefetches), (stats.faults, stats.prefetches));
    assert!(stats.prefetches > 0);
    Ok(())
}

#[test]
fn a_trace_replays() -> um_lab::Result<()> {
    let csv = &b"step,block\n1,1\n2,2\n3,3\n4,1\n"[..];
    let results = Replay::new()
        .policy("belady")
        .try_custom_policy("mine", || um_lab::policy::by_name("lru"))
        .capacity(Capacity::Pages(2))
        .capacity("100%".parse()?)
        .cost_model(CostModel::h200().compute_rate(1e9)?)
        .run(Trace::from_reader("text", csv).format(Format::Csv).column("block"))?;
    let misses: Vec<u64> = results.outcomes.iter().map(|outcome| outcome.misses).collect();
    assert_eq!((results.distinct_pages, misses), (3, vec![3, 3, 4, 3]));
    let empty: um_lab::Error = Replay::new().run(Trace::from_pages([])).unwrap_err();
    assert_eq!(empty.kind(), um_lab::ErrorKind::InvalidInput);
    Ok(())
}

/// The rest only has to compile.
#[allow(dead_code)]
fn shapes(manager: &Manager, own: &Arc<um::cuda::cudarc::driver::CudaStream>) -> Result<usize> {
    use um::cuda::IntoCuda;

    fn shared<T: Send + Sync + Debug>() {}
    shared::<(Builder, Manager, Stream, Error, Dataset, um::Stats, um::Event, Replay)>();
    shared::<(ManagedBuffer<f32>, um::SharedBuffer<f32>, um::View<f32>, um::ViewMut<f32>)>();
    shared::<(um::Lease<f32>, um::LeaseMut<f32>, um::Chunks<f32>, um::RequestMut<f32>)>();

    let stream = um::cuda::wrap_stream(manager, own)?;
    let (x, mut y) = (manager.alloc::<f32>(1)?, manager.alloc::<f32>(1)?);
    let (from, mut to) =
        (x.lease(.., &stream)?.into_cuda()?, y.lease_mut(.., &stream)?.into_cuda()?);
    um::cuda::cudarc_stream(&stream)?.memcpy_dtod(&from, &mut to).unwrap();
    Ok(match um::cuda::range_attributes(&x, ..)?.preferred {
        Some(Location::Device(Device(index))) => index,
        Some(Location::Host) | None => 0,
    })
}
