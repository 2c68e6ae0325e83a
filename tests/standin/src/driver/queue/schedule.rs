//! Seeded schedules: work that is ready runs at random between calls.

use super::{Driver, Stream, Work, run_head};

/// Lets time pass under a seeded schedule. For some hundreds of calls at a time, the device has a
/// pace and some of its streams stall. Host functions may block, so they wait to be needed.
pub(in crate::driver) fn wander(d: &mut Driver) {
    let Some(seed) = d.config.seed else { return };
    d.calls_since_reset += 1;
    let (spell, mut luck) = (mix(mix(seed) ^ (d.calls_since_reset / 256)), d.calls_since_reset);
    loop {
        luck = mix(luck ^ spell);
        if luck % 16 >= [1, 4, 8, 15][(spell % 4) as usize] {
            return;
        }
        let moves = |(_, stream): &(u64, &Stream)| {
            !mix(spell ^ stream.slot as u64).is_multiple_of(4)
                && !matches!(stream.queue[0].work, Some(Work::HostFunction(_)))
        };
        let ready: Vec<_> = d.ready_streams().filter(moves).map(|(id, _)| id).collect();
        if ready.is_empty() {
            return;
        }
        run_head(d, ready[(luck >> 8) as usize % ready.len()]);
    }
}

/// SplitMix64's step, so that a seed means the same schedule in every build.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}
