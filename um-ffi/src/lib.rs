//! The C library of um.
