"""Prints docs/settings.md from the declaration of Config."""

from itertools import groupby

from diffusion_kit.config import Config, about
from diffusion_kit.methods.registry import METHODS

HEAD = """\
# Settings

<!-- Made by `make export` from nbs/lib/config.ipynb. -->

Each setting is an argument of `Config`, a key in the flat TOML file, a flag of `diffusion-kit train` (with `-` for `_`)
and a field of the form. Relative paths start from the working directory. A setting that the run has no use for is
ignored with a warning. The last column says [what a resume allows](resuming.md#what-may-change):
"may change",
"may move" for files that must hold the same, or nothing.

```toml
method = "lora"
model = "stabilityai/stable-diffusion-3.5-medium"
data = "photos"
prompt = "a photo of sks dog"
resolution = [768, 1024]
```
"""
TAIL = """
Also: `resolution` is the model's own, or 512 for klein and Z-Image,
and `buckets` is on unless it names both sides. `precision` is bf16 from CUDA
capability 8, fp16 on older GPUs such as the T4, and fp32 elsewhere. `flip` and `train_text_encoder` are off
where the table is blank. `token` is `<concept>`, `class_images` 100, `preview_every` a quarter
of the steps, and `validate_every` a twentieth. `targets`, some ranks and the previews [follow the family](models.md),
and the ways to save memory [follow the device](performance.md#the-plan).

These are customary values, and have not been tuned on the real models. The [practice models](practice.md) have presets
of their own."""

ON_RESUME = {"fixed": "", "free": "may change", "content": "may move"}

print(HEAD)
for group, names in groupby(Config.model_fields, lambda name: about(name).group):
    print(f"## {group}\n\n| Setting | Default | Meaning | On resume |\n|---|---|---|---|")
    for name in names:
        facts = about(name)
        meaning = facts.help.replace("<", "&lt;").replace("~", "\\~")
        if facts.choices:
            meaning += f" One of {', '.join(f'`{word}`' for word in facts.choices)}."
        if facts.only:
            meaning += f" Only for {' and '.join(facts.only)}."
        allowed = (
            "" if name in ("out", "captions", "exclude", "caption_lines", "encoding") else ON_RESUME[facts.on_resume]
        )
        default = "" if facts.default is None else f"`{str(facts.default).lower()}`"
        print(f"| `{name}` | {default} | {meaning} | {allowed} |")
    print()
print(f"## Defaults that follow the method\n\n| Setting | {' | '.join(METHODS)} |\n|---|{'---|' * len(METHODS)}")
for name in dict.fromkeys(name for method in METHODS.values() for name in method.defaults):
    values = [f"`{str(m.defaults[name]).lower()}`" if name in m.defaults else "" for m in METHODS.values()]
    print(f"| `{name}` | {' | '.join(values)} |")
print(TAIL)
