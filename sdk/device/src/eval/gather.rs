//! [`Gather`]: copies the rows that some indices name.

use std::ops::Range;

use super::compile::BYTE_COST;
use super::index::{
    CACHE, Indices, ROW_COST, ROW_START, SHORT_ROW, is_far, lookahead, prefetch_row, with_row_size,
};
use super::matmul::pieces;
use super::{Address, Isa, Outlet, Routine, Scratch, Workers};
use crate::primitive::Gather;
use crate::{Arguments, DType};

/// The bytes that are gathered between requests for the next plane.
const PIECE: usize = 1024;
/// Planes are gathered together if this many fit in a piece.
const MANY_PLANES: usize = 8;

/// A table, and a list of its rows.
#[derive(Clone, Copy)]
struct Lookup {
    table: *const u8,
    rows: usize,
    row_bytes: usize,
    list: *const u8,
    /// The entries of the list.
    count: usize,
}

/// Gathers the rows of some entries, and says whether all of them exist.
type Pick = unsafe fn(*mut u8, Lookup, Range<usize>) -> bool;

/// A [`Pick`] by indices of type `I`, from a table that may be too `FAR` for the cache.
unsafe fn pick<I: Copy + Into<i64>, const FAR: bool>(
    target: *mut u8,
    Lookup { table, rows, row_bytes: bytes, list, count }: Lookup,
    entries: Range<usize>,
) -> bool {
    let mut all_exist = true;
    // SAFETY: the caller vouches for the arrays, and each row is checked.
    unsafe {
        let index = |entry: usize| list.cast::<I>().add(entry).read().into() as usize;
        with_row_size!(bytes => for entry in entries.clone() {
            let ahead = entry + lookahead(bytes);
            if FAR && ahead < count {
                prefetch_row(table, index(ahead), bytes, 4 * ROW_START);
            }
            let (row, target) = (index(entry), target.add((entry - entries.start) * bytes));
            if row < rows {
                target.copy_from_nonoverlapping(table.add(row * bytes), bytes);
            } else {
                std::hint::cold_path();
                target.write_bytes(0, bytes);
                all_exist = false;
            }
        });
    }
    all_exist
}

pub struct GatherKernel {
    pick: Pick,
    isa: Isa,
    streams: bool,
    source: Address,
    output: Address,
    indices: Indices,
    /// The output's `[batch, outer, count]`.
    shape: [usize; 3],
    row_bytes: usize,
}

impl GatherKernel {
    pub fn new(isa: Isa, gather: &Gather) -> Self {
        let [batch, outer, count, inner] = gather.output.dims();
        let read = gather.source.len().min(gather.output.len()) * gather.source.dtype.size();
        let (rows, row_bytes) = (gather.source.shape[2], inner * gather.output.dtype.size());
        let picks: [[Pick; 2]; 2] =
            [[pick::<i32, false>, pick::<i32, true>], [pick::<i64, false>, pick::<i64, true>]];
        Self {
            pick: picks[usize::from(gather.indices.dtype == DType::I64)]
                [usize::from(is_far(rows, row_bytes))],
            isa,
            streams: Outlet::suits(&gather.output, read),
            source: Address::of(&gather.source),
            output: Address::of(&gather.output),
            indices: Indices::new(&gather.indices, rows, gather.flag.as_ref()),
            shape: [batch, outer, count],
            row_bytes,
        }
    }

    /// Gathers from some planes that each give only a few bytes. It takes many at a time, as one table, with the
    /// list repeated for each.
    unsafe fn run_together(&self, arguments: Arguments<'_>, planes: Range<usize>) {
        let ([_, _, count], rows, bytes) = (self.shape, self.indices.rows, self.row_bytes);
        let (together, mut outlet) =
            ((PIECE / (count * bytes)).min(planes.len()), Outlet::new(self.isa, self.streams));
        // SAFETY: the caller vouches for the views, and a row that does not exist stays so in the longer list.
        unsafe {
            let index = self.indices.reader(arguments);
            let row = |plane: usize, row: usize| if row < rows { plane * rows + row } else { usize::MAX };
            let mut scratch = Scratch::new(together * count * size_of::<usize>());
            let list = std::slice::from_raw_parts_mut(scratch.start::<usize>(), together * count);
            for (plane, part) in list.chunks_exact_mut(count).enumerate() {
                (0..count).for_each(|entry| part[entry] = row(plane, index(entry)));
            }
            for some in pieces(planes, together) {
                let table = self.source.resolve::<u8>(arguments).wrapping_add(some.start * rows * bytes);
                let output = self.output.resolve::<u8>(arguments).add(some.start * count * bytes);
                let (rows, count) = (some.len() * rows, some.len() * count);
                prefetch_row(table, 4, rows * bytes, 4 * PIECE);
                let lookup = Lookup { table, rows, row_bytes: bytes, list: list.as_ptr().cast(), count };
                if !pick::<i64, false>(outlet.place(output, count * bytes), lookup, 0..count) {
                    self.indices.report(arguments);
                }
            }
        }
    }
}

impl Routine for GatherKernel {
    fn nanos(&self) -> usize {
        self.shape.iter().product::<usize>().saturating_mul(ROW_COST + 2 * BYTE_COST * self.row_bytes) / 1000
    }

    unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers) {
        let ([batch, outer, count], rows, bytes) = (self.shape, self.indices.rows, self.row_bytes);
        if batch == 1 && outer >= MANY_PLANES && (1..=PIECE / MANY_PLANES).contains(&(count * bytes)) {
            // SAFETY: the caller vouches for the views.
            return workers
                .split(outer, self.nanos(), &|planes| unsafe { self.run_together(arguments, planes) });
        }
        // SAFETY: the caller vouches for the views, and each index is checked.
        workers.split(batch * outer * count, self.nanos(), &|outputs| unsafe {
            let mut outlet = Outlet::new(self.isa, self.streams);
            for plane in outputs.start / count..outputs.end.div_ceil(count) {
                let source = self.source.resolve::<u8>(arguments).wrapping_add(plane * rows * bytes);
                let output = self.output.resolve::<u8>(arguments).add(plane * count * bytes);
                let list = self
                    .indices
                    .address
                    .resolve::<u8>(arguments)
                    .add(plane / outer * count * self.indices.size);
                let lookup = Lookup { table: source, rows, row_bytes: bytes, list, count };
                let entries =
                    outputs.start.saturating_sub(plane * count)..count.min(outputs.end - plane * count);
                // Many short rows from a small plane touch all of it, so the next can be asked for in order.
                let sweeps = bytes <= SHORT_ROW && rows * bytes <= (64 * count).min(CACHE / 8);
                let (next, pace) = (source.wrapping_add(rows * bytes), (rows * bytes).div_ceil(count));
                for some in pieces(entries, (PIECE / bytes.max(1)).max(1)) {
                    if sweeps {
                        prefetch_row(next.wrapping_add(some.start * pace), 0, some.len() * pace, usize::MAX);
                    }
                    let place = outlet.place(output.add(some.start * bytes), some.len() * bytes);
                    if !(self.pick)(place, lookup, some) {
                        self.indices.report(arguments);
                    }
                }
            }
        });
    }
}
