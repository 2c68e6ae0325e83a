//! The kernels of a search, as in `kernels/irregular.cu`.

use bytemuck::{Pod, Zeroable};

use crate::device::kernel::{Kernel, RESIDENT_BLOCKS, THREADS, exclusive, shared};

/// The level of a vertex that has not been reached.
pub const UNSEEN: u32 = u32::MAX;

/// The edges that a warp takes at a time.
pub const TILE_EDGES: u64 = 1024;

/// A search's state. Edges are stored by their source, and cut into tiles, and chunks of whole tiles.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Search {
    /// Each vertex's first edge, and then the number of edges, as `u64`.
    pub offsets: u64,
    /// The source of each tile's first edge, and then the last vertex, as `u32`.
    pub owners: u64,
    /// Each vertex's level, as `u32`.
    pub levels: u64,
    /// A byte a tile for even levels, and then for odd ones: whether it has edges of the frontier.
    /// Expanding a tile clears it.
    pub tiles: u64,
    /// A byte a chunk: whether it has edges of the next level. The host clears it.
    pub chunks: u64,
    pub vertex_count: u64,
    pub tile_count: u64,
    pub chunk_tiles: u64,
    pub chunk_count: u64,
}

struct Arrays<'a> {
    offsets: &'a [u64],
    owners: &'a [u32],
    levels: &'a mut [u32],
    tiles: [&'a mut [u8]; 2],
    chunks: &'a mut [u8],
    chunk_tiles: usize,
}

impl Search {
    /// # Safety
    ///
    /// As for [`Kernel::simulate`].
    unsafe fn arrays(&self) -> Arrays<'_> {
        // SAFETY: the caller vouches for the fields.
        unsafe {
            Arrays {
                offsets: shared(self.offsets, self.vertex_count + 1),
                owners: shared(self.owners, self.tile_count + 1),
                levels: exclusive(self.levels, self.vertex_count),
                tiles: [0, self.tile_count].map(|at| exclusive(self.tiles + at, self.tile_count)),
                chunks: exclusive(self.chunks, self.chunk_count),
                chunk_tiles: self.chunk_tiles as usize,
            }
        }
    }
}

impl Arrays<'_> {
    fn discover(&mut self, vertex: usize, level: u32) {
        self.levels[vertex] = level;
        let (first, end) = (self.offsets[vertex], self.offsets[vertex + 1]);
        if first < end {
            for tile in (first / TILE_EDGES) as usize..end.div_ceil(TILE_EDGES) as usize {
                self.tiles[level as usize % 2][tile] = 1;
                self.chunks[tile / self.chunk_tiles] = 1;
            }
        }
    }
}

/// Forgets every level, and discovers `source`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Start {
    pub search: Search,
    pub source: u64,
}

impl Kernel for Start {
    const NAME: &'static str = "bfs_start";

    fn blocks(&self, processors: u64) -> u64 {
        self.search.vertex_count.div_ceil(THREADS.into()).min(2 * RESIDENT_BLOCKS * processors)
    }

    unsafe fn simulate(&self) {
        // SAFETY: passed on from the caller.
        let mut search = unsafe { self.search.arrays() };
        search.levels.fill(UNSEEN);
        search.discover(self.source as usize, 0);
    }
}

/// Discovers the ends of those edges that leave a vertex of `level`, among the `count` from `first`
/// on. `targets` holds their ends as `u32`, and `first` starts a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Expand {
    pub search: Search,
    pub targets: u64,
    pub first: u64,
    pub count: u64,
    pub level: u64,
}

impl Kernel for Expand {
    const NAME: &'static str = "bfs_expand";

    /// Blocks are short, so that warps which read resident pages do not run ahead of the others.
    fn blocks(&self, _processors: u64) -> u64 {
        self.count.div_ceil(TILE_EDGES * u64::from(THREADS / 32))
    }

    unsafe fn simulate(&self) {
        // SAFETY: passed on from the caller.
        let (mut search, level) = (unsafe { self.search.arrays() }, self.level as u32);
        for base in (self.first..self.first + self.count).step_by(TILE_EDGES as usize) {
            let tile = (base / TILE_EDGES) as usize;
            if std::mem::take(&mut search.tiles[level as usize % 2][tile]) == 0 {
                continue;
            }
            for vertex in search.owners[tile] as usize..=search.owners[tile + 1] as usize {
                let first = search.offsets[vertex].max(base);
                let end = search.offsets[vertex + 1].min(base + TILE_EDGES);
                if search.levels[vertex] != level || first >= end {
                    continue;
                }
                // SAFETY: the caller vouches for the edges of whole tiles.
                let targets =
                    unsafe { shared(self.targets + 4 * (first - self.first), end - first) };
                for target in targets.iter().map(|target: &u32| *target as usize) {
                    if search.levels[target] == UNSEEN {
                        search.discover(target, level + 1);
                    }
                }
            }
        }
    }
}
