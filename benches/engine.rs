//! The cost of the manager's own work, with criterion: `cargo bench --bench engine`.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use um::{Backend, Builder, Device};
use um_core::backend::RegionId;
use um_core::engine::{Engine, HeapInput, Input, Ranges, RegionKind, Settings, Unlimited};
use um_core::{Access, policy, prefetch};

const PAGE: u64 = 2 << 20;

/// One lease and release of a page of a cycle that is a quarter over the budget.
fn decisions(criterion: &mut Criterion) {
    const PAGES: u64 = 5000;
    let mut group = criterion.benchmark_group("sweep decision");
    group.throughput(Throughput::Elements(1));
    for name in ["auto", "lru"] {
        let settings = Settings { depth: 4, ..Settings::new(PAGE, PAGES * 4 / 5 * PAGE) };
        let advisers = || Ok((policy::by_name(name)?, prefetch::by_name("auto")?));
        let mut engine = Engine::new(settings, advisers).unwrap();
        let region = RegionId(0);
        let reserve = Input::Reserve { region, bytes: PAGES * PAGE, kind: RegionKind::File };
        engine.apply(&reserve, &mut Unlimited).unwrap();
        let mut pages = (0..PAGES).cycle();
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let span = region.span(pages.next().unwrap() * PAGE, PAGE);
                let ranges = Ranges::from_elem((span, Access::Read), 1);
                engine
                    .apply(&Input::Open { ticket: 0, at: Device(0).into(), ranges }, &mut Unlimited)
                    .unwrap();
                engine.apply(&Input::Close(0), &mut Unlimited).unwrap();
                engine.steps().count()
            })
        });
    }
}

/// A launch of three blocks of 32 MiB whose output replaces an earlier one, in a heap that pages.
fn launches(criterion: &mut Criterion) {
    let settings = Settings { depth: 4, ..Settings::new(16 << 20, 16 << 30) };
    let advisers = || Ok((policy::by_name("auto")?, prefetch::by_name("auto")?));
    let (mut engine, region) = (Engine::new(settings, advisers).unwrap(), RegionId(0));
    let reserve = Input::Reserve { region, bytes: 1 << 40, kind: RegionKind::SmallBuffers };
    let begin = HeapInput::Begin { region, host_limit: u64::MAX, planned: true };
    [reserve, Input::Heap(begin)].iter().for_each(|input| _ = engine.apply(input, &mut Unlimited));
    engine.start_paging();
    let mut apply = |input| {
        engine.apply(&Input::Heap(input), &mut Unlimited).unwrap();
        engine.steps().count()
    };
    let block = |number: u64| region.span(number << 25, 1 << 25);
    (0..302).for_each(|number| _ = apply(HeapInput::Allocate(block(number))));
    let mut weights = (2..302).cycle();
    criterion.bench_function("free, allocate and launch", |bencher| {
        bencher.iter(|| {
            let weight = weights.next().unwrap();
            let named = [weight, (weight + 1) % 2, weight % 2].map(|n| (block(n), Access::Write));
            apply(HeapInput::Free(named[2].0));
            apply(HeapInput::Allocate(named[2].0));
            apply(HeapInput::Launch { key: weight % 7, uses: named.into() });
            apply(HeapInput::End)
        })
    });
}

fn calls(criterion: &mut Criterion) {
    let manager = Builder::new().backend(Backend::Sim).budget(64 << 20).build().unwrap();
    let stream = manager.stream().unwrap();
    let mut buffer = manager.alloc::<u8>(16 << 20).unwrap();
    criterion.bench_function("lease and release", |bencher| {
        bencher.iter(|| buffer.lease(..4096, &stream).unwrap().release())
    });
    criterion.bench_function("write view", |bencher| {
        bencher.iter(|| buffer.write(..4096).unwrap()[0] = 1)
    });
    criterion.bench_function("allocate and free", |bencher| {
        bencher.iter(|| drop(manager.alloc::<u8>(black_box(4096))))
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    decisions(&mut criterion);
    launches(&mut criterion);
    calls(&mut criterion);
    criterion.final_summary();
}
