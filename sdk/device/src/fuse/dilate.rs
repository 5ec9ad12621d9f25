//! Turns a convolution of images whose pixels were dealt out into the batch into a dilated one of the images.
//!
//! That is how TensorFlow writes a dilated layer. The result is dealt out in its turn, which cancels with the step
//! that gathers it. So no copies remain, and the batch stays outermost for [chains](super::chain).

use super::forward::copy;
use super::history::History;
use super::space::{as_copy, is_acceptable};
use crate::primitive::{Conv, ConvPass};
use crate::program::Step;
use crate::{Primitive, Program, Shape, View};

pub fn run(program: &mut Program) {
    let mut writes = History::default();
    for step in std::mem::take(&mut program.steps) {
        let better = match &step.primitive {
            Primitive::Conv(conv) => dilated(program, conv, &writes),
            _ => None,
        };
        let (first, second) = better.unwrap_or((step, None));
        for step in std::iter::once(first).chain(second) {
            writes.add_writes(program.steps.len(), &step.primitive);
            program.steps.push(step);
        }
    }
}

/// The dilated convolution, and the copy that deals its result out, unless that is a filter.
fn dilated(program: &mut Program, old: &Conv, writes: &History) -> Option<(Step, Option<Step>)> {
    let mut conv = old.clone();
    let (given, other) = match old.pass {
        ConvPass::ImageGrad => (&mut conv.features, &mut conv.image),
        _ => (&mut conv.image, &mut conv.features),
    };
    let blocks;
    (*given, blocks) = undealt(&program.steps, given, writes)?;
    for (slide, block) in conv.window.iter_mut().zip(&blocks).filter(|(_, block)| **block > 1) {
        slide.dilation = slide.dilation.checked_mul(*block).filter(|_| slide.stride == 1)?;
        slide.padding = slide.padding.checked_mul(*block)?;
    }
    let deal = if old.pass == ConvPass::FilterGrad {
        (*other, _) = undealt(&program.steps, other, writes).filter(|(_, others)| *others == blocks)?;
        None
    } else {
        let result = program.temporary(other.dtype, &gathered_shape(other, &blocks)?);
        let dealt = result.blocks_first(&blocks).bitcast(other.dtype.unsigned());
        Some(copy(&std::mem::replace(other, result).try_reshape(&dealt.shape)?.bitcast(dealt.dtype), &dealt))
    };
    let primitive = Primitive::Conv(conv);
    is_acceptable(&primitive).then_some((Step { primitive, params: vec![] }, deal))
}

/// The images that `dealt` was copied from, if they are still there, and the block of each spatial dimension.
fn undealt(steps: &[Step], dealt: &View, writes: &History) -> Option<(View, Shape)> {
    let time = writes.latest(dealt, steps.len())?.step;
    let (target, source) = as_copy(&steps[time].primitive)?;
    let is_whole = [target, dealt].iter().all(|view| view.is_contiguous() && !view.is_empty())
        && target.flatten().mirrors(&dealt.flatten())
        && writes.spares_inputs(&steps[time].primitive, time..steps.len());
    if !is_whole {
        return None;
    }
    // From one dealt pixel to the next along a dimension is a block of the source's.
    let last = dealt.rank() - 1;
    let (mut blocks, mut pitch) = (Shape::from_elem(1, last - 1), dealt.shape[last]);
    for axis in (1..last).rev().filter(|&axis| dealt.shape[axis] > 1) {
        let step = distance(source, dealt.strides[axis] as usize);
        blocks[axis - 1] = usize::try_from(step).ok().map(|step| step / pitch).filter(|&block| block > 0)?;
        pitch *= dealt.shape[axis] * blocks[axis - 1];
    }
    let shape = gathered_shape(dealt, &blocks)?;
    let images = View { offset: source.offset, ..View::contiguous(source.buffer, dealt.dtype, &shape) };
    images.blocks_first(&blocks).try_reshape(&source.shape)?.mirrors(source).then_some((images, blocks))
}

/// The elements in memory from a view's first to its number `index`.
fn distance(view: &View, mut index: usize) -> isize {
    let along = |(&size, &stride): (&usize, &isize)| {
        let place = index % size;
        index /= size;
        place as isize * stride
    };
    view.shape.iter().zip(&view.strides).rev().map(along).sum()
}

/// The shape of the images that `blocks` deal out as `dealt`, if there are such and they differ from it.
fn gathered_shape(dealt: &View, blocks: &[usize]) -> Option<Shape> {
    let (mut shape, area) = (dealt.shape.clone(), crate::view::count(blocks));
    (area > 1 && shape[0].is_multiple_of(area)).then(|| {
        shape[0] /= area;
        shape[1..].iter_mut().zip(blocks).for_each(|(size, block)| *size *= block);
        shape
    })
}
