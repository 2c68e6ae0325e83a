//! The kernels on a real card against the CPU codec, with their rates. See `docs/testing.md`.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig,
    PushKernelArg,
};
use um_pack::kernels::{Batch, Job, Kernel, PTX, THREADS};
use um_pack::samples::Kind;
use um_pack::{TILE_BYTES, directory_bytes, estimate, most_bytes, pack};

#[repr(transparent)]
struct Parameter<T>(T);

// SAFETY: it has the layout of the kernels' `Job` or `Batch`.
unsafe impl<T: bytemuck::Pod> DeviceRepr for Parameter<T> {}

struct Card {
    stream: Arc<CudaStream>,
    functions: [CudaFunction; 4],
}

impl Card {
    fn open() -> Self {
        let context = CudaContext::new(0).unwrap();
        let started = Instant::now();
        let module = context.load_module(PTX.to_str().unwrap().into()).unwrap();
        let functions = Kernel::ALL
            .map(|kernel| module.load_function(kernel.name().to_str().unwrap()).unwrap());
        println!("loading took {:?}", started.elapsed());
        Self { stream: context.new_stream().unwrap(), functions }
    }

    fn upload(&self, bytes: &[u8]) -> (CudaSlice<u8>, u64) {
        let memory = self.stream.clone_htod(bytes).unwrap();
        let address = memory.device_ptr(&self.stream).0;
        (memory, address)
    }

    fn download(&self, memory: &CudaSlice<u8>) -> Vec<u8> {
        let bytes = self.stream.clone_dtoh(memory).unwrap();
        self.stream.synchronize().unwrap();
        bytes
    }

    fn launch(&self, kernel: Kernel, blocks: u32, parameter: impl bytemuck::Pod) {
        let (grid_dim, block_dim) = ((blocks, 1, 1), (THREADS, 1, 1));
        let mut launch = self.stream.launch_builder(&self.functions[kernel as usize]);
        let shape = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
        // SAFETY: each job names live allocations of the sizes that it gives.
        unsafe { launch.arg(&Parameter(parameter)).launch(shape) }.unwrap();
    }

    fn run(&self, kernels: &[Kernel], jobs: &[Job]) {
        if kernels == [Kernel::Unpack] {
            let mut batch = Batch::default();
            jobs.iter().for_each(|job| batch.add(*job));
            return self.launch(Kernel::Unpack, batch.blocks(), batch);
        }
        for &job in jobs {
            kernels.iter().for_each(|&kernel| self.launch(kernel, kernel.blocks(&job), job));
        }
    }

    fn compare(&self, page: &[u8], seed: usize) {
        let packed = pack(page);
        let lengths = [directory_bytes(page.len()) + 16 * seed, 16, 400, most_bytes(page.len())];
        let pieces = lengths.map(|bytes| self.upload(&vec![0xA5; bytes]));
        let (plain, size) = (self.upload(page), self.upload(&[0; 4]));
        let mut job = Job { size: size.1, ..Job::new(plain.1, page.len() as u64) };
        pieces.iter().for_each(|(memory, address)| job.add_piece(*address, memory.len() as u64));

        self.run(&[Kernel::Sample], &[job]);
        assert_eq!(self.download(&size.0), (estimate(page) as u32).to_le_bytes());
        self.run(&[Kernel::Measure, Kernel::Pack], &[job]);
        assert_eq!(self.download(&size.0), (packed.len() as u32).to_le_bytes());
        let found = pieces.each_ref().map(|piece| self.download(&piece.0)).concat();
        let (used, rest) = found.split_at(packed.len());
        assert!(used == packed && rest.iter().all(|byte| *byte == 0xA5), "case {seed}");

        let (start, end) = (seed % 3 * page.len() / 7, page.len() - seed % 4 * page.len() / 11);
        let mut expected = vec![0xEE; page.len()];
        let target = self.upload(&expected);
        expected[start..end].copy_from_slice(&page[start..end]);
        let range = Job { plain: target.1, start: start as u32, end: end as u32, ..job };
        let cut = (start + (end - start) / 3) as u32;
        self.run(&[Kernel::Unpack], &[Job { end: cut, ..range }, Job { start: cut, ..range }]);
        assert!(self.download(&target.0) == expected, "case {seed}");
    }

    /// Works on more pages than the cache holds, four at a time as a chunk's lease does.
    fn print_rates(&self, kind: Kind, page: &[u8]) {
        let size = self.upload(&[0; 4]);
        let room = vec![0; most_bytes(page.len())];
        let pages: Vec<_> = (0..16).map(|_| (self.upload(page), self.upload(&room))).collect();
        let jobs = Vec::from_iter(pages.iter().map(|(plain, packed)| {
            let mut job = Job { size: size.1, ..Job::new(plain.1, page.len() as u64) };
            job.add_piece(packed.1, room.len() as u64);
            job
        }));
        print!("{kind:?} packs to {:.4}", pack(page).len() as f64 / page.len() as f64);
        let work = [&[Kernel::Sample][..], &[Kernel::Measure, Kernel::Pack], &[Kernel::Unpack]];
        for kernels in work {
            self.stream.synchronize().unwrap();
            let started = Instant::now();
            jobs.chunks(4).cycle().take(256 / 4).for_each(|jobs| self.run(kernels, jobs));
            self.stream.synchronize().unwrap();
            let each = started.elapsed() / 256;
            let rate = page.len() as f64 / each.as_secs_f64() / 1e9;
            print!("; {kernels:?} {each:.1?} a page, {rate:.0} GB/s");
        }
        println!();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernels_give_the_same_bytes_on_a_card() {
    let card = Card::open();
    for (seed, kind) in Kind::ALL.into_iter().enumerate() {
        let page = kind.generate(16 << 20, seed as u64);
        card.compare(&page, 12 * seed);
        card.print_rates(kind, &page);
    }
    for seed in 0..200 {
        card.compare(&Kind::Mixed.generate((1 + seed) * TILE_BYTES, seed as u64), seed);
    }
}
