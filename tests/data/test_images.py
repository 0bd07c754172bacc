"""Pictures of every kind come out upright, in 8-bit sRGB."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from internals import to_tensor
from PIL import Image, ImageCms

from diffusion_kit import UserError, check
from diffusion_kit.data.images import load_image, to_image

COLOURS = [(220, 40, 40), (40, 180, 60), (40, 60, 220), (230, 210, 40)]
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"]


def quadrants(values, dtype=np.uint8, size=(96, 64)):
    grid = np.array(values, dtype).reshape(2, 2, -1).squeeze()
    return Image.fromarray(grid.repeat(size[1] // 2, 0).repeat(size[0] // 2, 1))


def save(image, kind, name="picture", **options):
    if kind == "HEIF":  # without registering pillow-heif, so that reading is still pi-heif's
        pillow_heif.from_pillow(image).save(name, quality=95, **options)
    else:
        image.save(name, kind, **{"quality": 95} if kind in ("JPEG", "WEBP", "AVIF") else {}, **options)
    return Path(name)


def assert_shows(picture, colours, size=(96, 64)):
    image = load_image(picture)
    assert (image.mode, image.size) == ("RGB", size)
    found = [image.getpixel((size[0] * x // 4, size[1] * y // 4)) for y in (1, 3) for x in (1, 3)]
    assert abs(np.array(found) - np.array(colours).reshape(4, -1)).max() <= 6, found
    [item] = check([picture], progress=False).items
    assert (item.width, item.height) == size


@pytest.mark.parametrize("kind", FORMATS)
def test_a_picture_is_known_by_its_content(kind):
    Path("data").mkdir()
    for name in ["a.JPG", "b.pNg", "no extension", "d.download"]:
        assert_shows(save(quadrants(COLOURS), kind, f"data/{name}"), COLOURS)
    assert len(check("data", progress=False).items) == 4


@pytest.mark.parametrize("kind", FORMATS[:-1])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(kind, orientation):
    upright = np.array(quadrants(COLOURS))
    sideways = upright.transpose(1, 0, 2)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [sideways, sideways[::-1], sideways[::-1, ::-1], sideways[:, ::-1]]
    exif = Image.Exif()
    exif[274] = orientation
    path = save(Image.fromarray(stored[orientation - 1]), kind, exif=exif.tobytes())
    assert_shows(path, COLOURS)
    assert_shows(load_image(path), COLOURS)  # and not turned a second time


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_on_its_side(mode):
    upright = quadrants(GREYS).convert(mode)
    assert_shows(save(upright.transpose(Image.Transpose.ROTATE_90), "TIFF", tiffinfo={274: 6}), GREYS)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
def test_broken_exif_and_broken_profiles_are_passed_over():
    assert_shows(save(quadrants(COLOURS), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff", icc_profile=b"junk"), COLOURS)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_transparency_is_composited_on_white(kind):
    image = quadrants([(255, 0, 255, 0), (0, 0, 0, 128), (*COLOURS[2], 255), (*COLOURS[3], 255)])
    assert_shows(save(image, kind), [(255,) * 3, (127,) * 3, *COLOURS[2:]])


def test_other_ways_to_be_transparent():
    palette = quadrants(COLOURS).quantize(4)
    assert_shows(save(palette, "PNG"), COLOURS)
    assert_shows(save(palette, "PNG", transparency=palette.getpixel((0, 0))), [(255,) * 3, *COLOURS[1:]])
    assert_shows(save(quadrants(COLOURS), "PNG", transparency=COLOURS[0]), [(255,) * 3, *COLOURS[1:]])
    assert_shows(save(quadrants([(9, 0), (9, 255), (90, 255), (0, 128)]), "PNG"), [255, 9, 90, 127])
    assert_shows(save(quadrants([500, 0, 32896, 0], np.uint16), "PNG", transparency=500), [255, 0, 128, 0])


GREYS = np.array([32, 96, 160, 224])


@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [
        ("PNG", "u2", 257),
        ("TIFF", "<u2", 257),
        ("TIFF", ">u2", 257),
        ("TIFF", "i4", 257),
        ("TIFF", "f4", 1 / 255),
        ("JPEG", "u1", 1),
    ],
)
def test_grey_at_any_depth(kind, dtype, scale):
    assert_shows(save(quadrants(GREYS * scale, dtype), kind), GREYS)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def write_png(name, size, depth, colour_type, rows):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    Path(name).write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows, 1)) + png_chunk(b"IEND", b"")
    )
    return name


def test_deep_colour_and_dark_scans():
    rows = b"".join(b"\0" + row.tobytes() for row in (np.array(quadrants(COLOURS), int) * 257).astype(">u2"))
    assert_shows(write_png("deep.png", (96, 64), 16, 2, rows), COLOURS)
    assert_shows(save(quadrants([0, 100, 200, 255], np.uint16), "PNG"), [0, 0, 1, 1])


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    assert_shows(save(quadrants(COLOURS).convert("CMYK"), kind), COLOURS)


def profile(space, connection, kind, tags):
    table, start = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table, start = table + name + struct.pack(">II", start, len(content)), start + len(content)
    header = struct.pack(">I4xI", start, 0x02100000) + kind + space + connection + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_an_rgb_profile_is_converted(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    image = quadrants([colour[::-1] for colour in COLOURS])
    image.info["icc_profile"] = swapped
    assert_shows(save(image, kind, icc_profile=swapped), COLOURS)


def test_grey_and_cmyk_profiles_are_converted():
    linear = profile(b"GRAY", b"XYZ ", b"mntr", {b"kTRC": b"curv" + struct.pack(">4xIH2x", 1, 256)})
    assert_shows(save(quadrants([0, 55, 128, 255]), "PNG", icc_profile=linear), [0, 128, 188, 255])

    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)  # a press on which only black ink shows
    table = b"mft1" + struct.pack(">4x3Bx9i", 4, 3, 2, *[65536, 0, 0, 0] * 2, 65536) + ramp * 4 + corners + ramp * 3
    inks = Image.frombytes("CMYK", (96, 64), quadrants(np.eye(4) * 255).tobytes())
    assert_shows(
        save(inks, "TIFF", icc_profile=profile(b"CMYK", b"Lab ", b"prtr", {b"A2B0": table})), [255, 255, 255, 0]
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_an_error(kind):
    path = save(Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)), kind, "half.jpg")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    assert [problem.path for problem in check([path], progress=False).errors] == ["half.jpg"]
    with pytest.raises(UserError, match="half.jpg"):
        load_image(path)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_gives_a_picture_or_a_clear_error(kind, changes):
    content = bytearray(save(quadrants(COLOURS, size=(16, 16)), kind).read_bytes())
    for place, value in changes:
        content[int(place * len(content))] = value
    Path("damaged.png").write_bytes(content)
    report = check(["damaged.png"], progress=False)
    assert len(report.items) + len(report.errors) == 1


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [16_001, 60_000])
def test_over_256_megapixels_is_refused_from_the_header(side):
    with pytest.raises(UserError, match="more than 256 megapixels"):
        load_image(write_png("huge.png", (side, side), 1, 0, b""))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read():
    Image.new("L", (16320, 12240), 99).save("large.jpg")
    [item] = check(["large.jpg"], progress=False).items
    assert (item.width, item.height) == (16320, 12240)


def test_a_pil_image_is_left_as_it_was():
    buffer = io.BytesIO()
    quadrants(COLOURS).save(buffer, "JPEG")
    image = Image.open(buffer)
    assert_shows(image, COLOURS)
    assert image.size == (96, 64) and "jfif" in image.info


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_tensor_becomes_a_picture_in_the_right_range(dtype):
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).convert("RGB")
    signed = to_tensor(ramp).requires_grad_()
    for image in (to_image(signed.to(dtype)[None]), to_image((signed / 2 + 0.5).to(dtype), (0, 1))):
        assert image.tobytes() == ramp.tobytes()
    assert list(to_image(torch.tensor([[-9, 9, torch.nan]], dtype=dtype)).tobytes()) == [0, 255, 0]
