//! Learns, for each class of page and each age, how many hits a frame would earn in a unit of time.
//!
//! Ages fall into bands that grow geometrically. A band's rate of return is the returns in it over
//! the time that pages have spent in it, those still waiting included. A page's worth is the best
//! ratio of hits to time over any stretch that it could be kept for (its Gittins index), so a page
//! of a loop is worth something long before it is due.

pub(super) const CLASSES: usize = 64;
const BANDS: usize = 32;
/// The first two bands together span this share of the capacity, in requests.
const FIRST_BANDS: f32 = 1.0 / 8.0;
/// The bits of an `f32` below its exponent and one more, which makes two bands to an octave.
const BAND_SHIFT: u32 = 22;
/// What was seen fades over this many capacities of requests, and this many requests more.
const MEMORY: (f32, f32) = (23.0, 3000.0);

/// Waits whose last part lies in one band, and the time of those parts.
#[derive(Clone, Copy, Default)]
struct Waits {
    count: f32,
    time: f32,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    /// Since the last census.
    ended: Waits,
    /// The time that the waits of the last census had spent here, which is in `time` already.
    counted: f32,
    returns: f32,
    time: f32,
}

pub(super) struct Table {
    cells: Box<[[Cell; BANDS]; CLASSES]>,
    worth: Box<[[f32; BANDS]; CLASSES]>,
    /// A bit for each class that has had a page.
    classes: u64,
    capacity: f32,
    scale: f32,
}

impl Default for Table {
    fn default() -> Self {
        let cells = Box::new([[Cell::default(); BANDS]; CLASSES]);
        Self {
            cells,
            worth: Box::new([[0.0; BANDS]; CLASSES]),
            classes: 0,
            capacity: 1.0,
            scale: 1.0,
        }
    }
}

impl Table {
    pub fn configure(&mut self, capacity: u32) {
        self.capacity = capacity as f32;
        self.scale = 1.0 / (FIRST_BANDS * self.capacity);
    }

    /// The band of an age, and the time spent in it. Ages are scaled so that the first begins at 1.
    #[inline]
    fn band(&self, age: u32) -> (usize, f32) {
        let scaled = age as f32 * self.scale + 1.0;
        let band = (((scaled.to_bits() - 1_f32.to_bits()) >> BAND_SHIFT) as usize).min(BANDS - 1);
        (band, scaled - start(band))
    }

    /// Never negative.
    #[inline]
    pub fn worth(&self, class: u8, age: u32) -> f32 {
        self.worth[usize::from(class) % CLASSES][self.band(age).0]
    }

    /// A page's wait ended, because it `returned` or was freed.
    #[inline]
    pub fn end_wait(&mut self, class: u8, age: u32, returned: bool) {
        let (band, time) = self.band(age);
        let cell = &mut self.cells[usize::from(class) % CLASSES][band];
        cell.ended = Waits { count: cell.ended.count + 1.0, time: cell.ended.time + time };
        cell.returns += f32::from(returned);
        self.classes |= 1 << class;
    }

    /// Takes the class and age of every page, `elapsed` requests after the last census, and works
    /// out each worth anew.
    pub fn census(&mut self, pages: impl Iterator<Item = (u8, u32)>, elapsed: u32) {
        let mut open = vec![[Waits::default(); BANDS]; CLASSES];
        for (class, age) in pages {
            let (band, time) = self.band(age);
            let waits = &mut open[usize::from(class)][band];
            *waits = Waits { count: waits.count + 1.0, time: waits.time + time };
            self.classes |= 1 << class;
        }
        let fade = 1.0 / (1.0 + elapsed as f32 / (MEMORY.0 * self.capacity + MEMORY.1));
        let classes = self.classes;
        let used = |class: &usize| classes >> class & 1 != 0;

        // One imagined return in each band stands for what has not been seen: for all pages together
        // after as long again as they have waited, and for a class at the rate of all together.
        let mut pooled: [(f32, f32); BANDS] =
            std::array::from_fn(|band| (1.0, start(band + 1) - 1.0));
        for class in (0..CLASSES).filter(used) {
            let (mut ended_later, mut open_later) = (0.0, 0.0);
            for (band, cell) in self.cells[class].iter_mut().enumerate().rev() {
                let (ended, open) = (std::mem::take(&mut cell.ended), open[class][band]);
                let open_time = open.time + open_later * width(band);
                cell.time +=
                    (ended.time + ended_later * width(band) + open_time - cell.counted).max(0.0);
                cell.counted = open_time;
                (ended_later, open_later) = (ended_later + ended.count, open_later + open.count);
                pooled[band] = (pooled[band].0 + cell.returns, pooled[band].1 + cell.time);
            }
        }
        let usual_wait = pooled.map(|(returns, time)| time / returns);
        let of_unused = worths(|band| 1.0 / usual_wait[band]);
        for (class, cells) in self.cells.iter_mut().enumerate() {
            if !used(&class) {
                self.worth[class] = of_unused;
                continue;
            }
            self.worth[class] =
                worths(|band| (cells[band].returns + 1.0) / (cells[band].time + usual_wait[band]));
            for cell in cells {
                // Left to fade for good, they would become subnormal numbers, which are slow.
                (cell.returns, cell.time) = (cell.returns * fade + 1e-9, cell.time * fade + 1e-9);
            }
        }
    }
}

fn start(band: usize) -> f32 {
    f32::from_bits(1_f32.to_bits() + ((band as u32) << BAND_SHIFT))
}

fn width(band: usize) -> f32 {
    start(band + 1) - start(band)
}

/// The worth of a page at the start of each band, from the bands' rates of return.
fn worths(rate: impl Fn(usize) -> f32) -> [f32; BANDS] {
    // Stretches of bands, the nearest last, each with less worth than the nearer ones: the expected
    // hits and time of a page that enters it, and its chance to reach the end.
    let (mut stretches, mut len) = ([(0.0, 0.0, 0.0); BANDS], 0);
    let mut worths = [0.0; BANDS];
    for band in (0..BANDS).rev() {
        let rate = rate(band);
        // The series stands for `exp`, whose last bits differ between platforms.
        let expected = (rate * width(band)).min(1e3);
        let mut passes = 1.0 / (1.0 + expected + expected * expected / 2.0);
        let mut hits = expected * (1.0 + expected / 2.0) * passes;
        let mut time = hits / rate;
        while let Some(&(more_hits, more_time, passes_too)) = stretches[..len].last()
            && more_hits * time > hits * more_time
        {
            (hits, time) = (hits + passes * more_hits, time + passes * more_time);
            (passes, len) = (passes * passes_too, len - 1);
        }
        (stretches[len], len) = ((hits, time, passes), len + 1);
        worths[band] = hits / time;
    }
    worths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worth_rises_towards_a_return_and_falls_after_it() {
        let mut table = Table::default();
        table.configure(100);
        (0..500).for_each(|_| table.end_wait(1, 1000, true));
        table.census((0..50).map(|_| (1, 9000)).chain((0..500).map(|_| (2, 9000))), 9000);
        let [young, middle, due, overdue] = [10, 500, 950, 3000].map(|age| table.worth(1, age));
        assert!(overdue < young && young < middle && middle < due);
        // Nine in ten return, after 1000 requests, which are 80 in the table's units.
        assert!((young * 80.0 / 0.9 - 1.0).abs() < 0.3, "{young}");
        // The other class may yet return, but not within the 9000 requests that it has waited.
        assert!(table.worth(2, 10) < 1.0 / 720.0);
    }
}
