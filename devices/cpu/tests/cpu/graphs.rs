//! Seeded random programs like those that a graph's ops give, in whole numbers so that any order of sums is exact.

use fastrand::Rng;
use tfplug_device::expr::Binary;
use tfplug_device::primitive::{Combiner, Conv, ConvPass, Gather, Matmul, Pool, Pooling, Scatter, Slide};
use tfplug_device::{DType, Error, Program, Scalar, Shape, View};

/// No input is greater than this.
const SMALL: usize = 3;
/// A tensor that may be greater than this is clamped, so that no sum of products reaches 2^24.
const LARGE: usize = 30;
const MOST_ELEMENTS: usize = 6000;

/// A contiguous `F32` array, and the most that its elements can be.
#[derive(Clone)]
struct Tensor(View, usize);

pub struct Graph {
    rng: Rng,
    pub program: Program,
    /// What each external starts with, and whether it is a variable.
    pub externals: Vec<(Vec<u8>, bool)>,
    tensors: Vec<Tensor>,
    variables: Vec<View>,
    batch: usize,
}

impl Graph {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (batch, steps) = (rng.choice([2, 4, 6, 16, 32, 48, 97]).unwrap(), rng.usize(2..30));
        let (program, externals, tensors, variables) = Default::default();
        let mut graph = Self { rng, program, externals, tensors, variables, batch };
        let shape = graph.shape();
        let first = graph.input(&shape);
        graph.tensors.push(first);
        for _ in 0..steps {
            let tensor = graph.step();
            let tensor = graph.tamed(tensor);
            if graph.rng.u8(..8) == 0 {
                graph.output(&tensor.0);
            }
            if tensor.0.len() <= MOST_ELEMENTS {
                graph.tensors.push(tensor);
            }
        }
        let last = graph.tensors[graph.tensors.len() - 1].0.clone();
        graph.output(&last);
        graph
    }

    fn size(&mut self) -> usize {
        self.rng.choice([1, 2, 3, 4, 4, 6, 8, 12]).unwrap()
    }

    fn shape(&mut self) -> Shape {
        [self.batch].into_iter().chain((0..self.rng.usize(1..4)).map(|_| self.size())).collect()
    }

    fn external(&mut self, shape: &[usize], is_variable: bool) -> View {
        let declare = if is_variable { Program::variable } else { Program::external };
        let view = declare(&mut self.program, DType::F32, shape);
        let numbers = (0..view.len()).map(|_| self.rng.i32(-(SMALL as i32)..=SMALL as i32) as f32);
        self.externals.push((numbers.flat_map(f32::to_ne_bytes).collect(), is_variable));
        view
    }

    fn output(&mut self, view: &View) {
        let output = self.external(&view.shape, false);
        self.program.copy(&output, view);
    }

    /// A tensor of `shape`: an earlier one, an input, a constant or a variable's value.
    fn input(&mut self, shape: &[usize]) -> Tensor {
        let length: usize = shape.iter().product();
        let known: Vec<_> = self.tensors.iter().filter(|tensor| tensor.0.len() == length).collect();
        match (self.rng.u8(..8), self.rng.choice(known)) {
            (0..5, Some(Tensor(view, bound))) => Tensor(view.reshape(shape), *bound),
            (5, _) => {
                let constant = self.program.temporary(DType::F32, shape);
                self.program.fill(&constant, Scalar::integer(DType::F32, self.rng.i64(0..3)));
                Tensor(constant, SMALL)
            }
            (6, _) => {
                let variable = self.variable(shape);
                Tensor(self.copied(&variable), SMALL)
            }
            _ => Tensor(self.external(shape, false), SMALL),
        }
    }

    fn variable(&mut self, shape: &[usize]) -> View {
        let known = self.variables.iter().find(|view| view.len() == shape.iter().product::<usize>()).cloned();
        let view = known.filter(|_| self.rng.u8(..4) > 0).unwrap_or_else(|| self.external(shape, true));
        self.variables.insert(0, view.clone());
        view.reshape(shape)
    }

    fn copied(&mut self, view: &View) -> View {
        let copy = self.program.temporary(view.dtype, &view.shape);
        self.program.copy(&copy, view);
        copy
    }

    fn clamped(&mut self, view: &View) -> View {
        self.program.compute(DType::F32, &view.shape, |s| s.read(view).clamp(-(SMALL as i32), SMALL as i32))
    }

    fn tamed(&mut self, Tensor(view, bound): Tensor) -> Tensor {
        if bound > LARGE { Tensor(self.clamped(&view), SMALL) } else { Tensor(view, bound) }
    }

    /// A slice, a flip or a transpose.
    fn part(&mut self, view: &View) -> View {
        let (axis, other) = (self.rng.usize(..view.rank()), self.rng.usize(..view.rank()));
        let (size, start) = (view.shape[axis], self.rng.usize(..view.shape[axis]));
        match self.rng.u8(..5) {
            0 => view.flip(axis),
            1 => view.stepped(axis, start, (size - start).div_ceil(2), 2),
            2 => view.narrow(axis, start, self.rng.usize(1..=size - start)),
            _ => view.move_axis(axis, other),
        }
    }

    fn step(&mut self) -> Tensor {
        let back = if self.rng.bool() { 0 } else { self.rng.usize(..self.tensors.len().min(6)) };
        let tensor = self.tensors[self.tensors.len() - 1 - back].clone();
        match self.rng.u8(..20) {
            0..7 => self.elementwise(tensor),
            7..11 => self.rearranged(tensor),
            11..13 => self.reduced(tensor),
            13..15 => self.multiplied(tensor),
            15 => self.windowed(tensor),
            16 => self.indexed(tensor),
            17 => self.looped(tensor),
            _ => self.assigned(tensor),
        }
    }

    fn elementwise(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let repeats = self.rng.u8(..3) == 0;
        let shape: Shape =
            x.shape.iter().map(|&size| if repeats && self.rng.bool() { 1 } else { size }).collect();
        let Tensor(mut y, other) = self.input(&shape);
        if self.rng.u8(..6) == 0 {
            y = self.copied(&y.broadcast(&x.shape));
        }
        let (program, shape) = (&mut self.program, &x.shape);
        match self.rng.u8(..8) {
            0 => Tensor(program.compute(DType::F32, shape, |s| s.read(&x) * s.read(&y)), bound * other),
            1 => {
                let mask = program.compute(DType::Bool, shape, |s| s.read(&x).lt(s.read(&y)));
                let mask = self.copied(&mask);
                Tensor(
                    self.program.compute(DType::F32, shape, |s| s.read(&mask).select(s.read(&x), 1)),
                    bound.max(1),
                )
            }
            2 => {
                let dtype =
                    self.rng.choice([DType::F16, DType::BF16, DType::I32, DType::I8, DType::F64]).unwrap();
                let converted = program.contiguous(&x, dtype);
                let converted = self.copied(&converted);
                Tensor(self.program.contiguous(&converted, DType::F32), bound)
            }
            3 => {
                let axis = self.rng.usize(..x.rank());
                let sum =
                    program.compute(DType::F32, shape, |s| s.read(&x) + (s.index(axis) & 1).cast(DType::F32));
                Tensor(sum, bound + 1)
            }
            4 => Tensor(
                program.compute(DType::F32, shape, |s| s.read(&x).max(s.argument(0, DType::F32))),
                bound,
            ),
            5 => {
                let sum = self.copied(&x);
                self.program.map(&sum, |s| s.read(&sum) - s.read(&y));
                Tensor(sum, bound + other)
            }
            _ => Tensor(program.compute(DType::F32, shape, |s| s.read(&x) + s.read(&y)), bound + other),
        }
    }

    fn rearranged(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let axis = self.rng.usize(..x.rank());
        match self.rng.u8(..6) {
            0 => {
                let Tensor(y, other) = self.input(&x.shape);
                let (mut shape, size) = (x.shape.clone(), x.shape[axis]);
                shape[axis] *= 2;
                let joined = self.program.temporary(DType::F32, &shape);
                self.program.copy(&joined.narrow(axis, 0, size), &x);
                self.program.copy(&joined.narrow(axis, size, size), &y);
                Tensor(joined, bound.max(other))
            }
            1 => {
                let (patched, part) = (self.copied(&x), self.part(&x));
                let Tensor(patch, other) = self.input(&part.shape);
                self.program
                    .copy(&View { buffer: patched.buffer, offset: part.offset - x.offset, ..part }, &patch);
                Tensor(patched, bound.max(other))
            }
            2 => {
                let rows = (1..=self.size()).rev().find(|rows| x.len() % rows == 0).unwrap();
                Tensor(x.reshape(&[x.len() / rows, rows]), bound)
            }
            3 if x.rank() > 1 => {
                // Heads are split off and folded into the batch, as attention does.
                let (last, heads) = (x.rank() - 1, if x.shape[x.rank() - 1] % 2 == 0 { 2 } else { 1 });
                let split =
                    self.copied(&x.split_axis(last, &[heads, x.shape[last] / heads]).move_axis(last, 1));
                self.multiplied(Tensor(split, bound))
            }
            _ => {
                let part = self.part(&x);
                Tensor(self.copied(&part), bound)
            }
        }
    }

    fn reduced(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let (axis, last) = (self.rng.usize(..x.rank()), x.rank() - 1);
        let (terms, mut shape) = (x.move_axis(axis, last), x.shape.clone());
        shape[axis] = 1;
        let mut reduce = |combiner| {
            let total = self.program.temporary(DType::F32, &terms.shape[..last]);
            self.program.reduce(&total, &terms.shape[last..], combiner, |s| s.read(&terms));
            total.reshape(&shape)
        };
        let (sum, other) = (reduce(Combiner::Sum), reduce([Combiner::Max, Combiner::Min][axis % 2]));
        let shape = if self.rng.bool() { &x.shape } else { &shape };
        let result = self.program.compute(DType::F32, shape, |s| s.read(&sum) - s.read(&other));
        Tensor(result, bound * (x.shape[axis] + 1))
    }

    fn product(&mut self, left: &View, right: &View) -> View {
        let shape = [&left.shape[..left.rank() - 1], &right.shape[right.rank() - 1..]].concat();
        let output = self.program.temporary(DType::F32, &shape);
        self.program.push(Matmul { left: left.clone(), right: right.clone(), output: output.clone() });
        output
    }

    fn multiplied(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let x = if x.rank() < 2 { x.insert_axis(1) } else { x };
        let left = if self.rng.u8(..3) == 0 { x.transpose() } else { x };
        let (batch, [_, depth]) = left.shape.split_last_chunk().unwrap();
        let (shape, shared) = ([batch, &[*depth, self.size()]].concat(), self.rng.bool());
        let Tensor(right, other) = self.input(&shape[if shared { batch.len() } else { 0 }..]);
        let product = self.product(&left, &right.broadcast(&shape));
        if product.rank() < 3 || self.rng.bool() {
            return Tensor(product, bound * other * depth);
        }
        let (terms, total) = (
            product.move_axis(0, product.rank() - 1),
            self.program.temporary(DType::F32, &product.shape[1..]),
        );
        self.program.reduce(&total, &product.shape[..1], Combiner::Sum, |s| s.read(&terms));
        Tensor(total, bound * other * depth * product.shape[0])
    }

    fn windowed(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let (batch, channels) = (x.shape[0], if x.rank() > 1 { x.shape[x.rank() - 1] } else { 1 });
        let image = x.reshape(&[batch, x.len() / (batch * channels), channels]);
        let size = if self.rng.bool() { 1 } else { 3 };
        let window = vec![Slide { size, stride: 1, dilation: 1, padding: size / 2 }];
        let features = self.program.temporary(DType::F32, &image.shape);
        if self.rng.u8(..4) == 0 || channels > 12 {
            self.program.push(Pool { pooling: Pooling::Max, image, pooled: features.clone(), window });
            return Tensor(features, bound);
        }
        let (pass, taps) = (self.rng.usize(..3), [size, channels, channels]);
        let Tensor(y, other) = self.input(if pass == 2 { &image.shape } else { &taps });
        let filter = self.program.temporary(DType::F32, &taps);
        let (pass, views, result) = match pass {
            0 => (ConvPass::Forward, [image, y, features.clone()], features),
            1 => (ConvPass::ImageGrad, [features.clone(), y, image], features),
            _ => (ConvPass::FilterGrad, [image, filter.clone(), y], filter),
        };
        let [image, filter, features] = views;
        self.program.push(Conv { pass, image, filter, features, window, groups: 1 });
        Tensor(result, bound * other * 3 * x.len())
    }

    /// Rows of `x` taken, or added to, at indices that are now and then out of range.
    fn indexed(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let (rows, count, Tensor(noise, _)) = (x.shape[0], self.batch, self.input(&[self.batch]));
        let limit = rows + usize::from(self.rng.u8(..3) == 0);
        let indices =
            self.program.compute(DType::I32, &[count], |s| s.read(&noise).abs().cast(DType::I32) % limit);
        let (inner, flag) = (x.len() / rows, Some(self.program.fault(Error::invalid("bad data"))));
        if self.rng.bool() {
            let output = self.program.temporary(DType::F32, &[1, 1, count, inner]);
            let (source, indices) = (x.reshape(&[1, 1, rows, inner]), indices.insert_axis(0));
            self.program.push(Gather { source, indices, output: output.clone(), flag });
            return Tensor(output.reshape(&[count, inner]), bound);
        }
        let (target, Tensor(updates, other)) =
            (self.copied(&x.reshape(&[rows, inner])), self.input(&[count, inner]));
        self.program.push(Scatter {
            target: target.clone(),
            indices,
            updates,
            combine: Some(Binary::Add),
            flag,
        });
        Tensor(target, bound + other * count)
    }

    /// A recurrent loop that stacks its states, and sums what its weights' gradients would.
    fn looped(&mut self, Tensor(x, _): Tensor) -> Tensor {
        let mut state = self.clamped(&x.reshape(&[x.shape[0], x.len() / x.shape[0]]).narrow(
            1,
            0,
            1.max(x.len() / x.shape[0]).min(32),
        ));
        let ([rows, width], steps) = (state.dims(), self.rng.usize(3..7));
        let Tensor(weights, _) = self.input(&[width, width]);
        let states = self.program.temporary(DType::F32, &[steps, rows, width]);
        let (Tensor(mut products, _), Tensor(mut sums, _)) =
            (self.input(&[width, width]), self.input(&[width]));
        for step in 0..steps {
            let next = self.product(&state, &weights);
            let next = self.clamped(&next);
            let (product, sum) =
                (self.product(&state.transpose(), &next), self.program.temporary(DType::F32, &[width]));
            self.program.reduce(&sum, &[rows], Combiner::Sum, |s| s.read(&next.transpose()));
            products =
                self.program.compute(DType::F32, &product.shape, |s| s.read(&products) + s.read(&product));
            sums = self.program.compute(DType::F32, &sum.shape, |s| s.read(&sums) + s.read(&sum));
            self.program.copy(&states.at(0, step), &next);
            state = next;
        }
        self.output(&products);
        self.output(&sums);
        Tensor(self.copied(&states.move_axis(0, 1)), SMALL)
    }

    fn assigned(&mut self, Tensor(x, bound): Tensor) -> Tensor {
        let (variable, value) = (self.variable(&x.shape), self.clamped(&x));
        let old = self.copied(&variable);
        match self.rng.u8(..3) {
            0 => self.program.copy(&variable, &value),
            1 => self.program.map(&variable, |s| s.read(&variable).min(s.read(&value))),
            _ => {
                let flipped = self.program.compute(DType::F32, &x.shape, |s| -s.read(&old.flip(0)));
                self.program.copy(&variable, &flipped);
            }
        }
        self.rng.choice([Tensor(old, SMALL), Tensor(value, SMALL), Tensor(x, bound)]).unwrap()
    }
}
