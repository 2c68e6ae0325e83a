//! A program's allocations and launches as text, made into the recording that `um exec` would write.

use std::io;

use rustc_hash::FxHashMap;
use um_core::backend::{RegionId, Span};
use um_core::engine::{HeapInput, Input, RegionKind, Settings};
use um_core::program::{Allocator, Block};
use um_core::record::{Header, Writer};
use um_core::{Access, Config, Error, Result, format_size};

use super::recording::Recording;
use super::spool::{Spool, Stop};
use crate::capacity::Capacity;
use crate::program::Steady;
use crate::trace::{Bytes, Call, each_call};

const HEAP: RegionId = RegionId(0);
const HEAP_BYTES: u64 = 8 << 40;
/// The least and the best page size of the `cuda` back end.
const PAGE_BYTES: [u64; 2] = [2 << 20, 16 << 20];

/// The settings that a live run would have. Only a budget in bytes can make the pages smaller.
pub(super) fn live_header(first: Option<Capacity>) -> Header {
    let (config, [least, best]) = (Config::default(), PAGE_BYTES);
    let page_bytes = match first {
        Some(Capacity::Bytes(budget)) => Config::ample_page_bytes(budget).clamp(least, best),
        _ => best,
    };
    // No capacity is this budget, so each run has its own.
    let settings = Settings { depth: config.depth, ..Settings::new(page_bytes, 0) };
    let (policy, prefetch) = (config.policy.name, config.prefetch.name);
    Header { settings, backend: "cuda".into(), policy, prefetch }
}

/// Reads and surveys the whole text. Its allocations are laid out for pages of `page_bytes`.
pub(super) fn convert(
    text: Bytes,
    header: &Header,
    page_bytes: u64,
    stop: &Stop,
) -> Result<Recording> {
    let mut program = Program {
        out: Writer::new(Spool::new(stop), header).map_err(unkept)?,
        allocator: Allocator::new(page_bytes, HEAP_BYTES),
        blocks: FxHashMap::default(),
        launches: 0,
        step_ends: Vec::new(),
    };
    let reserve =
        Input::Reserve { region: HEAP, bytes: HEAP_BYTES, kind: RegionKind::SmallBuffers };
    program.out.record(&reserve, &[]).map_err(unkept)?;
    program.write(HeapInput::Begin { region: HEAP, host_limit: u64::MAX, planned: true })?;
    each_call(text, |call| program.take(call))?;
    let mut recording = Recording::from_spool(program.out.finish().map_err(unkept)?)?;
    recording.contents.reading = "read as launches".into();
    recording.survey(page_bytes)?;
    if let (Some(studied), Some(marked)) =
        (&mut recording.program, Steady::marked(&program.step_ends))
    {
        studied.steady = Some(marked);
    }
    Ok(recording)
}

fn unkept(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| Error::invalid(cause.to_string()))
}

struct Program {
    out: Writer<Spool>,
    allocator: Allocator,
    /// The live allocations, by their ids.
    blocks: FxHashMap<u64, Block>,
    launches: u64,
    /// How many launches came before each `step` line.
    step_ends: Vec<u64>,
}

fn span(block: Block) -> Span {
    HEAP.span(block.offset, block.bytes)
}

impl Program {
    fn write(&mut self, input: HeapInput) -> Result<()> {
        self.out.record(&Input::Heap(input), &[]).map_err(unkept)
    }

    fn live(&self, id: u64) -> Result<Block> {
        self.blocks.get(&id).copied().ok_or_else(|| {
            Error::invalid(format!("allocation {id} has not been made, or has been freed"))
        })
    }

    fn take(&mut self, call: Call) -> Result<()> {
        match call {
            Call::Allocate { id, bytes } => {
                let block = self.allocator.take(bytes).ok_or_else(|| {
                    let (bytes, limit) = (format_size(bytes), format_size(HEAP_BYTES));
                    Error::invalid(format!("{bytes} more does not fit the heap of {limit}"))
                })?;
                if self.blocks.insert(id, block).is_some() {
                    return Err(Error::invalid(format!("allocation {id} is already live")));
                }
                self.write(HeapInput::Allocate(span(block)))
            }
            Call::Free(id) => {
                let block = self.live(id)?;
                self.blocks.remove(&id);
                self.allocator.give_back(block);
                self.write(HeapInput::Free(span(block)))
            }
            Call::Launch { microseconds, ids } => {
                let named = ids.into_iter().map(|id| Ok((span(self.live(id)?), Access::Write)));
                self.write(HeapInput::Launch { key: 0, uses: named.collect::<Result<_>>()? })?;
                self.write(HeapInput::End)?;
                let (launch, nanoseconds) = (self.launches, (microseconds * 1e3).round() as u64);
                self.launches += 1;
                self.write(HeapInput::KernelTime { launch, nanoseconds })
            }
            Call::StepEnds => {
                self.step_ends.push(self.launches);
                Ok(())
            }
        }
    }
}
