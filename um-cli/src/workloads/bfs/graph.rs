//! A graph on the host, with its edges in the order of their sources, and the host's own search.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;
use um::{Error, Result};

use super::kernels::UNSEEN;
use crate::workloads::generate::random;

/// It has at least one edge. Vertices are numbered from 0 with no gaps, and lie below [`UNSEEN`].
pub struct Graph {
    offsets: Vec<u64>,
    edges: Edges,
}

enum Edges {
    /// A formula gives each edge's end, so that the host keeps no second copy of them.
    Generated { seed: u64 },
    /// `ids` has the file's number for each vertex, in ascending order.
    Listed { targets: Vec<u32>, ids: Vec<u128> },
}

pub fn too_many_vertices() -> Error {
    Error::invalid(format!("the graph has more than {UNSEEN} vertices, which is the most allowed"))
}

impl Graph {
    /// Degrees in and out average about 32, and follow a power law with the exponent 3.
    pub fn power_law(edge_count: u64, seed: u64) -> Result<Self> {
        let (mut offsets, mut end) = (vec![0], 0);
        while end < edge_count {
            let vertex = offsets.len() as u64 - 1;
            if vertex == u64::from(UNSEEN) {
                return Err(too_many_vertices());
            }
            let uniform = ((random(seed.wrapping_add(1), vertex) >> 32) + 1) as f64;
            end = edge_count.min(end + ((1 << 20) as f64 / uniform.sqrt()) as u64);
            offsets.push(end);
        }
        Ok(Self { offsets, edges: Edges::Generated { seed } })
    }

    /// `edges` are pairs of indices into `ids`, which ascend.
    pub fn listed(mut edges: Vec<[u32; 2]>, ids: Vec<u128>) -> Self {
        edges.par_sort_unstable();
        let mut offsets = vec![0; ids.len() + 1];
        edges.iter().for_each(|&[from, _]| offsets[from as usize + 1] += 1);
        (1..offsets.len()).for_each(|vertex| offsets[vertex] += offsets[vertex - 1]);
        let targets = edges.into_iter().map(|[_, to]| to).collect();
        Self { offsets, edges: Edges::Listed { targets, ids } }
    }

    pub fn vertex_count(&self) -> u64 {
        self.offsets.len() as u64 - 1
    }

    pub fn edge_count(&self) -> u64 {
        self.offsets[self.offsets.len() - 1]
    }

    /// Each vertex's first edge, and then the number of edges.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// Where an edge starts.
    pub fn owner(&self, edge: u64) -> u32 {
        self.offsets.partition_point(|&first| first <= edge) as u32 - 1
    }

    /// Where an edge ends.
    #[inline]
    pub fn target(&self, edge: u64) -> u32 {
        match &self.edges {
            Edges::Listed { targets, .. } => targets[edge as usize],
            Edges::Generated { seed } => {
                let uniform = random(*seed, edge) >> 32;
                (((uniform.pow(2) >> 32) * self.vertex_count()) >> 32) as u32
            }
        }
    }

    /// The number by which the user knows a vertex.
    pub fn id(&self, vertex: u32) -> u128 {
        match &self.edges {
            Edges::Listed { ids, .. } => ids[vertex as usize],
            Edges::Generated { .. } => vertex.into(),
        }
    }

    /// The vertex that the user knows by this number.
    pub fn vertex(&self, id: u128) -> Result<u32> {
        let found = match &self.edges {
            Edges::Listed { ids, .. } => ids.binary_search(&id).ok(),
            Edges::Generated { .. } => (id < self.vertex_count().into()).then_some(id as usize),
        };
        found.map(|vertex| vertex as u32).ok_or_else(|| {
            let (least, most) = (self.id(0), self.id(self.vertex_count() as u32 - 1));
            Error::invalid(format!(
                "--source {id}: the graph has no such vertex; its least is {least}, and its \
                 greatest {most}"
            ))
        })
    }

    /// A random vertex that has an edge to follow.
    pub fn pick(&self, seed: u64, index: u64) -> u32 {
        self.owner(random(seed.wrapping_add(2), index) % self.edge_count())
    }

    /// Each vertex's level, and how many vertices each level has.
    pub fn search(&self, source: u32) -> (Vec<u32>, Vec<u64>) {
        let vertices = self.vertex_count() as usize;
        // A bit a vertex stays in the cache, where their levels would not.
        let seen = Vec::from_iter((0..vertices.div_ceil(64)).map(|_| AtomicU64::new(0)));
        let is_new = |vertex: &u32| {
            let (word, bit) = (&seen[*vertex as usize / 64], 1 << (vertex % 64));
            word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Relaxed) & bit == 0
        };
        let follow = |mut next: Vec<u32>, &vertex: &u32| {
            let edges = self.offsets[vertex as usize]..self.offsets[vertex as usize + 1];
            next.extend(edges.map(|edge| self.target(edge)).filter(is_new));
            next
        };
        let (mut levels, mut counts) = (vec![UNSEEN; vertices], Vec::new());
        let mut frontier = Vec::from_iter(Some(source).filter(is_new));
        while !frontier.is_empty() {
            frontier.iter().for_each(|&vertex| levels[vertex as usize] = counts.len() as u32);
            counts.push(frontier.len() as u64);
            let parts = frontier.par_iter().with_min_len(256).fold(Vec::new, follow);
            frontier = parts.flatten_iter().collect();
            frontier.par_sort_unstable();
        }
        (levels, counts)
    }
}
