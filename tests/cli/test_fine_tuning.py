"""train, sample and export on conversations, beside transformers."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from shardlab.cli import main
from shardlab.data.order import shuffled
from shardlab.model import load_model
from shardlab.train import checkpoint, loop
from tests.cli.test_train import metrics, train
from tests.data.test_conversations import turns, written
from tests.support import shared

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def evaluations(out):
    return [
        row[key] for row in rows(out) for key in ("eval_loss_before", "eval_loss") if key in row
    ]


def plain_loop(folder, chats, steps, batch, lr):
    """What someone would write with transformers alone. It shares only the order of the rows."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, lr), []
    for step in range(steps):
        inputs, labels = [], []
        for place in range(step * batch, (step + 1) * batch):
            chat = chats[shuffled(place, len(chats), 0)]
            ids = tokenizer.apply_chat_template(chat)["input_ids"]
            asked = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)[
                "input_ids"
            ]
            inputs.append(torch.tensor(ids))
            labels.append(torch.tensor([-100] * len(asked) + ids[len(asked) :]))
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(inputs, True), labels=pad(labels, True, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_exported(run, folder, chat):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]
    ours, weights = (
        load_model(folder),
        checkpoint.read_weights(checkpoint.latest(run / "checkpoints")),
    )
    assert all(torch.equal(param, weights(name)) for name, param in ours.named_parameters())
    with torch.no_grad():
        difference = (model(torch.tensor([ids])).logits - ours(torch.tensor([ids]))).abs().max()
    print(f"the export's logits differ by {difference:.1e}")
    assert difference < 1e-4


CHATS = [turns(f"{n}?", "yes" if n % 2 else "no") for n in range(40)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    data = written(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    job = f"--model tiny-llama --data {data} --batch 4 --eval-every 2"
    assert main(["train", *job.split(), "--steps=4", f"--out={folder / 'run'}"]) == 0
    return job, folder / "run"


@pytest.mark.extended
def test_evaluation_is_the_same_in_another_layout_and_across_a_resume(trained, tmp_path):
    job, one = trained
    done = train(f"{job} --steps 2 --pp 2", tmp_path)
    assert "step 2: evaluation loss" in done.stdout and "2 of 40 conversations" in done.stdout
    assert main(["train", "--resume", "--steps=4", f"--out={tmp_path}"]) == 0
    assert evaluations(tmp_path) == pytest.approx(evaluations(one), rel=1e-4)
    assert len(evaluations(one)) == 3 and evaluations(one)[-1] < evaluations(one)[0]


@pytest.mark.extended
def test_an_export_trains_on_as_in_a_plain_transformers_loop(trained, tmp_path, capsys):
    job, run = trained
    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    assert_exported(run, tmp_path / "model", CHATS[0])
    data, out = job.split()[3], tmp_path / "again"
    flags = f"--model {tmp_path / 'model'} --data {data} --eval-data {data} --batch 4 --steps 3"
    assert main(["train", *flags.split(), "--lr=1e-3", "--warmup=0", f"--out={out}"]) == 0
    expected = plain_loop(tmp_path / "model", CHATS, 3, 4, 1e-3)
    assert metrics(out, "loss") == pytest.approx(expected, rel=1e-4)
    assert ["eval_loss" in row for row in rows(out)] == [False, False, True]

    capsys.readouterr()
    model, text = load_model(tmp_path / "model"), list(b"User:\n7?\n\nAssistant:\n")
    for _ in range(5):
        text.append(model(torch.tensor([text]))[0, -1].argmax().item())
    for source in run, tmp_path / "model":
        assert main(["sample", str(source), "--prompt=7?", "--length=5"]) == 0
        assert capsys.readouterr().out == bytes(text[-5:]).decode(errors="replace") + "\n"


@pytest.mark.quick_cases("tiny")
@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
def test_a_run_on_text_is_sampled_by_its_seed(preset, tmp_path, capsys):
    assert main(["train", f"--model={preset}", "--steps=1", "--batch=1", f"--out={tmp_path}"]) == 0
    capsys.readouterr()
    samples = []
    for seed in 0, 0, 1:
        flags = ["--prompt=The", "--length=9", "--temperature=1", f"--seed={seed}"]
        assert main(["sample", str(tmp_path), *flags]) == 0
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(
    "words, says",
    [
        ("train --batch 1000000000", "the limit is 67,108,864"),
        ("train --batch 1000000", "GiB on a rank"),
        ("train --shard-size 2", "add --zero"),
        ("train --dp 4 --zero 3 --shard-size 3", "must divide dp × cp"),
        ("train --keep-gathered", "add --zero 3"),
        ("train --eval-data missing", "check --eval-data"),
        ("sample . --prompt a", "neither a run nor a model's folder"),
        ("sample . --prompt a --temperature -1", "--temperature of 0 or more"),
    ],
)
def test_bad_input_gets_one_line(words, says, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*words.split(), *["--out=run"] * words.startswith("train")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and not (tmp_path / "run" / "run.json").exists()


def test_an_allocator_that_fails_gets_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop.Trainer, "step", lambda *_, **__: torch.empty(2**58))
    assert main(["train", f"--out={tmp_path}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "ran out of memory: lower --batch" in line


def test_a_resumed_run_cannot_hold_out_what_it_has_trained_on(tmp_path, capsys):
    assert main(["train", "--steps=1", "--batch=1", f"--out={tmp_path}"]) == 0
    for flag, says in (
        ("--eval-every=1", "give --eval-data"),
        ("--mask-documents", "without --mask"),
    ):
        assert main(["train", "--resume", "--steps=2", flag, f"--out={tmp_path}"]) == 2
        assert says in capsys.readouterr().err


@pytest.mark.slow
def test_ranks_without_room_get_one_line(tmp_path):
    command = [sys.executable, "-m", "shardlab", "train", "--pp=2", "--batch=1000000"]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1


def xquad_chats():
    articles = json.loads(shared("xquad.en.json").read_text())["data"]
    questions = [qa for a in articles for paragraph in a["paragraphs"] for qa in paragraph["qas"]]
    return [turns(qa["question"], qa["answers"][0]["text"]) for qa in questions]


@pytest.mark.slow
def test_smollm2_is_fine_tuned_as_in_transformers_sampled_and_exported(tmp_path, capsys):
    chats, run = xquad_chats(), tmp_path / "run"
    data = written(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    layout = "--pp 2 --dp 2 --zero 3"
    train(f"--model {SMOL} --data {data} {layout} --warmup 0 --eval-every 20 --steps 3", run)
    held = {(i + 1) * len(chats) // 59 - 1 for i in range(59)}
    kept = [chat for i, chat in enumerate(chats) if i not in held]
    found, expected = metrics(run, "loss"), plain_loop(SMOL, kept, 3, 8, 5e-5)
    assert main(["sample", str(run), "--prompt=What is the capital of France?"]) == 0
    assert "Paris" in capsys.readouterr().out
    print(f"losses {found}, in transformers {expected}; held out {evaluations(run)}")
    assert found == pytest.approx(expected, rel=1e-4)
    assert evaluations(run)[-1] < evaluations(run)[0] - 0.2
    assert main(["export", str(run), str(tmp_path / "mine"), "--precision=fp32"]) == 0
    assert_exported(run, tmp_path / "mine", chats[0])
    templates = {
        transformers.AutoTokenizer.from_pretrained(at).chat_template
        for at in (SMOL, tmp_path / "mine")
    }
    assert len(templates) == 1
