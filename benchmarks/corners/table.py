"""Every corner, with its peer.

The `filter` corners and `read-jsonl` set our simplest run beside scripts, which shows what any row
costs. A step, a table's reader or an output stands beside such a run, which shows its own cost.
The model is real where loading it is the point, and elsewhere it is the tests' fake engine.
"""

from typing import Any, NamedTuple, get_args

from benchmarks import duplicates
from benchmarks.corners import inputs
from benchmarks.corners.programs import PIPELINE, Program, call, command
from benchmarks.corners.scripts import MAX_TOKENS
from benchmarks.harness import SMOL
from pipeline.cli import COMMANDS
from pipeline.documents.formats import READERS
from pipeline.inputs.files import _FORMATS
from pipeline.job.input import SOURCES
from pipeline.job.output import Format
from pipeline.job.steps import KINDS, GenerateSpec
from pipeline.records import Model
from pipeline.system import hub
from tests.fakes import fake_model
from tests.helpers import scratch
from tests.servers.mock import MockServer


class Sizes(NamedTuple):
    """Of the two inputs. Where one is 0, it is not timed."""

    small: int
    large: int
    unit: str = "rows"


ROWS = Sizes(4, 30_000)
ANSWERS = Sizes(4, 10_000)
SMALL_ONLY = Sizes(4, 0)


class Corner(NamedTuple):
    ours: Program
    peer: Program
    sizes: Sizes = ROWS


def uncovered() -> list[str]:
    """The corners that the product calls for, and that the table lacks."""
    readers = {*_FORMATS.values(), *READERS.values(), "image", *SOURCES} - {"path"}
    wanted = [
        *COMMANDS,
        *(f"step-{kind}" for kind in [GenerateSpec.kind, *KINDS]),
        *(f"read-{reader}" for reader in sorted(readers)),
        *(f"write-{output}" for output in get_args(Format)),
        "python-generate",
    ]
    return [name for name in wanted if name not in CORNERS]


def run(label: str, job: dict[str, Any], source: inputs.Writer = inputs.jsonl) -> Program:
    return command(label, "run job.yaml", job, source)


def steps(label: str, *specs: dict[str, Any], source: inputs.Writer = inputs.jsonl) -> Program:
    """A run with no model."""
    return run(label, {"steps": specs}, source)


def asks(label: str, **keys: Any) -> Program:
    """A run of one generating step, on the fake engine."""
    return run(label, ASK | keys)


def real(label: str, words: str, **keys: Any) -> Program:
    return command(label, words, ASK | {"model": MODEL} | keys, has_real_engine=True)


def afterwards(label: str, words: str, *between: list[str]) -> Program:
    """A command on a job that has been run."""
    return command(label, words, ASK, after=[RUN, *between])


def script(
    label: str, function: str, *arguments: str, source: inputs.Writer = inputs.jsonl
) -> Program:
    return Program(label, call(function, *arguments), source)


def reads(label: str, source: inputs.Writer) -> Corner:
    return Corner(steps(label, KEEP, source=source), steps("The same from JSONL", KEEP))


def extracts(label: str, source: inputs.Writer, peer: str, function: str, sizes: Sizes) -> Corner:
    ours = steps(label, KEEP_ALL, source=source)
    return Corner(ours, script(peer, function, source=source), sizes)


def writes(label: str, output: object) -> Corner:
    return Corner(run(label, {"steps": [KEEP], "output": output}), steps("To JSONL", KEEP))


MODEL = SMOL.format("135M")
MODEL_FOLDER = str(hub.folder(Model(MODEL)))
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
FAKE = fake_model(scratch())
SERVER = MockServer()
CONCURRENCY = 8

RUN = [*PIPELINE, "run", "job.yaml"]
PROMPT = "Say something on {{ text }}"
ASK = {"model": FAKE, "prompt": PROMPT, "sampling": {"max_tokens": MAX_TOKENS}}
SAMPLES = ASK["sampling"] | {"n": 4, "temperature": 1}
KEEP = {"keep": "text | length > 3"}
KEEP_ALL = {"keep": "true"}
EXPLODE = {"name": "part", "explode": "parts"}
SCHEMA = {"type": "object", "properties": {"true": {"type": "boolean"}}, "required": ["true"]}
LABELS = ["yes", "no", "maybe"]
CHAT = {"path": "out", "format": "chat", "keep_truncated": True}
PAIRS = {"path": "out", "format": "preference", "score": "response | length"}
SHOWS = ASK | {"prompt": "Describe this.", "images": "image"}

FOUR_ROWS = real("`run`", "run job.yaml")
CHECK = real("`check`", "check job.yaml")
LOAD = script("`mlx_lm.load`", "load", "load", MODEL_FOLDER)
VERSION = command("`--version`", "--version", {})
SCHEMA_COMMAND = command("`schema`", "schema", {})
FILTER = steps("A filter", KEEP)
PROMPTED = asks("One prompt")
SAMPLED = asks("`n: 4`", sampling=SAMPLES)
EXPLODED = steps("`explode` alone", EXPLODE, source=inputs.in_fours)
CHOICES = asks("`choices`", choices=LABELS)
TWO_STEPS = [{"name": "first", "prompt": PROMPT}, {"prompt": "{{ first }}"}]
TWO_PROMPTS = run("Two prompts", {"model": FAKE, "steps": TWO_STEPS})
FIRST_RUN = asks("The job's first run")
EXPORT = afterwards("`export`", "export job.yaml")
STATUS = afterwards("`status`", "status job.yaml")
SOME_ANSWERS = Sizes(4, 4_000)
PHOTOS = Sizes(1, 60, "photos")

COMMAND_CORNERS = {
    "run": Corner(FOUR_ROWS, LOAD, SMALL_ONLY),
    "run-torchless": Corner(
        FOUR_ROWS,
        script("`mlx_lm.load`, with no torch", "load", "load", MODEL_FOLDER, "torch"),
        SMALL_ONLY,
    ),
    "run-schema": Corner(real("With a schema", "run job.yaml", schema=SCHEMA), LOAD, SMALL_ONLY),
    "run-chat": Corner(real("With a `chat` output", "run job.yaml", output=CHAT), LOAD, SMALL_ONLY),
    "run-large": Corner(
        FOUR_ROWS,
        script("mlx-lm's `batch_generate`", "generate_with_mlx_lm", MODEL_FOLDER),
        Sizes(0, 32),
    ),
    "check": Corner(CHECK, FOUR_ROWS, SMALL_ONLY),
    "check-tokenizer": Corner(
        CHECK,
        script("`load_tokenizer`, with no torch", "load", "load_tokenizer", MODEL_FOLDER, "torch"),
        SMALL_ONLY,
    ),
    "check-large": Corner(CHECK, FILTER, Sizes(0, 100_000)),
    "preview": Corner(
        real("`preview`", "preview job.yaml"), real("`run --limit 4`", "run job.yaml --limit 4")
    ),
    "bench": Corner(real("`bench`", "bench job.yaml"), FOUR_ROWS, SMALL_ONLY),
    "cache": Corner(
        Program(
            "`cache`",
            call("cache_prompt", "pipeline", "cache", "--model", MODEL_FOLDER),
            has_real_engine=True,
        ),
        script(
            "`mlx_lm.cache_prompt`",
            "cache_prompt",
            "mlx_lm",
            "cache_prompt",
            "--model",
            MODEL_FOLDER,
        ),
        Sizes(1, 8, "sentences"),
    ),
    "compare": Corner(
        command(
            "`compare`, two variants",
            "compare job.yaml --vary system=One --vary system=Two",
            ASK | {"choices": LABELS, "gold": "'yes'"},
        ),
        TWO_PROMPTS,
        ANSWERS,
    ),
    "run-again": Corner(afterwards("`run`, when finished", "run job.yaml"), EXPORT, ANSWERS),
    "run-edited": Corner(
        afterwards("`run`, after an edit", "run job.yaml --set accept=response"), FIRST_RUN, ANSWERS
    ),
    "run-verdicts": Corner(
        afterwards("`run`, with a verdict on each row", "run job.yaml", call("give_verdicts")),
        FIRST_RUN,
        ANSWERS,
    ),
    "status": Corner(STATUS, SCHEMA_COMMAND, ANSWERS),
    "export": Corner(EXPORT, FILTER, ANSWERS),
    "report": Corner(afterwards("`report`", "report job.yaml"), FILTER, ANSWERS),
    "prune": Corner(
        afterwards("`prune`, after an edit", "prune job.yaml --yes --set system=New"),
        FIRST_RUN,
        ANSWERS,
    ),
    "review": Corner(
        Program("`review`, to its first row", call("review"), job=ASK, after=[RUN]), STATUS, ANSWERS
    ),
    "review-sorted": Corner(
        Program("`review`, all rows sorted", call("review", "response"), job=ASK, after=[RUN]),
        EXPORT,
        ANSWERS,
    ),
    "schedule": Corner(
        real("`schedule add`", "schedule add job.yaml --at 23:00 --scheduler cron --print"),
        CHECK,
        SMALL_ONLY,
    ),
    "init": Corner(command("`init`", "init demo", {}), SCHEMA_COMMAND, SMALL_ONLY),
    "schema": Corner(
        SCHEMA_COMMAND,
        Program(
            "A pydantic class's schema",
            ["-c", "from pydantic import *; create_model('Job', input=str).model_json_schema()"],
        ),
        SMALL_ONLY,
    ),
    "completion": Corner(command("`completion`", "completion zsh", {}), VERSION, SMALL_ONLY),
    "python-generate": Corner(
        Program("`pipeline.generate`", call("call_generate"), job=ASK), asks("`run`"), ANSWERS
    ),
    "python-run": Corner(
        Program("`pipeline.run`", ["-c", "import pipeline; pipeline.run('job.yaml')"], job=ASK),
        asks("`run`"),
        ANSWERS,
    ),
}

FILTER_CORNERS = {
    "filter-datasets": Corner(FILTER, script("`datasets`", "filter_with_datasets")),
    "filter-pyarrow": Corner(
        run("Parquet to parquet", {"steps": [KEEP], "output": "out.parquet"}, inputs.parquet),
        script("pyarrow", "filter_with_pyarrow", source=inputs.parquet),
    ),
}

STEP_CORNERS = {
    "step-keep": Corner(FILTER, steps("A step that is skipped", KEEP | {"when": "false"})),
    "step-set": Corner(steps("`set`", {"name": "loud", "set": "text | upper"}), FILTER),
    "step-python": Corner(
        steps("`python`", {"name": "words", "python": "functions:count_words"}), FILTER
    ),
    "step-join": Corner(
        steps("`join`", {"name": "other", "join": "in.jsonl", "key": "number"}), FILTER
    ),
    "step-cap": Corner(steps("`cap`", {"cap": 3, "by": "number // 4"}), FILTER),
    "step-measure": Corner(
        steps("`measure`", {"name": "size", "measure": "text | length", "by": "number % 5"}), FILTER
    ),
    "step-while": Corner(
        steps("`while`, one round", {"while": "true", "rounds": 1, "steps": [KEEP]}), FILTER
    ),
    "step-dedup": Corner(steps("`dedup`", {"dedup": "{{ text }}"}), FILTER),
    "step-similarity": Corner(
        steps("By `similarity`", {"dedup": "{{ text }}", "similarity": 0.8}), FILTER
    ),
    "step-ngram": Corner(steps("By `ngram`", {"dedup": "{{ text }}", "ngram": 8}), FILTER),
    "step-embedding": Corner(
        steps(
            "By `embedding`",
            {"dedup": "{{ text }}", "embedding": EMBEDDER, "similarity": 0.9},
            source=inputs.csv,
        ),
        Program("sentence-transformers", ["-c", duplicates.SCRIPT, "in.csv", EMBEDDER], inputs.csv),
        Sizes(4, 1_000),
    ),
    "step-explode": Corner(steps("`explode`", EXPLODE, source=inputs.in_fours), FILTER),
    "step-chunk": Corner(
        steps("`chunk`", {"name": "part", "chunk": "text", "size": 120}, source=inputs.in_fours),
        EXPLODED,
    ),
    "step-best": Corner(
        steps("`best`", EXPLODE, {"best": "part | length"}, source=inputs.in_fours), EXPLODED
    ),
    "step-vote": Corner(
        steps("`vote`", EXPLODE, {"vote": "part | length % 2"}, source=inputs.in_fours), EXPLODED
    ),
    "step-collect": Corner(
        steps("`collect`", EXPLODE, {"name": "all", "collect": "part"}, source=inputs.in_fours),
        EXPLODED,
    ),
    "step-by": Corner(steps("`best` with `by`", {"best": "number", "by": "number // 4"}), FILTER),
}

GENERATING_CORNERS = {
    "step-generate": Corner(PROMPTED, FILTER, ANSWERS),
    "step-schema": Corner(asks("`schema`", schema=SCHEMA), PROMPTED, ANSWERS),
    "step-choices": Corner(CHOICES, PROMPTED, ANSWERS),
    "step-regex": Corner(asks("`regex`", regex="[a-z]{5}"), PROMPTED, ANSWERS),
    "step-probabilities": Corner(
        asks("`probabilities`", choices=LABELS, probabilities=True), CHOICES, ANSWERS
    ),
    "step-likelihood": Corner(asks("`likelihood`", likelihood="{{ text }}"), PROMPTED, ANSWERS),
    "step-gold": Corner(asks("`gold`", choices=LABELS, gold="'yes'"), CHOICES, ANSWERS),
    "step-target": Corner(
        asks("`target` by value", target={"rows": 10**6, "by": "number % 5"}), PROMPTED, ANSWERS
    ),
    "step-turns": Corner(
        run("Two `turns`", {"model": FAKE, "turns": [PROMPT, "Go on."]}), TWO_PROMPTS, SOME_ANSWERS
    ),
    "step-tools": Corner(
        asks("One call of a tool", tools="functions:look_up", tool_choice="required"),
        TWO_PROMPTS,
        SOME_ANSWERS,
    ),
    "step-ask": Corner(
        run("`Ask`", {"model": FAKE, "steps": [{"name": "said", "python": "functions:ask"}]}),
        PROMPTED,
        SOME_ANSWERS,
    ),
    "step-images": Corner(
        run("`images`", SHOWS, inputs.photos),
        script("Pillow's decoding", "decode_photos", source=inputs.photos),
        PHOTOS,
    ),
    "step-server": Corner(
        asks("On a server", model=SERVER.model | {"concurrency": CONCURRENCY}),
        script("httpx2 in threads", "ask_server", SERVER.model["url"], str(CONCURRENCY)),
        Sizes(4, 2_000),
    ),
}

READER_CORNERS = {
    "read-jsonl": Corner(FILTER, script("A Python loop", "filter_in_loop")),
    "read-gzip": reads("`.jsonl.gz`", inputs.compressed),
    "read-json": reads("`.json`", inputs.json_list),
    "read-csv": reads("`.csv`", inputs.csv),
    "read-arrow": reads("`.parquet`", inputs.parquet),
    "read-dataset": reads("A saved dataset", inputs.saved_dataset),
    "read-grid": reads("A grid", inputs.grid),
    "read-shuffled": reads("With `shuffle`", inputs.shuffled),
    "read-requests": Corner(
        run("Batch requests", {"model": FAKE}, inputs.batch_requests), PROMPTED, ANSWERS
    ),
    "read-text": extracts(
        "`.txt`", inputs.text_files, "A Python loop", "read_texts", Sizes(4, 10_000, "files")
    ),
    "read-workbook": extracts("`.xlsx`", inputs.workbook, "openpyxl", "read_workbook", ROWS),
    "read-pdf": extracts("`.pdf`", inputs.pdf, "pdfium's text", "read_pdf", Sizes(1, 200, "pages")),
    "read-scan": extracts(
        "A scan's images", inputs.scan, "pdfium's rendering", "render_pdf", Sizes(1, 30, "pages")
    ),
    "read-word": extracts(
        "`.docx`", inputs.word, "python-docx", "read_word", Sizes(1, 2_000, "pages")
    ),
    "read-slides": extracts(
        "`.pptx`", inputs.slides, "python-pptx", "read_slides", Sizes(1, 1_000, "slides")
    ),
    "read-web": extracts(
        "`.html`", inputs.web_pages, "markdownify", "read_web_pages", Sizes(1, 300, "files")
    ),
    "read-image": extracts(
        "`.jpg`", inputs.photos, "Hashing each", "hash_photos", Sizes(1, 500, "photos")
    ),
}

OUTPUT_CORNERS = {
    "write-jsonl": writes("A folder with splits", {"path": "out", "split": {"test": 0.1}}),
    "write-parquet": writes("`.parquet`", "out.parquet"),
    "write-csv": writes("`.csv`", "out.csv"),
    "write-several": writes(
        "Two, each with a `where`",
        [{"path": f"{rest}.jsonl", "where": f"number % 2 == {rest}"} for rest in (0, 1)],
    ),
    "write-chat": Corner(asks("`chat`", model=MODEL, output=CHAT), asks("To JSONL"), ANSWERS),
    "write-preference": Corner(
        asks("`preference`", model=MODEL, sampling=SAMPLES, output=PAIRS), SAMPLED, SOME_ANSWERS
    ),
    "write-openai-batch": Corner(
        asks("`openai-batch`", output={"path": "out.jsonl", "format": "openai-batch"}),
        asks("To JSONL"),
        ANSWERS,
    ),
    "write-images": Corner(
        run("A folder with images", {"steps": [KEEP_ALL], "output": "out"}, inputs.photos),
        script("Pillow's copies", "copy_photos", source=inputs.photos),
        PHOTOS,
    ),
}

CORNERS = (
    COMMAND_CORNERS
    | FILTER_CORNERS
    | STEP_CORNERS
    | GENERATING_CORNERS
    | READER_CORNERS
    | OUTPUT_CORNERS
)
