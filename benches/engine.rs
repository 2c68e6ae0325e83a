//! The cost of the manager's own work, with criterion: `cargo bench --bench engine`.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use um::{Backend, Builder, Device};
use um_core::backend::RegionId;
use um_core::engine::{Engine, Input, Ranges, RegionKind, Settings, Unlimited};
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
    calls(&mut criterion);
    criterion.final_summary();
}
