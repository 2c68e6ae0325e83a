//! The cases, a topic a file.

mod advice;
mod buffers;
mod counts;
mod devices;
mod homes;
mod injection;
mod interop;
mod leases;
mod limits;
mod ordering;
mod phases;
mod rows;

use crate::harness::Case;

pub fn all() -> Vec<Case> {
    [
        advice::CASES,
        buffers::CASES,
        counts::CASES,
        devices::CASES,
        homes::CASES,
        injection::CASES,
        interop::CASES,
        leases::CASES,
        limits::CASES,
        ordering::CASES,
        phases::CASES,
        rows::CASES,
        crate::torture::CASES,
    ]
    .concat()
}
