"""Fine-tuning with transformers: each batch padded only to its longest row, and fused AdamW."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import BertConfig, BertModel


def main(case: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(case["cores"])
    torch.manual_seed(0)
    make = runpy.run_path(str(Path(__file__).parents[1] / "text_batches.py"))["make"]
    tokens, labels, batches = map(torch.tensor, make(case))
    sizes = {
        "vocab_size": case["vocabulary"],
        "hidden_size": case["width"],
        "num_hidden_layers": case["layers"],
        "num_attention_heads": case["heads"],
        "intermediate_size": 4 * case["width"],
        "max_position_embeddings": tokens.shape[1],
    }
    encoder: Any = BertModel(BertConfig(**sizes), add_pooling_layer=False)
    head = torch.nn.Linear(case["width"], case["classes"])
    groups = [{"params": encoder.parameters(), "lr": case["rate"]}, {"params": head.parameters()}]
    adamw = torch.optim.AdamW(groups, lr=1e-3, fused=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        rows = tokens[ids]
        rows = rows[:, (rows >= 0).any(0)]
        mask = rows >= 0
        states = encoder(rows.clamp(min=0), attention_mask=mask).last_hidden_state
        first = case["pooling"] == "first"
        features = states[:, 0] if first else (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        loss = torch.nn.functional.cross_entropy(head(features), labels[ids])
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([*encoder.parameters(), *head.parameters()], 1.0, foreach=True)
        adamw.step()
        return loss

    step(batches[0])
    began = time.perf_counter()
    losses = [step(ids).item() for ids in batches[1:]]
    return {"compile_seconds": 0.0, "run_seconds": time.perf_counter() - began, "outcomes": losses[-1:]}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
