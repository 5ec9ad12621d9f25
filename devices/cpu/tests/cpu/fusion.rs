//! Fused programs against the same programs unfused.

use tfplug_device::primitive::{Combiner, Conv, ConvPass, Matmul, Slide};
use tfplug_device::{Blocking, DType, Error, Primitive, Program, View};

use crate::case::{Buffers, Case, SUBJECTS, awkward, scaled, small};
use crate::graphs::Graph;

const TWO_CORES: Blocking = Blocking { cores: 2, cache_bytes: 1 << 20 };

#[test]
fn fusion_changes_no_result() {
    let (mut steps, mut fused_steps, mut chains, mut left_over, mut faults) = (0, 0, 0, 0, 0);
    for seed in 0..scaled(1500) {
        let Graph { program, externals, .. } = Graph::new(seed);
        let start = Buffers {
            buffers: externals.iter().map(|(bytes, _)| bytes.clone()).collect(),
            ..Buffers::default()
        };
        let subject = &SUBJECTS[seed as usize % SUBJECTS.len()];
        let expected = subject.run(&program, &start);
        // Caches this small divide even these tensors.
        let blocking = Blocking { cores: 1 + seed as usize % 2, cache_bytes: 256 << (seed % 7) };
        for fused in [None, Some(blocking)].map(|blocking| program.clone().fused(blocking)) {
            let actual = subject.run(&fused, &start);
            let numbers = |bytes: &[u8]| {
                bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect::<Vec<_>>()
            };
            // After a fault only variables mean anything.
            let mut compared = (0..externals.len()).filter(|&index| externals[index].1 || !expected.faulted);
            let wrong =
                compared.find(|&index| numbers(&expected.buffers[index]) != numbers(&actual.buffers[index]));
            assert!(
                wrong.is_none() && expected.faulted == actual.faulted,
                "seed {seed}: external {wrong:?} differs\n{program}\nbecame\n{fused}"
            );
            steps += program.primitives().count();
            fused_steps += fused.primitives().count();
            chains += fused.primitives().filter(|primitive| primitive.name() == "chain").count();
            let is_rest = |step: &&Primitive| matches!(step, Primitive::Chain(chain) if chain.blocks == 1);
            left_over += fused.primitives().filter(is_rest).count();
        }
        faults += usize::from(expected.faulted);
    }
    assert!(
        2 * fused_steps < steps && chains > 500 && left_over > 50 && faults > 10,
        "{fused_steps}/{steps}, {chains}, {left_over}, {faults}"
    );
}

fn names(program: &Program) -> Vec<&'static str> {
    program.primitives().map(Primitive::name).collect()
}

fn product(program: &mut Program, left: &View, right: &View) -> View {
    let output = program.temporary(DType::F32, &[left.shape[0], right.shape[1]]);
    program.push(Matmul { left: left.clone(), right: right.clone(), output: output.clone() });
    output
}

#[test]
fn an_optimizer_is_one_pass() {
    let mut program = Program::default();
    let gradient = program.external(DType::F32, &[100]);
    let [first, second, weights] = [(); 3].map(|()| program.variable(DType::F32, &[100]));
    let square = program.compute(DType::F32, &[100], |s| s.read(&gradient).square());
    for (moment, term) in [(&first, &gradient), (&second, &square)] {
        let change = program.compute(DType::F32, &[100], |s| (s.read(term) - s.read(moment)) * 0.1);
        program.map(moment, |s| s.read(moment) + s.read(&change));
    }
    let change = program.compute(DType::F32, &[100], |s| s.read(&first) / s.read(&second).sqrt());
    let updated = program.compute(DType::F32, &[100], |s| s.read(&weights) - s.read(&change));
    program.copy(&weights, &updated);
    assert_eq!(names(&program.fused(None)), ["map"]);
}

#[test]
fn a_transpose_and_a_slice_become_strides() {
    let mut program = Program::default();
    let [x, w, y] = [[8, 6], [8, 9], [6, 4]].map(|shape| program.external(DType::F32, &shape));
    let (left, right) =
        (program.contiguous(&x.transpose(), DType::F32), program.contiguous(&w.narrow(1, 2, 4), DType::F32));
    let result = product(&mut program, &left, &right);
    program.copy(&y, &result);
    assert_eq!(names(&program.fused(None)), ["matmul"]);
}

#[test]
fn a_dense_layer_and_its_norm_are_one_chain_that_stores_nothing_else() {
    let mut program = Program::default();
    let [x, w, y] = [[4096, 64], [64, 64], [4096, 64]].map(|shape| program.external(DType::F32, &shape));
    let (hidden, total) = (product(&mut program, &x, &w), program.temporary(DType::F32, &[4096]));
    program.reduce(&total, &[64], Combiner::Sum, |s| s.read(&hidden).square());
    program.map(&y, |s| s.read(&hidden) * s.read(&total.insert_axis(1)).rsqrt());
    let fused = program.fused(Some(TWO_CORES));
    let [Primitive::Chain(chain)] = fused.primitives().collect::<Vec<_>>()[..] else { panic!("{fused}") };
    assert_eq!((chain.reads.len(), chain.writes.len()), (2, 1));
}

#[test]
fn the_groups_of_a_norm_are_joined_to_their_channels() {
    for seed in 0..scaled(20) {
        let mut case = Case::new(seed);
        let shape @ [batch, _, groups, channels] =
            [4, case.rng.usize(600..700), case.rng.usize(4..9), case.rng.usize(2..16)];
        let [x, y] = [(); 2].map(|()| case.array(DType::F32, &shape, small));
        let (scale, combiner) =
            (case.array(DType::F32, &[groups, channels], small), case.pick(&[Combiner::Sum, Combiner::Max]));
        let (scale, program) = (scale.broadcast(&shape), &mut case.program);
        let totals = program.temporary(DType::F32, &[batch, groups]);
        program.reduce(&totals, &[shape[1], channels], combiner, |s| {
            s.read(&x.move_axis(1, 2)) * s.read(&scale.move_axis(1, 2))
        });
        program.map(&y, |s| s.read(&x) * s.read(&scale) - s.read(&totals.insert_axis(1).insert_axis(3)));
        let fused = program.clone().fused(Some(TWO_CORES));
        assert!(fused.to_string().contains(&format!(",{}] = map", groups * channels)), "{fused}");
        let subject = &SUBJECTS[seed as usize % SUBJECTS.len()];
        let [expected, actual] = [&*program, &fused].map(|program| subject.run(program, &case.memory));
        case.signed_zeros = false;
        assert_eq!(case.difference(&expected, &actual), None, "seed {seed}\n{fused}");
    }
}

#[test]
fn narrow_parts_are_written_in_one_pass() {
    let (cases, mut woven, mut chained) = (scaled(300), 0, 0);
    for seed in 0..cases {
        let mut case = Case::new(seed);
        let dtype = case.pick(&[DType::F32, DType::F32, DType::I64, DType::F16, DType::Bool]);
        let rows = &[case.rng.usize(200..500), case.rng.usize(1..4)][..case.rng.usize(1..3)];
        let widths = Vec::from_iter((0..case.rng.usize(2..5)).map(|_| case.pick(&[1, 2, 3, 8, 21])));
        let (last, mut start, gap) = (rows.len(), 0, case.pick(&[0, 0, 0, 0, 1]));
        let whole = [rows, &[widths.iter().sum::<usize>() + gap]].concat();
        let output = case.array(dtype, &whole, small);
        for width in widths {
            let (part, shape) = (output.narrow(last, start, width), [rows, &[width]].concat());
            let input =
                if seed % 3 == 0 { Case::input } else { Case::array }(&mut case, dtype, &shape, awkward);
            match case.rng.u8(..6) {
                0 => case.program.fill(&part, awkward(&mut case.rng, dtype)),
                1 if dtype.is_float() => case.program.map(&part, |s| -s.read(&input)),
                _ => case.program.copy(&part, &input),
            }
            start += width + gap * usize::from(start == 0);
        }
        let fused = case.program.clone().fused(Some(Blocking { cores: 2, cache_bytes: 64 }));
        let picks =
            |step: &Primitive| matches!(step, Primitive::Map(map) if !map.formula.positions.is_empty());
        woven += u64::from(fused.primitives().any(picks));
        chained += u64::from(names(&fused) == ["chain"]);
        let subject = &SUBJECTS[seed as usize % SUBJECTS.len()];
        let [expected, actual] = [&case.program, &fused].map(|program| subject.run(program, &case.memory));
        assert_eq!(case.difference(&expected, &actual), None, "seed {seed}\n{fused}");
    }
    assert!(5 * woven > cases && 10 * chained > cases, "{woven} and {chained} of {cases}");
}

#[test]
fn rows_with_no_small_divisor_leave_a_few_over() {
    for seed in 0..scaled(20) {
        let mut case = Case::new(seed);
        let (rows, width) = (case.pick(&[1009, 2 * 1013, 3001]), case.rng.usize(2..12));
        let [x, y] = [(); 2].map(|()| case.array(DType::F32, &[rows, width], small));
        let [weights, gradient] = [(); 2].map(|()| case.array(DType::F32, &[width, width], small));
        let (totals, program) = (case.array(DType::F32, &[width], small), &mut case.program);
        let hidden = product(program, &x, &weights);
        program.map(&y, |s| s.read(&hidden).clamp(-2, 2));
        program.reduce(&totals, &[rows], Combiner::Sum, |s| s.read(&y.transpose()));
        program.push(Matmul { left: x.transpose(), right: y, output: gradient });
        let fused = program.clone().fused(Some(Blocking { cores: 2, cache_bytes: rows * width * 3 }));
        let blocks = fused.primitives().filter_map(|step| match step {
            Primitive::Chain(chain) => Some(chain.blocks),
            _ => None,
        });
        assert!(matches!(Vec::from_iter(blocks)[..], [4..=16, 1]), "seed {seed}\n{fused}");
        let subject = &SUBJECTS[seed as usize % SUBJECTS.len()];
        let [expected, actual] = [&*program, &fused].map(|program| subject.run(program, &case.memory));
        case.signed_zeros = false;
        assert_eq!(case.difference(&expected, &actual), None, "seed {seed}\n{fused}");
    }
}

/// As `SpaceToBatchND`.
fn dealt(program: &mut Program, images: &View, blocks: [usize; 2]) -> View {
    let [batch, height, width, channels] = images.dims();
    let shape = [batch * blocks[0] * blocks[1], height / blocks[0], width / blocks[1], channels];
    program.contiguous(&images.blocks_first(&blocks), DType::F32).reshape(&shape)
}

#[test]
fn a_convolution_of_dealt_pixels_is_a_dilated_one() {
    for seed in 0..scaled(120) {
        let mut case = Case::new(seed);
        let pass = case.pick(&[ConvPass::Forward, ConvPass::ImageGrad, ConvPass::FilterGrad]);
        let blocks = case.pick(&[[1, 2], [2, 2], [3, 1], [2, 4]]);
        let [batch, channels, filters, size] = [(); 4].map(|()| case.rng.usize(1..4));
        let (side, padding, stride) =
            (case.rng.usize(4..7), case.rng.usize(..size), case.pick(&[1, 1, 1, 2]));
        let [x, y] =
            [(side, channels), ((side + padding - size) / stride + 1, filters)].map(|(side, channels)| {
                case.array(DType::F32, &[batch, side * blocks[0], side * blocks[1], channels], small)
            });
        let (filter, program) =
            (case.array(DType::F32, &[size, size, channels, filters], small), &mut case.program);
        let [image, features] = [&x, &y].map(|images| dealt(program, images, blocks));
        let result = match pass {
            ConvPass::Forward => Some((&y, features.clone())),
            ConvPass::ImageGrad => Some((&x, image.clone())),
            ConvPass::FilterGrad => None,
        };
        let window = vec![Slide { size, stride, dilation: 1, padding }; 2];
        program.push(Conv { pass, image, filter, features, window, groups: 1 });
        if let Some((images, result)) = result {
            let target = images.blocks_first(&blocks);
            program.copy(&target, &result.reshape(&target.shape));
        }
        let fused = program.clone().fused(None);
        assert!(stride > 1 || names(&fused) == ["conv"], "seed {seed}\n{fused}");
        let subject = &SUBJECTS[seed as usize % SUBJECTS.len()];
        let [expected, actual] = [&*program, &fused].map(|program| subject.run(program, &case.memory));
        case.signed_zeros = false;
        assert_eq!(case.difference(&expected, &actual), None, "seed {seed}\n{fused}");
    }
}

#[test]
fn a_sum_of_thin_products_is_one_product() {
    let mut program = Program::default();
    let [states, errors] = [(); 2].map(|()| program.external(DType::F32, &[20, 4, 32]));
    let gradient = program.external(DType::F32, &[32, 32]);
    let total = (0..20).fold(gradient.clone(), |total, step| {
        let term = product(&mut program, &states.at(0, step).transpose(), &errors.at(0, step));
        program.compute(DType::F32, &[32, 32], |s| s.read(&total) + s.read(&term))
    });
    program.copy(&gradient, &total);
    assert_eq!(names(&program.fused(None)).iter().filter(|&&name| name == "matmul").count(), 1);
}

#[test]
fn a_fault_keeps_later_variables_as_they_were() {
    let mut program = Program::default();
    let [earlier, later] = [(); 2].map(|()| program.variable(DType::U8, &[1]));
    program.map(&earlier, |s| s.read(&earlier) + 1);
    program.fail_if(&[1], Error::invalid("bad data"), |s| s.read(&later).eq(0));
    program.map(&later, |s| s.read(&later) + 1);
    let start = Buffers { buffers: vec![vec![0]; 2], ..Buffers::default() };
    let end = SUBJECTS[0].run(&program.fused(Some(TWO_CORES)), &start);
    assert!(end.faulted);
    assert_eq!(end.buffers[..2], [[1], [0]]);
}
