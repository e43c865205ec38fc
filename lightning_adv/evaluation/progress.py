"""The progress bar of an evaluation."""

from tqdm.auto import tqdm

from lightning_adv.evaluation.state import ChunkState


class ProgressBar:
    """Shows one rank's progress under one threat model, with the robust accuracy so far.

    Args:
        run_count: How often the recipe runs on each chunk: once for each radius of a curve.
    """

    def __init__(self, title: str, example_count: int | None, run_count: int, is_visible: bool) -> None:
        self._bar = tqdm(
            desc=title, total=example_count, unit=" examples", disable=not is_visible, smoothing=0, miniters=0
        )
        self._run_count = run_count
        self._finished_count = 0
        self._robust_count = 0

    def update_chunk(self, state: ChunkState, completed_runs: float) -> None:
        """Show that the recipe has run `completed_runs` times on the current chunk."""
        if not len(state):
            return
        if state.criterion.has_success:
            accuracy = (self._robust_count + len(state.remaining_rows)) / (self._finished_count + len(state))
            self._bar.set_postfix_str(f"robust {accuracy:.2%}", refresh=False)
        self._bar.update(int(self._finished_count + len(state) * completed_runs / self._run_count) - self._bar.n)

    def finish_chunk(self, state: ChunkState) -> None:
        """Count the current chunk as finished."""
        self.update_chunk(state, self._run_count)
        self._finished_count += len(state)
        self._robust_count += len(state.remaining_rows)

    def close(self) -> None:
        """Release the terminal line."""
        self._bar.close()
