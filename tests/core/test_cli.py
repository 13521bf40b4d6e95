import json

import pytest

import scst_jax as scst
from scst_jax import agents, studies
from scst_jax.cli import main
from scst_jax.cli.flags import read_changes, read_sweep

TRAIN = "train ppo --env gymnax/CartPole-v1"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_reach_any_field():
    words = "--learning-rate 1e-3 --epochs=2 --env.delta -0.5 --max-grad-norm None --normalize-observations"
    assert read_changes(agents.two_step_ppo(), words.split()) == {
        "learning_rate": 0.001,
        "epochs": 2,
        "env.delta": -0.5,
        "max_grad_norm": None,
        "normalize_observations": True,
    }
    assert read_changes(studies.find("two-step")(), ["--ranks", "3"]) == {"ranks": (3,)}
    assert read_sweep(["a=(8,8),[4],x, 1e-3"]) == {"a": [(8, 8), [4], "x", 0.001]}


def test_a_study_that_could_not_begin_leaves_its_folder_free(tmp_path, capsys):
    for label in ("one", "two"):
        assert main(f"run two-step --preset smoke --ppo.logged-info {label} --out x".split()) == 1
        assert f"Unknown info label '{label}'" in capsys.readouterr().err


def test_train_resume_and_report(tmp_path, capsys):
    small = "--num-envs 4 --rollout-steps 16 --network.hidden 8 --sweep learning-rate=0,1e-2"
    assert main(f"{TRAIN} --seeds 2 --steps 100 {small}".split()) == 0
    assert "note: 100 steps rounded up to 128" in capsys.readouterr().err
    (folder,) = (tmp_path / "runs").iterdir()
    assert main(["resume", str(folder), "--steps", "256"]) == 0
    (folder / "report.html").unlink()
    assert main(["report", str(folder)]) == 0
    assert "256 steps each" in (folder / "report.html").read_text()
    returns = scst.load(folder).metrics["eval_return"]
    assert dict(returns.sizes) == {"learning_rate": 2, "seed": 2, "step": 4}
    finals = json.loads((folder / "summary.json").read_text())["final"]
    means = [each["mean"] for each in finals if each["metric"] == "eval_return"]
    assert means == pytest.approx(returns.isel(step=-1).mean("seed").values)


def test_list_shows_every_study(capsys):
    assert main(["list"]) == 0
    assert set(studies.STUDIES) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run two-step --seeds 0", "seeds is 0"),
        ("run two-step --ranks 0", "ranks is (0,)"),
        ("run two-step --ranks 65", "rank is 65"),
        ("run two-step --ppo.network.rank 3", "Use ranks"),
        ("run two-step --ppo.learning-rate nan", "learning_rate is nan"),
        ("run two-step --ppo.minibatches 3", "minibatches is 3"),
        ("run two-stp", "Did you mean 'two-step'"),
        ("run two-step --preset papr", "Did you mean 'paper'"),
        ("train ppo --env gymnax/CartPol-v1", "Did you mean 'gymnax/CartPole-v1'"),
        (f"{TRAIN} --sweep lerning_rate=1,2", "Did you mean 'learning_rate'"),
        (f"{TRAIN} --seeds 0", "seeds is 0"),
        (f"{TRAIN} --epochs", "needs a value"),
        ("resume nowhere", "holds no run"),
        ("bench cartpol-16", "Did you mean 'cartpole-16'"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, message, capsys, tmp_path):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())
