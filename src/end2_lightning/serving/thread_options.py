"""The threads with which a predictor runs its model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThreadOptions:
    """How a runtime uses threads.

    Attributes:
        thread_count: The number of threads of one model call. With None, the runtime uses all cores. For torch, it
            applies to the whole process.
        allows_spinning: Whether onnxruntime's idle threads busy-wait, which lowers latency only if cores are free.
    """

    thread_count: int | None = None
    allows_spinning: bool = True


DEFAULT_THREAD_OPTIONS = ThreadOptions()
