"""Captions, metadata and configs, as editors and spreadsheets save them."""

import csv
import io
import json
import re
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from diffusion_kit import Config, UserError, check

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
WESTERN = [
    "a dog’s café",
    "“sks” toy – 5 €",
    "Mädchen, Straße",
    "black–white",
    "l’été d’un chien qu’il n’a pas",
    "they’re at six o’clock",
    "crème brûlée à Paris",
    "20°C, naïve…",
]
WORDS = ["sks", "dog", "café", "it's", '"big"', "a,b", "x;y", "犬", "🐕", "<b>", "50%", "back\\slash", "007", "null"]
captions = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
NAMES = ["a.png", "sub folder/é.PNG", "shot.1.png"]


def read(files, pictures=("a.png", "b.png"), **options):
    "The captions by path, and the problems, of a new dataset."
    folder = Path(tempfile.mkdtemp(dir="."))
    for i, name in enumerate(pictures):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 40 * i).save(folder / name, "PNG")
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    report = check(folder, resolution=8, prompt="given", progress=False, **options)
    return {item.path: item.caption for item in report.items}, [
        p for p in report.problems if "has no caption" not in p.message
    ]


@given(
    captions,
    st.sampled_from(UNICODE),
    line_ends,
    st.sampled_from(["NFC", "NFD"]),
    st.sampled_from(["a.txt", "A.TXT", "a.caption", "a.png.txt"]),
)
def test_a_sidecar_in_any_spelling(caption, encoding, end, form, name):
    saved = unicodedata.normalize(form, f" {caption.replace(' ', end, 1)}\xa0{end}{end}")
    assert read({name: saved.encode(encoding)}, ["a.png"], caption_lines="join") == ({"a.png": caption}, [])


@pytest.mark.parametrize("caption", [*WESTERN, "un chien à la plage", "città vecchia"])
def test_windows_1252_is_read_right_and_quoted(caption):
    found, [problem] = read({"a.txt": caption.encode("cp1252")}, ["a.png"])
    assert found == {"a.png": caption} and problem.level == "warning" and repr(caption) in problem.message


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark(encoding):
    assert read({"a.txt": "sks toy".encode(encoding)}, ["a.png"]) == ({"a.png": "sks toy"}, [])
    assert read({"a.txt": "sks 犬".encode(encoding)}, ["a.png"], encoding=encoding) == ({"a.png": "sks 犬"}, [])


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [
        ("犬の写真", "cp932"),
        ("公園で遊んでいる小さな犬の写真です。とても良い天気で、空は青いです。", "cp932"),
        ("一只在公园里玩耍的小狗的照片，天气很好，天空是蓝色的。", "gbk"),
        ("공원에서 놀고 있는 작은 강아지의 사진입니다", "cp949"),
        ("niño pequeño", "mac_roman"),
        ("una habitación", "mac_roman"),
        *[(text, "mac_roman") for text in WESTERN],
        *[(text, "mac_roman") for text in ("de María", "día", "jardín", "Österreich", "a dog — big", "30° angle")],
        ("sks 개", "cp949"),
        ("фото собаки", "cp1251"),
        ("фотография маленькой собаки, которая играет в парке в хорошую погоду", "cp1251"),
        ("żółty pies na łące", "cp1250"),
        ("μια φωτογραφία ενός σκύλου", "cp1253"),
    ],
)
def test_windows_code_pages_are_read_right_and_others_once_named(caption, encoding):
    files = {"a.txt": caption.encode(encoding)}
    found, [problem] = read(files, ["a.png"])
    assert "`encoding`" in problem.message
    assert found == {"a.png": caption} or encoding in ("mac_roman", "cp1250")
    assert read(files, ["a.png"], encoding=encoding) == ({"a.png": caption}, [])


def spelled(name, how):
    return [
        name,
        f"./{name}",
        name.replace("/", "\\"),
        name.upper(),
        unicodedata.normalize("NFD", name),
        f" {name} ",
        name[:-4],
    ][how]


rows = st.lists(st.tuples(captions, st.integers(0, 6)), min_size=3, max_size=3)
columns = st.tuples(
    st.sampled_from(["file_name", "File Name", "image", "PATH"]), st.sampled_from(["text", "Caption", "prompt"])
)


@given(
    rows,
    columns,
    st.sampled_from(",;\t"),
    st.sampled_from(UNICODE),
    line_ends,
    st.sets(st.sampled_from(["title", "sep", "blank", "quoted", "extra", "swapped"])),
)
def test_a_table_in_any_dialect(rows, columns, separator, encoding, end, quirks):
    table = [list(columns)] + [[spelled(name, how), caption] for name, (caption, how) in zip(NAMES, rows, strict=True)]
    table = [row[::-1] if "swapped" in quirks else row for row in table]
    table = [["id", *row, ""] if "extra" in quirks else row for row in table]
    table = (
        [["My captions, 2026", ""], []] * ("title" in quirks)
        + table[:2]
        + [["", ""], []] * ("blank" in quirks)
        + table[2:]
    )
    text = io.StringIO()
    text.write(f"sep={separator}{end}" * ("sep" in quirks))
    csv.writer(text, delimiter=separator, lineterminator=end, quoting=int("quoted" in quirks)).writerows(table)
    expected = {name: caption for name, (caption, _) in zip(NAMES, rows, strict=True)}
    assert read({"Metadata.CSV": text.getvalue().encode(encoding)}, NAMES) == (expected, [])


@given(rows, columns, st.integers(0, 4), st.sampled_from(UNICODE), line_ends, st.booleans())
def test_json_in_any_shape(rows, columns, shape, encoding, end, escaped):
    pairs = [(spelled(name, how), caption) for name, (caption, how) in zip(NAMES, rows, strict=True)]
    records = [dict(zip(columns, pair, strict=True)) for pair in pairs]
    values = [records, [records], [{"data": records}], [dict(pairs)], [{k: {columns[1]: v} for k, v in pairs}]][shape]
    text = "\n\n".join(json.dumps(value, ensure_ascii=escaped, indent=shape or None) for value in values)
    name, expected = (
        "metadata.json" if shape else "metadata.jsonl",
        {n: c for n, (c, _) in zip(NAMES, rows, strict=True)},
    )
    assert read({name: text.replace("\n", end).encode(encoding)}, NAMES) == (expected, [])


@given(
    st.sampled_from(["a.txt", "metadata.csv", "metadata.jsonl"]),
    st.binary(max_size=40) | st.text('{}[]",:;\n\\a.pngtext1 ').map(str.encode),
)
def test_nonsense_never_crashes_a_reader(name, content):
    found, problems = read({name: content})
    assert len(found) == 2 or any(problem.level == "error" and problem.message for problem in problems)


@pytest.mark.parametrize(
    ("name", "content", "caption"),
    [
        ("metadata.csv", "file_name, text\na.png, a toy, on grass\n", "a toy, on grass"),
        ("metadata.csv", "a.png;a toy, red\nb.png;other\n", "a toy, red"),
        ("metadata.jsonl", '{"file_name": "a.png", "tags": ["sks", "red"]}', "sks, red"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": null}', None),
        ("metadata.jsonl", '{"file_name": "a.png", "text": NaN}', None),
        ("metadata.csv", "file_name,text,caption\na.png,,a toy\n", "a toy"),
        ("a.txt", " \r\n", None),
    ],
)
def test_files_typed_by_hand(name, content, caption):
    found, problems = read({name: content})
    assert (found["a.png"], problems) == (caption, [])


@pytest.mark.parametrize(
    ("name", "content", "caption", "said"),
    [
        ("metadata.csv", 'file_name,text\na.png,"two\nlines"\n', "two lines", "`caption_lines`"),
        ("metadata.csv", "file_name,text,\na.png,a toy,a note\n", "a toy, a note", "column with no name"),
        ("a.txt", b"un caf\xe9", "un café", "'un café'"),
    ],
)
def test_what_could_be_read_in_two_ways_is_warned_of(name, content, caption, said):
    found, [problem] = read({name: content})
    assert found["a.png"] == caption and problem.level == "warning" and said in problem.message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.csv", "id,label\n1,dog\n", "no header"),
        ("metadata.csv", 'file_name,text\na.png,"open\nb.png,x\n', "line 2.*quote"),
        ("metadata.csv", "text,file_name\na toy, red,a.png\n", "line 2.*more cells"),
        ("metadata.csv", "file_name,text\na.png,one\na.png,two\n", "line 3.*another caption"),
        ("metadata.csv", b"PK\x03\x04", "workbook"),
        ("metadata.csv", "file_name,text\n../outside.png,x\n", "leads outside"),
        ("metadata.csv", "file_name,text\nsub\\..\\..\\a.png,x\n", "leads outside"),
        ("metadata.csv", "file_name,text\nC:\\photos\\a.png,x\n", "leads outside"),
        ("metadata.jsonl", '{"file_name": "/elsewhere/a.png", "text": "x"}', "leads outside"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "x"}\n{"file_name": “b.png”}', "line 2.*straight"),
        ("metadata.jsonl", '{"file_name": "a.png", "words": "x"}', "no caption among: file_name, words"),
        ("a.txt", "{\\rtf1\\ansi a toy}", "Make Plain Text"),
        pytest.param("a.txt", "x" * (64 * 1024 + 1), "64 KB", id="long sidecar"),
        pytest.param("metadata.csv", "file_name,text\na.png," + "x" * 70_000, "64 KB", id="long cell"),
        pytest.param("metadata.csv", "file_name,text\na.png," + "x" * 200_000, "64 KB", id="very long cell"),
    ],
)
def test_what_cannot_be_read_names_its_cause(name, content, cause):
    [problem] = read({name: content})[1]
    assert (problem.path, problem.level) == (name, "error") and re.search(cause, problem.message)


def test_pictures_whose_captions_were_lost_in_a_broken_table_are_not_usable():
    assert read({"metadata.csv": 'file_name,text\na.png,fine\nb.png,"open\n'})[0] == {"a.png": "fine"}


def test_disagreeing_captions_are_pointed_out():
    found, [problem] = read({"a.txt": "first", "a.caption": "second", "metadata.json": '{"a.png": "third"}'})
    assert found["a.png"] == "first" and "a.txt and a.caption and the metadata differ" in problem.message


@given(captions, st.sampled_from(UNICODE), line_ends)
def test_a_config_in_any_spelling(prompt, encoding, end):
    config = Config(
        prompt=prompt, data="C:\\new\\toys", resolution=(64, 32), lr=1e-4, preview_prompts=[prompt], flip=False
    )
    config.save("saved.toml")
    Path("edited.toml").write_bytes(Path("saved.toml").read_text("utf-8").replace("\n", end).encode(encoding))
    assert Config.load("edited.toml") == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt = “a dog”", "straight quotes"),
        ('data = "C:\\Users\\me"', "Windows path"),
        ('data = "C:\\new\\toys"', "Windows path"),
        ("steps = 1\nlr = 0,001\n", "line 2"),
        ("[training]\nsteps = 1", "flat"),
        ("Batch-Size = 1", "Did you mean `batch_size`"),
        ("learning_rate = 1e-4", "Use `lr`"),
        ("steps = true", "`steps` cannot be True"),
        ("lr = nan", "`lr` cannot be nan"),
        ("self = 1", "no setting `self`"),
        ("format = 99", "Upgrade"),
    ],
)
def test_a_wrong_config_names_its_cause(text, cause):
    Path("wrong.toml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=f"(?s)wrong.toml.*{cause}"):
        Config.load("wrong.toml")
