//! Runs kernels over a buffer of twice the budget, a chunk at a time. It needs no GPU.
//!
//! `cargo run --release --example chunks`

use um::{Backend, Builder, format_size};

const BUDGET: u64 = 4 << 20;
const LEN: usize = 2 * BUDGET as usize / size_of::<u32>();
const PASSES: u32 = 4;

fn main() -> um::Result<()> {
    let manager = Builder::new().backend(Backend::Sim).budget(BUDGET).build()?;
    let stream = manager.stream()?;
    let mut numbers = manager.alloc_from_iter(0..LEN as u32)?;

    for pass in 1..=PASSES {
        let before = manager.stats().bytes_to_device;
        // Each chunk is a lease: its pages are on the device by the time that the kernel runs.
        for chunk in numbers.chunks_mut(1, &stream)? {
            um::sim::launch(&stream, &mut chunk?, |items| items.iter_mut().for_each(|n| *n += 1))?;
        }
        // Once the policy has seen the cycle, part of the buffer stays on the device.
        let copied = manager.stats().bytes_to_device - before;
        println!("pass {pass} copied in {}", format_size(copied));
    }

    // A view waits for the kernels, and brings back what they wrote.
    assert!(numbers.read(..)?.iter().copied().eq(PASSES..LEN as u32 + PASSES));
    println!("at most {} was on the device", format_size(manager.stats().peak_resident_bytes));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
