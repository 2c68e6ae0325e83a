//! The default prefetcher: the learned order while it proves right, else strides, else runs.

use super::order::{LONGEST_LOG, Order};
use super::sequential::Sequential;
use super::stride::Stride;
use super::{Lookahead, Prefetcher, expect_all};

/// A right guess earns 1 and a wrong one costs this, so the order must be right four times in five.
const PENALTY: i32 = 4;
const LEAST_TRUST: i32 = -3;
const MOST_TRUST: i32 = 16;

pub(super) struct Learned {
    order: Order<u64>,
    stride: Stride,
    sequential: Sequential,
    /// The order is followed while this is above 0.
    trust: i32,
    /// Whether the order has guessed in this lease. Only its first guess earns trust: the other
    /// pages of a lease follow from the first even when the leases come at random.
    guessed: bool,
}

impl Default for Learned {
    fn default() -> Self {
        Self {
            order: Order::new(LONGEST_LOG),
            stride: Stride::default(),
            sequential: Sequential::new(4),
            trust: 0,
            guessed: false,
        }
    }
}

impl Prefetcher for Learned {
    fn observe(&mut self, page: u64, missed: bool) {
        self.stride.observe(page, missed);
        self.sequential.observe(page, missed);
        // Whether two leases share a boundary page does not change the order.
        if self.order.latest() != Some(page)
            && let Some(right) = self.order.observe(page)
        {
            let change = if right { i32::from(!self.guessed) } else { -PENALTY };
            self.trust = (self.trust + change).clamp(LEAST_TRUST, MOST_TRUST);
            self.guessed = true;
        }
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        self.guessed = false;
        if self.trust > 0 && self.order.period().is_some() {
            expect_all(ahead, self.order.upcoming());
        } else if self.stride.lanes().is_some() {
            self.stride.predict(ahead);
        } else {
            self.stride.end_lease();
            return self.sequential.predict(ahead);
        }
        self.stride.end_lease();
        self.sequential.end_lease();
    }
}
