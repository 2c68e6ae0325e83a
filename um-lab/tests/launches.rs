//! Replay of whole programs: the text of launches, the time of a step, and the plan behind it.

use std::fmt::Write;
use std::io::Cursor;

use um_lab::{Capacity, Format, Outcome, Replay, Trace, WarmUp};

const MIB: u64 = 1 << 20;
const LINK: f64 = 55e9;
const LAYERS: u64 = 16;
const KERNEL_MICROSECONDS: u64 = 200;

#[derive(Default)]
struct Program {
    text: String,
    ids: u64,
}

impl Program {
    fn launch(&mut self, ids: &[u64]) {
        let ids: String = ids.iter().map(|id| format!(" {id}")).collect();
        writeln!(self.text, "k {KERNEL_MICROSECONDS}{ids}").unwrap();
    }

    /// A launch with a new output.
    fn make(&mut self, mib: u64, inputs: &[u64]) -> u64 {
        self.ids += 1;
        writeln!(self.text, "a {} {}", self.ids, mib * MIB).unwrap();
        self.launch(&[inputs, &[self.ids]].concat());
        self.ids
    }

    fn free(&mut self, id: u64) {
        writeln!(self.text, "f {id}").unwrap();
    }

    /// A step for each size of activations, with a stray launch after the layers that `strays` picks.
    fn training(sizes: &[u64], mut strays: impl FnMut() -> bool) -> String {
        let mut p = Self::default();
        let layers: Vec<_> = (0..LAYERS).map(|_| [p.make(40, &[]), p.make(80, &[])]).collect();
        for &size in sizes {
            let mut kept = vec![p.make(size, &[])];
            for [weight, _] in &layers {
                let inner = p.make(size, &[*kept.last().unwrap(), *weight]);
                kept.push(p.make(size, &[inner]));
                if strays() {
                    p.launch(&[inner]);
                }
                p.free(inner);
            }
            let (mut error, mut gradients) = (kept.pop().unwrap(), Vec::new());
            for [weight, _] in layers.iter().rev() {
                let input = kept.pop().unwrap();
                gradients.push(p.make(40, &[error, input]));
                let earlier = p.make(size, &[error, *weight]);
                p.free(std::mem::replace(&mut error, earlier));
                p.free(input);
            }
            p.free(error);
            for &[weight, state] in &layers {
                let gradient = gradients.pop().unwrap();
                p.launch(&[weight, state, gradient]);
                p.free(gradient);
            }
            p.text += "step\n";
        }
        p.text
    }
}

/// The live bytes of such a step at its peak.
fn peak(size: u64) -> u64 {
    (LAYERS * 120 + (LAYERS + 2) * size + 40) * MIB
}

const PLAIN_STEP: f64 = ((5 * LAYERS + 1) * KERNEL_MICROSECONDS) as f64 / 1e6;

fn trace(text: &str) -> Trace {
    Trace::from_reader("launches", Cursor::new(text.to_owned()))
}

fn at(budget: u64) -> Replay {
    Replay::new().capacity(Capacity::Bytes(budget))
}

fn outcome(replay: Replay, text: &str) -> Outcome {
    replay.run(trace(text)).unwrap().outcomes.remove(0)
}

/// A step's time over that of sending the excess out and then fetching it, one after the other.
fn over_the_link(text: &str, size: u64) -> f64 {
    let budget = 4400 * MIB;
    let serial = 2.0 * (peak(size) - budget) as f64 / LINK;
    outcome(at(budget), text).step_seconds.unwrap() / serial
}

#[test]
fn a_program_that_fits_takes_its_kernels_time_and_moves_nothing() {
    let text = Program::training(&[256; 4], || false);
    for text in
        [text.replace("step\n", ""), format!("\u{feff}# a run\r\n{}", text.replace('\n', "\r\n"))]
    {
        let fits = outcome(at(16 << 30), &text);
        assert_eq!((fits.policy.as_str(), fits.prefetch.as_str()), ("auto", "auto"));
        assert_eq!((fits.page_bytes, fits.bytes_to_host, fits.evictions), (16 * MIB, 0, 0));
        assert!((fits.step_seconds.unwrap() / PLAIN_STEP - 1.0).abs() < 1e-6, "{fits:?}");
        assert!((4.0..5.5).contains(&(fits.modelled_seconds / PLAIN_STEP)), "{fits:?}");
    }
    assert_eq!(outcome(at(1 << 30), &text).page_bytes, 4 * MIB);
}

#[test]
fn a_steady_step_moves_little_more_than_the_excess_and_keeps_the_link_busy() {
    let text = Program::training(&[256; 6], || false);
    let late = outcome(at(4400 * MIB).warm_up(WarmUp::Percent(50.0)), &text);
    let excess = peak(256) - 4400 * MIB;
    assert!(late.bytes_to_device < 3 * excess * 6 / 5 && late.prefetches_wasted == 0, "{late:?}");
    let ratio = over_the_link(&text, 256);
    assert!(ratio < 1.2, "{ratio}");
}

#[test]
fn a_sweep_keeps_a_fixed_part_resident_where_lru_moves_it_all() {
    let mut program = Program::default();
    let fields: Vec<_> = (0..40).map(|_| program.make(128, &[])).collect();
    fields.iter().cycle().take(200).for_each(|field| program.launch(&[*field]));
    let last_pass = |policy| {
        let replay = at(32 * 128 * MIB).policy(policy).warm_up(WarmUp::Requests(200 * 8));
        outcome(replay, &program.text).bytes_to_device / (128 * MIB)
    };
    assert_eq!((last_pass("auto"), last_pass("lru")), (9, 40));
}

#[test]
fn the_plan_survives_stray_launches_and_changing_shapes() {
    let mut turn = 0u32;
    let strays = Program::training(&[256; 8], || {
        turn += 1;
        turn.wrapping_mul(2654435761) >> 29 == 0
    });
    let shapes = Program::training(&[256, 231, 270, 245, 281, 222, 259, 259], || false);
    for text in [strays, shapes] {
        let ratio = over_the_link(&text, 256);
        assert!(ratio < 1.35, "{ratio}");
    }
}

#[test]
fn every_policy_replays_a_program_and_the_report_draws_its_step() {
    let text = Program::training(&[64; 3], || false);
    let file = tempfile::NamedTempFile::new().unwrap();
    let replay =
        at(2 << 30).page_size(64 * MIB).policy("auto").policy("nvidia").report(file.path());
    let advice = replay.run(trace(&text)).unwrap().advice.unwrap();
    assert!(advice.starts_with("Raise the budget: with 2 GiB, a step takes "), "{advice}");
    assert!(advice.contains("against 16.2 ms when everything fits"), "{advice}");
    assert!(std::fs::read_to_string(file.path()).unwrap().contains("Time of a step"));
}

#[test]
fn a_bad_line_is_named() {
    for (line, problem) in [
        ("k 5 2", "allocation 2 has not been made"),
        ("f 1\nf 1", "has been freed"),
        ("a 1 512", "allocation 1 is already live"),
        ("a 2 99999999999999999", "does not fit the heap"),
        ("k -1 1", "is not a number of microseconds"),
        ("k nan 1", "is not a number of microseconds"),
        ("launch 1", "`f ID`"),
    ] {
        let text = format!("a 1 1048576\nk 5 1\n{line}\n");
        let error = Replay::new().run(trace(&text).format(Format::Launches)).unwrap_err();
        let error = error.to_string();
        assert!(error.contains(problem) && error.contains("line "), "{error}");
    }
}
