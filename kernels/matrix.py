"""A tensor on a device, and its products."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from repack.formats.arrays import Array
from repack.formats.errors import UsageError
from repack.formats.geometry import Dims
from repack.formats.layouts import Layout
from repack.formats.limits import MIB
from repack.kernels.device import BuildError, Interop
from repack.kernels.forks import abandon_in_forks
from repack.kernels.indices import as_array, checked_indices, chosen_rows
from repack.kernels.launch_limits import most_positions
from repack.kernels.parts import load_part, split
from repack.kernels.prepared import Call, PreparedProduct, launches_of
from repack.kernels.spec import Part, Product
from repack.kernels.suite import CutLaunch, Suite
from repack.kernels.tuning import quickest

_DEQUANTIZED_BYTES = 256 * MIB  # at once
_MOST_PREPARED = 32  # kinds of call, for each matrix
_F32, _ID_TYPES = np.dtype(np.float32), (np.dtype(np.int32), np.dtype(np.uint32))


def default_product(suite: Suite, offered: Sequence[Product], part: Part, positions: int, routed: bool) -> Product:
    if suite.tunes:
        return quickest(suite, offered, part, positions, routed)
    return min(offered, key=lambda product: product.cost(suite, part, positions, routed))


class DeviceMatrix:
    """A matrix or a bank of experts on a device. Get one from `Device.load`."""

    def __init__(self, suite: Suite, layout: Layout, shape: tuple[int, ...], planes: Mapping[str, Array]) -> None:
        self.shape = shape  # the tensor's
        self._suite = suite
        self._dims = Dims(shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1])
        self._queued = False
        # Choosing takes longer than a small product.
        self._offers: dict[bool, list[Product]] = {}
        self._defaults: dict[tuple[int, bool], Product] = {}
        self._prepared: dict[tuple[Call, bool, CutLaunch], PreparedProduct] = {}
        # For calls on device arrays that have passed the checks: one of those, and the shape of the result.
        self._checked: dict[Hashable, tuple[PreparedProduct, tuple[int, ...]]] = {}
        abandon_in_forks(self)
        regions = split(layout, self._dims, suite.driver.info.max_buffer)
        with suite.in_use():
            self._parts = [load_part(suite, layout, self._dims, planes, region) for region in regions]

    def __del__(self) -> None:
        # The planes may be the host's own memory, which must outlive the work that is still queued.
        if self._queued:
            self._suite.driver.finish()

    def kernels(self, routed: bool = False) -> list[str]:
        """The names that `multiply` takes as `kernel`. A bank's products are always routed."""
        routed = routed or self._dims.experts > 1
        return [product.name for product in offered_for(self, routed)]

    def multiply(self, x: Any, experts: Any = None, *, kernel: str | None = None, out: Any = None) -> Any:
        """The product with f32 activations, as a NumPy array, or for a pyopencl array as one of those.

        A matrix takes x [N, K] and gives [N, M], or takes [K] and gives [M]. A bank also takes `experts` [N, U], the
        picks of each token, and x [N, K], or [N·U, K] with a row for each pick; it gives [N·U, M].
        Unless it is named, the kernel is the one that should be quickest for this shape, N and device.
        `out` is an array like the result, which is then filled and returned.
        """
        with self._suite.in_use():
            if interop := self._suite.driver.interop(x):
                return self._multiply_on_device(interop, x, experts, kernel, out)
            return self._multiply_from_host(_floats(x), experts, kernel, out)

    def prepare(self, x: Any, experts: Any = None, *, out: Any, kernel: str | None = None) -> Callable[[], None]:
        """Return a function that queues `multiply(x, experts, out=out)`, on what the pyopencl arrays hold by then.

        It only launches. It neither waits for the arrays' events nor records one, which is all right on one queue.
        """
        suite, arrays = self._suite, [x, out] if experts is None else [x, out, experts]
        with suite.in_use():
            interop = suite.driver.interop(x)
            if not interop or not (experts is None or self._can_stay_on_device(experts)):
                raise UsageError("prepare takes pyopencl arrays, and the ids as contiguous int32 or uint32")
            call, shape = self._call_on_device(x, experts, kernel, ids_stay=experts is not None)
            self._check_device_out(out, shape)
            x_buffer, y, *ids = interop.whole_buffers(arrays)
            prepared, ids_buffer = self._prepare(call), ids[0] if ids else None

        def launch() -> None:
            with suite.in_use():
                self._queued = True
                prepared.enqueue(x_buffer, ids_buffer, y)

        return launch

    def _call_on_device(self, x: Any, ids: Any, kernel: str | None, ids_stay: bool) -> tuple[Call, tuple[int, ...]]:
        """Also return the shape of its result."""
        if x.dtype != _F32 or not x.flags.c_contiguous:
            raise UsageError(f"a device array must be contiguous float32, and this is a {_described(x)}")
        routed = ids is not None
        positions, picks, shape = self._count(x.shape, ids)
        product = _default_for_launch(self, positions, routed) if kernel is None else self._named(kernel, routed)
        return Call(product, positions, picks, routed, ids_stay), shape

    def _check_device_out(self, out: Any, shape: tuple[int, ...]) -> None:
        if not self._suite.driver.interop(out) or not _can_hold(out, shape):
            raise _wrong_out(out, "a pyopencl", shape)

    def _multiply_on_device(self, interop: Interop, x: Any, experts: Any, kernel: str | None, out: Any) -> Any:
        """Queue the product. The checks outlast a small one, so a call like an earlier one is not checked again."""
        suite, form = self._suite, interop.form
        # `kernel` is not checked yet, and may be unhashable.
        key = (form(x), form(experts), form(out), repr(kernel), suite.poisons_results, suite.cut_launch)
        if checked := self._checked.get(key):
            prepared, shape = checked
        else:
            ids_stay = experts is not None and self._can_stay_on_device(experts)
            ids = experts if experts is None or ids_stay else self._checked_ids(experts)
            call, shape = self._call_on_device(x, ids, kernel, ids_stay)
            if out is not None:
                self._check_device_out(out, shape)
            if not call.positions:
                return interop.empty(shape, like=x) if out is None else out
            prepared = self._prepare(call)
            if call.routed and not ids_stay:  # then their values must be checked on every call
                experts = suite.put("ids", ids)
            else:
                self._checked[key] = prepared, shape
        if out is None:
            out = interop.empty(shape, like=x)
        self._queued = True
        interop.run(prepared.enqueue, x, experts, out, suite.scratch)
        return out

    def _multiply_from_host(self, x: Array, experts: Any, kernel: str | None, out: Any) -> Any:
        ids, routed = None if experts is None else self._checked_ids(experts), experts is not None
        positions, picks, shape = self._count(x.shape, ids)
        product = default_of(self, positions, routed) if kernel is None else self._named(kernel, routed)
        if out is None:
            out = np.empty(shape, np.float32)
        elif not isinstance(out, np.ndarray) or not _can_hold(out, shape) or not out.flags.writeable:
            raise _wrong_out(out, "a writable NumPy", shape)
        elif np.may_share_memory(x, out):
            x = x.copy()
        rows_of_x, rows_of_y = x.reshape(-1, self._dims.columns), out.reshape(-1, self._dims.rows)
        self._in_launches(product, rows_of_x, None if ids is None else ids.reshape(-1), picks, rows_of_y)
        return out

    def _can_stay_on_device(self, experts: Any) -> bool:
        """Tell whether the kernels can read these ids where they are."""
        return bool(self._suite.driver.interop(experts)) and experts.dtype in _ID_TYPES and experts.flags.c_contiguous

    def _checked_ids(self, experts: Any) -> Array:
        if interop := self._suite.driver.interop(experts):
            if not experts.flags.forc:
                raise UsageError(f"expert ids on the device must be contiguous, and these are a {_described(experts)}")
            experts = interop.to_host(experts)
        return checked_indices(experts, self._dims.experts, "expert ids").astype(np.uint32, order="C")

    def _count(self, shape: tuple[int, ...], ids: Any) -> tuple[int, int, tuple[int, ...]]:
        """Return the positions of a call, how many of them share a row of x, and the shape of its result."""
        experts, rows, columns = self._dims
        if len(shape) not in (1, 2) or shape[-1] != columns:
            raise UsageError(f"x must have the shape [N, {columns}] or [{columns}], not {list(shape)}")
        x_rows = shape[0] if len(shape) == 2 else 1
        if ids is None:
            if experts > 1:
                raise UsageError(f"this is a bank of {experts} experts; pass the expert ids too")
            return x_rows, 1, (*shape[:-1], rows)
        if ids.ndim != 2 or not ids.shape[1] or x_rows not in (ids.shape[0], ids.size):
            raise UsageError(
                f"expert ids must have the shape [N, U], and x N or N·U rows; they have {list(ids.shape)} and {x_rows}"
            )
        return ids.size, 1 if x_rows == ids.size else ids.shape[1], (ids.size, rows)

    def _named(self, kernel: str, routed: bool) -> Product:
        offered = offered_for(self, routed)
        for product in offered:
            if product.name == kernel:
                return product
        names = ", ".join(product.name for product in offered)
        raise UsageError(f"there is no kernel {kernel!r} for this product; use one of {names}")

    def _prepare(self, call: Call) -> PreparedProduct:
        suite = self._suite
        key = (call, suite.poisons_results, suite.cut_launch)  # the verifier changes both
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) == _MOST_PREPARED:
                del self._prepared[next(iter(self._prepared))]
                self._checked.clear()
            prepared = self._prepared[key] = PreparedProduct(suite, launches_of(suite, self._parts, self._dims, call))
        return prepared

    def _in_launches(self, product: Product, x: Array, ids: Array | None, picks: int, y: Array) -> None:
        """Multiply as many tokens at a time as a launch takes."""
        suite, most = self._suite, most_positions(self._suite.driver.info, self._dims)
        if picks > most:
            x, picks = np.repeat(x, picks, axis=0), 1
        tokens_at_once = max(1, most // picks)
        for first in range(0, len(x), tokens_at_once):
            some_x = x[first : first + tokens_at_once]
            positions = len(some_x) * picks
            these = slice(first * picks, first * picks + positions)
            prepared = self._prepare(Call(product, positions, picks, routed=ids is not None))
            results = suite.results("y", positions * self._dims.rows)
            prepared.enqueue(suite.put("x", some_x), None if ids is None else suite.put("ids", ids[these]), results)
            suite.driver.read_into(results, y[these])

    def dequantize(self, rows: Any = None, expert: int | None = None) -> Array:
        """As `Tensor.dequantize`, but by a kernel: the weights as the products see them."""
        suite, columns = self._suite, self._dims.columns
        wanted = chosen_rows(self.shape, rows, expert)
        flat = wanted.reshape(-1)
        out = np.empty((len(flat), columns), np.float32)
        at_once = suite.rows_at_once(columns, _DEQUANTIZED_BYTES)
        for part in self._parts:
            held = part.region.flat_rows(self._dims)
            here = np.flatnonzero((flat >= held.start) & (flat < held.stop))
            for first in range(0, len(here), at_once):
                some = here[first : first + at_once]
                with suite.in_use():
                    weights = suite.results("weights", len(some) * columns)
                    suite.dequantize(part, flat[some] - held.start, weights)
                    out[some] = suite.read_floats(weights, len(some), columns)
        return out.reshape(*wanted.shape, columns)


def parts_of(matrix: DeviceMatrix) -> list[Part]:
    """For the verifier and the benchmark, which also look at a matrix without the host's help."""
    return matrix._parts


def offered_for(matrix: DeviceMatrix, routed: bool) -> list[Product]:
    """The products that can run on all of its parts."""
    if routed not in matrix._offers:
        matrix._offers[routed] = _offered_on_all(matrix._suite, matrix._parts, routed)
    return matrix._offers[routed]


def offered_for_shape(suite: Suite, layout: Layout, dims: Dims) -> list[Product]:
    """The products that a tensor of that shape will have, once it is loaded."""
    regions = split(layout, dims, suite.driver.info.max_buffer)
    parts = [Part(layout, region, region.dims(dims), planes=[]) for region in regions]
    return _offered_on_all(suite, parts, routed=dims.experts > 1)


def _offered_on_all(suite: Suite, parts: Sequence[Part], routed: bool) -> list[Product]:
    first, *others = (suite.products(part, routed) for part in parts)
    return [product for product in first if all(product in offer for offer in others)]


def default_of(matrix: DeviceMatrix, positions: int, routed: bool) -> Product:
    """What `multiply` takes for a NumPy array, unless it is given a kernel."""
    return _default_for_launch(matrix, min(positions, most_positions(matrix._suite.driver.info, matrix._dims)), routed)


def _default_for_launch(matrix: DeviceMatrix, positions: int, routed: bool) -> Product:
    suite, parts, known = matrix._suite, matrix._parts, matrix._defaults
    if (positions, routed) not in known:
        offered = offered_for(matrix, routed)
        known[positions, routed] = default_that_builds(suite, offered, parts[0], max(1, positions), routed)
    return known[positions, routed]


def default_that_builds(suite: Suite, offered: Sequence[Product], part: Part, positions: int, routed: bool) -> Product:
    """Choose again, with a warning, for as long as an optional product turns out not to compile."""
    while True:
        left = [product for product in offered if product.label(part.layout) not in suite.unbuilt]
        try:
            chosen = default_product(suite, left, part, positions, routed)
            if suite.builds(chosen, part.layout):
                return chosen
            label = chosen.label(part.layout)
        except BuildError as error:  # tuning runs several
            if error.kernel not in suite.unbuilt:
                raise
            label = error.kernel
        warnings.warn(suite.unbuilt[label], RuntimeWarning, stacklevel=1)


def _can_hold(out: Any, shape: tuple[int, ...]) -> bool:
    return bool(out.shape == shape and out.dtype == _F32 and out.flags.c_contiguous)


def _described(array: Any) -> str:
    """Name all that can be wrong with an operand, which may be anything."""
    words, flags = f"{type(array).__module__}.{type(array).__name__}", getattr(array, "flags", None)
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        words += f" of {array.dtype} {list(array.shape)}"
    if not getattr(flags, "c_contiguous", True):
        return f"{words} that is strided"
    return words if getattr(flags, "writeable", True) else f"{words} that is read-only"


def _wrong_out(out: Any, kind: str, shape: tuple[int, ...]) -> UsageError:
    wanted = f"{kind} array of contiguous float32 {list(shape)}"
    return UsageError(f"out must be {wanted} for this x; it is a {_described(out)}")


def _floats(x: Any) -> Array:
    array = as_array(x)
    if array.dtype.kind not in "fiu":
        raise UsageError(f"x must hold numbers, not {array.dtype}; a pyopencl array must be of this device's context")
    return np.ascontiguousarray(array, np.float32)
