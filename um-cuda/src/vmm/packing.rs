//! The steps on packed pages. Packing has a stream, and so has unpacking that no lease is waiting for,
//! since one that waits for a kernel or a copy must not hold up the other. Heads cross the link on the
//! streams of other copies.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
use cudarc::driver::sys::CUstream;
use smallvec::SmallVec;
use um_core::backend::packing::Piece;
use um_core::backend::{AWAITED_SIZES, Fence, PackStep, Packer, Quota, Span, Stream};
use um_core::{Device, Error, ErrorKind, Location, Result};
use um_pack::kernels::{Batch, Job, Kernel, MAX_JOBS};

use super::CudaBackend;
use crate::context::Gpu;
use crate::driver::cu;
use crate::kernels::{Function, Ptx};
use crate::profile::Profiled;
use crate::ring::Pinned;
use crate::stream::{Lane, UserStream};

const DEVICE: Device = Device(0);
static CODE: Ptx = Ptx(um_pack::kernels::PTX);

pub(super) struct Codec {
    functions: SmallVec<[Function; 4]>,
    pub packing: Arc<Lane>,
    pub unpacking: Arc<Lane>,
    /// Where the kernels store sizes: a `u32` for each ticket.
    sizes: Pinned,
}

impl Codec {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let (context, _current) = (&gpu.context, gpu.context.enter()?);
        if gpu.attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? == 0 {
            let message = "this platform's kernels cannot reach host pages by their addresses";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let load = |kernel: &Kernel| context.kernels.function(&CODE, kernel.name());
        Ok(Self {
            functions: Kernel::ALL.iter().map(load).collect::<Result<_>>()?,
            // A program's kernel may fill the card, and the link would idle until it had ended.
            packing: Lane::urgent(context)?,
            unpacking: Lane::urgent(context)?,
            sizes: Pinned::up_to(4096, context, &Arc::new(Quota::new(u64::MAX)))?,
        })
    }

    fn size_address(&self, ticket: u64) -> u64 {
        const { assert!(4 * AWAITED_SIZES <= 4096) };
        self.sizes.address + 4 * (ticket % AWAITED_SIZES)
    }

    /// # Safety
    ///
    /// All that the job names must be mapped, and `after` must have its earlier users.
    unsafe fn run(&self, kernels: &[Kernel], job: Job, after: &[Fence]) -> Result<Option<Fence>> {
        self.packing.run(after, |stream| {
            kernels.iter().try_for_each(|&kernel| {
                // SAFETY: passed on from the caller, and a job is these kernels' one parameter.
                unsafe {
                    self.functions[kernel as usize].launch(kernel.blocks(&job).into(), job, stream)
                }
            })
        })
    }
}

impl CudaBackend {
    fn codec(&self) -> Result<&Codec> {
        self.codec.as_ref().ok_or_else(|| Error::invalid("packing has not been started"))
    }

    /// The address of bytes that lie in one page.
    fn address_of(&self, Piece { span, at }: Piece) -> Result<u64> {
        match at {
            Location::Host => Ok(self.host.parts(span)?[0].1),
            Location::Device(device) => {
                let address = self.region(span)?.window(device, span);
                self.links[device.0].windows.lock_beside().reach(address)
            }
        }
    }

    /// A job for some bytes of a page, and the pieces of its packed copy.
    fn job(&self, span: Span, at: Location, pieces: &[Piece]) -> Result<Job> {
        let start = span.start % self.page_bytes;
        let mut job = Job::new(self.address_of(Piece { span, at })? - start, self.page_bytes);
        (job.start, job.end) = (start as u32, (start + span.len()) as u32);
        for &piece in pieces {
            job.add_piece(self.address_of(piece)?, piece.span.len());
        }
        Ok(job)
    }

    /// Runs kernels that read a page's frame and store a size.
    fn read_frame(
        &self,
        kernels: &[Kernel],
        page: Span,
        to: &[Piece],
        ticket: u64,
        after: &[Fence],
    ) -> Result<Option<Fence>> {
        let (codec, _range) = (self.codec()?, Profiled::new(format_args!("um pack")));
        let job = Job { size: codec.size_address(ticket), ..self.job(page, DEVICE.into(), to)? };
        // SAFETY: the engine has mapped the page and the pieces, which have room for any bytes.
        unsafe { codec.run(kernels, job, after) }
    }

    /// # Safety
    ///
    /// As for [`Packer::unpack_on`], and the device's context is current and the stream's.
    unsafe fn unpack(&self, steps: &[PackStep], stream: CUstream) -> Result<()> {
        let (mut batch, _range) = (Batch::default(), Profiled::new(format_args!("um unpack")));
        for step in steps {
            let PackStep::Unpack { span, ref from, to } = *step else {
                return Err(Error::invalid(format!("{step:?} is no unpacking")));
            };
            batch.add(self.job(span, to, from)?);
        }
        let kernel = self.codec()?.functions[Kernel::Unpack as usize];
        // SAFETY: the engine has given the bytes memory, and the pieces hold their packed pages.
        unsafe { kernel.launch(batch.blocks().into(), batch, stream) }
    }

    fn move_pieces(&self, pairs: &[(Piece, Piece)], after: &[Fence]) -> Result<Option<Fence>> {
        let (link, _range) = (&self.links[DEVICE.0], Profiled::new(format_args!("um copy packed")));
        let inward = pairs.iter().any(|(from, _)| from.at == Location::Host);
        let lane = match pairs.iter().any(|(_, to)| to.at == Location::Host) {
            true => &link.outward,
            false if inward => link.next_inward(),
            false => &self.codec()?.packing,
        };
        let fence = lane.run(after, |stream| {
            pairs.iter().try_for_each(|&(from, to)| {
                let (bytes, from, to) =
                    (from.span.len(), self.address_of(from)?, self.address_of(to)?);
                // SAFETY: both are pieces of shelves, and `after` has their earlier users.
                unsafe { cu!(cuMemcpyAsync(to, from, bytes as usize, stream)) }
            })
        })?;
        link.copies_in.fetch_add(inward.into(), Relaxed);
        Ok(fence)
    }
}

impl Packer for CudaBackend {
    fn execute(&self, step: &PackStep, after: &[Fence]) -> Result<Option<Fence>> {
        let _current = self.enter()?;
        match *step {
            PackStep::Sample { page, ticket } => {
                self.read_frame(&[Kernel::Sample], page, &[], ticket, after)
            }
            PackStep::Pack { page, ref to, ticket } => {
                self.read_frame(&[Kernel::Measure, Kernel::Pack], page, to, ticket, after)
            }
            PackStep::Unpack { .. } => {
                // SAFETY: the lane is of this context, and has waited for `after`.
                let unpack = |stream| unsafe { self.unpack(std::slice::from_ref(step), stream) };
                self.codec()?.unpacking.run(after, unpack)
            }
            PackStep::Move(ref pairs) => self.move_pieces(pairs, after),
        }
    }

    fn most_on(&self, stream: &Stream) -> usize {
        let context = &self.gpus.get(DEVICE).context;
        let usable =
            stream.downcast::<UserStream>().is_some_and(|stream| stream.is_one_of(context));
        if usable { MAX_JOBS } else { 0 }
    }

    unsafe fn unpack_on(&self, stream: &Stream, steps: &[PackStep]) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: passed on from the caller, who has asked `most_on`.
        unsafe { self.unpack(steps, stream.handle() as CUstream) }
    }

    fn size(&self, ticket: u64) -> u64 {
        // SAFETY: the address is in our pinned memory, and the kernel that wrote there has ended.
        let read =
            |codec: &Codec| unsafe { (codec.size_address(ticket) as *const u32).read_volatile() };
        self.codec.as_ref().map_or(0, read).into()
    }
}
