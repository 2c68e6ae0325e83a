//! Every policy keeps to the trait's contract under every call order that the engine may use.

use std::cell::Cell;
use std::collections::BTreeSet;

use um_core::policy::{self, Page, Policy, Setting};

use crate::workloads::Rng;

struct Device {
    name: &'static str,
    policy: Box<dyn Policy>,
    resident: BTreeSet<Page>,
    setting: Setting,
    victims: Vec<Page>,
}

impl Device {
    fn new(name: &'static str, setting: Setting) -> Self {
        let mut policy = policy::by_name(name).unwrap();
        policy.configure(setting);
        Self { name, policy, resident: BTreeSet::new(), setting, victims: Vec::new() }
    }

    /// Evicts down to `pages`, through a filter that rejects about `strictness` pages in four.
    fn shrink_to(&mut self, pages: usize, strictness: usize, salt: usize) -> bool {
        while self.resident.len() > pages {
            let evictable = |page: Page| {
                assert!(self.resident.contains(&page), "{} asked about an absent page", self.name);
                (page.index() * 7 / 3 + salt) % 4 >= strictness
            };
            let Some(victim) = self.policy.victim(&evictable) else {
                assert!(
                    !self.resident.iter().any(|&page| evictable(page)),
                    "{} gave up",
                    self.name
                );
                return false;
            };
            assert!(evictable(victim), "{} named a rejected page", self.name);
            self.victims.push(victim);
            self.remove(victim);
        }
        true
    }

    fn remove(&mut self, page: Page) {
        if self.resident.remove(&page) {
            self.policy.remove(page);
        }
    }

    /// Requests or prefetches a page.
    fn fetch(&mut self, page: Page, prefetch: bool, rng: &mut Rng) {
        match (self.resident.contains(&page), prefetch) {
            (true, true) => return,
            (true, false) => return self.policy.hit(page),
            (false, true) => {}
            (false, false) => self.policy.miss(page),
        }
        let room = self.setting.capacity - 1;
        if self.shrink_to(room, rng.below(5) as usize, rng.below(4) as usize)
            || rng.below(2) == 0 && self.shrink_to(room, 0, 0)
        {
            if prefetch {
                self.policy.prefetched(page)
            } else {
                self.policy.insert(page)
            }
            self.resident.insert(page);
        }
    }
}

fn victims_under_stress(name: &'static str, capacity: usize, steps: u32, seed: u64) -> Vec<Page> {
    let rng = &mut Rng(capacity as u64);
    let mut setting = Setting::new(capacity);
    (setting.depth, setting.seed) = (capacity % 3, seed);
    let mut device = Device::new(name, setting);
    let pages = capacity as u32 * 3 / 2 + 2;
    for step in 0..steps {
        let any = Page::new(rng.below(pages));
        // Stretches of a pure cycle let the forecast lock on to it.
        let pure = step % (6 * pages) < 3 * pages;
        match rng.below(if pure { 200 } else { 16 }) {
            0 => device.remove(any),
            1 => {
                device.remove(any);
                device.policy.forget(any);
            }
            2 => {
                device.setting.capacity =
                    (capacity + rng.below(5) as usize).saturating_sub(2).max(1);
                device.policy.configure(device.setting);
                assert!(device.shrink_to(device.setting.capacity, 0, 0));
            }
            3 | 4 => device.fetch(any, true, rng),
            14 if device.resident.contains(&any) => device.policy.mark_dirty(any, step % 3 > 0),
            5..14 if !pure => device.fetch(any, false, rng),
            _ => {}
        }
        device.fetch(Page::new(step % pages), false, rng);
    }
    assert!(device.shrink_to(0, 0, 0));
    assert_eq!(device.policy.victim(&|_| true), None, "{name}");
    device.victims
}

#[test]
fn victims_are_right_at_every_small_capacity() {
    let extremes = [
        "s3fifo:small=0:ghost=0",
        "s3fifo:small=1:hits=3",
        "lirs:hir=1",
        "2q:in=0:out=100",
        "wtinylfu:window=0:protected=1:sample=0",
        "cflru:window=1",
    ];
    for name in policy::names().chain(extremes) {
        for capacity in 1..=100 {
            let victims = victims_under_stress(name, capacity, 100 + 10 * capacity as u32, 0);
            assert!(victims.len() > capacity, "{name} at {capacity}");
        }
    }
}

#[test]
fn equal_calls_give_equal_victims() {
    for name in policy::names() {
        let run = |seed| victims_under_stress(name, 20, 1000, seed);
        assert_eq!(run(1), run(1), "{name}");
        assert_eq!(run(1) != run(2), name == "random", "{name}");
    }
}

#[test]
fn a_victim_costs_about_the_pages_rejected() {
    const CAPACITY: u32 = 2000;
    for (name, depth) in policy::names().flat_map(|name| [(name, 0), (name, 4)]) {
        let mut setting = Setting::new(CAPACITY as usize);
        setting.depth = depth;
        let mut policy = Device::new(name, setting).policy;
        for page in (0..2 * CAPACITY).map(Page::new) {
            if page.index() >= CAPACITY as usize {
                let asked = Cell::new(0);
                let victim = policy.victim(&|other| {
                    asked.set(asked.get() + 1);
                    (4..page.index() - 4).contains(&other.index())
                });
                assert!(asked.get() <= 32, "{name} looked at {} pages", asked.get());
                policy.remove(victim.unwrap());
            }
            policy.insert(page);
        }
    }
}

#[test]
fn the_capacity_may_jump_to_any_size() {
    let rng = &mut Rng(3);
    for name in policy::names() {
        let mut device = Device::new(name, Setting::new(usize::MAX));
        for (capacity, depth) in [(usize::MAX, 0), (1, 0), (5000, 4), (3, 0), (40, usize::MAX)] {
            (device.setting.capacity, device.setting.depth) = (capacity, depth);
            device.policy.configure(device.setting);
            assert!(device.shrink_to(capacity, 0, 0));
            (0..300).for_each(|_| device.fetch(Page::new(rng.below(100)), false, rng));
            assert!(!device.resident.is_empty());
        }
    }
}

#[test]
fn names_ignore_case_and_unknown_ones_list_the_choices() {
    assert!(policy::by_name(" S3Fifo ").is_ok());
    let message = policy::by_name("lur").err().unwrap().to_string();
    assert!(message.contains("\"lur\"") && message.contains("lru"), "{message}");
}
