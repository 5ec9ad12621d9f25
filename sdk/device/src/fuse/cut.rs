//! How one step divides into blocks of rows.

use smallvec::SmallVec;

use super::history::Touch;
use super::overlap::extent;
use super::{Blocking, space};
use crate::primitive::{Access, Conv, ConvPass, Gather, Map, Matmul, Reduce};
use crate::{Primitive, View};

/// The dimension along which a step's work is independent, or else is summed.
pub struct Cut {
    /// Its size.
    pub rows: usize,
    /// Which dimension it is in each of the step's views, if it is one.
    axes: SmallVec<[Option<usize>; 8]>,
    /// Whether it is summed over, so that each block gives a partial result.
    pub partial: bool,
    /// With more blocks than this the step would be slow.
    pub most_blocks: usize,
    /// With more than this it would be slower than it can be.
    pub fair_blocks: usize,
    /// The bytes that a product's weights take when they are packed, if all blocks share them.
    pub weights: usize,
    /// The bytes of the views that are divided.
    pub footprint: usize,
}

impl Cut {
    /// The cut along the dimension that is outermost in memory, if the primitive has one.
    pub fn new(primitive: &Primitive, blocking: Blocking) -> Option<Self> {
        let (rows, axes) = axes(primitive).filter(|_| primitive.views().all(|(view, _)| !view.is_empty()))?;
        let mut cut = Self {
            rows,
            axes,
            partial: false,
            most_blocks: rows,
            fair_blocks: rows,
            weights: 0,
            footprint: 0,
        };
        let (mut shared, mut summed) = (0, 0);
        for (slot, (view, access)) in primitive.views().enumerate() {
            match (cut.step(slot, view), access) {
                (..0, _) => return None,
                (1.., _) => cut.footprint += view.distinct_bytes(),
                (0, Access::Read) => shared += view.distinct_bytes(),
                (0, Access::Write) if is_flag(primitive, view) => {}
                (0, Access::Write) => summed += view.distinct_bytes(),
            }
        }
        // The rows of a product's result, the fewest that a block should have and the fewest that it must.
        let (length, fair, least) = match primitive {
            Primitive::Matmul(Matmul { output, .. }) if shared > 0 => {
                cut.weights = shared;
                (output.len() / output.shape[output.rank() - 1], 48, 8)
            }
            Primitive::Conv(Conv { features, window, groups, .. }) => {
                // Winograd's algorithm makes four times the weights, and a row of each sixteen positions.
                let is_tiled = *groups == 1 && window.iter().all(|slide| slide.size > 1 && slide.stride == 1);
                cut.weights = if is_tiled { 4 * shared } else { shared };
                let positions = features.len() / features.shape[features.rank() - 1];
                if is_tiled { (positions / 16, 48, 8) } else { (positions, 96, 48) }
            }
            _ => (rows, 1, 1),
        };
        // Each block passes over all the weights, which takes more rows to repay if they are not in its cache.
        let least = if cut.weights <= blocking.cache_bytes / 8 * 5 { least } else { 96 };
        cut.most_blocks = rows.min(length / least);
        cut.fair_blocks = length / fair;
        if summed > 0 {
            // The partial results must be small beside the terms, and those many enough to repay another launch.
            let repaid = cut.footprint / (8 * summed).max(blocking.cache_bytes / 32);
            cut.most_blocks = cut.most_blocks.min(cut.fair_blocks).min(repaid);
        }
        cut.partial = summed > 0;
        (cut.most_blocks > 1).then_some(cut)
    }

    /// The bytes from one row of a view to the next; zero if every block has all of it.
    pub fn step(&self, slot: usize, view: &View) -> isize {
        self.axis(slot).map_or(0, |axis| view.strides[axis] * view.dtype.size() as isize)
    }

    /// The primitive for its first `rows`.
    pub fn first_block(&self, primitive: &Primitive, rows: usize) -> Primitive {
        let mut block = primitive.clone();
        for (slot, (view, _)) in block.views_mut().enumerate() {
            *view = self.narrow(slot, view, rows);
        }
        match &mut block {
            Primitive::Map(Map { shape, .. }) => shape[0] = rows,
            Primitive::Reduce(Reduce { shape, formula, .. }) => *shape = formula.inputs[0].shape.clone(),
            _ => {}
        }
        block
    }

    fn narrow(&self, slot: usize, view: &View, rows: usize) -> View {
        self.axis(slot).map_or_else(|| view.clone(), |axis| view.narrow(axis, 0, rows))
    }

    /// A step may have gained outputs for its partial results, which no block divides.
    fn axis(&self, slot: usize) -> Option<usize> {
        self.axes.get(slot).copied().flatten()
    }

    /// Whether, however both steps are divided alike, no block of one view meets another block of the other.
    pub fn agrees(&self, own: &Touch, other_cut: &Self, other: &Touch) -> bool {
        let reach = |cut: &Self, touch: &Touch| cut.step(touch.slot, &touch.view) as usize * cut.rows;
        let blocks = greatest_divisor(self.rows, other_cut.rows);
        let [a, b] = [(self, own), (other_cut, other)]
            .map(|(cut, at)| extent(&cut.narrow(at.slot, &at.view, cut.rows / blocks)));
        let window = (a.start.min(b.start)..a.end.max(b.end)).len();
        reach(self, own) == reach(other_cut, other) && window <= reach(self, own) / blocks
    }
}

/// Makes a convolution of single positions a product, which can be cut at any position.
pub fn flatten_pointwise(primitive: &mut Primitive) {
    let Primitive::Conv(Conv { pass, image, filter, features, window, groups: 1 }) = primitive else {
        return;
    };
    let last = image.rank() - 1;
    let is_pointwise = window.iter().all(|slide| (slide.size, slide.stride, slide.padding) == (1, 1, 0))
        && image.shape[..last] == features.shape[..last];
    let matrix =
        |view: &View| view.try_reshape(&[view.len().checked_div(view.shape[last])?, view.shape[last]]);
    if is_pointwise
        && let [Some(image), Some(filter), Some(features)] = [&*image, filter, features].map(matrix)
    {
        let product = Primitive::Matmul(match pass {
            ConvPass::Forward => Matmul { left: image, right: filter, output: features },
            ConvPass::ImageGrad => Matmul { left: features, right: filter.transpose(), output: image },
            ConvPass::FilterGrad => Matmul { left: image.transpose(), right: features, output: filter },
        });
        if space::is_acceptable(&product) {
            *primitive = product;
        }
    }
}

fn is_flag(primitive: &Primitive, view: &View) -> bool {
    match primitive {
        Primitive::Gather(gather) => gather.flag.as_ref() == Some(view),
        _ => space::formula(primitive).is_some_and(|(_, formula)| formula.flags.contains(view)),
    }
}

/// The size of the dimension to cut, and its place in each view.
fn axes(primitive: &Primitive) -> Option<(usize, SmallVec<[Option<usize>; 8]>)> {
    let listed = |rows, axes: &[Option<usize>]| {
        Some((rows, (0..primitive.views().count()).map(|slot| axes.get(slot).copied().flatten()).collect()))
    };
    match primitive {
        Primitive::Map(Map { shape, formula, outputs })
        | Primitive::Reduce(Reduce { shape, formula, outputs, .. }) => {
            let axis = match primitive {
                Primitive::Reduce(reduce) => reduce_axis(reduce)?,
                _ => 0,
            };
            let rows = *shape.get(axis)?;
            let in_outputs = outputs.iter().map(|view| (axis < view.rank()).then_some(axis));
            let inputs = formula.inputs.iter().map(|_| Some(axis)).chain(formula.tables.iter().map(|_| None));
            // A block does not know where it starts.
            let is_uniform = formula.positions.iter().all(|position| position.strides[axis] == 0);
            listed(rows, &inputs.chain(in_outputs).collect::<Vec<_>>()).filter(|_| is_uniform)
        }
        Primitive::Matmul(Matmul { output, .. }) if output.rank() > 2 => {
            listed(output.shape[0], &[Some(0); 3])
        }
        Primitive::Matmul(Matmul { left, right, output }) => {
            let is_deep = left.strides[0] < left.strides[1]
                && 16 * output.distinct_bytes() <= left.distinct_bytes() + right.distinct_bytes();
            if is_deep && !output.dtype.is_half() {
                listed(right.shape[0], &[Some(1), Some(0), None])
            } else {
                listed(output.shape[0], &[Some(0), None, Some(0)])
            }
        }
        Primitive::Conv(Conv { pass, image, .. }) => match pass {
            ConvPass::Forward => listed(image.shape[0], &[Some(0), None, Some(0)]),
            ConvPass::ImageGrad => listed(image.shape[0], &[None, Some(0), Some(0)]),
            ConvPass::FilterGrad if image.dtype.is_half() => None,
            ConvPass::FilterGrad => listed(image.shape[0], &[Some(0), Some(0), None]),
        },
        Primitive::Gather(Gather { output, .. }) if output.shape[..2] == [1, 1] => {
            listed(output.shape[2], &[None, Some(1), Some(2)])
        }
        Primitive::Pool(_) | Primitive::PoolGrad(_) | Primitive::Softmax(_) => {
            listed(primitive.views().next()?.0.shape[0], &[Some(0); 3])
        }
        _ => None,
    }
}

/// The outermost dimension of a reduction's largest input.
fn reduce_axis(reduce: &Reduce) -> Option<usize> {
    let input = reduce.formula.inputs.iter().max_by_key(|view| view.distinct_bytes())?;
    let axis = (0..input.rank()).max_by_key(|&axis| input.strides[axis])?;
    (axis < reduce.kept || reduce.combiners.iter().all(|combiner| !combiner.is_arg())).then_some(axis)
}

/// The greatest number that divides both.
pub fn greatest_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_divisor(b, a % b) }
}
