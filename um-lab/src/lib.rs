//! Trace replay, cost model and reports for um.
