//! Tests of the built-in policies and prefetchers, through their public traits.

mod auto;
mod classic;
mod contract;
mod prefetchers;
mod workloads;
