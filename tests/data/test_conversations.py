"""Conversations, token files and several files, from the file to the rows that are trained on."""

import bz2
import gzip
import json
import lzma
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from shardlab.data import tokenizing
from shardlab.data.chat import encode_conversation
from shardlab.data.records import Conversation
from shardlab.data.vocabulary import Vocabulary, byte_tokenizer
from shardlab.errors import InputError
from shardlab.model import IGNORE, Config, save_model, seeded
from shardlab.train import Layout
from shardlab.train.job import prepare
from tests.architectures import LLAMA
from tests.support import shared

PAIRS = [("Why?", "Because."), ("Où?", "Là."), ("And?", "That is all.")]


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def prepared(tmp_path, data, out="run", **settings):
    told = []
    job = prepare(tmp_path / out, Layout(), data=data, notify=told.append, **settings)
    return job, "\n".join(told)


def rows_of(corpus):
    """Each row's text, and the text of its targets."""
    tokens, targets, _ = corpus.rows(range(len(corpus)))
    return [
        (
            bytes(row.tolist()).rstrip(b"\0").decode(errors="replace"),
            bytes(labels[labels != IGNORE].tolist()).decode(),
        )
        for row, labels in zip(tokens, targets)
    ]


LAYOUTS = {
    "'messages'": lambda q, a: {"messages": turns(q, a)},
    "'conversations'": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "'prompt', 'completion'": lambda q, a: {"prompt": q, "completion": a},
    "'prompt', 'completion'; ignored 'id'": lambda q, a: {
        "id": 1,
        "prompt": turns(q),
        "completion": turns(q, a)[1:],
    },
    "'instruction', 'output'; ignored 'text'": lambda q, a: {
        "instruction": q,
        "input": "",
        "output": a,
        "text": "x",
    },
    "'instruction', 'response'": lambda q, a: {"Instruction": q, "context": None, "response": a},
    "from 'messages'": lambda q, a: {"messages": turns([{"type": "text", "text": q}], a)},
}


@pytest.mark.parametrize("says", LAYOUTS)
def test_each_layout_gives_one_sequence_per_conversation_in_which_only_the_answer_counts(
    says, tmp_path
):
    data = written(tmp_path / "a.jsonl", [LAYOUTS[says](*pair) for pair in PAIRS])
    job, told = prepared(tmp_path, data)
    assert rows_of(job.corpus) == [
        (f"User:\n{q}\n\nAssistant:\n{a}\n", f"{a}\n\n") for q, a in PAIRS
    ]
    assert "used 3 of 3 records" in told and says in told and "no chat template" in told
    assert job.settings.seq == 64 and "0 of 3 conversations are cut short" in told


def test_an_instructions_input_joins_its_user_turn_and_gaps_are_counted(tmp_path):
    records = [{"instruction": "Sum.", "context": "1 2", "response": "3", "category": "sums"}]
    records += [{"instruction": "Hi", "context": "", "response": " "}]
    job, told = prepared(tmp_path, written(tmp_path / "a.jsonl", records))
    assert rows_of(job.corpus) == [("User:\nSum.\n\n1 2\n\nAssistant:\n3\n", "3\n\n")]
    assert "used 1 of 2 records, from 'instruction', 'context', 'response'" in told
    assert "ignored 'category'; skipped 1 with no answer" in told


@pytest.mark.parametrize("name", ["train_alpaca.json", "train_chat.jsonl", "train_dolly.jsonl"])
def test_the_shared_cases_lose_no_record(name, tmp_path):
    job, told = prepared(tmp_path, str(shared(f"../cases/text/{name}")))
    assert f"used {len(job.corpus)} of {len(job.corpus)} records" in told and len(job.corpus) > 3
    assert rows_of(job.corpus)[1][1] == "The time a pipeline stage spends idle.\n\n"


def test_a_null_text_does_not_hide_the_content(tmp_path):
    records = [{"text": None, "content": "body"}, {"text": "second"}, {"text": None}]
    job, told = prepared(tmp_path, written(tmp_path / "a.jsonl", records))
    assert job.corpus.path.read_bytes() == b"body\n\nsecond\n\n"
    assert "used 2 of 3 records, from 'content', 'text'; skipped 1 with no text" in told


TEMPLATES = {
    "marks round each turn": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}</>\n{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
        "a</>\nuser</>\n",
    ),
    "no prompt, and a space": (
        "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' "
        "else ' ' + m.content + '$' }}{% endfor %}",
        " a $ user$",
    ),
    "the last answer is written otherwise": (
        "{% for m in messages %}<{{ m.role }}>"
        "{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}"
        "{{ m.content }}</>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
        "a </><think/>user</>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_counts_whatever_the_template(name):
    tokenizer, messages = Vocabulary(256).chat_tokenizer, turns("a", "a ", "b", "user")
    tokenizer.chat_template, expected = TEMPLATES[name]
    ids, counts = encode_conversation(Conversation(messages, {}), tokenizer, Counter())
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert bytes(ids[counts].tolist()).decode() == expected


def test_conversations_that_are_cut_short_are_counted(tmp_path):
    records = [
        {"messages": turns(*pair)} for pair in [("a", "b"), ("a", "b" * 50), ("a" * 50, "b")]
    ]
    data = written(tmp_path / "a.jsonl", records)
    job, told = prepared(tmp_path, data, seq=24)
    assert [answer for _, answer in rows_of(job.corpus)] == ["b\n\n", "bbbbb"]
    assert "2 of 3 conversations are cut short at --seq 24, and 1 of those are left out" in told
    with pytest.raises(InputError, match="no conversation reaches its answer .* --seq 71"):
        prepared(tmp_path, data, seq=8)


def test_packed_conversations_are_whole_and_each_its_own_document(tmp_path):
    data = written(tmp_path / "a.jsonl", [{"messages": turns(*pair)} for pair in PAIRS])
    corpus = prepared(tmp_path, data, seq=64, mask_documents=True)[0].corpus
    assert [answers for _, answers in rows_of(corpus)] == [
        "Because.\n\nLà.\n\n",
        "That is all.\n\n",
    ]
    assert corpus.rows([0]).documents[0].tolist() == [0] * 33 + [1] * 28 + [-1] * 3


def test_masked_text_has_no_target_across_a_documents_end(tmp_path):
    data = written(tmp_path / "a.jsonl", ["abc", "de"])
    batch = prepared(tmp_path, data, seq=8, mask_documents=True)[0].corpus.rows([0])
    assert batch.documents.tolist() == [[0] * 5 + [1] * 3]
    assert batch.targets.tolist() == [[*b"bc\n\n", IGNORE, *b"e\n\n"]]


@pytest.mark.parametrize("kind", ["documents", "conversations", "one text"])
def test_what_is_held_out_is_never_trained_on_and_nothing_is_lost(kind, tmp_path):
    words = [f"<{number:03}>" for number in range(60)]
    records = {"documents": words, "one text": ["".join(words)]}.get(kind)
    data = written(tmp_path / "a.jsonl", records or [{"messages": turns("q", w)} for w in words])
    job, told = prepared(tmp_path, data, seq=32, eval_every=5)
    trained, held = ("".join(text for text, _ in rows_of(c)) for c in (job.corpus, job.evaluation))
    assert not [word for word in words if word in trained and word in held]
    assert sum(word in held for word in words) in (2, 3) and "Held out" in told
    assert job.corpus.tokens + job.evaluation.tokens == job.corpus.path.stat().st_size


@pytest.mark.parametrize("suffix, pack", [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_several_files_and_compressed_ones_are_read(suffix, pack, tmp_path):
    (packed := tmp_path / f"b.jsonl.{suffix}").write_bytes(
        pack.compress('"é"\r\n'.encode("utf-16"))
    )
    (plain := tmp_path / "a.txt").write_text("one")
    job, told = prepared(tmp_path, [plain, packed])
    assert job.corpus.path.read_text() == "one\n\né\n\n"
    assert f"{plain}: plain text" in told and f"{packed}: used 1 of 1" in told
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        prepared(tmp_path, [plain, packed], "other")


@pytest.mark.parametrize("form", ["uint16", "uint32", "llm.c", "npy"])
def test_token_files_are_read_as_tokens(form, tmp_path):
    ids, path = (
        np.array([72, 0, 105, 255, 3]),
        tmp_path / ("a.npy" if form == "npy" else "train.bin"),
    )
    header = np.array([20240520, 1, 5] + [0] * 253, "<i4").tobytes() * (form == "llm.c")
    if form == "npy":
        np.save(path, ids)
    else:
        path.write_bytes(header + ids.astype("<u4" if form == "uint32" else "<u2").tobytes())
    job, told = prepared(tmp_path, str(path))
    assert (
        list(job.corpus.path.read_bytes()) == ids.tolist()
        and "5 " in told
        and "-bit tokens" in told
    )


@pytest.mark.parametrize(
    "name, content, says",
    [
        ("a.bin", np.array([1, 50256], "<u2").tobytes(), "token 50256, and the model has only 256"),
        ("a.bin", b"\1\0\2\0\3", "cut short"),
        ("a.npy", b"words", "not numpy's format"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "unpack it"),
        ("a.jsonl", b'{"instruction": "a", "context": "b"}', "line 1.*no answer"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot'"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', 'a message has no "content"'),
        ("a.jsonl", b'{"instruction": null, "output": "b"}', "1 with no question"),
        ("a.jsonl", b'{"messages": "hello"}', "must be a list"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "1 with no answer"),
        (
            "a.json",
            b'[\n{"prompt": "a", "completion": "b"}, {"prompt": 5, "completion": "c"}]',
            "record 2",
        ),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}\n"c"', "one kind at a time"),
    ],
    ids=range(12),
)
def test_what_cannot_be_used_is_refused_and_leaves_nothing(name, content, says, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=says):
        prepared(tmp_path, str(tmp_path / name))
    assert not (tmp_path / "run").exists()


def test_another_run_reuses_the_tokens_until_the_template_changes(tmp_path, monkeypatch):
    config, model = Config(256, 64, 1, 8, **LLAMA), tmp_path / "model"
    save_model(replace(config, qk_norm=False, qkv_bias=False), seeded(config), model)
    byte_tokenizer().save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    data = written(tmp_path / "a.jsonl", [{"messages": turns("reuse", "me")}])
    first, said = prepared(tmp_path, data, "first", model=str(model))
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "encode_conversation", pytest.fail)
        second, told = prepared(tmp_path, data, "second", model=str(model))
    assert rows_of(second.corpus) == rows_of(first.corpus) and "reused" in told and said in told
    (model / "chat_template.jinja").write_text(TEMPLATES["marks round each turn"][0])
    assert rows_of(prepared(tmp_path, data, "third", model=str(model))[0].corpus)[0][1] == "me</>\n"
