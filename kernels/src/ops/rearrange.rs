//! Ops that move or repeat elements without changing them.

use super::pad::{pad_into, paddings};
use super::prelude::*;
use super::window::Format;

pub fn ops() -> Vec<Op> {
    let square = |cx: &Lowering| Shape::from_elem(cx.attr_int("block_size") as usize, 2);
    vec![
        op("BatchToSpace", move |cx| cx.ranked(0, 4).and_then(|_| batch_to_space(cx, &square(cx), 1)))
            .values(&["crops"])
            .on_device(),
        op("BatchToSpaceND", |cx| batch_to_space(cx, &cx.sizes(1)?, 2))
            .values(&["block_shape", "crops"])
            .on_device(),
        op("BroadcastTo", broadcast_to).values(&["shape"]),
        op("ConjugateTranspose", transpose).values(&["perm"]),
        op("DepthToSpace", depth_to_space).on_device(),
        op("Reverse", reverse_by_mask).values(&["dims"]),
        op("ReverseSequence", reverse_sequence).on_device(),
        op("ReverseV2", reverse).values(&["axis"]),
        op("Roll", roll).values(&["shift", "axis"]),
        op("SpaceToBatch", move |cx| cx.ranked(0, 4).and_then(|_| space_to_batch(cx, &square(cx), 1)))
            .values(&["paddings"])
            .on_device(),
        op("SpaceToBatchND", |cx| space_to_batch(cx, &cx.sizes(1)?, 2))
            .values(&["block_shape", "paddings"])
            .on_device(),
        op("SpaceToDepth", space_to_depth).on_device(),
        op("Tile", tile).values(&["multiples"]),
        op("Transpose", transpose).values(&["perm"]),
    ]
}

fn broadcast_to(cx: &mut Lowering) -> Result<()> {
    let (input, shape) = (cx.input(0), cx.sizes(1)?);
    ensure!(
        shape::broadcast(&input.shape, &shape)? == shape,
        "Unable to broadcast tensor of shape {:?} to tensor of shape {shape:?}",
        input.shape
    );
    shape::count(&shape)?;
    cx.emit(&input.broadcast(&shape), &shape)
}

fn transpose(cx: &mut Lowering) -> Result<()> {
    let (input, order) = (cx.input(0), cx.vector(1)?);
    ensure!(order.len() == input.rank(), "perm {order:?} must have {} entries", input.rank());
    shape::axis_set(&order, input.rank())?;
    let view =
        input.permute(&order.iter().map(|&axis| shape::axis(axis, input.rank())).collect::<Result<Shape>>()?);
    cx.emit(&view, &view.shape)
}

fn tile(cx: &mut Lowering) -> Result<()> {
    let (input, multiples) = (cx.input(0), cx.sizes(1)?);
    ensure!(multiples.len() == input.rank(), "multiples {multiples:?} must have {} entries", input.rank());
    let pairs = || multiples.iter().zip(&input.shape);
    let shape: Shape = pairs().map(|(multiple, &size)| multiple.saturating_mul(size)).collect();
    shape::count(&shape)?;
    let spaced = (0..input.rank()).fold(input.clone(), |view, axis| view.insert_axis(2 * axis));
    cx.emit(
        &spaced.broadcast(&pairs().flat_map(|(&multiple, &size)| [multiple, size]).collect::<Shape>()),
        &shape,
    )
}

fn reverse(cx: &mut Lowering) -> Result<()> {
    let input = cx.input(0);
    if input.is_empty() {
        return cx.alias(0, &input.shape);
    }
    let flipped = shape::axis_set(&cx.vector(1)?, input.rank())?;
    flip(cx, &flipped)
}

fn reverse_by_mask(cx: &mut Lowering) -> Result<()> {
    let shape = cx.input(0).shape;
    if let Some(&first) = shape.first() {
        ensure!(first > 0, "the first dimension must not be empty, but the shape is {shape:?}");
        cx.shaped(1, &[shape.len()])?;
    }
    let flipped: Vec<_> = cx.scalars(1).into_iter().map(|flag| flag.bits() != 0).collect();
    flip(cx, &flipped)
}

fn flip(cx: &mut Lowering, flipped: &[bool]) -> Result<()> {
    let input = cx.input(0);
    let view = (0..input.rank()).filter(|&axis| flipped[axis]).fold(input, |view, axis| view.flip(axis));
    cx.emit(&view, &view.shape)
}

fn reverse_sequence(cx: &mut Lowering) -> Result<()> {
    let (input, dims) = (bits(&cx.input(0)), ["seq_dim", "batch_dim"].map(|name| cx.attr_int(name)));
    let valid = dims[0] != dims[1] && dims.iter().all(|dim| (0..input.rank() as i64).contains(dim));
    ensure!(valid, "seq_dim and batch_dim {dims:?} must be two dimensions of shape {:?}", input.shape);
    let [time, batch] = dims.map(|dim| dim as usize);
    let lengths = cx.shaped(1, &[input.shape[batch]])?;
    let error = Error::invalid(format!("seq_lengths must be between 0 and {}", input.shape[time]));
    cx.fail_if(&lengths.shape, error, |s| !s.read(&lengths).is_below(input.shape[time] + 1));
    let lengths = (batch + 1..input.rank()).fold(lengths, |view, _| view.insert_axis(1));
    let output = bits(&cx.output(&input.shape)?);
    cx.map(&output, |s| {
        let (step, length) = (s.index(time), s.read(&lengths).cast(DType::I64));
        let shift = step.lt(length).select(length - 1 - step - step, 0);
        s.load(&input, s.flat_index() + shift * input.strides[time] as i64)
    });
    Ok(())
}

fn roll(cx: &mut Lowering) -> Result<()> {
    let (mut input, [_, shift, axis]) = (cx.at_least(0, 1)?, cx.inputs());
    ensure!(
        shift.rank() <= 1 && shift.shape == axis.shape,
        "shift and axis must be scalars or vectors of one size: {:?} vs. {:?}",
        shift.shape,
        axis.shape
    );
    let mut shifts = vec![0; input.rank()];
    for (shift, axis) in cx.integers(1).into_iter().zip(cx.integers(2)) {
        let axis = shape::axis(axis, input.rank())?;
        let length = input.shape[axis].max(1);
        shifts[axis] = (shifts[axis] + shift.rem_euclid(length as i64) as usize) % length;
    }
    let shifts = Vec::from_iter(shifts.into_iter().enumerate().filter(|&(_, shift)| shift > 0));
    if shifts.is_empty() {
        return cx.alias(0, &input.shape);
    }
    // Each axis doubles the copies, so only a few go in one pass.
    let (output, passes) = (cx.output(&input.shape)?, shifts.chunks(3));
    for (later, shifts) in (0..passes.len()).rev().zip(passes) {
        let rolled = if later == 0 { output.clone() } else { cx.temporary(input.dtype, &input.shape) };
        roll_into(cx, &rolled, &input, shifts);
        input = rolled;
    }
    Ok(())
}

/// Copies `input` with a shift along each of some axes.
fn roll_into(program: &mut Program, output: &View, input: &View, shifts: &[(usize, usize)]) {
    let [(axis, shift), ref others @ ..] = *shifts else { return program.copy(output, input) };
    let rest = input.shape[axis] - shift;
    roll_into(program, &output.narrow(axis, shift, rest), &input.narrow(axis, 0, rest), others);
    roll_into(program, &output.narrow(axis, 0, shift), &input.narrow(axis, rest, shift), others);
}

/// A spacious image and a deep one, both with channels last, as `[batch, y, x, block y, block x, channels]`.
fn as_blocks(spacious: &View, deep: &View, block: usize) -> (View, View) {
    let spacious = spacious
        .split_axis(2, &[deep.shape[2], block])
        .split_axis(1, &[deep.shape[1], block])
        .move_axis(2, 3);
    let deep = deep.split_axis(3, &spacious.shape[3..]);
    (spacious, deep)
}

fn space_to_depth(cx: &mut Lowering) -> Result<()> {
    let (format, block) = (Format::new(cx, 2)?, cx.attr_int("block_size") as usize);
    let input = format.input(cx, 0)?;
    let [batch, height, width, channels] = input.dims();
    ensure!(
        height % block == 0 && width % block == 0,
        "Image width {width} and height {height} should be divisible by block_size: {block}"
    );
    let output = format
        .output(cx, &[batch, height / block, width / block, shape::count(&[channels, block, block])?])?;
    let (source, target) = as_blocks(&input, &output, block);
    cx.copy(&target, &source);
    Ok(())
}

fn depth_to_space(cx: &mut Lowering) -> Result<()> {
    let (format, block) = (Format::new(cx, 2)?, cx.attr_int("block_size") as usize);
    let (input, area) = (format.input(cx, 0)?, shape::count(&[block, block])?);
    let [batch, height, width, channels] = input.dims();
    ensure!(channels % area == 0, "Input depth dimension {channels} should be divisible by: {area}");
    let output = format
        .output(cx, &[batch, height.saturating_mul(block), width.saturating_mul(block), channels / area])?;
    let (target, source) = as_blocks(&output, &input, block);
    cx.copy(&target, &source);
    Ok(())
}

/// The first input, and the paddings or crops at `index`, which have a pair for each of the `blocks`.
fn blocked(cx: &Lowering, blocks: &[usize], index: usize) -> Result<(View, Vec<[usize; 2]>)> {
    ensure!(!blocks.contains(&0), "All values in block_shape must be positive, but it is {blocks:?}");
    Ok((cx.at_least(0, blocks.len() + 1)?, paddings(cx, index, blocks.len())?))
}

fn space_to_batch(cx: &mut Lowering, blocks: &[usize], index: usize) -> Result<()> {
    let (input, pairs) = blocked(cx, blocks, index)?;
    let (mut padded, mut shape) = (input.shape.clone(), input.shape.clone());
    for (k, ([before, after], block)) in pairs.iter().zip(blocks).enumerate() {
        padded[k + 1] = padded[k + 1].saturating_add(before + after);
        ensure!(
            padded[k + 1] % block == 0,
            "padded_shape[{k}]={} is not divisible by block_shape[{k}]={block}",
            padded[k + 1]
        );
        (shape[0], shape[k + 1]) = (shape[0].saturating_mul(*block), padded[k + 1] / block);
    }
    shape::count(&shape)?;
    let mut space = input.clone();
    if padded != input.shape {
        space = cx.temporary(input.dtype, &padded);
        pad_into(cx, &space, &input, &[&[[0, 0]], &pairs[..]].concat(), None);
    }
    cx.emit(&space.blocks_first(blocks), &shape)
}

fn batch_to_space(cx: &mut Lowering, blocks: &[usize], index: usize) -> Result<()> {
    let ((input, crops), area) = (blocked(cx, blocks, index)?, shape::count(blocks)?);
    ensure!(
        input.shape[0] % area == 0,
        "Input batch dimension ({}) is not divisible by product of block sizes ({area})",
        input.shape[0]
    );
    let mut whole = shape::splice(&input.shape, 0, &[input.shape[0] / area]);
    let mut shape = whole.clone();
    for (k, ([before, after], block)) in crops.iter().zip(blocks).enumerate() {
        whole[k + 1] = whole[k + 1].saturating_mul(*block);
        ensure!(before + after <= whole[k + 1], "crops {crops:?} leave a negative size");
        shape[k + 1] = whole[k + 1] - before - after;
    }
    let output = cx.output(&shape)?;
    let space = if whole == shape { output.clone() } else { cx.temporary(input.dtype, &whole) };
    let target = space.blocks_first(blocks);
    cx.copy(&target, &input.reshape(&target.shape));
    if whole != shape {
        cx.copy(
            &output,
            &crops.iter().zip(1..).fold(space, |view, (crop, axis)| view.narrow(axis, crop[0], shape[axis])),
        );
    }
    Ok(())
}
