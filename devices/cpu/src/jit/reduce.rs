//! [`Reduce`] as generated code.
//!
//! A *cell* is the run of tiles that share their totals. Each tile is combined in `F32` and taken into totals in
//! `F64`, so rounding errors do not grow with the length. The cuts depend on the shape alone.

use std::cmp::Reverse;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use tfplug_device::eval::{Isa, Number, Routine, Scratch, Workers, share};
use tfplug_device::primitive::{Combiner, Reduce};
use tfplug_device::{Arguments, DType, DevicePtr};

use super::Target;
use super::access::Operand;
use super::nest::{Mode, Nest, Template};
use super::tiling::{
    FAR, FAR_APART, Roles, Tile, Tiling, ahead, can_read, is_long_enough, operand, sizes, sources,
};

/// The most terms that a total takes in one after another.
pub const CHAIN: usize = 128;
/// A tile has about this many elements, if the shape allows.
const TILE: usize = 8192;
/// The most totals in a cell, for each combiner. They stay in the first cache.
const CELL: usize = 2048;
/// A tile whose columns are kept has this many rows at least, so that taking in its totals costs little.
const LOWEST: usize = 64;
/// With fewer cells than this, they are cut into slices for the threads to share.
const ENOUGH_PARTS: usize = 16;
/// The fewest nanoseconds in a slice.
const SLICE: usize = 3000;
/// The fewest short rows that are worth a lane each.
const MANY: usize = 32;
/// Picoseconds to bring the lanes of a total together.
const FOLD_COST: usize = 1500;

pub struct ReduceKernel {
    isa: Isa,
    terms: Nest,
    tiling: Tiling,
    finish: Nest,
    cells: Tiling,
    combiners: Vec<Combiner>,
    /// Whether the terms are combined with what the totals hold.
    keeps_columns: bool,
    /// The room for each combiner's totals.
    room: usize,
    slices: usize,
    nanos: usize,
}

/// The dimensions, kept ones first and each group in the order of memory, and the roles of the finest.
fn arrange(Reduce { shape, kept, formula, .. }: &Reduce) -> Option<(Vec<usize>, Roles)> {
    let leader = &formula.inputs.iter().max_by_key(|view| view.distinct_bytes() / view.dtype.size())?.strides;
    let mut order = Vec::from_iter(0..shape.len());
    // A dimension that is broadcast counts as the outermost.
    order.sort_by_key(|&axis| (axis >= *kept, Reverse(leader[axis].unsigned_abs().wrapping_sub(1))));
    let is_dense =
        |&axis: &usize| leader[axis] == 1 && formula.inputs.iter().all(|view| can_read(view, axis));
    // Very short rows are better taken many at a time, one to a lane.
    let is_close = |&axis: &usize| {
        (2..FAR_APART as isize).contains(&leader[axis])
            && shape[axis] >= MANY
            && formula.inputs.iter().all(|view| can_read(view, axis))
    };
    // A sliding window is dense both along its taps and from one position to the next.
    let dense = order.iter().copied().filter(is_dense).max_by_key(|&axis| shape[axis]);
    let along = (0..*kept).find(is_close).filter(|_| dense.is_some_and(|axis| axis >= *kept)).or(dense);
    let finest = |axes: &[usize]| axes.iter().copied().rfind(|&axis| Some(axis) != along);
    let roles = [finest(&order[..*kept]), finest(&order[*kept..]), along];
    is_long_enough(sizes(shape, roles)[2], shape).then_some((order, roles))
}

impl ReduceKernel {
    pub fn new(isa: Isa, target: Target, reduce: &Reduce) -> Option<Self> {
        let Reduce { shape, kept, formula, combiners, finish, outputs, .. } = reduce;
        let suits = |(combiner, &result): (&Combiner, &usize)| {
            matches!(combiner, Combiner::Sum | Combiner::Min | Combiner::Max)
                && formula.expr.dtype(result) == DType::F32
        };
        if shape.contains(&0)
            || !formula.flags.is_empty()
            || !combiners.iter().zip(formula.expr.results()).all(suits)
        {
            return None;
        }
        let (order, roles) = arrange(reduce)?;
        let ([planes, rows, columns], lanes) = (sizes(shape, roles), target.lanes());
        let keeps_columns = roles[2].is_some_and(|axis| axis < *kept);
        // The totals of a tile are lines, one for each plane: a row's worth, or a single total.
        let spread =
            formula.inputs.iter().map(|view| operand(view, roles).strides[2].unsigned_abs()).max()?;
        let longest = CELL / spread.clamp(1, FAR_APART).next_power_of_two();
        let line = if keeps_columns { columns.next_multiple_of(lanes).min(longest) } else { 1 };
        let totals = |strides| vec![Operand::new(DType::F32, strides); combiners.len()];

        let sources = sources(formula, shape)?;
        let mut operands = Vec::from_iter(sources.iter().map(|view| operand(view, roles)));
        for (operand, view) in operands.iter_mut().zip(&formula.inputs) {
            if view.distinct_bytes() >= FAR && operand.strides[2] == 1 {
                // Processors do not foresee a walk along several rows at once.
                let rows = 4 * operand.strides[1] * view.dtype.size() as isize;
                operand.ahead = if keeps_columns { rows.clamp(2048, 1 << 30) } else { ahead(view, &order) };
            }
        }
        operands.extend(totals([line as isize, 0, keeps_columns.into()]));
        let mode = if keeps_columns { Mode::Columns(combiners) } else { Mode::Planes(combiners) };
        let template = Template::new(target, &formula.expr, formula.inputs.len())?;
        let terms = Nest::new(&template, mode, &operands, columns, None)?;
        let extents = if keeps_columns {
            let height = (TILE / line).clamp(LOWEST, CHAIN * terms.height).min(rows);
            [(TILE / (height * line)).clamp(1, CELL / line).min(planes), height, line.min(columns)]
        } else {
            let width = columns.min(CHAIN * terms.step);
            let height = (CHAIN / width.div_ceil(terms.step)).min(rows);
            [(TILE / (height * width)).clamp(1, CELL).next_multiple_of(lanes).min(planes), height, width]
        };

        // The totals are finished a vector at a time if the outputs allow it, and otherwise singly.
        let (cell_roles, cell) = match keeps_columns {
            true => ([roles[0], roles[2]], [extents[0], extents[2]]),
            false => ([None, roles[0]], [1, extents[0]]),
        };
        let (cell_roles, cell, strides) =
            match cell_roles[1].is_none_or(|axis| outputs.iter().all(|view| view.strides[axis] == 1)) {
                true => ([None, cell_roles[0], cell_roles[1]], [1, cell[0], cell[1]], [0, line as isize, 1]),
                false => ([cell_roles[0], cell_roles[1], None], [cell[0], cell[1], 1], [line as isize, 1, 1]),
            };
        let mut operands = totals(strides);
        operands.extend(outputs.iter().map(|view| operand(view, cell_roles)));
        let finish = Nest::new(
            &Template::new(target, finish, combiners.len())?,
            Mode::Map,
            &operands,
            sizes(shape, cell_roles)[2],
            Some(1),
        )?;

        let tiling = Tiling::new(shape, &order, roles, extents, &Vec::from_iter(&sources));
        let cells = Tiling::new(shape, &order[..*kept], cell_roles, cell, &Vec::from_iter(outputs));
        let vectors = shape.iter().product::<usize>() / columns * columns.div_ceil(lanes);
        let folds = if keeps_columns { 0 } else { tiling.tiles * extents[0] * combiners.len() };
        let nanos = vectors.saturating_mul(terms.cost).saturating_add(folds.saturating_mul(FOLD_COST)) / 1000;
        let slices = (ENOUGH_PARTS.min(nanos / SLICE) / cells.tiles).clamp(1, tiling.tiles / cells.tiles);
        let room = (extents[0] * line).next_multiple_of(lanes);
        Some(Self {
            isa,
            terms,
            tiling,
            finish,
            cells,
            combiners: combiners.clone(),
            keeps_columns,
            room,
            slices,
            nanos,
        })
    }

    /// The totals of all combiners.
    fn count(&self) -> usize {
        self.room * self.combiners.len()
    }

    fn addresses(&self, totals: &mut [f32]) -> impl Iterator<Item = *mut u8> {
        totals.chunks_mut(self.room).map(|totals| totals.as_mut_ptr().cast())
    }

    /// Leaves the totals of a tile in `totals`.
    unsafe fn combine_tile(&self, arguments: Arguments<'_>, number: usize, totals: &mut [f32]) {
        if self.keeps_columns {
            for (totals, combiner) in totals.chunks_mut(self.room).zip(&self.combiners) {
                totals.fill(f32::from_bits(combiner.identity(DType::F32).bits() as u32));
            }
        }
        let mut tile = Tile::new();
        self.tiling.locate(arguments, number, &mut tile);
        let addresses = tile.addresses.iter().copied().chain(self.addresses(totals));
        // SAFETY: the caller vouches for the views, and the totals have room for the tile's.
        unsafe { self.terms.run(tile.sizes, addresses, arguments.scalars) };
    }

    /// Leaves the totals of some tiles of a cell in `wide`.
    unsafe fn combine(
        &self,
        arguments: Arguments<'_>,
        tiles: Range<usize>,
        totals: &mut [f32],
        wide: &mut [f64],
    ) {
        for number in tiles.clone() {
            // SAFETY: the caller vouches for the views.
            unsafe { self.combine_tile(arguments, number, totals) };
            self.merge(wide, totals, number == tiles.start);
        }
    }

    fn merge<T: Copy + Into<f64>>(&self, wide: &mut [f64], later: &[T], is_first: bool) {
        self.isa.run(
            #[inline(always)]
            |_| {
                for ((wide, later), combiner) in
                    wide.chunks_mut(self.room).zip(later.chunks(self.room)).zip(&self.combiners)
                {
                    let pairs = wide.iter_mut().zip(later.iter().map(|&value| value.into()));
                    match combiner {
                        _ if is_first => pairs.for_each(|(total, value)| *total = value),
                        Combiner::Sum => pairs.for_each(|(total, value)| *total += value),
                        Combiner::Min => pairs.for_each(|(total, value)| *total = total.least(value)),
                        _ => pairs.for_each(|(total, value)| *total = total.greatest(value)),
                    }
                }
            },
        );
    }

    /// Stores the outputs of a cell, from `wide` if there is one and otherwise from `totals`.
    unsafe fn store(&self, arguments: Arguments<'_>, cell: usize, totals: &mut [f32], wide: Option<&[f64]>) {
        totals.iter_mut().zip(wide.unwrap_or_default()).for_each(|(total, &wide)| *total = wide as f32);
        let mut tile = Tile::new();
        self.cells.locate(arguments, cell, &mut tile);
        let addresses = self.addresses(totals).chain(tile.addresses.iter().copied());
        // SAFETY: the caller vouches for the views, and all cells but the last of a row are whole vectors.
        unsafe { self.finish.run(tile.sizes, addresses, arguments.scalars) };
    }

    /// Lends room for a set of totals, and for `sets` wide ones.
    fn with_room(&self, sets: usize, work: impl FnOnce(&mut [f32], &mut [f64])) {
        let mut scratch = Scratch::new(self.count() * (size_of::<f32>() + sets * size_of::<f64>()));
        let totals = scratch.start::<f32>();
        // SAFETY: the two lie apart in the scratch memory, which is initialised. The count is even.
        unsafe {
            work(
                from_raw_parts_mut(totals, self.count()),
                from_raw_parts_mut(totals.add(self.count()).cast(), sets * self.count()),
            );
        }
    }
}

impl Routine for ReduceKernel {
    fn nanos(&self) -> usize {
        self.nanos
    }

    unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers) {
        let (cells, slices, count) = (self.cells.tiles, self.slices, self.count());
        let each = self.tiling.tiles / cells;
        if slices == 1 {
            return workers.split(cells, self.nanos, &|cells| {
                // SAFETY: the caller vouches for the views, and no two threads get the same cell.
                self.with_room(1, |totals, wide| unsafe {
                    for cell in cells {
                        match each {
                            1 => self.combine_tile(arguments, cell, totals),
                            _ => self.combine(arguments, cell * each..(cell + 1) * each, totals, wide),
                        }
                        self.store(arguments, cell, totals, (each > 1).then_some(wide));
                    }
                });
            });
        }
        self.with_room(cells * slices, |totals, sets| {
            let start = DevicePtr::from_host(sets.as_mut_ptr());
            workers.split(cells * slices, self.nanos, &|parts| {
                self.with_room(0, |totals, _| {
                    for part in parts {
                        let (first, tiles) = (part / slices * each, share(each, slices, part % slices));
                        // SAFETY: the caller vouches for the views, and each part has a set of its own.
                        unsafe {
                            let wide = from_raw_parts_mut(start.to_host::<f64>().add(part * count), count);
                            self.combine(arguments, first + tiles.start..first + tiles.end, totals, wide);
                        }
                    }
                });
            });
            for (cell, sets) in sets.chunks_mut(slices * count).enumerate() {
                let (wide, later) = sets.split_at_mut(count);
                later.chunks(count).for_each(|later| self.merge(wide, later, false));
                // SAFETY: the caller vouches for the views.
                unsafe { self.store(arguments, cell, totals, Some(wide)) };
            }
        });
    }
}
