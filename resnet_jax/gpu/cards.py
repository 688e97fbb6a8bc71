"""The makers' peak rates, without sparsity. A card that is not listed by its name has none."""

from dataclasses import dataclass

HPL_THRESHOLD = 16
"""A Linpack rate counts only with a scaled residual below this."""


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Card:
    """The limits of one device: from a data sheet, or as `hardware` measured them."""

    name: str
    tflops: dict[str, float]
    """Of matmuls, by precision. A precision that the card lacks is left out."""
    memory_gb_per_second: float
    host_gb_per_second: float | None = None
    """Each way."""
    headroom: float = 1.0
    """How far past `tflops` a sound card may go: a GeForce boosts beyond its rated clock."""

    def ceilings(self, precision: str) -> Ceilings | None:
        if precision not in self.tflops:
            return None
        return Ceilings(1e12 * self.tflops[precision], 1e9 * self.memory_gb_per_second)


PRECISIONS = ("fp64", "fp32", "tf32", "bf16", "fp16")

# TFLOP/s in each of PRECISIONS, on the matrix units where they take the type, and with float32
# sums for the 16-bit ones. Then GB/s of the memory, and of the link to the host.
_SHEETS: dict[str, tuple[tuple[float, ...], float, float | None]] = {
    "NVIDIA H200": ((66.9, 66.9, 494.7, 989.4, 989.4), 4800, 64),
    "NVIDIA H200 NVL": ((60.0, 60.0, 417.5, 835.5, 835.5), 4800, 64),
    "NVIDIA H100 80GB HBM3": ((66.9, 66.9, 494.7, 989.4, 989.4), 3350, 64),
    "NVIDIA H100 NVL": ((60.0, 60.0, 417.5, 835.5, 835.5), 3900, 64),
    "NVIDIA H100 PCIe": ((51.2, 51.2, 378.0, 756.0, 756.0), 2000, 64),
    "NVIDIA A100-SXM4-80GB": ((19.5, 19.5, 156.0, 312.0, 312.0), 2039, 32),
    "NVIDIA A100-SXM4-40GB": ((19.5, 19.5, 156.0, 312.0, 312.0), 1555, 32),
    "NVIDIA A100 80GB PCIe": ((19.5, 19.5, 156.0, 312.0, 312.0), 1935, 32),
    "NVIDIA A100-PCIE-40GB": ((19.5, 19.5, 156.0, 312.0, 312.0), 1555, 32),
    # Its data sheet gives no fp64 rate. As on a GeForce, that is a 64th of fp32's.
    "NVIDIA L40S": ((1.43, 91.6, 183.0, 362.0, 362.0), 864, 32),
    "NVIDIA GeForce RTX 4090": ((1.29, 82.6, 82.6, 165.2, 165.2), 1008, 32),
    "NVIDIA GeForce RTX 3090": ((0.556, 35.6, 35.6, 71.2, 71.2), 936, 32),
    # An SXM2 card may reach its host over PCIe or over NVLink.
    "Tesla V100-SXM2-16GB": ((7.8, 15.7, 0, 0, 125.0), 900, None),
    "Tesla V100-SXM2-32GB": ((7.8, 15.7, 0, 0, 125.0), 900, None),
    "Tesla V100-PCIE-16GB": ((7.0, 14.0, 0, 0, 112.0), 900, 16),
    "Tesla V100-PCIE-32GB": ((7.0, 14.0, 0, 0, 112.0), 900, 16),
    "Tesla V100S-PCIE-32GB": ((8.2, 16.4, 0, 0, 130.0), 1134, 16),
    "AMD Instinct MI300X": ((163.4, 163.4, 653.7, 1307.4, 1307.4), 5300, 64),
    # Half of the module: each of its two dies is a device.
    "AMD Instinct MI250X": ((47.9, 47.9, 0, 191.5, 191.5), 1638.4, None),
}
_ALIASES = {
    "AMD Instinct MI250X/MI250": "AMD Instinct MI250X",  # the MI250 has 5% fewer units
    "AMD Instinct MI250X / MI250": "AMD Instinct MI250X",
    "AMD Instinct MI300X VF": "AMD Instinct MI300X",
}


def data_sheet(name: str) -> Card | None:
    if not (sheet := _SHEETS.get(_ALIASES.get(name, name))):
        return None
    rates, memory, host = sheet
    tflops = {precision: rate for precision, rate in zip(PRECISIONS, rates, strict=True) if rate}
    return Card(name, tflops, memory, host, headroom=1.2 if "GeForce" in name else 1.0)


def ceilings(card: str, precision: str) -> Ceilings | None:
    sheet = data_sheet(card)
    return sheet.ceilings(precision) if sheet else None
