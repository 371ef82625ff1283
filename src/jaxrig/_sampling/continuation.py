"""What a `Posterior` holds so that `extend` can continue its chains."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxrig._inputs import arrays
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import SharedInputs, Static, StaticSettings
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.numpyro_kernel import NumPyroKernel
from jaxrig._sampling.nuts import stored
from jaxrig._sampling.nuts.sampler import Nuts, NutsOptions
from jaxrig._sampling.run import Run
from jaxrig._sampling.stepper import Stepper


@dataclasses.dataclass(frozen=True)
class Continuation:
    """A finished run, with the options of jaxrig's NUTS or else the function that makes its kernel.

    Only the former can be saved or pickled, since the state of any other kernel is NumPyro's own.
    """

    run: Run
    kernel: NutsOptions | Callable[..., Any]

    def stepper(self, snapshot: Snapshot, devices: Devices) -> Stepper | None:
        """Return a stepper for the chains, or `None` if their log densities are not this model's.

        This check holds even where `StoredModel` has no signature to compare, as when `keep`
        dropped a site that cannot be drawn from its prior.
        """
        chains, settings = self.run.chains, StaticSettings(self.run.warmup, ())
        shared = SharedInputs(snapshot.call, None, None, arrays.as_key(0), settings)
        if isinstance(self.kernel, NutsOptions):
            nuts = Nuts(snapshot, shared, self.kernel, len(chains.number), devices, None)
            return nuts if nuts.executor.reproduces(chains) else None
        built = self.kernel(arguments.thaw(snapshot.call.model))
        return NumPyroKernel(shared._replace(kernel=Static.of(self.kernel)), built, devices, None)

    def __getitem__(self, sets: np.ndarray) -> Self | None:
        return dataclasses.replace(self, run=self.run[sets]) if self.run.ok[sets].any() else None

    def encode(self) -> dict[str, Any] | None:
        """Return what a saved posterior holds under the key "sequel"."""
        if not isinstance(self.kernel, NutsOptions):
            return None
        chains = stored.encode_chains(self.run.chains)
        return vars(self.run) | {"chains": chains, "kernel": self.kernel._asdict()}

    @classmethod
    def decode(cls, saved: dict[str, Any] | None) -> Self | None:
        if saved is None:
            return None
        run = {name: x for name, x in saved.items() if name != "kernel"}
        run["chains"] = stored.decode_chains(run["chains"])
        return cls(Run(**run), NutsOptions(**saved["kernel"]))

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.kernel, NutsOptions):
            return Continuation, (self.run, self.kernel)
        return Continuation.decode, (None,)  # so it unpickles as `None`

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
