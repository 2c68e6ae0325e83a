//! Leases in cudarc's safe layer, on the user's own streams and contexts.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, result, sys};
use um::ErrorKind;
use um::cuda::{IntoCuda, cudarc_stream, wrap_stream};

use crate::harness::*;

cases! {
    a_view_follows_a_write_on_every_kind_of_stream: CUDA,
    the_per_thread_stream_works_from_several_threads: CUDA,
    the_users_own_context_works_and_stays_current: CUDA,
    a_lease_is_a_kernel_argument_and_a_copy_operand: CUDA,
    a_safe_call_on_another_stream_is_fenced: CUDA,
    cudarc_orders_its_slices_between_its_streams_and_ours: CUDA,
    a_thread_with_no_context_is_left_with_none: CUDA,
    a_stream_of_another_gpu_is_refused: CUDA | TWO_DEVICES,
    a_lease_neither_begins_nor_ends_during_a_capture: CUDA | CONCURRENT,
    paging_beside_a_capture_does_not_end_it: CUDA | EXACT,
    codes_of_newer_drivers_are_errors: STAND_IN,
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

fn cudarc_orders_its_slices_between_its_streams_and_ours(rig: &Rig) -> Outcome {
    let (context, items) = (CudaContext::new(0)?, pattern(rig.page, 0));
    let manager = rig.builder(FRAMES).build()?;
    let hand_over =
        |theirs: &std::sync::Arc<cudarc::driver::CudaStream>, ours: &um::Stream| -> Outcome {
            let ours = cudarc_stream(ours)?;
            let mut slice = theirs.clone_htod(&items)?;
            assert!(ours.clone_dtoh(&slice)? == items);
            ours.memset_zeros(&mut slice)?;
            assert!(theirs.clone_dtoh(&slice)?.iter().all(|item| *item == 0));
            Ok(())
        };
    hand_over(&context.default_stream(), &manager.stream()?)?;
    let (theirs, lent) = (context.new_stream()?, context.new_stream()?);
    hand_over(&theirs, &manager.stream()?)?;
    // SAFETY: the stream outlives the result.
    hand_over(&theirs, &unsafe { manager.stream_from_raw(FIRST, lent.cu_stream() as u64) }?)?;
    // cudarc's handle outlives our stream.
    let kept = cudarc_stream(&manager.stream()?)?;
    drop(manager.stream()?);
    Ok(kept.synchronize()?)
}

fn a_thread_with_no_context_is_left_with_none(rig: &Rig) -> Outcome {
    let on_new_thread = || {
        let (manager, stream) = rig.start(rig.builder(FRAMES)).unwrap();
        let (buffer, _) = rig.filled(&manager, 2).unwrap();
        drop(buffer.lease(.., &stream).unwrap());
        manager.synchronize().unwrap();
        drop((buffer, stream, manager));
        result::ctx::get_current().unwrap().is_none()
    };
    assert!(std::thread::scope(|threads| threads.spawn(on_new_thread).join().unwrap()));
    Ok(())
}

fn a_stream_of_another_gpu_is_refused(rig: &Rig) -> Outcome {
    let manager = rig.builder(FRAMES).build()?;
    let theirs = CudaContext::new(1)?.new_stream()?;
    // SAFETY: it is a live stream, and is refused.
    let borrowed = unsafe { manager.stream_from_raw(FIRST, theirs.cu_stream() as u64) };
    assert_fails(borrowed, ErrorKind::InvalidInput, "on CUDA device 1");
    Ok(())
}

/// Runs `during` while the stream captures in the default mode. The capture must survive.
fn capture(stream: &um::Stream, during: impl FnOnce() -> Outcome) -> Outcome {
    let stream = cudarc_stream(stream)?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    during()?;
    // SAFETY: the stream is live, and the graph is ours.
    Ok(unsafe { result::graph::destroy(result::stream::end_capture(stream.cu_stream())?) }?)
}

fn a_lease_neither_begins_nor_ends_during_a_capture(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES))?;
    let (mut buffer, mut items) = rig.filled(&manager, 2)?;
    let shared = rig.filled(&manager, 2)?.0.into_shared();
    let mut early = buffer.lease_mut(.., &stream)?;
    rig.add(&mut early, 1)?;
    add_to(&mut items, 1);
    capture(&stream, || {
        assert_fails(
            manager.lease(shared.request_overwrite(..), &stream),
            ErrorKind::Conflict,
            "capture",
        );
        assert_fails(early.release(), ErrorKind::Conflict, "capture");
        Ok(())
    })?;
    assert_holds(&buffer, &items);
    assert!(shared.to_vec()?.iter().any(|item| *item != 0));
    Ok(())
}

fn paging_beside_a_capture_does_not_end_it(rig: &Rig) -> Outcome {
    let (manager, stream) = rig.start(rig.builder(FRAMES))?;
    let (buffer, capturing) = (rig.filled(&manager, 3 * FRAMES)?.0, manager.stream()?);
    capture(&capturing, || Ok(buffer.chunks(1, &stream)?.try_for_each(|lease| lease?.release())?))
}

fn codes_of_newer_drivers_are_errors(rig: &Rig) -> Outcome {
    for (code, kind, text) in [
        (226, ErrorKind::DeviceLost, "CUDA_ERROR_CONTAINED"),
        (721, ErrorKind::DeviceLost, "CUDA_ERROR_TENSOR_MEMORY_LEAK"),
        (1000, ErrorKind::Driver, "CUDA error 1000"),
    ] {
        let manager = rig.builder(FRAMES).build()?;
        rig.driver().fail(um_standin::Failure::of("cuCtxSynchronize").code(um_standin::Code(code)));
        assert_fails(manager.synchronize(), kind, text);
    }
    Ok(())
}
