"""Conversion of single arrays to tensors."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ppgen.data.tensors import take_rows, to_tensor

NUMERIC_DTYPES = st.sampled_from(["?", "i1", "u1", "u2", ">i4", "u4", "i8", "f2", ">f4", "f8"])


@given(arrays.arrays(NUMERIC_DTYPES, arrays.array_shapes(min_dims=0, max_side=3)), st.booleans())
def test_numeric_values_are_preserved(array, flip):
    array = np.flip(array) if flip and array.ndim else array
    tensor, labels = to_tensor(array, "x", torch.float64)
    assert labels is None
    assert tensor.is_floating_point() == (array.dtype.kind == "f")
    np.testing.assert_array_equal(tensor.numpy(), array, strict=False)


@given(st.lists(st.text("abc", min_size=1, max_size=2), min_size=1))
def test_label_codes_round_trip(names):
    codes, labels = to_tensor(names, "x", torch.float32)
    assert [labels[code] for code in codes] == names
    assert to_tensor(names[-1:], "x", torch.float32, labels)[0] == codes[-1]


def test_unknown_label_is_rejected():
    with pytest.raises(ValueError, match="'x' holds the label 'c'"):
        to_tensor(["a", "c"], "x", torch.float32, ("a", "b"))


def test_matching_dtype_shares_memory():
    array = np.zeros((4, 2), np.float32)
    assert np.shares_memory(to_tensor(array, "x", torch.float32)[0].numpy(), array)


@pytest.mark.parametrize(
    "value", [[1, None], np.ma.array([1, 5], mask=[0, 1]), pd.Series([1, pd.NA], dtype="Int64")]
)
def test_missing_numbers_become_nan(value):
    np.testing.assert_array_equal(to_tensor(value, "x", torch.float32)[0], [1, np.nan])


def test_dataframe_converts_to_matrix_and_rejects_labels():
    frame = pd.DataFrame({"a": [1, 2], "b": [True, False]})
    assert to_tensor(frame, "X", torch.float32)[0].tolist() == [[1, 1], [2, 0]]
    with pytest.raises(ValueError, match=r"Column 'c' of 'X'.*get_dummies"):
        to_tensor(frame.assign(c=["u", "v"]), "X", torch.float32)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, pd.Series, pd.DataFrame, pd.Index])
def test_take_rows_selects_by_position(container):
    data = container([5, 6, 7])
    rows = take_rows(data, torch.tensor([2, 0]))
    assert type(rows) is type(data) and np.ravel(rows).tolist() == [7, 5]
