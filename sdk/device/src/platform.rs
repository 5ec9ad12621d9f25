//! The root traits: a platform and its devices.

use crate::eval::{Serial, Workers};
use crate::{Blocking, Capabilities, Memory, Primitive, Program, Result, Stream};

/// A kind of device, and the driver behind it.
///
/// A process may hold several platforms made from the same code, so keep state here, not in statics.
pub trait Platform: Sized + Send + Sync + 'static {
    /// One device of this kind.
    type Device: Device;

    /// The name of the platform: capital letters and underscores.
    const NAME: &'static str;

    /// The type that users write, as in `/device:TYPE:0`: capital letters and underscores, without `CPU`.
    const DEVICE_TYPE: &'static str;

    /// Finds the driver. On an error the plugin still loads: it has no devices, and prints the message.
    fn new() -> Result<Self>;

    /// How many devices there are.
    fn device_count(&self) -> usize;

    /// Opens the device numbered `ordinal`, counting from zero.
    fn open(&self, ordinal: usize) -> Result<Self::Device>;

    /// What to register kernels for. The default is everything.
    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    /// Whether its devices implement [`Memory::allocate_unified`].
    fn has_unified_memory(&self) -> bool {
        false
    }
}

/// One device. Every method may be called from any thread.
///
/// Its input has been validated already, so it reports only what the caller could not know: that memory
/// ran out, or that the device is lost.
pub trait Device: Memory + Send + Sync + 'static {
    /// Its queue of work.
    type Stream: Stream;

    /// What to tell users about it.
    fn description(&self) -> Description;

    /// Creates a stream. Zero is the ordinary `priority` and lower is more urgent; it is only a hint.
    fn create_stream(&self, priority: i32) -> Result<Self::Stream>;

    /// Creates an event.
    fn create_event(&self) -> Result<EventOf<Self>>;

    /// Creates a timer.
    fn create_timer(&self) -> Result<TimerOf<Self>>;

    /// Turns a primitive into a kernel. The result is cached and launched many times, on any stream of
    /// this device, so compile and choose algorithms here.
    ///
    /// `None` declines, and is always right: an optional primitive is then decomposed into required ones,
    /// and a required one runs on the host, between copies. Decline every variant that you do not know.
    fn prepare(
        &self,
        primitive: &Primitive,
        relaxations: Relaxations,
    ) -> Result<Option<Prepared<KernelOf<Self>>>>;

    /// Appends to `program` what stands for a primitive that was declined, and is offered in its turn.
    ///
    /// Override it to bring a primitive into the form that your kernel takes, such as another layout or
    /// type, and leave the rest to the default. What you append must be nearer to being accepted.
    fn decompose(&self, program: &mut Program, primitive: &Primitive) -> Result<()> {
        crate::decompose::expand(program, primitive)
    }

    /// Asks [fusion](Program::fused) for chains, which suit cores that each have a cache of their own.
    fn blocking(&self) -> Option<Blocking> {
        None
    }

    /// Lends threads to the ops that TensorFlow keeps in host memory, such as those on `int32`.
    fn host_workers(&self) -> &dyn Workers {
        &Serial
    }
}

/// The event type of a device.
pub type EventOf<D> = <<D as Device>::Stream as Stream>::Event;
/// The timer type of a device.
pub type TimerOf<D> = <<D as Device>::Stream as Stream>::Timer;
/// The kernel type of a device.
pub type KernelOf<D> = <<D as Device>::Stream as Stream>::Kernel;

/// A kernel and what it needs to run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared<K> {
    /// The kernel.
    pub kernel: K,
    /// The bytes of device memory that each launch gets as [`Arguments::workspace`](crate::Arguments).
    pub workspace: usize,
}

impl<K> Prepared<K> {
    /// A kernel that needs no workspace.
    pub fn new(kernel: K) -> Self {
        Self::with_workspace(kernel, 0)
    }

    /// A kernel that needs `workspace` bytes while it runs.
    pub fn with_workspace(kernel: K, workspace: usize) -> Self {
        Self { kernel, workspace }
    }
}

bitflags::bitflags! {
    /// What the user lets a device trade for speed. With none, results are exact and repeatable.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Relaxations: u8 {
        /// `F32` matrix products and convolutions may round their inputs to ten bits of mantissa.
        const TF32 = 1;
        /// Floating-point sums may be taken in an order that varies from run to run.
        const UNORDERED = 1 << 1;
    }
}

/// What users are told about a device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Description {
    /// The product's name.
    pub name: String,
    /// Its maker.
    pub vendor: String,
    /// Its place on the bus, as `domain:bus:device.function`.
    pub pci_bus_id: Option<String>,
    /// The nearest NUMA node.
    pub numa_node: Option<u32>,
    /// Peak bytes per second to its memory.
    pub memory_bandwidth: Option<u64>,
    /// Peak billions of floating-point operations per second.
    pub gigaflops: Option<f64>,
}

impl Description {
    /// A description with nothing but the two names.
    pub fn new(name: impl Into<String>, vendor: impl Into<String>) -> Self {
        Self { name: name.into(), vendor: vendor.into(), ..Self::default() }
    }
}
