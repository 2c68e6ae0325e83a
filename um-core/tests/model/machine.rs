//! A machine that runs the engine's steps on plain vectors, and checks each against its contract.

use std::collections::HashMap;

use um_core::backend::{Backing, DiskStep, Frame, Locations, Span, Step, Transfer};
use um_core::engine::Supply;
use um_core::{Device, Error, ErrorKind, Location, Result};

pub const PAGE: u64 = 32;
const POISON: u8 = 0xA5;

#[derive(Default)]
pub struct Machine {
    pub host: HashMap<u64, Vec<u8>>,
    commits: HashMap<u64, u32>,
    frames: HashMap<u32, (Frame, Vec<u8>)>,
    windows: HashMap<(Device, u64), Backing>,
    pub exposed: HashMap<u64, (Backing, Locations, bool)>,
    /// The request for memory to refuse, counting down, and how.
    pub refuse: Option<(u8, ErrorKind)>,
    pub peer_copies: bool,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    pub codec: crate::packing::Codec,
    /// The spill file and the writable file, by address.
    pub disk: HashMap<u64, u8>,
    /// Whether each page's last read or write succeeded.
    pub outcomes: HashMap<u64, bool>,
    /// A bit for each coming read or write that fails, round and round.
    pub disk_failures: u32,
    /// Whether every write fails.
    pub only_reads: bool,
}

impl Machine {
    pub fn frames_on(&self, device: Device) -> u64 {
        self.frames.values().filter(|(frame, _)| frame.device == device && !frame.staged).count()
            as u64
    }

    pub fn pages_on_host(&self) -> u64 {
        (self.commits.len() + self.frames.values().filter(|(frame, _)| frame.staged).count()) as u64
    }

    /// One that fails leaves rubbish where it should have written.
    fn transfer(&mut self, Transfer { page, parts }: &Transfer, writes: bool) {
        self.disk_failures = self.disk_failures.rotate_right(1);
        let succeeds = self.disk_failures & 1 == 0 && !(writes && self.only_reads);
        self.outcomes.insert(page.start, succeeds);
        if writes && page.region() != crate::WRITABLE {
            self.disk.retain(|address, _| address / PAGE != page.start / PAGE);
        }
        for address in parts.iter().flat_map(|part| part.start..part.end) {
            if writes {
                let byte = *self.byte(Location::Host, address);
                self.disk.insert(address, if succeeds { byte } else { POISON });
            } else {
                let byte = self.disk[&address];
                *self.byte(Location::Host, address) = if succeeds { byte } else { POISON };
            }
        }
    }

    pub fn is_mapped(&self, device: Device, address: u64) -> bool {
        self.windows.contains_key(&(device, address / PAGE))
    }

    pub fn holds_nothing(&self) -> bool {
        self.windows.is_empty()
            && self.commits.is_empty()
            && self.disk.keys().all(|address| address >> 44 == u64::from(crate::WRITABLE.0))
            && self.exposed.is_empty()
            && self.frames.values().all(|(frame, _)| !frame.staged)
    }

    pub fn byte_in(&mut self, backing: Backing, address: u64) -> &mut u8 {
        let page = match backing {
            Backing::Host => {
                self.host.get_mut(&(address / PAGE)).expect("the host page is committed")
            }
            Backing::Frame(frame) => {
                &mut self.frames.get_mut(&frame.id).expect("the frame exists").1
            }
        };
        &mut page[(address % PAGE) as usize]
    }

    pub fn backing(&self, at: Location, address: u64) -> Backing {
        match at {
            Location::Host => Backing::Host,
            Location::Device(device) => self.windows[&(device, address / PAGE)],
        }
    }

    /// The byte as a view or a leased kernel sees it.
    pub fn byte(&mut self, at: Location, address: u64) -> &mut u8 {
        self.byte_in(self.backing(at, address), address)
    }

    /// Whether a step's end is real device memory. It must not be a page in place.
    pub fn on_card(&self, at: Location, address: u64) -> bool {
        match self.backing(at, address) {
            Backing::Frame(frame) => !frame.staged,
            Backing::Host => {
                assert_eq!(at, Location::Host, "a step went through a mapping in place");
                false
            }
        }
    }

    pub fn run(&mut self, step: Step) {
        let pages = |span: Span| {
            assert!(span.start.is_multiple_of(PAGE) && span.end.is_multiple_of(PAGE), "{step:?}");
            span.start / PAGE..span.end / PAGE
        };
        match step {
            Step::Map { device, span, ref backing } => {
                assert_eq!(backing.len(), pages(span).count());
                for (page, &backing) in pages(span).zip(backing) {
                    self.byte_in(backing, page * PAGE);
                    assert!(
                        backing == Backing::Host
                            || self.windows.values().all(|used| *used != backing)
                    );
                    assert_eq!(self.windows.insert((device, page), backing), None);
                }
            }
            Step::Unmap { device, span, ref backing } => {
                for (page, &backing) in pages(span).zip(backing) {
                    assert_eq!(self.windows.remove(&(device, page)), Some(backing));
                    if let Backing::Frame(frame) = backing {
                        assert!(self.exposed.values().all(|shown| shown.0 != backing));
                        self.frames.get_mut(&frame.id).unwrap().1.fill(POISON);
                    }
                }
            }
            Step::Copy { span, from, to } => {
                assert!(self.peer_copies || from == Location::Host || to == Location::Host);
                for address in span.start..span.end {
                    let ends = (self.on_card(from, address), self.on_card(to, address));
                    self.bytes_to_device += u64::from(ends == (false, true));
                    self.bytes_to_host += u64::from(ends == (true, false));
                    *self.byte(to, address) = *self.byte(from, address);
                }
            }
            Step::Zero { span, at } => {
                for address in span.start..span.end {
                    self.on_card(at, address);
                    *self.byte(at, address) = 0;
                }
            }
            Step::Packing(step) => self.run_packing(*step),
            Step::Discard { .. } => unreachable!("this machine is not coherent"),
            Step::Regrant { device, span, .. } => assert!(self.is_mapped(device, span.start)),
            Step::Expose { span, backing, to, writable } => {
                self.exposed.insert(pages(span).start, (backing, to, writable));
            }
            Step::Conceal { span } => self.exposed.retain(|page, _| !pages(span).contains(page)),
            Step::DestroyFrame(frame) => {
                assert!(self.windows.values().all(|used| *used != Backing::Frame(frame)));
                assert_eq!(self.frames.remove(&frame.id).map(|(made, _)| made), Some(frame));
            }
            Step::Disk(DiskStep::Write(ref transfer)) => self.transfer(transfer, true),
            Step::Disk(DiskStep::Read(ref transfer)) => self.transfer(transfer, false),
            Step::Disk(DiskStep::Free(page)) => {
                self.disk.retain(|address, _| address / PAGE != page.start / PAGE)
            }
            Step::ReleaseHost(span) => {
                let page = pages(span).start;
                *self.commits.get_mut(&page).unwrap() -= 1;
                if self.commits[&page] == 0 {
                    assert!(
                        self.windows
                            .iter()
                            .all(|(at, used)| at.1 != page || *used != Backing::Host)
                    );
                    self.commits.remove(&page);
                    self.host.remove(&page);
                } else {
                    self.host.insert(page, vec![POISON; PAGE as usize]);
                }
            }
        }
    }

    fn answer(&mut self, on_device: bool) -> Result<()> {
        match self.refuse.take() {
            Some((0, ErrorKind::OutOfDeviceMemory)) if !on_device => {
                Err(Error::new(ErrorKind::OutOfHostMemory, "refused"))
            }
            Some((0, kind)) => Err(Error::new(kind, "refused")),
            later => {
                self.refuse = later.map(|(count, kind)| (count - 1, kind));
                Ok(())
            }
        }
    }
}

impl Supply for Machine {
    fn frame(&mut self, frame: Frame) -> Result<()> {
        self.answer(!frame.staged)?;
        assert!(self.frames.insert(frame.id, (frame, vec![POISON; PAGE as usize])).is_none());
        Ok(())
    }

    fn host_page(&mut self, page: Span) -> Result<()> {
        self.answer(false)?;
        *self.commits.entry(page.start / PAGE).or_default() += 1;
        self.host.entry(page.start / PAGE).or_insert_with(|| vec![POISON; PAGE as usize]);
        Ok(())
    }
}
