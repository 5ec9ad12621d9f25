//! Rewrites a program so that it moves less memory in fewer launches.
//!
//! Each pass takes a correct program to a correct one. All of them reason on views of buffers, so a program
//! may write a buffer in pieces, in place, or many times. No pass lowers the precision of anything, though
//! [`dilate`], [`sums`], [`batch_sums`], [`widen`] and [`chain`] change the order of some additions.

mod batch_sums;
mod chain;
mod cut;
mod dead;
mod dilate;
mod embed;
mod formula;
mod forward;
mod graph;
mod history;
mod inline;
mod merge;
mod overlap;
mod relocate;
mod space;
mod sums;
mod weave;
mod widen;

use space::Batches;

use crate::Program;

/// The cores that share the blocks of a [`Chain`](crate::primitive::Chain).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocking {
    /// How many blocks can run at once.
    pub cores: usize,
    /// The bytes of cache that each core has to itself.
    pub cache_bytes: usize,
}

impl Program {
    /// A program with the same effect on its externals, which must not overlap each other.
    ///
    /// `blocking` is the [device's](crate::Device::blocking). Ask [`can_reuse`](Self::can_reuse) of the
    /// result, since its steps are in another order.
    #[must_use]
    pub fn fused(mut self, blocking: Option<Blocking>) -> Self {
        let batches = if blocking.is_some() { Batches::Nested } else { Batches::Flat };
        let passes: [&dyn Fn(&mut Self); 8] = [
            &dilate::run,
            &|program| forward::run(program, batches),
            &batch_sums::run,
            &sums::run,
            &inline::run,
            // Inlining leaves values with fewer readers than they had, so it is worth a second round.
            &inline::run,
            &|program| relocate::run(program, batches),
            &merge::run,
        ];
        for pass in passes {
            pass(&mut self);
            dead::remove(&mut self);
        }
        if let Some(blocking) = blocking {
            widen::run(&mut self);
            chain::run(&mut self, blocking);
            weave::run(&mut self, blocking);
        }
        self
    }
}
