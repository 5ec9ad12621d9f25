//! Every family of random primitives, against the plain reference.

use tfplug_device::expr::Binary;
use tfplug_device::primitive::{Combiner, Conv, ConvPass, Gather, Pool, Pooling, Scatter, Slide};
use tfplug_device::{DType, Scalar, View};
use tfplug_device_cpu::Config;
use tfplug_primitives::FAMILIES;

use crate::case::{Case, SUBJECTS, Subject, check, small};
use crate::reference::philox;

/// A test for each primitive, with this many times the usual cases. The reference is slow on large ones.
macro_rules! primitives {
    ($($primitive:ident: $times:literal,)*) => {
        $(#[test]
        fn $primitive() {
            for family in FAMILIES.iter().filter(|family| family.primitive() == stringify!($primitive)) {
                println!("{}", family.name);
                let is_enumerated = ["map/operation", "map/function"].contains(&family.name);
                check(family.cases * if is_enumerated || family.cases < 20 { 1 } else { $times }, family.build);
            }
        })*

        #[test]
        fn every_family_has_a_test() {
            assert!(FAMILIES.iter().all(|family| [$(stringify!($primitive)),*].contains(&family.primitive())));
        }
    };
}

primitives! {
    map: 12, reduce: 10, matmul: 5, gather: 8, scatter: 5, scan: 6, sort: 4, conv: 8, pool: 6, pool_grad: 6,
    softmax: 8, normalize: 8, top_k: 5, random: 5, resample: 3,
}

#[test]
fn the_reference_gives_the_published_philox_block_for_zeros() {
    assert_eq!(philox([0; 2], 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
}

/// Indices below `rows`, and sometimes one that is not.
fn row_numbers(case: &mut Case, count: usize, rows: usize) -> View {
    let list = case.array(DType::I32, &[count], small);
    let stray = case.rng.usize(..2 * count);
    for entry in 0..count {
        let row = if entry == stray { case.pick(&[-1, rows as i64]) } else { case.rng.i64(0..rows as i64) };
        case.memory.set(&list, &[entry], Scalar::integer(DType::I32, row));
    }
    list
}

#[test]
fn gathers_from_many_small_planes() {
    check(40, |case| {
        let [planes, rows, count, inner] = [8..3000, 1..9, 1..6, 1..4].map(|sizes| case.rng.usize(sizes));
        let dtype = case.pick(&[DType::F32, DType::U8, DType::I64]);
        let [source, output] = [rows, count].map(|rows| case.array(dtype, &[1, planes, rows, inner], small));
        let (indices, flag) = (row_numbers(case, count, rows).insert_axis(0), Some(case.flag()));
        case.program.push(Gather { source, indices, output, flag });
    });
}

#[test]
fn scatters_that_threads_share() {
    check(8, |case| {
        let [rows, count, inner] = [1..40, 7000..9000, 32..80].map(|sizes| case.rng.usize(sizes));
        let [target, updates] = [rows, count].map(|rows| case.array(DType::F32, &[rows, inner], small));
        let (indices, combine) = (row_numbers(case, count, rows), case.pick(&[None, Some(Binary::Add)]));
        let flag = Some(case.flag());
        case.program.push(Scatter { target, indices, updates, combine, flag });
    });
}

#[test]
fn scatters_in_slices() {
    check(24, |case| {
        let dtype = case.pick(&[DType::F32, DType::F32, DType::F64, DType::I32, DType::U8]);
        let [rows, count, inner] = [1..300, 70_000..130_000, 1..7].map(|sizes| case.rng.usize(sizes));
        let [target, updates] = [rows, count].map(|rows| case.array(dtype, &[rows, inner], small));
        let combine = Some(case.pick(&[Binary::Add, Binary::Add, Binary::Min, Binary::Max]));
        let (indices, flag) = (row_numbers(case, count, rows), Some(case.flag()));
        case.signed_zeros = false;
        case.program.push(Scatter { target, indices, updates, combine, flag });
    });
}

#[test]
fn a_scatter_in_slices_leaves_other_rows_as_they_were() {
    check(1, |case| {
        let target = case.array(DType::F32, &[2, 1], |_, dtype| Scalar::float(dtype, -0.0));
        let indices = case.array(DType::I32, &[200_000], |_, dtype| Scalar::integer(dtype, 0));
        let updates = case.array(DType::F32, &[200_000, 1], |_, dtype| Scalar::float(dtype, 1.0));
        case.signed_zeros = true;
        case.program.push(Scatter { target, indices, updates, combine: Some(Binary::Add), flag: None });
    });
}

#[test]
fn windows_on_one_channel() {
    check(40, |case| {
        let [batch, height, width] = [1..4, 4..9, 20..70].map(|sizes| case.rng.usize(sizes));
        let window = [(); 2].map(|()| {
            let size = case.rng.usize(1..5);
            Slide { size, stride: 1, dilation: 1, padding: case.rng.usize(..size) }
        });
        let side = |side: usize, slide: Slide| side + 2 * slide.padding + 1 - slide.size;
        let image = case.array(DType::F32, &[batch, height, width, 1], small);
        let result =
            case.array(DType::F32, &[batch, side(height, window[0]), side(width, window[1]), 1], small);
        case.signed_zeros = false;
        if case.rng.bool() {
            return case.program.push(Pool {
                pooling: Pooling::Max,
                image,
                pooled: result,
                window: window.into(),
            });
        }
        let filter = case.array(DType::F32, &[window[0].size, window[1].size, 1, 1], small);
        let (pass, window) = (ConvPass::Forward, window.into());
        case.program.push(Conv { pass, image, filter, features: result, window, groups: 1 });
    });
}

/// The sum of `shape` tenths along one axis.
fn sum_of_tenths(shape: [usize; 2], axis: usize) -> (Case, View) {
    let mut case = Case::new(0);
    let input = case.array(DType::F32, &shape, |_, dtype| Scalar::float(dtype, 0.1)).move_axis(axis, 1);
    let output = case.array(DType::F32, &input.shape[..1], small);
    case.program.reduce(&output, &input.shape[1..], Combiner::Sum, |s| s.read(&input));
    (case, output)
}

#[test]
fn long_sums_stay_accurate_and_ignore_the_number_of_threads() {
    for (shape, axis) in [([1, 3_000_000], 1), ([1_000_000, 3], 0), ([100_000, 40], 0), ([2000, 3000], 0)] {
        let (case, output) = sum_of_tenths(shape, axis);
        let sums = [1, 5].map(|threads| {
            let subject = Subject::new(Config { threads, ..SUBJECTS[0].config });
            subject.run(&case.program, &case.memory).get(&output, &[0]).to_f64()
        });
        let error = sums[0] / (f64::from(0.1f32) * shape[axis] as f64) - 1.0;
        assert!(sums[0] == sums[1] && error.abs() < 2e-6, "{shape:?}: {sums:?}");
    }
}
