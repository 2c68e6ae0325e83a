//! Classic unified memory: the host links a list with raw pointers, and a kernel follows them. There
//! is no lease and no view, and pages move when they are touched. It needs no GPU.
//!
//! `cargo run --release --example unified_pointers`

use um::{Backend, Builder};

/// The next node's address, or 0, and then a value.
type Node = [usize; 2];

const BUDGET: u64 = 1 << 20;
const NODES: usize = 2 * BUDGET as usize / size_of::<Node>();

fn main() -> um::Result<()> {
    let manager = Builder::new().backend(Backend::Sim).budget(BUDGET).build()?;
    let stream = manager.stream()?;
    let buffer = manager.alloc::<Node>(NODES)?;
    let nodes = buffer.unified_ptr()?;

    let mut head = 0;
    for index in 0..NODES {
        // SAFETY: the node is in the buffer, and no kernel is running.
        unsafe { nodes.add(index).write([head, index]) };
        head = nodes.wrapping_add(index) as usize;
    }

    um::sim::launch(&stream, (), move |()| {
        let mut at = head;
        // SAFETY: every link is null or a node, and the host keeps off them until the kernel ends.
        while let Some([next, value]) = unsafe { (at as *mut Node).as_mut() } {
            *value *= 2;
            at = *next;
        }
    })?;
    // With raw pointers, nothing else orders the host after the kernel.
    stream.synchronize()?;

    // SAFETY: the kernel has ended.
    let list = unsafe { std::slice::from_raw_parts(nodes, NODES) };
    assert!(list.iter().enumerate().all(|(index, [_, value])| *value == 2 * index));
    let stats = manager.stats();
    println!("{} device faults, {} host faults", stats.faults, stats.host_faults);
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
