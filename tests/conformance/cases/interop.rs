//! Leases in cudarc's safe layer, on the user's own streams and contexts.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, result};
use um::cuda::{IntoCuda, cudarc_stream, wrap_stream};

use crate::harness::*;

cases! {
    a_view_follows_a_write_on_every_kind_of_stream: CUDA,
    the_per_thread_stream_works_from_several_threads: CUDA,
    the_users_own_context_works_and_stays_current: CUDA,
    a_lease_is_a_kernel_argument_and_a_copy_operand: CUDA,
    a_safe_call_on_another_stream_is_fenced: CUDA,
}

/// A late write to more than the budget, and then a view.
fn write_then_view(rig: &Rig, manager: &um::Manager, stream: &um::Stream) -> Outcome {
    let (mut buffer, mut items) = rig.filled(manager, 20)?;
    rig.sweep(&mut buffer, 1, stream)?;
    let mut lease = buffer.lease_mut(rig.pages(0..2), stream)?;
    rig.delay(stream)?;
    rig.add(&mut lease, 1)?;
    drop(lease);
    add_to(&mut items, 1);
    add_to(&mut items[rig.pages(0..2)], 1);
    assert_holds(&buffer, &items);
    Ok(())
}

fn a_view_follows_a_write_on_every_kind_of_stream(rig: &Rig) -> Outcome {
    let context = CudaContext::new(0)?;
    let manager = rig.builder(FRAMES).build()?;
    for stream in [context.default_stream(), context.per_thread_stream(), context.new_stream()?] {
        write_then_view(rig, &manager, &wrap_stream(&manager, &stream)?)?;
        // SAFETY: the stream outlives the result.
        let borrowed = unsafe { manager.stream_from_raw(FIRST, stream.cu_stream() as u64) }?;
        write_then_view(rig, &manager, &borrowed)?;
    }
    Ok(())
}

fn the_per_thread_stream_works_from_several_threads(rig: &Rig) -> Outcome {
    let manager = rig.builder(FRAMES).build()?;
    let stream = wrap_stream(&manager, &CudaContext::new(0)?.per_thread_stream())?;
    let (mut buffer, mut items) = rig.filled(&manager, 2)?;
    let mut lease = buffer.lease_mut(.., &stream)?;
    rig.delay(&stream)?;
    rig.add(&mut lease, 1)?;
    std::thread::scope(|scope| drop(scope.spawn(move || lease.release().unwrap())));
    add_to(&mut items, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| rig.assert_kernels_see(&buffer, &items, 1, &stream));
    });
    Ok(())
}

fn the_users_own_context_works_and_stays_current(rig: &Rig) -> Outcome {
    let context = CudaContext::new_non_primary(0, 0)?;
    let own = context.new_stream()?;
    drop(rig.builder(FRAMES).build()?);
    let manager = rig.builder(FRAMES).build()?;
    assert_eq!(result::ctx::get_current()?, Some(context.cu_ctx()));
    write_then_view(rig, &manager, &wrap_stream(&manager, &own)?)?;
    drop((manager.stream()?, manager));
    assert_eq!(result::ctx::get_current()?, Some(context.cu_ctx()));
    Ok(())
}

fn a_lease_is_a_kernel_argument_and_a_copy_operand(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let cuda = cudarc_stream(&stream)?;
    let mut items = pattern(rig.page + 7, 0);
    let (mut input, mut output) = (manager.alloc(items.len())?, manager.alloc::<u64>(items.len())?);
    cuda.memcpy_htod(&items, &mut input.lease_overwrite(.., &stream)?.into_cuda()?)?;

    let (from, to) = manager.lease((input.request(..), output.request_overwrite(..)), &stream)?;
    let (from, mut to) = (from.into_cuda()?, to.into_cuda()?);
    let (add, len) = (rig.kernels.function(Kernel::Add, &cuda)?, items.len() as u64);
    let shape = LaunchConfig::for_num_elems(len as u32);
    // SAFETY: these are the kernel's parameters, and both leases have `len` items.
    unsafe {
        cuda.launch_builder(&add).arg(&mut to).arg(&from).arg(&len).arg(&3u64).launch(shape)
    }?;
    let copied = cuda.clone_dtoh(&to)?;
    cuda.synchronize()?;
    drop((from, to));
    add_to(&mut items, 3);
    assert_same(&copied, &items);
    assert_holds(&output, &items);
    Ok(())
}

fn a_safe_call_on_another_stream_is_fenced(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.usual()?;
    let other = manager.stream()?;
    let ((mut source, mut items), (mut target, _)) =
        (rig.filled(&manager, 2)?, rig.filled(&manager, 2)?);
    rig.delay(&stream)?;
    rig.sweep(&mut source, 1, &stream)?;
    let (from, to) = manager.lease((source.request(..), target.request_mut(..)), &stream)?;
    let (from, mut to) = (from.into_cuda()?, to.into_cuda()?);
    cudarc_stream(&other)?.memcpy_dtod(&from, &mut to)?;
    add_to(&mut items, 1);
    rig.delay(&other)?;
    cudarc_stream(&other)?.memcpy_dtod(&from, &mut to)?;
    drop((from, to));
    source.fill(1)?;
    rig.touch(&source, &stream)?;
    stream.synchronize()?;
    other.synchronize()?;
    assert_holds(&target, &items);
    Ok(())
}
