//! Kernels over the rows of a dataset, as in `kernels/rows.cu`. All arithmetic is in `f64`.

use bytemuck::{Pod, Zeroable};
use um::Element;

use super::{Kernel, exclusive, shared};

/// The rows that a block takes at a time, and the points that it compares them with.
const TILE: u64 = 128;
const GROUP: u64 = 32;

/// In the order of their codes in `rows.cu`.
const ELEMENTS: [Element; 5] =
    [Element::U8, Element::F16, Element::Bf16, Element::F32, Element::F64];

/// The lowest number of a row with each flaw.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Flaws {
    pub not_finite: u64,
    pub wrong_prefix: u64,
}

impl Flaws {
    pub const NONE: Self = Self { not_finite: u64::MAX, wrong_prefix: u64::MAX };
}

/// `count` rows at `bytes`, laid out as in [`um::Dataset`], of which the first is row `first`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rows {
    pub bytes: u64,
    pub first: u64,
    pub count: u64,
    pub stride: u64,
    pub prefix: u64,
    pub columns: u64,
    pub element: u64,
    pub flaws: u64,
}

impl Rows {
    /// The value of the field `element`, if the kernels can read this type.
    pub fn code(element: Element) -> Option<u64> {
        ELEMENTS.iter().position(|&known| known == element).map(|code| code as u64)
    }

    /// Shows `visit` the index and values of each row. It answers whether they were finite.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::simulate`].
    #[inline(always)]
    unsafe fn each(&self, mut visit: impl FnMut(usize, &[f64]) -> bool) {
        // SAFETY: the caller vouches for the fields.
        let (bytes, flaws): (&[u8], &mut Flaws) = unsafe {
            (shared(self.bytes, self.count * self.stride), &mut exclusive(self.flaws, 1)[0])
        };
        let mut values = vec![0.0; self.columns as usize];
        for (index, row) in bytes.chunks_exact(self.stride as usize).enumerate() {
            let number = self.first + index as u64;
            let (prefix, elements) = row.split_at(self.prefix as usize);
            if !prefix.is_empty() && prefix != (self.columns as u32).to_le_bytes() {
                flaws.wrong_prefix = flaws.wrong_prefix.min(number);
            }
            ELEMENTS[self.element as usize].widen(elements, &mut values);
            if !visit(index, &values) {
                flaws.not_finite = flaws.not_finite.min(number);
            }
        }
    }
}

/// Keeps several sums apart, since the compiler may not reorder one to vectorise it.
#[inline(always)]
fn squared_distance(a: &[f64], b: &[f64]) -> f64 {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            let gap = a[lane] - b[lane];
            sums[lane] += gap * gap;
        }
    }
    let rest: f64 = a_rest.iter().zip(b_rest).map(|(a, b)| (a - b) * (a - b)).sum();
    let [a, b, c, d, e, f, g, h] = sums;
    ((a + e) + (c + g)) + ((b + f) + (d + h)) + rest
}

/// Adds each row to the sums of the nearest of `k` centres. A cluster's sums are one for each
/// column, then its count, then its inertia.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Assign {
    pub rows: Rows,
    pub centres: u64,
    pub k: u64,
    pub sums: u64,
}

impl Kernel for Assign {
    const NAME: &'static str = "kmeans_assign";

    fn blocks(&self, _processors: u64) -> u64 {
        self.rows.count.div_ceil(TILE)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        let columns = self.rows.columns as usize;
        // SAFETY: the caller vouches for the fields.
        unsafe {
            let centres: &[f64] = shared(self.centres, self.k * self.rows.columns);
            let sums: &mut [f64] = exclusive(self.sums, self.k * (self.rows.columns + 2));
            self.rows.each(
                #[inline(always)]
                |_, row| {
                    let (mut least, mut nearest) = (f64::INFINITY, 0);
                    for (cluster, centre) in centres.chunks_exact(columns).enumerate() {
                        let distance = squared_distance(row, centre);
                        if distance < least {
                            (least, nearest) = (distance, cluster);
                        }
                    }
                    if !least.is_finite() {
                        return false;
                    }
                    let sums = &mut sums[nearest * (columns + 2)..];
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                    sums[columns] += 1.0;
                    sums[columns + 1] += least;
                    true
                },
            );
        }
    }
}

/// Moves each centre that has rows to their mean, and clears the sums.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    pub centres: u64,
    pub k: u64,
    pub columns: u64,
    pub sums: u64,
}

impl Kernel for Update {
    const NAME: &'static str = "kmeans_update";

    fn blocks(&self, _processors: u64) -> u64 {
        self.k
    }

    unsafe fn simulate(&self) {
        let columns = self.columns as usize;
        // SAFETY: the caller vouches for the fields.
        let (centres, sums): (&mut [f64], &mut [f64]) = unsafe {
            let sums = exclusive(self.sums, self.k * (self.columns + 2));
            (exclusive(self.centres, self.k * self.columns), sums)
        };
        for (centre, sums) in centres.chunks_exact_mut(columns).zip(sums.chunks_exact(columns + 2))
        {
            if sums[columns] > 0.0 {
                centre.iter_mut().zip(sums).for_each(|(mean, sum)| *mean = sum / sums[columns]);
            }
        }
        sums.fill(0.0);
    }
}

/// Writes to `out`, for each query, its squared distance to each row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Distances {
    pub rows: Rows,
    pub queries: u64,
    pub query_count: u64,
    pub out: u64,
}

impl Kernel for Distances {
    const NAME: &'static str = "knn_distances";

    fn blocks(&self, _processors: u64) -> u64 {
        self.rows.count.div_ceil(TILE) * self.query_count.div_ceil(GROUP)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        // SAFETY: the caller vouches for the fields.
        unsafe {
            let queries: &[f64] = shared(self.queries, self.query_count * self.rows.columns);
            let out: &mut [f64] = exclusive(self.out, self.query_count * self.rows.count);
            self.rows.each(
                #[inline(always)]
                |index, row| {
                    let mut finite = true;
                    for (query, values) in queries.chunks_exact(row.len()).enumerate() {
                        let distance = squared_distance(row, values);
                        out[query * self.rows.count as usize + index] = distance;
                        finite &= distance.is_finite();
                    }
                    finite
                },
            );
        }
    }
}

/// A row, and its squared distance from a query.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Neighbor {
    pub distance: f64,
    pub row: u64,
}

impl Neighbor {
    pub const NONE: Self = Self { distance: f64::INFINITY, row: u64::MAX };
}

/// Merges what [`Distances`] wrote for the `count` rows from `first` on into each query's ordered
/// list of `k` neighbours, all of which have lower numbers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Select {
    pub distances: u64,
    pub first: u64,
    pub count: u64,
    pub query_count: u64,
    pub k: u64,
    pub nearest: u64,
}

impl Kernel for Select {
    const NAME: &'static str = "knn_select";

    fn blocks(&self, _processors: u64) -> u64 {
        self.query_count
    }

    unsafe fn simulate(&self) {
        let k = self.k as usize;
        // SAFETY: the caller vouches for the fields.
        let (distances, lists): (&[f64], &mut [Neighbor]) = unsafe {
            let lists = exclusive(self.nearest, self.query_count * self.k);
            (shared(self.distances, self.query_count * self.count), lists)
        };
        let mut merged = Vec::new();
        for (list, distances) in lists.chunks_mut(k).zip(distances.chunks(self.count as usize)) {
            // Sorting in batches keeps the bar for entering high, and the cost low for a large k.
            let batch = k.max(256);
            for (distances, first) in distances.chunks(batch).zip((self.first..).step_by(batch)) {
                let bar = list[k - 1].distance;
                let entering = distances.iter().zip(first..).filter(|(d, _)| **d < bar);
                merged.clear();
                merged.extend(entering.map(|(&distance, row)| Neighbor { distance, row }));
                if !merged.is_empty() {
                    merged.extend_from_slice(list);
                    merged
                        .sort_by(|a, b| a.distance.total_cmp(&b.distance).then(a.row.cmp(&b.row)));
                    list.copy_from_slice(&merged[..k]);
                }
            }
        }
    }
}
