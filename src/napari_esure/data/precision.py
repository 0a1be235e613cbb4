"""Whether float32 can hold a result."""

from itertools import islice

import numpy as np

from napari_esure.data.channel import Channel
from napari_esure.data.sampling import shuffle_parts

SINGLE = np.finfo(np.float32)
MAX_ROUNDING = 0.01  # in σ; a tenth of the error that the best restorations leave
# A sample of a million pixels is looked at, and must keep this factor from the ends of float32's range, for the rest.
WINDOW_SIDE, WINDOWS, HEADROOM = 256, 16, 1e3


def needs_double(channel: Channel, sigma: float) -> bool:
    """Not if float32 holds the input itself. A channel without noise is only copied."""
    stack = channel.stack
    if np.can_cast(stack.extras.get("dtype", stack.dtype), np.complex64):
        return False
    with np.errstate(over="ignore"):
        if abs(float(np.float32(mark := stack.extras.get("nodata", 0))) - mark) > 0:
            return True
    blocks = (stack.values(channel.key(at, box)) for (at,), box in islice(shuffle_parts(channel, WINDOW_SIDE), WINDOWS))
    sizes = np.concatenate([np.abs(block[np.isfinite(block) & (block != 0)]) for block in blocks])
    if sizes.size == 0:
        return False
    typical, step = np.median(sizes), MAX_ROUNDING * sigma or (np.inf if stack.dtype.kind in "fc" else 1)
    is_in_range = float(SINGLE.tiny) * HEADROOM < typical < float(SINGLE.max) / HEADROOM and sizes.max() <= float(
        SINGLE.max
    )
    return not is_in_range or (channel.encoding.is_linear and typical * float(SINGLE.eps) / 2 > step)
