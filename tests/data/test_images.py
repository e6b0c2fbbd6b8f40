import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image, ImageFile, ImageOps

from grpo_lightning import PromptDataModule
from grpo_lightning._common.images import images_of
from grpo_lightning.data import downloads
from grpo_lightning.data.pictures import opened, sizes_of

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
IMAGE = {"type": "image"}


class AnyLength:
    """In place of the encoder, which needs a model that reads images."""

    limit = None

    def admit(self, prompts):
        return prompts, 0


def admitted(source, **options):
    data = PromptDataModule(source, shuffle=False, **{"chat": True} | options)
    data.admit("train", AnyLength(), seed=0)
    return data


def prompts(source, **options):
    return admitted(source, **options).train_prompts


def colours(source, count=None, **options):
    rows = prompts(source, **options)
    return [[one.getpixel((0, 0)) for one in images_of(opened(rows[at]))] for at in range(count or len(rows))]


def square(colour=RED):
    return Image.new("RGB", (6, 4), colour)


def content(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def saved(name, colour=RED):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content(square(colour)))
    return name


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def row(image):
    return {"prompt": "What?", "image": image}


def only(image):
    """Its size from the header, and itself."""
    unopened = prompts([row(image)])[0]
    return sizes_of(unopened)[0], opened(unopened)["image"]


def test_every_form_of_a_cell():
    own, png = square(), content(square())
    cells = [own, saved("a.png"), Path("a.png"), saved("no_suffix"), png, {"bytes": png, "path": "gone.png"}]
    cells += [{"bytes": None, "path": "a.png"}, f"data:image/png;base64,{base64.b64encode(png).decode()}"]
    cells += [Path("a.png").absolute().as_uri(), " a.png ", '["a.png"]']
    assert colours(list(map(row, cells))) == [[RED]] * len(cells)
    assert only(own)[1] is not own


def test_an_accent_may_be_spelled_either_way():
    saved("caf\u00e9.png"), saved("the\u0301.png", BLUE)
    assert colours([row("cafe\u0301.png"), row("th\u00e9.png")]) == [[RED], [BLUE]]


def test_rewards_get_the_column_that_was_given():
    red, blue = square(), square(BLUE)
    cells = [{"image": red}, {"image": [red, blue]}, {"images": blue}, {"images": [], "image": ""}, {}]
    rows = [opened(one) for one in prompts([{"prompt": "What?"} | cell for cell in cells])]
    assert [one["image"] for one in rows] == [red, [red, blue], None, None, None]
    assert [one["images"] for one in rows] == [None, None, [blue], [], None]
    assert rows[1]["prompt"] == [user(IMAGE, IMAGE, text("What?"))]
    assert rows[3]["prompt"] == [{"role": "user", "content": "What?"}]


@pytest.mark.parametrize("name", ["set/rows.jsonl", "set/rows.csv", "set/rows.parquet", "set/rows.xlsx"])
def test_paths_are_relative_to_the_file(name, monkeypatch):
    saved("set/p/a.png"), saved("set/p/b.png", BLUE), saved("p/a.png", GREEN)
    frame = pd.DataFrame({"prompt": list("abc"), "images": [["p/a.png", "p/b.png"], [], ["p/b.png"]]})
    writers = {"jsonl": lambda name: frame.to_json(name, orient="records", lines=True), "parquet": frame.to_parquet}
    (writers | {"csv": frame.to_csv, "xlsx": frame.to_excel})[name.partition(".")[2]](name)
    rows = prompts({"file": [name], "list": [row("p/a.png")]})
    monkeypatch.chdir("set/p")
    assert [[one.getpixel((0, 0)) for one in images_of(opened(own))] for own in rows] == [
        *([RED, BLUE], [], [BLUE], [GREEN])
    ]


def table():
    features = datasets.Features({"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    return datasets.Dataset.from_dict({"prompt": ["a", "b"], "images": [[square(), square(BLUE)], []]}, features)


@pytest.mark.parametrize("form", ["table", "stream", "parquet", "folder"])
def test_datasets_decodes_nothing(form, monkeypatch):
    own = table()
    own.to_parquet("rows.parquet"), own.save_to_disk("folder")
    source = {"table": own, "stream": own.to_iterable_dataset(), "parquet": "rows.parquet", "folder": "folder"}[form]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", None)
        rows = prompts(source)
        assert rows.has_images
        assert sizes_of(rows[0]) == [(6, 4), (6, 4)]
    assert colours(source, 2) == [[RED, BLUE], []]
    assert own[0]["images"][0].size == (6, 4)


def test_a_transform_still_gets_pil_images():
    def inverted(batch):
        return batch | {"images": [list(map(ImageOps.invert, own)) for own in batch["images"]]}

    assert colours(table().with_transform(inverted)) == [[(0, 255, 255), (255, 255, 0)], []]


def test_parts_are_filled_in_order_beside_those_that_bring_their_own():
    chat = [
        user({"type": "image", "text": None, "image": None}, text("or") | {"image": None}),
        {"role": "assistant", "content": "Go on."},
        user({"type": "image_url", "image_url": {"url": saved("g.png", GREEN)}}, "and", IMAGE),
    ]
    before = json.dumps(chat)
    rows = [{"prompt": chat, "images": [square(), square(BLUE)]}]
    assert colours(rows) == [[RED, GREEN, BLUE]]
    assert prompts(rows)[0]["prompt"] == [
        user(IMAGE, text("or")),
        {"role": "assistant", "content": [text("Go on.")]},
        user(IMAGE, text("and"), IMAGE),
    ]
    assert json.dumps(chat) == before


def test_with_no_parts_images_lead_the_first_question():
    prompt = prompts([row(square())], system_prompt="Look.")[0]["prompt"]
    assert prompt == [{"role": "system", "content": [text("Look.")]}, user(IMAGE, text("What?"))]


def test_a_chat_with_its_own_images_gets_the_column_images():
    answer = {"role": "assistant", "content": "Red."}
    rows = prompts([{"messages": [user({"type": "image", "image": square()}, text("What?")), answer]}])
    assert "images" in rows.columns
    asked = user(IMAGE, text("What?"))
    assert opened(rows[0]) == {"messages": [asked, answer], "answer": "Red.", "prompt": [asked], "images": [square()]}


def test_a_column_of_other_things_stays_ordinary():
    rows = [{"prompt": "a", "image": "python:3.12", "images": 3}, {"prompt": "b", "image": "", "images": "[1, 2]"}]
    read = prompts(rows, chat=False)
    assert (list(read), read.has_images) == (rows, False)
    assert opened(prompts([rows[0] | {"images": [square()]}])[0])["image"] == "python:3.12"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "gone.png"}, "'gone.png', which is missing: there is no file at /.*gone.png"),
        ({"image": "a.png; a.png"}, "Write several as a JSON list"),
        ({"image": "gone"}, "'gone' in `image`, where other rows have images"),
        ({"image": "[a.png, a.png]"}, "not a JSON list"),
        ({"image": b"<html>"}, "of 6 bytes, which is damaged"),
        ({"image": content(noise())[:-500]}, "cannot be read: .*truncated"),
        ({"image": content(noise(), "JPEG")[:-500]}, "cannot be read: .*truncated"),
        ({"image": b"P5 9000 9000 255 "}, "9,000 x 9,000 pixels. Scale it down to at most 64,000,000"),
        ({"image": b"P5 90000 90000 255 "}, "too many pixels"),
        ({"image": Image.new("F", (2, 2))}, "32-bit"),
        ({"image": np.zeros((2, 2))}, "not an image.*fromarray"),
        ({"image": "s3://bucket/a.png"}, "only http and https URLs can be fetched"),
        ({"image": "a.png", "images": ["a.png"]}, "both"),
        ({"image": "a.mp4"}, "only text and images"),
        ({"audio": "a.wav"}, "only text and images"),
        ({"prompt": [user(IMAGE, IMAGE)], "image": "a.png"}, "has 2 image placeholders .* but 1 image in `image`"),
        ({"prompt": [user(IMAGE)]}, "has 1 image placeholder .* but 0 images in `images`"),
        ({"prompt": [user({"type": "video"})]}, "only text and images"),
        ({"prompt": [user("What?") | {"images": ["a.png"]}]}, "Move it to the row"),
        ({"prompt": [{"role": "system", "content": "Look."}], "image": "a.png"}, "no user message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_before_training(cells, message):
    with pytest.raises(ValueError, match=f"(?s)`train`, row 1 .*{message}"):
        prompts([row(saved("a.png")), {"prompt": "What?"} | cells])


def test_a_plain_prompt_has_no_place_for_an_image():
    with pytest.raises(ValueError, match=r"row 0 .* Give `chat=True`"):
        prompts([row(square())], chat=False)


def test_an_image_that_breaks_later_names_its_line():
    Path("rows.csv").write_text(f"prompt,image\na,\nb,{saved('a.png')}\n")
    rows = prompts("rows.csv")
    Path("a.png").write_bytes(content(noise(), "BMP")[:-500])
    with pytest.raises(ValueError, match=r"rows.csv, line 3, has the image 'a.png', which cannot be read"):
        opened(rows[1])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = content(noise(), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    for given in (file, Image.open(io.BytesIO(file))):
        size, image = only(given)
        assert size == image.size == ((64, 96) if orientation > 4 else (96, 64))
        assert image.tobytes() == expected.tobytes() == ImageOps.exif_transpose(image).tobytes()


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (content(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), WHITE),
        (content(Image.new("LA", (2, 2), (0, 128))), (127, 127, 127)),
        (content(square(BLUE).quantize()), BLUE),
        (content(square(BLUE).quantize(), "GIF", transparency=0), WHITE),
        (content(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG", quality=100), RED),
        (content(Image.new("I;16", (2, 2), 257 * 100)), (100, 100, 100)),
        (content(Image.new("I;16B", (2, 2), 257 * 100), "TIFF"), (100, 100, 100)),
        (content(Image.new("1", (2, 2), 1)), WHITE),
        (content(square(WHITE), "JPEG") + bytes(10_000), WHITE),
    ],
    ids=["RGBA", "LA", "palette", "clear palette", "CMYK", "16 bits", "big-endian", "1 bit", "trailing data"],
)
def test_every_mode_becomes_rgb(file, colour):
    image = only(file)[1]
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", colour)


def test_no_file_stays_open():
    rows = [opened(one) for one in prompts([row(saved(f"{number}.png")) for number in range(3)])]
    assert len(rows) == 3
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".png")]


@pytest.mark.parametrize("most", [20_000, 2])
def test_the_fingerprint_notices_another_path_but_not_another_folder(most, monkeypatch):
    monkeypatch.setattr("grpo_lightning.data.datamodule.MOST_ROWS_FINGERPRINTED", most)

    def fingerprint(folder, second):
        saved(f"{folder}/a.png"), saved(f"{folder}/b.png")
        Path(folder, "rows.csv").write_text(f"prompt,image\na,a.png\nb,{second}\nc,a.png\n")
        return admitted(f"{folder}/rows.csv").fingerprint

    assert fingerprint("here", "a.png") == fingerprint("there", "a.png") != fingerprint("here", "b.png")


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            own.asked.append(self.path)
            if self.path == "/slow.png":
                time.sleep(0.5)
                return
            self.send_response(404 if self.path == "/gone.png" else 200)
            self.end_headers()
            self.wfile.write(content(noise() if self.path == "/large.png" else square(GREEN)))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.asked, own.url = [], f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


@pytest.mark.parametrize("form", ["cell", "part", "table", "stream", "transform"])
def test_a_url_is_fetched_only_if_that_is_turned_on(server, form):
    url = f"{server.url}/a.png"
    own = datasets.Dataset.from_list([row(url)]).cast_column("image", datasets.Image())
    source = {
        "cell": [row(url)],
        "part": [{"prompt": [user({"type": "image", "url": url})]}],
        "table": own,
        "stream": own.to_iterable_dataset(),
        "transform": own.with_transform(dict),
    }[form]
    with pytest.raises(ValueError, match=r"row 0 .*`fetch_image_urls=True`"):
        prompts(source)
    assert server.asked == []
    assert colours(source, 1, fetch_image_urls=True) == [[GREEN]]


@pytest.mark.parametrize(("name", "message"), [("gone", "404"), ("large", "1,000 bytes"), ("slow", "timed out")])
def test_a_fetch_has_limits(server, name, message, monkeypatch):
    monkeypatch.setattr(downloads, "MOST_BYTES", 1000)
    monkeypatch.setattr(downloads, "MOST_SECONDS", 0.1 if name == "slow" else 30)
    with pytest.raises(ValueError, match=f"row 0 .*{name}.png.*{message}"):
        colours([row(f"{server.url}/{name}.png")], fetch_image_urls=True)
