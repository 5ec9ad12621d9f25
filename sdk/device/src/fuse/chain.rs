//! Groups steps that can run a block of rows at a time into [`Chain`]s.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::Blocking;
use super::cut::{Cut, flatten_pointwise, greatest_divisor};
use super::formula::{Totals, combine, store_totals, total_dtypes, unfinished};
use super::graph::Graph;
use super::overlap::extent;
use crate::primitive::{Access, Chain, Combiner, Spaced};
use crate::program::{Origin, Param, Step};
use crate::{DType, Primitive, Program, View};

/// Steps that fill less than one part in this many of a cache are too short to share.
const SMALLEST_PART: usize = 64;
/// Every block reads all of a chain's weights, so they may fill only this many cores' caches.
const MOST_WEIGHTS: usize = 4;
/// What a chain stores cannot be used and freed until it ends, so that is kept to this many caches a core.
const MOST_STORED: usize = 6;
/// Many blocks of fewer bytes take longer to launch than to run.
const SMALLEST_BLOCK: usize = 8 << 10;
/// More blocks than this gain nothing.
const MOST_BLOCKS: usize = 1 << 12;
/// Rows that the blocks leave over run on one core afterwards, so they may be only one in this many of a core's.
const LEFT_OVER: usize = 32;

/// What decides the blocks of some steps.
#[derive(Clone, Copy)]
struct Limits {
    /// The finest division that all the steps allow.
    rows: usize,
    most_blocks: usize,
    fair_blocks: usize,
    /// The largest among the steps.
    footprint: usize,
}

impl Limits {
    fn of(&Cut { rows, most_blocks, fair_blocks, footprint, .. }: &Cut) -> Self {
        Self { rows, most_blocks, fair_blocks, footprint }
    }

    fn with(self, other: Self) -> Self {
        Self {
            rows: greatest_divisor(self.rows, other.rows),
            most_blocks: self.most_blocks.min(other.most_blocks),
            fair_blocks: self.fair_blocks.min(other.fair_blocks),
            footprint: self.footprint.max(other.footprint),
        }
    }

    /// The fewest blocks that keep the cores busy and fit in their caches, or else the most that there can be.
    fn blocks(self, Blocking { cores, cache_bytes }: Blocking) -> Option<usize> {
        let wanted = self.footprint.div_ceil(cache_bytes / 2).min(self.fair_blocks);
        let repaid = (self.footprint / SMALLEST_BLOCK).clamp(8 * cores, MOST_BLOCKS.max(8 * cores));
        let most = self.most_blocks.min(self.rows).min(repaid);
        let exact = self.exact_blocks(wanted, most, cores);
        // Where the rows have no divisor near the best number, a few are left over.
        let best = wanted.max(2).next_multiple_of(cores).min(most / cores * cores);
        let is_near = exact.is_some_and(|blocks| (best / 2 + 1..=2 * best).contains(&blocks));
        let leaves_few = best > 1 && self.rows % best * LEFT_OVER * cores <= self.rows;
        if leaves_few && !is_near { Some(best) } else { exact }
    }

    /// The best number of blocks that leaves no rows over.
    fn exact_blocks(self, wanted: usize, most: usize, cores: usize) -> Option<usize> {
        let is_balanced = |blocks: &usize| 8 * blocks >= 7 * blocks.next_multiple_of(cores);
        let mut best = None;
        for blocks in (2..=most).filter(|&blocks| self.rows.is_multiple_of(blocks)).filter(is_balanced) {
            best = Some(blocks);
            if blocks >= wanted {
                break;
            }
        }
        // A few blocks that leave a core idle at the end cost more than somewhat larger or smaller ones do.
        let best = best?;
        let near = (best.div_ceil(3) * 2..=most.min(best * 3 / 2)).filter(|_| best < 16 * cores);
        let even = near.filter(|&blocks| blocks.is_multiple_of(cores) && self.rows.is_multiple_of(blocks));
        even.min_by_key(|blocks| blocks.abs_diff(best)).or(Some(best))
    }

    /// The most bytes that a step passes over in one block.
    fn block_bytes(self, blocking: Blocking) -> Option<usize> {
        Some(self.footprint / self.blocks(blocking)?)
    }
}

struct Group {
    steps: Vec<usize>,
    limits: Limits,
    /// How large a block may be: as a cache, or somewhat more than a step that cannot be cut finer needs.
    allowance: usize,
    /// The bytes that its steps write for products that cannot join them, such as the gradients of weights.
    stored: usize,
    /// The size of each array that products share among all blocks, by its buffer and offset.
    weights: HashMap<(usize, isize), usize>,
}

impl Group {
    fn new(time: usize, step: &Step, cut: &Cut, is_stored: bool, blocking: Blocking) -> Option<Self> {
        let shared = step.primitive.read().enumerate().find(|&(slot, view)| cut.step(slot, view) == 0);
        let weights =
            shared.filter(|_| cut.weights > 0).map(|(_, view)| ((view.buffer, view.offset), cut.weights));
        let limits = Limits::of(cut);
        Some(Self {
            steps: vec![time],
            limits,
            allowance: blocking.cache_bytes.max(limits.block_bytes(blocking)? / 4 * 7),
            stored: if is_stored { step.primitive.written().map(View::distinct_bytes).sum() } else { 0 },
            weights: weights.into_iter().collect(),
        })
    }

    /// Whether the two make a chain that is no worse than they are apart.
    fn suits(&self, other: &Self, blocking: Blocking) -> bool {
        let added =
            other.weights.iter().filter(|(at, _)| !self.weights.contains_key(at)).map(|(_, bytes)| bytes);
        let within =
            |[a, b]: [usize; 2], caches: usize| a == 0 || b == 0 || a + b <= caches * blocking.cache_bytes;
        self.limits
            .with(other.limits)
            .block_bytes(blocking)
            .is_some_and(|bytes| bytes <= self.allowance.max(other.allowance))
            && within([self.weights.values().sum(), added.sum()], MOST_WEIGHTS)
            && within([self.stored, other.stored], MOST_STORED * blocking.cores)
    }

    /// Whether a step that sums across blocks can join without changing them.
    fn carries(&self, partial: &Self, blocking: Blocking) -> bool {
        self.limits.with(partial.limits).blocks(blocking) >= self.limits.blocks(blocking)
    }

    fn absorb(mut self, mut other: Self) -> Self {
        if self.steps.len() < other.steps.len() {
            std::mem::swap(&mut self, &mut other);
        }
        self.steps.append(&mut other.steps);
        self.weights.extend(other.weights);
        Self {
            limits: self.limits.with(other.limits),
            allowance: self.allowance.max(other.allowance),
            stored: self.stored + other.stored,
            ..self
        }
    }
}

pub fn run(program: &mut Program, blocking: Blocking) {
    program.steps.iter_mut().for_each(|step| flatten_pointwise(&mut step.primitive));
    let cuts: Vec<_> = program.steps.iter().map(|step| Cut::new(&step.primitive, blocking)).collect();
    let is_partial = |time: &usize| cuts[*time].as_ref().is_some_and(|cut| cut.partial);
    let mut graph = Graph::new(program, |a, b| {
        cuts[a.step]
            .as_ref()
            .zip(cuts[b.step].as_ref())
            .is_some_and(|(first, second)| first.agrees(a, second, b))
    });
    let group = |(time, step): (usize, &Step)| {
        let is_stored = graph.followers(time).any(|(later, may_join)| {
            matches!(program.steps[later].primitive, Primitive::Matmul(_) | Primitive::Conv(_))
                && (!may_join || is_partial(&later))
        });
        Group::new(time, step, cuts[time].as_ref()?, is_stored, blocking)
    };
    let mut groups: Vec<_> = program.steps.iter().enumerate().map(group).collect();
    // Sums across blocks want few of them, so they choose last.
    let (partials, others): (Vec<_>, Vec<_>) = (0..groups.len()).partition(is_partial);
    for now in others.into_iter().chain(partials) {
        for partner in graph.joinable(now) {
            let (own, other) = (graph.group_of(now), graph.group_of(partner));
            if let (true, Some(a), Some(b)) = (own != other, &groups[own], &groups[other])
                && a.suits(b, blocking)
                && (!is_partial(&now) || b.carries(a, blocking))
                && let Some(joined) = graph.join(own, other)
            {
                groups[joined] = groups[own].take().zip(groups[other].take()).map(|(a, b)| a.absorb(b));
            }
        }
    }

    let steps = std::mem::take(&mut program.steps);
    let mut uses = vec![0; program.buffers.len()];
    steps.iter().flat_map(|step| step.primitive.views()).for_each(|(view, _)| uses[view.buffer] += 1);
    for leader in graph.schedule() {
        let Some(Group { steps: mut members, limits, .. }) = groups[leader].take() else {
            program.steps.push(steps[leader].clone());
            continue;
        };
        members.sort_unstable();
        match limits
            .blocks(blocking)
            .filter(|_| members.len() > 1 && limits.footprint >= blocking.cache_bytes / SMALLEST_PART)
        {
            Some(blocks) => {
                let members = members.iter().filter_map(|&time| Some((&steps[time], cuts[time].as_ref()?)));
                build(program, members, limits.rows, blocks, &uses);
            }
            None => program.steps.extend(members.iter().map(|&time| steps[time].clone())),
        }
    }
}

/// Appends one chain of maps that write the same rows, and read nothing that any of them writes. `None` if they cannot
/// be divided.
pub fn side_by_side(program: &mut Program, maps: &[&Step], blocking: Blocking) -> Option<()> {
    let cuts: Vec<_> = maps.iter().map(|map| Cut::new(&map.primitive, blocking)).collect::<Option<_>>()?;
    let footprint = cuts.iter().map(|cut| cut.footprint).sum();
    let blocks = Limits { footprint, ..Limits::of(&cuts[0]) }.blocks(blocking)?;
    build(program, maps.iter().copied().zip(&cuts), cuts[0].rows, blocks, &[]);
    Some(())
}

/// How a chain uses one buffer at one distance between blocks.
#[derive(Default)]
struct Usage {
    views: usize,
    /// Where the first block's views end.
    end: usize,
    written: bool,
    /// Its number in a block's program.
    local: usize,
}

/// Equal blocks, from number `first` on. Distances are in the rows of [`Limits`].
#[derive(Clone, Copy)]
struct Stretch {
    first: usize,
    blocks: usize,
    start: usize,
    height: usize,
}

/// Appends the chain, another for the `rows` that it leaves over, and then the steps that combine their partial
/// results. `uses` counts each buffer's views.
fn build<'a>(
    program: &mut Program,
    members: impl Iterator<Item = (&'a Step, &'a Cut)>,
    rows: usize,
    blocks: usize,
    uses: &[usize],
) {
    let (rest, first_partial) = (rows % blocks, program.buffers.len());
    let mut members = Vec::from_iter(members.map(|(step, cut)| (step.clone(), cut)));
    let summing = members.iter_mut().filter(|(_, cut)| cut.partial);
    let totals = Vec::from_iter(summing.map(|(step, _)| make_partial(program, step, blocks + rest.min(1))));
    let whole = Stretch { first: 0, blocks, start: 0, height: rows / blocks };
    let left_over = Stretch { first: blocks, blocks: 1, start: rows - rest, height: rest };
    for stretch in [whole, left_over].into_iter().filter(|stretch| stretch.height > 0) {
        let chain = chain(program, &members, rows, stretch, first_partial, uses);
        program.steps.push(chain);
    }
    program.steps.extend(totals);
}

/// The chain for one stretch of so many `rows`. The buffers from `first_partial` on have a result of each block.
fn chain(
    program: &Program,
    members: &[(Step, &Cut)],
    rows: usize,
    Stretch { first, blocks, start, height }: Stretch,
    first_partial: usize,
    uses: &[usize],
) -> Step {
    let (mut body, mut distances) = (Program::default(), vec![]);
    let mut usages = BTreeMap::<(usize, usize), Usage>::new();
    for (step, cut) in members {
        let own_rows = cut.rows / rows * height;
        let block =
            Step { primitive: cut.first_block(&step.primitive, own_rows), params: step.params.clone() };
        for (slot, (view, access)) in block.primitive.views().enumerate() {
            let distance = match view.buffer >= first_partial {
                true => view.distinct_bytes(),
                false => cut.step(slot, view) as usize * own_rows,
            };
            let usage = usages.entry((view.buffer, distance)).or_default();
            usage.views += 1;
            usage.end = usage.end.max(extent(view).end as usize);
            usage.written |= access == Access::Write;
            distances.push(distance);
        }
        body.steps.push(block);
    }

    let (mut reads, mut writes) = (vec![], vec![]);
    for (list, written) in [(&mut reads, false), (&mut writes, true)] {
        for (&(buffer, distance), usage) in usages.iter_mut().filter(|(_, usage)| usage.written == written) {
            let is_private = program.buffers[buffer].origin == Origin::Temporary
                && uses.get(buffer) == Some(&usage.views)
                && usage.end <= distance;
            if is_private {
                usage.local = body.temporary(DType::U8, &[usage.end]).buffer;
            } else {
                usage.local = body.external(DType::U8, &[usage.end]).buffer;
                let view = View::contiguous(buffer, DType::U8, &[usage.end + (blocks - 1) * distance]);
                let skipped =
                    if buffer >= first_partial { distance * first } else { distance / height * start };
                list.push(Spaced { view: View { offset: skipped as isize, ..view }, distance });
            }
        }
    }
    for ((view, _), distance) in
        body.steps.iter_mut().flat_map(|step| step.primitive.views_mut()).zip(distances)
    {
        view.buffer = usages[&(view.buffer, distance)].local;
    }
    let argument = |param: &Param| if let Param::Argument(index) = param { index + 1 } else { 0 };
    let arguments = body.steps.iter().flat_map(|step| &step.params).map(argument).max().unwrap_or(0);
    let primitive = Primitive::Chain(Chain { blocks, body: body.into(), reads, writes });
    Step { primitive, params: (0..arguments).map(Param::Argument).collect() }
}

/// Makes a block write what it has summed to a new temporary, and returns the step that combines all blocks'.
fn make_partial(program: &mut Program, block: &mut Step, blocks: usize) -> Step {
    let Step { primitive, params } = block;
    let mut partial = |dtype, kept: &[usize]| program.temporary(dtype, &[&[blocks], kept].concat());
    let across = |partial: &View| partial.move_axis(0, partial.rank() - 1);
    if let Primitive::Reduce(reduce) = primitive {
        let partials =
            Vec::from_iter(total_dtypes(reduce).map(|dtype| partial(dtype, &reduce.outputs[0].shape)));
        let total = combine(&Vec::from_iter(partials.iter().map(across)), Totals::of(reduce, params));
        store_totals(reduce, partials.iter().map(|partial| partial.at(0, 0)).collect());
        return total;
    }
    let (output, _) = primitive.views_mut().last().expect("a product has an output");
    let (partial, finish) = (partial(output.dtype, &output.shape), unfinished([output.dtype].into_iter()));
    let outputs = [std::mem::replace(output, partial.at(0, 0))];
    combine(
        &[across(&partial)],
        Totals { combiners: &[Combiner::Sum], finish: &finish, outputs: &outputs, params: &[] },
    )
}
