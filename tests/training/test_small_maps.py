import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from fade_flower.core.training.fast.small_maps import convolve


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@given(pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 2))
def test_it_is_torchs_convolution_with_its_gradients(sides, taps, stride, padding):
    assume(all(s + 2 * p >= t for s, t, p in zip(sides, taps, padding, strict=True)))
    shapes = (2, 3, *sides), (5, 3, *taps), (5,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def results(function):
        outputs = function(*leaves, stride, padding, (1, 1), 1)
        return outputs, torch.autograd.grad(outputs.square().sum(), leaves)

    torch.testing.assert_close(results(convolve), results(F.conv2d))
