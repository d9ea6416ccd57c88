import dataclasses
import itertools
import json

import ml_dtypes
import numpy as np
import pytest

from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.errors import FormatError, WorkloadError


def test_a_matmul_counts_what_numpy_would_hold():
    a, b = np.ones((3, 5, 7), "float32"), np.ones((3, 7, 11), "float32")
    op = Matmul(5, 11, 7, a.dtype, batch=3)
    assert op.nbytes == a.nbytes + b.nbytes + (a @ b).nbytes
    assert op.flops == 2 * (a @ b).sum()


def test_narrow_elements_are_packed():
    assert Matmul(2, 2, 2, "float4_e2m1fn").nbytes == 6
    assert Matmul(1, 1, 1, "float4_e2m1fn").nbytes == 2


@pytest.mark.parametrize(
    ("seq", "kv_seq", "window"), list(itertools.product([0, 1, 5, 9], [0, 5, 12], [None, 1, 4, 50]))
)
def test_causal_attention_counts_what_its_mask_leaves(seq, kv_seq, window):
    distance = np.arange(kv_seq - seq, kv_seq)[:, None] - np.arange(kv_seq)
    mask = (distance >= 0) & (distance < (window or np.inf))
    op = Attention(2, 6, seq, 8, kv_heads=3, kv_seq=kv_seq, causal=True, window=window)
    assert op.flops == 2 * 6 * mask.sum() * 4 * 8
    assert op.nbytes == 2 * (2 * 6 * seq + 2 * 3 * mask.any(axis=0).sum()) * 8 * 2


def test_both_passes_of_attention_count_what_pytorch_does(torch):
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    q, k, v = (torch.ones(2, 4, seq, 8, requires_grad=True) for seq in (16, 24, 24))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    out.sum().backward()
    tensors = sum(each.nbytes for each in (q, k, v, out))
    gradients = sum(each.nbytes for each in (q.grad, k.grad, v.grad, torch.ones_like(out)))

    forward = Attention(2, 4, 16, 8, kv_seq=24, dtype="float32")
    backward = dataclasses.replace(forward, backward=True)
    assert forward.flops == sdpa_flop_count(q.shape, k.shape, v.shape)
    assert backward.flops == sdpa_backward_flop_count(out.shape, q.shape, k.shape, v.shape)
    assert (forward.nbytes, backward.nbytes) == (tensors, tensors + gradients)


@pytest.mark.parametrize(
    ("op", "same"),
    [
        (Matmul(np.int64(2), 3, 4, ml_dtypes.bfloat16), Matmul(2, 3, 4)),
        (Matmul(2, 3, 4, np.dtype(">f4")), Matmul(2, 3, 4, "float32")),
        (Matmul(2, 3, 4, bool), Matmul(2, 3, 4, "bool")),
        (Matmul(0, 3, 4, ml_dtypes.float8_e4m3fn), Matmul(0, 3, 4, "float8")),
        (Attention(1, 4, 8, 16, causal=np.True_), Attention(1, 4, 8, 16, 4, 8, True)),
        (MemoryBound("1GiB"), MemoryBound(2**30)),
    ],
    ids=repr,
)
def test_kernels_are_canonical_values(op, same):
    assert (op, hash(op)) == (same, hash(same))
    assert type(op)(**json.loads(json.dumps(dataclasses.asdict(op)))) == op
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.dtype = "float64"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matmul(-1, 1, 1), "Matmul's m .*not -1"),
        (lambda: Matmul(1, 2.0, 1), "Matmul's n must be a whole number"),
        (lambda: Matmul(1, 1, 1, batch=True), "batch"),
        (lambda: Matmul(1, 1, 10**400), "Matmul's k"),
        (lambda: Matmul(1, 1, 1, "bflaot16"), "Did you mean 'bfloat16'"),
        (lambda: Matmul(1, 1, 1, str), "numeric dtype"),
        (lambda: Matmul(1, 1, 1, None), "numeric dtype"),
        (lambda: Attention(1, 8, 4, 64, kv_heads=3), "3 kv_heads evenly among 8 heads"),
        (lambda: Attention(1, 8, 4, 64, kv_heads=0), "kv_heads"),
        (lambda: Attention(1, 8, 4, 64, causal="no"), "True or False"),
        (lambda: Attention(1, 8, 4, 64, window=-1), "window"),
        (lambda: MemoryBound(-1), "negative"),
    ],
)
def test_a_bad_kernel_is_refused(call, message):
    with pytest.raises((WorkloadError, FormatError), match=message):
        call()
