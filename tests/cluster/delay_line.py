"""A network link that gives every packet back after a while: `python delay_line.py LINK SECONDS`.

It does the work of `tc netem delay`, which small kernels leave out. It prints a line once the link
exists, and ends when its standard input is closed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def main(name: str, seconds: float) -> None:
    link = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(link, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    print("up", flush=True)
    held: deque[tuple[float, bytes]] = deque()  # Each packet is held with the time it is due.
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        ready, _, _ = select.select([link, sys.stdin], [], [], wait)
        if sys.stdin in ready:
            return
        if link in ready:
            held.append((time.monotonic() + seconds, os.read(link, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(link, held.popleft()[1])


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
