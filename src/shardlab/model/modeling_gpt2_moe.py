"""GPT-2 with MoE layers in place of its MLPs, as a transformers model.

This file is copied into an exported folder, where it must work without shardlab. Load that folder
with `trust_remote_code=True`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel


class MoE(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        experts, width = config.num_experts, config.n_embd
        ffn_size = config.n_inner or 4 * width
        self.top_k = config.num_experts_per_tok
        self.router = nn.Linear(width, experts, bias=False)
        up, down = torch.empty(experts, ffn_size, width), torch.empty(experts, width, ffn_size)
        self.experts = nn.ParameterDict({"up_weight": up, "down_weight": down})

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        gates, chosen = self.router(tokens).softmax(-1).topk(self.top_k)
        output = torch.zeros_like(tokens)
        for expert in chosen.unique():
            token_ids, choices = torch.where(chosen == expert)
            up, down = self.experts["up_weight"][expert], self.experts["down_weight"][expert]
            hidden = F.gelu(tokens[token_ids] @ up.T, approximate="tanh")
            output[token_ids] += gates[token_ids, choices, None] * hidden @ down.T
        return output.view_as(x)


class GPT2MoELMHeadModel(GPT2LMHeadModel):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        for block in self.transformer.h:
            block.mlp = MoE(config)
