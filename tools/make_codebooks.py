#!/usr/bin/env python3
"""Write crates/core/src/codebooks.rs: the codebooks of GGUF's I-quants, as the `gguf` package defines them."""

import argparse
from pathlib import Path

import gguf
import numpy as np

OUTPUT = Path(__file__).parent.parent / "crates" / "core" / "src" / "codebooks.rs"
LINE_WIDTH = 120
HEADER = """\
//! The codebooks (grids) of the I-quants. `tools/make_codebooks.py` writes this file.
//!
//! They are part of the GGUF format, and were designed by Iwan Kawrakow for llama.cpp. The numbers come from the `gguf`
//! Python package (MIT license, copyright the ggml authors).
//!
//! An entry has four bits for each of its values, the first value lowest. They give the rank of the value among the few
//! that the codebook has.
"""
# The name of each table, and the types that use it.
TABLES = {
    "IQ1_GRID": ["IQ1_S", "IQ1_M"],
    "IQ2_XXS_GRID": ["IQ2_XXS"],
    "IQ2_XS_GRID": ["IQ2_XS"],
    "IQ2_S_GRID": ["IQ2_S"],
    "IQ3_XXS_GRID": ["IQ3_XXS"],
    "IQ3_S_GRID": ["IQ3_S"],
}


def table(name: str, types: list[str]) -> str:
    quant = getattr(gguf.quants, types[0])
    quant.init_grid()
    count, entry_len = quant.grid_shape
    ranks = np.searchsorted(quant.grid_map, quant.grid.reshape(count, entry_len))
    entries = [f"0x{''.join(f'{rank:x}' for rank in reversed(entry))}," for entry in ranks]
    per_line = (LINE_WIDTH - 3) // (len(entries[0]) + 1)
    lines = ["    " + " ".join(entries[start : start + per_line]) for start in range(0, count, per_line)]
    declaration = f"pub static {name}: [u{4 * entry_len}; {count}] = ["
    return "\n".join(["", f"/// The codebook of {' and '.join(types)}.", "#[rustfmt::skip]", declaration, *lines, "];", ""])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    OUTPUT.write_text(HEADER + "".join(table(name, types) for name, types in TABLES.items()), encoding="utf-8")


if __name__ == "__main__":
    main()
