//! The CUDA back ends of um.
