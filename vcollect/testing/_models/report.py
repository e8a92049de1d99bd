"""Words a failure: the first module that differs, what is wrong, and the likely cause."""

from torch import nn

from vcollect.testing import _causes
from vcollect.testing._comparison import default_rtol, is_narrow
from vcollect.testing._models import causes
from vcollect.testing._models.names import owner_of
from vcollect.testing._models.recording import first_to_draw
from vcollect.testing._models.search import Difference, Search
from vcollect.testing._models.step import Job
from vcollect.testing._models.verdict import Verdict
from vcollect.testing._splits import Split


def describe(job: Job, split: Split, verdict: Verdict) -> str:
    """For a verdict that does not pass. It runs both models again, and records their modules."""
    loss_fault, wrong = verdict.loss_fault(), verdict.wrong_gradients()
    fault = loss_fault or wrong[-1].fault
    try:
        plain = job.run_plain(record=True).events
        ranks = [step.events for step in job.run_parallel(split, record=True)]
    except Exception as error:  # the difference stands, even if the model cannot be recorded
        return f"{fault}\n  note: no module is named, since recording them raised {error!r}"
    if drawing := first_to_draw(plain):
        return (
            f"cannot compare: {_title(job.model, drawing.module)} draws random numbers, as dropout does, "
            "and the ranks' draws need not be the plain model's. Set its probability to 0, or call eval() "
            f"on it\n  {fault}"
        )

    # Activations are many and their noise is not measured, so they get more room than the results.
    rtol = max(default_rtol(verdict.dtype) * (3 if is_narrow(verdict.dtype) else 10), verdict.rtol or 0)
    search = Search(plain, ranks, rtol)
    if found := search.forward(loss_fault is not None):
        place, cause = _place(job.model, found), causes.of_forward(found, job.model, verdict, split, rtol)
    elif loss_fault:
        place, cause = "no module differs in forward, so look at loss_fn", causes.of_loss(verdict, split)
    else:
        found, first = search.backward(wrong)
        fault = first.fault
        if found:
            place, cause = _place(job.model, found), causes.of_backward(found, split, rtol)
        else:
            place = f"the first module that differs is {_title(job.model, owner_of(first.name))}, in backward"
            cause = causes.of_gradient(first, job.model, verdict, split)
    return _causes.explained(f"{place}\n  {fault}", cause)


def _place(model: nn.Module, found: Difference) -> str:
    direction = "backward" if found.backward else "forward"
    tensor = ("the gradient of " if found.backward else "") + (
        "the output" if found.event.is_output else "the input"
    )
    if found.module is None:
        return (
            f"loss_fn differs first, in {direction}, at {tensor} of {_title(model, found.event.call.module)}"
        )
    place = f"the first module that differs is {_title(model, found.module)}, in {direction}"
    if not found.leaves_module:
        return f"{place}, at {tensor} of its `{found.event.call.module}`"
    return place + (f", in call {found.event.call.number + 1}" if found.event.call.number else "")


def _title(model: nn.Module, name: str) -> str:
    return f"{f'`{name}`' if name else 'the model itself'} ({type(model.get_submodule(name)).__name__})"
