//! What gathering and scattering share: rows at computed indices.

use std::sync::atomic::{AtomicU8, Ordering};

use super::Address;
use crate::{Arguments, View};

/// Picoseconds to reach a row at random.
pub const ROW_COST: usize = 1000;
/// How many of a row's bytes are asked for ahead.
pub const ROW_START: usize = 256;
/// The bytes that the second cache is taken to hold.
pub const CACHE: usize = 512 << 10;

/// The bytes in a row that is one instruction to copy.
pub const SHORT_ROW: usize = 16;

/// A list of `I32` or `I64` row numbers.
#[derive(Clone, Copy)]
pub struct Indices {
    pub address: Address,
    /// The bytes of each.
    pub size: usize,
    pub rows: usize,
    flag: Option<Address>,
}

impl Indices {
    pub fn new(indices: &View, rows: usize, flag: Option<&View>) -> Self {
        Self { address: Address::of(indices), size: indices.dtype.size(), rows, flag: flag.map(Address::of) }
    }

    /// Reads entries of the list. A negative one becomes a number above any row's.
    #[inline(always)]
    pub unsafe fn reader(self, arguments: Arguments<'_>) -> impl Fn(usize) -> usize {
        let list = self.address.resolve::<i32>(arguments);
        // SAFETY: the caller vouches for the entries that it reads.
        move |entry| unsafe {
            if self.size == 8 { *list.cast::<i64>().add(entry) as usize } else { *list.add(entry) as usize }
        }
    }

    #[cold]
    pub unsafe fn report(self, arguments: Arguments<'_>) {
        if let Some(flag) = self.flag {
            // SAFETY: the caller vouches for the flag.
            unsafe { AtomicU8::from_ptr(flag.resolve(arguments)).store(1, Ordering::Relaxed) };
        }
    }
}

/// Whether so many rows of these bytes are worth asking for ahead.
#[inline(always)]
pub fn is_far(rows: usize, bytes: usize) -> bool {
    bytes > SHORT_ROW || rows * bytes > CACHE
}

/// How many indices ahead such a row is asked for.
#[inline(always)]
pub fn lookahead(bytes: usize) -> usize {
    if bytes > SHORT_ROW { 16 } else { 64 }
}

/// Asks for up to `most` bytes of a row to be brought into the cache. Any address will do.
#[inline(always)]
pub fn prefetch_row(array: *const u8, row: usize, bytes: usize, most: usize) {
    for line in (0..bytes.min(most)).step_by(64) {
        super::prefetch(array.wrapping_add(row.wrapping_mul(bytes)).wrapping_add(line));
    }
}

/// Runs `$body` with `$bytes` as a constant for the sizes that are one instruction to copy.
macro_rules! with_row_size {
    ($bytes:ident => $body:expr) => {
        with_row_size!($bytes => $body, 1 2 4 8 16)
    };
    ($bytes:ident => $body:expr, $($size:literal)*) => {
        match $bytes {
            $($size => {
                let $bytes: usize = $size;
                $body
            })*
            _ => $body,
        }
    };
}

pub(super) use with_row_size;
