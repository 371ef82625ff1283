"""Checks that a checkpoint's folder is this job's, and locks it."""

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
from jaxrig import _jax_internals
from jaxrig._config import state
from jaxrig._errors import warn
from jaxrig._inputs.arrays import WIDENED
from jaxrig._jaxpr import callbacks, digest
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.host import identity, revisions, spot_checks
from jaxrig._parallel.host.buffers import HostResults
from jaxrig._parallel.host.chunks import LOCK, MANIFEST, PARTIAL, ChunkFiles, file_errors, stacked
from jaxrig._parallel.host.locks import FolderLock
from jaxrig._parallel.host.spot_checks import SpotChecks
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace

FORMAT = 1

_SUPERSEDED = "superseded-"
_PARTIALS = re.compile(rf"{PARTIAL}(\.\d+)?")
# What file managers, Jupyter and NFS leave in any folder.
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|\.nfs\w+|\._.*")

_MOST_MANIFEST_BYTES = 2**24
_STREAM_OPTION = "jax_threefry_partitionable"
_CALLBACKS = f"callbacks of {callbacks.PYTHON}"
_ITEMS_FOR_ANOTHER_DIGEST = 64
_LEAST_SHARE_THAT_AGREES = 0.75  # where a method fails, rounding moves the point at which it stops
_LEAST_SHARE_AFTER_REVISION = 0.25  # the rest may be what it has mended
_SECONDS_AFTER_REVISION = 60
_DIFFERENCES = {
    "args": "other args or another key",
    "results": "results of another shape or precision",
}


class Checkpoint(ChunkFiles):
    """A context manager that checks that the folder is this job's, and holds its lock."""

    def __init__(
        self, folder: Path, trace: Trace, job: Job, checks: SpotChecks, may_grow: bool
    ) -> None:
        super().__init__(folder, uuid.uuid4().hex, trace, job.length)
        self._checks, self._trace, self._job, self._may_grow = checks, trace, job, may_grow
        self._identity = identity.Identity(job, trace)
        cost = trace.program.cost_with_prologue
        self._callbacks = callbacks.of_users(trace.program.source)
        self._has_callbacks = callbacks.any_in(trace.program.source)
        # What is read only as the program is compiled or run, and so is not in its digest.
        self._variables = callbacks.variables(self._callbacks)
        if any(name.startswith(("random_", "threefry")) for name in cost.primitives):
            self._variables[_STREAM_OPTION] = str(_jax_internals.option(_STREAM_OPTION))
        # What can change the traced program without changing what it computes.
        tracer: list[object] = [jax.__version__]
        if "jaxrig_loop" in cost.primitives:
            tracer += [jaxrig.__version__, len(cost.mesh_devices)]
            tracer += map(state.current, ("compiler_tuning", "deterministic"))
        if "jaxrig_kernel" in cost.primitives:
            tracer.append("kernels")
        if frozen.is_among(job.args(job.broadcast_args)):  # a second trace folds more constants
            tracer.append("frozen")
        scopes = revisions.scopes(trace)
        self._revisions = [name for name in scopes if name.startswith(revisions.SCOPE)]
        tracer += self._revisions + [WIDENED] * (WIDENED in scopes)
        if self._has_callbacks:
            tracer.append(_CALLBACKS)
        self._manifest: dict[str, Any] = {
            "format": FORMAT,
            "run": self.run,
            "items": job.length,
        }
        self._manifest |= {"traced_with": tracer, "digests": self._identity.of_parts()}
        self._manifest["by_value"] = self._identity.by_value()
        self._manifest["variables"] = dict(self._variables)
        self._lock = FolderLock(folder / LOCK)

    def __enter__(self) -> Self:
        own = self._manifest
        with contextlib.ExitStack() as stack, file_errors(self._folder):
            self._survey()  # before the lock too, whose file must not be left in a wrong folder
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise self._refusal("is in use by another run", "Wait for it, or")
            stack.callback(self._lock.release)
            if not self._survey():
                self._write_manifest()
            elif self._is_revised(self._manifest):
                self._take_over(own)
            elif self._job.length not in self._matches(self._manifest):
                self._manifest |= self._grown(self._manifest)
                self._write_manifest()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def restore(self, room: HostResults) -> list[range]:
        """Fill in the saved results, unless a later call has taken the folder's lock."""
        if not self._lock.is_held:
            mend = "Repeat the call to go on from what is saved, or"
            raise self._refusal("has been taken over by a later call", mend)
        self._lock.note_use()
        return super().restore(room)

    def flush(self, room: HostResults) -> None:
        """A variable that changes as the job runs is a callback's log or cache, and is let go."""
        if self._callbacks:
            now = self._variables | callbacks.variables(self._callbacks)
            kept = self._manifest.get("variables", {})
            if changed := [name for name in kept if now.get(name) != self._variables.get(name)]:
                self._manifest["variables"] = {n: x for n, x in kept.items() if n not in changed}
                with file_errors(self._folder):
                    self._write_manifest()
        super().flush(room)

    def _write_manifest(self) -> None:
        text = json.dumps(self._manifest, indent=1)
        self._write(MANIFEST, lambda file: file.write(text.encode()))

    def _survey(self) -> bool:
        """Whether the folder holds this job already. Raises if it holds anything else."""
        names = self._list()
        ours = {MANIFEST, LOCK, *(path.name for path in self._chunks)}
        ours.update(filter(_PARTIALS.fullmatch, names))
        ours.update(name for name in names if name.startswith(_SUPERSEDED))
        if others := [name for name in names if name not in ours and not _LITTER.fullmatch(name)]:
            raise self._refusal(f"holds other files, such as {others[0]!r}", "Move them, or")
        if MANIFEST not in names and not self._chunks:
            return False
        saved = self._read_manifest()
        self._compare_items(saved)
        if saved["run"] != self.run:
            self.run = saved["run"]
            self._compare(saved)
        self._manifest = saved
        return True

    def _read_manifest(self) -> dict[str, Any]:
        damaged = self._refusal(f"has lost its {MANIFEST}, or that is damaged")
        try:
            with (self._folder / MANIFEST).open("rb") as file:
                saved = json.loads(file.read(_MOST_MANIFEST_BYTES))
        except (FileNotFoundError, ValueError, RecursionError) as error:
            raise damaged from error
        match saved:
            case {"format": int(number)} if number > FORMAT:
                raise self._refusal(f"has format {number}, of a later jaxrig", "Upgrade, or")
            case {
                "run": str(),
                "items": int(),
                "traced_with": [str(), *_],
                "digests": dict(digests),
            } if (
                digests.keys() >= self._manifest["digests"].keys()
                and isinstance(saved.get("variables", {}), dict)
                and isinstance(earlier := saved.get("earlier", {}), dict)
                and all(map(str.isdecimal, earlier))
            ):
                return dict(saved)
        raise damaged

    def _matches(self, saved: dict[str, Any]) -> dict[int, str]:
        """For each length that the folder has had and that begins this job, its items' digest."""
        jobs = {int(n): x for n, x in saved.get("earlier", {}).items()}
        jobs[saved["items"]] = saved["digests"]["xs"]
        for length in sorted(jobs, reverse=True):
            if length <= self._job.length and self._identity.of_items(length) == jobs[length]:
                return {n: x for n, x in jobs.items() if n <= length}
        return {}

    def _compare_items(self, saved: dict[str, Any]) -> None:
        """Raise unless this job begins with every item of which the folder holds a result."""
        length, known = self._job.length, max(self._matches(saved), default=None)
        if known == length == saved["items"]:
            return
        if known is not None and self._may_grow:
            is_repeated = known == length and not self._is_revised(saved)
            if is_repeated or all(extent.stop <= known for extent in self._chunks.values()):
                return
        mend = "Delete it to start again, or"
        if self._may_grow and length != saved["items"]:
            mend = f"A job may only add items after its {saved['items']:,}. {mend}"
        raise self._refusal("is from a run with other items (xs, or n)", mend)

    def _grown(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The entries of a manifest that change as it takes this job's items."""
        length = self._job.length
        return {
            "items": length,
            "digests": saved["digests"] | {"xs": self._identity.of_items(length)},
            "earlier": {str(n): x for n, x in self._matches(saved).items() if n < length},
        }

    def _compare(self, saved: dict[str, Any]) -> None:
        theirs, ours = saved["digests"], self._manifest["digests"]
        if saved.get("by_value") == self._manifest["by_value"]:
            theirs = theirs | {"args": ours["args"], "fn": ours["fn"]}
        differences = [part for part in _DIFFERENCES if theirs[part] != ours[part]]
        if is_revised := self._is_revised(saved):
            earlier_types = self._layout.without_roots(self._layout.types)
            if theirs["results"] == identity.of_types(earlier_types):
                differences = [part for part in differences if part != "results"]
            # The revised method may have made args too, as a fit makes the start of its bootstrap.
            if set(differences) <= {"args"} and self._is_recognised(bool(differences)):
                return
        if differences:
            raise self._refusal(f"is from a run with {_DIFFERENCES[differences[0]]}")
        other = "is from another function, or one that captured other values"
        if is_revised:
            raise self._refusal(f"{other}, or an earlier jaxrig's solver gave it other results")
        digest_now, traced_with, variables = self._as_it_was_saved(saved)
        if theirs["fn"] == digest_now:
            self._compare_what_no_digest_sees(saved, variables)
        elif saved["traced_with"] == traced_with:
            raise self._refusal(other)
        elif not self._is_same_by_results():
            then, now = saved["traced_with"][0], jax.__version__
            versions = "" if then == now else f" (it ran on JAX {then}, and this is {now})"
            raise self._refusal(other + versions)

    def _as_it_was_saved(self, saved: dict[str, Any]) -> tuple[str, list[Any], dict[str, str]]:
        """This job's digest, `traced_with` and variables, as the folder's writer had them."""
        trace, variables, then = self._trace, self._variables, saved["traced_with"]
        traced_with = list(self._manifest["traced_with"])
        of_callback: digest.OfCallback = callbacks.identity
        if trace.plain and "by_value" not in saved:  # version 0.2 traced every number
            trace = traces.trace(self._job, follows_python=False)
        if WIDENED in traced_with and WIDENED not in then:
            trace = revisions.narrow_trace(self._job) or trace
        if self._has_callbacks and not any("callbacks" in str(x) for x in then):
            traced_with.remove(_CALLBACKS)
            of_callback = revisions.earlier_callback_digest
            names = callbacks.names(self._callbacks)
            variables = revisions.earlier_variables(saved.get("variables", {}), variables, names)
        if trace is self._trace and of_callback is callbacks.identity:  # hashing again is slow
            return self._manifest["digests"]["fn"], traced_with, variables
        return (
            identity.Identity(self._job, trace).of_parts(of_callback)["fn"],
            traced_with,
            variables,
        )

    def _compare_what_no_digest_sees(self, saved: dict[str, Any], now: dict[str, str]) -> None:
        changed = [name for name, x in now.items() if saved.get("variables", {}).get(name, x) != x]
        change = f"{', '.join(changed[:3])} has changed since it was begun"
        if _STREAM_OPTION in changed or (changed and not self._checks.can_repeat):
            raise self._refusal(
                f"is from another function: {change}",
                f"Put that back, or if no result depends on it, remove its line from {MANIFEST}. "
                "Or else",
            )
        if saved.get("inherits"):  # an earlier revision's results differ by more than rounding
            is_contradicted = not self._is_same_by_results()
        else:
            is_contradicted = self._checks.contradict(self._spread, is_suspect=bool(changed))
        if is_contradicted:
            guess = "a host callback may read something that has changed, or an option of JAX's"
            raise self._refusal(
                "is from another function: saved items come out differently now, and "
                + (change if changed else guess)
            )
        if changed:
            warn(
                f"The checkpoint in {self._folder} resumes, since the items that were computed "
                f"again agree, but {change}. If any result depends on that, use a new folder."
            )

    def _is_same_by_results(self) -> bool:
        """A folder with nothing saved has nothing to contradict."""
        if not (saved := self._spread(_ITEMS_FOR_ANOTHER_DIGEST)):
            return True
        rows = list(saved.values()), self._checks.again(list(saved))
        if self._revisions:  # another JAX moves a method's last digits, as a revision does
            return bool(self._layout.holds(*map(stacked, rows)).mean() >= _LEAST_SHARE_THAT_AGREES)
        return all(map(spot_checks.agree, *rows))

    def _is_revised(self, saved: dict[str, Any]) -> bool:
        return any(revision not in saved["traced_with"] for revision in self._revisions)

    def _is_recognised(self, has_other_args: bool) -> bool:
        """Whether the results of an earlier revision are of this job, be they right or wrong."""
        if not (saved := self._spread(_ITEMS_FOR_ANOTHER_DIGEST)):
            return True
        then = stacked(list(saved.values()))
        if recognise := revisions.recogniser.get():
            return recognise(np.array(list(saved)), self._trace.rebuild(then))
        now = stacked(self._checks.again(list(saved)))
        share = self._layout.share_of_same_estimates(then, now)
        return share >= (1 if has_other_args else _LEAST_SHARE_AFTER_REVISION)

    def _take_over(self, own: dict[str, Any]) -> None:
        """Keep an earlier revision's results if they still hold, and set them aside if not."""
        if not self._still_holds():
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
        earlier = self._grown(self._manifest)["earlier"]
        self._manifest = own | {"run": self.run, "inherits": bool(self._chunks), "earlier": earlier}
        self._write_manifest()

    def _still_holds(self) -> bool:
        """Every saved item is computed again, unless that takes too long."""
        deadline, checked = time.monotonic() + _SECONDS_AFTER_REVISION, 0
        for items, saved in self._in_growing_parts(_ITEMS_FOR_ANOTHER_DIGEST):
            if checked and time.monotonic() > deadline:
                warn(
                    f"The checkpoint in {self._folder} is from an earlier jaxrig's solver. It "
                    f"resumes, since the {checked:,} fits that there was time to repeat agree. To "
                    "have all of them repeated, use a new folder."
                )
                break
            if not self._layout.holds(saved, stacked(self._checks.again(items))).all():
                return False
            checked += len(items)
        return True
