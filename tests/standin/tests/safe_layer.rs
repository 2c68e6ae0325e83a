//! cudarc's safe layer over the stand-in: ordering, kernels, failures and other processes.

use std::process::Command;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg, sys::CUresult};
use um_standin::{Code, Failure, POISON, session};

fn add_one(context: &Arc<CudaContext>) -> CudaFunction {
    um_standin::register_kernel("add_one", &[8, 4], |launch| {
        let (address, count) = (launch.param(0), launch.param::<u32>(1));
        let values = launch.read::<u32>(address, count as usize)?;
        launch.write(address, &values.iter().map(|value| value + 1).collect::<Vec<_>>())
    });
    let module = context.load_module(cudarc::nvrtc::Ptx::from_src("any image")).unwrap();
    module.load_function("add_one").unwrap()
}

#[test]
fn a_kernel_runs_when_waited_for_and_an_overrun_loses_the_context() {
    let driver = session("");
    let context = CudaContext::new(1).unwrap();
    let (stream, kernel) = (context.new_stream().unwrap(), add_one(&context));
    let mut data = stream.clone_htod(&[1u32, 2, 3]).unwrap();
    let launch = |data: &mut cudarc::driver::CudaSlice<u32>, count: u32| {
        let shape = LaunchConfig::for_num_elems(count);
        // SAFETY: the stand-in checks every access.
        unsafe { stream.launch_builder(&kernel).arg(data).arg(&count).launch(shape) }.unwrap();
    };
    launch(&mut data, 3);
    assert!(driver.queued() >= 2);
    assert_eq!(stream.clone_dtoh(&data).unwrap(), [2, 3, 4]);
    assert_eq!(driver.device_memory(1).peak, 12);

    launch(&mut data, 4);
    assert_eq!(stream.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_eq!(context.synchronize().unwrap_err().0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    assert!(driver.take_violations()[0].contains("past the end"));
}

#[test]
fn a_missing_fence_shows_poison() {
    let driver = session("");
    {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: the test orders the streams itself.
        unsafe { context.disable_event_tracking() };
        let (writer, reader) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let data = writer.clone_htod(&[7u8; 4]).unwrap();
        assert_eq!(reader.clone_dtoh(&data).unwrap(), [POISON; 4]);
        reader.wait(&writer.record_event(None).unwrap()).unwrap();
        assert_eq!(reader.clone_dtoh(&data).unwrap(), [7; 4]);

        let event = writer.record_event(None).unwrap();
        assert_eq!((0..100).position(|_| event.is_complete()), Some(7));
        assert_eq!(driver.leaks().len(), 4);
    }
    assert_eq!(driver.take_violations().len(), 1, "the race is reported too");
    driver.assert_clean();
}

#[test]
fn memory_is_finite_and_calls_fail_on_request() {
    let driver = session("memory=1MiB");
    let stream = CudaContext::new(0).unwrap().default_stream();
    let allocate = |bytes| stream.alloc_zeros::<u8>(bytes).map(drop).map_err(|error| error.0);
    assert_eq!(allocate(2 << 20), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));

    driver.fail(Failure::of("cuMemAllocAsync").nth(2).code(Code::NOT_PERMITTED));
    let outcomes = [allocate(1 << 20), allocate(1 << 20), allocate(1 << 20)];
    assert_eq!(outcomes, [Ok(()), Err(CUresult::CUDA_ERROR_NOT_PERMITTED), Ok(())]);
    assert!(driver.clear_failure());

    driver.set("fail=cuMemAllocAsync:1+:2");
    assert!(allocate(1).is_err() && allocate(1).is_err());
}

#[test]
fn another_process_loads_it_with_settings_and_a_symbol_missing() {
    if std::env::var_os("UM_STANDIN").is_some() {
        assert_eq!(CudaContext::device_count().unwrap(), 5);
        // SAFETY: the symbols are only looked up.
        let has =
            |name: &[u8]| unsafe { cudarc::driver::sys::culib().get::<*const u8>(name) }.is_ok();
        assert!(has(b"um_standin_marker") && has(b"cuMemMap") && !has(b"cuMemCreate"));
        return;
    }
    let child = Command::new(std::env::current_exe().unwrap())
        .arg("another_process")
        .env("LD_LIBRARY_PATH", um_standin::library_dir_without(&["cuMemCreate"]))
        .env("UM_STANDIN", "devices=5")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&child.stdout).contains("1 passed"), "{child:?}");
}
