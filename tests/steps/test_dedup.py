"""`dedup` by embeddings and by runs of words, among rows and against another input."""

import base64
import random
import re
import string
import sys
from dataclasses import replace

import numpy as np
import pytest
import regex

from pipeline import JobError, RunError, store
from pipeline.executor.stored_returns import StoredReturns
from pipeline.runner.walk import Walk
from pipeline.steps.dedup import clusters, cosine, embedding, step, vectors
from pipeline.steps.dedup.index import Passage
from pipeline.steps.dedup.ngrams import words_of
from pipeline.system import embedder
from pipeline.usercode.interpreters import Caller
from tests.fakes import WORDS, read_log

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = {"dedup": "{{ text }}"}
NEAR = TEXT | {"embedding": "./model", "similarity": 0.9}
AGAINST = {"against": {"path": "test.jsonl", "text": "{{ question }}"}}


@pytest.fixture
def fake_embedder(monkeypatch):
    monkeypatch.setattr(embedding, "EMBEDDER", "tests.fakes:embed")


def rows(project, texts, references=()):
    project.input({"id": n, "text": str(text)} for n, text in enumerate(texts))
    project.input(({"question": str(text)} for text in references), "test.jsonl")


def reasons(project):
    return {int(line["id"]): line["reason"] for line in project.rejected()}


def first_of_each(points, threshold):
    unit, kept = points / np.linalg.norm(points, axis=1, keepdims=True), []
    for number, vector in enumerate(unit):
        if all(unit[other] @ vector < threshold for other in kept):
            kept.append(number)
    return kept


def test_a_row_is_compared_with_kept_rows_only_and_nothing_is_embedded_twice(
    project, fake_embedder
):
    rows(project, [[10, 0], [10, 4], [10, 8], [20, 0]])
    project.run(steps=[NEAR])
    assert project.column("id") == [0, 2]
    assert reasons(project) == {
        1: "duplicate of 0 (similarity 0.93)",
        3: "duplicate of 0 (similarity 1.00)",
    }
    project.run(steps=[NEAR | {"similarity": 1}])
    assert project.column("id") == [0, 1, 2] and len(read_log(project.log, "embed")) == 4
    assert "no longer uses 0 of" in project.cli("prune", "--yes").stdout
    assert project.cli("run", "--redo", "dedup").exit_code == 0
    assert len(read_log(project.log, "embed")) == 8


def test_no_block_page_or_interruption_changes_what_is_kept(project, fake_embedder, monkeypatch):
    points = np.random.default_rng(0).normal(size=(150, 4))
    rows(project, points.tolist())
    found, save = [], Walk._record
    for block, page, every in (256, 8192, 999), (7, 5, 999), (16, 3, 40):
        monkeypatch.setattr(step, "_BLOCK", block)
        monkeypatch.setattr(vectors, "PAGE", page)

        def record(walk, item, every=every, ended=[]):  # noqa: B006
            ended.append(item)
            if len(ended) % every == 0:
                raise RunError("cut short")
            save(walk, item)

        monkeypatch.setattr(Walk, "_record", record)
        project.job(steps=[NEAR | {"name": f"block{block}"}])
        runs = 1
        while project.cli("run").exit_code:
            runs += 1
        assert (runs > 1) == (every < len(points))
        assert project.column("id") == first_of_each(points, 0.9)
        found.append(reasons(project))
    assert found[0] == found[1] == found[2]


@pytest.fixture
def small_index(monkeypatch):
    monkeypatch.setattr(vectors, "PAGE", 16)
    monkeypatch.setattr(vectors, "INDEXED_FROM", 64)
    monkeypatch.setattr(clusters, "CLUSTER_SIZE", 16)
    monkeypatch.setattr(clusters, "_SAMPLE_EVERY", 1)


def twins(count):
    """Points, and then a twin of each."""
    dice = np.random.default_rng(0)
    points = dice.normal(size=(count, 32))
    points = np.concatenate([points, points + 0.25 * dice.normal(size=points.shape)])
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


def claim_all(index, points, block, start=0):
    passages = [Passage(n.to_bytes(2), str(n), "", each[None]) for n, each in enumerate(points)]
    found = []
    for first in range(start, len(points), block):
        index.look_ahead(passages[first : first + block])
        found += map(index.claim, passages[first : first + block])
    return found


def test_the_index_misses_the_same_rows_whatever_the_block_or_the_stop(small_index, monkeypatch):
    monkeypatch.setattr(clusters, "PROBES", 1)
    points = twins(240)
    with store.scratch() as checkpoint:
        index = cosine.CosineIndex(checkpoint, "step", 0.9, "model")
        straight = claim_all(index, points, 256)
        assert claim_all(index, points, 1) == straight  # as in a second pass
    assert 10 < straight[240:].count(None) < 100
    for stop, resumed_at in (100, 50), (300, 130), (400, 390):
        with store.scratch() as checkpoint:
            claim_all(cosine.CosineIndex(checkpoint, "step", 0.9, "model"), points[:stop], 7)
            index = cosine.CosineIndex(checkpoint, "step", 0.9, "model")
            assert claim_all(index, points, 40, resumed_at) == straight[resumed_at:]


@pytest.mark.parametrize("keys", [{}, AGAINST])
def test_the_index_finds_what_is_in_its_clusters(project, fake_embedder, small_index, keys):
    points = twins(150).tolist()
    rows(project, points, points[:150])
    project.run(steps=[NEAR | keys])
    originals = {number: int(re.search(r"\d+", why)[0]) for number, why in reasons(project).items()}
    if keys:
        assert originals == {number: number % 150 + 1 for number in range(300)}
    else:
        assert originals == {number: number - 150 for number in range(150, 300)}


def test_a_run_that_comes_to_need_faiss_says_how_to_install_it(
    project, fake_embedder, small_index, monkeypatch
):
    monkeypatch.setitem(sys.modules, "faiss", None)
    rows(project, twins(70).tolist())
    with pytest.raises(JobError, match="needs the `embeddings` extra"):
        project.run(steps=[NEAR])


def test_waiting_rows_share_a_call_of_the_model(project, fake_embedder, monkeypatch):
    calls = []
    call = Caller.call
    monkeypatch.setattr(Caller, "call", lambda *given: calls.append(given[1]) or call(*given))
    monkeypatch.setattr("pipeline.executor.python.EMBEDDED_CHARACTERS", 200)
    rows(project, [f"text {number:04}" for number in range(100)])
    assert project.run(steps=[NEAR])["rows"]["kept"] == 100
    assert len(calls) < 25 and max(len(each.texts) for each in calls) <= 21


def test_embeddings_as_an_earlier_release_stored_them_are_used(project, fake_embedder, monkeypatch):
    save = StoredReturns.save

    def save_as_one_string(returns, call, result):
        data = b"".join(map(base64.b64decode, result.value))
        save(returns, call, replace(result, value=base64.b64encode(data).decode()))

    monkeypatch.setattr(StoredReturns, "save", save_as_one_string)
    rows(project, [[0, 0, 1], [1, 9, 0]], [[1, 0, 0], [0, 1, 0]])
    project.run(steps=[NEAR | AGAINST | {"similarity": 1}])
    project.run(steps=[NEAR | AGAINST])
    assert reasons(project) == {1: "duplicate of test.jsonl:2 (similarity 0.99)"}
    assert len(read_log(project.log, "embed")) == 4


def test_the_windows_of_long_texts_are_stored_and_the_worst_match_decides(tmp_path):
    axes = np.eye(3, dtype=np.float32)
    texts = [axes[[0] * 9 + [1]], axes[[0] * 9 + [2]], axes[[0]], axes[[0] * 8 + [1]]]
    found = []
    with store.locked(tmp_path), store.writing(tmp_path) as checkpoint:
        for number, windows in enumerate(texts):
            index = cosine.CosineIndex(checkpoint, "step", 0.9, "model")
            found.append(index.claim(Passage(bytes([number]), str(number), "text", windows)))
    assert found == [None, None, None, "duplicate of 0 (similarity 1.00)"]


def test_embedded_references_stand_in_for_earlier_rows(project, fake_embedder, monkeypatch):
    monkeypatch.setattr(embedding, "_REFERENCES", 2)
    references = [[1, 0, 0], [-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 1, 0]]
    rows(project, [[0, 0, 1], [0, 0, 2], [1, 9, 0], [9, 1, 0]], references)
    project.run(steps=[NEAR | AGAINST])
    assert reasons(project) == {
        2: "duplicate of test.jsonl:5 (similarity 0.99)",
        3: "duplicate of test.jsonl:1 (similarity 0.99)",
    }
    assert len(read_log(project.log, "embed")) == 9


def test_a_model_that_fails_stops_the_run_and_fails_no_row(project, fake_embedder, monkeypatch):
    rows(project, ["fine", "[[raise]]"])
    with pytest.raises(RunError, match=r"steps\.0\.embedding: .*the download broke off"):
        project.run(steps=[NEAR])
    monkeypatch.setenv("FAKE_MENDED", "1")
    assert project.run()["rows"]["kept"] == 2


def test_the_report_has_the_pairs_nearest_the_threshold(project, fake_embedder):
    axes, texts = np.eye(40), []
    for number in range(20):
        near = 0.805 + number / 100
        texts += [axes[number], near * axes[number] + (1 - near**2) ** 0.5 * axes[20 + number]]
    rows(project, [each.round(6).tolist() for each in texts])
    project.run(steps=[NEAR])
    page = (project.run_folder / "report.html").read_text()
    shown = re.findall(r"<td>(0\.\d{4})\n", page)
    assert shown == [f"{0.955 - number / 100:.4f}" for number in range(12)]
    assert page.index("Just dropped") < page.index("0.9050\n") < page.index("Just kept")
    assert "<b>10</b> dedup: duplicate of" in page


def test_the_report_says_how_varied_a_column_is(project):
    rows(project, [f"What is the <b>{word}</b>?" for word in WORDS[:10]])
    project.run(steps=[TEXT | {"similarity": 0.75}])
    page = (project.run_folder / "report.html").read_text()
    assert re.search(r"“what is the” 100%\s*<td>55%", page) and "<b>b" not in page
    assert "Just kept" in page and "Just dropped" not in page


def test_a_planted_text_is_found_however_it_is_dressed(project):
    rng = random.Random(0)
    tests = [rng.choices(WORDS, k=rng.choice([5, 13, 30])) for _ in range(40)]

    def dressed(words):
        before, after = (rng.choices(WORDS, k=rng.randrange(9)) for _ in range(2))
        cased = (rng.choice([str.upper, str.title, str])(word) for word in before + words + after)
        return "".join(word + rng.choice([" ", "\n", ", ", "-", '": "', "… "]) for word in cased)

    planted = [dressed(words[-13:]) for words in tests]
    clean = [dressed(["x", *words[-13:][1:], "x"]) for words in tests]
    rows(project, planted + clean + clean, [" ".join(words) + "?" for words in tests])
    project.run(steps=[TEXT | AGAINST | {"ngram": 13}], output="out/rows")
    assert reasons(project) == {
        number: f"shares words with test.jsonl:{number + 1}: {' '.join(words[-13:])!r}"
        for number, words in enumerate(tests)
    }
    card = (project.folder / "out/rows/README.md").read_text()
    assert "| dedup | 40 texts of test.jsonl | a shared run of 13 words | 40 |" in card


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Janet\u2019s $80,000 house.", "JANETS 80000 house"),
        ("of\ufb01ce co\u00adoperation", "office cooperation"),
        ("cafe\u0301 Stra\u00dfe", "caf\u00e9 STRASSE"),
        ("今日は、晴れ", "今 日 は 晴 れ"),
        (f"a{string.punctuation}b", "a b"),
    ],
)
def test_words_ignore_case_and_punctuation(one, other):
    assert words_of(one) == other.casefold().split()


@pytest.mark.parametrize(
    "text",
    [
        "แม่น้ำสายนี้ไหลผ่านตลาดเก่าก่อนจะลงสู่ทะเลทางทิศใต้ของเมือง",
        "ແມ່ນ້ຳສາຍນີ້ໄຫຼຜ່ານຕະຫຼາດເກົ່າກ່ອນລົງສູ່ທະເລທາງທິດໃຕ້",
        "ទន្លេនេះហូរកាត់ផ្សារចាស់មុនពេលចូលទៅក្នុងសមុទ្រខាងត្បូង",
        "ဤမြစ်သည်ဈေးဟောင်းကိုဖြတ်၍တောင်ဘက်ပင်လယ်ထဲသို့စီးဝင်သည်ဟုဆိုကြသည်",
        "ཆུ་བོ་འདི་ཁྲོམ་རྙིང་པ་བརྒྱུད་ནས་ལྷོ་ཕྱོགས་རྒྱ་མཚོར་འབབ་",
    ],
)
@pytest.mark.parametrize("size", [8, 50])
def test_a_script_with_no_spaces_is_matched_by_about_as_many_words(project, text, size):
    letters = regex.findall(r"\X", text)
    opening, ending = "".join(letters[:12]), "".join(letters[-12:])
    rows(project, [ending + text + opening, ending + opening], [text])
    project.run(steps=[TEXT | AGAINST | {"ngram": size}])
    assert project.column("id") == [1]


def test_a_reference_is_found_without_its_marks(project):
    rows(project, ["so add 13 to 250", "so add 1 3 to 2 50", "add 1 to 2"], ["Add 1/3 to $2.50."])
    project.run(steps=[TEXT | AGAINST | {"ngram": 13}])
    assert project.column("id") == [2]


def test_among_rows_a_short_text_matches_only_itself(project):
    rows(project, ["a b", "a b c d", "A, b!", "x b c d", "x b c", "", "..."])
    project.run(steps=[TEXT | {"ngram": 3}])
    assert project.column("id") == [0, 1, 4, 5, 6]


@pytest.mark.parametrize(("keys", "kept"), [({}, [1, 2, 3]), ({"similarity": 0.7}, [2, 3])])
def test_an_edit_to_the_references_is_taken_in(project, keys, kept):
    texts = ["the tide is high at noon", "The tide is high at noon now", "low", "low"]
    rows(project, texts, ["unrelated"])
    assert project.run(steps=[TEXT | AGAINST | keys])["rows"]["kept"] == 4
    project.input([{"question": ""}, {"question": texts[0]}], "test.jsonl")
    project.run()
    assert project.column("id") == kept and "test.jsonl:2" in reasons(project)[0]


@pytest.mark.parametrize(
    ("keys", "lines", "gist"),
    [
        (AGAINST, ['{"question": "a"}', "{"], r"against: test\.jsonl:2: "),
        (AGAINST, ['{"problem": "a"}'], r"against\.text: test\.jsonl:1: .*question.*has problem"),
        (AGAINST, ['{"question": " "}'], "empty for every row"),
        ({"against": {"path": "test.jsonl", "text": "question"}}, [], "same for every row"),
        ({"dedup": "{text}"}, [], 'write "{{ text }}"'),
        ({"against": {"path": "test.jsonl", "text": "{q} {{ a }}"}}, ['{"q": 1, "a": 2}'], "{q}"),
        ({"against": {"path": "none.jsonl", "text": "{{ a }}"}}, [], r"none\.jsonl"),
        ({"embedding": "./model"}, [], "needs similarity"),
        ({"ngram": 5, "similarity": 0.5}, [], "only one of ngram and similarity"),
    ],
)
def test_a_check_that_could_not_work_is_refused(project, keys, lines, gist):
    rows(project, ["a"])
    project.write("test.jsonl", "\n".join(lines))
    with pytest.raises(JobError, match=gist):
        project.run(steps=[TEXT | keys])


@pytest.mark.parametrize("name", ["test.csv", "test.txt"])
def test_advice_on_the_references_names_their_own_key(project, name):
    rows(project, ["a"])
    (project.folder / name).write_text("text\nZürich\n", "cp1252")
    with pytest.raises(JobError, match=f"against: {name}.*not valid UTF-8.*`against: {{path"):
        project.run(steps=[TEXT | {"against": {"path": name, "text": "{{ text }}"}}])


def test_a_real_model_tells_a_paraphrase_from_another_question_past_its_window_too(project):
    texts = ["How do I reset my password?", "Why is the sky blue?", "How can I reset my password?"]
    passage = "The harbour town grew around its fishing fleet and its weekly market. " * 60
    long = [passage + f"{question} " * 30 for question in texts]
    rows(project, texts + long)
    project.run(steps=[NEAR | {"embedding": "all-MiniLM-L6-v2"}])
    assert project.column("text") == texts[:2] + long[:2]


def test_a_real_embedding_has_the_same_bits_in_any_company():
    dice = random.Random(0)
    texts = [" ".join(dice.choices(WORDS, k=length)) for length in [0, 3, 4, 9, 10, 11, 40] * 3]
    model = {"name": MINILM, "revision": None, "trust_remote_code": False}
    together = embedder.embed(model | {"texts": texts})
    assert embedder.embed(model | {"texts": texts[::-2]}) == together[::-2]
    assert embedder.embed(model | {"texts": texts[4:5]}) == together[4:5]
    plain = embedder._load(MINILM, None, False).encode(texts, normalize_embeddings=True)
    ours = [np.frombuffer(base64.b64decode(each), np.float32) for each in together]
    assert np.allclose(ours, plain, atol=1e-5)


def test_a_model_whose_texts_affect_each_other_is_not_batched():
    model = embedder._load(MINILM, None, False)

    def leak(module, given, features):
        features["sentence_embedding"] += 1e-4 * features["sentence_embedding"].mean(dim=0)

    with model.register_forward_hook(leak):
        assert not embedder._can_batch.__wrapped__(model)


def test_the_model_stays_off_a_macs_gpu(monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    model = embedder._load.__wrapped__(MINILM, None, False)
    assert model.device.type == "cpu"
