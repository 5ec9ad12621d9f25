//! One device: its memory, and the choice of a kernel for each primitive.

use std::ptr::NonNull;
use std::sync::Arc;

use tfplug_device::eval::Workers;
use tfplug_device::{
    Blocking, Description, Device, DevicePtr, Error, Memory, MemoryUsage, Prepared, Primitive, Program,
    Relaxations, Result, decompose,
};

use crate::job::{Job, Operands};
use crate::memory::Addresses;
use crate::platform::Shared;
use crate::{Accepts, CpuEvent, CpuKernel, CpuStream, CpuTimer, Mode, tuned};

/// A device of any of this crate's platforms.
pub struct CpuDevice {
    shared: Arc<Shared>,
    ordinal: usize,
    addresses: Addresses,
}

impl CpuDevice {
    pub(crate) fn new(shared: Arc<Shared>, ordinal: usize) -> Self {
        Self { addresses: Addresses::of(shared.config.mode), shared, ordinal }
    }

    /// # Safety
    ///
    /// Both ranges are valid and apart.
    unsafe fn copy_now(&self, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { Job::Copy { target, source, bytes }.run(&self.shared.pool, &Operands::default(), Ok(())) }
    }
}

impl Device for CpuDevice {
    type Stream = CpuStream;

    fn description(&self) -> Description {
        let config = &self.shared.config;
        let strict = if config.mode == Mode::Strict { ", strict" } else { "" };
        let name = format!("Host processor ({} threads, {:?}{strict})", config.threads, config.isa.width());
        Description::new(name, "tfplug")
    }

    fn create_stream(&self, _priority: i32) -> Result<CpuStream> {
        let timeline = self.shared.heap.timelines.add(self.ordinal);
        CpuStream::new(timeline, self.shared.pool.clone(), self.shared.config.mode)
    }

    fn create_event(&self) -> Result<CpuEvent> {
        Ok(CpuEvent::default())
    }

    fn create_timer(&self) -> Result<CpuTimer> {
        Ok(CpuTimer::default())
    }

    fn prepare(&self, primitive: &Primitive, _: Relaxations) -> Result<Option<Prepared<CpuKernel>>> {
        let config = &self.shared.config;
        let accepted = match config.accepts {
            Accepts::All => true,
            Accepts::Required => primitive.is_required(),
            Accepts::Nothing => false,
        };
        if !accepted {
            return Ok(None);
        }
        let kernel = match primitive {
            Primitive::Chain(chain) => Some(tuned::chain::kernel(self, chain, config)?),
            _ => tuned::or_portable(primitive, config.isa),
        };
        Ok(kernel.map(|kernel| tuned::prepared(kernel, CpuKernel::new)))
    }

    fn decompose(&self, program: &mut Program, primitive: &Primitive) -> Result<()> {
        let rewritten = self.shared.config.accepts == Accepts::All && tuned::rewrite(program, primitive);
        if rewritten { Ok(()) } else { decompose::expand(program, primitive) }
    }

    fn blocking(&self) -> Option<Blocking> {
        let config = &self.shared.config;
        (config.accepts == Accepts::All).then(|| tuned::chain::blocking(config))
    }

    fn host_workers(&self) -> &dyn Workers {
        &*self.shared.pool
    }
}

// SAFETY: the heap gives aligned blocks that are apart, and keeps a freed one until every stream of the
// platform has passed the free. Copies are over when they return.
unsafe impl Memory for CpuDevice {
    fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        let block = self.shared.heap.allocate(Some(self.ordinal), bytes)?;
        Ok(self.addresses.hide(DevicePtr::from_host(block.as_ptr())))
    }

    unsafe fn free(&self, address: DevicePtr, bytes: usize) {
        if let Ok(address) = self.addresses.reveal(address) {
            // SAFETY: the caller vouches for the allocation.
            unsafe { self.shared.heap.free(Some(self.ordinal), address, bytes) };
        }
    }

    fn usage(&self) -> Result<MemoryUsage> {
        Ok(self.shared.heap.usage(self.ordinal))
    }

    fn synchronize(&self) -> Result<()> {
        let status = self.shared.heap.timelines.synchronize(self.ordinal);
        self.shared.heap.reclaim();
        status
    }

    fn allocate_host(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.shared.heap.allocate(None, bytes)
    }

    unsafe fn free_host(&self, pointer: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller vouches for the allocation.
        unsafe { self.shared.heap.free(None, DevicePtr::from_host(pointer.as_ptr()), bytes) };
    }

    fn allocate_unified(&self, bytes: usize) -> Result<NonNull<u8>> {
        if self.shared.config.mode == Mode::Strict {
            return Err(Error::unimplemented("a strict device has no unified memory"));
        }
        self.allocate_host(bytes)
    }

    unsafe fn free_unified(&self, pointer: NonNull<u8>, bytes: usize) {
        // SAFETY: unified memory is host memory.
        unsafe { self.free_host(pointer, bytes) };
    }

    unsafe fn write(&self, target: DevicePtr, source: &[u8]) -> Result<()> {
        let (target, host) = (self.addresses.reveal(target)?, self.addresses.host(source.as_ptr())?);
        // SAFETY: the caller vouches for the target.
        unsafe { self.copy_now(target, host, source.len()) }
    }

    unsafe fn read(&self, target: &mut [u8], source: DevicePtr) -> Result<()> {
        let (host, source) = (self.addresses.host(target.as_mut_ptr())?, self.addresses.reveal(source)?);
        // SAFETY: the caller vouches for the source.
        unsafe { self.copy_now(host, source, target.len()) }
    }

    unsafe fn copy(&self, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.copy_now(self.addresses.reveal(target)?, self.addresses.reveal(source)?, bytes) }
    }
}
