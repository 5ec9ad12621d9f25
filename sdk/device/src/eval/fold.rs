//! Combines the middle dimension of a tile into running totals.

use std::mem::MaybeUninit;
use std::slice;

use super::lanes::LANES;
use super::number::with_type;
use super::{Isa, Number, keep_rolled, prefetch, prefetch_onward};
use crate::DType;
use crate::primitive::Combiner;

/// How many rows have their lanes combined together.
const BATCH: usize = 64;

/// The arguments of a [`Fold`].
pub struct Tile {
    pub isa: Isa,
    /// `[groups, rows, columns]`.
    pub values: *const u8,
    pub shape: [usize; 3],
    /// `[groups, columns]`.
    pub totals: *mut u8,
    /// For the `Arg` combiners: the place of each total, and the place that the first row has.
    pub places: *mut i64,
    pub first: i64,
}

impl Tile {
    /// Its shape, in which groups of one row stand side by side as one group.
    fn dims(&self) -> [usize; 3] {
        match self.shape {
            [groups, 1, columns] => [1, 1, groups * columns],
            shape => shape,
        }
    }
}

/// The caller vouches that the arrays exist and are apart.
pub type Fold = unsafe fn(&Tile);

pub fn fold(combiner: Combiner, dtype: DType) -> Fold {
    match combiner {
        Combiner::Sum => with_type!(dtype, T: rings => totals::<T, Sum> as Fold),
        Combiner::Product => with_type!(dtype, T: rings => totals::<T, Product> as Fold),
        Combiner::Min => with_type!(dtype, T: numbers => totals::<T, Least> as Fold),
        Combiner::Max => with_type!(dtype, T: numbers => totals::<T, Greatest> as Fold),
        Combiner::ArgMin => with_type!(dtype, T: numbers => winners::<T, Winner<false>> as Fold),
        Combiner::ArgMax => with_type!(dtype, T: numbers => winners::<T, Winner<true>> as Fold),
    }
}

/// A way to combine numbers that is known at compile time.
pub trait Monoid<T> {
    /// What changes nothing.
    const IDENTITY: T;

    /// Takes `value` into `total`.
    fn combine(total: T, value: T) -> T;
}

macro_rules! monoids {
    ($($(#[$doc:meta])* $name:ident: $identity:ident, $method:ident;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl<T: Number> Monoid<T> for $name {
            const IDENTITY: T = T::$identity;

            #[inline(always)]
            fn combine(total: T, value: T) -> T {
                // In this order, the test for NaN does not wait for the total.
                value.$method(total)
            }
        }
    )*};
}

monoids! {
    /// [`Combiner::Sum`].
    Sum: ZERO, plus;
    /// [`Combiner::Product`].
    Product: ONE, times;
    /// [`Combiner::Min`].
    Least: TOP, least;
    /// [`Combiner::Max`].
    Greatest: BOTTOM, greatest;
}

/// The greatest or the least value that is not NaN.
pub struct Winner<const GREATEST: bool>;

impl<T: Number, const GREATEST: bool> Monoid<T> for Winner<GREATEST> {
    const IDENTITY: T = if GREATEST { T::BOTTOM } else { T::TOP };

    #[inline(always)]
    fn combine(total: T, value: T) -> T {
        let beaten = if GREATEST { value > total } else { value < total };
        if beaten { value } else { total }
    }
}

#[inline(always)]
fn merge<T: Copy, M: Monoid<T>>(mut totals: [T; LANES], values: [T; LANES]) -> [T; LANES] {
    for lane in 0..LANES {
        totals[lane] = M::combine(totals[lane], values[lane]);
    }
    totals
}

/// A block of this is a mask for the first or last lanes. Comparing lane numbers instead leads the compiler
/// to a branch for each.
static WINDOW: [[u8; LANES]; 3] = [[0; LANES], [1; LANES], [0; LANES]];

/// The mask of the first `count` lanes.
#[inline(always)]
fn leading(count: usize) -> [u8; LANES] {
    first_block(&WINDOW.as_flattened()[2 * LANES - count.min(LANES)..])
}

/// The mask of the last `count` lanes.
#[inline(always)]
fn trailing(count: usize) -> [u8; LANES] {
    first_block(&WINDOW.as_flattened()[count.min(LANES)..])
}

/// The block with the identity in all but the `kept` lanes.
#[inline(always)]
fn only<T: Copy, M: Monoid<T>>(mut block: [T; LANES], kept: [u8; LANES]) -> [T; LANES] {
    for lane in 0..LANES {
        block[lane] = if kept[lane] != 0 { block[lane] } else { M::IDENTITY };
    }
    block
}

/// Combines a row of at least a block into one block.
#[inline(always)]
fn fold_blocks<T: Copy, M: Monoid<T>>(row: &[T], last: [T; LANES]) -> [T; LANES] {
    let (blocks, rest) = row.as_chunks::<LANES>();
    let (pairs, odd) = blocks.as_chunks::<2>();
    // Two chains of totals hide each other's latency.
    let (mut even, mut other) = ([M::IDENTITY; LANES], [M::IDENTITY; LANES]);
    for [a, b] in pairs {
        [a, b].into_iter().for_each(|block| prefetch_onward(block));
        (even, other) = (merge::<T, M>(even, *a), merge::<T, M>(other, *b));
        keep_rolled();
    }
    for block in odd {
        (0..2).for_each(|next| prefetch_onward(block.as_ptr().wrapping_add(next * LANES)));
        even = merge::<T, M>(even, *block);
        keep_rolled();
    }
    if !rest.is_empty() {
        // The last block overlaps those before it.
        other = merge::<T, M>(other, only::<T, M>(last, trailing(rest.len())));
        keep_rolled();
    }
    merge::<T, M>(even, other)
}

/// Combines a row of a few thousand elements at most, as vector code if it is inlined in [`Isa::run`].
#[inline(always)]
pub fn fold_row<T: Copy, M: Monoid<T>>(row: &[T]) -> T {
    let Some(&last) = row.last_chunk() else {
        return row.iter().fold(M::IDENTITY, |total, &value| M::combine(total, value));
    };
    // Hiding the totals keeps the compiler from narrowing the loop's vectors to suit the steps below.
    let mut lanes = std::hint::black_box(fold_blocks::<T, M>(row, last));
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = M::combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// A block for each row of a batch, and room to combine their lanes.
#[repr(align(64))]
struct Blocks<T>([MaybeUninit<[T; LANES]>; 2 * BATCH]);

impl<T: Number> Blocks<T> {
    fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; 2 * BATCH])
    }

    /// Combines the lanes of each of the first `count` blocks. Taking neighbours together, four times over
    /// all the blocks, keeps every lane busy, where a block by itself would soon be down to one.
    ///
    /// # Safety
    ///
    /// Those blocks have been written.
    #[inline(never)]
    unsafe fn totals<M: Monoid<T>>(&mut self, isa: Isa, count: usize) -> &[T] {
        let mut source = self.0.as_mut_ptr().cast::<T>();
        // SAFETY: each round reads what the last wrote, and writes half as much after it.
        unsafe {
            for length in [8, 4, 2, 1].map(|lanes| lanes * count) {
                let target = source.add(2 * length);
                let pairs = slice::from_raw_parts(source.cast(), length);
                halve::<T, M>(isa, slice::from_raw_parts_mut(target.cast(), length), pairs);
                source = target;
            }
            slice::from_raw_parts(source, count)
        }
    }

    /// Combines each of up to a batch of rows of `length`.
    #[inline(never)]
    fn fold<M: Monoid<T>>(&mut self, isa: Isa, rows: &[T], length: usize) -> &[T] {
        let count = rows.len() / length;
        let blocks = &mut self.0[..count];
        isa.run(
            #[inline(always)]
            move |_| {
                if length <= LANES {
                    let kept = leading(length);
                    for (index, block) in blocks.iter_mut().enumerate() {
                        prefetch_onward(rows.as_ptr().wrapping_add(index * length));
                        let row = only::<T, M>(first_block(&rows[index * length..]), kept);
                        block.write(merge::<T, M>([M::IDENTITY; LANES], row));
                    }
                    return;
                }
                for (block, row) in blocks.iter_mut().zip(rows.chunks_exact(length)) {
                    block.write(fold_blocks::<T, M>(row, first_block(&row[length - LANES..])));
                }
            },
        );
        // SAFETY: the blocks were just written.
        unsafe { self.totals::<M>(isa, count) }
    }
}

impl Blocks<u32> {
    /// Where in each row of `length` its `wanted` value first is, if it is there.
    #[inline(never)]
    fn find<T: Number>(&mut self, isa: Isa, rows: &[T], length: usize, wanted: &[T]) -> &[u32] {
        let blocks = &mut self.0;
        isa.run(
            #[inline(always)]
            move |_| {
                for (index, (block, &wanted)) in blocks.iter_mut().zip(wanted).enumerate() {
                    // A match beyond the row is never the first.
                    let (onward, mut places) = (&rows[index * length..], [u32::MAX; LANES]);
                    for start in (0..length.div_ceil(LANES)).rev().map(|block| block * LANES) {
                        let values = first_block(&onward[start..]);
                        // This second pass leaves memory idle, so what probably comes next is fetched meanwhile.
                        prefetch(onward.as_ptr().wrapping_add(rows.len() + length - start));
                        for lane in 0..LANES {
                            let place = start as u32 + lane as u32;
                            places[lane] = if values[lane] == wanted { place } else { places[lane] };
                        }
                        keep_rolled();
                    }
                    block.write(places);
                }
            },
        );
        // SAFETY: the blocks were just written.
        unsafe { self.totals::<Least>(isa, wanted.len()) }
    }
}

/// The first block of `values`, padded if they are fewer.
#[inline(always)]
fn first_block<T: Number>(values: &[T]) -> [T; LANES] {
    #[inline(never)]
    fn padded<T: Number>(values: &[T]) -> [T; LANES] {
        let mut block = [T::ZERO; LANES];
        block[..values.len()].copy_from_slice(values);
        block
    }
    let spare;
    *match values.first_chunk() {
        Some(block) => block,
        None => {
            spare = padded(values);
            &spare
        }
    }
}

#[inline(never)]
fn halve<T: Copy, M: Monoid<T>>(isa: Isa, totals: &mut [MaybeUninit<T>], pairs: &[[T; 2]]) {
    isa.run(
        #[inline(always)]
        |_| totals.iter_mut().zip(pairs).for_each(|(total, &[a, b])| _ = total.write(M::combine(a, b))),
    );
}

/// Combines `rows` rows into `totals`.
#[inline(never)]
unsafe fn fold_columns<T: Copy, M: Monoid<T>>(
    isa: Isa,
    totals: *mut T,
    values: *const T,
    rows: usize,
    columns: usize,
) {
    if columns < LANES {
        // SAFETY: the caller vouches for the arrays.
        return unsafe { fold_narrow::<T, M>(totals, values, rows, columns) };
    }
    isa.run(
        #[inline(always)]
        move |_| {
            for column in (0..columns.div_ceil(LANES)).map(|block| block * LANES) {
                // The last block overlaps the one before it.
                let start = column.min(columns - LANES);
                let mut block = [M::IDENTITY; LANES];
                // SAFETY: the caller vouches for the rows, and the block is inside them.
                unsafe {
                    for row in 0..rows {
                        prefetch_onward(values.add(row * columns + start));
                        block = merge::<T, M>(
                            block,
                            values.add(row * columns + start).cast::<[T; LANES]>().read(),
                        );
                        keep_rolled();
                    }
                    if start < column {
                        block = only::<T, M>(block, trailing(columns - column));
                        keep_rolled();
                    }
                    let totals = totals.add(start).cast::<[T; LANES]>();
                    *totals = merge::<T, M>(*totals, block);
                }
            }
        },
    );
}

unsafe fn totals<T: Number, M: Monoid<T>>(tile: &Tile) {
    let [groups, rows, columns] = tile.dims();
    let (totals, values) = (tile.totals.cast::<T>(), tile.values.cast::<T>());
    // SAFETY: the caller vouches for the arrays.
    unsafe {
        if columns == 1 {
            let (mut blocks, values) = (Blocks::new(), slice::from_raw_parts(values, groups * rows));
            for (first, batch) in (0..).step_by(BATCH).zip(values.chunks(BATCH * rows)) {
                let folded = blocks.fold::<M>(tile.isa, batch, rows);
                fold_columns::<T, M>(tile.isa, totals.add(first), folded.as_ptr(), 1, folded.len());
            }
            return;
        }
        for group in 0..groups {
            let (totals, values) = (totals.add(group * columns), values.add(group * rows * columns));
            // Narrow rows are first combined a block's worth at a time.
            let stacked = if columns < LANES && rows >= 2 * LANES { rows / LANES * LANES } else { 0 };
            if stacked > 0 {
                let mut stack = [M::IDENTITY; LANES * LANES];
                fold_columns::<T, M>(tile.isa, stack.as_mut_ptr(), values, stacked / LANES, columns * LANES);
                fold_narrow::<T, M>(totals, stack.as_ptr(), LANES, columns);
            }
            fold_columns::<T, M>(tile.isa, totals, values.add(stacked * columns), rows - stacked, columns);
        }
    }
}

#[inline(never)]
unsafe fn fold_narrow<T: Copy, M: Monoid<T>>(totals: *mut T, values: *const T, rows: usize, columns: usize) {
    for column in 0..columns {
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            let total = (0..rows)
                .fold(M::IDENTITY, |total, row| M::combine(total, *values.add(row * columns + column)));
            *totals.add(column) = M::combine(*totals.add(column), total);
        }
    }
}

unsafe fn winners<T: Number, M: Monoid<T>>(tile: &Tile) {
    let [groups, rows, columns] = tile.dims();
    // SAFETY: the caller vouches for the arrays.
    let (values, totals, places) = unsafe {
        (
            slice::from_raw_parts(tile.values.cast::<T>(), groups * rows * columns),
            slice::from_raw_parts_mut(tile.totals.cast::<T>(), groups * columns),
            slice::from_raw_parts_mut(tile.places, groups * columns),
        )
    };
    if columns == 1 {
        let (mut best, mut found) = (Blocks::new(), Blocks::new());
        let outputs = totals.chunks_mut(BATCH).zip(places.chunks_mut(BATCH));
        for (batch, (totals, places)) in values.chunks(BATCH * rows).zip(outputs) {
            let best = best.fold::<M>(tile.isa, batch, rows);
            if best.iter().zip(&*totals).all(|(&best, &total)| M::combine(total, best) == total) {
                continue;
            }
            let found = found.find(tile.isa, batch, rows, best);
            for (((total, place), &best), &found) in totals.iter_mut().zip(places).zip(best).zip(found) {
                if M::combine(*total, best) != *total {
                    (*total, *place) = (best, tile.first + i64::from(found));
                }
            }
        }
        return;
    }
    tile.isa.run(
        #[inline(always)]
        |_| {
            let outputs = totals.chunks_exact_mut(columns).zip(places.chunks_exact_mut(columns));
            for (values, (totals, places)) in values.chunks_exact(rows * columns).zip(outputs) {
                for (row, values) in values.chunks_exact(columns).enumerate() {
                    challenge::<T, M>(totals, places, values, tile.first + row as i64);
                }
            }
        },
    );
}

/// Lets each of `values`, which are at `place`, try to beat its total.
#[inline(always)]
fn challenge<T: Number, M: Monoid<T>>(totals: &mut [T], places: &mut [i64], values: &[T], place: i64) {
    for ((total, held), &value) in totals.iter_mut().zip(places).zip(values) {
        let best = M::combine(*total, value);
        *held = if best != *total { place } else { *held };
        *total = best;
    }
}
