"""Prints docs/coming-from.md from the table that also answers an unknown setting."""

from collections import defaultdict

from diffusion_kit.importers.names import ADVICE, SAME

print(
    """\
# Coming from kohya or diffusers

<!-- Made by `make export` from nbs/lib/translation.ipynb. -->

[Your dataset](data.md) works as it is: `10_name` folders, `.txt` captions, kohya's metadata and masks. So does a
[LoRA to start from](models.md#starting-from-a-lora-or-an-embedding). To carry settings over:

```python
config = Config.from_kohya("config.toml", "dataset.toml")  # either or both; a warning lists what was left behind
```

`batch_size` is all the pictures in one update, over processes and accumulation, and `steps` counts updates.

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
