//! `ulimit` is obeyed, and named when it is hit.

use um::{Device, ManagedBuffer, Stream};

use super::*;

const GIB: u64 = 1 << 30;

fn limit(resource: libc::__rlimit_resource_t, bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn under_an_address_limit_small_buffers_work_and_a_large_one_names_it() {
    let Ok(backend) = std::env::var(CHILD) else {
        return ["sim", "cuda"]
            .into_iter()
            .for_each(|name| in_child(&um_standin::library_dir(), "", name));
    };
    limit(libc::RLIMIT_AS, 8 * GIB);
    let manager =
        Builder::new().backend(backend.parse().unwrap()).budget(16 << 20).build().unwrap();
    let small = manager.alloc_from_slice(&[7_u8]).unwrap();
    drop(small.lease(.., &manager.stream().unwrap()).unwrap());
    let error = manager.alloc::<u8>(9 * GIB as usize).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfHostMemory);
    assert!(error.to_string().contains("`ulimit -v` allows 8 GiB"), "{error}");
}

#[test]
fn an_answer_too_large_for_the_data_limit_is_an_error() {
    if std::env::var(CHILD).is_err() {
        return pass(&mut again("limited"));
    }
    let manager =
        Builder::new().backend(Backend::Sim).budget(1 << 20).page_size(4096).build().unwrap();
    let buffer = manager.alloc::<u8>(1024 * GIB as usize).unwrap();
    limit(libc::RLIMIT_DATA, GIB / 8);
    for error in [buffer.residency(Device(0)).unwrap_err(), buffer.to_vec().unwrap_err()] {
        assert!(error.to_string().contains("`ulimit -d` allows 128 MiB"), "{error}");
    }
}

const PAGE: usize = 4096;
const PAGES: usize = 1 << 14;

type Use = fn(&mut ManagedBuffer<u8>, &Stream, &[usize]) -> um::Result<()>;

/// Each uses every page, or the first byte of every other one.
const USES: [(&str, Use); 7] = [
    ("view", |data, _, _| data.write(..).map(drop)),
    ("lease", |data, stream, _| data.lease_mut(.., stream).map(drop)),
    ("sweep", |data, stream, _| {
        // It goes on from where it was refused.
        let rest = data.slice((data.manager().stats().requests as usize - 1) / 16 * 16 * PAGE..)?;
        rest.chunks(1, stream)?.bytes(16 * PAGE as u64).try_for_each(|lease| lease.map(drop))
    }),
    ("prefetch", |data, _, _| data.prefetch(.., Device(0))),
    ("lease rows", |data, stream, rows| data.lease_rows(1, rows, stream).map(drop)),
    ("read rows", |data, _, rows| data.read_rows(1, rows, &mut [0; PAGES / 2])),
    ("always mapped", |data, _, _| {
        data.manager().alloc_always_mapped::<u8>(PAGES * PAGE, Device(0)).map(drop)
    }),
];

/// The limit rises until the call works, so the call also runs with the least room that it accepts.
#[test]
fn tables_that_outgrow_a_limit_give_an_error_and_lose_nothing() {
    let Ok(case) = std::env::var(CHILD) else {
        let cases = USES.iter().map(|(name, _)| format!("d{name}")).chain(["vlease".into()]);
        // Otherwise a thread's heap has its addresses from the start.
        return cases.for_each(|case| pass(again(&case).env("MALLOC_ARENA_MAX", "1")));
    };
    let (flag, name) = case.split_at(1);
    let (resource, field) =
        if flag == "d" { (libc::RLIMIT_DATA, "VmData:") } else { (libc::RLIMIT_AS, "VmSize:") };
    let (_, call) = USES.iter().find(|(known, _)| *known == name).unwrap();
    let builder = Builder::new().backend(Backend::Sim).page_size(PAGE as u64);
    let manager = builder.budget(4096 * PAGE as u64).build().unwrap();
    let (mut data, stream) =
        (manager.alloc::<u8>(PAGES * PAGE).unwrap(), manager.stream().unwrap());
    let rows = Vec::from_iter((0..PAGES * PAGE).step_by(2 * PAGE));
    data.write(..1).unwrap()[0] = 7;
    drop(data.lease(..1, &stream).unwrap());
    manager.synchronize().unwrap();

    let (used, mut room, mut refusals) = (status_bytes(field), 2 << 20, 0);
    limit(resource, used + room);
    while let Err(error) = call(&mut data, &stream, &rows) {
        assert_eq!(error.kind(), ErrorKind::OutOfHostMemory);
        assert!(error.to_string().contains(&format!("`ulimit -{flag}` allows")), "{error}");
        assert_eq!(data.read(..1).unwrap()[0], 7);
        (room, refusals) = (room + room / 8, refusals + 1);
        limit(resource, used + room);
    }
    assert!(refusals > 0 && room < GIB / 8, "{refusals} refusals, up to {room} bytes");
    data.evict(..).unwrap();
    assert_eq!(data.read(..1).unwrap()[0], 7);
    drop(data);
    manager.synchronize().unwrap();
}
