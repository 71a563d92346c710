"""The files that calibration and `eval` read: plain text, JSON and JSON lines."""

import json
import os
import threading
import tracemalloc

import pytest
import torch
from helpers import assert_refused, assert_same_tensors, cli, edited, read_tensors, run_cli
from interruption import interrupt
from moeq import Error
from moeq._calibration import json_stream, text
from moeq._calibration.text import read_sample, read_windows
from tiny_models import save_tokenizer, write_text

TEMPLATE = (
    "{{ bos_token }} {% if tools %}{{ tools[0].name }} {% endif %}{% for m in messages %}"
    "{{ {'system': 80, 'user': 81, 'assistant': 82}[m.role] }} {{ m.content }} {% endfor %}"
)
CHAT = [{"role": "user", "content": "1 2"}, {"role": "assistant", "content": "3"}]
SHARE_GPT = [{"from": "human", "value": "1 2"}, {"from": "gpt", "value": "3"}]
PARTS = [{"type": "text", "text": "1 "}, {"type": "text", "text": "2"}]
RECORDS = [{"text": "été, [1]\n", "id": 1}, {"text": '"中" \u2028}'}, {"text": "\N{CACTUS}"}]
LINES = [json.dumps(record) for record in RECORDS]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder, start="95", chat_template=TEMPLATE)
    return folder


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def texts_of(path):
    return [passage.text for _, passage in read_sample(path, 64).passages]


@pytest.mark.parametrize("chunk", [1, 7, 4096])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n"),
        ("a.txt", "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)),
        ("a.json", json.dumps(RECORDS)),
        ("a", json.dumps(RECORDS, indent=4)),
        ("a.json", json.dumps([record["text"] for record in RECORDS])),
        ("a.json", "[ ]\n" + "".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("a.ndjson", "\n".join(['{"text": ""}', *LINES, '{"text": null, "url": "x"}'])),
    ],
)
def test_every_layout_gives_the_records_text(tmp_path, monkeypatch, name, content, chunk):
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    (tmp_path / name).write_bytes(content.encode())
    assert texts_of(tmp_path / name) == [record["text"] for record in RECORDS]


@pytest.mark.parametrize("text", ["[1] A footnote", "{a, b} is a set", '"Go," she said', "12"])
def test_plain_text_may_start_like_json(tmp_path, text):
    (tmp_path / "book").write_text(text)
    assert texts_of(tmp_path / "book") == [text]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"content": "1 2", "path": "7"}, [1, 2]),
        ({"sentence": "1 2", "label": 7}, [1, 2]),
        ({"answer": "3", "question": "1 2", "id": "7"}, [1, 2, 3]),
        ({"prompt": "1 2", "completion": " 3"}, [1, 2, 3]),
        ({"output": "3", "input": "2", "instruction": "1"}, [1, 2, 3]),
        ({"instruction": "1", "input": "", "output": "3", "text": "9 1 9 3"}, [9, 1, 9, 3]),
        ({"messages": CHAT, "prompt": "1 2", "text": "9 1 2 9 3"}, [81, 1, 2, 82, 3]),
        (CHAT, [81, 1, 2, 82, 3]),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, [81, 1, 2, 82, 3]),
        ({"conversations": SHARE_GPT, "system": "5"}, [80, 5, 81, 1, 2, 82, 3]),
        ({"messages": [{"role": "user", "content": PARTS}]}, [81, 1, 2]),
        ({"messages": CHAT, "tools": '[{"name": "6"}]'}, [6, 81, 1, 2, 82, 3]),
    ],
)
def test_a_record_gives_its_tokens_after_one_start_token(chatty, tmp_path, record, expected):
    path = write_lines(tmp_path / "data.jsonl", [record])
    assert read_windows(chatty, path, 64, 64).tolist() == [[95, *expected]]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ('{"title": "1", "body": "2"}', r'line 3: found the fields \["title", "body"\]'),
        ('{"text": "1", "content": "2"}', "line 3: found one text in text and another in content"),
        ('{"text": ["1"]}', "line 3: found the fields"),
        ('{"role": "user", "content": "1"}', "line 3: found a message on its own"),
        ('{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "line 3: found the mess"),
        ("17", "line 3: found 17"),
        ("{'text': '1'}", "line 3: found broken JSON"),
        ('{"text": "1', "line 3: found broken JSON"),
        ('{"text": "\\ud83d"}', "line 3: .*surrogate"),
        ('[{"text": "1"}\n{"text": "2"}]', "line 4: found '{', expected , or ]"),
        pytest.param('{"a":' * 10**5, "line 3: .*recursion", id="deep"),
        pytest.param(f'{{"text": "{"1" * 10**6}"}}', "line 3: .* within 600,000", id="long"),
    ],
)
def test_what_is_unclear_is_refused_by_file_and_line(chatty, tmp_path, monkeypatch, bad, words):
    monkeypatch.setattr(json_stream, "_MAX_RECORD_CHARACTERS", 600_000)
    (tmp_path / "data.jsonl").write_text(f'{{"text": "1"}}\n\n{bad}\n{{"text": "1"}}\n')
    with pytest.raises(Error, match=rf"data\.jsonl: {words}"):
        read_windows(chatty, tmp_path / "data.jsonl", 64, 64)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "found no chat template"),
        ("{{ raise_exception('roles must alternate') }}", r"template\.jinja: .*must alternate"),
    ],
)
def test_messages_need_a_template_that_takes_them(tmp_path, template, words):
    save_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(Error, match=rf"data\.jsonl: line 2: .*{words}"):
        read_windows(tmp_path, write_lines(tmp_path / "data.jsonl", ["1", CHAT]), 64, 64)


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(tmp_path):
    save_tokenizer(tmp_path, chat_template="{{ strftime_now('%Y') | replace('2025', '7') }}")
    path = write_lines(tmp_path / "data.jsonl", [CHAT])
    assert read_windows(tmp_path, path, 64, 64).tolist() == [[0, 1, 0, 7]]


@pytest.mark.parametrize("kind", ["plain", "lines", "array"])
def test_a_large_file_is_sampled_from_end_to_end_in_little_memory(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text, "_MAX_CHARACTERS", 2**18)
    texts = [f"<{index}> é{'x' * 4000}" for index in range(2000)]
    layouts = {"plain": "".join, "array": lambda _: json.dumps([{"text": t} for t in texts])}
    layouts["lines"] = lambda _: "\n".join(json.dumps({"text": t}) for t in texts)
    (tmp_path / "large").write_text(layouts[kind](texts), "utf-8")
    tracemalloc.start()
    sample = "".join(texts_of(tmp_path / "large"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20
    found = [int(part.partition(">")[0]) for part in sample.split("<")[1:] if "> " in part]
    assert found == sorted(found)
    assert len({(index // 500, index % 2) for index in found}) == 8


def test_a_pipe_is_read_as_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write_lines, args=(tmp_path / "pipe", RECORDS))
    writer.start()
    assert texts_of(tmp_path / "pipe") == [record["text"] for record in RECORDS]
    writer.join()


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path, excerpts = write_text(tmp_path / "text", torch.arange(9)), text._excerpts
    monkeypatch.setattr(text, "_excerpts", lambda *a: (excerpts(*a), path.write_text("1"))[0])
    with pytest.raises(Error, match="text: found that it changed"):
        read_sample(path, 64)


def test_the_commands_take_records_as_their_text(tiny, tmp_path):
    source = tiny(tokenizer=True, num_hidden_layers=1)
    pairs = [
        [" ".join(map(str, row)) for row in two] for two in torch.randint(96, (8, 2, 8)).tolist()
    ]
    records = write_lines(tmp_path / "a.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    plain = tmp_path / "b.txt"
    plain.write_text("\n".join(map("\n".join, pairs)))
    figures = []
    for path in (records, plain):
        cli("quantize", source, tmp_path / path.stem, "--calibration", path)
        figures.append(cli("eval", tmp_path / path.stem, "--against", source, "--text", path))
    assert_same_tensors(read_tensors(tmp_path / "a"), read_tensors(tmp_path / "b"))
    assert figures[0] == figures[1]
    empty = write_lines(tmp_path / "c.json", [[]])
    assert_refused(
        run_cli("eval", source, "--against", source, "--text", empty), "c.json", "no text"
    )


@pytest.mark.parametrize(("words", "is_afresh"), [("1 2 3 4", False), ("5 6 7 8", True)])
def test_calibration_resumes_by_the_texts_content(tiny, tmp_path, words, is_afresh):
    source = edited(tiny(tokenizer=True, num_hidden_layers=1), tmp_path / "source")
    text = tmp_path / "text"
    text.write_text("1 2 3 4")
    command, stat = ("quantize", source, tmp_path / "out", "--calibration", text), text.stat()
    interrupt(*command)
    text.write_text(words)
    os.utime(text, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    result = run_cli(*command)
    assert (result.code, "afresh" in result.err) == (0, is_afresh)
    cli("quantize", source, tmp_path / "whole", "--calibration", text)
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "whole"))
