"""Map how many samples recovery needs as a network becomes ill conditioned."""

import warnings

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxrl_recover as rr

DIM, WIDTH, TRIALS = 16, 3, 8  # On a GPU, raise these. Nothing else changes.
RATIOS, KAPPAS = jnp.array([1, 1.25, 1.5, 2, 3, 4]), jnp.array([1.0, 3, 10, 30])
family = rr.TwoLayer(WIDTH)


def experiment(key: jax.Array, ratio: jax.Array, kappa: jax.Array) -> dict:
    teacher_key, input_key, fit_key = jax.random.split(key, 3)
    teacher = rr.envs.teacher(teacher_key, DIM, WIDTH, kappa=kappa)
    x = jax.random.normal(input_key, (4 * DIM * WIDTH, DIM))
    # A weight of 0 leaves a row out, so one compiled program serves every number of samples.
    used = jnp.arange(len(x)) < ratio * DIM * WIDTH
    fit = rr.recover(fit_key, family, x, teacher(x), weights=used)
    return {"ok": fit.ok, "error": rr.parameter_error(fit.model, teacher)}


ratios, kappas, _ = np.meshgrid(RATIOS, KAPPAS, range(TRIALS))
with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):  # Some must fail.
    found = rr.sweep(jax.random.key(0), experiment, ratios.ravel(), kappas.ravel())
ok, error = (np.reshape(found[name], ratios.shape) for name in ("ok", "error"))

# The status never sees the teacher, so the errors show how far it can be believed. With very few
# samples, none may fall between two nearly parallel units, and those then pass for one.
right = error < 1e-3
print(f"{ok.sum()} of {ok.size} fits are ok, and {np.sum(ok & ~right)} of those are wrong.")
assert np.mean(ok & ~right) < 0.02
assert not ok[:, 0].any() and (ok & right)[0, -1].all()

figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained", sharey=True)
for ax, title, success in zip(axes, ("Right weights", "Status ok"), (right, ok), strict=True):
    image = ax.imshow(success.mean(axis=2), vmin=0, vmax=1, origin="lower", aspect="auto")
    ax.set_xticks(range(len(RATIOS)), [f"{ratio:g}" for ratio in RATIOS.tolist()])
    ax.set(title=title, xlabel="Samples for each parameter")
axes[0].set_yticks(range(len(KAPPAS)), [f"{kappa:g}" for kappa in KAPPAS.tolist()])
axes[0].set_ylabel("Condition number")
figure.colorbar(image, ax=axes, label="Share of trials")
figure.savefig("phase_diagram.png")
