"""What a `Posterior` keeps so that its chains can go on."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxrig._inputs import arrays
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Sampler, Settings, Static
from jaxrig._sampling.chains import Stepper
from jaxrig._sampling.kernels import NumPyroKernel
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.nuts import stored
from jaxrig._sampling.nuts.sampler import Nuts, Options
from jaxrig._sampling.run import Run


@dataclasses.dataclass(frozen=True)
class Sequel:
    """A finished run, with the options of jaxrig's NUTS or else the function that makes its kernel.

    Only the former can be saved or pickled, since the state of any other kernel is NumPyro's own.
    """

    run: Run
    kernel: Options | Callable[..., Any]

    def stepper(self, snapshot: Snapshot, devices: Devices) -> Stepper | None:
        """`None` if the chains do not have this model's log densities."""
        kernel = self.kernel.kernel if isinstance(self.kernel, Options) else self.kernel
        settings = Settings(self.run.warmup, ())
        frozen = Sampler(snapshot.call, Static.of(kernel), None, arrays.as_key(0), settings)
        if not isinstance(self.kernel, Options):
            return NumPyroKernel(frozen, kernel(arguments.thaw(frozen.call.model)), devices, None)
        nuts = Nuts(snapshot, frozen, len(self.run.chains.number), devices, None)
        return nuts if nuts.has_drawn(self.run.chains) else None

    def __getitem__(self, sets: np.ndarray) -> Self | None:
        return dataclasses.replace(self, run=self.run[sets]) if self.run.ok[sets].any() else None

    def saved(self) -> dict[str, Any] | None:
        if not isinstance(self.kernel, Options):
            return None
        return vars(self.run) | {"kernel": self.kernel._asdict()}

    @classmethod
    def restored(cls, saved: dict[str, Any] | None) -> Self | None:
        if saved is None:
            return None
        run = {name: x for name, x in saved.items() if name != "kernel"}
        run["chains"] = stored.chains_from(run["chains"])
        return cls(Run(**run), Options(**saved["kernel"]))

    def __reduce__(self) -> tuple[Any, ...]:
        is_own = isinstance(self.kernel, Options)
        return (Sequel, (self.run, self.kernel)) if is_own else (Sequel.restored, (None,))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
