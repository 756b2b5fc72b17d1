"""Every part of a record reaches the tokens and means what its author meant, or the run stops."""

import json
import os
import time
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from shardlab.data import cache, chat
from shardlab.data.records import RecordStats, records_in
from shardlab.data.store import Source, store
from shardlab.data.vocabulary import Vocabulary, byte_tokenizer
from shardlab.errors import InputError
from tests.data.test_conversations import prepared, rows_of, turns, written

GOOD, BAD = turns("Q", "good"), turns("Q", "bad")
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOL = {"name": "weather", "description": "By city"}
WITH_A_CALL = [
    *turns("Q"),
    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
    {"role": "tool", "content": "rain"},
    {"role": "assistant", "content": "Rain."},
]


def learned(tmp_path, *records):
    job, told = prepared(tmp_path, written(tmp_path / "a.jsonl", records))
    return [targets.split() for _, targets in rows_of(job.corpus)], told


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*BAD[:1], BAD[1] | {"weight": 0}, *GOOD]},
        {"messages": [*BAD[:1], BAD[1] | {"train": False}, GOOD[0], GOOD[1] | {"weight": 1.0}]},
        {"messages": [*BAD[:1], BAD[1] | {"masked": True}, *GOOD], "label": True},
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": "Q", "chosen": [*BAD, *GOOD], "rejected": BAD, "messages": BAD},
        {"prompt": [*BAD, GOOD[0]], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"prompt": [*BAD, GOOD[0]], "completion": GOOD[1:]},
        {"conversations": [*BAD, GOOD[0]], "chosen": {"from": "gpt", "value": "good"}},
        {"messages": turns("Q", [{"type": "text", "value": "good"}])},
    ],
    ids=range(9),
)
def test_only_the_answer_that_the_record_asks_for_is_learned(record, tmp_path):
    assert learned(tmp_path, record)[0] == [["good"]]


def test_a_record_that_is_labelled_bad_is_skipped_and_counted(tmp_path):
    bad = [{"messages": BAD, flag: value} for flag, value in [("label", False), ("weight", "0")]]
    answers, told = learned(tmp_path, {"messages": GOOD, "label": 1}, *bad)
    assert answers == [["good"]] and "skipped 2 marked as not to be trained on" in told


def test_alpacas_history_comes_before_the_instruction(tmp_path):
    record = {"instruction": "Q", "output": "second", "history": [["Hi", "first"]]}
    assert learned(tmp_path, record)[0] == [["first", "second"]]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"label": "positive"}, "only true, false, 1 and 0"),
        ({"messages": [GOOD[0], GOOD[1] | {"weight": 0.5}]}, '"weight" is 0.5'),
        ({"images": ["a.png"]}, '"images", which the trainer cannot use'),
        ({"rejected": "bad"}, 'no "chosen" one'),
        ({"tools": "[{"}, "not valid JSON"),
        ({"messages": turns("Q", [{"type": "text", "words": "good"}])}, "a part that is not"),
    ],
)
def test_a_field_that_is_not_supported_is_refused(fields, says, tmp_path):
    with pytest.raises(InputError, match=f"line 1.*{says}"):
        learned(tmp_path, {"messages": GOOD} | fields)


SHAREGPT = zip(
    ["human", "function_call", "observation", "gpt"], ["Q", json.dumps(CALL), "rain", "Rain."]
)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": WITH_A_CALL, "tools": [{"type": "function", "function": TOOL}]},
        {
            "conversations": [{"from": a, "value": b} for a, b in SHAREGPT],
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_tools_are_shown_and_calls_are_learned_but_results_are_not(record, tmp_path):
    job, _ = prepared(tmp_path, written(tmp_path / "a.jsonl", [record]))
    ((text, targets),) = rows_of(job.corpus)
    assert "By city" in text and "Tool:\nrain" in text
    assert targets == f"{json.dumps(CALL)}\n\nRain.\n\n"


def test_parquet_gives_the_same_rows_as_json(tmp_path):
    other = [
        *turns("Q"),
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "add", "arguments": {"to": 2}}}],
        },
    ]
    records = [{"messages": messages} for messages in (GOOD, WITH_A_CALL, other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path := tmp_path / "a.parquet")
    as_json = prepared(tmp_path, written(tmp_path / "a.jsonl", records), "json")[0]
    assert rows_of(prepared(tmp_path, str(path))[0].corpus) == rows_of(as_json.corpus)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        prepared(tmp_path, str(path), "cut")


def through(each_message, messages, **fields):
    """The text, the learned text and the changes, under a template with that loop body."""
    tokenizer, changes = Vocabulary(256).chat_tokenizer, Counter()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]" + each_message + "|{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    (example,) = records_in({"messages": messages, **fields}, RecordStats())
    ids, counts = chat.encode_conversation(example.content, tokenizer, changes)
    return bytes(ids.tolist()).decode(), bytes(ids[counts].tolist()).decode(), {*changes}


WITHOUT_REASONING = "{{ m.content.split('</think>')[-1] }}"


def test_the_last_reasoning_is_kept_and_earlier_reasoning_may_be_dropped():
    messages = turns("Q", "<think>old</think>A", "Q", "<think>new</think>B")
    _, learnt, changes = through(WITHOUT_REASONING, messages)
    assert learnt == "A|<think>new</think>B|"
    assert changes == {chat.REASONING_KEPT, chat.REASONING_DROPPED}
    assert through("{{ m.content }}", messages)[1:] == (f"<think>old</think>{learnt}", set())


def test_reasoning_in_a_field_is_learned_whether_or_not_the_template_knows_the_field():
    messages = [GOOD[0], GOOD[1] | {"reasoning_content": "why"}]
    assert through("{{ m.reasoning_content }}{{ m.content }}", messages)[1] == "whygood|"
    assert through(WITHOUT_REASONING, messages)[1] == "<think>\nwhy\n</think>\n\ngood|"


def test_a_dropped_system_prompt_is_kept_even_if_its_words_occur_elsewhere():
    messages = [{"role": "system", "content": "Q"}, *GOOD]
    text, _, changes = through("{{ m.content if m.role != 'system' }}", messages)
    assert (text, changes) == ("[user]Q\n\nQ|[assistant]good|", {chat.SYSTEM_MOVED})


@pytest.mark.parametrize(
    ("each_message", "messages", "fields", "says"),
    [
        ("{{ m.content if loop.revindex < 3 }}", [*BAD, *GOOD], {}, r"text of message 1 \(user"),
        ("{{ m.content[-14:] }}", turns("Q", "a long, long answer"), {}, "text of message 2"),
        ("{{ m.content }}", WITH_A_CALL, {}, "tool call 1 of message 2"),
        ("{{ m.content }}", GOOD, {"tools": [TOOL]}, '"tools"'),
        (
            "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}",
            WITH_A_CALL,
            {},
            "Oslo",
        ),
    ],
)
def test_a_template_that_drops_anything_else_stops_the_run(each_message, messages, fields, says):
    with pytest.raises(InputError, match=f"leaves out .*{says}"):
        through(each_message, messages, **fields)


def test_cached_tokens_are_private_and_the_least_recently_used_go(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setenv("SHARDLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    cache.folder().mkdir(0o755, parents=True)

    def tokenize(letter, run):
        (text := tmp_path / f"{letter}.txt").write_text(letter * 10_000)
        source = Source((str(text),), Vocabulary(256, tmp_path))
        store(tmp_path / run / f"tokens-{letter}.bin", source, print)
        for path in cache.folder().iterdir():
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        return {path.read_bytes()[:1] for path in cache.folder().glob("*.bin")}

    kept = [len(tokenize(letter, str(run))) for run, letter in enumerate("aba")]
    assert kept == [1, 2, 2] and tokenize("c", "last") == {b"a", b"c"}
    private = [cache.folder(), *cache.folder().iterdir(), *tmp_path.glob("*/tokens-*")]
    assert not any(path.stat().st_mode & 0o077 for path in private)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 31 * 86_400)
    cache.trim()
    assert not any(cache.folder().iterdir()) and (tmp_path / "1" / "tokens-b.bin").exists()
