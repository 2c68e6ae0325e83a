//! The steps that the engine has issued and nobody has collected, adjacent ones merged.

use crate::backend::Step;

/// Merging stops here, so that the first bytes of a long run do not wait for the last.
pub(super) const MERGE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Outbox {
    steps: Vec<Step>,
    /// Steps before this index belong to earlier inputs and take no more pages.
    sealed: usize,
    issued: u64,
}

impl Outbox {
    /// Adds a step. Returns how many steps must have run for it to have run.
    pub fn push(&mut self, step: Step) -> u64 {
        if !self.steps[self.sealed..].last_mut().is_some_and(|last| merge(last, &step)) {
            self.steps.push(step);
            self.issued += 1;
        }
        self.issued
    }

    pub fn seal(&mut self) {
        self.sealed = self.steps.len();
    }

    pub fn drain(&mut self) -> std::vec::Drain<'_, Step> {
        self.sealed = 0;
        self.steps.drain(..)
    }
}

fn merge(last: &mut Step, next: &Step) -> bool {
    use Step::*;
    let (span, more, backings) = match (last, next) {
        (Copy { span, from, to }, Copy { span: more, from: f, to: t }) if from == f && to == t => {
            (span, more, None)
        }
        (Zero { span, at }, Zero { span: more, at: a }) if at == a => (span, more, None),
        (Conceal { span }, Conceal { span: more }) | (Discard { span }, Discard { span: more }) => {
            (span, more, None)
        }
        (Map { device, span, backing }, Map { device: d, span: more, backing: b })
        | (Unmap { device, span, backing }, Unmap { device: d, span: more, backing: b })
            if device == d =>
        {
            (span, more, Some((backing, b)))
        }
        _ => return false,
    };
    if span.end != more.start || span.len() + more.len() > MERGE_BYTES {
        return false;
    }
    span.end = more.end;
    if let Some((backing, more)) = backings {
        backing.extend(more);
    }
    true
}
