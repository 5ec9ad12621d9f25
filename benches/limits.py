"""The least time that a row could take: its arithmetic or its memory traffic, at this machine's rates."""

import math
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from case import Work
from tensorflow.python.framework import op_callbacks


@dataclass
class Demand:
    flops: float
    """Weighted by the width of the type, so that they count as `float32` operations."""
    traffic: int


@dataclass
class Machine:
    flops: float
    bandwidths: dict[int, float]
    """By the size of the working set."""

    @staticmethod
    def measure() -> "Machine":
        source = Path(__file__).with_name("peak.rs")
        with tempfile.TemporaryDirectory() as folder:
            program = f"{folder}/peak"
            compiler = ["rustc", "--edition=2024", "-O", "-Ctarget-cpu=native", source.name, "-o", program]
            subprocess.run(compiler, check=True, cwd=source.parent)
            first, *rest = (line.split() for line in subprocess.check_output(program, text=True).splitlines())
        return Machine(float(first[1]), {int(size): float(rate) for _, size, rate in rest})

    @staticmethod
    def best(samples: "list[Machine]") -> "Machine":
        """Other work on the machine only ever lowers a rate."""
        rates = {size: max(one.bandwidths[size] for one in samples) for size in samples[0].bandwidths}
        return Machine(max(one.flops for one in samples), rates)

    def limit(self, demand: Demand) -> tuple[float, str]:
        """The time, and what sets it."""
        bandwidth = float(np.interp(demand.traffic, list(self.bandwidths), list(self.bandwidths.values())))
        return max((demand.flops / self.flops, "arithmetic"), (demand.traffic / bandwidth, "memory"))


def multiply_adds(kind: str, inputs: Any, attributes: dict[str, Any], result: Any) -> int:
    """Of a matrix product or a direct convolution. All other arithmetic counts as free."""
    if kind == "MatMul" or kind.startswith("BatchMatMul"):
        transposed = attributes.get("transpose_a") or attributes.get("adj_x")
        return int(math.prod(result.shape) * inputs[0].shape[-2 if transposed else -1])
    if kind == "Einsum" and len(inputs) == 2:
        equation = tf.compat.as_str(attributes["equation"]).partition("->")[0].split(",")
        axes = [zip(labels, x.shape, strict=True) for labels, x in zip(equation, inputs, strict=True)]
        return math.prod({label: extent for operand in axes for label, extent in operand}.values())
    if kind.startswith(("Conv2D", "Conv3D", "DepthwiseConv2d")):
        taps = result if "BackpropFilter" in kind else inputs[1]
        features = inputs[2] if "Backprop" in kind else result
        window = taps.shape[:-2] if kind.startswith("Depthwise") else taps.shape[:-1]
        return int(math.prod(features.shape) * math.prod(window))
    return 0


def demand(work: Work, traffic: int | None) -> Demand:
    """Runs the work eagerly, where loops unroll and every shape is known."""
    products: dict[int, tuple[Any, float]] = {}
    used: set[int] = set()

    def note(kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        used.update(id(value) for value in inputs if id(value) in products)
        named = dict(zip(attributes[::2], attributes[1::2], strict=True)) if attributes else {}
        if outputs and (count := multiply_adds(tf.compat.as_str(kind), inputs, named, outputs[0])):
            width = {tf.float64: 2.0, tf.bfloat16: 0.5}.get(outputs[0].dtype, 1.0)
            products[id(outputs[0])] = outputs[0], 2 * count * width

    op_callbacks.add_op_callback(note)
    try:
        results = tf.nest.flatten(work.function(*work.inputs))
    finally:
        op_callbacks.remove_op_callback(note)
    # An eager tape also computes gradients that nothing reads.
    used.update(map(id, results))
    moved = [*work.inputs, *work.read, *work.written, *results]
    return Demand(
        sum(flops for key, (_, flops) in products.items() if key in used),
        traffic or sum(math.prod(value.shape) * tf.as_dtype(value.dtype).size for value in moved),
    )
