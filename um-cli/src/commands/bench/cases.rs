//! The table of benchmarks: what each runs, on how much data, and its target on `cuda`.

use um_pack::samples::Kind as Data;

use super::trial::Picks;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Read,
    ReadWrite,
    Kmeans,
    Gather(Picks),
}

/// Where the data is, and how kernels lease it.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Chunks,
    OneLease,
    /// A cached file that may be pinned whole.
    RegisteredFile,
    /// A cached file, with a sixteenth of the budget as the limit on pinned memory.
    RingFile,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Passes over data of this many quarters of the budget.
    Passes(Work, Source, u64),
    /// A sweep of this kind of data, in as many quarters. Its floor is that of plain pages.
    Packed(Data, Work, u64),
    /// A read sweep of more than the whole card. It runs only by name.
    BeyondCard,
    Lease,
    Allocate,
    SmallBuffers,
}

/// A bound on one figure of a case.
#[derive(Clone, Copy)]
pub enum Target {
    OverFloor(f64),
    FasterThanDoubleBuffering(f64),
    FasterThanInPlace(f64),
    OverUnpacked(f64),
    /// In the unit of the case's one figure.
    AtMost(f64),
}

pub struct Case {
    pub name: &'static str,
    pub kind: Kind,
    pub targets: &'static [Target],
}

/// Cases with data of one size are adjacent, since they share a buffer. Those that map it in place
/// come last among them.
pub const CASES: &[Case] = {
    use Kind::*;
    use Source::*;
    use Target::*;
    use Work::*;
    const fn case(name: &'static str, kind: Kind, targets: &'static [Target]) -> Case {
        Case { name, kind, targets }
    }
    const GATHER: &[Target] = &[FasterThanInPlace(1.8)];
    &[
        case(
            "read-1.25",
            Passes(Read, Chunks, 5),
            &[OverFloor(1.1), FasterThanDoubleBuffering(4.0)],
        ),
        case("kmeans-1.25", Passes(Kmeans, Chunks, 5), &[OverFloor(1.2)]),
        case("write-1.25", Passes(ReadWrite, Chunks, 5), &[OverFloor(1.2)]),
        case("one-kernel-1.25", Passes(Read, OneLease, 5), &[OverFloor(1.15)]),
        case("read-2", Passes(Read, Chunks, 8), &[OverFloor(1.1)]),
        case("write-2", Passes(ReadWrite, Chunks, 8), &[OverFloor(1.2)]),
        case("gather-uniform", Passes(Gather(Picks::Uniform), OneLease, 8), GATHER),
        case("gather-zipf", Passes(Gather(Picks::Zipf), OneLease, 8), GATHER),
        case("gather-scattered", Passes(Gather(Picks::ScatteredZipf), OneLease, 8), GATHER),
        case("gather-sorted", Passes(Gather(Picks::Sorted), OneLease, 8), GATHER),
        case("file-registered", Passes(Read, RegisteredFile, 8), &[OverFloor(1.15)]),
        case("file-ring", Passes(Read, RingFile, 8), &[OverFloor(1.5)]),
        case("read-4", Passes(Read, Chunks, 16), &[OverFloor(1.1)]),
        case("fits", Passes(Read, OneLease, 3), &[OverFloor(1.03)]),
        case("bf16-1.25", Packed(Data::Bf16, Read, 5), &[OverFloor(0.4)]),
        case("bf16-2", Packed(Data::Bf16, Read, 8), &[OverFloor(0.55)]),
        case("bf16-write-2", Packed(Data::Bf16, ReadWrite, 8), &[OverFloor(0.7)]),
        case("bf16-4", Packed(Data::Bf16, Read, 16), &[OverFloor(0.72)]),
        case("fp32-2", Packed(Data::Fp32, Read, 8), &[OverFloor(0.85)]),
        case("fp16-2", Packed(Data::Fp16, Read, 8), &[]),
        case("random-1.25", Packed(Data::Random, Read, 5), &[OverUnpacked(1.02)]),
        case("bf16-fits", Packed(Data::Bf16, Read, 3), &[OverUnpacked(1.02)]),
        case("lease", Lease, &[AtMost(5e-6)]),
        case("alloc", Allocate, &[AtMost(1e-6)]),
        case("small-buffers", SmallBuffers, &[AtMost(1.25)]),
        case("beyond-card", BeyondCard, &[OverFloor(1.15)]),
    ]
};
