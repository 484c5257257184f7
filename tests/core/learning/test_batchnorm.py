import torch
from torch import nn

from sunfed.learning.torch_backend.batchnorm import folded_copy
from sunfed.learning.torch_backend.models import Network


class Shortcut(nn.Module):
    """Its second convolution's output also goes around the BatchNorm, so that pair cannot be folded."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))

    def forward(self, inputs):
        maps = self.convs[1](self.norms[0](self.convs[0](inputs)))
        return (self.norms[1](maps) + maps).mean(dim=(2, 3))


@torch.no_grad()
def test_a_copy_folds_each_pair_that_can_be_and_gives_the_same_results():
    torch.manual_seed(0)
    network, inputs = Network(Shortcut(), (3, 8, 8), 2).eval(), torch.randn(4, 3, 8, 8)
    for norm in network.backbone.norms:
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.uniform_(0.5, 2)
    expected, folded = network(inputs), folded_copy(network)
    torch.testing.assert_close(folded(inputs), expected)
    assert torch.equal(network(inputs), expected)
    maps = torch.randn(1, 3, 2, 2)
    assert [torch.equal(norm(maps), maps) for norm in folded.backbone.norms] == [True, False]
