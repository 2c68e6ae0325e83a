//! `um run bfs`: breadth-first searches, a level at a time. The edges are the paged data, and what
//! is kept for each vertex is the kernels' own state.
//!
//! A search reads each edge once at most, so moving a page in for it would gain nothing. One lease
//! therefore covers the edges, and what exceeds the budget is read in place. With `--chunk`, each
//! level leases the chunks that its frontier touches, as demand paging would.

mod edge_list;
mod graph;
pub mod kernels;

use std::path::PathBuf;

use graph::Graph;
use kernels::{Expand, Search, Start, TILE_EDGES, UNSEEN};
use serde::Serialize;
use um::{Error, ErrorKind, Result};

use crate::device::{Device, Scratch};
use crate::harness::flags::{Flags, count, size, whole_rows};
use crate::harness::{Origin, Outcome, Paged, Report, Session};

#[derive(clap::Args)]
pub struct Args {
    /// An edge list as SNAP publishes them: two vertex numbers a line, plain or .gz
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Follow each edge of the file both ways [default: if it says "# Undirected graph"]
    #[arg(long, requires = "data")]
    undirected: bool,
    /// Generate a power-law graph whose edges take this much instead [default: 32MiB]
    #[arg(long, conflicts_with_all = ["data", "undirected"], value_parser = size)]
    size: Option<u64>,
    /// The vertices to search from
    #[arg(long, value_name = "VERTEX,...", value_delimiter = ',')]
    source: Vec<u128>,
    /// Search from this many random vertices instead
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count::<u32>)]
    #[arg(conflicts_with = "source")]
    searches: u32,
}

#[derive(Serialize)]
pub struct Searches {
    pub vertices: u64,
    pub edges: u64,
    pub searches: Vec<Reached>,
}

#[derive(Serialize)]
pub struct Reached {
    pub source: u128,
    pub reached: u64,
    /// How many vertices lie at each distance from the source.
    pub levels: Vec<u64>,
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    args.data.iter().try_for_each(|path| flags.protect(path))?;
    let listed = args.data.as_ref().map(|path| edge_list::read(path, args.undirected));
    let listed = listed.transpose()?;
    let (bytes, origin) = match &listed {
        Some(graph) => (4 * graph.edge_count(), Origin::Generated),
        None => (whole_rows(args.size.unwrap_or(32 << 20), 4)?, Origin::generated(args.size)),
    };
    let mut session = Session::start(flags, bytes, origin)?;
    let graph = listed.map_or_else(|| Graph::power_law(bytes / 4, flags.seed), Ok)?;
    let named: Vec<u32> = args.source.iter().map(|&id| graph.vertex(id)).collect::<Result<_>>()?;
    let count = if named.is_empty() { args.searches.into() } else { named.len() as u64 };
    let source = |search: u64| {
        named.get(search as usize).copied().unwrap_or_else(|| graph.pick(flags.seed, search))
    };

    let edges = session.generate(bytes, |edge| graph.target(edge))?;
    let mut searcher = Searcher::new(&session.device, &graph, flags.paging.chunk)?;
    let mut searches = Vec::new();
    session.checked_passes(
        count,
        &mut searcher,
        |searcher, search| searcher.search(&edges, source(search)),
        |searcher, search| {
            searches.push(check(&graph, source(search), &searcher.levels.read()?)?);
            Ok(())
        },
    )?;
    let (vertices, edges) = (graph.vertex_count(), graph.edge_count());
    session.finish(Outcome::Searches(Searches { vertices, edges, searches }))
}

/// Fails unless every vertex has the level that the host finds.
fn check(graph: &Graph, source: u32, found: &[u32]) -> Result<Reached> {
    let (expected, levels) = graph.search(source);
    if let Some(vertex) = found.iter().zip(&expected).position(|(a, b)| a != b) {
        let show = |level| if level == UNSEEN { "none".into() } else { format!("{level}") };
        let message = format!(
            "wrong result: from vertex {}, the level of vertex {} is {}, and should be {}",
            graph.id(source),
            graph.id(vertex as u32),
            show(found[vertex]),
            show(expected[vertex])
        );
        return Err(Error::new(ErrorKind::Kernel, message));
    }
    Ok(Reached { source: graph.id(source), reached: levels.iter().sum(), levels })
}

/// The device's side of a search. See [`Search`] for its parts.
struct Searcher {
    device: Device,
    state: Search,
    levels: Scratch<u32>,
    chunks: Scratch<u8>,
    _others: (Scratch<u64>, Scratch<u32>, Scratch<u8>),
}

impl Searcher {
    fn new(device: &Device, graph: &Graph, chunk_bytes: Option<u64>) -> Result<Self> {
        let (vertex_count, tile_count) =
            (graph.vertex_count(), graph.edge_count().div_ceil(TILE_EDGES));
        let chunk_tiles = (chunk_bytes.unwrap_or(u64::MAX) / (4 * TILE_EDGES)).clamp(1, tile_count);
        let chunk_count = tile_count.div_ceil(chunk_tiles);
        let owners = (0..tile_count).map(|tile| graph.owner(tile * TILE_EDGES));
        let owners = Vec::from_iter(owners.chain([vertex_count as u32 - 1]));

        let offsets = Scratch::from_slice(device, graph.offsets())?;
        let owners = Scratch::from_slice(device, &owners)?;
        let levels = Scratch::new(device, vertex_count as usize)?;
        let tiles = Scratch::from_slice(device, &vec![0; 2 * tile_count as usize])?;
        let chunks = Scratch::from_slice(device, &vec![0; chunk_count as usize])?;
        let state = Search {
            offsets: offsets.address(),
            owners: owners.address(),
            levels: levels.address(),
            tiles: tiles.address(),
            chunks: chunks.address(),
            vertex_count,
            tile_count,
            chunk_tiles,
            chunk_count,
        };
        let _others = (offsets, owners, tiles);
        Ok(Self { device: device.clone(), state, levels, chunks, _others })
    }

    /// Sets every vertex's level. Each level waits for the last, to learn which chunks it needs.
    fn search(&mut self, edges: &Paged, source: u32) -> Result<()> {
        let (search, bytes) = (self.state, edges.buffer.len());
        let chunk_bytes = (4 * TILE_EDGES * search.chunk_tiles) as usize;
        // SAFETY: our scratch has the sizes in `search`, and outlives the stream's work.
        unsafe { self.device.launch(Start { search, source: source.into() })? };
        for level in 0.. {
            let wanted = self.chunks.read()?;
            if !wanted.contains(&1) {
                break;
            }
            self.chunks.write(&vec![0; wanted.len()])?;
            for chunk in (0..wanted.len()).filter(|&chunk| wanted[chunk] == 1) {
                let piece = chunk * chunk_bytes..bytes.min((chunk + 1) * chunk_bytes);
                let (first, count) = (piece.start as u64 / 4, piece.len() as u64 / 4);
                // SAFETY: as above, and `targets` holds these edges, whose ends are vertices.
                edges.reading(piece, |targets| unsafe {
                    self.device.launch(Expand { search, targets, first, count, level })
                })?;
            }
        }
        Ok(())
    }
}
