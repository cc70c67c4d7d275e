"""Makes the jobs that prove a container's tensors, runs them, and gives each failure to its tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from repack.execution.pool import Pool
from repack.execution.progress import Advance
from repack.execution.workers import Job
from repack.formats.container.records import Record
from repack.formats.errors import DriverError
from repack.formats.layouts.for_raw import KERNEL_LAYOUTS
from repack.formats.messages import message_of
from repack.kernels.device import DeviceInfo
from repack.verification.findings import ProofResult, TensorFindings
from repack.verification.on_device.jobs import Files, HostJob, TensorJob, TensorResult, fits_whole
from repack.verification.on_device.kernels import KernelProof, TransferProof, kernel_proofs
from repack.verification.on_device.loaded import brevity_warnings, first_failure
from repack.verification.on_device.offers import Shape, offered_products
from repack.verification.reports import Failure


class Schedule:
    """`by_shape` has the tensors that devices read, in the container's order. `run` fills `found` and `kernels`."""

    def __init__(self, pool: Pool, files: Files, by_shape: Mapping[Shape, Sequence[Record]]) -> None:
        self._pool, self._files, self._by_shape = pool, files, by_shape
        self._products = pool.call(functools.partial(offered_products, list(by_shape)))
        self.found: dict[str, TensorFindings] = {}
        self.kernels: set[str] = set()  # the labels of those that ran
        self._tensors: dict[str, TensorResult] = {}
        self._kernel_failures: dict[Job[ProofResult], Failure | None] = {}
        self._kernel_warnings: set[str] = set()

    def _proofs_for(self, shape: Shape) -> list[KernelProof]:
        kind = shape.layout, shape.dims.experts
        longest_row = max(dims.columns for layout, dims in self._by_shape if (layout, dims.experts) == kind)
        return kernel_proofs(shape.layout, shape.dims.experts, longest_row, self._products[shape])

    def _batches(self) -> list[list[Job[Any]]]:
        """Make one for each layout. Its kernels come first, so that several workers can compile one each."""
        kernels: dict[str, dict[Job[Any], None]] = defaultdict(dict)
        tensors: dict[str, list[Job[Any]]] = defaultdict(list)
        for shape, records in sorted(self._by_shape.items(), key=lambda item: -item[1][0].nbytes):
            kernels[shape.layout] |= dict.fromkeys(reversed(self._proofs_for(shape)))  # the slowest to compile first
            for record in records:
                tensors[shape.layout].append(TensorJob(self._files, record.name, shape.layout, record is records[0]))
        transfers: list[Job[Any]] = [TransferProof(api) for api in {shape.api for shape in self._by_shape}]
        return [*([*kernels[layout], *tensors[layout]] for layout in kernels), transfers]

    def _run(self, batches: Sequence[Sequence[Job[Any]]], advance: Advance = lambda amount: None) -> None:
        largest = max((records[0].nbytes for records in self._by_shape.values()), default=0)
        for job, result, error in self._pool.run(batches, advance, bytes_each=largest):
            if isinstance(error, DriverError) and isinstance(job, TensorJob):
                error.args = (f"{self._files.path}: tensor {job.name!r}: " + message_of(error),)
            if error:
                raise error
            if isinstance(job, HostJob):
                self.found |= result
                continue
            self.kernels.update(result.kernels)
            if isinstance(job, TensorJob):
                self._tensors[job.name], self.found[job.name] = result, result.findings
            else:
                self._kernel_failures[job] = result.failure
                self._kernel_warnings.update(result.warnings)

    def _live_tensors(self, shape: Shape) -> list[str]:
        return [record.name for record in self._by_shape[shape] if self._tensors[record.name].is_live]

    def _second_tries(self) -> Iterator[TensorJob]:
        """Yield a job for each shape whose first tensor could not stand for it, being all zeros or damaged."""
        for shape in self._by_shape:
            live = self._live_tensors(shape)
            sound = [name for name in live if not self.found[name].failures]
            if sound and not any(self._tensors[name].proved_shape for name in live):
                yield TensorJob(self._files, sound[0], shape.layout, for_its_shape=True)

    def _failures_of(self, shape: Shape) -> Iterator[Failure | None]:
        """Yield what is wrong with the kernels of all tensors of the shape."""
        for record in self._by_shape[shape]:
            if failure := self._tensors[record.name].shape_failure:
                message = f"in {record.name!r}, which has the same layout and shape, {failure.message}"
                yield Failure("kernels", message, failure.kernel)
        yield from (self._kernel_failures[proof] for proof in self._proofs_for(shape))
        yield self._kernel_failures[TransferProof(shape.api)]

    def run(self, host_jobs: Sequence[HostJob], advance: Advance) -> None:
        self._run([*self._batches(), host_jobs], advance)
        self._run([[job] for job in self._second_tries()])
        for shape, records in self._by_shape.items():
            failure = first_failure(self._failures_of(shape))
            for found in (self.found[record.name] for record in records):
                if failure and "kernels" in found.checks and not found.failures:
                    found.add([failure])

    def warnings(self, devices: Mapping[str, DeviceInfo]) -> Iterator[str]:
        """Say what proves less than usual."""
        yield from sorted(self._kernel_warnings)
        too_large: list[str] = []
        for shape, records in self._by_shape.items():
            if not self._live_tensors(shape) and not self.found[records[0].name].failures:
                what = f"{shape.layout} {list(shape.dims)}"
                yield f"{what} was checked only on weights that are zero or tiny, which prove little of its kernels"
            if not fits_whole(devices[shape.api], KERNEL_LAYOUTS[shape.layout], shape.dims):
                too_large += [record.name for record in records]
        if too_large:
            which = f"{len(too_large)} of the tensors whole, such as {too_large[0]!r}"
            yield f"the device cannot hold {which}, so they were checked a region at a time"
        for info in devices.values():
            yield from brevity_warnings(info)
