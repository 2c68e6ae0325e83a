//! The torture test: threads use one manager at random, and every byte read is checked against a
//! shadow copy.
//!
//! It runs in rounds. A round's seed fixes its settings, each thread's choices and the stand-in's
//! schedule, and the next round has the next seed. `docs/testing.md` lists the variables that make a
//! run longer.

mod rows;
mod shadow;
mod tally;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use um::{Builder, Device, Manager};

use self::shadow::Pool;
use self::tally::Tally;
use self::worker::Worker;
use crate::harness::*;

cases! {
    random_use_loses_no_byte: ANY,
}

const ROUND_OPERATIONS: u64 = 2400;
/// So many rounds use every feature.
const ENOUGH_ROUNDS: u64 = 20;

/// What a round's threads share.
struct Round<'a> {
    rig: &'a Rig,
    manager: Manager,
    pool: Pool,
    /// Each device's budget in bytes. Held while one is changed or checked.
    budgets: Mutex<Vec<u64>>,
    /// The page size in items.
    page: usize,
    /// Whether the pinned limit is low enough for leases to reach it.
    little_pinned: bool,
    /// Where the spill file and writable files are, if the host has a low limit.
    disk: Option<Disk>,
    /// Whether some of that disk's writes and reads fail.
    faulty_disk: bool,
    uses_by_index: AtomicU64,
    file_checks: AtomicU64,
    ended: AtomicBool,
}

const MOST_FRAMES: usize = 40;

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.replace('_', "").parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn random_use_loses_no_byte(rig: &Rig) -> Outcome {
    let seconds = variable("UM_TORTURE_SECONDS").map(Duration::from_secs);
    let operations = variable("UM_TORTURE_OPERATIONS");
    let long = seconds.is_some() || operations.is_some();
    let (first, start) = (variable("UM_TORTURE_SEED").unwrap_or(1), Instant::now());
    let (name, mut tally) = (rig.target.name, Tally::default());
    let goes_on = |tally: &Tally| match (operations, seconds) {
        (Some(operations), _) => tally.rounds * ROUND_OPERATIONS < operations,
        (None, Some(seconds)) => start.elapsed() < seconds,
        (None, None) => !tally.covers(rig) && tally.rounds < ENOUGH_ROUNDS,
    };
    while goes_on(&tally) {
        let seed = first.wrapping_add(tally.rounds);
        let label = format!("the torture test on {name}, with UM_TORTURE_SEED={seed}");
        rig.label.lock().clone_from(&label);
        if long && tally.rounds % 500 == 0 {
            eprintln!("{label}");
        }
        let outcome =
            std::thread::scope(|scope| scope.spawn(|| round(rig, seed, &mut tally)).join());
        let outcome = outcome.unwrap_or_else(|_| Err(Unexpected("see the panic above".into())));
        outcome.map_err(|Unexpected(why)| Unexpected(format!("{label}: {why}")))?;
    }
    assert!(tally.covers(rig) || tally.rounds < ENOUGH_ROUNDS, "a feature went unused: {tally}");
    if long {
        let (operations, time) = (tally.rounds * ROUND_OPERATIONS, start.elapsed());
        eprintln!("{name}: {operations} operations in {time:.0?}: {tally}");
    }
    Ok(())
}

fn least_frames(rig: &Rig) -> usize {
    if rig.has(needs::CUDA) { 2 } else { FRAMES }
}

fn advisers(builder: Builder, random: &mut Random) -> Builder {
    let (seed, panics) = (random.next(), *random.pick(&[0, 5, 300]));
    let builder = match random.below(3) {
        0 => builder.custom_policy("hostile", move || Hostile::new(seed, panics)),
        1 => builder.policy("auto"),
        _ => builder.policy(random.pick::<&str>(&um::policy::names().collect::<Vec<_>>())),
    };
    match random.below(3) {
        0 => builder.custom_prefetch("hostile", move || Hostile::new(!seed, panics)),
        _ => builder.prefetch(random.pick::<&str>(&um::prefetch::names().collect::<Vec<_>>())),
    }
}

fn round(rig: &Rig, seed: u64, tally: &mut Tally) -> Outcome {
    if rig.has(needs::STAND_IN) {
        let schedule = if seed % 4 == 1 { "none".into() } else { seed.to_string() };
        rig.driver().set(&format!("seed={schedule}"));
    }
    let random = &mut Random(seed);
    // The engine zeroes and pads in units of 64 KiB, so some pages must be larger than that.
    let page_bytes = if random.one_in(40) { rig.page_bytes.max(128 << 10) } else { rig.page_bytes };
    let packs = rig.has(needs::PACKS);
    // Packing overlaps its copies only with 32 frames or more.
    let frames = least_frames(rig) + random.below(if packs { 36 } else { 16 });
    let budget = frames.min(MOST_FRAMES) as u64 * page_bytes;
    let devices = if !rig.target.is_real() && !packs && random.one_in(3) { 2 } else { 1 };
    let little_pinned = random.one_in(2);
    rig.allow(MOST_FRAMES as u64 * page_bytes);
    let builder = (rig.builder(0).page_size(page_bytes).budget(budget).devices(0..devices))
        .pinned_limit(if little_pinned { 16 } else { 4096 } * page_bytes)
        .depth(random.below(6))
        .seed(seed)
        .synchronous(random.one_in(20));
    let disk = (rig.has(needs::EXACT) && seed % 3 != 1).then(Disk::new);
    if let Some(disk) = disk.as_ref().filter(|_| seed % 6 == 2) {
        // Otherwise a transfer would end before anything could overtake it.
        disk.behaviour().slow = true;
    }
    // Pages are packed only while the host has room, so such a round must cross the limit both ways.
    let host_pages = 24 + random.below(if packs { 100 } else { 40 });
    let builder = match &disk {
        Some(disk) => builder.spill_dir(disk.path()).host_limit(host_pages as u64 * page_bytes),
        None => builder,
    };
    let round = Round {
        rig,
        manager: advisers(builder, random).build()?,
        pool: Pool::new(6 + random.below(if packs { 12 } else { 10 })),
        budgets: Mutex::new(vec![budget; devices]),
        page: page_bytes as usize / size_of::<u64>(),
        little_pinned,
        faulty_disk: disk.is_some() && seed.is_multiple_of(6),
        disk,
        uses_by_index: AtomicU64::new(0),
        file_checks: AtomicU64::new(0),
        ended: AtomicBool::new(false),
    };
    // With one thread, a failure repeats exactly.
    let threads = if rig.has(needs::CONCURRENT) { *random.pick(&[1, 2, 3, 4, 8]) } else { 1 };
    std::thread::scope(|scope| {
        let spawn = |_| {
            let (round, seed) = (&round, random.next());
            scope.spawn(move || Worker::new(round, seed)?.work(ROUND_OPERATIONS / threads))
        };
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        let join = |worker: std::thread::ScopedJoinHandle<'_, Outcome>| {
            let outcome =
                worker.join().unwrap_or_else(|_| Err(Unexpected("a thread panicked".into())));
            round.ended.fetch_or(outcome.is_err(), Relaxed);
            outcome
        };
        let outcomes: Vec<_> = workers.into_iter().map(join).collect();
        outcomes.into_iter().collect::<Outcome>()
    })?;

    if let Some(disk) = &round.disk {
        let Behaviour { overtaken, .. } = std::mem::take(&mut *disk.behaviour());
        assert_eq!(overtaken, 0, "memory changed under the disk's writes or reads");
    }
    round.manager.synchronize()?;
    // A drop gives up on a file whose writes keep failing.
    if !round.faulty_disk {
        round.pool.check_replaced_files();
    }
    round.pool.check_and_free();
    round.check_budgets();
    let stats = round.manager.stats();
    assert_eq!((stats.resident_bytes, stats.pinned_bytes), (0, 0), "memory outlives its buffers");
    assert!(
        stats.policy_errors == 0
            || [round.manager.policy(), round.manager.prefetcher()].contains(&"hostile")
    );
    tally.add(&stats, round.uses_by_index.load(Relaxed), round.file_checks.load(Relaxed));
    drop(round);
    rig.assert_clean();
    Ok(())
}

impl Round<'_> {
    fn by_index(&self) {
        self.uses_by_index.fetch_add(1, Relaxed);
    }

    fn check_budgets(&self) {
        assert!(self.manager.stats().host_bytes <= self.manager.host_limit());
        let budgets = self.budgets.lock();
        assert!(self.manager.stats().resident_bytes <= budgets.iter().sum());
        for (device, budget) in budgets.iter().enumerate() {
            assert_eq!(self.manager.budget(Device(device)).unwrap(), *budget);
            if self.rig.has(needs::STAND_IN) {
                let held = self.rig.driver().device_memory(device).current;
                assert!(held <= *budget, "device {device} holds {held} bytes of {budget}");
            }
        }
    }
}
