"""Finds a reference that any code would match, so that a pass would mean nothing."""

from torch import Tensor

from vcollect.testing._trial import Trial, is_float

_NAN_ADVICE = (
    "Keep a row of ordinary inputs beside those that give NaN. If -inf masks some, the reference may compute "
    "0 * inf: replace the infinity before the product, since torch.where after it leaves a NaN gradient"
)


def fault(trial: Trial) -> str | None:
    """Says what was not compared, and how to mend that."""
    results, wanted = trial.reference.results, trial.task.wanted
    if not any(x.numel() for x in results):
        return "every result of reference_fn is empty. Pass inputs that give it some elements"
    for i, x in enumerate(results):
        if only_nan(x):
            name = "the result" if len(results) == 1 else f"result {i}"
            return f"{name} of reference_fn has only {_contents(x)}. {_NAN_ADVICE}"
    for i, x in zip(wanted, trial.reference.gradients, strict=True):
        if only_nan(x):
            return (
                f"the reference's gradient of input {i} has only {_contents(x)}. {_NAN_ADVICE}. To leave "
                "this gradient out, set requires_grad on other inputs alone, or call under torch.no_grad()"
            )
    asked = [i for i in wanted if trial.inputs[i].requires_grad]
    if asked and not trial.reference_has_gradient and any(map(is_float, results)):
        return (
            f"input {asked[0]} requires a gradient, but reference_fn gives none. Write it in differentiable "
            "torch operations, or call under torch.no_grad() to compare only values"
        )
    return None


def only_nan(x: Tensor) -> bool:
    """Zeros do not count beside NaN: they are what masked columns and ignored rows give in any code."""
    return is_float(x) and bool(x.isnan().any()) and bool((x.isnan() | (x == 0)).all())


def _contents(x: Tensor) -> str:
    return "NaN" if x.isnan().all() else "NaN and 0"
