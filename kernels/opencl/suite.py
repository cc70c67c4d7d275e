"""Which of the OpenCL kernels a device gets."""

from __future__ import annotations

from repack.formats.layouts import Layout
from repack.kernels.device import Buffer, Driver, Program
from repack.kernels.opencl import catalogue, products, programs
from repack.kernels.spec import Kernel, Part, Product, Routing
from repack.kernels.steps import Watch
from repack.kernels.suite import Suite


class OpenCLSuite(Suite):
    def __init__(self, driver: Driver, portable: bool = False, watch: Watch | None = None) -> None:
        super().__init__(driver, portable, watch)
        self.has_bf16 = "mma" in self.features
        self.utilities = catalogue.UTILITIES_WITH_BF16 if self.has_bf16 else catalogue.UTILITIES

    @property
    def dot_product(self) -> str:
        dot = programs.best_dot_product(self.features)
        return dot.words if dot else "plain code"

    def program(self, kernel: Kernel, layout: Layout | None, small_buffers: bool = True) -> Program:
        on_cpu = self.driver.info.type == "cpu"
        return programs.program(kernel, layout, self.features, on_cpu, small_buffers)

    def products(self, part: Part, routed: bool) -> list[Product]:
        batched: list[Product] = [catalogue.MATMUL_MMA, catalogue.MATMUL_DP4A]
        if self._codes_fit_an_image(part):
            place = 0 if "fast_images" in self.features else len(batched)
            batched.insert(place, catalogue.MATMUL_DP4A_IMAGE)
        optional = [*self._for_few_tokens(), *catalogue.MATMUL_BF16]
        fitting = [product for product in optional if product.fits(self.driver.info, part)]
        return self.usable([catalogue.MATVEC, *batched, catalogue.MATMUL_F32, *fitting], routed)

    def _for_few_tokens(self) -> list[Product]:
        if "mma" in self.features:
            return list(catalogue.FEW_TOKENS)
        if self.driver.info.type == "cpu":  # it multiplies only the tokens that there are
            return [catalogue.MATVEC_X8]
        return [catalogue.MATVEC_X2, catalogue.MATVEC_X4, catalogue.MATVEC_X8, catalogue.MATMUL_DP4A_SPLIT]

    def _codes_fit_an_image(self, part: Part) -> bool:
        if self.portable or not catalogue.READERS[part.layout.family].takes_images:
            return False
        return (
            part.layout.plane_bytes(part.layout.kernel_planes[0], part.dims) // 4 <= self.driver.info.max_image_texels
        )

    def route(self, part: Part, ids: Buffer, positions: int, tile_slots: int) -> Routing:
        return products.route(self, part, ids, positions, tile_slots)
