//! Programs made ready to run, on a device or on the host.

mod schedule;
mod scratch;
mod staged;
mod watch;

pub use schedule::{Place, Schedule};
use smallvec::SmallVec;
use staged::{Staged, host_words};
pub use watch::{Launch, Watcher};

use crate::eval::{HostKernel, Serial, Workers};
use crate::{
    Arguments, Device, DevicePtr, KernelOf, Prepared, Primitive, Program, Relaxations, Result, Stream,
};

/// A [`Program`] made ready for one device. Build it once and launch it many times.
pub struct Plan<D: Device>(Schedule<Kernel<KernelOf<D>>>);

enum Kernel<K> {
    Device(K, Primitive),
    Host(Staged, Primitive),
}

impl<K> Kernel<K> {
    fn staged(primitive: &Primitive) -> Option<Prepared<Self>> {
        Staged::new(primitive).map(|staged| Prepared::new(Self::Host(staged, primitive.clone())))
    }
}

impl<D: Device> Plan<D> {
    /// Prepares each primitive. Of those that the device declines, optional ones are decomposed and
    /// required ones are left to the host.
    pub fn new(program: &Program, device: &D, relaxations: Relaxations) -> Result<Self> {
        let prepare = |primitive: &Primitive| {
            Ok(match device.prepare(primitive, relaxations)? {
                Some(Prepared { kernel, workspace }) => {
                    Some(Prepared::with_workspace(Kernel::Device(kernel, primitive.clone()), workspace))
                }
                None if primitive.is_required() => Kernel::staged(primitive),
                None => None,
            })
        };
        Schedule::decomposing(program, prepare, |program, primitive| device.decompose(program, primitive))
            .map(Self)
    }

    /// Leaves every primitive to the host, for a program in types that the device does not declare.
    pub fn staged(program: &Program) -> Result<Self> {
        Schedule::new(program, |primitive| Ok(Kernel::staged(primitive))).map(Self)
    }

    /// The bytes of device memory that a launch needs for temporaries, workspaces and flags.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    /// Queues the program. If it has [faults](Program::fault), this also waits for them and reports them.
    ///
    /// `scalars` holds the bits of each [`Scope::argument`](crate::Scope::argument).
    ///
    /// # Safety
    ///
    /// `stream` belongs to the plan's device. `externals` has the address of each
    /// [external](Program::external) buffer, of its declared size, and `scratch` that of
    /// [`scratch_bytes`](Self::scratch_bytes) aligned to 64. A buffer that is written overlaps no other,
    /// except as [`Program::can_reuse`] allows.
    pub unsafe fn launch(
        &self,
        stream: &D::Stream,
        externals: &[DevicePtr],
        scratch: DevicePtr,
        scalars: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_watched(stream, externals, scratch, scalars, None) }
    }

    /// As [`launch`](Self::launch), with each kernel queued through `watcher`.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    pub unsafe fn launch_watched(
        &self,
        stream: &D::Stream,
        externals: &[DevicePtr],
        scratch: DevicePtr,
        scalars: &[u64],
        watcher: Option<Watcher<'_>>,
    ) -> Result<()> {
        let flag_bytes = self.0.faults.len().next_multiple_of(4);
        if flag_bytes > 0 {
            // SAFETY: the flags are the first bytes of the scratch memory.
            unsafe { stream.fill(scratch, [0; 4], flag_bytes)? };
        }
        let launch = |kernel: &Kernel<_>, arguments: Arguments<'_>| {
            // SAFETY: scheduling checked every view against its buffer's size, and the caller vouches for those.
            let queue = || unsafe {
                match kernel {
                    Kernel::Device(kernel, _) => stream.launch(kernel, arguments),
                    Kernel::Host(staged, _) => staged.run(stream, arguments),
                }
            };
            let Some(watcher) = watcher else { return queue() };
            let (Kernel::Device(_, primitive) | Kernel::Host(_, primitive)) = kernel;
            watcher(Launch { primitive, on_host: matches!(kernel, Kernel::Host(..)), arguments }, &queue)
        };
        let check = || {
            let mut flags = SmallVec::<[u8; 256]>::from_elem(0, flag_bytes);
            // SAFETY: `flags` outlives the wait.
            let queued = unsafe { stream.download(flags.as_mut_ptr(), scratch, flag_bytes) };
            stream.synchronize().and(queued)?;
            self.0.verdict(&flags)
        };
        self.0.run(externals, scratch, scalars, launch, check)
    }
}

/// A [`Program`] made ready for the portable evaluator, to run on host memory.
pub struct HostPlan(Schedule<HostKernel>);

impl HostPlan {
    /// Prepares each primitive, decomposing the optional ones.
    pub fn new(program: &Program) -> Result<Self> {
        Schedule::new(program, |primitive| Ok(HostKernel::new(primitive).map(Prepared::new))).map(Self)
    }

    /// Runs the program to its end, on the calling thread.
    ///
    /// # Safety
    ///
    /// As for [`Plan::launch`], with addresses from [`DevicePtr::from_host`].
    pub unsafe fn run(&self, externals: &[DevicePtr], scalars: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on(&Serial, externals, scalars) }
    }

    /// As [`run`](Self::run), sharing long work with `workers`.
    ///
    /// # Safety
    ///
    /// As for `run`.
    pub unsafe fn run_on(
        &self,
        workers: &dyn Workers,
        externals: &[DevicePtr],
        scalars: &[u64],
    ) -> Result<()> {
        let mut words = host_words(self.0.scratch_bytes())?;
        let scratch = words.as_mut_ptr();
        let launch = |kernel: &HostKernel, arguments: Arguments<'_>| {
            // SAFETY: scheduling checked every view against its buffer's size, and the caller vouches for those.
            unsafe { kernel.run(arguments, workers) };
            Ok(())
        };
        // SAFETY: the flags are the first bytes of the scratch memory, and nothing is running.
        let check =
            || self.0.verdict(unsafe { std::slice::from_raw_parts(scratch.cast(), self.0.faults.len()) });
        self.0.run(externals, DevicePtr::from_host(scratch), scalars, launch, check)
    }
}
