"""Prints docs/coming-from.md from the table that also answers an unknown setting."""

from collections import defaultdict

from diffusion_kit.importers.names import ADVICE, SAME

print(
    """\
# Coming from another trainer

<!-- Made by `make export` from nbs/lib/importers/names.ipynb. -->

[Your dataset](data.md) works as it is: `10_name` folders, `.txt` captions, kohya's metadata and masks. So does a
[LoRA to start from](models.md#starting-from-a-lora-or-an-embedding). To carry settings over:

```python
from diffusion_kit import Config

config = Config.from_kohya("config.toml", "dataset.toml")  # sd-scripts' or musubi-tuner's; either or both
config = Config.from_kohya("preset.json")  # the GUI's
config = Config.from_ai_toolkit("job.yaml")
```

`diffusion-kit train`, `plan`, `sweep` and `check` take those files too, and so does the form's Load.

Every key is carried over with the same meaning, is irrelevant here, or is listed in one warning, with what changes the
result first. A key that is left at its default is not listed, and no access token is shown. Keys that are absent
take their own trainer's defaults, such as kohya's rank of 4 and 1,600 steps.

An import never becomes another kind of job. The method, the task, the data and the clips' lengths are carried over,
and sizes are rounded down as their buckets are. A job that we lack, such as a ControlNet or a slider, is refused. The
files of diffusion-pipe, OneTrainer and SimpleTuner are recognised, and are not read.

- Folders become [`subsets`](data.md#subsets). A single folder becomes `data`, and its repeats multiply `epochs`.
- A LoRA adapts every layer of the transformer blocks, as it does there. That is `targets = ["all-blocks"]`.
- Class images count as samples there and not here, so `batch_size` or `steps` is halved.
- Every checkpoint that kohya would have saved is kept. A DreamBooth checkpoint is large, so check the plan's disk.
- D-Adaptation becomes Prodigy, and any other optimizer that we lack becomes AdamW, whose rate you should check.
- A dataset file alone says nothing of the method or the length, so those keep our defaults.
- musubi-tuner's `dit` becomes `model`, which may need a `base_model`.
- A job of both of Wan 2.2's denoisers needs a run for each `expert`.

`batch_size` is all the images in one update, over processes and accumulation, and `steps` counts updates.

## Another name for the same

| There | Here |
|---|---|"""
)
for table, title in ((SAME, ""), (ADVICE, "\n## Done differently\n\n| There | Here |\n|---|---|")):
    names = defaultdict(list)
    for name, ours in table.items():
        names[f"`{ours}`" if table is SAME else ours].append(f"`{name}`")
    if title:
        print(title)
    for ours, theirs in names.items():
        print("|", ", ".join(theirs), "|", ours.replace("|", "\\|"), "|")
