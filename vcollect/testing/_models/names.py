"""Finds the plain model's name for each module and parameter of the parallel one."""

from collections.abc import Iterator

from torch import nn


class Names:
    """Made from a copy of the plain model, before `parallelize` changes that."""

    def __init__(self, plain: nn.Module) -> None:
        # The keys are the objects themselves, so one that `parallelize` drops cannot pass its id on.
        self._by_module = {module: name for name, module in plain.named_modules()}
        self._by_parameter = {parameter: name for name, parameter in plain.named_parameters()}
        self._modules = dict(plain.named_modules(remove_duplicate=False))
        self._parameters = dict(plain.named_parameters(remove_duplicate=False))

    def modules(self, parallel: nn.Module) -> dict[str, nn.Module]:
        """What stands in each plain module's place. Of a module and its wrappers, that is the outermost."""
        found: dict[str, nn.Module] = {}
        for name, module in self._walk(parallel, ""):
            found.setdefault(self._by_module[self._modules[name]], module)
        return found

    def parameters(self, parallel: nn.Module) -> dict[nn.Parameter, str]:
        """The plain name of each parameter that has one. Tied parameters go by their first name."""
        found = {}
        for prefix, module in self._walk(parallel, ""):
            for key, parameter in module.named_parameters(recurse=False):
                if parameter in self._by_parameter:
                    found[parameter] = self._by_parameter[parameter]
                elif (plain := self._parameters.get(_joined(prefix, key))) is not None:
                    found[parameter] = self._by_parameter[plain]
        return found

    def _walk(self, module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
        name = self._by_module.get(module, name)
        yield name, module
        for key, child in module.named_children():
            # A key that the plain model lacks is a wrapper's, such as DDP's "module", and adds no level.
            path = _joined(name, key)
            yield from self._walk(child, path if path in self._modules else name)


def owner_of(name: str) -> str:
    """The name of the module that holds this parameter or module."""
    return name.rpartition(".")[0]


def _joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
