"""Whether the scorer ranks a subject above others, and flags copies. Run: python benchmarks/scoring.py FOLDER

FOLDER has a folder of photos for each subject. Each photo in turn is scored against each subject's other photos.
"""

import io
import sys
from pathlib import Path

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from diffusion_kit import Config, check
from diffusion_kit.data.images import fit, load_image
from diffusion_kit.export.scoring import Scorer


def near_copies(photo: Image.Image) -> list[Image.Image]:
    "What a model that has memorised a photo might draw."
    jpeg = io.BytesIO()
    photo.save(jpeg, "JPEG", quality=30)
    cropped, brighter = photo.crop((12, 8, 500, 496)), ImageEnhance.Brightness(photo).enhance(1.08)
    return [Image.open(jpeg), photo.filter(ImageFilter.GaussianBlur(2)), cropped, brighter, ImageOps.mirror(photo)]


photos = {item.path: fit(load_image(item.picture), (512, 512)) for item in check(sys.argv[1], progress=False).items}
subjects = sorted({Path(name).parent.name for name in photos})
own, others, flagged, false_alarms = [], [], [], 0
for name, photo in photos.items():
    scores = {}
    for subject in subjects:
        references = [pair for pair in photos.items() if Path(pair[0]).parent.name == subject and pair[0] != name]
        scores[subject] = Scorer(Config().score_model, references)([photo])
    false_alarms += any(score["copies"][0] for score in scores.values())
    own.append(scores.pop(Path(name).parent.name)["likeness"])
    others.append(max(score["likeness"] for score in scores.values()))
everything = Scorer(Config().score_model, photos.items())
for name, photo in photos.items():
    flagged += [found == name for found in everything(near_copies(photo))["copies"]]

print(f"own subject first: {sum(a > b for a, b in zip(own, others, strict=True))} of {len(own)}")
print(f"likeness to the own subject {min(own):.2f} to {max(own):.2f}; to the nearest other, at most {max(others):.2f}")
print(f"copies flagged: {sum(flagged)} of {len(flagged)}; other photos taken for copies: {false_alarms} of {len(own)}")
