"""Regions: fused equals unfused, whole steps become one op, and what must stay outside does."""

import re

import keras
import models
import numpy as np
import pytest
import random_graphs
import tensorflow as tf
from harness import REGION, assert_close, executed_graphs, fusion, members, pinned, soft_placement, to_numpy
from inputs import classes, normal
from settings import CPU, DEVICE, FULL, HAS_VARIABLE_API, RELEASE
from training import build_on

# The first four signatures get a plan at once. Later ones run in pieces until they have come eight times.
ROWS = [5, 5, 2, 3, 4, *[6] * 12, 5]
SEEDS = [pytest.param(RELEASE[1] * 1000 + seed, marks=pytest.mark.every_release) for seed in range(3)]
SEEDS += range(RELEASE[1] * 1000 + 3, RELEASE[1] * 1000 + (150 if FULL else 24))


@pytest.fixture(autouse=True)
def fused():
    with fusion("on"):
        yield


def variable(value, **options):
    with tf.device(DEVICE):
        return tf.Variable(value, **options)


def layout(function, *arguments):
    """The result of a pinned call, the ops in each of its regions, and the ops outside them."""
    result, graphs = executed_graphs(lambda: function(*arguments))
    nodes = [node for graph in graphs for node in graph.node if not node.op.endswith(("Arg", "Retval"))]
    regions = [[inner.op for inner in members(node)] for node in nodes if node.op == REGION]
    return result, regions, [node.op for node in nodes if node.op != REGION]


def plans(capfd):
    """What the log says of each signature that was planned."""
    return re.findall(r"_region_\d+ for .*?\): (.*)", capfd.readouterr().err)


def run_random_graph(seed, mode):
    shapes = enumerate(random_graphs.VARIABLE_SHAPES)
    variables = [variable(np.float32(normal(*shape, seed=index) / 2)) for index, shape in shapes]
    rows = None if seed % 4 else ROWS[0]
    signature = tf.TensorSpec([rows, random_graphs.WIDTH]), tf.TensorSpec([], tf.int32)
    tf.random.set_seed(seed)
    with fusion(mode), soft_placement():
        graph = pinned(random_graphs.function(seed, variables)).get_concrete_function(*signature)
        calls = [random_graphs.arguments(seed + call, rows or ROWS[call]) for call in range(len(ROWS))]
        first, regions, _ = layout(graph, *calls[0])
        assert bool(regions) == (mode == "on")
        return to_numpy([first, *(to_numpy([graph(*arguments), variables]) for arguments in calls[1:])])


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_equals_unfused_on_a_random_graph(seed, capfd):
    results = zip(run_random_graph(seed, "on"), run_random_graph(seed, "off"), strict=True)
    for index, (got, wanted) in enumerate(results):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"tensor {index}"
        np.testing.assert_allclose(np.float64(got), np.float64(wanted), 0, 1e-4, err_msg=f"tensor {index}")
    # TensorFlow only logs it when the pass fails, or leaves a graph that its own optimizers reject.
    assert "_optimizer" not in "".join(re.findall("^E.*", capfd.readouterr().err, re.MULTILINE))


def simple_rnn():
    return models.recurrent(keras.layers.SimpleRNN(5, recurrent_dropout=0.1, go_backwards=True))


@pytest.mark.skipif(not HAS_VARIABLE_API, reason="variables stay outside")
@pytest.mark.parametrize("name", ["dense", "lstm", pytest.param("gru", marks=pytest.mark.full), "simple_rnn"])
def test_a_keras_training_step_is_one_op_with_one_plan(name, capfd):
    model, optimizer = build_on(DEVICE, getattr(models, name, simple_rnn), keras.optimizers.Adam)
    inputs = normal(6, 12) if name == "dense" else classes(models.WORDS, 6, 7)
    with tf.device(DEVICE), soft_placement():
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
        batch = tf.constant(inputs), tf.constant(classes(models.CLASSES, 6))
        model.compute_metrics(*batch, model(batch[0]))
    specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in batch]
    with fusion("log"):
        step = pinned(lambda *batch: model.train_step(batch)).get_concrete_function(*specs)
        capfd.readouterr()
        _, regions, outside = layout(step, *batch)
        step(*batch)
    assert (len(regions), outside) == (1, [])
    assert [" ops in " in line for line in plans(capfd)] == [True]


def test_it_can_be_switched_off():
    with fusion("off"):
        assert layout(pinned(lambda x: tf.sin(x) * x), normal(3))[1:] == ([], ["Sin", "Mul"])
    assert layout(pinned(lambda x: tf.sin(x) * x), normal(3))[1:] == ([["Sin", "Mul"]], [])


def test_the_log_shows_regions_and_programs(capfd):
    with fusion("programs"):
        pinned(lambda x: tf.where(tf.sin(x) > x))(normal(3))
    log = capfd.readouterr().err
    assert "holds 2 nodes: 1 Greater, 1 Sin" in log and "outside regions: 1 Where" in log
    assert re.search(r"for \(float32\[3\]\): 2 ops in 1 steps .*\n.* Sin ", log)


@pytest.mark.parametrize(
    "sizes, rates, padding",
    [
        ((19,), [3], "SAME"),
        ((12, 9), [2, 2], "VALID"),
        ((7, 14), [1, 4], "SAME"),
        ((6, 5, 9), [2, 1, 3], "SAME"),
    ],
)
def test_a_dilated_layer_and_its_gradients_are_dilated_convolutions(sizes, rates, padding, capfd):
    def layer(x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = tf.nn.convolution(x, kernel, padding=padding, dilations=rates)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, kernel])

    inputs = np.float32(normal(2, *sizes, 3)), np.float32(normal(*[3] * len(sizes), 3, 4, seed=1) / 4)
    with tf.device(CPU):
        expected = to_numpy(layer(*map(tf.constant, inputs)))
    with fusion("programs"):
        assert_close(to_numpy(pinned(layer)(*inputs)), expected)
    convolutions = re.findall(r"= conv\(.*", capfd.readouterr().err)
    assert len(convolutions) == 3 and all(f"dilation: {rates[-1]}" in line for line in convolutions)


@pytest.mark.every_release
def test_two_handles_of_one_variable_see_each_others_changes():
    def update(a, b):
        before = tf.raw_ops.ReadVariableOp(resource=b, dtype=tf.float32)
        with tf.control_dependencies([before]):
            change = tf.raw_ops.AssignAddVariableOp(resource=a, value=before * 2)
        with tf.control_dependencies([change]):
            return before + 1, tf.raw_ops.ReadVariableOp(resource=b, dtype=tf.float32) + 1

    one, other = variable([1.0]), variable([10.0])
    graph = pinned(update).get_concrete_function(one.handle, other.handle)
    results = [graph(a.handle, b.handle) for a, b in [(one, other), (one, one), (one, other)]]
    assert np.ravel(results).tolist() == [11, 11, 22, 64, 11, 11] and one.numpy() == [83]


@pytest.mark.every_release
def test_a_variable_can_get_its_first_value_or_a_new_shape():
    with tf.device(DEVICE):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="first_value")
    growing = variable([1.0], shape=[None])

    def assign(x):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.square(x) + 1, validate_shape=True)
        growing.assign(tf.concat([growing * 2, x], 0))
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32) * 2 + tf.reduce_sum(growing)

    graph = pinned(assign)
    assert [graph(np.float32([1, 2])).numpy().tolist() for _ in range(2)] == [[9, 15], [17, 23]]


def test_errors_name_their_node_and_leave_variables_alone():
    weights = variable([[1.0, 2.0]])

    def step(labels, shape):
        loss = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=weights * 2, labels=labels, name="xent"
        )
        weights.assign_sub(loss.backprop + tf.reshape(weights, tf.shape(shape), name="fold"))
        return loss.loss

    graph = pinned(step).get_concrete_function(tf.TensorSpec([1], tf.int64), tf.TensorSpec([None, None]))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)node xent defined at.*test_fusion.py.*label"
    ):
        graph(np.int64([2]), normal(1, 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)node fold defined at.*shape has 6"):
        graph(np.int64([1]), normal(3, 2))
    assert weights.numpy().tolist() == [[1, 2]]


def test_an_assertion_about_shapes_is_settled_inside():
    def check(x):
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(tf.sin(x))[0], 2, "two rows")]):
            return tf.cos(x) * 2

    graph = pinned(check).get_concrete_function(tf.TensorSpec([None]))
    _, regions, outside = layout(graph, normal(2))
    assert "Assert" in regions[0] and not outside
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)assertion failed: \[two rows\].*\[3\].*\[2\]"
    ):
        graph(normal(3))


def counted_loop(x, count):
    def body(i, x, rows):
        x = tf.sin(x * 1.5 + tf.cast(i % 7, tf.float32)) / 2 + tf.random.uniform([3], seed=1)
        return i + 1, x, rows.write(i, x)

    _, x, rows = tf.while_loop(lambda i, *_: i < count, body, (0, x, tf.TensorArray(tf.float32, count)))
    return x, rows.stack()


def test_a_loop_too_long_for_a_plan_runs_in_pieces(capfd):
    results = []
    for mode, device in ("log", CPU), ("off", DEVICE):
        with tf.device(device):
            arguments = tf.identity(normal(3)), tf.identity(4200)
        tf.random.set_seed(1)
        with fusion(mode):
            results.append(layout(pinned(counted_loop), *arguments))
    assert_close(results[0][0], results[1][0])
    assert "LoopCond" in results[0][1][0] and plans(capfd) == ["runs in pieces"]


def test_signatures_that_never_come_again_are_not_planned(capfd):
    graph = pinned(lambda x: tf.reduce_sum(tf.sin(x) * x)).get_concrete_function(tf.TensorSpec([None]))
    with fusion("log"):
        for x in map(normal, [*range(1, 40), *[30] * 8]):
            np.testing.assert_allclose(graph(x), np.sum(np.sin(x) * x), 1e-5)
    assert len(plans(capfd)) == 5


def test_an_index_that_is_an_argument_is_no_part_of_a_signature(capfd):
    graph, x = pinned(lambda x, i: tf.sin(tf.cos(x * 2)[i * 2]) * 3), normal(20)
    with fusion("log"):
        results = [graph(x, np.int32(index)) for index in range(10)]
    assert_close(np.array(results), np.sin(np.cos(x[::2] * 2)) * 3)
    assert len(plans(capfd)) == 2


def test_a_region_does_not_wait_for_what_waits_for_it():
    with tf.Graph().as_default():
        with tf.device(CPU):
            queue, x = tf.queue.FIFOQueue(1, tf.float32, [[]]), tf.compat.v1.placeholder(tf.float32, [])
            taken = queue.dequeue()
        with tf.device(DEVICE):
            question, answer = tf.abs(x) * 2 + 1, tf.square(taken) * 3 + 1
        with tf.device(CPU):
            put = queue.enqueue(question)
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(operation_timeout_in_ms=60_000)) as session:
            assert session.run([answer, put], {x: -2})[0] == 76


@pytest.mark.every_release
def test_a_session_can_feed_and_fetch_any_node():
    with tf.Graph().as_default(), tf.device(DEVICE), tf.compat.v1.Session() as session:
        x, noise = tf.compat.v1.placeholder(tf.float32, [2]), tf.random.uniform([], seed=1)
        middle = tf.abs(x) * 2 + 1
        square, cube = tf.abs(tf.square(middle) - x) + 1, tf.abs(middle * middle * middle + x) + 1
        assert session.run(square, {x: [1, -2]}).tolist() == [9, 28]
        assert session.run(cube, {x: [1, -2]}).tolist() == [29, 124]
        assert np.ravel(session.run([middle, square], {x: [1, -2]})).tolist() == [3, 5, 9, 28]
        assert session.run(cube, {x: [1, -2], middle: [2, 3]}).tolist() == [10, 26]
        # A node has one random stream, whichever fetch it is run for.
        assert len({float(session.run(tf.sin(tf.sin(noise)) + 1)) for _ in range(2)}) == 2


def test_a_large_sum_survives_tensorflows_memory_optimizer():
    with tf.device(DEVICE):
        x = tf.ones([4096, 4096])
    assert pinned(lambda *terms: tf.add_n(terms)[-1, -1])(x, x, x, x) == 4
