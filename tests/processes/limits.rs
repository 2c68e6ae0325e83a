//! `ulimit` is obeyed, and named when it is hit.

use um::Device;

use super::*;

const GIB: u64 = 1 << 30;

fn limit(resource: libc::__rlimit_resource_t, bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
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
