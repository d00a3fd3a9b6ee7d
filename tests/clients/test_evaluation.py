"""`merge3d eval`: its marks and intervals, and whole runs against real servers."""

import csv
import json
import random
import re
import shutil

import pytest
from PIL import Image

from merge3d.errors import InputError
from merge3d_client import Client
from merge3d_client.evaluation import report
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
    assert "| merge3d-plus | 0.5 |" in printed and "No setting is shown to lose" in printed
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
        (
            {"choices": ["sofa", "lamp", "desk", "door"], "accept": ["lamp"]},
            [
                *("<answer>B</answer>", "\\boxed{B}", "\\boxed{\\text{B}}", "Answer: b", "**B**"),
                *("The answer is B because it stands by the bed.", "Option B", "b) lamp"),
                "A. sofa is 2 m away and B. lamp is 1 m away, so the answer is B.",
                *("<think>Maybe A.</think>B", "Not A. It is B.", "The lamp, not the sofa."),
                *("B. lamp\nA is too far.", "The answer is a lamp.", "答案是B", "B lamp"),
            ],
            ["A or B", "B is far, so the answer is C.", "A. sofa B. lamp", "Not the lamp.", "a"],
        ),
        (
            {"accept": [2], "question": "How many chairs are there?"},
            ["Two.", "2.0", "Frame 3 shows 1 table and two red chairs.", "有2把椅子", "2 of them"],
            ["In Frame-2 there are 5 chairs.", "About 2.5", "5 chairs and 2 tables", "Twenty-two"],
        ),
        ({"accept": [2.0]}, ["2"], ["2nd", "20"]),
        ({"accept": [2], "question": "Which frame shows it?"}, ["Frame-2"], ["Frame-12"]),
        ({"accept": [0]}, ["None.", "There are no chairs."], ["No idea."]),
        ({"accept": ["蓝色"]}, ["门是蓝色的。"], ["门是红色的。", "不是蓝色"]),
        (
            {"accept": ["red"]},
            ["Not blue, but red."],
            ["It is not red.", "Red? The answer is tan."],
        ),
        ({"accept": ["no"]}, ["No, it is not."], ["Yes, no doubt.", "I do not know."]),
        (
            {"accept": [2.4], "tolerance": "10%", "question": "How far is it, in metres?"},
            [
                *("In frame 3, they are 2.4 m apart.", "2,4 m", "240 cm", "2.4m"),
                *(
                    "The 3 chairs are 2.5 metres away.",
                    "The one on the left: 2.3",
                    "In frames 1 and 2, 2.4",
                ),
            ],
            ["2.4 cm", "24", "In frame 2, 5 m", "2,400"],
        ),
    ],
)
def test_marks(fields, right, wrong):
    question = Question(**{"scene": "s", "question": "?"} | fields)
    assert [answer for answer in right + wrong if question.is_correct(answer)] == right


@pytest.mark.parametrize(
    "fields",
    ['"accept": []', '"accept": ["E"], "choices": ["a", "b"]', '"accept": ["x"], "tolerance": 1'],
)
def test_a_bad_question_line_is_named(tmp_path, fields):
    (tmp_path / "questions.jsonl").write_text(f'\n{{"scene": "s", "question": "?", {fields}}}')
    with pytest.raises(InputError, match=r"line 2: .*accept"):
        read_questions(tmp_path)


def test_an_unknown_field_is_named_unless_it_is_the_users_own(tmp_path):
    file = tmp_path / "questions.jsonl"
    file.write_text('{"scene": "s", "question": "?", "_id": 7}')
    assert len(read_questions(tmp_path)["s"]) == 1
    file.write_text('{"scene": "s", "question": "?", "ground_truth": "A", "options": ["a"]}')
    with pytest.raises(InputError, match=r"line 1: .*'ground_truth'.*accept, choices"):
        read_questions(tmp_path)


def advice(both, lost, gained, neither):
    """The verdict on questions that both settings got right, and so on."""
    whole = [True] * (both + lost) + [False] * (gained + neither)
    ours = [True] * both + [False] * lost + [True] * gained + [False] * neither
    found = difference(ours, whole, list(map(str, range(len(ours)))))
    row = {"method": "merge3d", "retention": 0.1, "visual tokens": 10, "accuracy": 0.5}
    row |= {"difference": found.value, "difference low": found.low}
    return report.verdict([row | {"visual tokens": 100}, row], len(ours), 0.05)


def test_fewer_questions_never_give_bolder_advice():
    assert "No setting" in advice(5, 2, 0, 3) and "at least 72 questions" in advice(5, 2, 0, 3)
    for counts in [(7, 0, 0, 3), (3, 0, 5, 2), (12, 1, 1, 6), (30, 2, 1, 17), (5, 2, 0, 3)]:
        advised = ["cheapest" in advice(*(times * n for n in counts)) for times in range(1, 60)]
        assert advised == sorted(advised) and not advised[0]
        assert advised[-1] == (counts != (5, 2, 0, 3))
    needed = int(re.search(r"about (\d+) questions", advice(60, 5, 5, 30))[1])
    assert "cheapest" in advice(*(n * (needed // 100 + 1) for n in (60, 5, 5, 30)))


def test_it_asks_about_the_frames_that_the_server_shows(tiny, tmp_path):
    (tmp_path / "hall").mkdir()
    for seed in range(40):
        picture(seed, (259, 14)).save(tmp_path / f"hall/{seed}.png")
    client = Client(tiny.url, tiny.key)
    client.store("examined", tmp_path / "hall")
    lines = [json.dumps({"scene": name, "question": "?"}) for name in ("hall", "scene:examined")]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))

    def tokens(*more):
        flags = "--methods", "merge3d", "--retentions", 1, "--cold-scenes", 0
        return evaluate(tiny, tmp_path, *flags, *more)[1][0]["visual tokens"]

    assert (tokens(), tokens("--frames", 2)) == (str(40 * 18), str(2 * 18))
    client.delete("examined")  # it is still there
    client.store("examined", [tmp_path / "hall/0.png"] * 2)
    assert tokens() == str(21 * 18)
    client.delete("examined")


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
