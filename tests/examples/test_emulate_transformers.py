"""examples/emulate_transformers.py, on model types that the planner does not know."""

import re
import runpy

import pytest

from tests.support import ROOT

SIZES = {"num_hidden_layers": 2, "vocab_size": 4096, "pad_token_id": 0}


@pytest.fixture
def main(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return runpy.run_path(str(ROOT / "examples" / "emulate_transformers.py"))["main"]


@pytest.mark.parametrize(
    ("kind", "file", "flags"),
    [
        pytest.param("gpt_oss", "config.json", ["--recompute"], marks=pytest.mark.extended),
        pytest.param("gemma3_text", "", [], marks=pytest.mark.slow),
        pytest.param("olmo2", "", [], marks=pytest.mark.slow),
        pytest.param("granitemoe", "", ["--recompute"], marks=pytest.mark.slow),
    ],
)
def test_it_prints_the_speed_and_a_shard_of_adams_state(kind, file, flags, main, tmp_path, capsys):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **SIZES)
    config.save_pretrained(tmp_path)
    main([str(tmp_path / file), "--cluster", "h200:64", "--batch", "2", "--seq", "512", *flags])
    said = capsys.readouterr().out
    assert "per GPU (if 64 ranks each have 1,024 different tokens), MFU" in said
    with torch.device("meta"):
        params = AutoModelForCausalLM.from_config(config).parameters()
    # FSDP2 shards dimension 0. So with a stack of 8 experts, 8 ranks hold an eighth each.
    on_rank_0 = sum(param.chunk(64)[0].numel() for param in params)
    number, unit = re.search(r"optimizer state ([\d.]+) ([MG])B", said).groups()
    state = float(number) * {"M": 1e6, "G": 1e9}[unit]
    assert state == pytest.approx(8 * on_rank_0, rel=0.01)


@pytest.mark.extended
def test_a_folder_without_a_config_gets_a_message(main, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read the config of"):
        main([str(tmp_path)])
