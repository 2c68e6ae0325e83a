//! The experts by name, and sets of them.

/// The first [`VOTERS`] race each other. `Spread` races only `Forecast`, for the right to stand in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Expert {
    #[default]
    Forecast,
    Lru,
    Lirs,
    Odds,
    TinyLfu,
    S3Fifo,
    /// The forecast with its misses spread. It runs only at a depth above 0.
    Spread,
}

pub(super) const VOTERS: usize = 6;
pub(super) const EXPERTS: usize = VOTERS + 1;

impl Expert {
    pub const VOTERS: [Self; VOTERS] =
        [Self::Forecast, Self::Lru, Self::Lirs, Self::Odds, Self::TinyLfu, Self::S3Fifo];
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Experts(u8);

impl Experts {
    pub fn has(self, expert: Expert) -> bool {
        self.0 & 1 << expert as u8 != 0
    }

    pub fn with(self, expert: Expert, member: bool) -> Self {
        Self(self.0 & !(1 << expert as u8) | u8::from(member) << expert as u8)
    }

    /// The experts that are not among them.
    pub fn others(self) -> Self {
        Self(!self.0 % (1 << EXPERTS))
    }

    /// A bit for each voter among them.
    pub fn voters(self) -> usize {
        usize::from(self.0) % (1 << VOTERS)
    }
}
