//! The portable evaluator: the required primitives on host memory.
//!
//! [`HostKernel`] serves work that a device declines, and any device whose memory is the host's. The rest of
//! this module is what it is built from, for such a device to write more kernels with.

mod compile;
mod copy;
mod fold;
mod gather;
mod grid;
mod halves;
mod index;
mod isa;
mod lanes;
mod machine;
mod map;
pub mod math;
pub mod matmul;
mod number;
mod outlet;
mod reduce;
mod runs;
mod scan;
mod scatter;
mod shuffle;
mod sort;
mod transpose;
mod vector;
mod workers;

pub use fold::{Greatest, Least, Monoid, Product, Sum, fold_row};
pub use halves::{Storage, narrow, widen};
pub use isa::{Isa, Width};
pub use number::{Float, Number, Real};
pub use outlet::Outlet;
pub use transpose::transpose;
pub use vector::Vector;
pub use workers::{Scratch, Serial, Workers, share};

use crate::{Arguments, Primitive, View};

/// Code that carries out one primitive on host memory.
pub trait Routine: Send + Sync {
    /// Roughly how long it takes on one thread.
    fn nanos(&self) -> usize;

    /// The bytes of [`Arguments::workspace`] that it needs. The evaluator's own routines need none.
    fn workspace(&self) -> usize {
        0
    }

    /// Runs it to its end. The result does not depend on the workers.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`](crate::Stream::launch), with host addresses.
    unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers);
}

/// A primitive made ready to run on the host.
pub struct HostKernel(Box<dyn Routine>);

impl HostKernel {
    /// `None` for an optional primitive, other than [`TopK`](crate::primitive::TopK), which is a sort that
    /// stops early.
    pub fn new(primitive: &Primitive) -> Option<Self> {
        Self::with_isa(primitive, Isa::detect())
    }

    /// As [`new`](Self::new), with a choice of instructions.
    pub fn with_isa(primitive: &Primitive, isa: Isa) -> Option<Self> {
        Some(match primitive {
            Primitive::Map(map) => copy::CopyKernel::new(isa, map)
                .map_or_else(|| map::MapKernel::new(isa, map).into(), Self::from),
            Primitive::Reduce(reduce) => reduce::ReduceKernel::new(isa, reduce).into(),
            Primitive::Matmul(product) => matmul::MatmulKernel::new(isa, product).into(),
            Primitive::Gather(gather) => gather::GatherKernel::new(isa, gather).into(),
            Primitive::Scatter(scatter) => scatter::ScatterKernel::new(isa, scatter).into(),
            Primitive::Scan(scan) => scan::ScanKernel::new(isa, scan).into(),
            Primitive::Sort(sort) => sort::SortKernel::sort(isa, sort).into(),
            Primitive::TopK(top) => sort::SortKernel::top_k(isa, top).into(),
            _ => return None,
        })
    }

    /// Roughly how long it takes on one thread.
    pub fn nanos(&self) -> usize {
        self.0.nanos()
    }

    /// See [`Routine::workspace`].
    pub fn workspace(&self) -> usize {
        self.0.workspace()
    }

    /// Runs it to its end.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`](crate::Stream::launch), with host addresses.
    pub unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.0.run(arguments, workers) }
    }
}

impl<R: Routine + 'static> From<R> for HostKernel {
    fn from(routine: R) -> Self {
        Self(Box::new(routine))
    }
}

/// Where the first element of a view is, once its buffer is known.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    buffer: usize,
    bytes: isize,
}

impl Address {
    /// That of `view`.
    pub fn of(view: &View) -> Self {
        Self { buffer: view.buffer, bytes: view.offset * view.dtype.size() as isize }
    }

    /// The element, in a launch on host memory.
    #[inline]
    pub fn resolve<T>(self, arguments: Arguments<'_>) -> *mut T {
        arguments.buffers[self.buffer].to_host::<u8>().wrapping_offset(self.bytes).cast()
    }
}

/// Keeps a loop whose body is already a whole vector's work from being unrolled, or vectorised again across
/// its steps with gathers. It is no instruction.
#[inline(always)]
fn keep_rolled() {
    std::hint::black_box(());
}

/// As [`prefetch`], for what a walk through memory reaches a while after `address`. The processor's own fetching
/// stops whenever the walk does.
#[inline(always)]
fn prefetch_onward<T>(address: *const T) {
    prefetch(address.wrapping_byte_add(8 << 10));
}

/// Asks for the memory at `address`, which need not exist, to be brought into the cache.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction reads nothing, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}
