//! Strided windows on buffers.

use std::ops::Range;

use smallvec::SmallVec;

use crate::DType;

/// The size of each dimension, outermost first.
pub type Shape = SmallVec<[usize; 5]>;
/// The step of each dimension, in elements. It may be zero or negative.
pub type Strides = SmallVec<[isize; 5]>;

/// The strides of a row-major array.
pub fn contiguous_strides(shape: &[usize]) -> Strides {
    let mut strides = Strides::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        // Only the dimensions of an empty array can overflow, and its strides are never followed.
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as isize);
    }
    strides
}

/// The product of `sizes`, or `usize::MAX` if it is greater.
pub(crate) fn count(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// An array inside a buffer: the element at `index` is number `offset + Σ index[k] × strides[k]`.
///
/// The methods that derive one view from another move no data. They panic on an axis or a shape that does
/// not fit, since users' input is validated before it gets here.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// Which buffer. In a prepared primitive, this indexes [`Arguments::buffers`](crate::Arguments).
    pub buffer: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Shape,
    /// The step of each dimension, in elements.
    pub strides: Strides,
    /// Where the first element lies, in elements.
    pub offset: isize,
}

/// The number `offset + Σ index[k] × strides[k]` itself: a view without memory. It gives an expression its
/// coordinates, yet lets dimensions collapse as they do for views.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    /// The step of each dimension.
    pub strides: Strides,
    /// The value at the origin.
    pub offset: isize,
}

impl View {
    /// A row-major array at the start of `buffer`.
    pub fn contiguous(buffer: usize, dtype: DType, shape: &[usize]) -> Self {
        Self { buffer, dtype, shape: shape.into(), strides: contiguous_strides(shape), offset: 0 }
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements, or `usize::MAX` if there are more. A device is never shown so many.
    pub fn len(&self) -> usize {
        count(&self.shape)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The shape, for a rank known in advance.
    pub fn dims<const RANK: usize>(&self) -> [usize; RANK] {
        self.shape[..].try_into().expect("the view has the expected rank")
    }

    /// The bytes of its elements, counting those that a broadcast repeats once.
    pub fn distinct_bytes(&self) -> usize {
        let sizes = self.shape.iter().zip(&self.strides).filter(|&(&size, &stride)| stride != 0 || size == 0);
        sizes.fold(self.dtype.size(), |bytes, (&size, _)| bytes.saturating_mul(size))
    }

    /// Whether the elements lie side by side in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let wanted = contiguous_strides(&self.shape);
        self.is_empty()
            || (0..self.rank()).all(|axis| self.shape[axis] == 1 || self.strides[axis] == wanted[axis])
    }

    /// Whether each index gives the same bytes of its buffer in both views.
    pub(crate) fn mirrors(&self, other: &Self) -> bool {
        let same_step = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == other.strides[axis];
        (self.dtype.size(), self.offset, &self.shape) == (other.dtype.size(), other.offset, &other.shape)
            && (0..self.rank()).all(same_step)
    }

    /// The element numbers from the lowest that the view touches to just past the highest.
    pub fn span(&self) -> Range<i128> {
        if self.is_empty() {
            return 0..0;
        }
        let mut span = self.offset as i128..self.offset as i128 + 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (size as i128 - 1) * stride as i128;
            let end = if reach < 0 { &mut span.start } else { &mut span.end };
            *end = end.saturating_add(reach);
        }
        span
    }

    /// The same elements in the same row-major order under another shape, if strides can express that.
    pub fn try_reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self { offset: self.offset, ..Self::contiguous(self.buffer, self.dtype, shape) };
        assert_eq!(self.len(), result.len(), "cannot reshape {:?} to {shape:?}", self.shape);
        if self.is_contiguous() {
            return Some(result);
        }
        let (mut runs, mut steps) = (self.shape.clone(), self.strides.clone());
        collapse(&mut runs, 0..self.rank(), &mut [&mut steps]);
        let (mut left, mut step) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            if size != 1 && left == 1 {
                (left, step) = (runs.pop()?, steps.pop()?);
            }
            if left % size != 0 {
                return None;
            }
            result.strides[axis] = step;
            (left, step) = (left / size, step * size as isize);
        }
        Some(result)
    }

    /// As [`try_reshape`](Self::try_reshape), for a view known to allow it, such as a contiguous one.
    #[must_use]
    pub fn reshape(&self, shape: &[usize]) -> Self {
        self.try_reshape(shape).expect("the view's strides allow the new shape")
    }

    /// The elements as a vector.
    #[must_use]
    pub fn flatten(&self) -> Self {
        self.reshape(&[self.len()])
    }

    /// The shape `[before, axes, after]`, each part the product of its dimensions.
    #[must_use]
    pub fn around(&self, axes: Range<usize>) -> Self {
        let size = |range: Range<usize>| count(&self.shape[range]);
        self.reshape(&[size(0..axes.start), size(axes.clone()), size(axes.end..self.rank())])
    }

    /// Repeats the view to fill `shape`, aligning the last dimensions, as NumPy does.
    #[must_use]
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let added = shape.len().checked_sub(self.rank()).expect("broadcasting never drops a dimension");
        let mut strides = Strides::from_elem(0, shape.len());
        for (axis, &size) in self.shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            assert_eq!(size, shape[added + axis], "cannot broadcast {:?} to {shape:?}", self.shape);
            strides[added + axis] = self.strides[axis];
        }
        Self { shape: shape.into(), strides, ..*self }
    }

    /// The view whose dimension `k` is this one's `axes[k]`.
    #[must_use]
    pub fn permute(&self, axes: &[usize]) -> Self {
        assert_eq!(axes.len(), self.rank());
        let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        Self { shape, strides: axes.iter().map(|&axis| self.strides[axis]).collect(), ..*self }
    }

    /// Moves dimension `from` so that it becomes dimension `to`.
    #[must_use]
    pub fn move_axis(&self, from: usize, to: usize) -> Self {
        let mut axes: Shape = (0..self.rank()).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.permute(&axes)
    }

    /// Swaps the last two dimensions.
    #[must_use]
    pub fn transpose(&self) -> Self {
        self.move_axis(self.rank() - 1, self.rank() - 2)
    }

    /// `count` elements along `axis`, from `start`, `step` apart.
    #[must_use]
    pub fn stepped(&self, axis: usize, start: usize, count: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.shape[axis] = count;
        if !view.is_empty() {
            let last = start as isize + (count as isize - 1) * step;
            assert!(start < self.shape[axis] && (0..self.shape[axis] as isize).contains(&last));
            view.offset += start as isize * self.strides[axis];
            view.strides[axis] *= if count == 1 { 1 } else { step };
        }
        view
    }

    /// `count` elements along `axis`, from `start`.
    #[must_use]
    pub fn narrow(&self, axis: usize, start: usize, count: usize) -> Self {
        self.stepped(axis, start, count, 1)
    }

    /// Runs backwards along `axis`.
    #[must_use]
    pub fn flip(&self, axis: usize) -> Self {
        self.stepped(axis, self.shape[axis].saturating_sub(1), self.shape[axis], -1)
    }

    /// The slice at `index` along `axis`, without that dimension.
    #[must_use]
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let mut view = self.narrow(axis, index, 1);
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    /// Adds a dimension of size one, which becomes `axis`.
    #[must_use]
    pub fn insert_axis(&self, axis: usize) -> Self {
        let mut view = self.clone();
        view.shape.insert(axis, 1);
        view.strides.insert(axis, 0);
        view
    }

    /// Splits `axis` into several dimensions, whose sizes multiply to its own.
    #[must_use]
    pub fn split_axis(&self, axis: usize, sizes: &[usize]) -> Self {
        self.reshape(&[&self.shape[..axis], sizes, &self.shape[axis + 1..]].concat())
    }

    /// `[batch, spatial.., rest..]` as `[blocks.., batch, spatial / blocks.., rest..]`.
    #[must_use]
    pub fn blocks_first(&self, blocks: &[usize]) -> Self {
        blocks.iter().enumerate().fold(self.clone(), |view, (k, &block)| {
            let axis = 2 * k + 1;
            view.split_axis(axis, &[view.shape[axis] / block, block]).move_axis(axis + 1, k)
        })
    }

    /// The same bits as another type of the same size.
    #[must_use]
    pub fn bitcast(&self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, ..self.clone() }
    }

    /// The bytes of a contiguous view as a vector of another type.
    #[must_use]
    pub fn reinterpret(&self, dtype: DType) -> Self {
        let (start, bytes) = (self.offset as usize * self.dtype.size(), self.len() * self.dtype.size());
        assert!(self.is_contiguous() && (start | bytes).is_multiple_of(dtype.size()));
        Self {
            offset: (start / dtype.size()) as isize,
            ..Self::contiguous(self.buffer, dtype, &[bytes / dtype.size()])
        }
    }
}

/// Drops the dimensions of size one among `axes` and joins neighbours that every operand walks as one.
/// Returns how many of those axes are left.
pub(crate) fn collapse(shape: &mut Shape, axes: Range<usize>, operands: &mut [&mut Strides]) -> usize {
    let (mut axis, mut end) = (axes.start, axes.end);
    while axis < end {
        let size = shape[axis];
        let joins = axis > axes.start
            && operands.iter().all(|strides| strides[axis - 1] == strides[axis].wrapping_mul(size as isize));
        if size != 1 && !joins {
            axis += 1;
            continue;
        }
        let dropped = if size == 1 { axis } else { axis - 1 };
        shape[axis] *= shape[dropped];
        shape.remove(dropped);
        for strides in operands.iter_mut() {
            strides.remove(dropped);
        }
        end -= 1;
    }
    end - axes.start
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The element numbers of a view, in row-major order.
    pub fn walk(view: &View) -> Vec<isize> {
        view.shape.iter().zip(&view.strides).fold(vec![view.offset], |outer, (&size, &stride)| {
            outer.iter().flat_map(|base| (0..size as isize).map(move |index| base + index * stride)).collect()
        })
    }

    fn views() -> impl Strategy<Value = View> {
        let edits = prop::collection::vec((0..4, 0..5usize, 0..5usize), 0..4);
        (prop::collection::vec(1..5usize, 1..5), edits).prop_map(|(shape, edits)| {
            edits.into_iter().fold(View::contiguous(0, DType::F32, &shape), |view, (edit, a, b)| {
                let axis = a % view.rank();
                match edit {
                    0 => view.flip(axis),
                    1 => view.move_axis(axis, b % view.rank()),
                    2 => view.stepped(axis, 0, view.shape[axis].div_ceil(b + 1), b as isize + 1),
                    _ => view.broadcast(&[&[b + 1], &view.shape[..]].concat()),
                }
            })
        })
    }

    /// Views without repeats of one array of 48 elements.
    pub fn parts() -> impl Strategy<Value = View> {
        let shapes: [&[usize]; 6] = [&[48], &[6, 8], &[8, 6], &[2, 3, 8], &[4, 6, 2], &[2, 2, 3, 4]];
        let edits = prop::collection::vec((0..6, 0..12usize, 0..12usize), 0..3);
        (prop::sample::select(shapes.to_vec()), edits).prop_map(|(shape, edits)| {
            edits.into_iter().fold(View::contiguous(0, DType::F32, shape), |view, (edit, a, b)| {
                let axis = a % view.rank();
                let (size, start) = (view.shape[axis], b % view.shape[axis]);
                match edit {
                    0 => view.flip(axis),
                    1 => view.move_axis(axis, b % view.rank()),
                    2 => view.stepped(axis, start, (size - start).div_ceil(2), 2),
                    3 => view.narrow(axis, 0, start + 1),
                    _ => view.narrow(axis, start, size - start),
                }
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn collapsing_keeps_the_order_of_elements(view in views()) {
            let mut collapsed = view.clone();
            let rank = collapse(&mut collapsed.shape, 0..view.rank(), &mut [&mut collapsed.strides]);
            prop_assert_eq!(rank, collapsed.rank());
            prop_assert_eq!(walk(&collapsed), walk(&view));
            prop_assert!(!view.is_contiguous() || rank <= 1);
        }

        #[test]
        fn the_span_is_tight(view in views()) {
            let elements = walk(&view);
            let (low, high) = (elements.iter().min().unwrap(), elements.iter().max().unwrap());
            prop_assert_eq!(view.span(), *low as i128..*high as i128 + 1);
        }

        #[test]
        fn reshaping_keeps_the_order_of_elements(view in views(), first in 1..7usize) {
            prop_assert_eq!(walk(&view.split_axis(0, &[1, view.shape[0]])), walk(&view));
            if view.len() % first == 0 && let Some(other) = view.try_reshape(&[first, view.len() / first]) {
                prop_assert_eq!(walk(&other), walk(&view));
            }
        }
    }
}
