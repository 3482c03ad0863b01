"""The fit's implicit gradients against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from regime_jax.reward import fit_reward


def inputs(rows=40):
    random = np.random.default_rng(0)
    differences = random.normal(size=(rows, 2, 3))
    differences[:4] = 0
    margins = np.tensordot(differences, [[2, -1, 1], [0.1, 0.2, 0]])
    labels = 0.05 + 0.9 * expit(margins + random.normal(size=rows))
    return {"differences": differences, "labels": labels, "weights": random.uniform(1, 2, rows)}


def summary(arguments):
    theta = fit_reward(**arguments).theta
    return jnp.sum(jnp.sin(theta + jnp.arange(theta.size).reshape(theta.shape))), theta


value_and_gradient = jax.jit(jax.value_and_grad(summary, has_aux=True))


def assert_matches_differences(function, arguments, names):
    random, gradient = np.random.default_rng(1), function(arguments)[1]
    for name in names:
        direction = random.normal(size=np.shape(arguments[name]))
        above, below = (
            function(arguments | {name: arguments[name] + step * direction})[0][0]
            for step in (1e-4, -1e-4)
        )
        expected = pytest.approx(float(above - below) / 2e-4, rel=1e-4, abs=1e-7)
        assert float(np.sum(gradient[name] * direction)) == expected, name


@pytest.mark.parametrize(("radius", "active"), [(0.05, 2), (1, 1), (10, 0)])
def test_given_ridge_and_radius(float64, radius, active):
    arguments = inputs() | {"ridge": np.float64(0.5), "radius": np.float64(radius)}
    norms = np.linalg.norm(value_and_gradient(arguments)[0][1], axis=1)
    assert np.isclose(norms, radius, rtol=1e-12).sum() == active
    assert_matches_differences(value_and_gradient, arguments, arguments)


@pytest.mark.parametrize(
    "settings",
    [{}, {"scale": np.array([1.0, 2, 3]), "radius": np.float64(1)}],
    ids=["own", "given"],
)
def test_through_the_chosen_ridge(float64, settings):
    arguments = inputs() | settings
    arguments["weights"] *= 1 if settings else 10
    assert_matches_differences(value_and_gradient, arguments, arguments)


def test_without_full_rank(float64):
    arguments = inputs() | {"ridge": np.float64(0), "radius": np.float64(np.inf)}
    arguments["differences"][:, 0, 1] = arguments["differences"][:, 0, 0]
    assert_matches_differences(value_and_gradient, arguments, ["labels", "weights"])


def test_second_derivatives_of_the_covariance(float64):
    def slope(ridge):
        return jax.grad(lambda at: fit_reward(**inputs(), ridge=at).covariance.sum())(ridge)

    function = jax.jit(jax.value_and_grad(lambda at: (slope(at["ridge"]), None), has_aux=True))
    assert_matches_differences(function, {"ridge": np.float64(2)}, ["ridge"])


@pytest.mark.parametrize("settings", [{}, {"ridge": 0.0, "radius": 1.0}], ids=["chosen", "plain"])
def test_finite_on_degenerate_data_in_a_float32_batch(settings):
    differences, labels, weights = inputs().values()
    cases = [
        (0 * differences, labels),
        (differences * [1, 0, 1], labels),
        (differences[..., [0, 0, 1]], labels),
        (differences, np.nan * labels),
        (differences, 1.0 * (differences[:, 0, 0] > 0)),
    ]

    def gradient(differences, labels):
        arguments = {"differences": differences, "labels": labels, "weights": weights}
        return jax.grad(summary, has_aux=True)(arguments | settings)[0]

    gradients = jax.jit(jax.vmap(gradient))(*map(np.stack, zip(*cases, strict=True)))
    for name, values in gradients.items():
        assert np.isfinite(values).all(), name


def test_memory_does_not_grow_with_iterations():
    def stored(limit):
        def backward(differences):
            return jax.vjp(
                lambda rows: fit_reward(rows, inputs()["labels"], max_iterations=limit).theta,
                differences,
            )[1]

        residuals = jax.eval_shape(backward, inputs()["differences"])
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert 0 < stored(10) == stored(10_000)
