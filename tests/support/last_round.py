"""Which samples an epoch of a prepared loader counts. test_own_loop.py runs this on two ranks."""

import pytest
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn
from torch.utils.data import DataLoader

from diffusion_kit.data.dataset import ImageDataset
from diffusion_kit.step import Step

accelerator = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")])


class Numbered(ImageDataset):
    def __getitem__(self, index):
        return int(index)


def counted(loader, skip=0):
    "Each sample's number picks a weight of its own, which moves when that sample counts."
    table, numbers = nn.Embedding(20, 1), []
    model, optimizer, loader = accelerator.prepare(table, torch.optim.SGD(table.parameters(), 1.0), loader)
    step = Step(model, optimizer, accelerator=accelerator)
    for batch in accelerator.skip_first_batches(loader, skip) if skip else loader:
        before = table.weight.detach().clone()
        with accelerator.accumulate(model):
            step(batch, lambda rows: model(rows.view(len(rows), -1)[:, 0].long()).flatten())
        numbers += (table.weight != before).flatten().nonzero().flatten().tolist()
    return sorted(numbers)


pictures = Numbered("photos", 32)
order = [int(index) for [index] in pictures.batches(1)]
for start in range(3):
    assert counted(DataLoader(pictures, batch_sampler=pictures.batches(1, start=start))) == sorted(order[start:])
assert counted(DataLoader(pictures, batch_sampler=pictures.batches(1)), skip=1) == sorted(order[2:])
assert counted(DataLoader(range(7), 2), skip=1) == [4, 5, 6]
assert counted(DataLoader([torch.tensor([number, torch.nan]) for number in range(4)], 2)) == [0, 1, 2, 3]
with pytest.warns(UserWarning, match="changes the number of rows"):
    doubled = DataLoader(range(7), 2, collate_fn=lambda rows: torch.tensor(rows + [10 + row for row in rows]))
    assert set(counted(doubled)) == {*range(7), *range(10, 17)}
