import gzip
import json
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import shardlab
from shardlab.data.corpus import Corpus
from shardlab.data.records import RecordStats
from shardlab.data.text import END, read, split_document
from shardlab.data.tokenizing import text_blocks
from shardlab.data.vocabulary import Vocabulary, byte_tokenizer
from shardlab.errors import InputError
from shardlab.model import IGNORE, default_text
from shardlab.train import Layout
from shardlab.train.job import prepare

TEXTS = ["Crème brûlée,\nin “quotes”.", "Привет, мир", "日本語 🙂 \u2028 עברית"]
LINES = "".join(json.dumps({"id": "7", "text": t}, ensure_ascii=False) + "\n\n" for t in TEXTS)
SQUAD = {"version": "1", "data": [{"paragraphs": [{"context": t, "qas": []} for t in TEXTS]}]}


def read_text(path, notify=print, encoding=None):
    return read(path, RecordStats(), notify, encoding)


def documents(path, content, notify=pytest.fail):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return "".join(piece if piece != END else "\0" for piece in read_text(path, notify)).split(
        "\0"
    )[:-1]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("a.txt", "\n" + "\n\n".join(TEXTS) + "\n\n", ["\n\n".join(TEXTS)]),
        ("a.jsonl", "\n" + LINES, TEXTS),
        ("a.json", json.dumps(SQUAD, indent=1, ensure_ascii=False), TEXTS),
    ],
    ids=["text", "lines", "squad"],
)
def test_every_format_reads_alike_however_it_was_saved(
    tmp_path, name, content, expected, encoding, newline
):
    assert documents(tmp_path / name, content.replace("\n", newline).encode(encoding)) == expected


@pytest.mark.parametrize(
    "name, content",
    [
        ("lines.json", LINES),
        ("lines.txt", LINES),
        ("squad", json.dumps(SQUAD, indent=2)),
        ("one-line.json", json.dumps(SQUAD)),
        ("list.json", json.dumps([{"Text": text} for text in TEXTS], indent=2)),
        ("strings.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("only-field.jsonl", "\n".join(json.dumps({"body": text}) for text in TEXTS)),
        ("rows.jsonl", "\n".join(json.dumps({"context": t, "id": i}) for t in TEXTS for i in "ab")),
        ("gaps.jsonl", '{"text": null}\n{"text": " "}\n\ufeff' + LINES),
    ],
    ids=lambda value: value[:16],
)
def test_json_is_recognised_in_its_common_shapes(tmp_path, name, content):
    assert documents(tmp_path / name, content) == TEXTS


def test_a_stray_zero_does_not_make_it_utf_16(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"short\0 text")
    assert list(read_text(tmp_path / "a.txt")) == ["short\0 text", END]


def test_text_that_only_begins_with_a_brace_is_text(tmp_path):
    assert documents(tmp_path / "a.txt", "{a, b} is a set") == ["{a, b} is a set"]


def test_windows_western_encoding_is_guessed_with_a_notice(tmp_path):
    told, text = [], "Le café de l’hôtel est fermé à midi."
    assert documents(tmp_path / "a.txt", text.encode("cp1252"), told.append) == [text]
    assert "cp1252" in told[0]


def test_another_code_page_shows_as_misread_and_can_be_named(tmp_path):
    told, path = [], tmp_path / "a.txt"
    documents(path, b"Plain ASCII.\n" * 2**17 + "Wałęsa".encode("cp1250"), told.append)
    assert "not Unicode" in told[0] and "Wa³êsa" in told[0] and "--encoding" in told[0]
    assert "".join(read_text(path, pytest.fail, "cp1250")).endswith("Wałęsa")


@pytest.mark.parametrize(
    "name, content, says",
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3, is not JSON"),
        ("a.json", '{\n"data": [\n}', "line 3, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"q": "b", "a": "c"}', "line 2.*'q', 'a'"),
        ("a.jsonl", '{"text": 5}', "where a string should be"),
        ("a.txt", gzip.compress(b"words", mtime=0), "is not text"),
        ("a.txt", "déjà vu\n".encode() * 2**17 + b"\xff", "not all utf_8"),
        ("a.txt", b"\x81\x8d\x8f", "neither Unicode nor cp1252"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_refused_with_its_location(tmp_path, name, content, says):
    with pytest.raises(InputError, match=says):
        documents(tmp_path / name, content)


def test_tokenizing_in_pieces_changes_no_token(tmp_path):
    text = default_text()[:100_000].strip()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<|endoftext|>"])
    tokenizer.train_from_iterator([text], trainer)
    pieces = list(split_document(text[at : at + 999] for at in range(0, len(text), 999)))
    assert len(pieces) > 5
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = np.concatenate([block.ids for block in text_blocks(pieces, Vocabulary(500, tmp_path))])
    assert ids.tolist() == [*tokenizer.encode(text).ids, 0]


def test_the_exported_byte_tokenizer_gives_the_bytes():
    text = "".join(map(chr, range(300))) + "".join(TEXTS)
    assert byte_tokenizer().encode(text).ids == list(text.encode())


@pytest.mark.extended
def test_an_epoch_has_every_token_as_a_target_once(tmp_path):
    (tmp_path / "tokens").write_bytes(bytes(range(30)))
    corpus = Corpus(tmp_path / "tokens", vocab=256, seq=8)
    shares = shardlab.launch(corpus.shuffled, 0, len(corpus), 0, ranks=2, backend="gloo").results
    pairs = [p for tokens, targets, _ in shares for p in zip(tokens.flatten(), targets.flatten())]
    assert sorted((int(a), int(b)) for a, b in pairs if b != IGNORE) == [
        (i, i + 1) for i in range(29)
    ]


@pytest.mark.parametrize("suffix", [".txt", pytest.param(".jsonl", marks=pytest.mark.extended)])
def test_memory_does_not_grow_with_the_file(tmp_path, suffix):
    path = tmp_path / f"large{suffix}"
    path.write_text((json.dumps({"text": default_text()[:5000]}) + "\n") * 10_000)
    tracemalloc.start()
    job = prepare(tmp_path / "run", Layout(), data=str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert job.corpus.tokens > 49e6 and peak < 15e6
