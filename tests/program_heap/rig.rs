//! A program on the stand-in driver whose kernels check every block that they are given.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use um::cuda::cudarc::driver::result;
use um::{Backend, Builder, Manager, Stream};
use um_core::program::{Block, Heap, Use};
use um_standin::Session;

pub const PAGE: u64 = 64 << 10;
/// A kernel uses one word in this many bytes.
const STRIDE: usize = 8 << 10;

static WRONG_WORDS: AtomicU64 = AtomicU64::new(0);

pub fn driver(settings: &str) -> Session {
    let session = um_standin::session(settings);
    WRONG_WORDS.store(0, SeqCst);
    // It checks that the words are `old` and sets them to `new`. A zero leaves that part out.
    um_standin::register_kernel("exchange", &[8, 8, 8, 8], |launch| {
        let [first, bytes, old, new]: [u64; 4] = [0, 1, 2, 3].map(|index| launch.param(index));
        for address in (first..first + bytes).step_by(STRIDE).chain([first + bytes - 16]) {
            if old != 0 && launch.read::<u64>(address, 1)? != [old] {
                WRONG_WORDS.fetch_add(1, SeqCst);
            }
            if new != 0 {
                launch.write(address, &[new])?;
            }
        }
        Ok(())
    });
    session
}

pub fn builder(backend: Backend, frames: u64) -> Builder {
    Builder::new().backend(backend).page_size(PAGE).budget(frames * PAGE)
}

/// A block, and what its words should be: 0 until it is written.
pub struct Tensor {
    pub block: Block,
    value: u64,
}

pub struct Program {
    pub heap: Heap,
    pub stream: Stream,
    pub manager: Manager,
    writes: u64,
}

impl Program {
    pub fn new(builder: Builder) -> Self {
        let manager = builder.build().unwrap();
        let (heap, stream) = (Heap::new(&manager).unwrap(), manager.stream().unwrap());
        Self { heap, stream, manager, writes: 0 }
    }

    pub fn try_alloc(&self, bytes: u64) -> um::Result<Tensor> {
        Ok(Tensor { block: self.heap.alloc(bytes, || self.manager.synchronize())?, value: 0 })
    }

    /// A block that a kernel has written.
    pub fn filled(&mut self, bytes: u64) -> Tensor {
        let mut tensor = self.try_alloc(bytes).unwrap();
        self.run(0, &mut [(&mut tensor, Use::Write)]);
        tensor
    }

    pub fn free(&self, tensor: Tensor) {
        self.heap.free(tensor.block).unwrap();
    }

    /// One launch, which is reported only if the heap pages.
    pub fn run(&mut self, key: u64, tensors: &mut [(&mut Tensor, Use)]) {
        let uses: Vec<_> = tensors.iter().map(|(tensor, how)| (tensor.range(), *how)).collect();
        let launch = self.heap.is_paging().then(|| self.heap.launch(key, &uses, &self.stream));
        let launch = launch.transpose().unwrap();
        for (tensor, how) in tensors {
            self.writes += 1;
            let old = if *how == Use::Replace { 0 } else { tensor.value };
            let new = if *how == Use::Read { 0 } else { self.writes };
            self.queue(tensor.block, old, new);
            tensor.value = new.max(tensor.value);
        }
        launch.into_iter().for_each(|launch| launch.end().unwrap());
    }

    /// Queues a check of a block, whatever the heap has been told.
    pub fn check_unreported(&self, tensor: &Tensor) {
        self.queue(tensor.block, tensor.value, 0);
    }

    fn queue(&self, block: Block, old: u64, new: u64) {
        let stream = um::cuda::cudarc_stream(&self.stream).unwrap();
        stream.context().bind_to_thread().unwrap();
        let mut words = [self.heap.address() + block.offset, block.bytes, old, new];
        let params = &mut words.each_mut().map(|word| std::ptr::from_mut(word).cast());
        // SAFETY: the stand-in checks every access of the kernel, and keeps it after its module goes.
        unsafe {
            let module = result::module::load_data(c"".as_ptr().cast()).unwrap();
            let kernel = result::module::get_function(module, c"exchange".into()).unwrap();
            result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream.cu_stream(), params)
                .unwrap();
            result::module::unload(module).unwrap();
        }
    }

    /// A forward pass that keeps its activations, a backward pass that frees them, and an update.
    pub fn train(&mut self, weights: &mut [Tensor], activation_bytes: u64) {
        let mut activations = vec![self.filled(activation_bytes)];
        for weight in weights.iter_mut() {
            let mut output = self.try_alloc(activation_bytes).unwrap();
            let input = activations.last_mut().unwrap();
            self.run(1, &mut [(input, Use::Read), (weight, Use::Read), (&mut output, Use::Write)]);
            activations.push(output);
        }
        for weight in weights.iter_mut().rev() {
            let mut output = activations.pop().unwrap();
            let input = activations.last_mut().unwrap();
            self.run(2, &mut [(&mut output, Use::Read), (input, Use::Write), (weight, Use::Write)]);
            self.free(output);
        }
        activations.into_iter().for_each(|tensor| self.free(tensor));
    }

    pub fn finish(self, driver: &Session) {
        self.manager.synchronize().unwrap();
        assert_eq!(WRONG_WORDS.load(SeqCst), 0);
        drop(self);
        driver.assert_clean();
    }
}

impl Tensor {
    pub fn range(&self) -> std::ops::Range<u64> {
        self.block.offset..self.block.offset + self.block.bytes
    }
}
