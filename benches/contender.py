"""One way to run the rows, in a process of its own: the baselines are stock TensorFlow, with no plugin."""

import functools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import limits
import numpy as np
import tensorflow as tf
from case import Case, Kind, noise
from tensorflow.python.framework.load_library import load_pluggable_device_library

# How long one turn repeats its call.
TURN_SECONDS = 0.02
# A larger result is compared at about this many evenly spaced elements.
COMPARED = 1 << 20

Sample = tuple[tuple[int, ...], np.ndarray]
"""The shape of a result, and elements of it."""


class Failure(Exception):
    """A row could not be run, or gave a wrong result."""


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


class Runner:
    """The half that lives in the child process."""

    def __init__(self, cases: Callable[[], Sequence[Case]], plugin: Path | None, jit: bool) -> None:
        noise()
        self.cases, self.jit, self.start = cases(), jit, resident("VmRSS")
        if plugin:
            load_pluggable_device_library(str(plugin))
        self.device = "/device:REF_HOST:0" if plugin else "/device:CPU:0"
        if self.device not in [device.name for device in tf.config.list_logical_devices()]:
            raise Failure(f"{plugin} has no devices")
        with tf.device(self.device):
            self.token = tf.negative(tf.zeros([1]))
            self.token.numpy()
        self.fixed = resident("VmRSS") - self.start

    def prepare(self, index: int) -> None:
        """Makes the inputs and traces the graph."""
        self.case = self.cases[index]
        # Some initializers need ops that only the CPU has.
        tf.config.set_soft_device_placement(True)
        with tf.device(self.device):
            self.work = work = self.case.make()
        tf.config.set_soft_device_placement(False)

        def pinned(*inputs: Any) -> Any:
            with tf.device(self.device):
                return work.function(*inputs)

        function = work.function
        if self.case.kind != Kind.EAGER:
            function = tf.function(pinned, autograph=False, jit_compile=self.jit)
            function.get_concrete_function(*work.inputs)
        self.call: Callable[[], Any] = functools.partial(function, *work.inputs)

    def step(self) -> Any:
        """One call, to its end. A device works in order, so reading a later op's result waits for it."""
        results = self.call()
        (tf.negative(self.token) if self.case.kind == Kind.OP else results).numpy()
        return results

    def first_steps(self) -> tuple[float, list[Sample]]:
        """The time of the first call, and the results of as many as it takes for updates to show."""
        with tf.device(self.device):
            start = time.perf_counter()
            results = [self.step()]
            seconds = time.perf_counter() - start
            results += [self.step() for _ in range(2 if self.work.written else 0)]
            arrays = [np.asarray(value) for value in tf.nest.flatten(results)]
        return seconds, [(x.shape, x.ravel()[:: x.size // COMPARED | 1].copy()) for x in arrays]

    def turn(self) -> float:
        """The median time of a call. The first one fills the caches, and does not count."""
        times: list[float] = []
        with tf.device(self.device):
            self.step()
            while sum(times) < TURN_SECONDS:
                start = time.perf_counter()
                self.step()
                times.append(time.perf_counter() - start)
        return statistics.median(times)

    def memory(self) -> tuple[int, int]:
        """How far the process had grown, since TensorFlow was imported, at its peak and after one tiny op."""
        return resident("VmHWM") - self.start, self.fixed

    def demand(self) -> limits.Demand:
        return limits.demand(self.work, self.case.traffic)


def serve(pipe: Connection, *arguments: Any) -> None:
    runner = functools.cache(lambda: Runner(*arguments))
    while True:
        method, *rest = pipe.recv()
        try:
            pipe.send(method(runner(), *rest))
        except (Failure, tf.errors.OpError) as error:
            pipe.send(Failure(str(error).strip()))


class Contender:
    """Starts a `Runner`, which calls `cases` for its rows."""

    def __init__(self, cases: Callable[[], Sequence[Case]], plugin: Path | None, jit: bool) -> None:
        # A forked process starts without its libraries' pages, and would count them again as its own memory.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, cases, plugin, jit), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, method: Callable[..., Any], *arguments: Any) -> None:
        self.pipe.send((method, *arguments))

    def answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except EOFError:
            self.process.join()
            raise Failure(f"the process ended with status {self.process.exitcode}") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def ask(self, method: Callable[..., Any]) -> Any:
        self.begin(method)
        return self.answer()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
