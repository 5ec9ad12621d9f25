//! One vector loop for each operation of an expression.
//!
//! The loops take whole blocks of [`LANES`] elements, and read a block before they write it. So they need
//! neither a scalar tail nor a test for overlap, which keeps several hundred of them small.

use std::slice;

use super::number::with_type;
use super::{Float, Isa, Number, Real, halves, math};
use crate::DType;
use crate::expr::{Binary, Unary};

/// The elements in a block.
pub const LANES: usize = 16;

/// The arguments of a [`Kernel`].
pub struct Call {
    pub isa: Isa,
    /// It is apart from each source, or is that very source.
    pub target: *mut u8,
    pub sources: [*const u8; 3],
    /// Blocks from each block of a source to the next: one, or zero to repeat the first.
    pub steps: [usize; 3],
    pub blocks: usize,
    /// Memory that will be wanted soon, and need not exist. A line of each is asked for with every block.
    pub ahead: [*const u8; 2],
}

/// Computes `blocks` blocks of the target. The caller vouches that they, and those of the sources, exist.
pub type Kernel = unsafe fn(&Call);

/// A kernel, and about how many picoseconds it takes for an element.
pub type Costed = (Kernel, usize);

const CHEAP: usize = 30;
const ELEMENTARY: usize = 300;
const SCALAR: usize = 5000;

/// Makes a kernel of `|a: A, ..| -> O { .. }`.
///
/// With `if` and `else`, the first form is taken only for blocks that meet the condition in every lane, on
/// processors with fused multiply-add.
macro_rules! kernel {
    (|$($name:ident: $type:ty),*| -> $out:ty $fast:block $(if $covered:block else $exact:block)?) => {{
        unsafe fn run(call: &Call) {
            call.isa.run(#[inline(always)] |_fused| {
                let Call { target, mut sources, steps, blocks, ahead, .. } = *call;
                for block in 0..blocks {
                    ahead.into_iter().for_each(|start| super::prefetch(start.wrapping_add(64 * block)));
                    let mut source = 0..;
                    $(
                        let index = source.next().unwrap_or(0);
                        // SAFETY: the caller vouches for the block.
                        let $name = unsafe { sources[index].cast::<[$type; LANES]>().read() };
                        sources[index] = sources[index].wrapping_add(steps[index] * size_of::<[$type; LANES]>());
                    )*
                    let mut result = [<$out>::default(); LANES];
                    kernel!(@block result, _fused, [$($name: $type),*] $out, $fast $($covered $exact)?);
                    // SAFETY: as above.
                    unsafe { target.cast::<[$out; LANES]>().add(block).write(result) };
                    super::keep_rolled();
                }
            });
        }
        run as Kernel
    }};
    (@block $result:ident, $fused:ident, [$($name:ident: $type:ty),*] $out:ty, $fast:block) => {
        for lane in 0..LANES {
            $(let $name = $name[lane];)*
            $result[lane] = $fast;
        }
    };
    (@block $result:ident, $fused:ident, [$($name:ident: $type:ty),*] $out:ty, $fast:block $covered:block $exact:block) => {
        #[cold]
        #[inline(never)]
        #[allow(unused_variables)]
        fn mend(mut result: [$out; LANES], all: bool, $($name: [$type; LANES]),*) -> [$out; LANES] {
            // Hiding the count keeps this rare loop from being unrolled.
            for lane in 0..std::hint::black_box(LANES) {
                $(let $name = $name[lane];)*
                let covered = $covered;
                if all || !covered {
                    result[lane] = $exact;
                }
            }
            result
        }
        let mut covered = $fused;
        if $fused {
            kernel!(@block $result, $fused, [$($name: $type),*] $out, $fast);
            #[allow(unused_variables)]
            for lane in 0..LANES {
                $(let $name = $name[lane];)*
                covered &= $covered;
            }
        }
        if !covered {
            $result = mend($result, !$fused, $($name),*);
        }
    };
}

/// Makes a kernel for each of a set of types, named `T`, and picks the one for `$dtype`.
macro_rules! typed {
    ($dtype:expr, $set:tt, $($kernel:tt)*) => {
        with_type!($dtype, T: $set => kernel!($($kernel)*))
    };
}

/// Passes its source on, which spreads a repeated block.
pub fn copy(dtype: DType) -> Costed {
    (typed!(dtype, bits, |a: T| -> T { a }), CHEAP)
}

pub fn select(dtype: DType) -> Costed {
    (typed!(dtype, bits, |test: u8, a: T, b: T| -> T { if test != 0 { a } else { b } }), CHEAP)
}

pub fn unary(op: Unary, dtype: DType) -> Costed {
    let kernel = match op {
        Unary::Neg if dtype.is_float() => typed!(dtype, reals, |a: T| -> T { -a }),
        Unary::Neg => typed!(dtype, bits, |a: T| -> T { a.wrapping_neg() }),
        Unary::Abs if dtype.is_float() => typed!(dtype, reals, |a: T| -> T { a.abs() }),
        Unary::Abs => typed!(dtype, signed, |a: T| -> T { a.wrapping_abs() }),
        Unary::Not if dtype == DType::Bool => kernel!(|a: u8| -> u8 { a ^ 1 }),
        Unary::Not => typed!(dtype, bits, |a: T| -> T { !a }),
        Unary::PopCount => typed!(dtype, bits, |a: T| -> T { a.count_ones() as T }),
        Unary::Floor => typed!(dtype, reals, |a: T| -> T { a.floor() }),
        Unary::Ceil => typed!(dtype, reals, |a: T| -> T { a.ceil() }),
        Unary::Trunc => typed!(dtype, reals, |a: T| -> T { a.trunc() }),
        Unary::Rint => typed!(dtype, reals, |a: T| -> T { a.round_ties_even() }),
        Unary::Sqrt => typed!(dtype, reals, |a: T| -> T { a.sqrt() }),
        Unary::Rsqrt => typed!(dtype, reals, |a: T| -> T { 1.0 / a.sqrt() }),
        Unary::Lgamma if dtype == DType::F32 => {
            let kernel = kernel!(|a: f32| -> f32 { math::lgamma(a) } if { (a != 0.0) & (a.abs() < 1e30) } else { lgamma(a.into()) as f32 });
            return (kernel, 4 * ELEMENTARY);
        }
        Unary::Lgamma => return (kernel!(|a: f64| -> f64 { lgamma(a) }), SCALAR),
        _ => return (elementary(op, dtype), ELEMENTARY),
    };
    (kernel, CHEAP)
}

#[inline(never)]
fn lgamma(x: f64) -> f64 {
    libm::lgamma_r(x).0
}

fn elementary(op: Unary, dtype: DType) -> Kernel {
    /// `$fast` below `$limit` in size, and `$exact` elsewhere.
    macro_rules! function {
        ($fast:expr, $exact:expr) => {
            typed!(dtype, reals, |a: T| -> T { $fast(a) } if { true } else { $exact(a.to_f64()) as T })
        };
        ($fast:expr, $exact:expr, $limit:expr) => {
            typed!(dtype, reals, |a: T| -> T { $fast(a) } if { a.abs() < T::of($limit) } else { $exact(a.to_f64()) as T })
        };
    }
    match op {
        Unary::Exp => function!(math::exp, f64::exp),
        Unary::Expm1 => function!(math::expm1, f64::exp_m1),
        Unary::Log => function!(math::log, f64::ln),
        Unary::Log1p => function!(math::log1p, f64::ln_1p),
        Unary::Sin => function!(math::sin, f64::sin, math::LARGEST_ANGLE),
        Unary::Cos => function!(math::cos, f64::cos, math::LARGEST_ANGLE),
        Unary::Tan => function!(math::tan, f64::tan, math::LARGEST_ANGLE),
        Unary::Asin => function!(math::asin, f64::asin),
        Unary::Acos => function!(math::acos, f64::acos),
        Unary::Atan => function!(math::atan, f64::atan),
        Unary::Sinh => function!(math::sinh, f64::sinh, 88.0),
        Unary::Cosh => function!(math::cosh, f64::cosh, 88.0),
        Unary::Tanh => function!(math::tanh, f64::tanh),
        Unary::Asinh => function!(math::asinh, libm::asinh, 1e18),
        Unary::Acosh => function!(math::acosh, acosh, 1e18),
        Unary::Atanh => function!(math::atanh, libm::atanh),
        Unary::Erf => function!(math::erf, libm::erf),
        Unary::Erfc => function!(math::erfc, libm::erfc),
        Unary::Sigmoid => function!(math::sigmoid, sigmoid),
        _ => unreachable!("{op:?} is not an elementary function"),
    }
}

/// `libm` gives a number for some large negative arguments.
fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

fn sigmoid(x: f64) -> f64 {
    let small = (-x.abs()).exp();
    (if x > 0.0 { 1.0 } else { small }) / (1.0 + small)
}

pub fn binary(op: Binary, dtype: DType) -> Costed {
    let kernel = match op {
        Binary::Add => typed!(dtype, rings, |a: T, b: T| -> T { a.plus(b) }),
        Binary::Sub => typed!(dtype, rings, |a: T, b: T| -> T { a.minus(b) }),
        Binary::Mul => typed!(dtype, rings, |a: T, b: T| -> T { a.times(b) }),
        Binary::Div if dtype.is_float() => typed!(dtype, reals, |a: T, b: T| -> T { a / b }),
        Binary::Div | Binary::Rem | Binary::Pow | Binary::Atan2 => {
            return (costly(op, dtype), 2 * ELEMENTARY);
        }
        Binary::Min => typed!(dtype, numbers, |a: T, b: T| -> T { a.least(b) }),
        Binary::Max => typed!(dtype, numbers, |a: T, b: T| -> T { a.greatest(b) }),
        Binary::And => typed!(dtype, bits, |a: T, b: T| -> T { a & b }),
        Binary::Or => typed!(dtype, bits, |a: T, b: T| -> T { a | b }),
        Binary::Xor => typed!(dtype, bits, |a: T, b: T| -> T { a ^ b }),
        Binary::Shl => typed!(dtype, bits, |a: T, b: T| -> T { a.wrapping_shl(b as _) }),
        Binary::Shr => typed!(dtype, integers, |a: T, b: T| -> T { a.wrapping_shr(b as _) }),
        Binary::MulHigh => kernel!(|a: u32, b: u32| -> u32 { ((u64::from(a) * u64::from(b)) >> 32) as u32 }),
        Binary::Eq => typed!(dtype, rings, |a: T, b: T| -> u8 { (a == b).into() }),
        Binary::Ne => typed!(dtype, rings, |a: T, b: T| -> u8 { (a != b).into() }),
        Binary::Lt => typed!(dtype, numbers, |a: T, b: T| -> u8 { (a < b).into() }),
        Binary::Le => typed!(dtype, numbers, |a: T, b: T| -> u8 { (a <= b).into() }),
    };
    (kernel, CHEAP)
}

/// Integers below this size divide exactly as `f64`, which has a vector instruction for it.
const EXACT: f64 = (1u64 << 51) as f64;

/// `a / b` rounded towards zero, or zero if `b` is, for whole numbers below [`EXACT`] in size.
#[inline(always)]
fn quotient(a: f64, b: f64) -> i64 {
    // In a sum with this number, the low bits are those of the integer.
    const SHIFTER: f64 = 3.0 * EXACT;
    let whole = (a / b).trunc();
    // Testing the result, not the divisor, keeps the compiler from branching round the division.
    let whole = if whole.abs() <= EXACT { whole } else { 0.0 };
    (whole + SHIFTER).to_bits().wrapping_sub(SHIFTER.to_bits()) as i64
}

/// From this size on, a divisor could leave too much of a 64-bit number for the second step of `divided!`.
const WIDE_DIVISOR: f64 = (1u64 << 34) as f64;

/// Whether `divided!` is right.
#[inline(always)]
fn divides(a: f64, b: f64) -> bool {
    (b.abs() < WIDE_DIVISOR) | (a.abs() < EXACT) & (b.abs() < EXACT)
}

/// `a / b` for integers of type `T`, or zero if `b` is. One of 64 bits takes two steps, of which the first never
/// overshoots.
macro_rules! divided {
    ($a:ident, $b:ident) => {{
        let shrunk = $a as f64 * const { (1.0 - 4.0 * f64::EPSILON) / 65536.0 };
        let high = if size_of::<T>() == 8 { (quotient(shrunk, $b as f64) << 16) as T } else { 0 };
        high.plus(quotient($a.minus(high.times($b)) as f64, $b as f64) as T)
    }};
}

fn costly(op: Binary, dtype: DType) -> Kernel {
    match op {
        Binary::Div => typed!(dtype, integers, |a: T, b: T| -> T {
            divided!(a, b)
        } if { divides(a as f64, b as f64) } else { a.over(b) }),
        Binary::Rem if dtype.is_integer() => typed!(dtype, integers, |a: T, b: T| -> T {
            a.minus(b.times(divided!(a, b))) & T::from(b != 0).wrapping_neg()
        } if { divides(a as f64, b as f64) } else {
            if b == 0 { 0 } else { a.wrapping_rem(b) }
        }),
        Binary::Rem => typed!(dtype, reals, |a: T, b: T| -> T {
            math::fmod(a, b)
        } if { ((a / b).abs() < 0.5 / T::EPSILON) & b.is_finite() } else { a % b }),
        Binary::Pow => {
            typed!(dtype, reals, |a: T, b: T| -> T { math::pow(a, b) } if { true } else { a.powf(b) })
        }
        _ => typed!(dtype, reals, |a: T, b: T| -> T {
            math::atan2(a, b)
        } if { (a.abs() + b.abs() >= T::MIN_POSITIVE) & (a.abs() + b.abs() <= T::MAX) } else { a.atan2(b) }),
    }
}

/// `None` if the bits stay as they are.
pub fn cast(from: DType, to: DType) -> Option<Costed> {
    /// `$kernel` for each pair of a type `S` from one set and a type `T` from another.
    macro_rules! pairs {
        ($sources:tt, $targets:tt, $($kernel:tt)*) => {
            with_type!(from, S: $sources => typed!(to, $targets, $($kernel)*))
        };
    }
    let kernel: Kernel = match (from, to) {
        (DType::F16, _) => widen::<false>,
        (DType::BF16, _) => widen::<true>,
        (_, DType::F16) => narrow::<false>,
        (_, DType::BF16) => narrow::<true>,
        (_, DType::Bool) => typed!(from, rings, |a: T| -> u8 { (a != T::ZERO).into() }),
        (DType::F32, DType::F64) => kernel!(|a: f32| -> f64 { a.into() }),
        (DType::F64, DType::F32) => kernel!(|a: f64| -> f32 { a as f32 }),
        (DType::F32 | DType::F64, _) => pairs!(reals, integers, |a: S| -> T {
            // This is `a as T`, which by itself does not become vector code.
            const BEYOND: S = (T::MAX / 2 + 1) as S * 2.0;
            let number = if a.is_nan() { 0.0 } else { a };
            let above = if number > T::MIN as S { number } else { T::MIN as S };
            let inside = if above < BEYOND.next_down() { above } else { BEYOND.next_down() };
            // SAFETY: the value is in the range of the type.
            let whole: T = unsafe { inside.to_int_unchecked() };
            whole | T::from(a >= BEYOND).wrapping_neg() & T::MAX
        }),
        (_, DType::F32 | DType::F64) => pairs!(integers, reals, |a: S| -> T { a as T }),
        _ if from.size() == to.size() => return None,
        _ if from.size() > to.size() || !from.is_signed() => pairs!(bits, bits, |a: S| -> T { a as T }),
        (DType::I8, _) => typed!(to.unsigned(), [U16 u16, U32 u32, U64 u64], |a: i8| -> T { a as T }),
        (DType::I16, _) => typed!(to.unsigned(), [U32 u32, U64 u64], |a: i16| -> T { a as T }),
        _ => kernel!(|a: i32| -> i64 { a.into() }),
    };
    Some((kernel, CHEAP))
}

unsafe fn widen<const BRAIN: bool>(call: &Call) {
    // SAFETY: the caller vouches for the blocks, which cannot overlap since their sizes differ.
    let (target, source) = unsafe { call.as_slices() };
    halves::widen(call.isa, if BRAIN { DType::BF16 } else { DType::F16 }, target, source);
}

unsafe fn narrow<const BRAIN: bool>(call: &Call) {
    // SAFETY: as in `widen`.
    let (target, source) = unsafe { call.as_slices() };
    halves::narrow(call.isa, if BRAIN { DType::BF16 } else { DType::F16 }, target, source);
}

impl Call {
    /// The target and the first source, which is not repeated.
    unsafe fn as_slices<'a, T, S>(&self) -> (&'a mut [T], &'a [S]) {
        let count = self.blocks * LANES;
        // SAFETY: the caller vouches for the blocks.
        unsafe {
            (
                slice::from_raw_parts_mut(self.target.cast(), count),
                slice::from_raw_parts(self.sources[0].cast(), count),
            )
        }
    }
}

/// Looks the sum of its first source and its third, which is repeated, up in a table: the second source, whose
/// step is instead its length.
pub fn load(dtype: DType) -> Costed {
    unsafe fn run<T: Number>(call: &Call) {
        let (indices, table, length) =
            (call.sources[0].cast::<[u64; LANES]>(), call.sources[1].cast::<T>(), call.steps[1]);
        let (target, length) = (call.target.cast::<[T; LANES]>(), length as u64);
        call.isa.run(
            #[inline(always)]
            move |_| {
                for block in 0..call.blocks {
                    // SAFETY: the caller vouches for the blocks and the table, and each index is checked.
                    unsafe {
                        let indices = &*indices.add(block);
                        // The volatile reads keep the compiler from piecing vectors together out of single lanes.
                        let (base, first) =
                            (call.sources[2].cast::<u64>().read(), indices.as_ptr().read_volatile());
                        let is_run = (0..LANES).fold(true, |is_run, lane| {
                            is_run & (indices[lane] == first.wrapping_add(lane as u64))
                        });
                        let first = first.wrapping_add(base);
                        if is_run && first < length.saturating_sub(LANES as u64 - 1) {
                            target.add(block).write(table.add(first as usize).cast::<[T; LANES]>().read());
                            continue;
                        }
                        for lane in 0..LANES {
                            let index = indices.as_ptr().add(lane).read_volatile().wrapping_add(base);
                            let element = if index < length { table.add(index as usize) } else { &T::ZERO };
                            target.add(block).cast::<T>().add(lane).write(element.read());
                        }
                    }
                }
            },
        );
    }
    (with_type!(dtype, T: bits => run::<T> as Kernel), ELEMENTARY)
}

pub const ROW_OPS: [Binary; 6] =
    [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Min, Binary::Max];

/// The place of `op` in [`ROW_OPS`].
pub const fn row_op(op: Binary) -> usize {
    let mut place = 0;
    while ROW_OPS[place] as u8 != op as u8 {
        place += 1;
    }
    place
}

/// Combines one row into another with one of [`ROW_OPS`].
#[derive(Clone, Copy)]
pub struct RowOp {
    isa: Isa,
    size: usize,
    kernel: Kernel,
    /// Takes elements where the kernel takes blocks.
    scalar: Kernel,
}

impl RowOp {
    pub fn new(isa: Isa, op: Binary, dtype: DType) -> Self {
        unsafe fn scalar<T: Number, const OP: u8>(call: &Call) {
            let [left, right, _] = call.sources.map(<*const u8>::cast::<T>);
            for index in 0..call.blocks.min(LANES - 1) {
                // SAFETY: the caller vouches for the elements. They are too few to be worth vector code.
                unsafe {
                    let value =
                        left.add(index).read_volatile().combine(ROW_OPS[OP as usize], *right.add(index));
                    call.target.cast::<T>().add(index).write(value);
                }
            }
        }
        let place = row_op(op);
        let scalar = with_type!(dtype, T: numbers => {
            [scalar::<T, 0>, scalar::<T, 1>, scalar::<T, 2>, scalar::<T, 3>, scalar::<T, 4>, scalar::<T, 5>][place]
        });
        Self { isa, size: dtype.size(), kernel: binary(op, dtype).0, scalar }
    }

    /// `target[k] = op(left[k], right[k])` for each `k` below `count`.
    ///
    /// # Safety
    ///
    /// The rows exist and have the type given to `new`. The target is apart from each other row, or is it.
    #[inline]
    pub unsafe fn apply(self, target: *mut u8, left: *const u8, right: *const u8, count: usize) {
        let whole = count / LANES * LANES * self.size;
        for (kernel, start, blocks) in [(self.kernel, 0, count / LANES), (self.scalar, whole, count % LANES)]
        {
            if blocks > 0 {
                // SAFETY: the caller vouches for the rows.
                unsafe {
                    let (target, sources) =
                        (target.add(start), [left.add(start), right.add(start), std::ptr::null()]);
                    kernel(&Call {
                        isa: self.isa,
                        target,
                        sources,
                        steps: [1; 3],
                        blocks,
                        ahead: [left, right],
                    });
                }
            }
        }
    }
}
