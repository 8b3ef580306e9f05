"""What a layout may be, what preparation does, and what is refused."""

import contextlib
import copy
import io
import itertools
import pickle
from random import Random

import numpy as np
import pytest
import torch
from support.layouts import block_matrix, permutation, random_records, sides

from torch_tensor0 import stride
from torch_tensor0.stride import Layout, Record

X = [10.0, 11.0, 12.0, 13.0, 14.0, 15.0]
LEGAL = {
    "transpose": ([Record((2, 3), (3, 1), 0, (1, 2), 0)], 6, [10, 13, 11, 14, 12, 15]),
    "offsets": ([Record((2,), (1,), 3, (1,), 1)], 4, [0, 13, 14, 0]),
    "negative strides": (
        [Record((3,), (-2,), 5, (1,), 0), Record((2,), (1,), 0, (-1,), 4)],
        5,
        [15, 13, 11, 11, 10],
    ),
    "zero source stride": ([Record((2, 2), (0, 1), 1, (2, 1), 0)], 4, [11, 12, 11, 12]),
    "repeated reads": ([Record((2, 3), (1, 1), 0, (3, 1), 0)], 6, [10, 11, 12, 11, 12, 13]),
    "rank 0": ([Record((), (), 4, (), 1)], 2, [0, 14]),
    "length 1": ([Record((1, 2, 1), (2**62, 1, -(2**63)), 0, (0, 1, 2**62), 0)], 2, [10, 11]),
    "empty record": ([Record((0, 3), (3, 1), 99, (3, 1), -5), Record((), (), 0, (), 0)], 1, [10]),
    "no records": ([], 2, [0, 0]),
    "empty destination": ([Record((0,), (1,), 0, (0,), 0)], 0, []),
    "interleaved records": (
        [Record((3,), (1,), 0, (2,), 0), Record((3,), (1,), 3, (2,), 1)],
        6,
        [10, 13, 11, 14, 12, 15],
    ),
}


@pytest.mark.parametrize("name", LEGAL)
def test_legal_layouts(device, name):
    records, dst_size, expected = LEGAL[name]
    layout, x = Layout(records, 6, dst_size), torch.tensor(X, device=device)
    zeros = x.new_zeros(dst_size)
    for out in (
        stride.copy(x, layout),
        stride.accumulate(x, layout),
        stride.reduce(x, layout),
        stride.update(x, zeros, layout),
    ):
        assert out.tolist() == expected
    assert stride.dot(x, zeros + 1, layout) == sum(expected)


def test_empty_storage_and_empty_batches(device):
    nothing = Layout([], 0, 3)
    assert stride.copy(torch.empty(2, 0, device=device), nothing).tolist() == [[0, 0, 0]] * 2
    layout, x = Layout(LEGAL["transpose"][0], 6, 6), torch.empty(2, 0, 6, device=device)
    for out in (
        stride.copy(x, layout),
        stride.update(x, x, layout),
        stride.update_(x, x, layout),
        stride.reduce(x, layout, x[..., :1]),
    ):
        assert out.shape == (2, 0, 6)
    assert stride.dot(x, x, layout).shape == (2, 0)


def test_preparation_orders_merges_and_drops_axes():
    given = Record((4, 1, 2, 3), (1, 50, 12, 4), 0, (1, 0, 12, 4), 0)
    assert Layout([given], 24, 24).records == (Record((24,), (1,), 0, (1,), 0),)
    assert Layout([Record((2, 3), (3, 1), 0, (-1, 2), 1)], 6, 6).records == (
        Record((3, 2), (1, -3), 3, (2, 1), 0),
    )


def test_preparation_merges_only_axes_of_one_role():
    assert Layout([Record((2, 3), (3, 1), 0, (0, 0), 0, (0, 1))], 6, 1).records[0].shape == (6,)
    assert Layout([Record((2, 3), (3, 1), 0, (3, 1), 0, (1,))], 6, 6).records == (
        Record((2, 3), (3, 1), 0, (3, 0), 0, (1,)),
    )
    assert Layout([Record((2, 3), (3, 1), 0, (0, 0), 0, (1,))], 6, 1).records[0].shape == (2, 3)


@pytest.mark.parametrize("primitive", ["copy", "accumulate", "reduce"])
def test_preparation_keeps_each_record_in_its_place_and_changes_nothing_the_second_time(primitive):
    for seed in range(300):
        records, src_size, dst_size = random_records(Random(seed), primitive, 50)
        layout = Layout(records, src_size, dst_size)
        again = Layout(layout.records, src_size, dst_size)
        assert (again, again.records, hash(again), len(again)) == (
            layout,
            layout.records,
            hash(layout),
            len(records),
        )
        for given, prepared in zip(records, layout.records, strict=True):
            assert sorted(torch.stack(sides(given), 1).tolist()) == sorted(
                torch.stack(sides(prepared), 1).tolist()
            )
            assert 1 not in prepared.shape


def test_an_empty_record_keeps_its_coefficient_index(device):
    records = [Record((0,), (1,), 0, (1,), 0), Record((), (), 0, (), 0)]
    assert stride.accumulate(torch.ones(1, device=device), Layout(records, 1, 1), [5, 7]).item() == 7


def test_sizes_past_two_to_the_31_are_planned_without_visiting_elements():
    side = 2**22
    columns = [Record((side, side // 4), (1, side), 0, (side, 1), part * side // 4) for part in range(4)]
    layout = Layout(columns, side * side, side * side)
    assert stride.copy(torch.empty(side * side, device="meta"), layout).shape == (2**44,)


def test_overlap_is_found_exactly():
    random, verdicts = Random(1), set()
    for _ in range(3000):
        records = []
        for _ in range(random.randint(2, 4)):
            shape, inner = (random.randint(1, 4), random.randint(1, 3)), random.randint(1, 3)
            records.append(
                Record(shape, (0, 0), 0, (random.choice([12, 12, 13, 20]), inner), random.randint(0, 40))
            )
        written = [set(sides(record)[1].tolist()) for record in records]
        clashes = [
            f"records {i} and {j} "
            for (i, a), (j, b) in itertools.combinations(enumerate(written), 2)
            if a & b
        ]
        verdicts.add(bool(clashes))
        with pytest.raises(ValueError, match="|".join(clashes)) if clashes else contextlib.nullcontext():
            stride.copy(torch.ones(1), Layout(records, 1, 120))
    assert verdicts == {False, True}


def test_a_hundred_thousand_interleaved_records_are_told_apart():
    count = 100_000
    layout = Layout(
        [Record((3,), (1,), 3 * column, (count,), column) for column in range(count)], 3 * count, 3 * count
    )
    x = torch.arange(3.0 * count)
    assert torch.equal(stride.copy(x, layout), x.view(count, 3).T.flatten())


def test_records_take_lists_and_numpy_values():
    plain = Layout([Record((2, 3), (3, 1), 0, (1, 2), 0, (1,))], 6, 6)
    assert (
        Layout(
            Record(np.array([2, 3]), [3, np.int32(1)], np.int64(0), range(1, 3), 0.0, [-1]), np.int64(6), 6
        )
        == plain
    )
    assert Layout((record for record in plain.records), 6, 6) == plain
    assert repr(plain).startswith("Layout([Record(shape=(2, 3), src_strides=(3, 1)")
    with pytest.raises(AttributeError, match="immutable"):
        plain.src_size = 7


def test_a_layout_can_be_copied_and_saved():
    layout, file = Layout(*(found := block_matrix(Random(0), 3, 4)), found[1]), io.BytesIO()
    torch.save({"layout": layout}, file)
    file.seek(0)
    for twin in (copy.deepcopy(layout), pickle.loads(pickle.dumps(layout)), torch.load(file)["layout"]):
        assert (twin, len(twin), twin.src_size) == (layout, 12, layout.src_size)


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        (
            Record((7,), (1,), 0, (0,), 0),
            ValueError,
            r"record 1 reads index 6, but src_size is 6 \(shape=\(7,\), src_strides=\(1,\)",
        ),
        (Record((2,), (-1,), 0, (1,), 0), ValueError, "reads index -1"),
        (Record((2, 3), (3, 1), 0, (3, 1), 1), ValueError, "writes index 6, but dst_size is 6"),
        (Record((), (), 0, (), -1), ValueError, "writes index -1"),
        (Record((7, 0), (1, 1), 0, (1, 1), 0, (1,)), ValueError, "writes index 6"),
        (Record((7, 0), (1, 1), 0, (1, 0), 0), ValueError, "writes index 6"),
        (Record((0,), (1,), 0, (1,), 6, (0,)), ValueError, "writes index 6"),
        (Record((5,), (2**62,), 0, (1,), 0), ValueError, "addresses of record 1 overflow"),
        (Record((2,), (1,), 2**63 - 1, (1,), 0), ValueError, "overflow"),
        (Record((2**32, 2**32), (0, 0), 0, (0, 0), 0), ValueError, r"more than 2\^48 elements"),
        (Record((-1,), (1,), 0, (1,), 0), ValueError, "negative length"),
        (Record((2,), (1, 1), 0, (1,), 0), ValueError, "one stride for each axis"),
        (Record((1,) * 65, (1,) * 65, 0, (1,) * 65, 0), ValueError, "65 axes; the limit is 64"),
        (Record((2,), (1,), 0, (1,), 0, (1,)), ValueError, "reduce_axes"),
        (Record((2,), (1,), 0, (1,), 0, (0, -1)), ValueError, "at most once"),
        (
            Record((2,), (2**63,), 0, (1,), 0),
            ValueError,
            "each entry of src_strides of record 1 must be between",
        ),
        (
            Record((2.5,), (1,), 0, (1,), 0),
            TypeError,
            r"each entry of shape of record 1 must be an integer, got 2\.5",
        ),
        (Record(2, (1,), 0, (1,), 0), TypeError, "shape of record 1 must be a sequence"),
        ("block", TypeError, "entry 1 is 'block'"),
    ],
)
def test_a_bad_record_is_refused_by_number(record, error, message):
    with pytest.raises(error, match=message):
        Layout([Record((), (), 0, (), 0), record], 6, 6)


@pytest.mark.parametrize("size", [-1, 2**48 + 1])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=f"dst_size must be between 0 and 2\\^48, got {size}"):
        Layout([], 1, size)


@pytest.mark.parametrize("batch", [(), (0,)])
@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [Record((3,), (1,), 0, (2,), 0), Record((), (), 0, (), 1), Record((2,), (1,), 0, (1,), 3)],
            "records 0 and 2 overlap",
        ),
        ([permutation((2, 3), (0, 1)), permutation((2, 3), (1, 0))], "records 0 and 1 overlap"),
        ([Record((3,), (1,), 0, (0,), 4)], "record 0 writes index 4 more than once"),
        ([Record((3,), (1,), 0, (1,), 0, (0,))], "record 0 has reduce_axes"),
    ],
)
def test_copy_and_update_refuse_a_repeated_destination_before_writing(device, batch, records, message):
    layout, x, base = (
        Layout(records, 6, 6),
        torch.ones(*batch, 6, device=device),
        torch.zeros(*batch, 6, device=device),
    )
    for call in (
        lambda: stride.copy(x, layout),
        lambda: stride.update(x, base, layout, 0, 0),
        lambda: stride.update_(x, base, layout),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert not base.any()


@pytest.mark.parametrize(
    ("descriptor", "message"),
    [
        ("", "it ends where tensor0-layout should be"),
        ("tensor0-layout 2 6 6 0 0", "format version 2"),
        ("tensor0-layout 1 6 6 1 1\n0 0 0 0 1 7 1 1", "writes index 6"),
        ("tensor0-layout 1 6 6 1 1\n0 1 0 0 1 6 1 1", "reads index 6"),
        ("tensor0-layout 1 6 6 1 1\n1 0 0 0 0", "a coefficient index is 1"),
        ("tensor0-layout 1 6 6 1 1\n0 0 0 2 1 6 1 1", "a reduced axis does not exist"),
        ("tensor0-layout 1 6 6 1 1\n0 0 0 0 99", "a rank is 99"),
        ("tensor0-layout 1 6 6 1 4000000\n0 0 0 0 0", "it ends where"),
        ("tensor0-layout 1 6 6 0 0 0", "goes on after its last record"),
        ("tensor0-layout 1 5 6 0 0", r"has shape \(6,\), but the layout has src_size=5"),
    ],
)
def test_raw_operators_refuse_a_hand_made_descriptor(device, descriptor, message):
    x, ops = torch.ones(6, device=device), torch.ops.tensor0
    calls = [
        (ops.copy, x),
        (ops.accumulate, x),
        (ops.reduce, x),
        (ops.dot, x, x),
        (ops.update, x, x),
        (ops.update_, x, x.clone()),
    ]
    for operator, *tensors in calls:
        with pytest.raises(ValueError, match=message):
            operator(*tensors, descriptor)


def test_a_mutated_descriptor_runs_or_is_refused(device):
    random, ran = Random(0), 0
    for seed in range(2000):
        records, src_size, dst_size = random_records(Random(seed), "accumulate", 30)
        words = Layout(records, src_size, dst_size).descriptor.split()
        words[random.randrange(4, len(words))] = str(random.choice([-1, 0, 1, 2, 3, 7, -(2**63), 2**63 - 1]))
        with contextlib.suppress(ValueError):
            torch.ops.tensor0.accumulate(torch.ones(src_size, device=device), " ".join(words))
            ran += 1
    assert 100 < ran < 1900
