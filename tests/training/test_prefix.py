import copy

import pytest
import torch
from helpers import CPU
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.models.architecture import Part
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.prefix import through_prefix


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("tracks", "sizes"), [(True, [4, 4, 2]), (False, [2] * 5)])
def test_batches_share_a_pass_only_if_that_leaves_their_features_alone(tracks, sizes):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2, track_running_stats=tracks)).eval()
    batches = [Batch(torch.rand(2, 1, 3, 3), torch.full((2,), at), at) for at in range(5)]
    part, seen = Part("0", copy.deepcopy(model).to("meta")), []
    part.skeleton[0].register_forward_pre_hook(lambda layer, given: seen.append(len(given[0])))
    got = list(through_prefix([part], model.state_dict(), batches, MemoryPlan(), CPU, 2 * 18))
    torch.testing.assert_close(got, [b._replace(inputs=model(b.inputs)) for b in batches])
    assert seen == sizes
