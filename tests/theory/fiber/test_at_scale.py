"""Over 10,000 audited frames, and real BERT features. CLINC150 may name a copy of `data_full.json`."""

import os
from collections import Counter

import numpy as np
import pytest
from fiber_frames import HAZARDS, audited, least_norm, ordinary, write
from scipy.special import softmax

from scst_jax import texts
from scst_jax.envs.config import ConfigError
from scst_jax.theory import fiber

pytestmark = pytest.mark.slow
CLASSES, EXAMPLES = 30, 16


@pytest.mark.parametrize(
    ("sizes", "each"), [((6, 4, 5, 48), 600), ((6, 4, 5, 769), 100), ((4, 2, 3, 4096), 25)], ids=str
)
def test_no_false_certificate_among_synthetic_frames(rng, sizes, each):
    endings = audited(hazard(rng, ordinary(rng, *sizes)) for hazard in HAZARDS for _ in range(each))
    print(endings)
    assert endings["COMMITTED"] > endings.total() / 3


@pytest.fixture(scope="module", params=["google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-cased"])
def features(request):
    """Frozen [CLS] features with a 1 appended, of shape (CLASSES, EXAMPLES, d)."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        data = texts.clinc150(os.environ.get("CLINC150"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
        model = transformers.AutoModel.from_pretrained(request.param).eval()
    except (ConfigError, OSError) as error:
        pytest.skip(f"needs the data and the model: {error}")
    classes = []
    for intent in sorted({label for _, label, _ in data})[:CLASSES]:
        batch = [text for text, label, _ in data if label == intent][:EXAMPLES]
        with torch.no_grad():
            classes.append(
                model(**tokenizer(batch, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
            )
    return np.pad(np.stack(classes), ((0, 0), (0, 0), (0, 1)), constant_values=1)


def real_frames(rng, features, count):
    """The paper's first frame: 8 rows of the newest ten classes, and one of each of the 20 older ones.

    The heads are early, middle and late iterates of a fit to three quarters of the examples.
    """
    rows = features[:, : 3 * EXAMPLES // 4].reshape(-1, features.shape[-1])
    targets = np.eye(CLASSES, dtype=np.float32).repeat(3 * EXAMPLES // 4, 0)
    head, velocity, heads = rng.normal(0, 0.02, (CLASSES, rows.shape[1])).astype(np.float32), 0, []
    for step in range(1, 401):
        velocity = 0.9 * velocity + (softmax(rows @ head.T, 1) - targets).T @ rows / len(rows)
        head = head - 0.03 * velocity
        if step in (25, 100, 400):
            heads.append(head)
    for _ in range(count):
        protected = rng.choice(features[20:].reshape(-1, rows.shape[1]), 8, replace=False)
        history = features[np.arange(20), rng.integers(EXAMPLES, size=20)]
        yield fiber.make_frame(heads[rng.integers(3)], protected, history, np.arange(20))


def test_no_false_certificate_among_real_frames(rng, features):
    frames = enumerate(real_frames(rng, features, 720))
    endings = audited(HAZARDS[index % len(HAZARDS)](rng, frame) for index, frame in frames)
    print(endings)
    assert endings["COMMITTED"] > 100


def test_real_writes_one_percent_under_the_cap_commit_and_are_the_least_norm_ones(rng, features):
    """At the cap of 1, and at the tightest cap that leaves 1%."""
    tried, committed, errors = Counter(), Counter(), []
    for frame in real_frames(rng, features, 1000):
        ideal = least_norm(frame)[1]
        norm = np.linalg.norm(ideal)
        for name, cap in (("default", 1), ("tightest", norm / 0.99)):
            if 0 < norm <= 0.99 * cap * (1 + 1e-12):
                result = write(frame._replace(cap=cap))
                tried[name] += 1
                if int(result.outcome) == fiber.Outcome.COMMITTED:
                    committed[name] += 1
                    gap = np.asarray(result.head, np.float64) - frame.head - ideal
                    errors.append([np.linalg.norm(gap), np.linalg.norm(gap) / norm])
    print(tried, committed, np.max(errors, 0), np.quantile(errors, 0.99, 0))
    assert all(committed[name] >= 0.99 * tried[name] > 100 for name in ("default", "tightest"))
    assert np.max(errors, 0)[0] < 1e-4
