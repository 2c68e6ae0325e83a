//! The heap of a program that knows nothing of um, for the library that stands in front of its driver.
//!
//! While the heap fits the budget, every block is on the device and launches need not be reported.
//! Once it [pages](Heap::is_paging), each kernel and copy goes between [`Heap::launch`] and
//! [`Launch::end`]. The caller keeps launches apart from each other, and from an allocation that
//! may start the paging. Like [`engine`](crate::engine), this may change in any release.

mod allocator;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

pub use self::allocator::Allocator;

use crate::backend::{Span, Stream};
use crate::engine::{HeapInput, Input};
use crate::manager::Region;
use crate::{Access, Device, Error, ErrorKind, Manager, Result, format_size};

/// The most host memory that addresses are reserved for.
const MAX_HOST_BYTES: u64 = 2 << 40;

/// An allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// Its distance from the heap's address: a multiple of 512.
    pub offset: u64,
    /// Its size, at least what was asked for.
    pub bytes: u64,
}

/// What a launch may do with a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Only read it.
    Read,
    /// Read and write it. Its pages are then kept whole, with whatever else was written to them.
    Write,
    /// Overwrite all of it. Pages that it covers are not fetched, even if the launch then fails.
    Replace,
}

/// A program's device memory: one stretch of addresses on the manager's first device.
///
/// Before it is dropped, the kernels that were not reported to it must have ended.
pub struct Heap {
    manager: Manager,
    region: Arc<Region>,
    paging: AtomicBool,
    books: Mutex<Books>,
}

struct Books {
    allocator: Allocator,
    pinned: BTreeSet<Span>,
    live_bytes: u64,
    peak_bytes: u64,
    /// Whether the engine pages, though the wait for the program's earlier kernels has failed.
    unfenced: bool,
    /// Kept from one launch to the next, so that none allocates.
    uses: Vec<(Span, Access)>,
}

impl Heap {
    /// Reserves addresses for twice what the budget and the host limit can hold, or as near as
    /// the driver allows. A manager has one heap at most.
    pub fn new(manager: &Manager) -> Result<Self> {
        let page_bytes = manager.page_size();
        let room = manager.budget(Device(0))? + manager.host_limit().min(MAX_HOST_BYTES);
        let mut pages = (2 * room / page_bytes).max(1024);
        let region = loop {
            match manager.shared().begin_heap(pages * page_bytes) {
                Err(error) if is_lack_of_memory(&error) && pages > 1 => pages /= 2,
                region => break region?,
            }
        };
        let books = Books {
            allocator: Allocator::new(page_bytes, region.span.len()),
            pinned: BTreeSet::new(),
            live_bytes: 0,
            peak_bytes: 0,
            unfenced: false,
            uses: Vec::new(),
        };
        let paging = AtomicBool::new(false);
        Ok(Self { manager: manager.clone(), region, paging, books: Mutex::new(books) })
    }

    /// The device address of offset 0.
    pub fn address(&self) -> u64 {
        self.region.addresses.windows[0]
    }

    /// How many bytes of addresses it has.
    pub fn bytes(&self) -> u64 {
        self.region.span.len()
    }

    /// The size of the live blocks.
    pub fn live_bytes(&self) -> u64 {
        self.books.lock().live_bytes
    }

    /// The most that has been live at once.
    pub fn peak_bytes(&self) -> u64 {
        self.books.lock().peak_bytes
    }

    /// Whether its pages have ever exceeded the budget, so that launches must be reported.
    pub fn is_paging(&self) -> bool {
        self.paging.load(Ordering::Acquire)
    }

    /// The part of a range of offsets that is in the heap.
    fn span(&self, range: &Range<u64>) -> Span {
        let end = range.end.min(self.bytes());
        let start = range.start.min(end);
        self.region.span.region().span(start, end - start)
    }

    fn block_span(&self, block: Block) -> Span {
        self.span(&(block.offset..block.offset.saturating_add(block.bytes)))
    }

    /// Makes a block with any content. The one that starts the paging calls `wait_for_program`,
    /// which must return only when all the work that was queued on the heap has ended.
    ///
    /// It fails with [`ErrorKind::OutOfHostMemory`] if the budget and the host limit together could
    /// not hold the live pages, so a launch never does.
    pub fn alloc(
        &self,
        bytes: u64,
        wait_for_program: impl FnOnce() -> Result<()>,
    ) -> Result<Block> {
        let mut books = self.books.lock();
        let block = books.allocator.take(bytes).ok_or_else(|| self.too_large(bytes))?;
        let (shared, span) = (self.manager.shared(), self.block_span(block));
        let made = shared.allocate_block(span).and_then(|paging| {
            if paging && !self.is_paging() {
                books.unfenced = true;
                wait_for_program().inspect_err(|_| drop(shared.free_block(span)))?;
                books.unfenced = false;
                self.paging.store(true, Ordering::Release);
                shared.backend.map_ahead(true);
            }
            Ok(())
        });
        made.inspect_err(|_| books.allocator.give_back(block))?;
        books.live_bytes += block.bytes;
        books.peak_bytes = books.peak_bytes.max(books.live_bytes);
        Ok(block)
    }

    fn too_large(&self, bytes: u64) -> Error {
        Error::new(
            ErrorKind::OutOfHostMemory,
            format!(
                "there is no room for {} more under the host memory limit of {}; raise the limit",
                format_size(bytes),
                format_size(self.manager.host_limit()),
            ),
        )
    }

    /// Ends a block, with no wait. While the heap pages, the next user of its bytes comes after its
    /// reported launches on every stream. The users of a pinned block must have ended.
    pub fn free(&self, block: Block) -> Result<()> {
        let (mut books, span) = (self.books.lock(), self.block_span(block));
        self.manager.shared().free_block(span)?;
        books.pinned.remove(&span);
        books.allocator.give_back(block);
        books.live_bytes -= block.bytes;
        Ok(())
    }

    /// Keeps a block on the device until it is freed. Any stream may use it from now on, unreported.
    pub fn pin(&self, block: Block) -> Result<()> {
        let (mut books, span) = (self.books.lock(), self.block_span(block));
        self.manager.shared().pin_block(span)?;
        books.pinned.insert(span);
        Ok(())
    }

    /// Makes ranges of offsets ready for the work that is queued on `stream` until the launch ends.
    /// What exceeds the budget is used in place.
    ///
    /// `key` stands for the kernel's name. The ranges may overlap, and are best given in the order
    /// of the kernel's arguments.
    pub fn launch<'a>(
        &'a self,
        key: u64,
        uses: &'a [(Range<u64>, Use)],
        stream: &'a Stream,
    ) -> Result<Launch<'a>> {
        let mut books = self.books.lock();
        if books.unfenced {
            return Ok(Launch { heap: self, uses, stream, open: false });
        }
        let mut named = std::mem::take(&mut books.uses);
        named.clear();
        named.extend(uses.iter().map(|(range, how)| match how {
            Use::Read => (self.span(range), Access::Read),
            Use::Write => (self.span(range), Access::Write),
            Use::Replace => (self.span(range), Access::Overwrite),
        }));
        let input = Input::Heap(HeapInput::Launch { key, uses: named });
        let opened = self.manager.shared().open_launch(&input, self.spans(uses), stream);
        if let Input::Heap(HeapInput::Launch { uses, .. }) = input {
            books.uses = uses;
        }
        opened.map(|()| Launch { heap: self, uses, stream, open: true })
    }

    fn spans(&self, uses: &[(Range<u64>, Use)]) -> impl Iterator<Item = Span> {
        uses.iter().map(|(range, _)| self.span(range))
    }

    /// Ends the threads that prepare for later launches, so that none is in the driver as the
    /// process exits. Launches go on working.
    pub fn stop_working_ahead(&self) {
        self.manager.shared().stop_working_ahead();
    }

    /// Puts in the recording how long a launch ran, counting from 0 the launches that succeeded.
    pub fn note_kernel_time(&self, launch: u64, seconds: f64) -> Result<()> {
        self.manager.shared().note_kernel_time(launch, (seconds * 1e9).round() as u64)
    }
}

fn is_lack_of_memory(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfHostMemory | ErrorKind::OutOfDeviceMemory)
}

impl Drop for Heap {
    fn drop(&mut self) {
        if let Err(error) = self.manager.shared().end_heap(&self.region) {
            tracing::warn!(%error, "the heap's memory is kept until its manager ends");
        }
    }
}

/// An open launch. Dropping it ends it too.
#[must_use]
pub struct Launch<'a> {
    heap: &'a Heap,
    uses: &'a [(Range<u64>, Use)],
    stream: &'a Stream,
    open: bool,
}

impl Launch<'_> {
    /// Takes away the device's access to every page of the heap but this launch's and the pinned
    /// ones, so that a kernel which uses any other fails. Each page gets its access back when it is
    /// next launched on, pinned or moved. A driver that pages by itself needs none of this.
    ///
    /// It waits for the heap's copies and reported launches. All other work must have ended.
    pub fn isolate(&self) -> Result<()> {
        let heap = self.heap;
        if !self.open {
            return Ok(());
        }
        let kept: Vec<Span> =
            heap.spans(self.uses).chain(heap.books.lock().pinned.clone()).collect();
        heap.manager.shared().isolate(heap.region.span, &kept)
    }

    /// Says that the work has been queued. The stream is not used afterwards.
    pub fn end(mut self) -> Result<()> {
        self.close()
    }

    fn close(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.open) {
            return Ok(());
        }
        self.heap.manager.shared().close_launch(self.heap.spans(self.uses), self.stream)
    }
}

impl Drop for Launch<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "a launch could not be ended");
        }
    }
}
