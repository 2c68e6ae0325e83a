//! The engine tells a policy of each page's origin, of writes, and of dirty pages.

use std::sync::mpsc::{Receiver, Sender, channel};

use um_core::backend::{Fault, RegionId, Span};
use um_core::engine::{Engine, Input, RegionKind, Settings, Unlimited};
use um_core::policy::{Origin, Page, Policy};
use um_core::{Access, Advice, Device, Location, prefetch};

const PAGE: u64 = 4096;
const REGION: RegionId = RegionId(1);
const DEVICE: Location = Location::Device(Device(0));

/// A FIFO that reports its calls, with each page as a letter.
struct Listener(Sender<String>, Vec<Page>);

impl Listener {
    fn say(&self, page: Page, call: &str) {
        self.0.send(format!("{} {call}", char::from(b'a' + page.index() as u8))).unwrap();
    }
}

impl Policy for Listener {
    fn locate(&mut self, page: Page, origin: Origin) {
        let buffer = (origin.buffer - pages(0, 0).start) / PAGE;
        self.say(page, &format!("at {buffer}+{}", origin.offset));
    }

    fn will_write(&mut self, page: Page) {
        self.say(page, "write");
    }

    fn mark_dirty(&mut self, page: Page, dirty: bool) {
        self.say(page, if dirty { "dirty" } else { "clean" });
    }

    fn hit(&mut self, page: Page) {
        self.say(page, "hit");
    }

    fn insert(&mut self, page: Page) {
        self.say(page, "in");
        self.1.push(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.1.iter().copied().find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        self.say(page, "out");
        self.1.retain(|other| *other != page);
    }
}

fn pages(first: u64, count: u64) -> Span {
    REGION.span(first * PAGE, count * PAGE)
}

/// A device of two frames.
struct Rig(Engine, Receiver<String>);

impl Rig {
    fn new() -> Self {
        let (sender, heard) = channel();
        let listener = || Box::new(Listener(sender.clone(), Vec::new())) as Box<dyn Policy>;
        let advisers = || Ok((listener(), prefetch::by_name("none")?));
        let mut rig = Self(Engine::new(Settings::new(PAGE, 2 * PAGE), advisers).unwrap(), heard);
        rig.apply(Input::Reserve { region: REGION, bytes: 64 * PAGE, kind: RegionKind::Paged });
        rig
    }

    fn apply(&mut self, input: Input) -> String {
        self.0.apply(&input, &mut Unlimited).unwrap();
        Vec::from_iter(self.1.try_iter()).join(", ")
    }

    fn open(&mut self, at: Location, ranges: &[(Span, Access)]) -> String {
        self.apply(Input::Open { ticket: 0, at, ranges: ranges.into() })
            + &self.apply(Input::Close(0))
    }
}

#[test]
fn a_page_is_located_once_in_each_buffer_that_has_it() {
    let mut rig = Rig::new();
    let read = |rig: &mut Rig, page| rig.open(DEVICE, &[(pages(page, 1), Access::Read)]);
    rig.apply(Input::Allocate(pages(0, 4)));
    rig.apply(Input::Allocate(pages(4, 4)));
    assert_eq!(read(&mut rig, 3), "a at 0+3, a in");
    assert_eq!(read(&mut rig, 6), "b at 4+2, b in");
    assert_eq!(rig.apply(Input::Prefetch(pages(4, 1), DEVICE)), "c at 4+0, a out, c in");
    assert_eq!(read(&mut rig, 3), "b out, a in");
    rig.apply(Input::Free { span: pages(4, 4), vacant: pages(4, 60) });
    rig.apply(Input::Allocate(pages(5, 4)));
    assert!(read(&mut rig, 6).starts_with("b at 5+1, "));
}

#[test]
fn writes_come_before_their_requests_and_dirt_after() {
    let mut rig = Rig::new();
    let page = pages(0, 1);
    let [front, back] = [0, 2048].map(|offset| REGION.span(offset, 2048));
    let both = [(front, Access::Read), (back, Access::Write)];
    assert_eq!(rig.open(DEVICE, &both), "a at 0+0, a write, a in, a dirty");
    assert_eq!(rig.open(DEVICE, &[(page, Access::Read)]), "a hit");
    assert_eq!(rig.open(DEVICE, &[(page, Access::Write)]), "a write, a hit");
    // The host's reading copies the bytes back. It takes two reads to get them all.
    assert_eq!(rig.open(Location::Host, &[(front, Access::Read)]), "");
    assert_eq!(rig.open(Location::Host, &[(back, Access::Read)]), "a clean");
    let fault = Fault { address: page.start, by: DEVICE, write: true, window: false };
    assert_eq!(rig.apply(Input::Fault(fault)), "a write, a hit, a dirty");
    assert_eq!(rig.apply(Input::Advise(page, Advice::Pin(Device(0)), true)), "a out");
    assert_eq!(rig.apply(Input::Advise(page, Advice::Pin(Device(0)), false)), "a in, a dirty");
}
