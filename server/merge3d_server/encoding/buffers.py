"""Large results go from an encoder to the engine in shared memory, which is used again and again.

A scene's rows can be hundreds of megabytes. Copying them into fresh memory, through two sockets,
would take longer than a GPU needs to make them.

A buffer is lent as a file descriptor that holds a lock. The kernel keeps that lock until every
process that the descriptor has reached has closed it, so nobody has to give a buffer back.
"""

import fcntl
import os
import socket
from io import FileIO
from itertools import accumulate

import torch
from torch import Tensor

SHARED_BYTES = 2**19  # less than this is copied: each loan takes a descriptor in every process
SPARE_BYTES = 2**29  # of idle buffers, what is kept


class _Buffer:
    def __init__(self, size: int) -> None:
        self.file = FileIO(os.memfd_create("merge3d-rows"), "r+")
        self.file.truncate(size)  # only pages that are written take memory
        self.content = _mapped(self.file.fileno(), size)

    def is_idle(self) -> bool:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.file, fcntl.LOCK_UN)
        return True


class Lender:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._buffers: list[_Buffer] = []  # the last to be lent comes first

    def lend(self, rows: Tensor) -> Tensor:
        """What `borrow` turns back into these rows, at the link's other end."""
        if rows.nbytes < SHARED_BYTES:
            return rows.cpu()
        buffer = self._take(1 << (rows.nbytes - 1).bit_length())
        _like(rows, buffer.content).copy_(rows)
        with FileIO(f"/proc/self/fd/{buffer.file.fileno()}", "r+") as loan:
            fcntl.flock(loan, fcntl.LOCK_SH)
            socket.send_fds(self._link, [b"."], [loan.fileno()])
        return rows.to("meta")

    def _take(self, size: int) -> _Buffer:
        idle = [buffer for buffer in self._buffers if buffer.is_idle()]
        taken = next((each for each in idle if len(each.content) == size), None) or _Buffer(size)
        spare = [buffer for buffer in idle if buffer is not taken]
        totals = accumulate(len(buffer.content) for buffer in spare)
        surplus = {each for each, total in zip(spare, totals, strict=True) if total > SPARE_BYTES}
        self._buffers = [taken, *(each for each in self._buffers if each not in {taken, *surplus})]
        return taken


def borrow(link: socket.socket, rows: Tensor) -> Tensor:
    """Call this once for each result of `lend`, in order."""
    if not rows.is_meta:
        return rows
    with FileIO(socket.recv_fds(link, 1, 1)[1][0], "r+") as loan:
        return _like(rows, _mapped(loan.fileno(), rows.nbytes))


def _mapped(descriptor: int, size: int) -> Tensor:
    """As PyTorch's own shared tensors: it keeps the descriptor, and sends that in its queues."""
    storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _like(rows: Tensor, content: Tensor) -> Tensor:
    return content[: rows.nbytes].view(rows.dtype).view(rows.shape)
