import numpy as np
import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight

from scst_jax import ConfigError, analysis
from scst_jax.analysis import svm
from scst_jax.benchmarks.plsc_errors import smooth_noise


class BalancedSVC(LinearSVC):
    """With more than two classes, `class_weight` would leave "the rest" unweighted."""

    def fit(self, x, labels):
        return super().fit(x, labels, compute_sample_weight("balanced", labels))


@pytest.mark.parametrize(("split", "edges"), [("episodes", [1]), ("steps", [1]), ("episodes", [-1, 0.5])])
def test_accuracy_is_scikit_learns_on_the_same_folds(pair, rng, split, edges):
    x, mask = pair[0], rng.random((20, 60)) < 0.8
    labels = np.digitize(pair[1][..., 0] + x[..., 0], edges)
    found = analysis.decode(x, labels, mask=mask, split=split)
    model = LinearSVC(class_weight="balanced", tol=1e-9) if len(edges) == 1 else BalancedSVC(tol=1e-9)
    options = {"cv": PredefinedSplit(found.folds[mask]), "scoring": "balanced_accuracy"}
    expected = cross_val_score(make_pipeline(StandardScaler(), model), x[mask], labels[mask], **options)
    assert found.balanced_accuracy == pytest.approx(expected.mean(), abs=1e-9)
    assert (found.folds[~mask] == -1).all()
    assert all(len(set(folds[folds >= 0])) == 1 for folds in found.folds) == (split == "episodes")


@pytest.mark.parametrize(("steps", "noise"), [(300, 1), (300, 0), (10, 1)])
def test_the_classifier_is_liblinears_even_when_the_classes_separate(steps, noise, rng):
    x = rng.standard_normal((steps, 20))
    positive = x[:, 0] + noise * rng.standard_normal(steps) > 0
    expected = LinearSVC(C=30, fit_intercept=False, dual=False, tol=1e-12).fit(x, positive).coef_[0]
    np.testing.assert_allclose(svm.fit(x, positive, np.full(steps, 30.0)), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(20, 60), (1200,)])
def test_unrelated_slow_labels_are_decoded_only_through_leaking_folds(shape, rng):
    x, labels = (
        smooth_noise(rng, 1, 1200, 60).reshape(*shape, 60),
        smooth_noise(rng, 1, 1200, 1).reshape(shape) > 0,
    )
    assert analysis.decode(x, labels).balanced_accuracy == pytest.approx(0.5, abs=0.12)
    assert analysis.decode(x, labels, split="steps").balanced_accuracy > 0.75


def test_the_null_keeps_what_the_clock_alone_decodes(pair, key):
    x = pair[0]
    clock = analysis.decode(x, np.tile(np.sin(np.arange(60) / 7) > 0, (20, 1)), key=key, draws=19)
    assert (clock.balanced_accuracy > 0.9, clock.p_value > 0.05) == (True, True)
    assert analysis.decode(x, x[..., 0] > x[..., 0].mean(axis=0), key=key, draws=19).p_value == 1 / 20


def test_a_class_for_each_episode_and_a_covariate_that_explains_it(rng):
    arousal = rng.standard_normal(200)
    x = rng.standard_normal((200, 5, 4)) + 3 * arousal[:, None, None]
    x[..., 2] = 1
    labels = np.where(arousal > 0, "alert", "calm")
    found = analysis.decode(x, labels)
    assert found.balanced_accuracy > 0.9
    assert (found.classes.tolist(), found.usage.left_out_units) == (["alert", "calm"], {"x": (2,)})
    assert analysis.decode(x, labels, covariates=arousal).balanced_accuracy == pytest.approx(0.5, abs=0.06)


def test_steps_with_no_label_are_left_out_on_request(pair):
    labels = np.where(pair[1][..., 0] > 0, pair[0][..., 0] > 0, np.nan)
    found = analysis.decode(pair[0], labels, drop_missing=True)
    assert found.usage.left_out_steps == np.isnan(labels).sum()
    assert (
        found.balanced_accuracy == analysis.decode(pair[0], labels, mask=~np.isnan(labels)).balanced_accuracy
    )


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.ones(20, int), {}, "a single class, 1"),
        (np.arange(20) < 10, {"mask": np.arange(20) < 10}, "a single class, True"),
        (np.arange(20) < 1, {}, "class True occurs in only one episode"),
        (np.eye(20, 60), {"min_count": 50}, "has 20 steps, fewer than min_count=50"),
        (np.arange(1200).reshape(20, 60), {}, "Bin a continuous variable"),
        (np.full(20, np.nan), {}, "labels has NaN"),
        (np.array([None, "a"] * 10), {}, "none missing"),
        (np.ones(19), {}, r"labels has shape \(19,\)"),
    ],
)
def test_bad_labels_are_named(pair, labels, options, message):
    with pytest.raises(ConfigError, match=message):
        analysis.decode(pair[0], labels, **options)
