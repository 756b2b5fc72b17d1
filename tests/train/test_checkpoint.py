import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer

import shardlab
from shardlab.data.vocabulary import byte_tokenizer
from shardlab.errors import InputError
from shardlab.model import GPT, Config, load_gpt2, save_gpt2
from shardlab.train import Layout, Trainer, checkpoint
from shardlab.train.export import export
from shardlab.train.job import RunFolder, prepare
from shardlab.train.loop import train
from tests.architectures import Stranger
from tests.support import ROOT, refereed

CONFIG = Config(vocab=257, positions=16, layers=2, width=10, heads=2, experts=2)
JOB = {"batch": 4, "seq": 8, "lr": 0.02, "warmup": 0}  # a constant rate, whatever `steps` is


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_gpt2(CONFIG, GPT(CONFIG).get_parameter, folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return str(folder)


def rank(job, before=None):
    try:
        if before:
            before()
        return train(job, torch.device("cpu"), str)
    except InputError as error:
        return str(error)


def run(out, layout, before=None, **settings):
    return refereed(rank, prepare(out, layout, **settings), before, ranks=layout.ranks).results


def curve(out):
    rows = RunFolder(out).read_metrics()
    return [row[key] for row in rows for key in ("step", "loss", "grad_norm")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    out = tmp_path_factory.mktemp("unbroken")
    run(out, Layout(), model=model, steps=8, **JOB)
    return out


@pytest.mark.extended
def test_a_run_keeps_its_curve_through_changes_of_layout(tmp_path, model, unbroken):
    run(tmp_path, Layout(tp=2, dp=2, zero=3), model=model, steps=2, **JOB)
    run(tmp_path, Layout(pp=2, schedule="dualpipe"), resume=True, steps=4)
    run(tmp_path, Layout(dp=2, ep=2, cp=2, zero=1), resume=True, steps=6)
    run(tmp_path, Layout(), resume=True, steps=8)
    assert curve(tmp_path) == pytest.approx(curve(unbroken), rel=1e-4)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000008"]


@pytest.mark.extended
def test_keys_are_one_process_names_and_each_element_is_stored_once(tmp_path, model):
    run(tmp_path, Layout(pp=2, dp=2, zero=2), model=model, steps=1, **JOB)
    saved = dcp.FileSystemReader(checkpoint.latest(tmp_path / "checkpoints")).read_metadata()
    weights = {k: v for k, v in saved.state_dict_metadata.items() if not k.startswith("adam.")}
    assert {key: tuple(value.size) for key, value in weights.items()} == CONFIG.shapes()
    stored = sum(
        c.sizes.numel() for value in saved.state_dict_metadata.values() for c in value.chunks
    )
    assert stored == 3 * CONFIG.parameters


@pytest.mark.extended
def test_fp16_resumes_with_its_masters_and_its_scale(tmp_path, model):
    run(tmp_path / "a", Layout(), model=model, steps=4, precision="fp16", **JOB)
    run(tmp_path / "b", Layout(), model=model, steps=2, precision="fp16", **JOB)
    run(tmp_path / "b", Layout(), resume=True, steps=4)
    assert curve(tmp_path / "a") == curve(tmp_path / "b")
    scales = [checkpoint.describe(tmp_path / f"{n}/checkpoints/step-000004")[2] for n in "ab"]
    assert scales[0] == scales[1] and scales[0].calm > 0


@pytest.mark.extended
@pytest.mark.parametrize("moment", ["os.fsync", "os.replace", "os.rename", "shutil.rmtree"])
def test_a_kill_at_each_moment_of_a_save_loses_no_checkpoint(tmp_path, model, unbroken, moment):
    def arm():
        module, name = moment.split(".")
        real = getattr(__import__(module), name)

        def die_in_step_4(*args, **kwargs):
            in_save = (tmp_path / "checkpoints/partial").exists() or "step-" in str(args[0])
            if in_save and len(curve(tmp_path)) == 3 * 4:
                signal.raise_signal(signal.SIGKILL)
            return real(*args, **kwargs)

        setattr(__import__(module), name, die_in_step_4)

    with pytest.raises(shardlab.RankError, match="KILL"):
        run(tmp_path, Layout(dp=2, zero=1), arm, model=model, steps=8, save_every=2, **JOB)
    assert checkpoint.describe(checkpoint.latest(tmp_path / "checkpoints"))[1].step in (2, 4)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    run(tmp_path, Layout(), resume=True)
    assert curve(tmp_path) == pytest.approx(curve(unbroken), rel=1e-4)


@pytest.mark.extended
def test_a_failed_write_is_one_line_and_keeps_the_last_checkpoint(tmp_path, model, unbroken):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    run(tmp_path, Layout(), model=model, steps=2, **JOB)
    (message,) = set(run(tmp_path, Layout(tp=2), limit_files, resume=True, steps=4))
    assert "could not save step 4" in message and "step-000002 is intact" in message
    assert "\n" not in message and not (tmp_path / "checkpoints/partial").exists()
    run(tmp_path, Layout(), resume=True, steps=8)
    assert curve(tmp_path) == pytest.approx(curve(unbroken), rel=1e-4)


def test_a_run_that_was_killed_before_its_first_save_starts_again(tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    run(tmp_path / "run", Layout(), resume=True)
    assert curve(tmp_path / "run") == pytest.approx(curve(unbroken))


@pytest.mark.parametrize(
    "options, says",
    [
        ({}, "add --resume"),
        ({"resume": True, "seed": 1}, "--seed 0"),
        ({"resume": True, "model": "tiny"}, "trained with --model"),
        ({"resume": True, "data": __file__}, "other text"),
        ({"resume": True, "steps": 5}, "at step 8 already"),
    ],
)
def test_another_run_cannot_take_the_folder(unbroken, options, says):
    before = sorted(unbroken.rglob("*")), curve(unbroken)
    with pytest.raises(InputError, match=says):
        prepare(unbroken, Layout(), **options)
    assert (sorted(unbroken.rglob("*")), curve(unbroken)) == before


@pytest.mark.extended
def test_of_two_runs_that_start_together_only_one_gets_the_folder(tmp_path):
    first, second = (prepare(tmp_path, Layout(), steps=steps) for steps in (1, 2))
    with first.claim_folder(0), pytest.raises(InputError, match="still writing"):
        second.claim_folder(0)
    with pytest.raises(InputError, match="already has"):
        second.claim_folder(0)
    assert first.folder.read_record()[0].steps == 1


def test_another_format_or_a_cut_file_is_refused(tmp_path, unbroken):
    saved = checkpoint.latest(Path(shutil.copytree(unbroken, tmp_path / "run")) / "checkpoints")
    (saved / "__0_0.distcp").write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        prepare(tmp_path / "run", Layout(), resume=True)
    (saved / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2"):
        prepare(tmp_path / "run", Layout(), resume=True)


@pytest.mark.parametrize("name", ["__0_0.distcp", "checkpoint.json"])
def test_exporting_a_file_that_is_damaged_but_of_its_size_is_refused(tmp_path, unbroken, name):
    path = checkpoint.latest(shutil.copytree(unbroken, tmp_path / "run") / "checkpoints") / name
    path.write_bytes(b"\xff" * path.stat().st_size)
    with pytest.raises(InputError, match="damaged"):
        export(tmp_path / "run", tmp_path / "out")


def test_a_run_that_has_lost_its_tokens_and_its_text_asks_for_the_text(tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "run"
    text.write_text("some words")
    job = prepare(out, Layout(), data=str(text))
    job.claim_folder(0).release()
    job.corpus.path.unlink()
    moved = text.rename(tmp_path / "moved.txt")
    with pytest.raises(InputError, match="give --data the same text"):
        prepare(out, Layout(), resume=True)
    assert prepare(out, Layout(), resume=True, data=str(moved)).corpus.tokens == 12


@pytest.mark.extended
@pytest.mark.parametrize("name", ["tiny", None], ids=["dense", "experts"])
def test_transformers_loads_the_export_and_generates(tmp_path, model, name, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    job = prepare(tmp_path / "run", Layout(tp=2), model=name or model, steps=1, **JOB)
    shardlab.launch(rank, job, ranks=2, referee=False, backend="gloo")
    saved, folder = export(tmp_path / "run", tmp_path / "out"), tmp_path / "out"
    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=name is None)
    prompt = AutoTokenizer.from_pretrained(folder)("né", return_tensors="pt").input_ids
    assert prompt.tolist() == [list("né".encode())]
    ours, weights = load_gpt2(folder), checkpoint.read_weights(saved)
    assert all(torch.equal(param, weights(key)) for key, param in ours.named_parameters())
    torch.testing.assert_close(theirs(prompt).logits, ours(prompt))
    generated = theirs.generate(prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(generated[0, 3:], ours(generated)[0, 2:-1].argmax(-1))
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).decode(prompt[0].tolist()) == "né"
    with pytest.raises(InputError, match="exists already"):
        export(tmp_path / "run", folder)


@pytest.mark.parametrize("release", ["80535e9", "ae51f5b"])
def test_a_run_of_an_earlier_release_resumes_as_that_release_resumed_it(tmp_path, release):
    runs = shutil.copytree(ROOT / "tests" / "fixtures" / "runs", tmp_path / "runs")
    record = runs / release / "run.json"
    record.write_text(record.read_text().replace("FOLDER", str(runs)))
    run(runs / release, Layout(dp=2, zero=3), resume=True, steps=6)
    found = curve(runs / release)
    shutil.copy(runs / f"{release}.continued.jsonl", runs / release / "metrics.jsonl")
    assert len(found) == 3 * 6 and found == pytest.approx(curve(runs / release), rel=1e-4)


@pytest.mark.extended
def test_another_architecture_resumes_in_another_layout_and_not_as_a_gpt(tmp_path):
    def train_twice():
        cpu, tokens = torch.device("cpu"), torch.arange(32).view(4, 8)
        first, second = (
            Trainer(CONFIG, layout, cpu, batch=4, seq=8, model=Stranger)
            for layout in (Layout(tp=2, sp=True), Layout(pp=2))
        )
        first.step(tokens, tokens, 0.02)
        path = checkpoint.save(first, checkpoint.Progress(step=1), tmp_path)
        checkpoint.load(second, path)
        for _ in range(2):
            expected = first.step(tokens, tokens, 0.02)
            assert second.step(tokens, tokens, 0.02) == pytest.approx(expected, rel=1e-4)
        with pytest.raises(InputError, match="holds another model"):
            checkpoint.load(Trainer(CONFIG, Layout(pp=2), cpu, batch=4, seq=8), path)

    refereed(train_twice, ranks=2)
