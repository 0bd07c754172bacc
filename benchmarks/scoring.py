"""Whether the scorer knows a subject, its colours and its copies. Run: python benchmarks/scoring.py FOLDER

FOLDER has a folder of photos for each subject, each taken in another place. Each photo in turn is held out.
"""

import io
import sys
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from diffusion_kit import Config
from diffusion_kit.data.check import nearly_copied
from diffusion_kit.data.images import fit, load_image
from diffusion_kit.judge.scorer import Concept, Scorer
from diffusion_kit.planning.plan import make_plan


def near_copies(photo: Image.Image) -> list[Image.Image]:
    "What a model that has memorised a photo might draw."
    jpeg = io.BytesIO()
    photo.save(jpeg, "JPEG", quality=30)
    cropped, brighter = photo.crop((12, 8, 500, 496)), ImageEnhance.Brightness(photo).enhance(1.08)
    blurred, small = photo.filter(ImageFilter.GaussianBlur(2)), fit(photo, (32, 32))
    return [Image.open(jpeg), blurred, cropped, brighter, small, ImageOps.mirror(photo)]


def recoloured(photo: Image.Image) -> Image.Image:
    return ImageOps.colorize(photo.convert("L"), "black", "white", mid=(150, 70, 190))


plan = make_plan(Config(model="untrained-ddpm", data=sys.argv[1]))
scorer, items = Scorer(plan.settings, plan.dataset), plan.dataset.pool.items
photos = {item.path: fit(load_image(item.picture), (512, 512)) for item in items}
patches = {name: scorer.describe(photo) for name, photo in photos.items()}

print("| Subject | In a new place | Recoloured | Another subject, at most |\n|---|---|---|---|")
for subject in sorted({Path(name).parent.name for name in photos}):
    names, rows = [name for name in photos if Path(name).parent.name == subject], []
    for name in names:
        likeness = Concept([patches[other] for other in names if other != name]).likeness
        others = max(likeness(patches[other]) for other in photos if other not in names)
        rows.append((likeness(patches[name]), likeness(scorer.describe(recoloured(photos[name]))), others))
    print(f"| `{subject}` | {' | '.join(f'{fmean(column):.2f}' for column in zip(*rows, strict=True))} |")

copies = [(name, copy) for name, photo in photos.items() for copy in near_copies(photo)]
flagged = sum(scorer.copied(copy, scorer.describe(copy)) == name for name, copy in copies)
alarms = sum(bool(nearly_copied(photo, [i for i in items if i.path != name])) for name, photo in photos.items())
print(f"\nCopies flagged: {flagged} of {len(copies)}. Other photos with a copy's layout: {alarms} of {len(photos)}.")
