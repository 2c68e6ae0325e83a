//! The cases, a topic a file.

mod advice;
mod buffers;
mod counts;
mod devices;
mod homes;
mod host;
mod injection;
mod interop;
mod leases;
mod limits;
mod ordering;
mod packing;
mod phases;
mod rows;
mod spill;
mod writable;

use crate::harness::Case;

pub fn all() -> Vec<Case> {
    [
        advice::CASES,
        buffers::CASES,
        counts::CASES,
        devices::CASES,
        homes::CASES,
        host::CASES,
        injection::CASES,
        interop::CASES,
        leases::CASES,
        limits::CASES,
        ordering::CASES,
        packing::CASES,
        phases::CASES,
        rows::CASES,
        spill::CASES,
        writable::CASES,
        crate::torture::CASES,
    ]
    .concat()
}
