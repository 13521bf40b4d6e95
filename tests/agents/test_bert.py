"""The encoder and its loader against transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

from scst_jax import ConfigError, pretrained, texts
from scst_jax.agents.bert import PAD, Architecture, Bert
from scst_jax.agents.continual import BertEncoder, Continual, Replay, Tasks
from scst_jax.envs.config import validate

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "set", "an", "alarm", "##s", "play", "music", "stop"]
SENTENCES = ["What's the weather in Zürich?", "ok", "Please move $1,200.50 from savings to checking " * 5]


def saved(folder, kind="Bert", **changes):
    """A tiny model with a head, whose weights are large enough for every one of them to matter."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=40, max_position_embeddings=12, **sizes, **changes
    )
    model = getattr(transformers, f"{kind}ForMaskedLM")(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return model.base_model


def random_tokens(rows, length=9, vocabulary=40):
    rng = np.random.default_rng(0)
    lengths = np.append(rng.integers(1, length, rows - 1), length)
    return np.where(np.arange(length) < lengths[:, None], rng.integers(2, vocabulary, (rows, length)), PAD)


def hidden_states(model, tokens):
    ids = torch.tensor(np.where(tokens == PAD, model.config.pad_token_id, tokens))
    return model(ids, attention_mask=torch.tensor(tokens != PAD)).last_hidden_state


def assert_matches(loaded, model, tokens):
    expected, real = hidden_states(model, tokens).detach().numpy(), (tokens != PAD)[..., None]
    bert, variables = Bert(loaded.architecture), {"params": loaded.params}

    @jax.jit
    def outputs(variables):
        packed = bert.apply(variables, tokens, slots=int(real.sum()) + 3, method="features")
        return bert.apply(variables, tokens), packed

    with jax.default_matmul_precision("highest"):
        states, packed = outputs(variables)
    np.testing.assert_allclose(states * real, expected * real, atol=1e-4)
    pooled = expected[:, 0] if loaded.architecture.pooling == "first" else expected.mean(1, where=real)
    np.testing.assert_allclose(packed, pooled, atol=1e-4)


@pytest.mark.parametrize(("kind", "pooling"), [("Bert", "first"), ("Roberta", "mean")])
def test_a_tiny_model_equals_transformers(kind, pooling, tmp_path):
    model = saved(tmp_path, kind, layer_norm_eps=1e-2)
    if pooling == "mean":
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    loaded = pretrained.load(tmp_path)
    assert loaded.architecture.pooling == pooling
    assert_matches(loaded, model, random_tokens(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("google/bert_uncased_L-2_H-128_A-2", "first"),
        ("sentence-transformers/all-MiniLM-L6-v2", "mean"),
        ("google-bert/bert-base-cased", "first"),
        ("FacebookAI/roberta-base", "first"),
    ],
)
def test_a_real_model_and_its_tokenizer_equal_transformers(name, pooling):
    loaded = pretrained.load(name)
    tokens = loaded.tokenize(SENTENCES, 24)
    expected = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, truncation=True, max_length=24)
    assert [row[row != PAD].tolist() for row in tokens] == expected["input_ids"]
    assert loaded.architecture.pooling == pooling
    assert_matches(loaded, transformers.AutoModel.from_pretrained(name).eval(), tokens)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgdw"])
def test_packed_fine_tuning_of_the_used_embeddings_equals_pytorchs_of_all(optimizer, tmp_path):
    model = saved(tmp_path, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    tokens, labels = random_tokens(12, vocabulary=25), np.arange(12) % 3
    encoder, renumbered = pretrained.load(tmp_path).encoder_for(tokens)
    assert encoder.architecture.vocabulary <= 23
    tasks = Tasks.of((renumbered, labels), (renumbered, labels), classes_per_task=3)
    rates = {"encoder_rate": 0.01, "head_rate": 0.03, "weight_decay": 0.5, "max_grad_norm": 0.3}
    learner = Continual(
        tasks, encoder.replace(room=24), 12, optimizer=optimizer, replay=Replay(1, 0), **rates
    )
    state, update = learner.init(jax.random.key(0)), jax.jit(Continual.update)

    head = torch.tensor(np.array(state.params["head"]), requires_grad=True)
    groups = [{"params": list(model.parameters()), "lr": 0.01}, {"params": [head], "lr": 0.03}]
    theirs = torch.optim.Adam(groups) if optimizer == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    for step in range(6):
        with jax.default_matmul_precision("highest"):
            state, metrics = update(learner, state, step)
        logits = hidden_states(model, tokens)[:, 0] @ head[:, :-1].T + head[:, -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
        theirs.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([*model.parameters(), head], 0.3)
        for group in groups:
            for parameter in group["params"]:
                parameter.data *= 1 - 0.5 * group["lr"]
        theirs.step()
    np.testing.assert_allclose(state.params["head"], head.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_rows_dropout_depends_on_its_salt_alone_and_has_its_rate():
    tokens, salts = random_tokens(6), jax.random.bits(jax.random.key(0), (6,))
    bert = Bert(Architecture(40, 9, 16, 2, 2, 24, attention_dropout=0.5))
    variables = jax.tree.map(lambda x: 5 * x, jax.jit(bert.init)(jax.random.key(0), tokens))
    encode = jax.jit(lambda *given: bert.apply(variables, *given, method="features"), static_argnums=2)
    padded = encode(tokens, salts, None)
    np.testing.assert_allclose(encode(tokens[::-2], salts[::-2], 40), padded[::-2], atol=1e-3)
    assert (abs(encode(tokens, salts + 1, None) - padded).max(1) > 0.1).all()

    bare, same = Bert(bert.architecture.replace(layers=0, dropout=0.25)), np.full((2000, 9), 7)
    dropped = bare.apply(variables, same, jax.random.bits(jax.random.key(1), (2000,)))
    kept = np.asarray(dropped != 0).reshape(2000, -1)
    np.testing.assert_allclose(dropped, (dropped != 0) * bare.apply(variables, same) / 0.75, rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    assert abs(np.corrcoef(kept.T) - np.eye(144)).max() < 0.11


def test_text_becomes_tasks_over_the_tokens_that_occur(tmp_path):
    saved(tmp_path)
    loaded = pretrained.load(tmp_path)
    assert loaded.tokenize(["Set ALARMS", "play an odd music alarm"], 6).tolist() == [
        [2, 5, 7, 8, 3, PAD],
        [2, 9, 6, 1, 10, 3],
    ]
    rows = [texts.Text(word, word, split) for word in ("play", "stop", "set") for split in texts.SPLITS[:2]]
    tasks, encoder = texts.prepare(rows, tmp_path, classes=2, classes_per_task=1, length=4)
    assert (tasks.sizes, tasks.test, encoder.architecture.vocabulary) == ((1, 1), None, 4)
    for name, tokens in zip(tasks.names, tasks.train.inputs, strict=True):
        np.testing.assert_array_equal(
            encoder.params["words"][tokens[1]], loaded.params["words"][WORDS.index(name)]
        )
    with pytest.raises(ConfigError, match="classes is 4, but the data has only 3"):
        texts.prepare(rows, tmp_path, classes=4)


def test_a_folder_that_cannot_be_used_is_explained(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json cannot be read"):
        pretrained.load(tmp_path)
    saved(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for changes, message in [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"num_hidden_layers": 3}, r"lacks the tensor encoder\.layer\.2"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ConfigError, match=message):
            pretrained.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="must be one safetensors file"):
        pretrained.load(tmp_path)


def test_a_model_that_cannot_be_downloaded_is_explained(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"could not be downloaded.*give a folder"):
        pretrained.load("nobody/no-such-model")


@pytest.mark.parametrize(
    ("row", "message"),
    [([1, 40], "token 40"), ([PAD, 1], "must begin"), ([1] * 4, "at most 3"), ([0.5, 1], "integer tokens")],
)
def test_tokens_that_do_not_fit_are_refused(row, message):
    pair = np.array([row, row]), [0, 1]
    with pytest.raises(ConfigError, match=message):
        validate(Continual(Tasks.of(pair, pair, classes_per_task=1), BertEncoder(Architecture(40, 3))))


def test_rows_padded_as_a_tokenizer_does_are_refused():
    with pytest.raises(ConfigError, match="run of the token 0"):
        BertEncoder().require_fit(np.array([[101, 7, 102, 0, 0]]))
