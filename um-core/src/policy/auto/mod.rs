//! The default policy.

mod forecast;
mod heap;
mod history;
mod pacer;

pub(super) use forecast::Forecast as Auto;
