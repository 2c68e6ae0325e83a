//! Belady's verdicts, given as each gap closes.
//!
//! Keeping gaps in the order that they close, whenever a frame is free all the way through, keeps
//! as many as any choice can (Jain and Lin's OPTgen). Every gap runs up to the present, so a launch
//! that holds no more frames than a later one never matters again, and only a staircase is stored.

#[derive(Default)]
pub(super) struct Occupancy {
    /// Launches, each with the frames in use at it: more than at any later one.
    stairs: Vec<(u64, usize)>,
}

impl Occupancy {
    /// Adds a launch that uses this many pages.
    pub fn push(&mut self, launch: u64, pages: usize) {
        while self.stairs.pop_if(|(_, held)| *held <= pages).is_some() {}
        self.stairs.push((launch, pages));
    }

    /// Keeps as many of `pages` as fit in `frames` from launch `first` on, and returns how many.
    pub fn keep(&mut self, first: u64, pages: usize, frames: usize) -> usize {
        let from = self.stairs.partition_point(|(launch, _)| *launch < first);
        let Some(&(_, most)) = self.stairs.get(from) else { return pages };
        let kept = pages.min(frames.saturating_sub(most));
        if kept > 0 {
            self.stairs[from..].iter_mut().for_each(|(_, held)| *held += kept);
            let higher = self.stairs[..from].partition_point(|(_, held)| *held > most + kept);
            self.stairs.drain(higher..from);
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_as_many_as_beladys_policy_hits() {
        let mut state = 7u64;
        for frames in 1..9 {
            let requests: Vec<usize> = std::iter::repeat_with(|| {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                (state >> 33) as usize % 12
            })
            .take(200)
            .collect();
            let (mut occupancy, mut used, mut kept) = (Occupancy::default(), [None; 12], 0);
            let (mut resident, mut hits) = (Vec::new(), 0);
            for (now, &page) in requests.iter().enumerate() {
                if let Some(then) = used[page].replace(now as u64) {
                    kept += occupancy.keep(then + 1, 1, frames);
                }
                occupancy.push(now as u64, 1);

                if resident.contains(&page) {
                    hits += 1;
                    continue;
                }
                let next = |page: &usize| requests[now..].iter().take_while(|p| *p != page).count();
                resident.sort_by_key(next);
                resident.truncate(frames - 1);
                resident.push(page);
            }
            assert_eq!(kept, hits, "{frames} frames");
        }
    }
}
