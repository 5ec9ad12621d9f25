//! Kernels that beat the portable evaluator and the default decompositions.
//!
//! Those with a window take `F32` or `F64` with the channels side by side. [`rewrite`] brings the rest into
//! that form. No result depends on the number of threads.

mod bfloat;
pub mod chain;
mod conv;
mod depthwise;
mod foresight;
mod image;
mod normalize;
mod padded;
mod pool;
mod random;
mod resample;
mod rewrite;
mod shifting;
mod sliding;
mod softmax;
mod stages;
mod sums;
mod sweep;
mod winograd;

pub use rewrite::rewrite;
pub use stages::{Layout, Packed};
use tfplug_device::eval::{HostKernel, Isa};
use tfplug_device::{DType, Prepared, Primitive, with_vector};

/// The tuned kernel for `primitive`, or else the portable evaluator's, if there is either.
pub fn or_portable(primitive: &Primitive, isa: Isa) -> Option<HostKernel> {
    routine(primitive, isa).or_else(|| HostKernel::with_isa(primitive, isa))
}

/// What `hold` makes of a kernel, with the workspace that it needs.
pub fn prepared<K>(kernel: HostKernel, hold: impl FnOnce(HostKernel) -> K) -> Prepared<K> {
    let workspace = kernel.workspace();
    Prepared::with_workspace(hold(kernel), workspace)
}

/// The tuned kernel for `primitive`, if there is one.
pub fn routine(primitive: &Primitive, isa: Isa) -> Option<HostKernel> {
    let plain = || primitive.views().all(|(view, _)| image::is_plain(view));
    match primitive {
        _ if rewrite::is_better_along_lines(primitive) => None,
        Primitive::Matmul(matmul) => bfloat::kernel(isa, matmul),
        Primitive::Conv(conv) if !rewrite::is_ready(conv) => None,
        Primitive::Conv(conv) if depthwise::suits(conv) => {
            Some(with_vector!(isa, conv.image.dtype, V => depthwise::kernel::<V>(isa, conv)))
        }
        Primitive::Conv(conv) => Some(conv::stages(isa, conv, 1).into()),
        Primitive::Pool(pool) if plain() && !rewrite::is_separable(pool) => {
            Some(with_vector!(isa, pool.image.dtype, V => pool::forward::<V>(isa, pool)))
        }
        Primitive::PoolGrad(grad) if plain() && pool::is_countable(grad) && pool::has_one_layout(grad) => {
            Some(with_vector!(isa, grad.image_grad.dtype, V => pool::gradient::<V>(grad)))
        }
        Primitive::Softmax(wide) if wide.input.dtype == DType::F64 => softmax::kernel(isa, wide),
        #[cfg(target_arch = "x86_64")]
        Primitive::Map(_) | Primitive::Reduce(_) | Primitive::Softmax(_) => {
            crate::jit::routine(primitive, isa)
        }
        Primitive::Normalize(normalize) => normalize::kernel(isa, normalize),
        Primitive::Resample(resample) if [resample.image.dtype, resample.output.dtype] == [DType::F32; 2] => {
            Some(with_vector!(isa, DType::F32, V => resample::kernel::<V>(isa, resample)))
        }
        Primitive::Random(random) => random::kernel(isa, random),
        _ => None,
    }
}

/// For a product or a convolution whose right operand or filter serves so many runs: a kernel that prepares
/// those weights once, and one that uses them. `None` if that would gain nothing.
pub fn packed(primitive: &Primitive, isa: Isa, uses: usize) -> Option<Packed> {
    match primitive {
        _ if rewrite::is_better_along_lines(primitive) => None,
        Primitive::Matmul(matmul) if bfloat::kernel(isa, matmul).is_none() => {
            stages::of_matmul(isa, matmul, uses)?.packed()
        }
        Primitive::Conv(conv) if rewrite::is_ready(conv) && !depthwise::suits(conv) => {
            conv::stages(isa, conv, uses).packed()
        }
        _ => None,
    }
}
