//! The kernels of `um-pack`, which um launches itself. The setting `packing` offers them.

use um_pack::kernels::{Batch, Job, Kernel, THREADS};
use um_pack::{TILE_BYTES, directory_bytes};

use super::State;
use super::kernel::{Fault, Launch};

impl State {
    pub(super) fn add_packing_kernels(&mut self) {
        for kernel in Kernel::ALL {
            let name = kernel.name().to_str().expect("the names are ASCII");
            let bytes =
                if kernel == Kernel::Unpack { size_of::<Batch>() } else { size_of::<Job>() };
            self.add_kernel(name, &[bytes], Box::new(move |launch| run(kernel, launch)));
        }
    }
}

pub(super) fn has(name: &str) -> bool {
    Kernel::ALL.iter().any(|kernel| kernel.name().to_bytes() == name.as_bytes())
}

/// Where a kernel of these will store a size, if it is one that does.
pub(super) fn size_address(launch: &Launch) -> Option<u64> {
    let stores = |kernel: &Kernel| kernel.name().to_bytes() == launch.name().as_bytes();
    [Kernel::Sample, Kernel::Pack].iter().any(stores).then(|| launch.param::<Job>(0).size)
}

/// Reads or writes the first bytes of the packed page, a piece at a time.
fn each_part(
    job: &Job,
    mut bytes: &mut [u8],
    visit: impl Fn(u64, &mut [u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    for (address, length) in job.each_piece() {
        let part = bytes.split_off_mut(..length.min(bytes.len())).expect("it is that long");
        if !part.is_empty() {
            visit(address, part)?;
        }
    }
    assert!(bytes.is_empty(), "the packed page runs past its pieces");
    Ok(())
}

fn run(kernel: Kernel, launch: &Launch) -> Result<(), Fault> {
    let (jobs, blocks) = if kernel == Kernel::Unpack {
        let batch: Batch = launch.param(0);
        (batch.jobs().to_vec(), batch.blocks())
    } else {
        let job: Job = launch.param(0);
        (vec![job], kernel.blocks(&job))
    };
    assert_eq!((launch.grid, launch.block), ([blocks, 1, 1], [THREADS, 1, 1]));
    jobs.into_iter().try_for_each(|job| run_job(kernel, job, launch))
}

fn run_job(kernel: Kernel, job: Job, launch: &Launch) -> Result<(), Fault> {
    let page_bytes = job.tiles as usize * TILE_BYTES;
    let directory = directory_bytes(page_bytes);
    assert!(
        job.each_piece()
            .all(|(address, length)| (job.plain | address | length as u64).is_multiple_of(16))
    );
    assert!(kernel == Kernel::Sample || job.ends[0] as usize >= directory);
    let plain = || launch.read::<u8>(job.plain, page_bytes);
    match kernel {
        Kernel::Sample => launch.write(job.size, &[um_pack::estimate(&plain()?) as u32]),
        Kernel::Measure => launch.write(job.pieces[0], &um_pack::pack(&plain()?)[16..directory]),
        Kernel::Pack => {
            let mut packed = um_pack::pack(&plain()?);
            let measured = launch.read::<u8>(job.pieces[0], directory - 16)?;
            assert!(
                measured == packed[16..directory],
                "the page has changed since it was measured"
            );
            each_part(&job, &mut packed, |address, part| launch.write(address, part))?;
            launch.write(job.size, &[packed.len() as u32])
        }
        Kernel::Unpack => {
            let [.., size, _] = launch.read::<[u32; 4]>(job.pieces[0], 1)?[0];
            let mut packed = vec![0; um_pack::most_bytes(page_bytes).min(size as usize)];
            each_part(&job, &mut packed, |address, part| launch.read_into(address, part))?;
            let mut out = vec![0; (job.end - job.start) as usize];
            um_pack::unpack(&packed, job.start as usize, &mut out).expect("a whole packed page");
            launch.write(job.plain + u64::from(job.start), &out)
        }
    }
}
