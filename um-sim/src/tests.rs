//! Tests of the mechanism alone, with steps written by hand.

use std::cell::Cell;
use std::ops::Range;
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use um_core::backend::{
    Addresses, Backend, Backing, Fault, FaultHandler, Frame, Home, Locations, Quota, RegionId,
    Setup, Span, Step,
};
use um_core::{Device, ErrorKind, Location, Result};

use crate::store::Store;
use crate::sys::{Protection, Reservation};
use crate::table::{Mapping, Table};
use crate::{SimBackend, SimOptions, launch};

const PAGE: usize = 64 << 10;
const REGION: RegionId = RegionId(3);
const DEVICE: Device = Device(0);
const ON_DEVICE: Location = Location::Device(DEVICE);

thread_local! {
    /// How many system calls of this thread succeed before one fails, and its error.
    static FAILURE: Cell<Option<(u32, i32)>> = const { Cell::new(None) };
}

pub(crate) fn call_fails() -> bool {
    let Some((left, code)) = FAILURE.get() else { return false };
    FAILURE.set(left.checked_sub(1).map(|left| (left, code)));
    if left == 0 {
        nix::errno::Errno::set_raw(code);
    }
    left == 0
}

type Script = Box<dyn Fn(&Rig, Fault) -> Result<()> + Send + Sync>;

/// A back end whose faults run a script.
struct Rig {
    backend: SimBackend,
    addresses: OnceLock<Addresses>,
    script: Script,
    /// The turn to execute, as the manager has one.
    turn: Mutex<()>,
    faults: Mutex<Vec<Fault>>,
}

impl FaultHandler for Rig {
    fn fault(&self, fault: Fault) -> Result<()> {
        self.faults.lock().push(fault);
        let _turn = self.turn.lock();
        (self.script)(self, fault)
    }
}

impl Rig {
    fn bare(script: impl Fn(&Rig, Fault) -> Result<()> + Send + Sync + 'static) -> Arc<Self> {
        Arc::<Self>::new_cyclic(|rig| {
            let mut backend = SimBackend::new(SimOptions::default()).unwrap();
            let (page_bytes, pinned) = (PAGE as u64, Arc::new(Quota::new(0)));
            let faults = rig.clone();
            backend.start(Setup { page_bytes, pinned, synchronous: false, faults }).unwrap();
            let (addresses, turn, faults) = Default::default();
            Self { backend, addresses, script: Box::new(script), turn, faults }
        })
    }

    /// With a region of four pages and two frames.
    fn new(script: impl Fn(&Rig, Fault) -> Result<()> + Send + Sync + 'static) -> Arc<Self> {
        let rig = Self::bare(script);
        let addresses = rig.backend.reserve(REGION, 4 * PAGE as u64, Home::Pages).unwrap();
        rig.addresses.set(addresses).unwrap();
        (0..2).for_each(|id| rig.backend.create_frame(frame(id)).unwrap());
        rig
    }

    fn run(&self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.backend.execute(step, &[]).map(drop))
    }

    fn addresses(&self) -> &Addresses {
        self.addresses.get().unwrap()
    }
}

fn frame(id: u32) -> Frame {
    Frame { id, device: DEVICE, staged: false }
}

fn page(index: usize) -> Span {
    REGION.span((index * PAGE) as u64, PAGE as u64)
}

fn map(index: usize, id: u32) -> Step {
    Step::Map { device: DEVICE, span: page(index), backing: vec![Backing::Frame(frame(id))] }
}

fn unmap(index: usize, id: u32) -> Step {
    Step::Unmap { device: DEVICE, span: page(index), backing: vec![Backing::Frame(frame(id))] }
}

fn regrant(index: usize) -> Step {
    Step::Regrant { device: DEVICE, span: page(index), writable: true }
}

fn copy_in(index: usize) -> Step {
    Step::Copy { span: page(index), from: Location::Host, to: ON_DEVICE }
}

fn copy_out(index: usize) -> Step {
    Step::Copy { span: page(index), from: ON_DEVICE, to: Location::Host }
}

fn expose(index: usize, backing: Backing, to: Location) -> Step {
    Step::Expose { span: page(index), backing, to: Locations::only(to), writable: true }
}

fn read(address: u64) -> u64 {
    // SAFETY: tests pass addresses of a live region.
    unsafe { (address as *const u64).read_volatile() }
}

fn write(address: u64, value: u64) {
    // SAFETY: tests pass addresses of a live region.
    unsafe { (address as *mut u64).write_volatile(value) }
}

/// Retries `call` if it met the injected failure.
fn persist<T>(errors: &mut u32, call: impl Fn() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert!(matches!(error.kind(), ErrorKind::Driver | ErrorKind::OutOfHostMemory));
        assert!(error.to_string().starts_with("the simulator cannot"), "{error}");
        *errors += 1;
        call().unwrap()
    })
}

#[test]
fn each_system_call_can_fail_and_be_repeated() {
    for code in [libc::EIO, libc::ENOMEM] {
        let mut errors = 0;
        for calls in 0.. {
            let rig = Rig::bare(|_, fault| panic!("{fault:?} on a page that was granted"));
            let backend = &rig.backend;
            FAILURE.set(Some((calls, code)));
            let at = persist(&mut errors, || backend.reserve(REGION, PAGE as u64, Home::Pages));
            persist(&mut errors, || backend.create_frame(frame(0)));
            let mut run = |steps: &[Step]| {
                for step in steps {
                    persist(&mut errors, || backend.execute(step, &[]));
                }
            };
            run(&[Step::Zero { span: page(0), at: Location::Host }]);
            run(&[expose(0, Backing::Host, Location::Host)]);
            write(at.unified.unwrap(), 7);
            run(&[Step::Conceal { span: page(0) }, map(0, 0), copy_in(0)]);
            run(&[Step::ReleaseHost(page(0))]);
            write(at.windows[0], read(at.windows[0]) * 6);
            run(&[copy_out(0), unmap(0, 0), Step::DestroyFrame(frame(0))]);
            assert_eq!(read(at.host), 42, "call {calls} failed with {code}");
            if FAILURE.take().is_some() {
                break;
            }
        }
        assert!(errors >= 11, "only {errors} failures were reported");
    }
}

/// How many system calls that can fail the steps make.
fn calls_of(rig: &Rig, steps: &[Step]) -> u32 {
    FAILURE.set(Some((1000, 0)));
    rig.run(steps).unwrap();
    1000 - FAILURE.take().unwrap().0
}

#[test]
fn an_unmapped_page_faults_and_takes_one_call_to_get_its_frame_back() {
    let rig = Rig::new(|rig, _| rig.run(&[map(0, 1), copy_in(0), regrant(0)]));
    let at = rig.addresses().clone();
    write(at.host, 5);
    write(at.host + PAGE as u64, 6);
    rig.run(&[map(0, 0), unmap(0, 0), map(1, 0), unmap(1, 0)]).unwrap();
    assert_eq!(calls_of(&rig, &[map(0, 0), copy_in(0)]), 1);
    assert_eq!(calls_of(&rig, &[unmap(0, 0), map(1, 0), copy_in(1)]), 2);
    assert_eq!([read(at.windows[0]), read(at.windows[0] + PAGE as u64)], [5, 6]);
    assert_eq!(rig.faults.lock().len(), 1);
}

#[test]
fn few_unmapped_pages_keep_their_mappings_and_unused_ones_give_way() {
    let rig = Rig::bare(|_, fault| panic!("{fault:?}"));
    let window = rig.backend.reserve(REGION, 64 * PAGE as u64, Home::Pages).unwrap().windows[0];
    rig.backend.create_frame(frame(0)).unwrap();
    let visit = |index| [map(index, 0), unmap(index, 0)];
    rig.run(&(0..60).flat_map(visit).collect::<Vec<_>>()).unwrap();
    // Two pages, and the gaps around them.
    assert!(kernel_mappings(&(window as usize..window as usize + 64 * PAGE)) <= 5);
    rig.run(&[63; 20].map(visit).concat()).unwrap();
    assert_eq!(calls_of(&rig, &visit(63)), 2);
}

fn kernel_mappings(range: &Range<usize>) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let starts = maps.lines().map(|line| line.split('-').next().unwrap());
    starts.filter(|start| range.contains(&usize::from_str_radix(start, 16).unwrap())).count()
}

#[test]
fn the_table_counts_mappings_as_the_kernel_does() {
    let (addresses, store) = (Reservation::new(42 * PAGE).unwrap(), Store::new("test").unwrap());
    let extent = store.extend(48 * PAGE).unwrap();
    let start = addresses.start() + PAGE;
    let (mut table, mut seed) = (Table::new(PAGE).unwrap(), 1u64);
    let mut below = |limit: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % limit
    };
    for _ in 0..200 {
        let (first, count) = (below(36), 1 + below(4));
        let run = start + first * PAGE..start + (first + count) * PAGE;
        let memory = extent.memory.add((first + below(2)) * PAGE);
        match [None, Some(Protection::Read), Some(Protection::Write)][below(3)] {
            Some(protection) => table.map(run, Mapping { memory, protection, key: None }).unwrap(),
            None => table.unmap(run).unwrap(),
        }
        assert_eq!(table.splits(), kernel_mappings(&(start..start + 41 * PAGE)));
    }
}

#[test]
fn a_step_waits_for_its_kernel_when_nothing_faults() {
    let rig = Rig::new(|_, fault| panic!("{fault:?}"));
    let (window, stream) = (rig.addresses().windows[0], rig.backend.create_stream(DEVICE).unwrap());
    rig.run(&[map(0, 0)]).unwrap();
    launch(&stream, (), move |()| {
        std::thread::sleep(Duration::from_millis(20));
        write(window, 5);
    })
    .unwrap();
    rig.backend.execute(&copy_out(0), &[stream.queue().record().unwrap()]).unwrap();
    assert_eq!(read(rig.addresses().host), 5);
}

#[test]
fn a_step_overtakes_a_faulting_kernel_and_loses_none_of_its_writes() {
    let rig = Rig::new(|rig, fault| match fault.window {
        true => rig.run(&[regrant(0)]),
        false => rig.run(&[expose(1, Backing::Host, ON_DEVICE)]),
    });
    let (at, stream) = (rig.addresses().clone(), rig.backend.create_stream(DEVICE).unwrap());
    rig.run(&[map(0, 0)]).unwrap();
    let turn = rig.turn.lock();
    launch(&stream, (), move |()| {
        write(at.windows[0], 1);
        std::thread::sleep(Duration::from_millis(20));
        write(at.unified.unwrap() + PAGE as u64, 2);
        write(at.windows[0], 3);
    })
    .unwrap();
    // The kernel's fault needs the turn, which we hold while we wait for the kernel.
    rig.backend.execute(&copy_out(0), &[stream.queue().record().unwrap()]).unwrap();
    assert_eq!(read(rig.addresses().host), 1);
    drop(turn);
    stream.synchronize().unwrap();
    let faults: Vec<_> = rig.faults.lock().iter().map(|f| (f.address, f.by, f.window)).collect();
    assert_eq!(faults, [(page(1).start, ON_DEVICE, false), (page(0).start, ON_DEVICE, true)]);
}

#[test]
fn a_window_mapped_during_a_fault_stays_closed_until_it_is_filled() {
    let (mapped, hear) = channel();
    let rig = Rig::new(move |rig, fault| {
        if fault.window {
            return rig.run(&[regrant(0)]);
        }
        rig.run(&[map(0, 0)])?;
        mapped.send(()).unwrap();
        std::thread::sleep(Duration::from_millis(30));
        rig.run(&[copy_in(0), expose(1, Backing::Host, Location::Host)])
    });
    let at = rig.addresses().clone();
    write(at.host, 9);
    let reader = std::thread::spawn(move || hear.recv().map(|()| read(at.windows[0])));
    read(at.unified.unwrap() + PAGE as u64);
    assert_eq!(reader.join().unwrap(), Ok(9));
}

#[test]
fn wrong_steps_and_settings_are_errors() {
    let rig = Rig::new(|_, fault| panic!("{fault:?}"));
    let stranger = Step::Zero { span: RegionId(9).span(0, 8), at: Location::Host };
    let no_device = Step::Zero { span: page(0), at: Device(1).into() };
    for step in [map(4, 0), map(0, 7), copy_in(0), stranger, no_device] {
        assert_eq!(rig.run(&[step]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let managed = Home::Adopted(rig.addresses().unified.unwrap() as usize);
    let error = rig.backend.reserve(RegionId(4), 8, managed).unwrap_err();
    assert_eq!(error.to_string(), "cannot adopt memory that is already managed");
    for devices in [0, 15] {
        let error = SimBackend::new(SimOptions::default().devices(devices)).err().unwrap();
        assert_eq!(error.to_string(), format!("the simulator has 1 to 14 devices, not {devices}"));
    }
}
