"""Checks that a checkpoint's folder belongs to this job, and locks it.

The folder's manifest holds digests of the items, `args`, the results' types and the function.

- The items must match, although a job may append to them. So must `args` and the types.
- If the function's digest matches, a few saved items are still recomputed, since a host callback
  can read state that no digest covers.
- If it differs, and so does `traced_with`, such as the version of JAX, recomputed items decide.
- If jaxrig's solver has been revised, the saved fits are recomputed. They stay if all are still
  right, and are otherwise moved to a subfolder.
"""

import contextlib
import json
import re
import shutil
import time
import uuid
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

import jaxrig
from jaxrig._config import state
from jaxrig._inputs.arrays import WIDENED
from jaxrig._jaxpr import callbacks, digest
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.host.buffers import HostResults
from jaxrig._parallel.host.checkpoints import digests, revisions, spot_checks, version_0_2
from jaxrig._parallel.host.checkpoints.chunks import (
    LOCK,
    MANIFEST,
    PARTIAL,
    ChunkFiles,
    file_errors,
    stacked,
)
from jaxrig._parallel.host.checkpoints.locks import FolderLock
from jaxrig._parallel.host.checkpoints.spot_checks import SpotChecks
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace
from jaxrig._support import jax_internals
from jaxrig._support.errors import warn

FORMAT = 1

_SUPERSEDED = "superseded-"
_PARTIALS = re.compile(rf"{PARTIAL}(\.\d+)?")
# What file managers, Jupyter and NFS leave in any folder.
_IGNORED = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|\.nfs\w+|\._.*")

_MAX_MANIFEST_BYTES = 2**24
_PRNG_OPTION = "jax_threefry_partitionable"
_CALLBACKS = f"callbacks of {callbacks.PYTHON}"
_ITEMS_TO_COMPARE = 64  # this many are recomputed when the digests cannot decide
_MIN_SHARE_THAT_AGREES = 0.75  # where a method fails, rounding moves the point at which it stops
_MIN_SHARE_AFTER_REVISION = 0.25  # the revision may have corrected the rest
_SECONDS_AFTER_REVISION = 60
_DIFFERENCES = {
    "args": "other args or another key",
    "results": "results of another shape or precision",
}


class Checkpoint(ChunkFiles):
    """A context manager that validates a checkpoint's folder, and holds its lock."""

    def __init__(
        self, folder: Path, trace: Trace, job: Job, checks: SpotChecks, may_grow: bool
    ) -> None:
        super().__init__(folder, uuid.uuid4().hex, trace, job.length)
        self._checks, self._trace, self._job, self._may_grow = checks, trace, job, may_grow
        self._digests = digests.JobDigests(job, trace)
        cost = trace.program.cost_with_prologue
        self._callbacks = callbacks.of_users(trace.program.source)
        self._has_callbacks = callbacks.any_in(trace.program.source)
        # These are read only as the program is compiled or run, so its digest misses them.
        self._variables = callbacks.variables(self._callbacks)
        if any(name.startswith(("random_", "threefry")) for name in cost.primitives):
            self._variables[_PRNG_OPTION] = str(jax_internals.option(_PRNG_OPTION))
        # These can change the traced program, and so its digest, without changing what it computes.
        traced_with: list[object] = [jax.__version__]
        if "jaxrig_loop" in cost.primitives:
            traced_with += [jaxrig.__version__, len(cost.mesh_devices)]
            traced_with += map(state.current, ("compiler_tuning", "deterministic"))
        if "jaxrig_kernel" in cost.primitives:
            traced_with.append("kernels")
        if frozen.functions_in(job.template.fill(job.broadcast_args)):
            traced_with.append("frozen")  # a second trace folds more constants
        scopes = revisions.scopes(trace)
        self._revisions = [name for name in scopes if name.startswith(revisions.SCOPE)]
        traced_with += self._revisions + [WIDENED] * (WIDENED in scopes)
        if self._has_callbacks:
            traced_with.append(_CALLBACKS)
        self._manifest: dict[str, Any] = {
            "format": FORMAT,
            "run": self.run,
            "items": job.length,
            "traced_with": traced_with,
            "digests": self._digests.of_parts(),
            "by_value": self._digests.by_value(),
            "variables": dict(self._variables),
        }
        self._lock = FolderLock(folder / LOCK)

    def __enter__(self) -> Self:
        own = self._manifest
        with contextlib.ExitStack() as stack, file_errors(self._folder):
            self._validate_folder()  # before locking too, to leave no lock file in a wrong folder
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise self._error("is in use by another run", "Wait for it, or")
            stack.callback(self._lock.release)
            if not self._validate_folder():
                self._write_manifest()
            elif self._is_revised(self._manifest):
                self._upgrade(own)
            elif self._job.length not in self._prefix_digests(self._manifest):
                self._manifest |= self._entries_for_new_length(self._manifest)
                self._write_manifest()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def restore(self, buffer: HostResults) -> list[range]:
        """Fill in the saved results and return the missing spans, unless the lock was lost."""
        if not self._lock.is_held:
            remedy = "Repeat the call to go on from what is saved, or"
            raise self._error("has been taken over by a later call", remedy)
        self._lock.note_use()
        return super().restore(buffer)

    def flush(self, buffer: HostResults) -> None:
        """Save the finished results, and stop tracking variables that changed during the run.

        Such a variable is a callback's log or cache, so it must not prevent a resumption.
        """
        if self._callbacks:
            now = self._variables | callbacks.variables(self._callbacks)
            saved = self._manifest.get("variables", {})
            if changed := [name for name in saved if now.get(name) != self._variables.get(name)]:
                self._manifest["variables"] = {n: x for n, x in saved.items() if n not in changed}
                with file_errors(self._folder):
                    self._write_manifest()
        super().flush(buffer)

    def _write_manifest(self) -> None:
        text = json.dumps(self._manifest, indent=1)
        self._write(MANIFEST, lambda file: file.write(text.encode()))

    def _validate_folder(self) -> bool:
        """Return whether the folder already holds this job, and raise if it holds anything else."""
        names = self._scan_folder()
        ours = {MANIFEST, LOCK, *(path.name for path in self._chunks)}
        ours.update(filter(_PARTIALS.fullmatch, names))
        ours.update(name for name in names if name.startswith(_SUPERSEDED))
        ours.update(filter(_IGNORED.fullmatch, names))
        if others := [name for name in names if name not in ours]:
            raise self._error(f"holds other files, such as {others[0]!r}", "Move them, or")
        if MANIFEST not in names and not self._chunks:
            return False
        saved = self._read_manifest()
        self._check_items(saved)
        if saved["run"] != self.run:
            self.run = saved["run"]
            self._check_function_and_args(saved)
        self._manifest = saved
        return True

    def _read_manifest(self) -> dict[str, Any]:
        damaged = self._error(f"has lost its {MANIFEST}, or that is damaged")
        try:
            with (self._folder / MANIFEST).open("rb") as file:
                saved = json.loads(file.read(_MAX_MANIFEST_BYTES))
        except (FileNotFoundError, ValueError, RecursionError) as error:
            raise damaged from error
        match saved:
            case {"format": int(number)} if number > FORMAT:
                raise self._error(f"has format {number}, of a later jaxrig", "Upgrade, or")
            case {
                "run": str(),
                "items": int(),
                "traced_with": [str(), *_],
                "digests": dict(parts),
            } if (
                parts.keys() >= self._manifest["digests"].keys()
                and isinstance(saved.get("variables", {}), dict)
                and isinstance(earlier := saved.get("earlier", {}), dict)
                and all(map(str.isdecimal, earlier))
            ):
                return dict(saved)
        raise damaged

    def _prefix_digests(self, saved: dict[str, Any]) -> dict[int, str]:
        """Return the items' digest, by length, of each past run that is a prefix of this job."""
        jobs = {int(n): x for n, x in saved.get("earlier", {}).items()}
        jobs[saved["items"]] = saved["digests"]["xs"]
        for length in sorted(jobs, reverse=True):
            if length <= self._job.length and self._digests.of_items(length) == jobs[length]:
                return {n: x for n, x in jobs.items() if n <= length}
        return {}

    def _check_items(self, saved: dict[str, Any]) -> None:
        """Check that this job's items begin with all those for which the folder holds results."""
        length, known = self._job.length, max(self._prefix_digests(saved), default=None)
        if known == length == saved["items"]:
            return
        if known is not None and self._may_grow:
            is_repeated = known == length and not self._is_revised(saved)
            if is_repeated or all(extent.stop <= known for extent in self._chunks.values()):
                return
        remedy = "Delete it to start again, or"
        if self._may_grow and length != saved["items"]:
            remedy = f"A job may only add items after its {saved['items']:,}. {remedy}"
        raise self._error("is from a run with other items (xs, or n)", remedy)

    def _entries_for_new_length(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the entries of a manifest that change when it adopts this job's items."""
        length = self._job.length
        return {
            "items": length,
            "digests": saved["digests"] | {"xs": self._digests.of_items(length)},
            "earlier": {str(n): x for n, x in self._prefix_digests(saved).items() if n < length},
        }

    def _check_function_and_args(self, saved: dict[str, Any]) -> None:
        """Check that the saved run had the same function, `args` and types of results."""
        theirs, ours = saved["digests"], self._manifest["digests"]
        if saved.get("by_value") == self._manifest["by_value"]:
            theirs = theirs | {"args": ours["args"], "fn": ours["fn"]}
        differences = [part for part in _DIFFERENCES if theirs[part] != ours[part]]
        if is_revised := self._is_revised(saved):
            earlier_types = self._layout.without_roots(self._layout.types)
            if theirs["results"] == digests.of_types(earlier_types):
                differences = [part for part in differences if part != "results"]
            # `args` may come from the revised method too, as a bootstrap starts from its fit.
            if set(differences) <= {"args"} and self._is_recognised(bool(differences)):
                return
        if differences:
            raise self._error(f"is from a run with {_DIFFERENCES[differences[0]]}")
        other = "is from another function, or one that captured other values"
        if is_revised:
            raise self._error(f"{other}, or an earlier jaxrig's solver gave it other results")
        digest_now, traced_with, variables = self._identity_as_saved(saved)
        if theirs["fn"] == digest_now:
            self._check_hidden_state(saved, variables)
        elif saved["traced_with"] == traced_with:
            raise self._error(other)
        elif not self._is_same_by_results():
            then, now = saved["traced_with"][0], jax.__version__
            versions = "" if then == now else f" (it ran on JAX {then}, and this is {now})"
            raise self._error(other + versions)

    def _identity_as_saved(self, saved: dict[str, Any]) -> tuple[str, list[Any], dict[str, str]]:
        """Return this job's digest of `fn`, `traced_with` and variables, for comparing.

        They are computed as the release that wrote the manifest `saved` would have done.
        """
        trace, variables, then = self._trace, self._variables, saved["traced_with"]
        traced_with = list(self._manifest["traced_with"])
        of_callback: digest.OfCallback = callbacks.identity
        if trace.plain and "by_value" not in saved:  # version 0.2 traced every number
            trace = traces.trace(self._job, follows_python=False)
        if WIDENED in traced_with and WIDENED not in then:
            trace = version_0_2.narrow_trace(self._job) or trace
        if self._has_callbacks and not any("callbacks" in str(x) for x in then):
            traced_with.remove(_CALLBACKS)
            of_callback = version_0_2.callback_digest
            names = callbacks.names(self._callbacks)
            variables = version_0_2.rename_variables(saved.get("variables", {}), variables, names)
        if trace is self._trace and of_callback is callbacks.identity:  # hashing again is slow
            return self._manifest["digests"]["fn"], traced_with, variables
        parts = digests.JobDigests(self._job, trace).of_parts(of_callback)
        return parts["fn"], traced_with, variables

    def _check_hidden_state(self, saved: dict[str, Any], now: dict[str, str]) -> None:
        """Check a job whose digests match, by its callbacks' variables and by recomputing items."""
        changed = [name for name, x in now.items() if saved.get("variables", {}).get(name, x) != x]
        change = f"{', '.join(changed[:3])} has changed since it was begun"
        if _PRNG_OPTION in changed or (changed and not self._checks.can_recompute):
            raise self._error(
                f"is from another function: {change}",
                f"Put that back, or if no result depends on it, remove its line from {MANIFEST}. "
                "Or else",
            )
        if saved.get("inherits"):  # an earlier revision's results differ by more than rounding
            has_mismatch = not self._is_same_by_results()
        else:
            has_mismatch = self._checks.find_mismatch(self._sample, thorough=bool(changed))
        if has_mismatch:
            guess = "a host callback may read something that has changed, or an option of JAX's"
            raise self._error(
                "is from another function: saved items come out differently now, and "
                + (change if changed else guess)
            )
        if changed:
            warn(
                f"The checkpoint in {self._folder} resumes, since the items that were computed "
                f"again agree, but {change}. If any result depends on that, use a new folder."
            )

    def _is_same_by_results(self) -> bool:
        """Return whether a sample of the saved items, if there are any, agrees on recomputing."""
        if not (saved := self._sample(_ITEMS_TO_COMPARE)):
            return True
        rows = list(saved.values()), self._checks.recompute(list(saved))
        if self._revisions:  # another JAX moves a method's last digits, as a revision does
            share = self._layout.is_still_right(*map(stacked, rows)).mean()
            return bool(share >= _MIN_SHARE_THAT_AGREES)
        return all(map(spot_checks.agree, *rows))

    def _is_revised(self, saved: dict[str, Any]) -> bool:
        """Return whether the job calls a revision of the solver that the saved run did not."""
        return any(revision not in saved["traced_with"] for revision in self._revisions)

    def _is_recognised(self, has_other_args: bool) -> bool:
        """Return whether an earlier revision's results, right or wrong, belong to this job."""
        if not (saved := self._sample(_ITEMS_TO_COMPARE)):
            return True
        then = stacked(list(saved.values()))
        if recognise := revisions.recogniser.get():
            return recognise(np.array(list(saved)), self._trace.rebuild(then))
        now = stacked(self._checks.recompute(list(saved)))
        share = self._layout.share_of_same_estimates(then, now)
        return share >= (1 if has_other_args else _MIN_SHARE_AFTER_REVISION)

    def _upgrade(self, own: dict[str, Any]) -> None:
        """Keep an earlier revision's results if they are still right, or else move them aside."""
        if not self._are_all_still_right():
            aside = self._folder / f"{_SUPERSEDED}{own['run'][:8]}"
            warn(
                f"The checkpoint in {self._folder} holds fits that an earlier jaxrig's solver got "
                f"wrong or left incomplete, so all are fitted again. The old ones go to {aside}."
            )
            aside.mkdir(exist_ok=True)
            shutil.copy(self._folder / MANIFEST, aside)
            for path in self._chunks:
                path.replace(aside / path.name)
            self._chunks = {}
        earlier = self._entries_for_new_length(self._manifest)["earlier"]
        self._manifest = own | {"run": self.run, "inherits": bool(self._chunks), "earlier": earlier}
        self._write_manifest()

    def _are_all_still_right(self) -> bool:
        """Recompute the saved items, up to a time limit, and return whether all are still right."""
        deadline, checked = time.monotonic() + _SECONDS_AFTER_REVISION, 0
        for items, saved in self._in_growing_batches(_ITEMS_TO_COMPARE):
            if checked and time.monotonic() > deadline:
                warn(
                    f"The checkpoint in {self._folder} is from an earlier jaxrig's solver. It "
                    f"resumes, since the {checked:,} fits that there was time to repeat agree. To "
                    "have all of them repeated, use a new folder."
                )
                break
            fresh = stacked(self._checks.recompute(items))
            if not self._layout.is_still_right(saved, fresh).all():
                return False
            checked += len(items)
        return True
