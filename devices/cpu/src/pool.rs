//! The threads that share a kernel's parts.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use parking_lot::{Condvar, Mutex};
use tfplug_device::eval::{Workers, share};

use crate::cores;
use crate::float_mode::StandardFloats;

/// How long a waiting thread spins before it sleeps. Most gaps between the kernels of a plan are shorter, and
/// waking it takes about as long. It never yields, since a busy machine would keep it off its core for
/// milliseconds.
const LINGER: Duration = Duration::from_micros(50);

/// The fields of [`Shared::gate`], above the count of helpers inside.
const OPEN: u64 = 1 << 16;
const ENDED: u64 = 1 << 17;
const ROUND: u64 = 1 << 18;
const INSIDE: u64 = OPEN - 1;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// Helper threads, which start at first use and end with the pool.
///
/// The caller takes parts too, and never waits for a helper that has not begun one. So a busy machine costs
/// only the helpers' share. A caller that finds the pool in use works alone until it is free.
pub struct Pool {
    shared: Arc<Shared>,
    started: Once,
    /// Held by the caller whose round it is.
    turn: Mutex<()>,
}

struct Shared {
    /// The number of the round, whether helpers may enter it, and how many have.
    gate: CachePadded<AtomicU64>,
    /// The task, and the number of its first part. Only a closed and empty gate lets it change.
    task: UnsafeCell<(*const Task<'static>, usize)>,
    /// How many threads the round has parts for. The others stay outside.
    crew: AtomicUsize,
    /// Where the caller was when the round began.
    core: AtomicUsize,
    /// The parts that each thread has left: the first in the low half, and the end in the high half. A thread
    /// gets the same share of each kernel, and so finds much of its data in its own cache.
    shares: Box<[CachePadded<AtomicU64>]>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    helpers: CachePadded<Bell>,
    caller: CachePadded<Bell>,
}

// SAFETY: the task is `Sync`, and the gate orders its changes.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Pool {
    /// A pool in which `threads` run at once, counting the caller's.
    pub fn new(threads: usize) -> Self {
        let idle: &Task = &|_| {};
        let shared = Shared {
            gate: CachePadded::default(),
            task: UnsafeCell::new((idle, 0)),
            crew: AtomicUsize::new(0),
            core: AtomicUsize::new(0),
            shares: (0..threads.clamp(1, INSIDE as usize)).map(|_| CachePadded::default()).collect(),
            panic: Mutex::default(),
            helpers: CachePadded::default(),
            caller: CachePadded::default(),
        };
        Self { shared: Arc::new(shared), started: Once::new(), turn: Mutex::default() }
    }

    fn start(&self) {
        for number in 1..self.threads() {
            let shared = self.shared.clone();
            // The others take the share of a thread that the system does not grant.
            let _ = thread::Builder::new().name("tfplug-worker".into()).spawn(move || shared.serve(number));
        }
    }
}

impl Workers for Pool {
    fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    fn run(&self, parts: usize, task: &(dyn Fn(usize) + Sync)) {
        // Any part may fall to a helper, so the caller must compute as they do.
        let _floats = StandardFloats::enter();
        for first in 0..parts {
            let is_worth_sharing = self.threads() > 1 && (2..=u32::MAX as usize).contains(&(parts - first));
            if is_worth_sharing && let Some(_turn) = self.turn.try_lock() {
                self.started.call_once(|| self.start());
                // SAFETY: it is this caller's turn.
                return unsafe { self.shared.round(task, first, parts - first) };
            }
            task(first);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.gate.fetch_or(ENDED, SeqCst);
        self.shared.helpers.ring();
    }
}

impl Shared {
    /// # Safety
    ///
    /// No other round is under way.
    unsafe fn round(&self, task: &Task<'_>, first: usize, parts: usize) {
        // SAFETY: the gate is closed and empty, and is so again before the task's lifetime ends.
        unsafe { *self.task.get() = (std::mem::transmute::<&Task<'_>, &Task<'static>>(task), first) };
        let crew = parts.min(self.shares.len());
        self.crew.store(crew, Relaxed);
        self.core.store(cores::current(), Relaxed);
        for (number, left) in self.shares[..crew].iter().enumerate() {
            let range = share(parts, crew, number);
            left.store((range.end as u64) << 32 | range.start as u64, Relaxed);
        }
        self.gate.fetch_add(ROUND | OPEN, SeqCst);
        self.helpers.ring();
        self.work(0);
        if self.gate.fetch_sub(OPEN, SeqCst) & INSIDE != 0 {
            self.caller.wait(|| self.gate.load(SeqCst) & INSIDE == 0);
        }
        if let Some(panic) = self.panic.lock().take() {
            resume_unwind(panic);
        }
    }

    /// Runs a thread's own parts from the front, and then those of the others from the back.
    fn work(&self, number: usize) {
        // SAFETY: this thread is the caller or is inside the gate, so the task stays and lives.
        let (task, first) = unsafe { (&*(*self.task.get()).0, (*self.task.get()).1) };
        let crew = self.crew.load(Relaxed);
        for owner in (number..crew).chain(0..number.min(crew)) {
            let take = |left: u64| {
                (left as u32 != (left >> 32) as u32)
                    .then(|| if owner == number { left + 1 } else { left - (1 << 32) })
            };
            while let Ok(left) = self.shares[owner].fetch_update(Relaxed, Relaxed, take) {
                let part = if owner == number { left as u32 } else { (left >> 32) as u32 - 1 };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(first + part as usize))) {
                    *self.panic.lock() = Some(panic);
                }
            }
        }
    }

    fn serve(&self, number: usize) {
        let (_floats, mut seen) = (StandardFloats::enter(), 0);
        loop {
            // A round that was over before this thread woke still shows that more may follow.
            self.helpers.wait(|| self.gate.load(SeqCst) / ENDED != seen / ENDED);
            cores::leave(self.core.load(Relaxed));
            let enter =
                |gate: u64| (gate & OPEN != 0 && number < self.crew.load(Relaxed)).then_some(gate + 1);
            let entered = self.gate.fetch_update(Acquire, Acquire, enter);
            let (Ok(gate) | Err(gate)) = entered;
            seen = gate;
            if entered.is_ok() {
                self.work(number);
                self.gate.fetch_sub(1, SeqCst);
                self.caller.ring();
            } else if gate & ENDED != 0 {
                return;
            }
        }
    }
}

/// Where threads wait for a condition that is read and changed in sequentially consistent order.
#[derive(Default)]
struct Bell {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Bell {
    fn wait(&self, is_ready: impl Fn() -> bool) {
        let mut start = None;
        loop {
            for _ in 0..16 {
                if is_ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            if start.get_or_insert_with(Instant::now).elapsed() > LINGER {
                break;
            }
        }
        let mut guard = self.lock.lock();
        self.sleepers.fetch_add(1, SeqCst);
        self.wake.wait_while(&mut guard, |()| !is_ready());
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Call it after changing the condition.
    #[inline]
    fn ring(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A thread that has counted itself is asleep once it lets go of the lock.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}
