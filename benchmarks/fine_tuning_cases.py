"""Full fine-tuning from random weights, with dropout, clipping and AdamW, on the same batches of 48 rows.

Every contender holds only the embeddings of as many tokens as the studies' part of CLINC150 uses.
"""

from .harness import Case, Contender, Settings

CONTENDERS = (
    Contender("scst-jax", "fine_tuning.py", one_core=True),
    Contender("PyTorch and transformers", "peers/torch_fine_tuning.py", one_core=True),
)


def _case(model: str, **sizes: float | str) -> Case:
    settings: Settings = {"vocabulary": 3_170, "classes": 50, "rows": 48, "pooling": "first", **sizes}
    about = f"fine-tuning {model} on rows as long as CLINC150's"
    return Case(about, settings, CONTENDERS, lambda case: case["updates"] * case["rows"], "rows", "last loss")


CASES = {
    "fine-tune-small": _case("a 2-layer BERT", width=128, layers=2, heads=2, rate=1e-3, updates=160),
    "fine-tune-minilm": _case("MiniLM", width=384, layers=6, heads=12, pooling="mean", rate=5e-5, updates=16),
    "fine-tune-base": _case("BERT-base", width=768, layers=12, heads=12, rate=2e-5, updates=4),
}
