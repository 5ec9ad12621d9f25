//! Convolution and its gradients as matrix products over patches.

use super::window::{patches, spatial, taps};
use crate::primitive::{Combiner, Conv, ConvPass, Matmul, Slide};
use crate::{DType, Program, Scalar, Shape, View};

/// Patches are laid out about this many elements at a time, which bounds the scratch memory.
const CHUNK: usize = 1 << 23;
/// Chunks grow rather than be more than about this many, which bounds the time that planning takes.
const MOST_CHUNKS: usize = 1 << 12;

pub(super) fn expand(program: &mut Program, conv: &Conv) {
    let Conv { pass, image, filter, features, .. } = conv;
    match pass {
        ConvPass::Forward if image.is_empty() || filter.is_empty() => program.zero(features),
        ConvPass::ImageGrad if features.is_empty() || filter.is_empty() => program.zero(image),
        ConvPass::FilterGrad if image.is_empty() || features.is_empty() => program.zero(filter),
        ConvPass::Forward => forward(program, conv),
        ConvPass::ImageGrad => image_grad(program, conv),
        ConvPass::FilterGrad => filter_grad(program, conv),
    }
}

/// The three arrays with the groups apart.
struct Grouped {
    /// `[batch, positions.., taps.., groups, depth]`.
    patches: View,
    /// `[taps.., depth, groups, width]`.
    filter: View,
    /// `[batch, positions.., groups, width]`.
    features: View,
    /// The number of spatial dimensions.
    rank: usize,
    groups: usize,
    depth: usize,
    width: usize,
}

impl Grouped {
    fn new(program: &mut Program, Conv { image, filter, features, window, groups, .. }: &Conv) -> Self {
        let (rank, groups) = (window.len(), *groups);
        let (depth, width) = (filter.shape[rank], filter.shape[rank + 1] / groups);
        let patches =
            patches(program, image, window, spatial(&features.shape), Scalar::integer(image.dtype, 0));
        let patches = patches.split_axis(2 * rank + 1, &[groups, depth]);
        let [filter, features] = [filter, features].map(|view| view.split_axis(rank + 1, &[groups, width]));
        Self { patches, filter, features, rank, groups, depth, width }
    }

    /// Whether each product would have too few terms or results to be worth laying patches out for.
    fn is_depthwise(&self) -> bool {
        self.depth == 1 && (self.groups > 1 || self.width == 1)
    }

    /// A contiguous filter, or part of the features, as `[groups, rows, width]`.
    fn matrices(&self, array: &View) -> View {
        array.reshape(&[array.len() / (self.groups * self.width), self.groups, self.width]).move_axis(1, 0)
    }

    /// Lays out a part of the patches as `[groups, positions, taps × depth]`.
    fn patch_matrices(&self, program: &mut Program, patches: &View, dtype: DType) -> View {
        let terms = self.filter.len() / (self.groups * self.width);
        let by_group = program.contiguous(&patches.move_axis(2 * self.rank + 1, 0), dtype);
        by_group.reshape(&[self.groups, by_group.len() / (self.groups * terms), terms])
    }

    /// Matching parts of the patches and the features: some images, or some rows of one.
    fn chunks(&self) -> Vec<(View, View)> {
        let (batch, rows) = (self.patches.shape[0], self.patches.shape[1]);
        let rows_at_once =
            (CHUNK / (self.patches.len() / (batch * rows))).max((batch * rows).div_ceil(MOST_CHUNKS));
        let images_at_once = (rows_at_once / rows).max(1);
        let mut chunks = vec![];
        for image in (0..batch).step_by(images_at_once) {
            for row in (0..rows).step_by(rows_at_once) {
                let part = |view: &View| {
                    view.narrow(0, image, images_at_once.min(batch - image)).narrow(
                        1,
                        row,
                        rows_at_once.min(rows - row),
                    )
                };
                chunks.push((part(&self.patches), part(&self.features)));
            }
        }
        chunks
    }
}

fn forward(program: &mut Program, conv: &Conv) {
    let grouped = Grouped::new(program, conv);
    let (rank, dtype) = (grouped.rank, conv.image.dtype);
    if grouped.is_depthwise() {
        // Both operands become [.., groups, width, taps..], with the image's width of one broadcast.
        let taps_last = |view: &View| {
            let last = view.rank() - 1;
            view.move_axis(last - 1, last - 1 - rank).move_axis(last, last - rank)
        };
        let (patches, filter) = (taps_last(&grouped.patches), taps_last(&grouped.filter.at(rank, 0)));
        return program.reduce(&grouped.features, &taps(&conv.window), Combiner::Sum, |s| {
            s.read(&patches) * s.read(&filter)
        });
    }
    for (patches, features) in grouped.chunks() {
        let (left, right) =
            (grouped.patch_matrices(program, &patches, dtype), grouped.matrices(&conv.filter));
        program.through(&features, dtype, |program, features| {
            program.push(Matmul { left, right, output: grouped.matrices(features) });
        });
    }
}

fn filter_grad(program: &mut Program, conv: &Conv) {
    let grouped = Grouped::new(program, conv);
    let rank = grouped.rank;
    if grouped.is_depthwise() {
        let positions_last =
            |view: &View| (0..=rank).fold(view.clone(), |view, _| view.move_axis(0, view.rank() - 1));
        let (patches, features) = (positions_last(&grouped.patches), positions_last(&grouped.features));
        let (filter, positions) = (grouped.filter.at(rank, 0), &conv.features.shape[..=rank]);
        return program.reduce(&filter, positions, Combiner::Sum, |s| s.read(&patches) * s.read(&features));
    }
    let chunks = grouped.chunks();
    let dtype = if chunks.len() == 1 { conv.filter.dtype } else { conv.filter.dtype.computed() };
    program.through(&conv.filter, dtype, |program, total| {
        for (index, (patches, features)) in chunks.iter().enumerate() {
            let left = grouped.patch_matrices(program, patches, dtype).transpose();
            let right = grouped.matrices(&program.contiguous(features, dtype));
            let part = if index == 0 { total.clone() } else { program.temporary(dtype, &total.shape) };
            program.push(Matmul { left, right, output: grouped.matrices(&part) });
            if index > 0 {
                program.map(total, |s| s.read(total) + s.read(&part));
            }
        }
    });
}

fn image_grad(program: &mut Program, conv: &Conv) {
    let (rank, groups, phases) = (conv.window.len(), conv.groups, phases(conv));
    if phases.iter().map(|phase| phase.features.len()).sum::<usize>() < conv.image.len() {
        program.zero(&conv.image);
    }
    for phase in phases {
        let filter = program.contiguous(&phase.filter, phase.filter.dtype);
        let merged = [&filter.shape[..=rank], &[groups * filter.shape[rank + 2]]].concat();
        program.push(Conv { filter: filter.reshape(&merged), ..phase });
    }
}

/// The gradient of an image as forward convolutions, with strided filters of shape
/// `[taps.., filters / groups, groups, channels / groups]`. What none of them writes is zero.
///
/// Image positions that are a stride apart meet the same taps, so each such phase is a convolution of the
/// features, with a stride of one, by those taps in reverse. No zeros are multiplied.
pub fn phases(conv: &Conv) -> Vec<Conv> {
    let (rank, groups) = (conv.window.len(), conv.groups);
    let filter = conv.filter.split_axis(rank + 1, &[groups, conv.filter.shape[rank + 1] / groups]);
    let order: Shape = (0..rank).chain([rank + 2, rank + 1, rank]).collect();
    let (image, features) = (conv.features.clone(), conv.image.clone());
    let mut phases = vec![Conv {
        pass: ConvPass::Forward,
        image,
        filter: filter.permute(&order),
        features,
        window: vec![],
        groups,
    }];
    for (k, slide) in conv.window.iter().enumerate() {
        // Taps that are this far apart reach the same positions.
        let gap = (1..slide.size)
            .find(|gap| (gap * slide.dilation).is_multiple_of(slide.stride))
            .unwrap_or(slide.size);
        phases = phases
            .iter()
            .flat_map(|outer| (0..gap).filter_map(|lowest| phase(outer, k, slide, lowest, gap)))
            .collect();
    }
    phases
}

/// Restricts spatial dimension `k` to the taps `lowest + n × gap` and the positions that they reach, if any.
fn phase(outer: &Conv, k: usize, slide: &Slide, lowest: usize, gap: usize) -> Option<Conv> {
    let (axis, stride) = (k + 1, slide.stride as isize);
    let size = (slide.size - lowest).div_ceil(gap);
    let highest = lowest + (size - 1) * gap;
    let reach = (highest * slide.dilation) as isize - slide.padding as isize;
    let (first, start) = (reach.rem_euclid(stride) as usize, -reach.div_euclid(stride));
    let positions = outer.features.shape[axis].checked_sub(first + 1)? / slide.stride + 1;
    let skipped = (start.max(0) as usize).min(outer.image.shape[axis]);
    let dilation = if size > 1 { gap * slide.dilation / slide.stride } else { 1 };
    let slide = Slide { size, stride: 1, dilation, padding: (-start).max(0) as usize };
    Some(Conv {
        image: outer.image.narrow(axis, skipped, outer.image.shape[axis] - skipped),
        filter: outer.filter.stepped(k, highest, size, -(gap as isize)),
        features: outer.features.stepped(axis, first, positions, stride),
        window: [&outer.window[..], &[slide]].concat(),
        ..*outer
    })
}
