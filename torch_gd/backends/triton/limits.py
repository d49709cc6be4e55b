"""The sizes that decide how the kernels divide their work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TileLimits:
    """Tile sizes of the Triton kernels. They change the order of summation, and so only the rounding of a result.

    Every field except `max_loop_tiles` must be a power of two.
    """

    tile_bytes: int = 2**14  # of X in one tile: 16 registers per thread with 8 warps
    max_row_bytes: int = 2**15  # a wider row does not fit in the registers of one program
    slice_width: int = 1024  # columns read at a time from such a row
    gram_chunk_rows: int = 4096  # rows summed in the problem's dtype before they are added in float64
    # Tiles per batch in `step_loop_kernel`. One multiprocessor reads this many in about the time of two launches.
    max_loop_tiles: int = 128
    update_tile_rows: int = 64  # partial sums that `update_kernel` loads at a time
