//! The fault-driven simulator back end of um.
