//! Running programs of primitives from a kernel.

use std::panic::Location;
use std::sync::Arc;

use tfplug_device::primitive::Access;
use tfplug_device::{Device, DevicePtr, Error, HostPlan, Plan, Program, Relaxations, Result, View, Watcher};
use tfplug_proto::DataType;

use super::cache::{Cache, Key};
use super::tensor::Dims;
use super::{Context, Tensor};
use crate::device::OpenDevice;
use crate::observe::{self, Work};

/// Where a program is to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Device(Relaxations),
    /// On the host, between copies from and to device memory.
    Staged,
    /// In host memory.
    Host,
}

/// A program made ready for its [`Target`].
pub(crate) struct Runnable<D: Device> {
    plan: AnyPlan<D>,
    /// The device must outlive its kernels, and its address, which is in the cache's key, must not be reused.
    _device: Arc<OpenDevice<D>>,
}

enum AnyPlan<D: Device> {
    Device { plan: Plan<D>, scratch: Option<Dims> },
    Host(HostPlan),
}

impl<D: Device> Runnable<D> {
    /// Begins a cache key with all that a runnable depends on besides its program.
    #[inline]
    pub fn key(context: &Context<'_, D>, target: Target) -> Key {
        let target = match target {
            Target::Host => 0,
            Target::Staged => 1,
            Target::Device(relaxations) => 2 + usize::from(relaxations.bits()),
        };
        Key::from_slice(&[Arc::as_ptr(&context.open.device).addr(), target])
    }

    pub fn new(program: &Program, context: &Context<'_, D>, target: Target) -> Result<Self> {
        let on_device = |plan: Plan<D>| -> Result<_> {
            let scratch = Some(plan.scratch_bytes()).filter(|&bytes| bytes > 0);
            let scratch = scratch.map(|bytes| Dims::new(DataType::Uint8, &[bytes])).transpose()?;
            Ok(AnyPlan::Device { plan, scratch })
        };
        let plan = match target {
            Target::Device(relaxations) => on_device(Plan::new(program, context.device(), relaxations)?)?,
            Target::Staged => on_device(Plan::staged(program)?)?,
            Target::Host => AnyPlan::Host(HostPlan::new(program)?),
        };
        Ok(Self { plan, _device: context.open.device.clone() })
    }

    /// # Safety
    ///
    /// As for [`Plan::launch`], with addresses in the target's memory.
    #[inline]
    pub unsafe fn run(
        &self,
        context: &Context<'_, D>,
        externals: &[DevicePtr],
        scalars: &[u64],
    ) -> Result<()> {
        match &self.plan {
            // SAFETY: the caller's promise.
            AnyPlan::Host(plan) => unsafe {
                plan.run_on(context.device().host_workers(), externals, scalars)
            },
            AnyPlan::Device { plan, scratch } => {
                let scratch = scratch.as_ref().map(|dims| context.temporary_handle(dims)).transpose()?;
                let address = scratch.as_ref().map_or(DevicePtr::NULL, |scratch| scratch.address());
                let open = context.open;
                let watcher: Watcher<'_> = &|launch, queue| open.observe(Work::Primitive(launch), queue);
                let watcher = observe::is_on().then_some(watcher);
                // SAFETY: the caller's promise. The host reuses the scratch memory only in stream order.
                unsafe { plan.launch_watched(&open.stream, externals, address, scalars, watcher) }
            }
        }
    }
}

/// The programs of one kernel, cached by the place of the call and the types and shapes of its tensors.
pub struct Programs<D: Device>(Cache<Checked<D>>);

struct Checked<D: Device> {
    runnable: Runnable<D>,
    written: Vec<bool>,
    /// The pairs of tensors that must not have one address.
    apart: Vec<(usize, usize)>,
}

impl<D: Device> Default for Programs<D> {
    fn default() -> Self {
        Self(Cache::default())
    }
}

impl<D: Device> Programs<D> {
    /// Queues a program over `tensors`, or runs it on the host if all of them are in host memory.
    ///
    /// `build` is given a view of each tensor. It is called only for types and shapes that are new, so the
    /// program may depend on nothing else that varies; pass such values as `scalars`, which are the bits of
    /// each [`Scope::argument`](tfplug_device::Scope::argument).
    #[track_caller]
    pub fn run<const COUNT: usize>(
        &self,
        context: &Context<'_, D>,
        tensors: [&Tensor<'_>; COUNT],
        scalars: &[u64],
        build: impl FnOnce(&mut Program, [View; COUNT]) -> Result<()>,
    ) -> Result<()> {
        let target = match tensors.iter().filter(|tensor| tensor.on_host).count() {
            0 => Target::Device(context.relaxations()),
            on_host if on_host == COUNT => Target::Host,
            _ => return Err(Error::internal("a program cannot mix host and device memory")),
        };
        self.run_on(target, context, tensors, scalars, build)
    }

    #[track_caller]
    pub(crate) fn run_on<const COUNT: usize>(
        &self,
        target: Target,
        context: &Context<'_, D>,
        tensors: [&Tensor<'_>; COUNT],
        scalars: &[u64],
        build: impl FnOnce(&mut Program, [View; COUNT]) -> Result<()>,
    ) -> Result<()> {
        let mut key = Runnable::key(context, target);
        key.push(std::ptr::from_ref(Location::caller()).addr());
        for tensor in tensors {
            key.extend([tensor.data_type() as usize, tensor.shape().len()]);
            key.extend_from_slice(tensor.shape());
        }
        let checked = self.0.get_or_make(&key, || {
            let mut program = Program::default();
            let views: Vec<_> =
                tensors.iter().map(|tensor| declare(&mut program, tensor)).collect::<Result<_>>()?;
            let declared = program.clone();
            build(&mut program, views.try_into().expect("there is a view of each tensor"))?;
            Checked::new(&program, &declared, context, target)
        })?;
        if tensors.iter().zip(&checked.written).any(|(tensor, &written)| written && !tensor.writable) {
            return Err(Error::internal("the program writes to an input"));
        }
        let addresses = tensors.map(Tensor::address);
        if checked.apart.iter().any(|&(a, b)| addresses[a] == addresses[b] && !tensors[a].is_empty()) {
            return Err(Error::internal(
                "the program cannot run in place, so its output may not take an input's memory",
            ));
        }
        // SAFETY: the program's externals have the sizes of these tensors. It writes only to tensors that this
        // kernel alone holds, which overlap others wholly or not at all.
        unsafe { checked.runnable.run(context, &addresses, scalars) }
    }
}

/// A complex number is a last dimension of two floats.
fn declare(program: &mut Program, tensor: &Tensor<'_>) -> Result<View> {
    let (data_type, shape) = (tensor.data_type(), tensor.shape());
    match (tfplug_kernels::dtype(data_type), tfplug_kernels::complex_part(data_type)) {
        (Some(dtype), _) => Ok(program.external(dtype, shape)),
        (_, Some(part)) => Ok(program.external(part, &[shape, &[2]].concat())),
        _ => Err(Error::unimplemented(format!("a program cannot work on {data_type}"))),
    }
}

impl<D: Device> Checked<D> {
    /// `declared` is the program as it was before the vendor's code had it.
    fn new(program: &Program, declared: &Program, context: &Context<'_, D>, target: Target) -> Result<Self> {
        let externals: Vec<_> = program.externals().collect();
        if !declared.externals().eq(externals.iter().copied()) {
            return Err(Error::internal(
                "the program's external buffers are not the tensors that it was given",
            ));
        }
        let writes = |buffer| {
            let mut views = program.primitives().flat_map(|primitive| primitive.views());
            views.any(|(view, access)| view.buffer == buffer && access == Access::Write)
        };
        let written: Vec<_> = externals.iter().map(|&(buffer, _)| writes(buffer)).collect();
        let pairs = (0..written.len()).flat_map(|a| (0..written.len()).map(move |b| (a, b)));
        let apart = pairs
            .filter(|&(a, b)| a != b && written[b] && !program.can_reuse(externals[a].0, externals[b].0));
        Ok(Self { runnable: Runnable::new(program, context, target)?, apart: apart.collect(), written })
    }
}
