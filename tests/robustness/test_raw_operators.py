"""Each argument of each operator is spoilt in turn. The call must raise, and a right one must still work."""

import re

import pytest
import torch
from support.checks import assert_same_bits
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_tensor0  # noqa: F401  (registers the operators)

LAYOUT = "tensor0-layout 1 6 6 1 1;0 0 0 0 2 3 1 2 2 3 1"
NETWORK = (
    f"tensor0-network 1 2 6 6 1 5 4|copy 0 |{LAYOUT} |accumulate 1 0.5 |{LAYOUT} |"
    "product 2 3 |tensor0-products 2 6 6 4 0 0 1;2 2 3 0 0 0 |add 4 4"
)
PROGRAM = (
    "tensor0-program 1;input stream z 0;output path x 0;states 1;setup;constant 0;start;set 0 0;"
    "observe;get 0;store 2 0 0"
)
ERRORS = (ValueError, TypeError, RuntimeError, IndexError)
WRONG_INTEGERS = {
    "m": [-1, 2**48 + 1, 2**63 - 1],
    "first_path": [-1, 2**48, 2**63 - 1, -(2**63)],
    "n": [-1, 2**31, 2**63 - 1],
    "entries": [-1, 0, 34, 2**62],
    "site": [-1, 2**16, 2**32],
    "budget": [0, -(2**63)],
}


def right_calls(device):
    def x(*shape):
        return torch.rand(shape, device=device)

    key, budget = torch.tensor([7, 0], device=device), 1 << 20
    return {
        "copy": (x(2, 6), LAYOUT),
        "update": (x(2, 6), x(2, 6), LAYOUT, x(2), x(2)),
        "update_": (x(2, 6), x(2, 6), LAYOUT, x(2), x(2)),
        "accumulate": (x(2, 6), LAYOUT, x(2, 1)),
        "reduce": (x(2, 6), LAYOUT, x(2, 1)),
        "dot": (x(2, 6), x(2, 6), LAYOUT),
        "block_matmul": (x(2, 6), x(2, 6), "tensor0-products 1 6 6 4 0 0 1;2 2 3 0 0 0"),
        "network": ([x(2, 6), x(2, 6)], NETWORK),
        "paths": (PROGRAM, key, [x(3, 4)], 3, 0, 5, [1, 4], torch.float32, budget),
        "next_key": (key,),
        "convolve": (x(2, 3, 5), x(2, 3, 5), False, budget),
        "circulant_noise": (key, x(33), 3, 0, 5, 0, budget),
        "convolved_noise": (key, x(5), 3, 0, 5, 0, budget),
        "circulant_pullback": (key, x(3, 5), 0, 33, 0, budget),
        "convolved_pullback": (key, x(3, 5), 0, 5, 0, budget),
    }


def emptied(tensor):
    shell = tensor.clone()
    shell.untyped_storage().resize_(0)
    return shell


def wrong_tensors(operator, name, tensor, has_company):
    is_coefficient = name in ("alpha", "beta", "coefficients")
    dtypes = [torch.complex64] if is_coefficient else [torch.bool, torch.int32, torch.float8_e5m2]
    dtypes += [torch.float64] * (tensor.dtype == torch.int64)
    yield from ((f"as {dtype}", tensor.to(dtype)) for dtype in dtypes if operator != "copy")
    yield "sparse", tensor.to_sparse()
    yield "too long", tensor.new_ones(*tensor.shape[:-1], 77)
    if not is_coefficient:
        yield "0-d", tensor.new_ones(())
    if has_company:
        yield "with more axes", tensor.new_ones(7, 7, *tensor.shape)
    if has_company and tensor.is_cuda:
        yield "on the host", tensor.cpu()
    yield "without its data", emptied(tensor)


def wrong_texts(text):
    words = text.replace(";", " ").split()
    yield from ("", "\0", "é" * 50, text + " 1", re.sub(r" \d", " 9", text, count=1), "tensor0-alias 0")
    for place in range(2, len(words)):
        yield " ".join(words[:place])
        if words[place].isdecimal() and words[place - 1] != "constant":
            for wrong in ("nan", "9" * 20, str(2**62), str(-(2**63))):
                yield " ".join([*words[:place], wrong, *words[place + 1 :]])


def wrong_values(operator, name, value, has_company):
    if isinstance(value, torch.Tensor):
        yield from wrong_tensors(operator, name, value, has_company)
    elif isinstance(value, str):
        yield from ((repr(text), text) for text in wrong_texts(value))
    elif name == "inputs":
        yield from ((label, [x]) for label, x in wrong_tensors(operator, name, value[0], True))
        yield from (("none", []), ("two", value * 2))
    elif name == "operands":
        for label, x in wrong_tensors(operator, name, value[0], True):
            yield from ((f"first {label}", [x, value[1]]), (f"second {label}", [value[0], x]))
        yield from (("none", []), ("one", value[:1]), ("four", value * 2))
    elif name == "at":
        yield from ((str(at), at) for at in ([], [-1], [5], [2, 2], [3, 1], [2**63 - 1]))
    elif name == "dtype":
        yield from ((str(dtype), dtype) for dtype in (torch.float64, torch.half, torch.int64, torch.qint8))
    elif not isinstance(value, bool):
        yield from ((str(number), number) for number in WRONG_INTEGERS[name])


def test_every_public_operator_is_tried():
    names = {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if "tensor0::" in name}
    private = {"_offer", "_check_aliasing", "_seam", "_svd", "_factorise", "_window", "_refuse"}
    assert names == {*right_calls("cpu"), *private, "_refuse_mixed"}


@pytest.mark.parametrize("name", right_calls("cpu"))
def test_a_wrong_argument_is_an_error_and_changes_nothing(device, name):
    operator, arguments = getattr(torch.ops.tensor0, name).default, right_calls(device)[name]
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    before, accepted = [tensor.clone() for tensor in tensors], []
    has_company = len(tensors) > 1 or name == "paths"
    for place, (value, declared) in enumerate(zip(arguments, operator._schema.arguments, strict=False)):
        for label, wrong in wrong_values(name, declared.name, value, has_company):
            try:
                operator(*arguments[:place], wrong, *arguments[place + 1 :])
                accepted.append(f"{declared.name} {label}")
            except ERRORS:
                pass
    assert accepted == []
    assert_same_bits(tensors, before)
    operator(*arguments)


def placed(arguments, usual, odd=None, odd_place=None):
    """`arguments` with blank tensors on the `usual` device, but for the one at `odd_place`."""
    leaves, structure = tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    for number, place in enumerate(places):
        device = odd if number == odd_place else usual
        leaves[place] = torch.empty(leaves[place].shape, dtype=leaves[place].dtype, device=device)
    return tree_unflatten(leaves, structure)


@pytest.mark.parametrize("name", [name for name in right_calls("cpu") if name not in ("copy", "next_key")])
def test_a_fake_rule_refuses_tensors_on_two_devices_as_a_kernel_does(device, name):
    operator, arguments = getattr(torch.ops.tensor0, name).default, right_calls("cpu")[name]
    count = sum(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(arguments))

    def check(usual, odd):
        results = tree_leaves(operator(*placed(arguments, usual)))
        assert all(result.device == torch.device(usual) for result in results if result is not None)
        for place in range(count):
            with pytest.raises(ValueError, match=f"{name}: .* Move them to one device"):
                operator(*placed(arguments, usual, odd, place))

    check("meta", device)
    with FakeTensorMode():
        check("cuda:0", "cpu")
        operator(*placed(arguments, "cpu", "cpu:0", 0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.ops.tensor0._offer([emptied(x)]),
        lambda x: torch.ops.tensor0._offer([x.to_sparse_csr()]),
        lambda x: torch.ops.tensor0._check_aliasing(x, x, "tensor0-layout 1", None, None),
        lambda x: torch.ops.tensor0._check_aliasing(x, x.to_sparse(), LAYOUT, None, None),
        lambda x: torch.ops.tensor0._factorise(emptied(x), [1, x.shape[-1]], "qr"),
        lambda x: torch.ops.tensor0._svd(x[0], False),
        lambda x: torch.ops.tensor0._svd(x.long(), True),
        lambda x: torch.ops.tensor0._svd(emptied(x), True),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_private_operators_refuse_too(device, call):
    with pytest.raises(ERRORS):
        call(torch.ones(2, 6, device=device))
