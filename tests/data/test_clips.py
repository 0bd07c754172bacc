"""Clips as phones and editors write them."""

import json
import struct
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from checks import check_split
from helpers import cli, clip, clips, go, picture, quick, samples_of
from internals import migrate_config, read_clip
from PIL import Image

from diffusion_kit import check
from diffusion_kit.data.dataset import ImageDataset

RAMP = list(range(0, 240, 5))  # two seconds at 24 frames


def numbers(path, count=99, rate=8):
    return [
        round(frame.getpixel((frame.width // 2, frame.height // 2))[1] / 5) for frame in read_clip(path, count, rate)
    ]


def problems(data="clips", **options):
    report = check(data, resolution=32, progress=False, **{"frames": 9} | options)
    return {problem.path: problem.message for problem in report.errors}


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.webm"])
def test_frames_are_resampled_by_time(name):
    assert numbers(clip(name, RAMP)) == list(range(0, 48, 3))
    assert numbers(clip(name, RAMP[:8], rate=4)) == [n // 2 for n in range(16)]


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_a_variable_rate_and_a_late_start(name):
    times = [1000 + time for time in (0, 20, 40, 60, 500, 520, 1000, 1125, 1250)]
    assert numbers(clip(name, RAMP[:9], times), count=10) == [0, 3, 3, 3, 4, 5, 5, 5, 6, 7]


def test_a_gif_keeps_its_delays_and_its_transparency_is_white():
    frames = [Image.new("RGBA", (48, 32), (grey, grey, grey, 255)) for grey in (0, 50, 100)]
    for frame in frames:
        frame.paste((255, 0, 255, 0), (0, 0, 8, 8))
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=[250, 500, 380], disposal=2)
    assert numbers("a.gif") == [0, 0, 10, 10, 10, 10, 20, 20, 20]
    assert next(read_clip("a.gif", 1, 8)).getpixel((2, 2)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("rotation", "size", "mark"), [(-90, (32, 48), (29, 2)), (90, (32, 48), (2, 45)), (180, (48, 32), (45, 29))]
)
def test_rotation_is_applied(rotation, size, mark):
    "A phone held upright records -90: turn it clockwise."
    [item] = check([clip("a.mov", RAMP, rotation=rotation)], progress=False).items
    red, green, _ = next(read_clip("a.mov", 1, 8)).getpixel(mark)
    assert (item.width, item.height) == size and red > 200 > green


def test_hdr_is_warned_of_and_an_odd_tag_does_no_harm():
    with av.open("a.mov", "w") as container:
        container.metadata["title"] = "TITLE"
        stream = container.add_stream("h264", 8)
        stream.width, stream.height, stream.codec_context.color_trc = 48, 32, 18
        for number in range(9):
            frame = av.VideoFrame.from_image(picture(number, (48, 32)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    Path("a.mov").write_bytes(Path("a.mov").read_bytes().replace(b"TITLE", b"T\xff\xfeLE"))
    [problem] = check(["a.mov"], frames=9, resolution=32, prompt="a", progress=False).problems
    assert problem.level == "warning" and "HDR" in problem.message


def test_only_the_frames_needed_are_decoded():
    content = clip("clips/a.mp4", RAMP * 10, codec="mpeg4", options={"movflags": "faststart"}).read_bytes()
    Path("clips/a.mp4").write_bytes(content[: len(content) * 2 // 3])
    assert not problems() and len(numbers("clips/a.mp4", 9)) == 9
    assert "damaged" in problems(frames=161)["a.mp4"]


def test_every_bad_clip_is_named_at_once():
    good = clip("clips/good.mp4", RAMP).read_bytes()
    clip("clips/short.mp4", RAMP[:12])
    webm = clip("clips/cut.webm", RAMP * 3).read_bytes()
    playlist = b"ffconcat version 1.0\nfile good.mp4\n"
    for name, content in {
        "half.mp4": good[: len(good) // 2],
        "empty.mov": b"",
        "list.mp4": playlist,
        "cut.webm": webm[: len(webm) // 2],
    }.items():
        Path("clips", name).write_bytes(content)
    done = cli("check", "clips", "--json", "--resolution", 32)
    report = json.loads(done.stdout)
    errors = {problem["path"]: problem["message"] for problem in report["problems"] if problem["level"] == "error"}
    assert done.returncode == 2 and [item["path"] for item in report["items"]] == ["good.mp4"]
    assert "too short: 4 of the 9" in errors.pop("short.mp4")
    assert len(errors) == 4 and all("damaged" in message for message in errors.values())


@pytest.mark.parametrize(
    "files",
    [
        {"videos/a.txt": "one", "videos/b.mp4.txt": "two"},
        {"metadata.csv": "video,caption\nvideos/a.mp4,one\nvideos/b,two\n"},
        {"videos.txt": "\ufeffvideos\\a.mp4\r\nvideos/b.mp4\r\n\r\n", "prompts.txt": "one\rtwo"},
        {"Videos.txt": "videos/b.mp4\nvideos/a.mp4", "prompt.txt": "two\none\n"},
    ],
)
def test_captions(files):
    clip("clips/videos/a.mp4", RAMP)
    clip("clips/videos/b.mp4", RAMP[::-1])
    for name, text in files.items():
        Path("clips", name).write_bytes(text.encode())
    report = check("clips", resolution=32, frames=9, progress=False)
    assert [item.caption for item in report.items] == ["one", "two"] and not report.problems


def test_lists_of_different_lengths_give_no_caption_at_all():
    clip("clips/a.mp4", RAMP)
    Path("clips/videos.txt").write_text("a.mp4\n")
    Path("clips/prompts.txt").write_text("one\ntwo\n")
    assert "1 lines and prompts.txt has 2" in problems()["videos.txt"]
    assert not check("clips", progress=False).items


def test_a_live_photos_clip_is_left_out():
    clip("photos/a.mov", RAMP)
    picture(0).save("photos/a.jpg")
    assert [item.path for item in check("photos", progress=False).items] == ["a.jpg"]


def test_without_pyav_the_message_says_what_to_install(monkeypatch):
    clip("clips/a.mp4", RAMP)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in problems()["a.mp4"]


def test_bf16_precomputing_prepared_clips_and_previews(loads):
    settings = clips() | {"precision": "bf16", "cache_precision": "bf16", "save_prepared": True, "steps": 2}
    picture(0, (48, 32)).save("clips/still.png")
    config = quick(model="untrained-cogvideox", prompt="sks heart", preview_every=2, **settings)
    run = go(config)

    def facts(path):
        with av.open(path) as container:
            frames = list(container.decode(video=0))
            return len(frames), frames[0].width, container.streams.video[0].average_rate

    found = sorted(map(facts, run.path.glob("prepared/*.mp4")))
    assert found == [(9, 48, 16), (9, 64, 16), (17, 48, 16), (17, 64, 16), (17, 64, 16)]
    assert facts(run.previews[2][0].with_suffix(".mp4")) == (17, 48, 16)
    assert run.sample("a heart", steps=1)[0].n_frames == 17
    assert cli("sample", run.path, "--prompt", "a heart").stdout.strip().endswith("0000.mp4")
    for fps, encoders in ((16, []), (15, ["vae"])):
        loads.clear()
        go(config.replace(out=f"at-{fps}", fps=fps, preview_every=0, skip_bad=True))
        assert loads == [*encoders, "transformer"]


@pytest.mark.parametrize(
    ("matrix", "mark"),
    [((-1, 0, 0, 1), (45, 2)), ((1, 0, 0, -1), (2, 29)), ((0, 1, 1, 0), (2, 2)), ((0, -1, -1, 0), (29, 45))],
)
def test_a_mirrored_clip_is_shown_as_its_matrix_says(matrix, mark):
    content, (a, b, c, d) = bytearray(clip("a.mov", RAMP).read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    Path("a.mov").write_bytes(content)
    red, green, _ = next(read_clip("a.mov", 1, 8)).getpixel(mark)
    assert red > 200 > green


@pytest.mark.parametrize(
    ("name", "codec", "pixels"), [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb")]
)
def test_a_videos_transparency_is_white(name, codec, pixels):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 8, width=48, height=32, pix_fmt=pixels)
        hidden = av.VideoFrame.from_ndarray(np.full((32, 48, 4), (200, 0, 0, 0), "uint8"), format="rgba")
        container.mux([*stream.encode(hidden), *stream.encode(None)])
    assert min(next(read_clip(name, 1, 8)).getpixel((9, 9))) > 250


@pytest.mark.parametrize("name", ["a.webp", "a.png"])
def test_an_animation_is_a_clip(name):
    frames = [Image.new("RGB", (48, 32), (grey,) * 3) for grey in RAMP]
    frames[0].save(name, save_all=True, append_images=frames[1:], duration=50, lossless=True)
    assert numbers(name, rate=10) == list(range(0, 48, 2))
    assert [item.frames for item in check([name], frames=9, progress=False).items] == [9]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "h264"), ("a.webm", None), ("a.mts", "h264"), ("a.avi", "ffv1"), ("a.nut", "ffv1")]
)
def test_each_way_of_sampling_a_long_clip_in_any_container(name, codec):
    clip(f"clips/{name}", RAMP, rate=8, codec=codec)

    def firsts_and_lasts(**options):
        dataset = ImageDataset("clips", (48, 32), frames=9, fps=8, prompt="a", **options)
        greys = (dataset[index]["pixel_values"][1, [0, -1], 16, 24] for [index] in dataset.batches(1, steps=24))
        return sorted({tuple(((grey + 1) * 127.5 / 5).round().int().tolist()) for grey in greys})

    assert firsts_and_lasts() == [(0, 8), (9, 17), (19, 27), (29, 37), (39, 47)]
    assert firsts_and_lasts(clip_sampling="spread") == [(0, 47)]
    with pytest.warns(UserWarning, match="the first 1.1 s of 6.0"):
        assert firsts_and_lasts(clip_sampling="start") == [(0, 8)]


def test_large_stills_and_small_clips_share_a_run_and_a_folder():
    clip("set/a.mp4", RAMP), picture(0, (64, 64)).save("set/b.png")
    stills, small = {"only": "stills", "resolution": 64}, {"only": "clips", "resolution": 32, "frames": 5, "fps": 8}
    subsets = [{"data": "set"} | own for own in (stills, small)]
    config = quick(model="untrained-wan", subsets=subsets, prompt="a heart", buckets=False, steps=2)
    assert {sample.shape for sample in samples_of(config)} == {(64, 64, 1), (32, 32, 5)}
    check_split(config, micro_batch=1)


def test_a_run_of_an_earlier_release_keeps_to_the_start():
    assert migrate_config({"frames": 9}, set(), 3, {}, {"format": 3})[0]["clip_sampling"] == "start"
