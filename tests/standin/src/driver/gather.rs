//! The kernels of `um-cuda/kernels/gather.cu`. They are built in, because um launches them itself.

use super::State;
use super::kernel::{Fault, Launch};

const CARRIED: u64 = 1 << 63;
const THREADS: u64 = 256;

struct Gather<'a> {
    launch: &'a Launch,
    table: u64,
    carried: u64,
    to: u64,
    row_bytes: u64,
    unit: u64,
    picks: Vec<u64>,
    order: u64,
    starts: u64,
    buckets: usize,
    shift: u64,
}

impl<'a> Gather<'a> {
    fn of(launch: &'a Launch) -> Result<Self, Fault> {
        let [table, carried, to, row_bytes, unit, picks, count, order, starts, buckets, shift] =
            launch.param::<[u64; 11]>(0);
        assert_eq!(launch.block, [THREADS as u32, 1, 1]);
        let (picks, buckets) = (launch.read(picks, count as usize)?, buckets as usize);
        Ok(Self {
            launch,
            table,
            carried,
            to,
            row_bytes,
            unit,
            picks,
            order,
            starts,
            buckets,
            shift,
        })
    }

    /// Counts each pick in its bucket, last first, and gives the counts that they found.
    fn take_places(&self) -> Result<Vec<u32>, Fault> {
        assert!(u64::from(self.launch.grid[0]) * THREADS >= self.picks.len() as u64);
        let mut starts = self.launch.read::<u32>(self.starts, self.buckets)?;
        let mut places = vec![0; self.picks.len()];
        for (pick, place) in self.picks.iter().zip(&mut places).rev() {
            *place = starts[(pick >> self.shift) as usize];
            starts[(pick >> self.shift) as usize] += 1;
        }
        self.launch.write(self.starts, &starts).map(|()| places)
    }

    fn scan(&self) -> Result<(), Fault> {
        assert_eq!(self.launch.grid, [1; 3]);
        let sizes = self.launch.read::<u32>(self.starts, self.buckets)?.into_iter();
        let starts = sizes.scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
        self.launch.write(self.starts, &Vec::from_iter(starts))
    }

    fn place(&self) -> Result<(), Fault> {
        let mut order = vec![u32::MAX; self.picks.len()];
        self.take_places()?.into_iter().zip(0..).for_each(|(at, index)| order[at as usize] = index);
        self.launch.write(self.order, &order)
    }

    fn copy(&self) -> Result<(), Fault> {
        let order = match self.order {
            0 => (0..self.picks.len() as u32).collect(),
            at => self.launch.read::<u32>(at, self.picks.len())?,
        };
        for index in order {
            let pick = self.picks[index as usize];
            let rows = if pick & CARRIED == 0 { self.table } else { self.carried };
            let from = rows + (pick & !CARRIED) * self.row_bytes;
            let to = self.to + u64::from(index) * self.row_bytes;
            assert_eq!((from | to | self.row_bytes) % self.unit, 0, "a misaligned access");
            self.launch.write(to, &self.launch.read::<u8>(from, self.row_bytes as usize)?)?;
        }
        Ok(())
    }
}

pub(super) fn add_kernels(state: &mut State) {
    let mut add = |name: &str, run: fn(&Gather) -> Result<(), Fault>| {
        let body = Box::new(move |launch: &Launch| run(&Gather::of(launch)?));
        state.add_kernel(&format!("um_gather_{name}"), &[88], body);
    };
    add("count", |gather| gather.take_places().map(drop));
    add("scan", |gather| gather.scan());
    add("place", |gather| gather.place());
    add("copy", |gather| gather.copy());
}
