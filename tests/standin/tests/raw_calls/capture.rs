//! What a capture forbids.

use super::*;

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

#[test]
fn a_forbidden_call_invalidates_the_capture() {
    type Call = fn(u64, u64) -> Code;
    let calls: [(Call, Code); 5] = [
        (|stream, _| cu!(cuStreamSynchronize(stream)), Code::STREAM_CAPTURE_UNSUPPORTED),
        (|_, _| cu!(cuCtxSynchronize()), Code::STREAM_CAPTURE_UNSUPPORTED),
        (|_, _| cu!(cuEventRecord(new_event(), 0)), Code::STREAM_CAPTURE_IMPLICIT),
        (|stream, event| cu!(cuStreamWaitEvent(stream, event, 0)), Code::STREAM_CAPTURE_ISOLATION),
        (
            |stream, event| {
                ok(cu!(cuEventRecord(event, stream)));
                cu!(cuEventQuery(event))
            },
            Code::CAPTURED_EVENT,
        ),
    ];
    for (call, code) in calls {
        let driver = session("");
        let _context = CudaContext::new(0).unwrap();
        let (stream, event) = (made(|out| cu!(cuStreamCreate(out, 0))), new_event());
        ok(cu!(cuEventRecord(event, stream)));
        ok(cu!(cuStreamBeginCapture_v2(stream, RELAXED)));
        assert_eq!(call(stream, event), code);
        assert_eq!(made(|out| cu!(cuStreamIsCapturing(stream, out))), 2);
        let mut graph = 1_u64;
        let ended = cu!(cuStreamEndCapture(stream, &raw mut graph));
        assert_eq!((ended, graph), (Code::STREAM_CAPTURE_INVALIDATED, 0));
        assert_eq!(driver.take_violations().len(), 1);
    }
}

#[test]
fn modes_decide_which_threads_may_query() {
    for (capture, thread, elsewhere, allowed) in [
        (GLOBAL, GLOBAL, true, false),
        (GLOBAL, THREAD_LOCAL, true, true),
        (GLOBAL, THREAD_LOCAL, false, false),
        (GLOBAL, RELAXED, false, true),
        (THREAD_LOCAL, GLOBAL, true, true),
        (THREAD_LOCAL, GLOBAL, false, false),
        (RELAXED, GLOBAL, false, true),
    ] {
        let driver = session("");
        let context = CudaContext::new(0).unwrap();
        let event = new_event();
        ok(cu!(cuStreamBeginCapture_v2(new_stream(), capture)));
        let query = move || {
            let mut mode = thread;
            context.bind_to_thread().unwrap();
            ok(cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode)));
            let code = cu!(cuEventQuery(event));
            ok(cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode)));
            code
        };
        let code = if elsewhere { std::thread::spawn(query).join().unwrap() } else { query() };
        assert_eq!(code == Code::SUCCESS, allowed, "{capture} {thread} {elsewhere}");
        assert_eq!(driver.take_violations().is_empty(), allowed);
    }
}

#[test]
fn a_stream_that_joined_must_be_waited_for() {
    let driver = session("");
    let _context = CudaContext::new(0).unwrap();
    let memory = made(|out| cu!(cuMemAlloc_v2(out, 1)));
    let (stream, side, event, mut graph) = (new_stream(), new_stream(), new_event(), 0_u64);
    ok(cu!(cuStreamBeginCapture_v2(stream, GLOBAL)));
    ok(cu!(cuEventRecord(event, stream)));
    ok(cu!(cuStreamWaitEvent(side, event, 0)));
    ok(poke(memory, side));
    assert_eq!(cu!(cuStreamEndCapture(stream, &raw mut graph)), Code::STREAM_CAPTURE_UNJOINED);
    assert_eq!((driver.queued(), driver.take_violations().len()), (0, 1));
}
