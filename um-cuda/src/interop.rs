//! Using leases and streams with cudarc's safe layer.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use um_core::{Device, Error, ErrorKind, Lease, LeaseMut, Manager, Result, Stream};

use crate::context::Gpus;
use crate::stream::UserStream;
use crate::{CudaBackend, ManagedBackend};

fn gpus_of(manager: &Manager) -> Option<&Gpus> {
    let plain = manager.downcast_backend::<CudaBackend>().map(|backend| &backend.gpus);
    plain.or_else(|| manager.downcast_backend::<ManagedBackend>().map(|backend| &backend.gpus))
}

/// Makes a cudarc stream usable for the manager's leases. It may be a default or per-thread stream,
/// and of any context on one of the manager's devices.
pub fn wrap_stream(manager: &Manager, stream: &Arc<CudaStream>) -> Result<Stream> {
    let gpus = gpus_of(manager).ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            format!("the {} back end has no CUDA streams", manager.backend()),
        )
    })?;
    let ordinal = stream.context().ordinal();
    let device = gpus.all.iter().position(|gpu| gpu.ordinal == ordinal).ok_or_else(|| {
        Error::invalid(format!(
            "the stream is on CUDA device {ordinal}, which is not the manager's"
        ))
    })?;
    UserStream::from_cudarc(gpus, Device(device), stream.clone())
}

/// The cudarc stream behind one of ours, for launching kernels and making library handles.
///
/// A `CudaSlice` is ordered between it and cudarc's default stream or those from `new_stream`. For a
/// non-blocking stream from `stream_from_raw`, the caller orders it with the default stream.
pub fn cudarc_stream(stream: &Stream) -> Result<Arc<CudaStream>> {
    let safe = stream.downcast::<UserStream>().map_or(Ok(None), UserStream::to_cudarc)?;
    safe.ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "this stream is not one that cudarc can use")
    })
}

mod sealed {
    pub trait Sealed {}

    impl<T> Sealed for um_core::Lease<'_, T> {}
    impl<T> Sealed for um_core::LeaseMut<'_, T> {}
}

/// Turns a lease into one that goes wherever a cudarc slice goes.
pub trait IntoCuda: sealed::Sealed {
    /// [`CudaLease`] or [`CudaLeaseMut`].
    type Output;

    /// Fails, and ends the lease, if it is not on a CUDA back end.
    fn into_cuda(self) -> Result<Self::Output>;
}

/// A read lease as a cudarc slice: a kernel argument, the source of a copy, an input of cuBLAS.
///
/// It is meant for its own stream. A safe call on another stream is fenced, by waiting on the host.
/// A kernel must be launched on the lease's own stream: cudarc does not show us which one it uses.
#[derive(Debug)]
#[must_use = "it ends when it is dropped"]
pub struct CudaLease<'a, T> {
    lease: Lease<'a, T>,
    handle: Handle,
}

/// A write lease as a cudarc slice. See [`CudaLease`].
#[derive(Debug)]
#[must_use = "it ends when it is dropped"]
pub struct CudaLeaseMut<'a, T> {
    lease: LeaseMut<'a, T>,
    handle: Handle,
}

#[derive(Debug)]
struct Handle {
    address: CUdeviceptr,
    stream: Arc<CudaStream>,
}

impl Handle {
    fn of<T>(lease: &Lease<'_, T>) -> Result<Self> {
        Ok(Self { address: lease.as_ptr() as CUdeviceptr, stream: cudarc_stream(lease.stream())? })
    }

    /// The address, for work on `stream` that is queued before the guard is dropped.
    fn on<'a>(&'a self, own: &Stream, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        const PER_THREAD: usize = 2;
        let same = stream.cu_stream() == self.stream.cu_stream()
            && stream.context().cu_ctx() == self.stream.context().cu_ctx();
        // The per-thread handle may now mean another stream than the lease was taken for.
        if same && stream.cu_stream() as usize != PER_THREAD {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // The other stream may be gone when the lease ends, so its work must end before the call does.
        if own.synchronize().is_err() {
            stream.context().record_err(self.stream.context().synchronize());
        }
        (self.address, SyncOnDrop::Sync(Some(stream)))
    }
}

impl<'a, T> IntoCuda for Lease<'a, T> {
    type Output = CudaLease<'a, T>;

    fn into_cuda(self) -> Result<Self::Output> {
        Ok(CudaLease { handle: Handle::of(&self)?, lease: self })
    }
}

impl<'a, T> IntoCuda for LeaseMut<'a, T> {
    type Output = CudaLeaseMut<'a, T>;

    fn into_cuda(self) -> Result<Self::Output> {
        Ok(CudaLeaseMut { handle: Handle::of(&self)?, lease: self })
    }
}

macro_rules! readable {
    ($name:ident) => {
        impl<'a, T> Deref for $name<'a, T> {
            type Target = Lease<'a, T>;

            fn deref(&self) -> &Self::Target {
                &self.lease
            }
        }

        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self.lease.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.handle.stream
            }
        }

        impl<T> DevicePtr<T> for $name<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.handle.on(self.lease.stream(), stream)
            }
        }

        // SAFETY: the argument is the address of the items, and the borrow keeps the lease open
        // until the launch has been queued.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, lease: &'b $name<'_, T>) -> &mut Self {
                self.arg(&lease.handle.address)
            }
        }
    };
}

readable!(CudaLease);
readable!(CudaLeaseMut);

impl<T> DevicePtrMut<T> for CudaLeaseMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.handle.on(self.lease.stream(), stream)
    }
}

// SAFETY: as for a shared borrow.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaLeaseMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, lease: &'b mut CudaLeaseMut<'_, T>) -> &mut Self {
        self.arg(&lease.handle.address)
    }
}
