//! Cuts matrix products into blocks for the caches and the threads.
//!
//! A block of the right operand is packed into panels that stay in the second-level cache, and strips of the
//! left one pass over it, read in place where they can be. Each thread packs for itself, so none waits for
//! another. The order in which terms are added follows from the problem alone.

use super::axis::{Axis, even, pieces};
use super::block::{BAND, Block, MOST_RUNS, Memory, STREAMS};
use super::operand::{Operand, Target};
use super::single::SingleTile;
use super::thin::{self, THIN, Thin};
use super::tile::Kernels;
use crate::eval::number::with_type;
use crate::eval::{Isa, Scratch, Width, Workers, prefetch_onward, share};
use crate::primitive::Matmul;
use crate::{DType, View};

/// A right operand of this many bytes is as good as packed.
const SMALL: usize = 32 << 10;
/// The most elements in the results of all the parts of a long sum.
const MOST_PARTIAL: usize = 1 << 20;
/// A block that takes fewer nanoseconds is not worth handing to another thread.
const GRAIN: usize = 8_000;
/// Half of this many rows still repay the packing of a block.
const MANY_ROWS: usize = 96;

/// The sizes and layouts of some matrix products. No size is zero.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The type of the operands.
    pub dtype: DType,
    /// That of the output, which is computed in the same type.
    pub result: DType,
    /// From product to product: in the left operand, the right one and the output.
    pub batch: [Axis; 3],
    /// The rows and the terms.
    pub left: [Axis; 2],
    /// The terms, and the columns, which are a [line](Axis::line).
    pub right: [Axis; 2],
    /// The rows, and the columns, which are a line.
    pub output: [Axis; 2],
}

impl Problem {
    /// That of a primitive.
    pub fn of(Matmul { left, right, output }: &Matmul) -> Self {
        let rank = output.rank() - 2;
        let axes =
            |view: &View| [rank, rank + 1].map(|axis| Axis::line(view.shape[axis], view.strides[axis]));
        Self {
            dtype: left.dtype,
            result: output.dtype,
            batch: [left, right, output].map(|view| Axis::new(&view.shape[..rank], &view.strides[..rank])),
            left: axes(left),
            right: axes(right),
            output: axes(output),
        }
    }

    /// Whether kernels read the right operand nearly as fast as its panels: each term is whole cache lines, within a
    /// page of the next, and all of it is near the cache.
    fn is_neat(&self, isa: Isa) -> bool {
        let terms = &self.right[0];
        let pitch = terms.step().unsigned_abs() * self.dtype.size();
        isa.width() == Width::Avx512
            && pitch.is_multiple_of(64)
            && pitch <= 4096
            && terms.len() * pitch <= 2 << 20
    }

    fn is_transposed(&self) -> bool {
        let [rows, terms] = &self.left;
        rows.step() == 1 && terms.step() != 1 && rows.len() > 1
    }
}

/// The memory of a [`Problem`].
#[derive(Clone, Copy)]
pub struct Operands {
    /// The first element of the left operand.
    pub left: *const u8,
    /// That of the right one, or its packed form if the product is [`packed`](Product::packed).
    pub right: *const u8,
    /// That of the output.
    pub output: *mut u8,
    /// Whether to add to the output, whose columns must then be side by side and not halves.
    pub accumulate: bool,
}

// SAFETY: sharing it shares only addresses.
unsafe impl Sync for Operands {}

/// How the kernels get the left operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Left {
    InPlace,
    /// A copy with the terms of a row side by side.
    Rows,
    /// A copy with the rows of a term side by side.
    Columns,
}

/// How the kernels get the right operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Right {
    InPlace,
    /// Each block is copied into panels.
    Copied,
    /// All of it is in panels already.
    Packed,
}

/// A [`Problem`] with its kernels and block sizes chosen.
pub struct Product {
    pub(super) isa: Isa,
    pub(super) problem: Problem,
    count: usize,
    /// The rows, the columns and the terms.
    pub(super) sizes: [usize; 3],
    pub(super) kernels: Kernels,
    pub(super) dots: bool,
    pub(super) left: Left,
    pub(super) right: Right,
    /// The columns of a panel.
    pub(super) width: usize,
    /// The most terms and columns of a block.
    pub(super) depth: usize,
    breadth: usize,
    /// A long sum with a small result is cut into this many parts, so that threads can share it.
    parts: usize,
    /// Whether each operand is fetched ahead.
    pub(super) fetches: [bool; 2],
    /// How many strips meet one panel before the next.
    pub(super) band: usize,
    single: Option<SingleTile>,
    /// It takes the place of the kernels.
    thin: Option<Thin>,
    nanos: usize,
}

impl Product {
    /// Plans `problem`.
    pub fn new(isa: Isa, problem: Problem) -> Self {
        let (outer, terms, columns) =
            (Kernels::outer(isa, problem.dtype), &problem.left[1], problem.right[1].len());
        let dots = !problem.is_transposed() && 2 * columns <= outer.unit && terms.run() >= 6 * columns.max(2);
        let kernels = if dots { Kernels::dots(isa, problem.dtype) } else { outer };
        Self::plan(isa, problem, kernels, dots, false)
    }

    /// Plans a problem in `F32` whose every term is really two of `BF16`, if the processor can multiply those.
    pub fn of_pairs(isa: Isa, problem: Problem) -> Option<Self> {
        Some(Self::plan(isa, problem, Kernels::pairs(isa)?, false, false))
    }

    /// The same product, of a right operand that [`pack`](Self::pack) has written.
    #[must_use]
    pub fn packed(self) -> Self {
        Self::plan(self.isa, self.problem, self.kernels, self.dots, true)
    }

    /// The same product, of a right operand that `other` has packed. The two problems differ only in that this
    /// one may have fewer rows, for which it might have chosen another packed form.
    #[must_use]
    pub fn packed_by(self, other: &Self) -> Self {
        Self::plan(self.isa, self.problem, other.kernels, other.dots, true)
    }

    fn plan(isa: Isa, problem: Problem, kernels: Kernels, dots: bool, packed: bool) -> Self {
        let Problem { dtype, batch, left: [rows, terms], right: [down, across], .. } = &problem;
        let (step, run, transposed) = (terms.step(), terms.run(), problem.is_transposed());
        let (count, sizes @ [rows, columns, terms]) = (batch[2].len(), [rows, across, terms].map(Axis::len));
        let (size, width) = (dtype.computed().size(), even(columns, kernels.width(), kernels.unit));

        // Terms that are far apart share few sets of the cache. A copy pays only if it is used for many columns.
        let spacing = if transposed && terms > 128 { step.unsigned_abs() * size } else { 0 };
        let scattered = spacing >= 4096 || spacing >= 512 && columns >= 1024;
        let left = match transposed {
            true if dtype.is_half() || scattered => Left::Columns,
            false if dtype.is_half() || dots && step != 1 => Left::Rows,
            _ => Left::InPlace,
        };

        let pitch = down.step().unsigned_abs() * size;
        let small = terms * pitch <= SMALL || pitch <= kernels.width() * size;
        // With few rows, the time goes to reading the right operand.
        let streamed = !dots && !small && rows <= 11 * kernels.height(width);
        // The gradient of a layer's weights has few rows to repay a copy, and takes its terms a few at a time.
        let is_gradient =
            transposed && terms > 128 && rows <= 320 && pitch <= 4096 && isa.width() == Width::Avx512;
        let side_by_side = if dots {
            down.step() == 1
        } else {
            across.step() == 1
                && (small || streamed || is_gradient || !transposed && rows <= 256 && problem.is_neat(isa))
        };
        let right = match packed {
            true => Right::Packed,
            _ if side_by_side && down.is_line() && !dtype.is_half() && kernels.exact => Right::InPlace,
            _ => Right::Copied,
        };

        let long = terms >= 4 * rows.max(columns) || rows <= 8;
        let affordable = (MOST_PARTIAL / (count * rows * columns)).min((terms * rows * columns) >> 19);
        // A larger result has blocks enough to share.
        let wanted = if rows <= 8 { 32 } else { 24 / (count * rows.div_ceil(64) * columns.div_ceil(64)) };
        let parts = if long && !packed { affordable.min(terms / 512).min(wanted).max(1) } else { 1 };
        // Two halves of a sum are equal work and share no operand, which two halves of its result seldom are.
        let halves =
            transposed && !packed && count == 1 && affordable > 1 && terms >= rows.max(columns).max(768);
        let parts = if halves { parts.max(2) } else { parts };
        let parts = 1 << parts.ilog2();

        let exceeds = |elements: usize, bytes: usize| count * elements * size > bytes;
        let fetches = [
            // The processor foresees the few long rows of a strip of dot products, if it is read only once.
            exceeds(rows * terms, 4 * SMALL) && !(dots && columns <= kernels.width() && run * size >= 4096),
            !dots
                && exceeds(terms * columns, if packed { 16 } else { 4 } * SMALL)
                && (rows <= 256 || right == Right::InPlace || transposed && left == Left::InPlace),
        ];
        let cache = if isa.width() == Width::Avx512 { 512 << 10 } else { 192 << 10 };
        let cache =
            if fetches[1] { cache.min(if transposed { 256 << 10 } else { 160 << 10 }) } else { cache };
        let depth = match right {
            _ if dots => 4096,
            Right::InPlace if streamed && columns > width => (3 * rows).clamp(STREAMS, 96),
            Right::InPlace if is_gradient && fetches[1] => 96,
            _ if transposed && (fetches[1] || left == Left::Columns) && columns > width => 96,
            _ if spacing >= 512 && (left == Left::InPlace || isa.width() < Width::Avx512) => 192,
            Right::Copied if fetches[1] && across.step() == 1 && columns > width => 128,
            _ if transposed => 384,
            _ => 4096 / size,
        };
        let depth = even(terms.div_ceil(parts), depth, STREAMS).min(terms).min((MOST_RUNS - 1) * run);
        let is_thin = !kernels.are_pairs
            && streamed
            && right == Right::InPlace
            && rows <= THIN
            && columns * size >= rows * thin::SHORTEST
            && problem.output[1].step() == 1
            && !problem.result.is_half();
        let most = if is_thin { thin::TOTALS / (rows * size) } else { (cache / (depth * size)).min(4096) };
        let breadth = even(columns, most / width * width, width);
        let band = match left {
            Left::Columns => BAND / kernels.height(width),
            _ => (1024 / depth).clamp(1, 16),
        };
        let product = Self {
            isa,
            count,
            sizes,
            kernels,
            dots,
            left,
            right,
            width,
            depth,
            breadth,
            parts,
            fetches,
            band,
            single: None,
            thin: is_thin.then(|| thin::kernel(isa, *dtype, rows)),
            nanos: 0,
            problem,
        };
        Self { nanos: product.estimate(), single: SingleTile::of(&product), ..product }
    }

    fn estimate(&self) -> usize {
        let [rows, columns, terms] = self.sizes.map(|size| size as f64);
        let lanes = Kernels::outer(self.isa, self.problem.dtype).unit as f64;
        let vectors = if self.dots {
            columns * (terms / lanes + 6.0)
        } else {
            (columns / lanes).ceil() * (terms + 4.0)
        };
        let gathers = self.right != Right::Packed && self.problem.right[usize::from(!self.dots)].step() != 1;
        let moving = rows * terms * if self.problem.is_transposed() { 0.08 } else { 0.04 }
            + terms * columns * if gathers { 0.15 } else { 0.04 }
            + rows * columns * if self.problem.output[1].step() == 1 { 0.0 } else { 0.5 };
        (self.count as f64 * (30.0 + rows * vectors * 0.15 + moving)) as usize
    }

    /// Roughly how long all the products take on one thread.
    pub fn nanos(&self) -> usize {
        self.nanos
    }

    /// Whether so many runs with one right operand are faster if it is [packed](Self::packed).
    pub fn gains_by_packing(&self, runs: usize) -> bool {
        let [rows, _, terms] = self.sizes;
        let pitch = self.problem.right[0].step().unsigned_abs() * self.problem.dtype.size();
        let scattered = !self.dots && rows > 4 && pitch > 256 && terms * pitch > SMALL;
        let repaid = if self.problem.is_neat(self.isa) { 32 } else { 8 };
        if self.right == Right::Copied { runs >= 2 } else { scattered && runs >= repaid }
    }

    /// How many different right operands there are.
    fn rights(&self) -> usize {
        let batch = &self.problem.batch[1];
        if batch.is_line() && batch.step() == 0 { 1 } else { self.count }
    }

    /// The bytes of one packed right operand.
    fn packed_one(&self) -> usize {
        self.sizes[1].next_multiple_of(self.width) * self.column_bytes(self.sizes[2])
    }

    /// How many bytes [`pack`](Self::pack) writes.
    pub fn packed_bytes(&self) -> usize {
        self.rights() * self.packed_one()
    }

    /// Whether the packed form has whole columns rather than panels. That aside, it follows from the right
    /// operand alone.
    pub fn packs_columns(&self) -> bool {
        self.dots
    }

    /// Writes the packed form of `operands.right` to `operands.output`.
    ///
    /// # Safety
    ///
    /// The one has the sizes of the problem, and the other [`packed_bytes`](Self::packed_bytes).
    pub unsafe fn pack(&self, workers: &dyn Workers, operands: Operands) {
        let ([_, columns, terms], operands) = (self.sizes, &operands);
        let panels = columns.div_ceil(self.width);
        workers.split(self.rights() * panels, self.packed_bytes() / 16, &|parts| {
            for product in parts.start / panels..parts.end.div_ceil(panels) {
                let [first, end] = [parts.start, parts.end]
                    .map(|part| (part.saturating_sub(product * panels) * self.width).min(columns));
                let right = self.operand(1, operands.right, product);
                for some in pieces(first..end, 8 * self.width) {
                    let offset = product * self.packed_one() + some.start * self.column_bytes(terms);
                    // SAFETY: the caller vouches for both, and parts write apart.
                    unsafe { self.copy_panels(&right, 0..terms, some, operands.output.add(offset)) };
                }
            }
        });
    }

    /// The left or right operand of one product, as the problem describes it.
    #[inline]
    fn operand(&self, side: usize, start: *const u8, product: usize) -> Operand<'_> {
        let Problem { dtype, batch, left, right, .. } = &self.problem;
        let start = start.wrapping_offset(batch[side].offset(product) * dtype.size() as isize);
        Operand { isa: self.isa, dtype: *dtype, start, axes: [left, right][side].each_ref() }
    }

    #[inline]
    fn target(&self, start: *mut u8, product: usize) -> Target<'_> {
        let Problem { result, batch, output: [rows, columns], .. } = &self.problem;
        let start = start.wrapping_offset(batch[2].offset(product) * result.size() as isize);
        Target { dtype: *result, start, rows, step: columns.step() }
    }

    /// Computes every product.
    ///
    /// # Safety
    ///
    /// The operands exist, with the sizes of the problem, and no output overlaps anything else.
    pub unsafe fn run(&self, workers: &dyn Workers, operands: Operands) {
        let Self { count, sizes: [rows, columns, terms], parts, nanos, .. } = *self;
        let (computed, operands) = (self.problem.dtype.computed(), &operands);
        if let Some(single) = &self.single {
            return workers.split(count, nanos, &|products| {
                for product in products {
                    let [left, right] = [(0, operands.left), (1, operands.right)]
                        .map(|(side, start)| self.operand(side, start, product).start);
                    let output = self.target(operands.output, product).start;
                    [left, right, output].into_iter().for_each(prefetch_onward);
                    // SAFETY: the caller vouches for the operands, and products write apart.
                    unsafe { single.run(&self.kernels, Operands { left, right, output, ..*operands }) };
                }
            });
        }
        let result_bytes = rows * columns * computed.size();
        let mut partial = (parts > 1).then(|| Scratch::new(count * parts * result_bytes));
        let partial = partial.as_mut().map_or(0, |scratch| scratch.start::<u8>().expose_provenance());
        let partial =
            |index: usize| std::ptr::with_exposed_provenance_mut::<u8>(partial + index * result_bytes);

        let [height, breadth] = self.block_size(workers.threads(), nanos);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(breadth));
        let dense = Axis::line(rows, columns as isize);
        workers.split(count * parts * down * across, nanos, &|blocks| {
            let mut memory = Memory::default();
            for block in blocks {
                let ((sum, row, column), product, terms) = if parts * down * across == 1 {
                    ((block, 0, 0), block, 0..terms)
                } else {
                    let sum = block / (down * across);
                    let corner = (sum, block / across % down * height, block % across * breadth);
                    (corner, sum / parts, share(terms, parts, sum % parts))
                };
                let mut right = self.operand(1, operands.right, product);
                if self.right == Right::Packed {
                    right.start = operands.right.wrapping_add(product % self.rights() * self.packed_one());
                }
                let part = Target { dtype: computed, start: partial(sum), rows: &dense, step: 1 };
                let block = Block {
                    left: self.operand(0, operands.left, product),
                    right,
                    output: if parts > 1 { part } else { self.target(operands.output, product) },
                    rows: row..rows.min(row + height),
                    columns: column..columns.min(column + breadth),
                    terms,
                    accumulate: operands.accumulate && parts == 1,
                };
                // SAFETY: the caller vouches for the operands, and blocks write apart.
                unsafe {
                    match self.thin {
                        Some(thin) => thin(&block),
                        None => self.block(&block, &mut memory),
                    }
                }
            }
        });
        if parts == 1 {
            return;
        }
        workers.split(count * rows, count * parts * result_bytes / 32, &|lines| {
            for (product, row) in lines.map(|line| (line / rows, line % rows)) {
                let line = |part: usize| {
                    partial(product * parts + part).wrapping_add(row * columns * computed.size())
                };
                let output = self.target(operands.output, product);
                let earlier = operands.accumulate.then(|| output.at(row, 0));
                // SAFETY: every part has been written, and each row belongs to one call.
                unsafe {
                    for values in (1..parts).map(line).chain(earlier) {
                        add(self.isa, computed, line(0), values, columns);
                    }
                    output.write(self.isa, row, 0..columns, line(0));
                }
            }
        });
    }

    /// The rows and columns of a block: as large as the caches allow while every thread has its share.
    fn block_size(&self, threads: usize, nanos: usize) -> [usize; 2] {
        let Self { count, sizes: [rows, columns, _], .. } = *self;
        let transposed = self.left == Left::Columns;
        let width = self.width;
        let strip = if transposed { BAND } else { self.kernels.height(width) };
        let (mut height, mut breadth) =
            (even(rows, ((1 << 19) / self.breadth).min(4096), strip), self.breadth);
        // Whether the last block across is about as broad as the others.
        let is_even =
            |breadth: usize| columns.next_multiple_of(breadth.min(columns)) <= columns + columns / 12;
        loop {
            let bands = count * self.parts * rows.div_ceil(height);
            let blocks = bands * columns.div_ceil(breadth);
            let is_fair = bands.is_multiple_of(threads) || blocks.is_multiple_of(threads) && is_even(breadth);
            // Smaller blocks pack more often, so only long work is cut further than it must be.
            let wanted = if is_fair && nanos / blocks < 200 * GRAIN { threads } else { 4 * threads };
            if threads == 1 || blocks >= wanted || nanos / blocks < 2 * GRAIN {
                return [height, breadth];
            }
            let half = even(columns, breadth.div_ceil(2), width).min(breadth.saturating_sub(width));
            let is_flat = height < breadth * if transposed { 1 } else { 4 };
            let narrower = half > 0 && (height <= strip || is_flat && (is_even(half) || height < MANY_ROWS));
            if narrower {
                breadth = half;
            } else if height > strip {
                height = even(rows, height.div_ceil(2), strip).min(height - strip);
            } else {
                return [height, breadth];
            }
        }
    }
}

/// Adds `values` to `totals`.
///
/// # Safety
///
/// Both have `count` elements of `F32` or `F64`, and they are apart.
pub unsafe fn add(isa: Isa, dtype: DType, totals: *mut u8, values: *const u8, count: usize) {
    with_type!(dtype, T: reals => isa.run(
        #[inline(always)]
        // SAFETY: the caller vouches for the arrays.
        |_| (0..count).for_each(|index| unsafe { *totals.cast::<T>().add(index) += *values.cast::<T>().add(index) }),
    ));
}
