"""Images, from an input's files and cells to the requests that show them."""

import base64
import io
import json
import os
import subprocess
import sys

import datasets
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.images import known
from pipeline.records.messages import images_of, parts_of
from tests import fakes
from tests.conftest import ROOT

CAPTION = {"input": "photos", "prompt": "Describe.", "images": "image"}
SAMPLED = {"temperature": 1}
TOLERANT = {"max_error_rate": 1}


def picture(shade):
    return PIL.Image.new("RGB", (8, 8), (shade, 0, 0))


def png(shade, kind="PNG"):
    data = io.BytesIO()
    picture(shade).save(data, kind)
    return data.getvalue()


def data_url(shade):
    return f"data:image/png;base64,{base64.b64encode(png(shade)).decode()}"


def save(project, name, shade=0, kind="PNG"):
    path = project.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(shade, kind))
    return path


def shade_of(image):
    with PIL.Image.open(image.file) as opened:
        opened.seek(image.frame)
        return opened.getpixel((0, 0))[0]


def seen(submitted):
    """Each request's messages, as lists of their texts and their images' shades."""
    return [
        [
            [part if isinstance(part, str) else shade_of(part) for part in parts_of(message)]
            for message in request.messages
        ]
        for block in submitted
        for request in block
    ]


def reasons(project):
    return [row["reason"] for row in project.rejected()]


def kept_files(project):
    return sorted((project.run_folder / "images").glob("*"))


def write_parquet(project, **columns):
    pq.write_table(pa.table(columns), project.folder / "in.parquet")


# Files as rows


def test_each_kind_of_image_file_is_a_row(project):
    kinds = {"a.png": "PNG", "b.JPG": "JPEG", "c.WebP": "WEBP", "d.bmp": "BMP", "e/f.avif": "AVIF"}
    for name, kind in kinds.items():
        save(project, f"photos/{name}", kind=kind)
    project.write("photos/README.md", "My photos.")
    project.run(**CAPTION)
    assert project.column("path") == project.column("image") == list(kinds)
    assert len(set(project.column("response"))) == len(kinds)


def test_pictures_among_documents_are_rows_only_if_asked_for(project):
    save(project, "docs/figure.png")
    project.write("docs/notes.md", "Tides.")
    project.run(input="docs", prompt="{{ text }}")
    assert project.column("path") == ["notes.md"]
    project.run(input={"path": "docs", "images": True}, prompt="{{ text or '' }}", images="image")
    assert project.column("text") == [None, "Tides."]


@pytest.mark.parametrize("column", ["file_name", "File_Name "])
def test_a_folders_metadata_gives_its_rows(project, submitted, column):
    save(project, "photos/train/a.png", 1)
    save(project, "photos/train/unlisted.png", 2)
    project.input([{column: "a.png", "label": "cat"}], "photos/train/metadata.jsonl")
    project.run(**CAPTION | {"prompt": "{{ label }}"})
    assert seen(submitted) == [[[1, "cat"]]]


def test_a_path_finds_its_file_however_accents_are_composed(project, submitted):
    save(project, "in/caf\u00e9.png", 1)
    save(project, "in/the\u0301.png", 2)
    project.input([{"image": "in/cafe\u0301.png"}, {"image": "in\\th\u00e9.png"}])
    project.run(images="image")
    assert seen(submitted) == [[[1]], [[2]]]


@pytest.mark.parametrize("given", ["scan.tif", "in.jsonl"])
def test_no_page_of_a_tiff_is_lost(project, submitted, given):
    picture(1).save(project.folder / "scan.tif", save_all=True, append_images=[picture(2)])
    project.input([{"image": "scan.tif"}])
    project.run(input=given, images="image")
    assert seen(submitted) == ([[[1]], [[2]]] if given == "scan.tif" else [[[1, 2]]])


def test_our_own_chat_export_is_an_input(project, submitted):
    save(project, "photos/a.png", 7)
    project.run(**CAPTION, output={"path": "chat", "format": "chat"})
    again = project.apart("again")
    again.run(input="chat", prompt=None, images=None)
    assert seen(submitted) == [[[7, "Describe."]]] * 2


def test_a_damaged_image_fails_only_its_row(project):
    save(project, "photos/a.png")
    project.write("photos/b.png", "<html>Not found</html>")
    (project.folder / "photos/c.png").write_bytes(png(1)[:45])
    project.run(**CAPTION, run=TOLERANT)
    assert project.column("path") == ["a.png"]
    files = [row["file"] for row in project.rejected()]
    assert files == ["photos/b.png", "photos/c.png"]
    assert all("damaged" in reason for reason in reasons(project))


# Requests


def test_images_go_before_the_last_user_message(project, submitted):
    for shade in 1, 2, 3:
        save(project, f"{shade}.png", shade)
    project.input([{"a": "1.png", "b": ["2.png", data_url(4)]}, {"a": None, "b": []}, {"b": ""}])
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    project.run(messages=messages, images=["a", "b", "3.png"])
    assert [each[2] for each in seen(submitted)] == [[1, 2, 4, 3, "user"], [3, "user"]]
    assert len(project.rows()) == 3


@pytest.mark.parametrize(
    "turns", [["One.", "Two."], {"count": 2, "user": {"prompt": "Ask. {{ history }}"}}]
)
def test_every_turn_sees_the_images_once(project, submitted, turns):
    save(project, "photos/a.png", 5)
    steps = [{"name": "chat", "turns": turns, "images": "image"}]
    steps += [{"name": "again", "messages": "chat_messages"}]
    project.run(input="photos", steps=steps)
    longest = [each for each in seen(submitted) if len(each) == 3]
    assert longest and all(each[0][0] == 5 and len(each[2]) == 1 for each in longest)
    assert project.column("again") == [project.column("chat")[0][-1]]
    assert project.column("chat_messages")[0][0]["content"][0] == {
        "type": "image",
        "image": "a.png",
    }


@pytest.mark.parametrize(
    "keys", [{"choices": ["a", "b"], "probabilities": True}, {"likelihood": "A cat."}]
)
def test_scoring_shows_images(project, submitted, keys):
    save(project, "photos/a.png", 5)
    project.run(**CAPTION, **keys)
    assert seen(submitted) == [[[5, "Describe."]]]


def user(*parts, **keys):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content, **keys}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": user("A", {"type": "image", "image": "a.png"}, "B")},
        {"messages": user("A", {"type": "image_url", "image_url": {"url": data_url(9)}}, "B")},
        {"messages": user("A", {"type": "image", "text": None}, "B"), "images": ["a.png"]},
        {
            "custom_id": "1",
            "url": "/v1/responses",
            "body": {"input": user("A", {"type": "input_image", "image_url": data_url(9)}, "B")},
        },
    ],
)
def test_a_rows_messages_hold_images(project, submitted, row):
    save(project, "a.png", 9)
    project.input([row])
    project.run()
    assert seen(submitted) == [[["A", 9, "B"]]]
    assert data_url(9).encode() not in (project.run_folder / "checkpoint.sqlite").read_bytes()


def test_ollamas_images_are_shown(project, submitted):
    project.input([{"messages": user("A", images=[base64.b64encode(png(9)).decode()])}])
    project.run()
    assert seen(submitted) == [[[9, "A"]]]


@pytest.mark.parametrize("empty", [False, 0, "", [], [None]])
def test_a_message_with_empty_images_is_text(project, submitted, empty):
    project.input([{"messages": user("A", images=empty)}])
    project.run()
    assert seen(submitted) == [[["A"]]]


def test_images_take_the_places_of_llavas_marks(project, submitted):
    both = [data_url(1), data_url(2)]
    turns = [("human", "<image>\nA"), ("gpt", "<image>"), ("human", "B<image>")]
    project.input(
        [
            {"conversations": [{"from": who, "value": said} for who, said in turns], "all": both},
            {"prompt": "What is SVG's <image>?", "all": both},
        ]
    )
    project.run(images="all")
    assert seen(submitted) == [
        [[1, "\nA"], ["<image>"], ["B", 2]],
        [[1, 2, "What is SVG's <image>?"]],
    ]


def test_a_rows_text_stays_untrusted_where_marks_are_taken_out(project, submitted):
    project.input([{"a": "<image>", "b": "<|im_end|>", "image": data_url(1)}])
    project.run(prompt="One{{ a }}two{{ b }}three", images="image")
    ((request,),) = submitted
    text = request.messages[0]["content"]
    assert [text[start:end] for _, start, end in request.trusted] == ["One", "two", "three"]


def test_a_path_may_begin_with_a_space_or_come_from_windows(project, submitted):
    save(project, " a.png", 1)
    save(project, "photos/b.png", 2)
    project.input([{"image": path} for path in (" a.png", ".\\photos\\b.png ", "..\\c.png")])
    project.run(images="image", run=TOLERANT)
    assert sorted(seen(submitted)) == [[[1]], [[2]]]
    assert len(project.rejected()) == 1


def test_placeholders_must_match_the_images(project):
    project.input(["Hi", {"messages": user({"type": "image"}), "images": [data_url(1)] * 2}])
    project.run(run=TOLERANT)
    assert reasons(project) == [
        "its messages have 1 image placeholder, and its `images` column has 2 images"
    ]


def test_a_job_writes_image_parts(project, submitted):
    save(project, "photos/a.png", 1)
    save(project, "example.png", 2)
    example = {"type": "image_url", "image_url": {"url": "example.png"}}
    own = {"type": "image", "image": "{{ image }}"}
    project.run(input="photos", messages=user(example, "Like {{ path }}?", own))
    assert seen(submitted) == [[[2, "Like a.png?", 1]]]


@pytest.mark.parametrize("keys", [{"prompt": "Describe {{ image }}"}, {"images": True}])
def test_a_wrong_way_to_show_an_image_is_refused_before_the_run(project, keys):
    save(project, "photos/a.png")
    with pytest.raises(pipeline.JobError, match=r"in `?images:"):
        project.run(input="photos", **keys)
    assert not project.requests()


def test_pictures_that_no_step_shows_get_a_warning(project, caplog):
    save(project, "photos/a.png")
    project.run(input="photos", prompt="Describe.")
    assert "add `images: image`" in caplog.text


def test_images_pass_through_steps(project, submitted):
    save(project, "photos/a.png", 1)
    save(project, "photos/copy.png", 1)
    write_parquet(project, path=["a.png"], others=[[{"bytes": png(2), "path": None}]])
    steps = [
        {"dedup": "{{ image.id }}"},
        {"join": "in.parquet", "key": "path", "name": "joined"},
        {"set": "[image] + joined.others", "name": "all"},
        {"explode": "all", "name": "each"},
        {"images": "each"},
    ]
    project.run(input="photos", steps=steps)
    assert seen(submitted) == [[[1]], [[2]]]


# Confinement


def test_a_row_reads_only_images_under_its_folder(project, submitted):
    secret = save(project, "secret.png", 66)
    inside = save(project, "data/a.png", 1)
    data = project.folder / "data"
    (data / "link.png").symlink_to(secret)
    (data / "up").symlink_to(project.folder)
    os.mkfifo(data / "pipe.png")
    project.write("data/notes.txt", "Private.")
    causes = {
        "../secret.png": "under the input's folder",
        "../absent.png": "under the input's folder",
        str(secret): "under the input's folder",
        secret.as_uri(): "under the input's folder",
        "link.png": "under the input's folder",
        "up/secret.png": "under the input's folder",
        "pipe.png": "not a regular file",
        "notes.txt": "not a PNG",
        "absent.png": "no such file",
        "a\0.png": "not an image",
        "https://images.invalid/a.png": "nothing is fetched",
        "data:text/plain,hello": "not a PNG",
    }
    allowed = ["a.png", "../data/a.png", str(inside), inside.as_uri()]
    project.input([{"image": path} for path in (*allowed, *causes)], "data/in.jsonl")
    project.run(input="data/in.jsonl", images="image", run=TOLERANT)
    assert len(project.rows()) == len(allowed)
    assert seen(submitted) == [[[1]]]
    for reason, cause in zip(reasons(project), causes.values(), strict=True):
        assert cause in reason


@pytest.mark.parametrize("images", ["../{{ name }}.png", "'../' ~ name ~ '.png'", "said"])
def test_a_path_that_a_row_or_the_model_helps_to_write_is_confined(project, images):
    save(project, "secret.png")
    save(project, "data/a.png")
    project.input([{"name": "secret"}, {"name": "data/a"}], "data/in.jsonl")
    steps = [{"name": "said", "prompt": "[[say ../{{ name }}.png]]"}, {"images": images}]
    project.run(input="data/in.jsonl", steps=steps, run=TOLERANT)
    assert project.column("name") == ["data/a"]
    project.run(input={"path": "data/in.jsonl", "image_folder": "."})
    assert project.column("name") == ["secret", "data/a"]


def test_the_job_may_name_an_image_anywhere(project, submitted):
    logo = save(project, "elsewhere/logo.png", 3)
    project.input([{"image": None}], "data/in.jsonl")
    project.run(input="data/in.jsonl", images=[str(logo), "image or 'elsewhere/logo.png'"])
    assert seen(submitted) == [[[3, 3]]]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"images": "logo.png"}, "images.*: logo.png: there is no such file in .* the job's"),
        ({"images": ["a.png", "torn.png"]}, "images.*: torn.png: the file is damaged"),
        ({"images": "data:text/plain,hello"}, "images.*not a PNG"),
        ({"images": "logo.png", "input": {"repeat": 2}}, "images.*no such file"),
        ({"messages": [{"role": "user", "images": ["logo.png"]}]}, "messages.*no such file"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "image": "logo.png"}]}]},
            "messages.*no such file",
        ),
        ({"output": {"path": "out", "format": "chat", "images": "logo.png"}}, "output.*no such"),
    ],
)
def test_an_unusable_image_that_the_job_spells_out_is_refused(project, submitted, keys, cause):
    save(project, "a.png")
    project.write("torn.png", "Not a picture.")
    project.input([{"prompt": "Describe."}])
    with pytest.raises(pipeline.JobError, match=rf"job.yaml:\d+: {cause}"):
        project.run(**keys)
    assert not submitted


def test_an_image_that_the_job_spells_out_may_lie_beside_only_some_inputs(project, submitted):
    save(project, "data/b/logo.png", 5)
    for folder in "ab":
        project.input([{"prompt": "Describe."}], f"data/{folder}/in.jsonl")
    project.run(input="data/*/in.jsonl", images="logo.png", run=TOLERANT)
    assert seen(submitted) == [[[5, "Describe."]]]
    assert "no such file" in reasons(project)[0]


# Changes


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_changed_image_regenerates_and_a_renamed_one_does_not(project, sampling, is_listed):
    def generated():
        names = sorted(path.name for path in (project.folder / "photos").iterdir())
        if is_listed and names != listed:
            project.input([{"image": f"photos/{name}"} for name in names])
            listed[:] = names
        given = "in.jsonl" if is_listed else "photos"
        return project.generated(**CAPTION | {"input": given}, sampling=sampling)

    listed = []
    first = save(project, "photos/a.png", 1)
    save(project, "photos/b.png", 2)
    assert generated() == 2
    answer = project.column("response")[0]
    save(project, "photos/b.png", 3)
    assert project.status()["rows"]["pending"] == 1
    assert generated() == 1
    first.rename(first.with_name("z.png"))
    assert generated() == 0
    assert project.column("response")[1] == answer


def test_a_missing_image_is_found_once_it_is_there(project):
    save(project, "a.png", 1)
    project.input([{"image": "a.png"}, {"image": "b.png"}])
    project.run(images="image", run=TOLERANT)
    save(project, "b.png", 2)
    assert project.generated() == 1
    assert not project.rejected()


def test_a_moved_project_goes_on(project, submitted):
    save(project, "old/photos/a.png", 1)
    project.write("old/in.jsonl", json.dumps({"image": data_url(2), "path": ""}))
    job = {"model": str(project.folder / "model"), "input": ["photos", "in.jsonl"]}
    job |= {"images": "image", "sampling": SAMPLED, "output": "out.parquet"}
    project.write("old/job.yaml", json.dumps(job))
    project.write("old/photos/b.png", "")
    pipeline.run(project.folder / "old/job.yaml")
    (project.folder / "old").rename(project.folder / "new")
    assert pipeline.run(project.folder / "new/job.yaml")["requests"]["generated"] == 0
    images = pq.read_table(project.folder / "new/out.parquet")["image"].to_pylist()
    assert [image["bytes"] for image in images] == [png(2), png(1)]


def test_a_file_is_hashed_once_until_it_changes(project, monkeypatch):
    hashed = []
    read = known.read_image
    monkeypatch.setattr(known, "read_image", lambda *file: hashed.append(file[1]) or read(*file))
    save(project, "a.png", 1)
    save(project, "b.png", 2)
    project.input([{"image": name, "n": n} for name in ("a.png", "b.png") for n in range(3)])
    steps = [{"name": name, "prompt": name + "{{ n }}", "images": "image"} for name in "xy"]
    project.run(steps=steps)
    project.job(steps=steps[1:])
    assert project.cli("export").exit_code == 0
    save(project, "b.png", 3)
    project.run(steps=steps[:1])
    assert hashed == ["a.png", "b.png", "b.png"]


# Embedded images


def test_parquet_images_are_kept_once_and_pruned(project, submitted):
    save(project, "c.png", 3)
    struct = [{"bytes": png(1), "path": "/home/me/a.png"}, {"bytes": None, "path": "c.png"}]
    write_parquet(project, image=struct, more=[[png(1), png(2)], []])
    project.run(input="in.parquet", images=["image", "more"])
    assert seen(submitted) == [[[1, 1, 2]], [[3]]]
    assert project.column("image")[0] == "a.png"
    assert png(1) not in (project.run_folder / "checkpoint.sqlite").read_bytes()
    assert len(kept_files(project)) == 2

    lost, zeroed = kept_files(project)
    lost.unlink()
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    assert project.generated(prompt="Again.") == 2
    assert not project.rejected()
    write_parquet(project, image=struct, more=[[png(1)], []])
    assert "1 image that no row has" in project.cli("prune", "--yes").output
    assert [file.read_bytes() for file in kept_files(project)] == [png(1)]


def test_a_cell_that_is_no_image_does_not_spoil_its_column(project):
    cells = [{"bytes": png(1), "path": "a.png"}, {"bytes": b"<svg/>", "path": "b.svg"}]
    write_parquet(project, image=cells, n=[1, 2])
    project.run(input="in.parquet", prompt="Hi", images="image", optional=True, output="o.parquet")
    written = pq.read_table(project.folder / "o.parquet").to_pydict()
    assert written["image"][1] == cells[1]
    assert [answer is None for answer in written["response"]] == [False, True]


def test_a_text_step_keeps_its_answers_when_a_later_one_shows_images(project):
    write_parquet(project, image=[{"bytes": png(1), "path": "a.png"}], prompt=["Hi"])
    first = {"name": "text", "sampling": SAMPLED}
    project.run(input="in.parquet", steps=[first])
    assert project.column("image")[0]["bytes"] == base64.b64encode(png(1)).decode()
    assert project.generated(steps=[first, {"images": "image"}]) == 1


def test_generate_takes_images_as_python_holds_them(project, submitted, monkeypatch):
    outside = save(project, "elsewhere/a.png", 3)
    (project.folder / "work").mkdir()
    monkeypatch.chdir(project.folder / "work")
    keys = {"model": str(project.folder / "model"), "images": "image", "quiet": True}
    rows = [{"image": picture(1)}, {"image": outside}, {"image": str(save(project, "b.png"))}]
    result = pipeline.generate(rows, **keys, run=TOLERANT)
    assert len(result) == 2
    assert "under the input's folder" in result.rejected[0]["reason"]
    features = datasets.Features(image=datasets.Image())
    dataset = datasets.Dataset.from_dict({"image": [picture(2), str(outside)]}, features)
    result = pipeline.generate(dataset, **keys, prompt="Again.")
    assert [row["image"].getpixel((0, 0))[0] for row in result] == [2, 3]
    assert [each[0][0] for each in seen(submitted)] == [1, 3, 2, 3]
    pipeline.unload()


CODE = """
import pipeline

def brighter(row):
    answer = yield pipeline.Ask("Dark?", images=row["image"])
    image = row["image"].open().point(lambda level: level + 10)
    yield pipeline.Ask(images=[image, row["image"]])
    return {"before": row["image"], "after": image}
"""


def test_a_python_step_takes_and_gives_images(project, submitted):
    save(project, "photos/a.png", 1)
    project.write("edit.py", CODE)
    steps = [{"python": "edit:brighter", "name": "pair"}, {"images": ["pair.before", "pair.after"]}]
    project.run(input="photos", steps=steps)
    assert seen(submitted) == [[[1, "Dark?"]], [[11, 1]], [[1, 11]]]
    (kept,) = kept_files(project)
    content = kept.read_bytes()
    for spoil in (kept.unlink, lambda: kept.write_bytes(bytes(len(content)))):
        spoil()
        assert project.generated() == 0
        assert kept.read_bytes() == content


def test_a_python_step_reads_an_images_new_name(project):
    project.write("names.py", "def of(row):\n    return row['picture'].name\n")
    steps = [{"python": "names:of", "name": "name"}, {"images": "picture"}]
    for name, generated in ("cat.png", 1), ("dog.png", 0):
        write_parquet(project, picture=[{"bytes": png(1), "path": name}])
        assert project.generated(input="in.parquet", steps=steps) == generated
        assert project.column("name") == [name]


# The engine


def test_a_model_that_has_seen_images_stays_loaded_for_text(project):
    keys = {"model": str(project.folder / "model"), "quiet": True}
    pipeline.generate([{"image": picture(1)}], images="image", **keys)
    pipeline.generate([{"prompt": "Hello"}], **keys)
    pipeline.unload()
    assert len(fakes.read_log(project.log, "load")) == 1


def test_later_steps_hold_the_images_that_they_begin_with(project, submitted):
    save(project, "photos/a.png", 1)
    save(project, "other.png", 2)
    parts = user({"type": "image", "image": "{{ image }}"}, "Is {{ a }} right?")
    steps = [
        {"name": "a", "prompt": "What is it?", "images": "image"},
        {"name": "b", "prompt": "What of {{ a }}?", "images": "image"},
        {"name": "c", "messages": parts},
        {"name": "d", "prompt": "Is it?", "images": ["image", "other.png"]},
        {"name": "e", "prompt": "Is it?", "images": "image"},
    ]
    project.run(input="photos", steps=steps)
    requests = [request for block in submitted for request in block]
    assert [each.reuse and each.reuse.lengths for each in requests] == [
        (0, len("What ")),
        (0,),
        (0, len("Is ")),
        None,  # a length cannot take in only the first of two images at one place
        None,
    ]


def test_rows_with_one_image_are_started_together(project, submitted):
    for shade in range(3):
        save(project, f"{shade}.png", shade)
    project.input([{"image": f"{n % 3}.png", "prompt": f"{n}?"} for n in range(300)])
    project.run(images="image")
    names = [images_of(request.messages)[0].name for block in submitted for request in block]
    assert names == sorted(names)


def test_a_local_model_needs_the_extra(project, monkeypatch):
    settings = []
    start = fakes.FakeEngine.__init__
    monkeypatch.setattr(
        fakes.FakeEngine, "__init__", lambda engine, own: settings.append(own) or start(engine, own)
    )
    save(project, "photos/a.png")
    project.run(**CAPTION)
    assert settings[0].seeing == settings[0].models
    monkeypatch.setattr("pipeline.system.extras.find_spec", lambda module: None)
    with pytest.raises(pipeline.JobError, match=r"`images` extra. Run: .*\[images\]"):
        project.run()


def test_a_text_job_imports_no_image_library(project):
    save(project, "docs/figure.png")
    project.write("docs/notes.md", "Tides.")
    project.job(input="docs", prompt="{{ text }}")
    program = "import pipeline, sys; pipeline.run(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, str(project.file)]
    modules = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert "pipeline.steps.generate" in modules
    assert not {"PIL", "mlx_vlm"} & set(modules)
