//! The CUDA kernels, and how to launch them. Their source is `kernels/pack.cu`.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::{GROUP_TILES, TILE_BYTES};

/// The module, for compute capability 6.0 and later.
pub const PTX: &CStr = match CStr::from_bytes_with_nul(
    concat!(include_str!("../kernels/kernels.ptx"), "\0").as_bytes(),
) {
    Ok(code) => code,
    Err(_) => panic!("the PTX has a NUL"),
};
/// The threads of a block, for every kernel.
pub const THREADS: u32 = 256;
/// The most pieces that a packed page can lie in.
pub const MAX_PIECES: usize = 8;
/// The most jobs of a batch.
pub const MAX_JOBS: usize = 8;

/// Each takes one [`Job`], but for `Unpack`, which takes a [`Batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Stores the [`estimate`](crate::estimate) for the plain page.
    Sample,
    /// The first half of [`pack`](crate::pack): writes the entries and the groups' sizes.
    Measure,
    /// The second half: writes the rest, and stores the size.
    Pack,
    /// Does [`unpack`](crate::unpack) for ranges, each of which goes to its place in the plain page.
    Unpack,
}

impl Kernel {
    /// All of them, in order.
    pub const ALL: [Self; 4] = [Self::Sample, Self::Measure, Self::Pack, Self::Unpack];

    /// Its name in the module.
    pub fn name(self) -> &'static CStr {
        [c"um_sample", c"um_measure", c"um_pack", c"um_unpack"][self as usize]
    }

    /// How many blocks a job needs.
    pub fn blocks(self, job: &Job) -> u32 {
        let group = (GROUP_TILES * TILE_BYTES) as u32;
        match self {
            Self::Sample => 1,
            Self::Measure | Self::Pack => job.tiles.div_ceil(GROUP_TILES as u32),
            Self::Unpack => job.end.div_ceil(group) - job.start / group,
        }
    }
}

/// The work on one page. Addresses and the lengths of pieces are multiples of 16.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    /// The plain page.
    pub plain: u64,
    /// The `u32` where a size is stored, which needs only its own alignment.
    pub size: u64,
    /// The address of each piece of the packed page. The first holds all of the directory.
    pub pieces: [u64; MAX_PIECES],
    /// Where in the packed page each piece ends.
    pub ends: [u32; MAX_PIECES],
    /// The page's size in tiles.
    pub tiles: u32,
    /// The first byte to unpack.
    pub start: u32,
    /// One past the last.
    pub end: u32,
    /// How many pieces there are.
    pub count: u32,
}

impl Job {
    /// A job for the whole of a plain page, with no pieces yet.
    pub fn new(plain: u64, bytes: u64) -> Self {
        let tiles = (bytes / TILE_BYTES as u64) as u32;
        Self { plain, tiles, end: bytes as u32, ..Self::default() }
    }

    /// Adds the next piece of the packed page. Panics after [`MAX_PIECES`].
    pub fn add_piece(&mut self, address: u64, bytes: u64) {
        let index = self.count as usize;
        self.ends[index] = self.ends[..index].last().unwrap_or(&0) + bytes as u32;
        self.pieces[index] = address;
        self.count += 1;
    }

    /// The address and the length of each piece.
    pub fn each_piece(&self) -> impl Iterator<Item = (u64, usize)> {
        let starts = [0].into_iter().chain(self.ends);
        let lengths = starts.zip(self.ends).map(|(start, end)| (end - start) as usize);
        self.pieces.into_iter().take(self.count as usize).zip(lengths)
    }
}

/// Pages to unpack in one launch. No two of their ranges overlap.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Batch {
    jobs: [Job; MAX_JOBS],
    count: u32,
    /// The blocks of each job: as many as the longest needs.
    blocks_each: u32,
}

impl Batch {
    /// Adds a job. Panics after [`MAX_JOBS`].
    pub fn add(&mut self, job: Job) {
        self.jobs[self.count as usize] = job;
        self.count += 1;
        self.blocks_each = self.blocks_each.max(Kernel::Unpack.blocks(&job));
    }

    /// The jobs so far.
    pub fn jobs(&self) -> &[Job] {
        &self.jobs[..self.count as usize]
    }

    /// How many blocks to launch.
    pub fn blocks(&self) -> u32 {
        self.count * self.blocks_each
    }
}
