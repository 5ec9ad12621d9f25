//! Reductions over groups of rows, and histograms.

use super::index::{bad_index, gather_rows, scatter_rows, slices};
use super::prelude::*;

/// What becomes of the rows of one segment.
#[derive(Clone, Copy, PartialEq)]
enum Pooled {
    Total(Combiner),
    Mean,
    /// The sum over the square root of the count.
    SqrtN,
}

pub fn ops() -> Vec<Op> {
    let totals = [
        ("UnsortedSegmentSum", "SegmentSum", Combiner::Sum),
        ("UnsortedSegmentProd", "SegmentProd", Combiner::Product),
        ("UnsortedSegmentMin", "SegmentMin", Combiner::Min),
        ("UnsortedSegmentMax", "SegmentMax", Combiner::Max),
    ];
    let gathering = [
        ("SparseSegmentSum", "SparseSegmentSumWithNumSegments", Pooled::Total(Combiner::Sum)),
        ("SparseSegmentMean", "SparseSegmentMeanWithNumSegments", Pooled::Mean),
        ("SparseSegmentSqrtN", "SparseSegmentSqrtNWithNumSegments", Pooled::SqrtN),
    ];
    let mut ops = vec![
        op("Bincount", bincount).values(&["size"]),
        op("DenseBincount", bincount).values(&["size"]),
        op("SegmentMean", |cx| sorted(cx, Pooled::Mean)),
    ];
    for (any_order, in_order, combiner) in totals {
        ops.push(op(any_order, move |cx| unsorted(cx, combiner)).values(&["num_segments"]));
        ops.push(op(in_order, move |cx| sorted(cx, Pooled::Total(combiner))));
    }
    for (open, counted, pooled) in gathering {
        let lower = move |cx: &mut Lowering| sparse(cx, pooled);
        ops.extend(
            [op(open, lower), op(counted, lower).values(&["num_segments"])]
                .map(|op| op.needs(Primitives::GATHER)),
        );
    }
    ops.into_iter().map(|op| op.needs(Primitives::SCATTER).on_device()).collect()
}

/// Writes to the vector `counts` how often each of its indices is among `ids`.
pub fn count_ids(program: &mut Program, counts: &View, ids: &View) {
    let ones = program.temporary(counts.dtype, &ids.shape);
    program.fill(&ones, Scalar::integer(counts.dtype, 1));
    program.zero(counts);
    scatter_rows(program, &counts.insert_axis(1), ids, &ones, Some(Binary::Add), None);
}

fn unsorted(cx: &mut Lowering, combiner: Combiner) -> Result<()> {
    let (data, ids, count) = (cx.input(0), cx.input(1), cx.size(2)?);
    ensure!(
        data.shape.starts_with(&ids.shape),
        "data.shape = {:?} does not start with segment_ids.shape = {:?}",
        data.shape,
        ids.shape
    );
    let output = cx.output(&[&[count], &data.shape[ids.rank()..]].concat())?;
    if !data.is_empty() {
        // A negative id only drops its row.
        let error = Error::invalid(format!("an element of segment_ids is out of range [0, {count})"));
        cx.fail_if(&ids.shape, error, |s| s.read(&ids).cast(DType::I64).ge(count));
    }
    let (dtype, start) = match combiner {
        Combiner::Min => (data.dtype, Scalar::highest(data.dtype)),
        Combiner::Max => (data.dtype, Scalar::lowest(data.dtype)),
        _ => (data.dtype.computed(), combiner.identity(data.dtype.computed())),
    };
    cx.through(&slices(&output, 1), dtype, |program, totals| {
        program.fill(totals, start);
        scatter_rows(program, totals, &ids, &data, Some(combiner.op()), None);
    });
    Ok(())
}

/// The number of segments that ascending ids make, once it is known that they are such.
fn segments(cx: &mut Lowering, ids: &View) -> Result<usize> {
    let Some(pairs) = ids.len().checked_sub(1) else { return Ok(0) };
    let [first, last, descends] = cx.read_back(|cx, answer| {
        cx.copy(&answer.at(0, 0), &ids.at(0, 0));
        cx.copy(&answer.at(0, 1), &ids.at(0, pairs));
        cx.reduce(&answer.at(0, 2), &[pairs], Combiner::Max, |s| {
            s.read(&ids.narrow(0, 1, pairs)).lt(s.read(&ids.narrow(0, 0, pairs)))
        });
    })?;
    ensure!(descends == 0, "segment ids are not increasing");
    ensure!(first >= 0, "segment ids must be >= 0");
    Ok(last as usize + 1)
}

fn sorted(cx: &mut Lowering, pooled: Pooled) -> Result<()> {
    let data = cx.at_least(0, 1)?;
    let ids = cx.shaped(1, &data.shape[..1])?;
    let count = segments(cx, &ids)?;
    let output = cx.output(&shape::splice(&data.shape, 0, &[count]))?;
    pool(cx, &slices(&output, 1), &data, &ids, pooled);
    Ok(())
}

fn sparse(cx: &mut Lowering, pooled: Pooled) -> Result<()> {
    let (data, indices) = (cx.at_least(0, 1)?, cx.ranked(1, 1)?);
    let ids = cx.shaped(2, &indices.shape)?;
    let given = (cx.all_inputs().len() == 4).then(|| cx.size(3)).transpose()?;
    let needed = segments(cx, &ids)?;
    let count = given.unwrap_or(needed);
    ensure!(needed <= count, "segment ids must be < num_segments");
    let output = cx.output(&shape::splice(&data.shape, 0, &[count]))?;
    let (chosen, flag) = (
        cx.temporary(data.dtype, &shape::splice(&data.shape, 0, &indices.shape)),
        bad_index(cx, &data.shape[..1])?,
    );
    gather_rows(cx, &chosen, &slices(&data, 1), &indices, flag);
    pool(cx, &slices(&output, 1), &chosen, &ids, pooled);
    Ok(())
}

/// An empty segment gives one for a product, and otherwise zero.
fn pool(program: &mut Program, output: &View, data: &View, ids: &View, pooled: Pooled) {
    let combiner = if let Pooled::Total(combiner) = pooled { combiner } else { Combiner::Sum };
    let dtype = data.dtype.computed();
    let total = |program: &mut Program, totals: &View| {
        program.fill(totals, combiner.identity(dtype));
        scatter_rows(program, totals, ids, data, Some(combiner.op()), None);
    };
    if matches!(pooled, Pooled::Total(Combiner::Sum | Combiner::Product)) {
        return program.through(output, dtype, total);
    }
    let (totals, counts) =
        (program.temporary(dtype, &output.shape), program.temporary(DType::I64, &output.shape[..1]));
    total(program, &totals);
    count_ids(program, &counts, ids);
    program.map(output, |s| {
        let (total, count) = (s.read(&totals), s.read(&counts.insert_axis(1)));
        let result = match pooled {
            Pooled::Total(_) => total,
            Pooled::Mean => total / count.cast(dtype),
            Pooled::SqrtN => total / count.cast(dtype).sqrt(),
        };
        count.gt(0).select(result, 0)
    });
}

fn bincount(cx: &mut Lowering) -> Result<()> {
    let (input, size, weights) = (cx.input(0), cx.size(1)?, cx.input(2));
    let (dense, binary) = (cx.has_attr("binary_output"), cx.flag("binary_output"));
    ensure!(!dense || input.rank() <= 2, "Shape must be at most rank 2 but is rank {}", input.rank());
    ensure!(
        weights.is_empty() || weights.shape == input.shape,
        "weights must be empty or have the input's shape {:?}, but have {:?}",
        input.shape,
        weights.shape
    );
    let batched = dense && input.rank() == 2;
    let output = cx.output(&[&input.shape[..usize::from(batched)], &[size]].concat())?;
    let input = slices(&input, usize::from(batched));
    let negative = Error::invalid("Input arr must be non-negative!");
    let bins = if batched {
        let flag = cx.fault(negative);
        cx.compute(DType::I64, &input.shape, |s| {
            let bin = s.read(&input).cast(DType::I64);
            s.fault_if(bin.lt(0), &flag);
            bin.is_below(size).select(s.position(0, [(0, size as isize)]) + bin, -1)
        })
    } else {
        cx.fail_if(&input.shape, negative, |s| s.read(&input).lt(0));
        input
    };
    let totals = output.flatten();
    if weights.is_empty() || binary {
        // Counting in floats would stop at the precision of the type.
        let dtype = if i32::try_from(bins.len()).is_ok() { DType::I32 } else { DType::I64 };
        let counts = cx.temporary(dtype, &totals.shape);
        count_ids(cx, &counts, &bins);
        cx.map(&totals, |s| if binary { s.read(&counts).min(1) } else { s.read(&counts) });
    } else {
        cx.zero(&totals);
        scatter_rows(cx, &totals.insert_axis(1), &bins, &weights, Some(Binary::Add), None);
    }
    Ok(())
}
