"""`merge3d eval`: its marks and intervals, and whole runs against real servers."""

import csv
import json
import random
import shutil

import pytest
from PIL import Image

from merge3d.errors import InputError
from merge3d_client.evaluation.intervals import difference, share
from merge3d_client.evaluation.questions import Question, read_questions
from tests.clients.test_clients import run
from tests.support.calls import picture
from tests.support.servers import MERGE3D


def evaluate(server, folder, *flags):
    out = ["--url", server.url, "--out", folder / "r", "--max-tokens", 8]
    code, printed, err = run(server, MERGE3D, "eval", folder, *out, *flags)
    assert code == 0, err
    return printed, list(csv.DictReader((folder / "r.csv").read_text().splitlines()))


def test_it_scores_real_answers(smol, tmp_path):
    (tmp_path / "red").mkdir()
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red/0.png")
    question = {"scene": "red", "question": "What color is this image?"}
    lines = [json.dumps(question | {"accept": words}) for words in (["RED"], ["blue"])]
    (tmp_path / "questions.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    flags = "--methods", "merge3d", "merge3d-plus", "--retentions", 0.5, "--cold-scenes", 0
    printed, rows = evaluate(smol, tmp_path, *flags)
    assert [list(row.values())[:5] for row in rows] == [
        ["uncompressed", "1.0", "1", "0.5", "64"],
        ["merge3d", "0.5", "1", "0.5", "32"],
        ["merge3d-plus", "0.5", "1", "0.5", "32"],
    ]
    assert float(rows[1]["difference low"]) < 0 < float(rows[1]["difference high"])
    assert "| merge3d-plus | 0.5 |" in printed and "measurable: merge3d at 0.5" in printed
    assert Image.open(tmp_path / "r.png").width > 500


def test_agreement_fewer_frames_cold_times_and_resuming(tiny, tmp_path):
    (tmp_path / "hall").mkdir()
    for seed in range(4):
        picture(seed, (259, 28)).save(tmp_path / f"hall/{seed}.png")
    lines = [json.dumps({"scene": "hall", "question": text}) for text in ("What?", "Where?")]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))

    def counts():
        metrics = tiny.metrics()
        return metrics["merge3d_frames_encoded_total"], metrics[
            "merge3d_visual_tokens_before_total"
        ]

    flags, (encoded, _) = ("--methods", "merge3d-plus", "--retentions", 0.5), counts()
    printed, rows = evaluate(tiny, tmp_path, *flags)
    assert [(row["method"], row["visual tokens"]) for row in rows] == [
        *(("uncompressed", "144"), ("merge3d-plus", "72"), ("fewer frames", "72"))
    ]
    assert (rows[0]["agreement"], rows[0]["accuracy"]) == ("1.0", "") and "agreement" in printed
    assert all(float(row["cold first token (s)"]) > 0 for row in rows)
    assert counts()[0] - encoded >= 4 + 4 + 2  # each cold request encoded its own

    log = tmp_path / "r.jsonl"
    assert len([json.loads(line)["answer"] for line in log.read_text().splitlines()]) == 3 * 3
    log.write_bytes(log.read_bytes()[:-20])  # as a kill leaves it
    _, asked = counts()
    again = evaluate(tiny, tmp_path, *flags)[1]
    assert 0 < counts()[1] - asked <= 2 * 144
    assert [row["agreement"] for row in again] == [row["agreement"] for row in rows]
    shutil.copy(tmp_path / "hall/0.png", tmp_path / "hall/4.png")
    assert evaluate(tiny, tmp_path, *flags, "--cold-scenes", 0)[1][0]["visual tokens"] == "180"


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"accept": ["red", "château", 2]}, ["It is RED.", "A Château", "Just 2."], ["12 reds"]),
        (
            {"accept": [3.5], "tolerance": 0.5},
            ["3.9 m", "About three.", "4"],
            ["4.1", "-3.5", "far"],
        ),
        ({"accept": [1200], "tolerance": "10%"}, ["1,300 mm", "In Frame-2, 1100."], ["1.2"]),
        (
            {"choices": ["left", "far left", "behind"], "accept": ["far left"]},
            ["B", "(B) far left", "The answer is B.", "A chair on the far left", "b"],
            ["A", "C. behind", "left", "left or behind", "Because"],
        ),
        ({"choices": ["4", "2"], "accept": ["A"]}, ["A.", "There are 4."], ["B", "2"]),
    ],
)
def test_marks(fields, right, wrong):
    question = Question(scene="s", question="?", **fields)
    assert [answer for answer in right + wrong if question.is_correct(answer)] == right


@pytest.mark.parametrize(
    "fields",
    ['"accept": []', '"accept": ["E"], "choices": ["a", "b"]', '"accept": ["x"], "tolerance": 1'],
)
def test_a_bad_question_line_is_named(tmp_path, fields):
    (tmp_path / "questions.jsonl").write_text(f'\n{{"scene": "s", "question": "?", {fields}}}')
    with pytest.raises(InputError, match=r"line 2: .*accept"):
        read_questions(tmp_path)


def test_intervals_hold_the_truth_where_a_scenes_questions_go_together():
    alone = share([True] * 81 + [False] * 182, list(map(str, range(263))))
    assert alone == pytest.approx((0.308, 0.2553, 0.3662), abs=3e-4)  # Newcombe's example, 1998
    draw, scenes, held = random.Random(0).random, [str(i // 8) for i in range(320)], [0, 0]
    for _ in range(300):
        whole = [ease > draw() for ease in (draw() for _ in range(40)) for _ in range(8)]
        spoiled = [lost for lost in (draw() < 0.2 for _ in range(40)) for _ in range(8)]
        ours = [right and not lost for right, lost in zip(whole, spoiled, strict=True)]
        for i, (got, truth) in enumerate(
            [(share(whole, scenes), 0.5), (difference(ours, whole, scenes), -0.1)]
        ):
            held[i] += got.low <= truth <= got.high
    assert min(held) > 0.9 * 300
