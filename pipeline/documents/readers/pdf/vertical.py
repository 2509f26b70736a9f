"""Chinese and Japanese may be set in lines that run down. Those are read as turned text is."""

import numpy as np

from pipeline.documents.readers.pdf.geometry import Floats, Indices, Mask

DOWN = 270  # the angle of such lines

_LONGEST_INSET = 6  # glyphs: a level number and a line's last letters


def run_down(codes: Indices, origins: Floats, sizes: Floats) -> Mask:
    """Which glyphs do. A number that stands level in such a line is moved onto its baseline."""
    is_square = ((codes >= 0x3000) & (codes < 0xA000)) | ((codes >= 0xFE10) & (codes < 0xFFF0))
    across, up = np.diff(origins, axis=0).T / sizes[1:].clip(1e-9)
    is_under = is_square[1:] & (np.abs(across) < 0.05) & (up < -0.4) & (up > -1.15)
    is_amid = np.pad(is_under[1:] & is_under[:-1], 1)[: len(codes)]
    is_down = is_amid | np.roll(is_amid, 1) | np.roll(is_amid, -1)

    # Some stretches are too short to show their direction, and take it from the line before.
    is_in_line = (np.abs(across) < 0.8) & (up < 0.1) & (up > -1.6)
    begins_line = is_square[1:] & (across < -0.9) & (across > -2.5) & (up > -0.1)
    for last in np.flatnonzero(is_down[:-1] & ~is_down[1:]).tolist():
        for at in range(last, min(last + _LONGEST_INSET, len(codes) - 1)):
            if is_down[at + 1] or not (is_in_line[at] or begins_line[at]):
                break
            is_down[at + 1] = True
            if is_in_line[at]:
                origins[at + 1, 0] = origins[at, 0]
    return is_down
