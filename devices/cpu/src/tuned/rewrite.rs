//! Brings primitives into the form that the tuned kernels take.

use tfplug_device::primitive::{Combiner, Conv, ConvPass, Pool, PoolGrad, Resample};
use tfplug_device::{DType, Primitive, Program, View};

use super::image::{STILL, is_plain};
use super::pool::is_countable;

/// With more filters to a channel than this, a depthwise convolution is better left to matrix products.
const MOST_MULTIPLIED: usize = 8;
/// The pixels that fill a vector.
const LONG_LINE: usize = 16;

/// Appends steps that do what `primitive` does, if that leads to a tuned kernel, and says whether it did.
pub fn rewrite(program: &mut Program, primitive: &Primitive) -> bool {
    match primitive {
        _ if is_better_along_lines(primitive) => return false,
        Primitive::Conv(conv) if !is_laid_out(conv) => lay_out(program, conv),
        Primitive::Conv(conv) if is_multiplied(conv) => repeat_channels(program, conv),
        // A window of nothing but padding gives the lowest value of the type, which widening would change.
        Primitive::Pool(pool) if pool.image.dtype.is_half() && may_miss_image(pool) => return false,
        Primitive::Pool(pool) if is_separable(pool) => pool_in_turn(program, pool),
        Primitive::Pool(pool) if pool.image.dtype.is_float() => {
            let image = plain(program, &pool.image);
            write_plain(program, &pool.pooled, |pooled| Pool { image, pooled, ..pool.clone() }.into());
        }
        Primitive::PoolGrad(grad) if grad.image_grad.dtype.is_float() && is_countable(grad) => {
            let dtype = grad.image_grad.dtype.computed();
            let image = grad.image.as_ref().map(|image| program.contiguous(image, dtype));
            let pooled_grad = plain(program, &grad.pooled_grad);
            program.through(&grad.image_grad, dtype, |program, image_grad| {
                program.push(PoolGrad { image, pooled_grad, image_grad: image_grad.clone(), ..grad.clone() });
            });
        }
        Primitive::Resample(resample) if resample.output.dtype.computed() == DType::F32 => {
            let image = program.contiguous(&resample.image, DType::F32);
            program.through(&resample.output, DType::F32, |program, output| {
                program.push(Resample { image, output: output.clone(), ..resample.clone() });
            });
        }
        _ => return false,
    }
    true
}

/// Whether windows slide over a single channel, for which the default decomposition is faster. Its vectors then run
/// along the lines.
pub fn is_better_along_lines(primitive: &Primitive) -> bool {
    let (image, result, window) = match primitive {
        Primitive::Conv(Conv { pass: ConvPass::Forward, image, features, window, .. }) => {
            (image, features, window)
        }
        Primitive::Pool(pool) if !is_separable(pool) => (&pool.image, &pool.pooled, &pool.window),
        _ => return false,
    };
    matches!((&image.shape[..], &result.shape[..]), ([.., 1], &[.., width, 1]) if width >= LONG_LINE)
        && image.dtype == DType::F32
        && window.last().is_some_and(|across| across.stride == 1)
}

/// Whether a convolution needs no rewriting.
pub fn is_ready(conv: &Conv) -> bool {
    is_laid_out(conv) && !is_multiplied(conv)
}

fn is_laid_out(Conv { image, features, .. }: &Conv) -> bool {
    is_plain(image) && is_plain(features)
}

fn is_multiplied(Conv { filter, groups, .. }: &Conv) -> bool {
    matches!(filter.shape[..], [.., 1, filters] if *groups > 1 && (2..=MOST_MULTIPLIED).contains(&(filters / groups)))
}

fn may_miss_image(Pool { image, pooled, window, .. }: &Pool) -> bool {
    window.iter().zip(1..).any(|(slide, axis)| {
        let last_start = pooled.shape[axis].saturating_sub(1) * slide.stride;
        slide.dilation > 1 || slide.padding >= slide.size || last_start >= slide.padding + image.shape[axis]
    })
}

/// Whether pooling across, and then along the other dimensions, reads far fewer pixels than whole windows do.
pub fn is_separable(pool @ Pool { image, pooled, window, .. }: &Pool) -> bool {
    let [others @ .., across] = &window[..] else { return false };
    let lines = |view: &View| view.shape[1..=others.len()].iter().product::<usize>() as f64;
    let (taps, across) = (others.iter().map(|slide| slide.size as f64).product::<f64>(), across.size as f64);
    let apart = lines(image) * across + lines(pooled) * taps;
    is_plain(image) && !may_miss_image(pool) && 2.0 * apart < lines(pooled) * taps * across
}

fn pool_in_turn(program: &mut Program, pool @ Pool { image, pooled, window, .. }: &Pool) {
    let (last, mut shape) = (window.len() - 1, image.shape.clone());
    shape[last + 1] = pooled.shape[last + 1];
    let (lines, mut across, mut others) =
        (program.temporary(image.dtype, &shape), window.clone(), window.clone());
    across[..last].fill(STILL);
    others[last] = STILL;
    program.push(Pool { pooled: lines.clone(), window: across, ..pool.clone() });
    program.push(Pool { image: lines, window: others, ..pool.clone() });
}

fn plain(program: &mut Program, view: &View) -> View {
    if is_plain(view) { view.clone() } else { program.contiguous(view, view.dtype.computed()) }
}

/// Appends the primitive that `writer` makes for a plain form of `view`.
fn write_plain(program: &mut Program, view: &View, writer: impl FnOnce(View) -> Primitive) {
    if is_plain(view) {
        return program.push(writer(view.clone()));
    }
    program.through(view, view.dtype.computed(), |program, view| program.push(writer(view.clone())));
}

fn lay_out(program: &mut Program, conv: &Conv) {
    let dtype = conv.filter.dtype.computed();
    match conv.pass {
        ConvPass::Forward => {
            let (image, filter) = (plain(program, &conv.image), program.contiguous(&conv.filter, dtype));
            write_plain(program, &conv.features, |features| {
                Conv { image, filter, features, ..conv.clone() }.into()
            });
        }
        ConvPass::ImageGrad => {
            let (features, filter) =
                (plain(program, &conv.features), program.contiguous(&conv.filter, dtype));
            write_plain(program, &conv.image, |image| {
                Conv { image, filter, features, ..conv.clone() }.into()
            });
        }
        ConvPass::FilterGrad => {
            let (image, features) = (plain(program, &conv.image), plain(program, &conv.features));
            program.through(&conv.filter, dtype, |program, filter| {
                program.push(Conv { image, filter: filter.clone(), features, ..conv.clone() });
            });
        }
    }
}

/// Gives each filter its own copy of its channel.
fn repeat_channels(program: &mut Program, conv: &Conv) {
    let (last, filters) = (conv.image.rank() - 1, conv.filter.shape[conv.filter.rank() - 1]);
    let image = program.temporary(conv.image.dtype, &[&conv.image.shape[..last], &[filters]].concat());
    let copies = image.split_axis(last, &[conv.groups, filters / conv.groups]);
    if conv.pass != ConvPass::ImageGrad {
        program.copy(&copies, &conv.image.insert_axis(last + 1));
    }
    program.push(Conv { image, groups: filters, ..conv.clone() });
    if conv.pass == ConvPass::ImageGrad {
        program.reduce(&conv.image, &[filters / conv.groups], Combiner::Sum, |s| s.read(&copies));
    }
}
