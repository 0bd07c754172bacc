"""Prints docs/settings.md from the declaration of Config."""

from itertools import groupby

from diffusion_kit.config import Config, about
from diffusion_kit.methods.registry import METHODS

HEAD = """\
# Settings

<!-- Made by `make export` from nbs/lib/config.ipynb. -->

Each setting is an argument of `Config`, a key in the flat TOML file, a flag of `diffusion-kit train` (with `-` for `_`)
and a field of the form. Relative paths start from the working directory. A setting that does not apply to the run is
ignored with a warning. The last column says [what a resume allows](runs.md#resuming). A path that "may move" must
still hold the same content.

```toml
method = "lora"
model = "stabilityai/stable-diffusion-3.5-medium"
data = "photos"
prompt = "a photo of sks dog"
resolution = [768, 1024]
```
"""
TAIL = """
The other blank defaults [follow the family](models.md#families), [the data](good-results.md#how-long-it-trains) or
[the device](performance.md#the-plan). `diffusion-kit plan --json` prints them all for your run."""

ON_RESUME = {"fixed": "", "free": "may change", "content": "may move"}

print(HEAD)
for group, names in groupby(Config.model_fields, lambda name: about(name).group):
    print(f"## {group}\n\n| Setting | Default | Meaning | On resume |\n|---|---|---|---|")
    for name in names:
        facts = about(name)
        meaning = facts.help.replace("<", "&lt;").replace("~", "\\~").replace("|", "\\|")
        meaning += "" if meaning.endswith(".") else "."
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
