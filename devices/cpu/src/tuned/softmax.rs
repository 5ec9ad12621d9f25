//! [`Softmax`] of `F64`, which generated code does not take, a row at a time in one visit to memory.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use tfplug_device::eval::{
    Address, Greatest, HostKernel, Isa, Routine, Scratch, Sum, Width, Workers, fold_row, math, prefetch,
};
use tfplug_device::primitive::Softmax;
use tfplug_device::{Arguments, DType};

/// Shorter rows leave lanes idle, and longer ones leave the cache.
const LENGTHS: std::ops::Range<usize> = 16..1 << 15;
/// The elements in a line of the cache.
const LINE: usize = 8;

pub fn kernel(isa: Isa, Softmax { input, output, log }: &Softmax) -> Option<HostKernel> {
    let [rows, length] = input.dims();
    let suits = input.dtype == DType::F64 && LENGTHS.contains(&length) && isa.width() != Width::Baseline;
    let [input, output] = [input, output].map(Address::of);
    suits.then(|| Kernel { isa, input, output, rows, length, log: *log }.into())
}

struct Kernel {
    isa: Isa,
    input: Address,
    output: Address,
    rows: usize,
    length: usize,
    log: bool,
}

impl Routine for Kernel {
    fn nanos(&self) -> usize {
        self.rows * self.length
    }

    unsafe fn run(&self, arguments: Arguments<'_>, workers: &dyn Workers) {
        let Self { isa, length, log, .. } = *self;
        let [input, output] = [self.input, self.output].map(|view| move || view.resolve::<f64>(arguments));
        workers.split(self.rows, self.nanos(), &|rows| {
            // Whole vectors need no scalar tail, in which an exponential is as slow as a vector of them.
            let room = length.next_multiple_of(4 * LINE);
            let mut scratch = Scratch::new(2 * room * size_of::<f64>());
            // SAFETY: scratch memory is initialised, and has this size.
            let (shifted, powers) =
                unsafe { from_raw_parts_mut(scratch.start(), 2 * room) }.split_at_mut(room);
            shifted[length..].fill(0.0);
            for start in rows.map(|row| row * length) {
                for ahead in (start + length..start + 2 * length).step_by(LINE) {
                    [input(), output()].into_iter().for_each(|array| prefetch(array.wrapping_add(ahead)));
                }
                // SAFETY: the caller vouches for the views. A row is read before it is written, by one thread.
                unsafe {
                    let total =
                        exponentiate(isa, shifted, powers, from_raw_parts(input().add(start), length));
                    let row = from_raw_parts_mut(output().add(start), length);
                    match log {
                        true => finish(isa, row, shifted, 1.0, -total.ln()),
                        false => finish(isa, row, powers, total.recip(), 0.0),
                    }
                }
            }
        });
    }
}

/// Writes the row less its greatest element, and the exponentials of that. Returns the sum of the row's.
fn exponentiate(isa: Isa, shifted: &mut [f64], powers: &mut [f64], row: &[f64]) -> f64 {
    isa.run(
        #[inline(always)]
        |_| {
            let peak = fold_row::<f64, Greatest>(row);
            shifted.iter_mut().zip(row).for_each(|(shifted, value)| *shifted = value - peak);
            powers.iter_mut().zip(&*shifted).for_each(|(power, &shifted)| *power = math::exp(shifted));
            fold_row::<f64, Sum>(&powers[..row.len()])
        },
    )
}

fn finish(isa: Isa, row: &mut [f64], values: &[f64], factor: f64, term: f64) {
    isa.run(
        #[inline(always)]
        |_| row.iter_mut().zip(values).for_each(|(result, value)| *result = value * factor + term),
    );
}
