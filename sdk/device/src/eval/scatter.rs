//! [`Scatter`]: combines updates into the rows that some indices name.
//!
//! Threads share long rows by owning some of the target's each. Short rows of a small target are instead tallied in
//! slices of the updates, each into a target of its own. The slices follow from the shapes alone.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::compile::BYTE_COST;
use super::index::{Indices, ROW_COST, ROW_START, SHORT_ROW, is_far, lookahead, prefetch_row, with_row_size};
use super::lanes::{LANES, ROW_OPS, RowOp, row_op};
use super::machine::repeated;
use super::matmul::pieces;
use super::number::with_type;
use super::{Address, Isa, Number, Routine, Scratch, Storage, Workers, keep_rolled, share};
use crate::expr::Binary;
use crate::primitive::{Combiner, Scatter};
use crate::{Arguments, DType, DevicePtr};

/// How many updates are sorted out among the threads at a time.
const SIFTED: usize = 1024;

/// The bytes of a row for each thread that shares the updates, all of whose indices it must read.
const OWNED: usize = 64;
/// The fewest nanoseconds in a part.
const GRAIN: usize = 30_000;
/// The most slices, and the most bytes in their targets together.
const SLICES: (usize, usize) = (8, 2 << 20);
/// A slice has at least this many updates for each row, to repay clearing and merging its target.
const DENSITY: usize = 4;

/// One thread's work.
struct Part {
    target: *mut u8,
    entries: Range<usize>,
    /// It takes the updates of one of so many runs of rows.
    owner: (usize, usize),
}

/// Combines rows that are too short to repay a call for each. The caller vouches for the views and the target.
type Tally = unsafe fn(&ScatterKernel, Arguments<'_>, &Part);

pub struct ScatterKernel {
    target: Address,
    updates: Address,
    indices: Indices,
    count: usize,
    inner: usize,
    storage: Storage,
    combine: Option<RowOp>,
    tally: Option<Tally>,
    slices: usize,
    /// A word of what a slice's target starts with.
    neutral: u64,
}

impl ScatterKernel {
    pub fn new(isa: Isa, scatter: &Scatter) -> Self {
        let ([count, inner], dtype) = (scatter.updates.dims(), scatter.target.dtype);
        let (bytes, rows) = (inner * dtype.size(), scatter.target.shape[0].max(1));
        let neutral =
            scatter.combine.and_then(|op| neutral(op, dtype)).filter(|_| (1..2 * OWNED).contains(&bytes));
        let slices = neutral.map_or(1, |_| {
            let affordable = (SLICES.1 / bytes).min(count / DENSITY) / rows;
            SLICES.0.min(affordable).min(nanos(count, bytes) / GRAIN).max(1)
        });
        Self {
            target: Address::of(&scatter.target),
            updates: Address::of(&scatter.updates),
            indices: Indices::new(&scatter.indices, scatter.target.shape[0], scatter.flag.as_ref()),
            count,
            inner,
            storage: Storage { isa, dtype },
            combine: scatter.combine.map(|op| RowOp::new(isa, op, dtype.computed())),
            tally: scatter.combine.and_then(|op| tally_for(op, dtype)).filter(|_| inner < 4 * LANES),
            slices: 1 << slices.ilog2(),
            neutral: neutral.unwrap_or(0),
        }
    }

    /// Calls `update` with the row and the entry of each update that falls to `part`. Each row
    /// belongs to one owner, so its updates keep their order. The last has those that do not exist.
    #[inline(always)]
    unsafe fn each(&self, arguments: Arguments<'_>, part: &Part, mut update: impl FnMut(usize, usize)) {
        let (&Part { target, ref entries, owner: (owner, owners) }, rows) = (part, self.indices.rows);
        // SAFETY: the caller vouches for the views.
        unsafe {
            let (index, first) = (self.indices.reader(arguments), entries.start);
            if owners == 1 {
                let nth = |turn| (index(first + turn), first + turn);
                return self.in_turn(arguments, target, entries.len(), nth, &mut update);
            }
            let (owned, mut own) = (share(rows, owners, owner), [0; SIFTED]);
            for entries in pieces(entries.clone(), SIFTED) {
                // Nothing could foresee whose each update is, so they are sorted out without a branch.
                let mut count = 0;
                for entry in entries {
                    own[count % SIFTED] = entry;
                    count += usize::from(index(entry).min(rows - 1).wrapping_sub(owned.start) < owned.len());
                }
                self.in_turn(arguments, target, count, |turn| (index(own[turn]), own[turn]), &mut update);
            }
        }
    }

    /// Calls `update` with the row and the entry that `nth` gives for each of `count` turns, if the row exists.
    #[inline(always)]
    unsafe fn in_turn(
        &self,
        arguments: Arguments<'_>,
        target: *mut u8,
        count: usize,
        nth: impl Fn(usize) -> (usize, usize),
        mut update: impl FnMut(usize, usize),
    ) {
        let (rows, bytes) = (self.indices.rows, self.inner * self.storage.dtype.size());
        let distance = if is_far(rows, bytes) { lookahead(bytes) } else { count };
        let updates = self.updates.resolve(arguments);
        for turn in 0..count {
            if turn + distance < count {
                let (row, entry) = nth(turn + distance);
                prefetch_row(target, row, bytes, ROW_START);
                prefetch_row(updates, entry, bytes, 4 * ROW_START);
            }
            match nth(turn) {
                (row, entry) if row < rows => update(row, entry),
                // SAFETY: the caller vouches for the flag.
                _ => unsafe { self.indices.report(arguments) },
            }
        }
    }

    unsafe fn combine(&self, arguments: Arguments<'_>, part: &Part, op: RowOp) {
        const HALVES: usize = 256;
        let (target, updates) = (part.target, self.updates.resolve::<u8>(arguments));
        let (storage, inner) = (self.storage, self.inner);
        // SAFETY: the caller vouches for the views, and `each` gives only rows that exist.
        unsafe {
            if let Some(tally) = self.tally {
                return tally(self, arguments, part);
            }
            if !storage.dtype.is_half() {
                let bytes = inner * storage.dtype.size();
                return self.each(arguments, part, |row, entry| {
                    op.apply(
                        target.add(row * bytes),
                        target.add(row * bytes),
                        updates.add(entry * bytes),
                        inner,
                    );
                });
            }
            let mut spare = [[0f32; HALVES]; 2];
            let [left, right] = spare.each_mut().map(|piece| piece.as_mut_ptr());
            self.each(arguments, part, |row, entry| {
                for start in (0..inner).step_by(HALVES) {
                    let count = HALVES.min(inner - start);
                    let old = storage.read(target, row * inner + start, count, left);
                    let update = storage.read(updates, entry * inner + start, count, right);
                    storage.write(target, row * inner + start, count, left, |new| {
                        op.apply(new.cast(), old.cast(), update.cast(), count)
                    });
                }
            });
        }
    }

    /// The caller vouches for the views.
    unsafe fn combine_slices(&self, arguments: Arguments<'_>, workers: &dyn Workers, op: RowOp) {
        let (target, elements) = (self.target.resolve::<u8>(arguments), self.indices.rows * self.inner);
        let bytes = (elements * self.storage.dtype.size()).next_multiple_of(64);
        let mut scratch = Scratch::new((self.slices - 1) * bytes);
        let (first, others) = (DevicePtr::from_host(target), DevicePtr::from_host(scratch.start::<u8>()));
        let target_of = |slice: usize| {
            slice.checked_sub(1).map_or(first, |other| others.offset(other * bytes)).to_host::<u8>()
        };
        // SAFETY: the caller vouches for the views, and each slice has a target of its own.
        unsafe {
            workers.run(self.slices, &|slice| {
                let (target, entries) = (target_of(slice), share(self.count, self.slices, slice));
                if slice > 0 {
                    std::slice::from_raw_parts_mut(target.cast(), bytes / 8).fill(self.neutral);
                }
                self.combine(arguments, &Part { target, entries, owner: (0, 1) }, op);
            });
            (1..self.slices).for_each(|slice| op.apply(target, target, target_of(slice), elements));
        }
    }
}

fn nanos(count: usize, bytes: usize) -> usize {
    count.saturating_mul(ROW_COST + 3 * BYTE_COST * bytes) / 1000
}

/// A word of the values that `op` changes nothing with, if updates may be combined among themselves first.
fn neutral(op: Binary, dtype: DType) -> Option<u64> {
    let bits = match op {
        _ if dtype.is_half() => return None,
        // Adding a positive zero would change a negative one.
        Binary::Add => u64::from(dtype.is_float()) << (8 * dtype.size() - 1),
        Binary::Min => Combiner::Min.identity(dtype).bits(),
        Binary::Max => Combiner::Max.identity(dtype).bits(),
        _ => return None,
    };
    Some(repeated(bits, dtype.size()))
}

/// Each takes room, so there is one only for what is common.
fn tally_for(op: Binary, dtype: DType) -> Option<Tally> {
    Some(match (op, dtype) {
        _ if dtype.is_half() => return None,
        (Binary::Add, _) => with_type!(dtype, T: rings => tally::<T, { row_op(Binary::Add) }> as Tally),
        (Binary::Sub, DType::F32) => tally::<f32, { row_op(Binary::Sub) }>,
        (Binary::Min, DType::F32) => tally::<f32, { row_op(Binary::Min) }>,
        (Binary::Max, DType::F32) => tally::<f32, { row_op(Binary::Max) }>,
        _ => return None,
    })
}

unsafe fn tally<T: Number, const OP: usize>(kernel: &ScatterKernel, arguments: Arguments<'_>, part: &Part) {
    let (target, updates, inner) =
        (part.target.cast::<T>(), kernel.updates.resolve::<T>(arguments), kernel.inner);
    // SAFETY: the caller vouches for the views, and `each` gives only rows that exist.
    unsafe {
        match inner {
            1 => kernel
                .each(arguments, part, |row, entry| take::<T, OP, 1>(target.add(row), updates.add(entry))),
            _ => kernel.each(arguments, part, |row, entry| {
                let (totals, values, whole) =
                    (target.add(row * inner), updates.add(entry * inner), inner / 4 * 4);
                (0..whole).step_by(4).for_each(|at| take::<T, OP, 4>(totals.add(at), values.add(at)));
                (whole..inner).for_each(|at| take::<T, OP, 1>(totals.add(at), values.add(at)));
            }),
        }
    }
}

/// Combines `N` elements of `values` into those of `totals`. The caller vouches for them.
#[inline(always)]
unsafe fn take<T: Number, const OP: usize, const N: usize>(totals: *mut T, values: *const T) {
    // SAFETY: see above.
    unsafe {
        let (totals, values) = (totals.cast::<[T; N]>(), values.cast::<[T; N]>().read());
        let old = totals.read();
        totals.write(std::array::from_fn(|lane| old[lane].combine(ROW_OPS[OP], values[lane])));
    }
    keep_rolled();
}

impl Routine for ScatterKernel {
    fn nanos(&self) -> usize {
        nanos(self.count, self.inner * self.storage.dtype.size())
    }

    unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers) {
        if let (Some(op), 2..) = (self.combine, self.slices) {
            // SAFETY: the caller vouches for the views.
            return unsafe { self.combine_slices(arguments, workers, op) };
        }
        let bytes = self.inner * self.storage.dtype.size();
        let owners =
            workers.threads().min(bytes / OWNED).min(self.nanos() / GRAIN).min(self.indices.rows).max(1);
        // SAFETY: the caller vouches for the views, and `each` gives only rows that exist.
        workers.run(owners, &|owner| unsafe {
            let (target, updates) =
                (self.target.resolve::<u8>(arguments), self.updates.resolve::<u8>(arguments));
            let part = &Part { target, entries: 0..self.count, owner: (owner, owners) };
            if let Some(op) = self.combine {
                return self.combine(arguments, part, op);
            }
            if bytes > SHORT_ROW {
                return self.each(arguments, part, |row, entry| {
                    target.add(row * bytes).copy_from_nonoverlapping(updates.add(entry * bytes), bytes);
                });
            }
            // Compaction drops rows at random, so those go to a bin rather than round a branch.
            let (index, rows, mut bin, mut dropped) = (self.indices.reader(arguments), self.indices.rows, [0; SHORT_ROW], false);
            with_row_size!(bytes => for entry in 0..self.count {
                let row = index(entry);
                let place = select_unpredictable(row < rows, target.wrapping_add(row.wrapping_mul(bytes)), bin.as_mut_ptr());
                place.copy_from_nonoverlapping(updates.add(entry * bytes), bytes);
                dropped |= row >= rows;
            });
            if dropped {
                self.indices.report(arguments);
            }
        });
    }
}
