"""A warning comes once for each line that causes it, points at that line, and can be filtered."""

import warnings

import pytest
import torch

import vcollect as vc

VALUES, LSE = torch.ones(2, 3, 4, requires_grad=True), torch.zeros(2, 3)


def merge():
    return vc.merge_states(VALUES, LSE)[0]


def test_a_warning_comes_once_for_each_line_however_often_the_filters_change():
    with warnings.catch_warnings(record=True) as caught:
        for _ in range(3):
            warnings.simplefilter("always")
            merge()
            vc.merge_states(VALUES, LSE)
    assert [(each.category, each.filename) for each in caught] == [(vc.GradientWarning, __file__)] * 2
    assert caught[0].lineno == merge.__code__.co_firstlineno + 1


def test_as_an_error_it_raises_every_time():
    for _ in range(2):
        with pytest.raises(vc.GradientWarning):
            merge()


@pytest.mark.filterwarnings("ignore::vcollect.GradientWarning")
def test_its_category_can_be_ignored():
    torch.testing.assert_close(merge(), VALUES[0])


def test_it_comes_under_torch_compile_and_breaks_no_graph():
    compiled = torch.compile(merge, backend="aot_eager", fullgraph=True)
    with pytest.warns(vc.GradientWarning):
        torch.testing.assert_close(compiled(), VALUES[0])


def test_every_category_is_public_and_has_one_base():
    categories = [getattr(vc, name) for name in vc.__all__ if name.endswith("Warning")]
    assert set(categories) == {vc.VcollectWarning, *vc.VcollectWarning.__subclasses__()}
